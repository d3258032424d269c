"""Turns/s of the cluster with 1, 2 and 4 workers, and 1 ms added to each database round trip.

The first rows have the default slots and no model latency, so they end at the limit of the database or of the cores.
In the others, the model takes one second per turn, and there are more turns than slots. "Lock wait" is the time that
connections wait for any lock in PostgreSQL, estimated from a sample every 50 ms. It excludes a write's wait for a
connection within its own process.
"""

import asyncio
import os
import statistics

import psutil
import psycopg

from benchmarks import model
from benchmarks.harness import temp_directory
from benchmarks.proxy import run_proxy
from benchmarks.report import Report
from benchmarks.servers.base import start_warmed_server
from benchmarks.workloads.cluster import DEFAULT_SLOTS, Cluster
from benchmarks.workloads.postgres import route_through_proxy
from benchmarks.workloads.turn import measure_turns
from cluster.nodes import run_services

# Workers, the slots of each, the model's seconds per turn, and the client's concurrency.
QUICK_CASES = [(workers, DEFAULT_SLOTS, 0, 32) for workers in (1, 2, 4)]
CASES = [*QUICK_CASES, *((workers, 4, 1, 6 * workers) for workers in (1, 2, 4))]
_COUNT_LOCK_WAITS = "SELECT count(*) FROM pg_locks WHERE NOT granted"


async def run(report: Report, *, quick: bool = False) -> None:
    columns = ["Workers", "Slots each", "Model, s per turn", "Concurrency", "Turns/s", f"Of {os.cpu_count()} cores, %"]
    columns += ["Lock wait, ms per turn", "Round trips per turn"]
    columns += [f"{name}, CPU ms per turn" for name in ("Workers", "Server", "PostgreSQL", "Temporal", "S3")]
    table = report.add_table(*columns)
    with run_services(durable=True) as services, run_proxy(services.postgres.port, 0.001) as proxy:
        for workers, slots, model_seconds, concurrency in QUICK_CASES if quick else CASES:
            cluster, turns = Cluster(services, workers, slots), concurrency * (2 if quick else 10)
            direct_url = str(cluster.tables["store"]["url"])
            cluster.tables["store"]["url"] = route_through_proxy(direct_url, services.postgres, proxy)
            delay = model_seconds / (model.READS + 1)
            with temp_directory() as data_dir:
                async with start_warmed_server(
                    cluster.start, data_dir, delay_seconds=delay, concurrency=concurrency
                ) as server:
                    waiter_counts: list[int] = []
                    sampling = asyncio.create_task(_sample_lock_waits(direct_url, waiter_counts))
                    before, initial_trips, _ = cluster.get_cpu_seconds(), proxy.round_trips.value, psutil.cpu_percent()
                    *_, rate = await measure_turns(server, concurrency, turns)
                    cpu_percent, after = psutil.cpu_percent(), cluster.get_cpu_seconds()
                    round_trips = (proxy.round_trips.value - initial_trips) / turns
                    sampling.cancel()
            lock_wait_ms = 1000 * statistics.fmean(waiter_counts) / rate
            costs = (1000 * (end - start) / turns for start, end in zip(before, after, strict=True))
            table.add_row(
                workers, slots, model_seconds, concurrency, rate, cpu_percent, lock_wait_ms, round_trips, *costs
            )


async def _sample_lock_waits(url: str, waiter_counts: list[int]) -> None:
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
        while True:
            waiter_counts += await (await connection.execute(_COUNT_LOCK_WAITS)).fetchone() or ()
            await asyncio.sleep(0.05)
