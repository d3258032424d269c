"""Growth of the data dir per turn, in KB of 1,000 bytes, measured with the server stopped.

"On disk" counts whole blocks and directories. Storage is linear if a longer session costs no more per turn.
"""

from benchmarks.harness import measure_storage, temp_directory
from benchmarks.report import Report
from benchmarks.servers import SERVERS
from benchmarks.servers.base import Server, ServerStarter, start_warmed_server
from benchmarks.workloads.session import run_session

TURNS = 200
SESSION_LENGTHS = (1, 50, 200)


async def run(report: Report, *, quick: bool = False) -> None:
    table = report.add_table("Server", "Turns per session", "In files, KB per turn", "On disk, KB per turn")
    for name, start in [("Wakeline", SERVERS["Wakeline"])] if quick else SERVERS.items():
        before = await measure_size_after(start, sessions=0, length=0)
        for length in SESSION_LENGTHS[:1] if quick else SESSION_LENGTHS:
            after = await measure_size_after(start, sessions=TURNS // length, length=length)
            growth_kb = [(new - old) / TURNS / 1000 for new, old in zip(after, before, strict=True)]
            table.add_row(name, str(length), *growth_kb)


async def measure_size_after(start: ServerStarter[Server], *, sessions: int, length: int) -> tuple[int, int]:
    with temp_directory() as data_dir:
        async with start_warmed_server(start, data_dir) as server:
            for _ in range(sessions):
                await run_session(server, length)
        return measure_storage(data_dir)
