"""200 turns in one session, on a warm server. Each figure is the median of five turns in each of three sessions.

Each server uses its default history limit: 48,000 characters for Wakeline, three turns for Agno.
"""

import statistics

from benchmarks.harness import temp_directory
from benchmarks.report import Report
from benchmarks.servers import SERVERS
from benchmarks.servers.base import Server, start_warmed_server, time_turn

TURNS = 200
SESSIONS = 3
SAMPLE_SIZE = 5


async def run(report: Report) -> None:
    table = report.add_table("Server", f"First {SAMPLE_SIZE}, ms", f"Last {SAMPLE_SIZE}, ms", "Ratio")
    for name, start in SERVERS.items():
        with temp_directory() as data_dir:
            async with start_warmed_server(start, data_dir) as server:
                sessions = [await run_session(server, TURNS) for _ in range(SESSIONS)]
        first_ms = statistics.median(latency for session in sessions for latency in session[:SAMPLE_SIZE])
        last_ms = statistics.median(latency for session in sessions for latency in session[-SAMPLE_SIZE:])
        table.add_row(name, first_ms, last_ms, f"{last_ms / first_ms:.2f}")


async def run_session(server: Server, turns: int) -> list[float]:
    session = await server.create_session()
    return [await time_turn(server, session) for _ in range(turns)]
