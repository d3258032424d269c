"""Turns of three file reads and an answer, each in a new session.

Latency is from submission to answer, over 200 sequential turns and 640 at concurrency 32. Turns/s includes creating the
session. Agno's AgentOS uses SQLite, once with tracing and checkpoints, and once with neither.

Restate runs a minimal agent loop that journals each model request and file read, with a synced log. It has no sessions,
and does not stream, redact, encrypt, index or archive. It has two partitions instead of its default 24. Its Python
service is one process on uvloop, once with Hypercorn and once with uvicorn, which is the SDK's own `restate.serve`.
"""

import asyncio
import statistics
import time
from functools import partial

from benchmarks.harness import temp_directory
from benchmarks.report import Report
from benchmarks.servers import AGNO_RECORDED, AGNO_UNRECORDED, SERVERS, restate
from benchmarks.servers.base import Server, start_warmed_server, time_turn

RESTATE_SERVERS = {
    f"Restate, {name}": partial(restate.start, asgi_server=name.lower()) for name in ("Hypercorn", "uvicorn")
}


async def run(report: Report, *, quick: bool = False) -> None:
    table = report.add_table("Server", "Concurrency", "Median ms", "p99 ms", "Turns/s")
    latency, rate = {}, {}
    servers = {"Wakeline": SERVERS["Wakeline"]} | RESTATE_SERVERS | ({} if quick else SERVERS)
    for name, start in servers.items():
        with temp_directory() as data_dir:
            async with start_warmed_server(start, data_dir) as server:
                sequential = await measure_turns(server, 1, 60 if quick else 200)
                concurrent = await measure_turns(server, 32, 320 if quick else 640)
        table.add_row(name, 1, *sequential)
        table.add_row(name, 32, *concurrent)
        latency[name], rate[name] = sequential[0], concurrent[2]

    def pair_with(peer: str, figures: dict[str, float]) -> dict[str, float]:
        return {name: figures[name] for name in ("Wakeline", peer)}

    for peer in RESTATE_SERVERS:
        report.add_comparison("Turns, concurrency 32", "/s", "higher", pair_with(peer, rate), goal=1)
        report.add_comparison("One turn", "ms", "lower", pair_with(peer, latency), goal=1.5)
    if quick:
        return
    report.add_comparison("Turns, concurrency 32", "/s", "higher", pair_with(AGNO_RECORDED, rate), goal=3)
    report.add_comparison("Turns, concurrency 32", "/s", "higher", pair_with(AGNO_UNRECORDED, rate), goal=1)
    report.add_comparison("One turn", "ms", "lower", pair_with(AGNO_RECORDED, latency), goal=2.5)


async def measure_turns(server: Server, concurrency: int, turns: int) -> tuple[float, float, float]:
    latencies: list[float] = []

    async def run_user() -> None:
        for _ in range(turns // concurrency):
            latencies.append(await time_turn(server, await server.create_session()))

    start = time.perf_counter()
    await asyncio.gather(*(run_user() for _ in range(concurrency)))
    rate = len(latencies) / (time.perf_counter() - start)
    return statistics.median(latencies), statistics.quantiles(latencies, n=100)[-1], rate
