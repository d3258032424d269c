"""Log records, and the error bodies of both OTLP routes."""

import json

import pytest
from google.rpc.status_pb2 import Status

from tests.ingest.otlp.builders import generate_trace_id, make_log_record, make_span, post_logs, post_spans
from tests.support.secrets import PLANTED_SECRETS

INTERACTION = {"gen_ai.operation.name": "invoke_agent", "user_prompt": "Why?"}


def make_claude_request(trace_id, number, finish_reason, source="sdk", **fields):
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.response.finish_reasons": finish_reason,
        "query_source_safe": source,
    }
    return make_span(trace_id, number, 1, "claude_code.llm_request", attributes, **fields)


def make_claude_response(trace_id, request_number, text, source="sdk"):
    attributes = {"response": text, "query_source": source}
    return make_log_record(
        trace_id, 1, "", attributes, second=request_number + 0.251, body="claude_code.assistant_response"
    )


@pytest.mark.parametrize(
    ("last_request", "expected_answer"),
    [(None, ""), ("failed", ""), ("max_tokens", ""), ("end_turn", "So.")],
)
def test_claude_final_response_is_answer(ana, last_request, expected_answer):
    trace_id = generate_trace_id()
    records = [
        make_claude_response(trace_id, 2, "Let me look."),
        make_claude_response(trace_id, 4, "A title", "session_title"),
    ]
    spans = [
        make_claude_request(trace_id, 2, "tool_use"),
        make_claude_request(trace_id, 4, "end_turn", "session_title"),
    ]
    if last_request == "failed":
        spans.append(make_claude_request(trace_id, 3, "", status={"code": 2}))
    elif last_request:
        spans.append(make_claude_request(trace_id, 3, last_request))
        records.append(make_claude_response(trace_id, 3, "So."))
    post_logs(ana, *records)
    post_spans(ana, make_span(trace_id, 1, None, "claude_code.interaction", INTERACTION), *spans, final=True)
    assert (ana.execution(trace_id).preview, ana.result(trace_id).reply.content) == ("Why?", expected_answer)


def test_truncated_claude_response_is_not_answer(ana):
    trace_id = generate_trace_id()
    post_logs(ana, make_claude_response(trace_id, 2, "Beca\n\n[TRUNCATED - Content exceeds 60KB limit]"))
    interaction = make_span(trace_id, 1, None, "claude_code.interaction", INTERACTION)
    post_spans(ana, interaction, make_claude_request(trace_id, 2, "end_turn"), final=True)
    assert ana.result(trace_id).reply.content == ""
    assert any(row.body.startswith("Beca") for row in ana.trace(trace_id).rows)


def test_claude_call_inherits_execution_failure(ana):
    trace_id = generate_trace_id()
    call = make_span(trace_id, 1, None, "claude_code.tool", {"gen_ai.tool.name": "Bash", "full_command": "cat missing"})
    post_spans(
        ana, make_span(trace_id, 2, 1, "claude_code.tool.execution", status={"code": 2, "message": "Exit 1"}), call
    )
    [row] = ana.get_tool_rows(trace_id)
    assert (row.title, row.status, row.body) == ("Bash: cat missing", "failure", "Exit 1")


def test_separate_log_messages_are_joined_and_masked(server, ana):
    trace_id, planted = generate_trace_id(), PLANTED_SECRETS[0]
    for second, (name, body) in enumerate(
        [
            ("gen_ai.user.message", {"content": "Earlier."}),
            ("gen_ai.user.message", {"content": "Why?"}),
            ("gen_ai.tool.message", {"content": planted.text}),
            ("gen_ai.choice", {"finish_reason": "stop", "message": {"content": "So."}}),
        ]
    ):
        post_logs(ana, make_log_record(trace_id, 1, name, second=second, body=json.dumps(body)))
    post_spans(ana, make_span(trace_id, 1, attributes={"gen_ai.operation.name": "chat"}), final=True)
    assert (ana.execution(trace_id).preview, ana.result(trace_id).reply.content) == ("Why?", "So.")
    assert "[REDACTED]" in ana.trace(trace_id).model_dump_json()
    assert planted.secret.encode() not in server.read_stored_bytes()


@pytest.mark.parametrize(("attributes", "expected_answer"), [({"response_truncated": "true"}, ""), ({}, "So.")])
def test_codex_answer_comes_from_main_agent(ana, attributes, expected_answer):
    """A truncated response is not an answer."""
    trace_id = generate_trace_id()
    post_logs(
        ana,
        make_log_record(trace_id, 9, "codex.agent_response", {"response": "So.", **attributes}, second=2),
        make_log_record(trace_id, 9, "codex.agent_response", {"response": "Done.", "agent.type": "subagent"}, second=3),
    )
    post_spans(ana, make_span(trace_id, 1), final=True)
    assert ana.result(trace_id).reply.content == expected_answer


def test_unrelated_and_spanless_records_are_dropped(ana):
    """Only a record with content but no span is reported as rejected."""
    trace_id = generate_trace_id()
    assert post_logs(ana, make_log_record(trace_id, 1, "", body="Listening on port 80")).json() == {}
    assert ana.http.get(f"/executions/{trace_id}").status_code == 404
    partial = post_logs(ana, make_log_record("", 1, "codex.user_prompt", {"prompt": "Why?"})).json()["partialSuccess"]
    assert partial["rejectedLogRecords"] == "1"
    assert "trace exporter" in partial["errorMessage"]


@pytest.mark.parametrize("path", ["/v1/traces", "/v1/logs"])
@pytest.mark.parametrize(("key", "status", "code"), [(None, 400, "invalid_"), ("unknown", 401, "invalid_key")])
def test_error_status_uses_request_encoding(ana, path, key, status, code):
    for media_type in ("application/x-protobuf", "application/json"):
        headers = {"Content-Type": media_type, "Authorization": f"Bearer {key or ana.key}"}
        response = ana.http.post(path, content=b"\xff\xff", headers=headers)
        assert (response.status_code, response.headers["content-type"]) == (status, media_type)
        is_json = media_type == "application/json"
        assert (response.json()["message"] if is_json else Status.FromString(response.content).message).startswith(code)
