"""The turn workload on a standalone server with SQLite, and with PostgreSQL on the same machine.

A loopback proxy delays each of PostgreSQL's responses. Its row with no delay shows the cost of the proxy itself.
`SELECT 1` is the measured duration of one round trip. The proxy counts round trips on all connections, including those
of background work; a pipeline of statements is one. Each row has 200 sequential turns and 640 at concurrency 32, and
each turn includes creating its session, except in the latency.
"""

import contextlib
import statistics
import time
from functools import partial

import psutil
import psycopg

from benchmarks.harness import temp_directory
from benchmarks.proxy import Proxy, run_proxy
from benchmarks.report import Cell, Report
from benchmarks.servers import wakeline
from benchmarks.servers.base import start_warmed_server
from benchmarks.workloads.turn import measure_turns
from cluster.services import Postgres, prepare_service

DIRECT, NO_DELAY, DELAYED = "PostgreSQL", "PostgreSQL, proxy with no delay", "PostgreSQL, proxy with 1 ms"


async def run(report: Report, *, quick: bool = False) -> None:
    columns = [
        "Store",
        "One turn, median ms",
        "Turns/s at 32",
        "Round trips per turn, alone",
        "Round trips per turn, at 32",
    ]
    table = report.add_table(*columns, "Proxy, CPU ms per turn at 32", "`SELECT 1`, ms")
    rates = {}
    with prepare_service(Postgres, durable=True) as postgres:
        postgres.start()
        for name, delay_seconds in {"SQLite": None, DIRECT: None, NO_DELAY: 0, DELAYED: 0.001}.items():
            with (
                contextlib.nullcontext() if delay_seconds is None else run_proxy(postgres.port, delay_seconds) as proxy
            ):
                url = None if name == "SQLite" else postgres.create_database()
                if url and proxy:
                    url = route_through_proxy(url, postgres, proxy)
                latency, rates[name], proxy_cells = await _measure_store(
                    url, proxy, *((15, 96) if quick else (200, 640))
                )
                table.add_row(name, latency, rates[name], *proxy_cells, _time_round_trip(url) if url else "")
    table = report.add_table("Turns/s of", "Divided by that of", "Ratio")
    for name, baseline in ((DIRECT, "SQLite"), (DELAYED, NO_DELAY), (DELAYED, DIRECT)):
        table.add_row(name, baseline, f"{rates[name] / rates[baseline]:.2f}")


def route_through_proxy(url: str, postgres: Postgres, proxy: Proxy) -> str:
    return url.replace(f":{postgres.port}/", f":{proxy.port}/")


async def _measure_store(
    url: str | None, proxy: Proxy | None, sequential_turns: int, concurrent_turns: int
) -> tuple[float, float, list[Cell]]:
    """Returns the median latency, the turns per second, and the cells for the proxy's counters."""

    def read_counters() -> tuple[int, float]:
        return (proxy.round_trips.value, sum(psutil.Process(proxy.pid).cpu_times()[:2])) if proxy else (0, 0)

    start = partial(wakeline.start, extra_config=f'[store]\nurl = "{url}"\n' if url else "")
    with temp_directory() as data_dir:
        async with start_warmed_server(start, data_dir, concurrency=32) as server:
            initial_trips, _ = read_counters()
            latency, *_ = await measure_turns(server, 1, sequential_turns)
            middle_trips, middle_cpu = read_counters()
            *_, rate = await measure_turns(server, 32, concurrent_turns)
            final_trips, final_cpu = read_counters()
    trips = [(middle_trips - initial_trips) / sequential_turns, (final_trips - middle_trips) / concurrent_turns]
    return latency, rate, [*trips, 1000 * (final_cpu - middle_cpu) / concurrent_turns] if proxy else [""] * 3


def _time_round_trip(url: str) -> str:
    """Returns the median milliseconds of `SELECT 1`, formatted."""
    durations = []
    with psycopg.connect(url, autocommit=True) as connection:
        for _ in range(100):
            start = time.perf_counter()
            connection.execute("SELECT 1")
            durations.append(time.perf_counter() - start)
    return f"{1000 * statistics.median(durations):.2f}"
