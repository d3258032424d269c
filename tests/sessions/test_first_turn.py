import pytest

from tests.support.model import call, say
from tests.support.server import format_profile, format_table, make_unique_text


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_turn_is_approved_answered_and_traced(serve, model, request, database, tmp_path):
    (tmp_path / "notes.txt").write_text("three\nsmall\nlines\n")
    store_url = request.getfixturevalue("postgres").create_database() if database == "postgres" else None
    server = serve(
        format_profile("test", model),
        format_table("workspaces.default", path=tmp_path, members=["ana"]),
        store_url=store_url,
    )
    prompt = make_unique_text()
    model.on(
        prompt, call("shell", {"command": "wc -l < notes.txt"}), lambda request: say(f"It has {request.results[0]}")
    )

    trace_id = server.ana.start(prompt)
    [approval] = server.ana.wait_for_approvals(trace_id)
    assert approval.arguments == {"command": "wc -l < notes.txt"}
    server.ana.decide(trace_id, approval.request_id, "approved")
    result = server.ana.wait(trace_id)

    assert result.reply.content.strip() == "It has 3"
    kinds = [row.kind for row in server.ana.trace(trace_id).rows]
    assert kinds == ["request", "setup", "tool", "approval", "assistant", "terminal"]
    assert server.ana.archive(result.archive_ref)["statuses"] == {"success": 1}
    assert [line.level for line in server.ana.logs(trace_id, level="INFO").items] == ["INFO"] * 7
    assert [attempt.attempt for attempt in server.ana.inspect(trace_id).attempts] == [1]
    assert server.stop() == 0
    assert "All is in order" in server.run_cli("verify", *server.store_options).stdout
