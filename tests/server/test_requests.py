"""Request validation, limits and the error format."""

import threading

import pytest

from tests.support.model import block_until, say
from tests.support.server import make_unique_text
from wakeline.core.limits import MIB

JSON_HEADERS = {"Content-Type": "application/json"}


def get_status_and_code(response):
    error = response.json()["error"]
    assert error["message"]
    return response.status_code, error["code"]


def test_unknown_query_parameter_is_rejected(ana):
    for name, suggestion in (("statu", "status"), ("session_id", "sessionId"), ("owners", "owner")):
        response = ana.http.get("/executions", params={name: "failed"})
        assert (get_status_and_code(response), f"did you mean {suggestion}?" in response.text) == (
            (422, "invalid_request"),
            True,
        )
    for path, accepted in (("/usage?workflowId=x", "since"), ("/executions?department=x", "workflowId")):
        response = ana.http.get(path)
        assert (get_status_and_code(response), accepted in response.text) == ((422, "invalid_request"), True)


def test_repeated_query_parameter_is_rejected(ana):
    assert get_status_and_code(ana.http.get("/executions?status=failed&status=blocked")) == (422, "invalid_request")


@pytest.mark.parametrize(
    ("fields", "status", "code"),
    [
        ({"message": "é" * (MIB // 2 + 1)}, 413, "message_too_large"),
        ({"message": " \n"}, 422, "invalid_request"),
        ({"history": []}, 422, "invalid_request"),
        ({"traceId": "cmd_1"}, 422, "invalid_request"),
        ({"traceId": "a/b"}, 422, "invalid_request"),
        ({"traceId": "a\n"}, 422, "invalid_request"),
        ({"threadId": "thr_other"}, 409, "session_mismatch"),
        ({"conversationId": "cnv_other"}, 409, "session_mismatch"),
        ({"providerProfile": "always_ask"}, 409, "session_mismatch"),
    ],
)
def test_invalid_turn_is_rejected_and_not_stored(ana, fields, status, code):
    session_id = ana.create_session("test").session_id
    response = ana.http.post("/v1/agent/chat", json={"message": "hi", "sessionId": session_id} | fields)
    assert (get_status_and_code(response), ana.session(session_id).turn_count) == ((status, code), 0)


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        pytest.param(b" " * (16 * MIB + 1), 413, "body_too_large", id="large"),
        pytest.param(b"[" * 65 + b"]" * 65, 413, "json_too_deep", id="deep"),
        pytest.param(b"[" * 100_000, 413, "json_too_deep", id="deeper"),
        (b'{"message": NaN}', 422, "invalid_json"),
        (rb'{"message": "\ud800"}', 422, "invalid_json"),
        (b'{"message": "\xff"}', 422, "invalid_json"),
        (b"[]", 422, "invalid_request"),
        (b"", 422, "invalid_request"),
    ],
)
def test_invalid_body_has_specific_code(ana, body, status, code):
    assert get_status_and_code(ana.http.post("/v1/agent/chat", content=body, headers=JSON_HEADERS)) == (status, code)


def test_route_without_body_rejects_fields(ana):
    pin_path = f"/executions/{(id := ana.run_turn('hello').trace_id)}/pin"
    assert get_status_and_code(ana.http.post(pin_path, json={"until": "2030-01-01"})) == (422, "invalid_request")
    assert not ana.execution(id).pinned
    assert ana.http.post(pin_path, json={}).json()["pinned"]


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/nowhere", 404),
        ("/v1/agent/chat", 405),
        ("/v1/agent/chat/result/a?wait=61", 422),
        ("/v1/agent/chat/trace/a?limit=5001", 422),
        ("/executions?status=done", 422),
        ("/executions?since=yesterday", 422),
        ("/executions/archives/not-a-ref", 400),
    ],
)
def test_errors_share_one_format(ana, path, status):
    assert get_status_and_code(ana.http.get(path))[0] == status


def test_only_health_and_sign_in_are_public(ana):
    paths = ana.http.get("/openapi.json").json()["paths"]
    statuses = {
        (path, ana.http.request(method, path, headers={"Authorization": "Bearer wlk_wrong"}).status_code)
        for path, methods in paths.items()
        for method in methods
    }
    assert {entry for entry in statuses if entry[1] != 401} == {("/healthz", 200), ("/auth/session", 403)}


def test_resend_of_largest_message_is_idempotent(ana):
    session, trace_id, message = ana.create_session("test"), make_unique_text("mine"), "x" * MIB
    first, second = (ana.send(session, message, trace_id=trace_id) for _ in range(2))
    assert first.execution_id == second.execution_id
    other = {"message": "other", "sessionId": session.session_id, "traceId": trace_id}
    assert get_status_and_code(ana.http.post("/v1/agent/chat", json=other)) == (409, "idempotency_conflict")
    assert ana.wait(trace_id).reply.content == f"echo: {message}"


def test_active_and_history_lists(ana, model):
    """Also checks that a session cannot be deleted while a turn is running."""
    session, gate = ana.create_session("test"), threading.Event()
    completed = ana.run_turn("first", session).trace_id
    model.on(prompt := make_unique_text(), block_until(gate, say("done")))
    running = ana.start(prompt, session)

    def list_trace_ids(view=None, **query):
        return [info.trace_id for info in ana.executions(view, session_id=session.session_id, **query).items]

    assert (list_trace_ids(), list_trace_ids("active"), list_trace_ids("history")) == (
        [running, completed],
        [running],
        [completed],
    )
    assert list_trace_ids(status="completed") == list_trace_ids(offset=1, limit=1) == [completed]
    assert get_status_and_code(ana.http.delete(f"/v1/agent/sessions/{session.session_id}"))[0] == 409
    gate.set()
    ana.wait(running)
    ana.delete_session(session.session_id)
    assert get_status_and_code(ana.http.get(f"/v1/agent/chat/result/{running}")) == (404, "trace_not_found")


@pytest.mark.parametrize("trace_id", ["active", "history", "archives"])
def test_trace_id_may_equal_route_name(ana, trace_id):
    id = ana.send(ana.create_session("test"), make_unique_text(), trace_id=trace_id).execution_id
    assert ana.execution(trace_id, wait=30).status == "completed"
    assert ana.execution(trace_id).execution_id == id
    for part in ("trace", "trace-snapshot", "logs", "export", "diff", "submission", "containers/each/iterations"):
        by_name, by_id = (ana.http.get(f"/executions/{key}/{part}") for key in (trace_id, id))
        assert (by_name.status_code, by_name.text) == (by_id.status_code, by_id.text)
    assert id in [info.execution_id for info in ana.executions("history").items]
    assert ana.cancel(trace_id).execution_id == id
    ana.delete(trace_id)
