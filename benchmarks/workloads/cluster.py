"""The turn workload on a cluster: one server, its workers, PostgreSQL, Temporal and S3, all on this machine.

It runs 100 sequential turns. The last columns are the median's difference from that of each standalone server.
"""

import contextlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import psutil

from benchmarks.harness import build_clean_environment, temp_directory
from benchmarks.report import Report
from benchmarks.servers import wakeline
from benchmarks.servers.base import start_warmed_server
from benchmarks.workloads.turn import measure_turns
from cluster.nodes import ServerNode, Services, WorkerNode, merge_config_tables, run_services
from cluster.process import Process, reserve_port, start_processes

DEFAULT_SLOTS = 64


class Cluster:
    def __init__(self, services: Services, workers: int, slots: int = DEFAULT_SLOTS) -> None:
        self._port = reserve_port()
        self._services = services
        self._workers = workers
        self.tables = services.create_config_tables(f"http://127.0.0.1:{self._port}")
        self.tables["temporal"] |= {"slots": slots}
        if not workers:
            self.tables = {"store": self.tables["store"]}
        self.components: dict[str, Sequence[Process]] = {}

    @contextlib.asynccontextmanager
    async def start(self, data_dir: Path, model_url: str) -> AsyncIterator[wakeline.Wakeline]:
        with temp_directory() as home, contextlib.ExitStack() as stack:
            config, services = home / "wakeline.toml", self._services
            config.write_text(merge_config_tables(wakeline.format_config(model_url), self.tables))
            store_options, credentials = ("--data-dir", data_dir, "--config", config), services.s3.credentials_env
            key = wakeline.run_cli(home, "user", "add", "bench", "--admin", *store_options, **credentials)
            env = build_clean_environment(home) | credentials
            server = ServerNode("server", home, [wakeline.PROGRAM, "serve", *store_options], env, self._port)
            worker_command = [wakeline.PROGRAM, "worker", *store_options]
            workers = [WorkerNode(f"worker-{number}", home, worker_command, env) for number in range(self._workers)]
            self.components = {"Workers": workers, "Server": [server]}
            self.components |= {"PostgreSQL": [services.postgres], "Temporal": [services.temporal], "S3": [services.s3]}
            for node in (server, *workers):
                stack.callback(node.kill)
            start_processes([server, *workers])
            async with wakeline.connect(server.url, key) as client:
                yield client

    def get_cpu_seconds(self) -> list[float]:
        """Returns the CPU time of each component, including its child processes."""
        return [sum(map(_get_cpu_seconds, processes)) for processes in self.components.values()]


def _get_cpu_seconds(process: Process) -> float:
    root = psutil.Process(process.pid)
    return float(sum(sum(member.cpu_times()[:4]) for member in (root, *root.children())))


async def run(report: Report, *, quick: bool = False) -> None:
    columns = ["One turn at a time", "Median ms", "p99 ms", "Added to SQLite, ms", "Added to PostgreSQL, ms"]
    table = report.add_table(*columns)
    medians: list[float] = []
    with run_services(durable=True) as services:
        for name, start in (
            ("Standalone server, SQLite", wakeline.start),
            ("Standalone server, PostgreSQL", Cluster(services, 0).start),
            ("Cluster of two workers", Cluster(services, 2).start),
        ):
            with temp_directory() as data_dir:
                async with start_warmed_server(start, data_dir) as server:
                    median, p99, _ = await measure_turns(server, 1, 30 if quick else 100)
            table.add_row(name, median, p99, *(median - baseline for baseline in medians), *[""] * (2 - len(medians)))
            medians.append(median)
