"""Every HTTP route, MCP tool, CLI subcommand and web page, on stores of 10,000 and 100,000 executions.

The larger store has 2 million events. The records are copies of a hundred real turns, workflow runs and OTLP traces,
each with distinct text, over 28 days and 19 users. Lists are requested by a user who owns a quarter of the records, by
one who owns none, and by an admin. A rare word is in one execution, an occasional one in about 1 in 100, and a common
one in nearly all. The run fails if any route, tool, subcommand or page has no case, except `init`, `serve` and
`worker`.

Each row is a group of cases on the larger store. "p99" is over all of the group's requests: 30 per read case and 8 per
write case. "Slowest" is the highest median of any case. "Growth" is the group's median on the larger store divided by
that on the smaller, which are queried alternately; the highest ratio of any case is in parentheses. A subcommand is a
whole process, run once. A page is timed three times in Chromium, from navigation to its last DOM change. A search for
an occasional word has more hits in the larger store, up to a full page, and its growth includes those.
"""

import asyncio
import multiprocessing
import statistics
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack

from benchmarks.harness import temp_directory
from benchmarks.report import Cell, Report
from benchmarks.workloads.breadth import pages, routes, subcommands
from benchmarks.workloads.breadth.fixtures import Fixtures, serve_fixtures
from benchmarks.workloads.breadth.stores import Store
from cluster.services import Postgres, prepare_service

SIZES = (10_000, 100_000)
DATABASES = ("SQLite", "PostgreSQL")
READS, WRITES = 30, 8

Case = routes.Request | subcommands.Subcommand
# Each case's times per store, in the order: small and large SQLite, small and large PostgreSQL.
Times = dict[str, list[list[float]]]


async def run(report: Report) -> None:
    with temp_directory() as directory, prepare_service(Postgres, durable=True) as postgres:
        postgres.start()
        stores = [Store(directory / f"sqlite-{size}", size) for size in SIZES]
        stores += [
            Store(directory / f"postgres-{size}", size, postgres.create_database(), postgres.create_database())
            for size in SIZES
        ]
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(Store.fill, sorted(stores, key=lambda store: -store.executions)))
        await measure_stores(report, stores)


async def measure_stores(report: Report, stores: Sequence[Store]) -> None:
    async with AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(serve_fixtures(store)) for store in stores]
        if uncovered := await routes.find_uncovered(servers[0]) | subcommands.find_uncovered() | pages.find_uncovered():
            raise RuntimeError(f"No benchmark case for: {', '.join(sorted(uncovered))}")

        table = report.add_table("Requests", "Cases", *_name_columns("p99 ms", "slowest ms", "growth"))
        for groups, samples in ((routes.READS, READS), (routes.WRITES, WRITES)):
            for group, cases in groups.items():
                times = await _measure_cases(cases, servers, samples, warm_up=1)
                table.add_row(group, len(cases), *_summarize(times, with_p99=True))

        table = report.add_table("Clients", "Cases", *_name_columns("slowest ms", "growth"))
        page_times = await asyncio.to_thread(pages.time_pages, servers)
        samples_by_page = {page: [[ms] for ms in medians] for page, medians in page_times.items()}
        table.add_row("Web pages", len(page_times), *_summarize(samples_by_page))
        for group, commands in subcommands.SUBCOMMANDS.items():
            table.add_row(group, len(commands), *_summarize(await _measure_cases(commands, servers, 1)))

        table = report.add_table(f"Through all of {SIZES[0]:,} executions", *_name_columns("s"))
        for subcommand in subcommands.WHOLE_STORE:
            table.add_row(f"`{subcommand}`", *[await subcommand.measure(fixtures) / 1000 for fixtures in servers[::2]])


async def _measure_cases(cases: Sequence[Case], servers: Sequence[Fixtures], samples: int, warm_up: int = 0) -> Times:
    times: Times = {}
    for number, case in enumerate(cases):
        rounds = [[await case.measure(fixtures) for fixtures in servers] for _ in range(warm_up + samples)]
        times[f"{number}. {case}"] = [list(samples_ms) for samples_ms in zip(*rounds[warm_up:], strict=True)]
    return times


def _name_columns(*figures: str) -> list[str]:
    return [f"{database}, {figure}" for database in DATABASES for figure in figures]


def _summarize(times: Mapping[str, list[list[float]]], *, with_p99: bool = False) -> list[Cell]:
    """Returns a group's table cells, and prints each case's medians to help find a slow one."""
    medians = {case: [statistics.median(samples_ms) for samples_ms in stores] for case, stores in times.items()}
    for case, figures in medians.items():
        print(*(f"{ms:7.1f}" for ms in figures), case, file=sys.stderr)
    cells: list[Cell] = []
    for smaller, larger in ((0, 1), (2, 3)):
        before, after = ([ms for stores in times.values() for ms in stores[index]] for index in (smaller, larger))
        growth = statistics.median(after) / statistics.median(before)
        worst = max(figures[larger] / figures[smaller] for figures in medians.values())
        cells += [statistics.quantiles(after, n=100, method="inclusive")[-1]] if with_p99 else []
        cells += [max(figures[larger] for figures in medians.values()), f"{growth:.1f} ({worst:.1f})"]
    return cells
