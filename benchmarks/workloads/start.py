"""The time from starting a server on an existing store to its first healthy response (median of five starts); its
resident memory two seconds later and after 30 turns; and complete CLI runs against it (median of eleven).
"""

import asyncio
import os
import statistics
import subprocess
import time
from pathlib import Path

from benchmarks.harness import build_clean_environment, find_server_process, temp_directory
from benchmarks.report import Report
from benchmarks.servers import AGNO_RECORDED, SERVERS, wakeline
from benchmarks.servers.base import Server, ServerStarter, start_warmed_server

STARTS = 5
RUNS = 11


async def run(report: Report) -> None:
    table = report.add_table("Server", "Start to healthy, ms", "Idle, MiB", "After 30 turns, MiB")
    start_ms, idle_mib = {}, {}
    for name in ("Wakeline", AGNO_RECORDED):
        with temp_directory() as data_dir:
            async with start_warmed_server(SERVERS[name], data_dir):
                loaded_mib = get_resident_mib(data_dir)
            starts = [await measure_cold_start(SERVERS[name], data_dir) for _ in range(STARTS)]
        start_ms[name], idle_mib[name] = map(statistics.median, zip(*starts, strict=True))
        table.add_row(name, start_ms[name], idle_mib[name], loaded_mib)
    report.add_comparison("Start to healthy", "ms", "lower", start_ms, goal=1)
    report.add_comparison("Idle memory", "MiB", "lower", idle_mib, goal=1)

    table = report.add_table("Command", "ms", "Goal, ms")
    with temp_directory() as data_dir, temp_directory() as home:
        async with start_warmed_server(wakeline.start, data_dir) as server:
            id = (await server.request("GET", "/executions"))["items"][0]["traceId"]
            client_env = build_clean_environment(home) | {"WAKELINE_URL": server.url, "WAKELINE_API_KEY": server.key}
            for arguments, goal in ((["--help"], 300), (["result", id], 500), (["list"], 500)):
                times = [time_cli(arguments, client_env) for _ in range(RUNS)]
                table.add_row(f"`wakeline {arguments[0]}`", statistics.median(times), goal)


async def measure_cold_start(start: ServerStarter[Server], data_dir: Path) -> tuple[float, float]:
    async with start(data_dir, "http://127.0.0.1:1/unused") as server:
        async with server.http.get(server.health_path):
            elapsed = 1000 * (time.clock_gettime(time.CLOCK_BOOTTIME) - get_launch_time(data_dir))
        await asyncio.sleep(2)
        return elapsed, get_resident_mib(data_dir)


def get_launch_time(data_dir: Path) -> float:
    """Returns the start time of the server's process, in seconds since boot."""
    ticks = Path(f"/proc/{find_server_process(data_dir).pid}/stat").read_text().rpartition(")")[2].split()[19]
    return int(ticks) / os.sysconf("SC_CLK_TCK")


def get_resident_mib(data_dir: Path) -> float:
    return find_server_process(data_dir).memory_info().rss / 2**20


def time_cli(arguments: list[str], environment: dict[str, str]) -> float:
    start = time.perf_counter()
    subprocess.run([wakeline.PROGRAM, *arguments], env=environment, check=True, capture_output=True)
    return 1000 * (time.perf_counter() - start)
