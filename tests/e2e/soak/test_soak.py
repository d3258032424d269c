"""The record stays intact under mixed work with kills, cancels, provider errors and a full disk."""

import collections
import time

import pytest

from tests.e2e.soak import audit
from tests.e2e.soak.soak import start_soak
from tests.support.invariants import count_marks

# The clients have deadlines of their own, which do not depend on the soak's length.
pytestmark = pytest.mark.timeout(0)


def test_soak(request, tmp_path):
    option = request.config.getoption
    store_url = request.getfixturevalue("postgres").create_database() if option("soak_postgres") else None
    print(f"Seed {option('soak_seed')}, in {tmp_path}", flush=True)
    with start_soak(tmp_path, option("soak_seed"), store_url) as soak:
        started_at = time.monotonic()
        turns = option("soak_turns")
        soak.run(turns, kills=max(turns // 100, 3), full_disks=max(turns // 200, 2))
        print(f"It ran for {time.monotonic() - started_at:.0f} s.\n{format_summary(soak)}", flush=True)
        problems = audit.find_problems(soak)
    assert not problems, "\n".join(problems)


def format_summary(soak):
    figures = {
        "turns": soak.turns,
        "workflows": len(soak.jobs) - soak.turns,
        "traces": len(soak.traces),
        "spans": sum(len(item.names) for item in soak.traces),
        "side effects": len(count_marks(soak.server.directory / "work")),
        "decisions": sum(len(job.decided) for job in soak.jobs),
        "resends": soak.resends,
        "cancels": sum(job.canceled for job in soak.jobs),
        **soak.faults,
        "resumed executions": soak.server.run_sql("SELECT count(*) FROM execution_leases WHERE attempt > 1")[0][0],
    }
    terminal_reports = collections.Counter(job.terminal_reports[-1].status for job in soak.jobs)
    memory = ", ".join(f"{size / audit.MIB:.1f} at turn {turns}" for turns, size in soak.memory[::3])
    counts = ", ".join(f"{count} {name}" for name, count in (figures | terminal_reports).items())
    return f"{counts}.\nMiB since the last kill: {memory}."
