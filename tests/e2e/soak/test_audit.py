"""The soak's audit detects each kind of corruption that it checks for."""

import pytest

from tests.e2e.soak import audit
from tests.e2e.soak.soak import start_soak
from tests.e2e.soak.work import ENDLESS_COMMAND, Plan
from tests.ingest.otlp.builders import generate_trace_id, make_span, post_spans
from tests.support.archives import get_archive_path
from tests.support.invariants import check_store
from tests.support.secrets import PLANTED_SECRETS
from tests.support.server import find_processes_named, wait_until
from wakeline.storage import encrypted_values


def test_audit_detects_corruption(tmp_path):
    with start_soak(tmp_path, seed=1) as soak:
        soak.run(30, kills=0, full_disks=0)
        server, marks = soak.server, tmp_path / "work" / "marks"
        completed = [job for job in soak.jobs if job.answer and job.session_id and not job.decision]
        with_effect = next(job for job in completed if job.plan.effects)
        followed = next(job for job in completed if job.seen and job is not with_effect)
        wrong_answer, lost, other, *_ = (job for job in completed if job is not with_effect and job is not followed)

        def corrupt_store(statement, message):
            server.run_sql(statement)
            with pytest.raises(AssertionError, match=message):
                check_store(server)

        get_archive_path(server, other.user.result(other.id).archive_ref).write_bytes(b"corrupt")
        with pytest.raises(AssertionError, match="archive_corrupt"):
            check_store(server)
        corrupt_store(f"DELETE FROM events WHERE command_id = '{followed.id}' AND seq = {followed.seen[1]}", "a gap")
        corrupt_store(f"DELETE FROM results WHERE command_id = '{lost.id}'", "one result")

        server.run_on_store(
            lambda store: store.db.write(encrypted_values.save_content, wrong_answer.id, "output", other.answer)
        )
        marks.write_text(marks.read_text().replace(f"{with_effect.mark}.0\n", ""))
        soak.traces[0].names.append("acknowledged, and then lost")
        post_spans(server.ana, make_span(generate_trace_id(), 1))
        (server.data_dir / "stray").write_text(PLANTED_SECRETS[0].text)
        server.ana.start(Plan("mark-99-0", 1, "linger", 0).prompt)
        wait_until(lambda: find_processes_named(ENDLESS_COMMAND))
        soak.memory = [(turns, 200 * audit.MIB + turns * 1000) for turns in range(0, 4000, 100)]

        problems = audit.find_problems(soak)
        for subject, message in [
            (wrong_answer.id, "stored answer differs"),
            (with_effect.id, "side effect 0 disagrees"),
            (followed.id, "subscriber's seqs differ"),
            (lost.id, ""),
            (soak.traces[0].trace_id, "stored spans differ"),
            ("check_no_extra_executions", "differ from submissions"),
            ("check_idle", "a command is still running"),
            ("check_secrets", PLANTED_SECRETS[0].name),
            ("memory", "1000 bytes per turn"),
        ]:
            assert any(item.startswith(subject) and message in item for item in problems), (message, problems)

        marks.write_text(marks.read_text() * 2)
        assert any("side effects were repeated" in item for item in audit.find_problems(soak))
