"""Each stored event is sent as one frame: exactly once, in order, with its rows."""

import json
import threading

import pytest

from tests.support.model import block_until, call, calls, fail, say
from tests.support.server import make_unique_text
from tests.support.websocket import get_seqs, get_snapshot, get_stored_seqs, join_streamed_text, open_socket
from wakeline.client import ApiError

LIST_FILES = call("list_files")


def merge_rows(frames):
    return list({row["rowId"]: row for frame in frames for row in frame.get("rows", ())}.values())


def test_frames_match_trace_rows(ana, model):
    model.on(
        prompt := make_unique_text(), calls(call("shell", {"command": "echo hi"}), text="First this."), say("Done.")
    )
    with open_socket(ana) as socket:
        socket.subscribe(trace_id := ana.start(prompt, "always_ask"))
        frames = socket.receive_until("APPROVAL_REQUESTED")
        ana.decide(trace_id, frames[-1]["requestId"], "approved")
        frames += socket.receive_until()
        assert socket.has_no_pending_frame()

    trace = ana.http.get(f"/executions/{trace_id}/trace").json()
    assert get_seqs(frames) == [event["seq"] for event in trace["events"]]
    assert merge_rows(frames) == trace["rows"] == get_snapshot(ana, trace_id)["rows"]
    assert sum(frame.get("noise", 0) for frame in frames) == trace["noiseEventCount"]
    assert {(frame["executionId"], frame["traceId"]) for frame in frames} == {(trace["executionId"], trace_id)}
    assert [frame["type"] for frame in frames if frame["seq"] and frame["type"] != "EXECUTION_PROGRESS"] == [
        "EXECUTION_START",
        "TOOL_EXECUTION_STARTED",
        "APPROVAL_REQUESTED",
        "APPROVAL_RESOLVED",
        "TOOL_EXECUTION_COMPLETED",
        "EXECUTION_COMPLETE",
    ]
    assert join_streamed_text(frames).endswith("Done.")


def test_reconnect_after_end_gets_remaining_frames(ana, model):
    gate = threading.Event()
    model.on(prompt := make_unique_text(), block_until(gate, calls(*[LIST_FILES] * 7)), say("Done."))
    with open_socket(ana) as socket:
        socket.subscribe(trace_id := ana.start(prompt))
        gate.set()
        assert get_seqs(socket.receive_frame() for _ in range(5)) == [1, 2, 3, 4, 5]
    ana.wait(trace_id)
    with open_socket(ana) as socket:
        socket.subscribe(trace_id, afterSeq=5)
        assert get_seqs(socket.receive_until()) == list(range(6, 21))
        socket.subscribe(trace_id, afterSeq=20)
        assert socket.has_no_pending_frame()


def test_simultaneous_events_have_increasing_seqs(ana, model):
    gate = threading.Event()
    model.on(prompt := make_unique_text(), block_until(gate, calls(*[LIST_FILES] * 120)), say("Done."))
    with open_socket(ana) as socket:
        socket.subscribe(trace_id := ana.start(prompt))
        frames = [socket.receive_frame()]
        gate.set()
        frames += socket.receive_until()
    assert get_seqs(frames) == get_stored_seqs(ana, trace_id) == list(range(1, 247))
    assert merge_rows(frames) == ana.http.get(f"/executions/{trace_id}/trace").json()["rows"]


def test_session_subscription_spans_runs_and_resumes(ana, model):
    session = ana.create_session("test")
    model.on(stalled_prompt := make_unique_text(), block_until(threading.Event(), say("never")))
    with open_socket(ana) as socket:
        socket.subscribe(session.session_id, "session")
        turns = [ana.start(message, session) for message in ("one", stalled_prompt)]
        frames = socket.receive_until()
        ana.http.post(f"/api/v1/runs/{frames[0]['runId']}/cancel").raise_for_status()
        turns.append(ana.start("three", session))
        frames = [frame for frame in frames + socket.receive_until() + socket.receive_until() if frame["seq"]]

        assert [(frame["traceId"], frame["type"]) for frame in frames if frame["eventType"] == "command.ended"] == list(
            zip(turns, ["EXECUTION_COMPLETE", "EXECUTION_CANCELLED", "EXECUTION_COMPLETE"], strict=True)
        )
        assert get_seqs(frames) == sorted(
            get_stored_seqs(ana, turns[0]) + get_stored_seqs(ana, turns[1])
        ) + get_stored_seqs(ana, turns[2])
        for index in (3, len(frames) - 2):
            socket.subscribe(session.session_id, "session", runId=frames[index]["runId"], afterSeq=frames[index]["seq"])
            assert [socket.receive_frame() for _ in frames[index + 1 :]] == frames[index + 1 :]
        socket.subscribe(session.session_id, "session", afterSeq=2)
        assert socket.receive_frame()["error"]["code"] == "ambiguous_cursor"


