"""The batch of the `steps` workload at 10,000 and 100,000 items, each on a new server."""

from benchmarks.harness import temp_directory
from benchmarks.report import Report
from benchmarks.servers import wakeline
from benchmarks.workloads.steps import build_batch, time_workflow


async def run(report: Report) -> None:
    table = report.add_table("Items", "Seconds", "Steps/s", "Peak memory, MB")
    for items in (10_000, 100_000):
        with temp_directory() as data_dir:
            async with wakeline.start(data_dir) as server:
                await time_workflow(server, build_batch(10), 12)
                seconds = await time_workflow(server, build_batch(items), items + 2)
                table.add_row(f"{items:,}", seconds, 3 * items / seconds, wakeline.get_peak_memory(data_dir) / 1e6)
