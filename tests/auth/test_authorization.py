"""A traceId resolves to its own answer and rows, from the execution's record and never from derived state."""

import json
import threading

from tests.support.model import block_until, call, calls, say
from tests.support.server import make_unique_text


def run_two_turns(ana, model):
    session = ana.create_session("test")
    words = make_unique_text("first"), make_unique_text("second")
    for word in words:
        model.on(word, call("read_file", {"path": word}), say(f"**{word}** it is"))
    return session, words, [ana.run_turn(word, session) for word in words]


def test_turns_of_one_run_share_no_rows(server, ana, model):
    session, words, results = run_two_turns(ana, model)
    assert results[0].agent_run.run_id == results[1].agent_run.run_id
    for result, word, other in zip(results, words, words[::-1], strict=True):
        trace = ana.trace(result.trace_id)
        assert [row.kind for row in trace.rows] == ["request", "setup", "tool", "assistant", "terminal"]
        assert {event.command_id for event in trace.events} == {result.command_id}
        output = server.run_cli("trace", result.trace_id, "--render", "web").stdout
        assert f"**{word}** it is" in output
        assert other not in output + trace.model_dump_json() + ana.inspect(result.trace_id).model_dump_json()
    assert [item.content for item in ana.messages(session.session_id)][1::2] == [f"**{w}** it is" for w in words]


def test_derived_state_never_selects_answer(server, ana, model):
    session, gate, prompt = ana.create_session("test"), threading.Event(), make_unique_text()
    first = ana.run_turn("first", session)
    model.on(prompt, block_until(gate, say("second answer")))
    second = ana.start(prompt, session)

    def corrupt_derived_state():
        server.run_sql(f"UPDATE sessions SET last_trace_id = '{first.trace_id}' WHERE id = '{session.session_id}'")
        server.run_sql(f"UPDATE commands SET preview = 'echo: first' WHERE trace_id = '{second}'")

    corrupt_derived_state()
    pending = ana.http.get(f"/v1/agent/chat/result/{second}")
    assert (pending.status_code, pending.json()["reply"]) == (202, None)
    gate.set()
    assert ana.wait(second).reply.content == "second answer"
    corrupt_derived_state()
    items = json.loads(server.run_cli("session", "list", "--json").stdout)["items"]
    assert (items[0]["sessionId"], items[0]["lastTraceId"]) == (session.session_id, first.trace_id)
    result = json.loads(server.run_cli("result", second, "--json").stdout)
    assert result["finalResponse"] == {"traceId": second, "text": "second answer"}
    assert result["terminalEvidence"]["traceId"] == second


def test_deleted_execution_has_no_answer(server, ana, model):
    _, _, (first, second) = run_two_turns(ana, model)
    ana.delete(second.trace_id)
    for view in ("result", "trace", "inspect"):
        response = ana.http.get(f"/v1/agent/chat/{view}/{second.trace_id}")
        assert (response.status_code, list(response.json())) == (409, ["error"])
        assert response.json()["error"]["code"] == "agentrun_trace_command_not_found"
        assert ana.http.get(f"/v1/agent/chat/{view}/never-sent").json()["error"]["code"] == "trace_not_found"
    failed = server.run_cli("result", second.trace_id, status=1)
    assert (failed.stdout, "agentrun_trace_command_not_found" in failed.stderr) == ("", True)
    assert ana.result(first.trace_id).reply == first.reply


def test_missing_events_are_reported_with_result(server, ana):
    result = ana.run_turn("hello")
    server.run_sql(f"DELETE FROM events WHERE command_id = '{result.command_id}'")
    reloaded = ana.result(result.trace_id)
    assert (reloaded.trace_status, reloaded.reply.content) == ("missing", "echo: hello")


def test_last_of_250_turns_is_found(server, ana):
    session = ana.create_session("test")
    sent = [ana.send(session, f"turn {number}") for number in range(1, 251)]
    assert server.run_cli("result", sent[-1].trace_id, "--wait").stdout == "echo: turn 250\n"
    run, items, after = f"/api/v1/runs/{sent[0].agent_run.run_id}", [], 0
    while after is not None:
        page = ana.http.get(f"{run}/commands", params={"afterSeq": after}).json()
        items, after = items + page["items"], page["nextAfterSeq"]
    assert [(item["seq"], item["idempotencyKey"]) for item in items] == list(enumerate((t.trace_id for t in sent), 1))
    assert ana.http.get(f"{run}/commands/{sent[-1].execution_id}/result").json()["reply"]["content"] == "echo: turn 250"
    events = ana.http.get(f"{run}/events", params={"limit": 5000}).json()["items"]
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    ends = [event["commandId"] for event in events if event["type"] == "command.ended"]
    assert ends == [turn.execution_id for turn in sent]


def test_last_of_6000_events_is_found(server, ana, model):
    prompt = make_unique_text()
    model.on(prompt, calls(*(call("count", {"n": n}) for n in range(3000))), say("the very end"))
    result = ana.run_turn(prompt)
    assert (len(result.runner_trace.events), result.runner_trace.events_compacted) == (40, True)
    events = ana.events(result)
    assert len(events) == result.runner_trace.event_count > 6000
    assert (events[-1].type, events[-1].seq) == ("command.ended", result.terminal_evidence.seq)

    tools = ana.get_tool_rows(result.trace_id)
    assert [(json.loads(row.input)["n"], row.status) for row in tools] == [(n, "failure") for n in range(3000)]
    assert "the very end" in server.run_cli("trace", result.trace_id, "--render", "web").stdout[-400:]
    logs = ana.logs(result.trace_id, offset=5500, limit=450)
    assert ([line.seq for line in logs.items], logs.total) == (list(range(5501, 5951)), len(events))
