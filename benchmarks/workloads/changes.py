"""The cost of recording changes for a turn that writes one file, in a git repository of 20,000 files.

The model responds immediately, so its latency hides none of the work. Each figure is the median of 15 turns.
"""

import os
import statistics
import subprocess
import time
from pathlib import Path

from benchmarks.harness import build_clean_environment, temp_directory
from benchmarks.report import Report
from benchmarks.servers import wakeline
from tests.support.model import ScriptedModel, call, say

FILES = 20_000
TURNS = 15


async def run(report: Report) -> None:
    with temp_directory() as project:
        for number in range(FILES):
            (directory := project / f"part{number % 400}").mkdir(exist_ok=True)
            (directory / f"{number}.txt").write_text(f"File {number}\n" * 20)
            # As in a real repository, the files are older than the index.
            os.utime(directory / f"{number}.txt", (0, 1e9))
        without_git_ms = await measure_median_turn(project)
        for arguments in (
            ["init", "-q"],
            ["add", "."],
            ["-c", "user.name=a", "-c", "user.email=a@b", "-c", "gc.auto=0", "commit", "-qm", "a"],
        ):
            subprocess.run(["git", *arguments], cwd=project, env=build_clean_environment(project), check=True)
        with_git_ms = await measure_median_turn(project)
    table = report.add_table("Without git, ms", "In the repository, ms", "Added, ms")
    table.add_row(without_git_ms, with_git_ms, with_git_ms - without_git_ms)


async def measure_median_turn(project: Path) -> float:
    with ScriptedModel() as model, temp_directory() as data_dir:
        model.on("", lambda asked: call("write_file", {"path": "new.txt", "content": asked.prompt}), say("done"))
        profile = {**wakeline.BUILTIN, "approval": "never"}
        async with wakeline.start(data_dir, model.base_url(), profile, project) as server:
            times = []
            for _ in range(TURNS + 1):
                session, start = await server.create_session(), time.perf_counter()
                await server.run_turn(session, str(start))
                times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[1:])