def test_socket_separates_queued_turns_and_unsubscribes(ana, model):
    gate, session = threading.Event(), ana.create_session("test")
    model.on(blocked_prompt := make_unique_text(), block_until(gate, say("one")))
    first, second, third = (ana.start(message, session) for message in (blocked_prompt, "two", "three"))
    with open_socket(ana) as socket:
        socket.subscribe(second)
        assert socket.receive_frame()["traceId"] == second
        socket.send({"type": "UNSUBSCRIBE", "scope": {"type": "execution", "executionId": second}})
        socket.subscribe(first)
        socket.subscribe(third)
        gate.set()
        frames = socket.receive_until() + socket.receive_until()
    assert {frame["traceId"] for frame in frames} == {first, third}
    for turn, text in {first: "one", third: "echo: three"}.items():
        turn_frames = [frame for frame in frames if frame["traceId"] == turn]
        assert get_seqs(turn_frames) == get_stored_seqs(ana, turn) and join_streamed_text(turn_frames) in ("", text)


def test_nodes_and_iterations_have_frames(ana):
    loop = {"type": "loop", "for_each": [{"a": 1}, {}], "on_error": "continue", "concurrency": 1}
    body = {"pick": {"type": "set", "value": "{{ item.a }}"}}
    frames = list(ana.follow(ana.run({"name": "live", "nodes": {"each": loop | {"nodes": body}}}).trace_id))
    assert [(frame.type, frame.cid, frame.index) for frame in frames if frame.cid] == [
        ("LOOP_ITERATION_STARTED", "each", 0),
        ("LOOP_ITERATION_COMPLETED", "each", 0),
        ("LOOP_ITERATION_STARTED", "each", 1),
        ("LOOP_ITERATION_FAILED", "each", 1),
    ]
    end_types = {frame.node_id: frame.type for frame in frames if frame.event_type == "node.ended"}
    assert end_types == {"each.0.pick": "NODE_COMPLETE", "each.1.pick": "NODE_FAILED", "each": "NODE_COMPLETE"}
    rows = {row.row_id: row for frame in frames for row in frame.rows}
    assert list(rows.values()) == ana.trace(frames[0].execution_id).rows


def test_follow_prints_blocked_turn_as_failed(server, ana, model):
    model.on(prompt := make_unique_text(), fail(401))
    trace_id = ana.start(prompt)
    lines = server.run_cli("trace", trace_id, "--follow", "--json", status=1).stdout.splitlines()
    frames = [json.loads(line) for line in lines]
    assert get_seqs(frames) == get_stored_seqs(ana, trace_id)
    assert (frames[-1]["type"], frames[-1]["status"]) == ("EXECUTION_FAILED", "blocked")
    assert frames[-1]["error"]["code"] == ana.result(trace_id).error.code
    assert list(ana.follow(trace_id, after_seq=frames[-1]["seq"])) == []


@pytest.mark.parametrize(
    ("statement", "state"),
    [
        ("UPDATE execution_retention SET trace_expires_at = 1 WHERE execution_id = '{}'", "expired"),
        ("DELETE FROM events WHERE command_id = '{}'", "missing"),
    ],
)
def test_expired_or_missing_trace_is_reported(server, ana, statement, state):
    result = ana.run_turn("hello")
    server.run_sql(statement.format(result.execution_id))
    assert (ana.snapshot(result.trace_id).trace_status, ana.snapshot(result.trace_id).rows) == (state, [])
    with pytest.raises(ApiError) as raised:
        list(ana.follow(result.trace_id))
    assert (raised.value.status, raised.value.code) == (410, f"trace_{state}")
    with open_socket(ana) as socket:
        socket.subscribe(result.session_id, "session")
        next_trace_id = ana.start("next", ana.session(result.session_id))
        assert {frame["traceId"] for frame in socket.receive_until()} == {next_trace_id}


def test_invalid_messages_leave_socket_open(ana):
    with open_socket(ana) as socket:
        socket.connection.send("{")
        socket.send({"type": "HELLO"})
        socket.subscribe("any", afterSeq=-1)
        socket.subscribe("any", cursor=1)
        errors = [socket.receive_frame()["error"] for _ in range(4)]
        assert {error["code"] for error in errors} == {"invalid_message"}
        assert "afterSeq" in errors[2]["message"] and "cursor: unknown field" in errors[3]["message"]
        assert socket.has_no_pending_frame()
