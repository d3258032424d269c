"""Request latency while garbage collection removes 100,000 expired turns, and after it has finished.

The expired turns are copies of real ones. One client repeatedly creates a session and runs a turn in it.
"""

import asyncio
import sqlite3
import statistics
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from benchmarks.filler import fill_store
from benchmarks.harness import temp_directory
from benchmarks.report import Report
from benchmarks.servers import wakeline
from benchmarks.servers.base import Server, start_warmed_server, time_turn
from wakeline.core.time import DAY, now_ms
from wakeline.db.sqlite import DATABASE_FILE

RECORDS = 100_000
IDLE_TURNS = 500

HAS_GARBAGE_SQL = """
    SELECT EXISTS (SELECT 1 FROM deletion_queue)
    OR EXISTS (SELECT 1 FROM archives WHERE state = 'stored' AND expires_at < ?)
        OR freelist_count > 256 FROM pragma_freelist_count
"""

Latencies = dict[str, list[float]]


async def run(report: Report) -> None:
    with temp_directory() as data_dir:
        async with start_warmed_server(wakeline.start, data_dir):
            pass
        fill_store(data_dir, None, RECORDS, ["ana"], now_ms() - 200 * DAY, now_ms() - 172 * DAY)
        size_before, start = get_database_mb(data_dir), time.monotonic()
        during: Latencies = defaultdict(list)
        after: Latencies = defaultdict(list)
        async with start_warmed_server(wakeline.start, data_dir) as server:
            collection = asyncio.create_task(wait_until_collected(data_dir))
            while not collection.done():
                await sample_latencies(server, during)
            await collection
            seconds, size_after = time.monotonic() - start, get_database_mb(data_dir)
            for _ in range(IDLE_TURNS):
                await sample_latencies(server, after)

    table = report.add_table("Request", "Garbage collection", "Count", "Median ms", "p99 ms", "Slowest ms")
    for phase, latencies in (("running", during), ("finished", after)):
        for request, times in latencies.items():
            p99 = statistics.quantiles(times, n=100, method="inclusive")[-1]
            table.add_row(request, phase, f"{len(times):,}", statistics.median(times), p99, max(times))
    table = report.add_table("Garbage collection, s", "Database before, MB", "After, MB")
    table.add_row(seconds, size_before, size_after)


async def sample_latencies(server: Server, latencies: Latencies) -> None:
    start = time.perf_counter()
    session = await server.create_session()
    latencies["New session"].append((time.perf_counter() - start) * 1000)
    latencies["Whole turn"].append(await time_turn(server, session))


async def wait_until_collected(data_dir: Path) -> None:
    def has_garbage() -> bool:
        with closing(sqlite3.connect(data_dir / DATABASE_FILE)) as database:
            return bool(database.execute(HAS_GARBAGE_SQL, [now_ms()]).fetchone()[0])

    while await asyncio.to_thread(has_garbage):
        await asyncio.sleep(0.5)


def get_database_mb(data_dir: Path) -> float:
    return sum(path.stat().st_size for path in data_dir.glob(f"{DATABASE_FILE}*")) / 1e6
