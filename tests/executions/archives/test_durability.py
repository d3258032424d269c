"""If an archive's write fails, the answer is still delivered and the archive is stored later."""

import contextlib
import signal

import pytest

from tests.support.archives import get_archive_path, get_archive_status
from tests.support.server import format_profile, wait_until
from wakeline.storage.verification import verify_store

pytestmark = pytest.mark.standalone

PENDING, STORED = (503, "archive_pending"), (200, None)


def test_archive_survives_crash_at_each_point(serve, model, make_prompt):
    points = ["before_archive", "during_archive", "after_archive"]
    server = serve(format_profile("test", model), env={"WAKELINE_CRASH_AT": points[0]})
    prompt = make_prompt("kept through three crashes")
    trace_id = server.ana.start(prompt)

    for next_point in [*points[1:], ""]:
        assert server.process.wait(30) == -signal.SIGKILL
        # The server may crash again before its health check passes.
        with contextlib.suppress(AssertionError):
            server.start(WAKELINE_CRASH_AT=next_point)
    result = server.ana.wait(trace_id)

    assert (result.reply.content, result.agent_run.attempt) == ("Done.", 4)
    assert len([request for request in model.requests if request.prompt == prompt]) == 3
    steps = server.ana.archive(result.archive_ref, mode="detail")["steps"]
    assert "kept through three crashes" in steps[1]["tool_calls"][0]["result"]
    assert list(server.data_dir.glob("archives/*/*/*")) == [get_archive_path(server, result.archive_ref)]
    assert server.run_on_store(verify_store).problems == []


def test_archive_is_stored_after_disk_errors(serve, model, make_prompt):
    """The directory is first unwritable, and then full."""
    server = serve(format_profile("test", model))
    ana, directory = server.ana, server.data_dir / "archives"
    # Permissions would not stop root, but a file at the directory's path does.
    directory.touch()
    results = [ana.run_turn(make_prompt()) for _ in range(3)]
    blocked, other, deleted = sorted(results, key=lambda result: result.archive_ref)

    assert [result.reply.content for result in results] == ["Done."] * 3
    assert get_archive_status(ana, other.archive_ref) == PENDING
    assert ana.inspect(other.trace_id).archive.state == "pending"
    ana.delete(deleted.trace_id)

    server.kill()
    directory.unlink()
    # Each write to this device fails as on a full disk, and it needs no permission to mount.
    temporary_path = get_archive_path(server, blocked.archive_ref).with_suffix(".part")
    temporary_path.parent.mkdir(parents=True)
    temporary_path.symlink_to("/dev/full")
    server.start()
    wait_until(lambda: get_archive_status(ana, other.archive_ref) == STORED)
    assert get_archive_status(ana, blocked.archive_ref) == PENDING

    wait_until(lambda: "No space left on device" in server.log)
    temporary_path.unlink()
    wait_until(lambda: get_archive_status(ana, blocked.archive_ref) == STORED)
    assert ana.archive(blocked.archive_ref)["tool_call_count"] == 2
    assert ana.result(blocked.trace_id).reply == blocked.reply
    assert server.run_on_store(verify_store).problems == []
