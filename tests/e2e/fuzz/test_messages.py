"""WebSocket messages and MCP requests."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.e2e.fuzz.mutation import build_fuzz_settings, draw_mutation, draw_splice, edge_texts
from tests.support.server import make_unique_text
from tests.support.websocket import open_socket

SENTINEL_SCOPE = {"type": "execution", "executionId": "nothing"}
JSON_RPC_ERRORS = (-32700, -32600, -32601, -32602)


@pytest.fixture(scope="module")
def turn(target):
    return target.ana.run_turn(make_unique_text())


def corrupted(samples):
    return st.sampled_from(samples).flatmap(
        lambda sample: (
            draw_mutation(sample, max_mutations=2).map(json.dumps) | draw_splice(json.dumps(sample), edge_texts)
        )
    )


@build_fuzz_settings(30)
@given(data=st.data())
def test_socket_survives_any_message(target, turn, data):
    scopes = [{"type": "execution", "executionId": turn.trace_id}, {"type": "session", "sessionId": turn.session_id}]
    samples = [{"type": "SUBSCRIBE", "scope": scope, "afterSeq": 1, "runId": turn.agent_run.run_id} for scope in scopes]
    with open_socket(target.ana) as socket:
        for message in data.draw(
            st.lists(corrupted([*samples, {"type": "UNSUBSCRIBE", "scope": scopes[0]}]), max_size=4)
        ):
            socket.connection.send(message.encode(errors="surrogatepass"))
        socket.send({"type": "SUBSCRIBE", "scope": SENTINEL_SCOPE})
        while (frame := socket.receive_frame()).get("scope") != SENTINEL_SCOPE:
            assert frame["type"] != "ERROR" or (frame["status"] < 500 and frame["error"]["message"])


@build_fuzz_settings(50)
@given(data=st.data())
def test_mcp_request_succeeds_or_reports_cause(target, turn, data):
    filters = {"status": "completed", "session_id": turn.session_id, "since": "2020-01-01T00:00:00Z", "offset": 0}
    calls = [
        ("get_execution_trace", {"archive_ref": turn.archive_ref, "mode": "detail", "from_step": 1}),
        ("get_execution_trace", {"trace_key": f"{turn.session_id}:1"}),
        ("get_execution_trace", {"execution_id": turn.execution_id, "from_step": 1}),
        ("list_executions", filters | {"workflow_id": "kept"}),
        ("search_executions", filters | {"query": "prompt", "limit": 5}),
    ]
    name, arguments = data.draw(st.sampled_from(calls))
    arguments = data.draw(draw_mutation(arguments, max_mutations=2))
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
    body = data.draw(st.just(json.dumps(request)) | corrupted([request])).encode(errors="surrogatepass")
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    response = target.ana.http.post("/mcp", content=body, headers=headers)

    assert response.status_code < 500, response.text
    if response.status_code != 202 and "error" in (reply := response.json()):
        assert reply["error"]["code"] in JSON_RPC_ERRORS and reply["error"]["message"], reply
