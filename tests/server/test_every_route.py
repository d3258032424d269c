"""Calls every route in the OpenAPI document, so that a new route cannot omit authorization."""

import re
import threading

import httpx2

from tests.support.model import block_until, call, say
from tests.support.server import make_unique_text
from tests.workflows.support import make_loop, make_set, make_workflow, run_workflow
from wakeline.storage import users

PUBLIC_PATHS = {"/healthz", "/auth/session"}


def test_every_route_rejects_unauthorized_keys(server, model):
    owner, stranger, removed_user = (server.get_user(make_unique_text("user")) for _ in range(3))
    server.run_on_store(lambda store: store.db.write(users.remove_user, removed_user.name))
    marker = make_unique_text("marker")
    turn = owner.run_turn(marker, title=marker)
    waiting_trace_id = owner.start(marker, "always_ask")
    definition = make_workflow({"each": make_loop({"a": make_set(marker)}, count=1)}) | {"description": marker}
    owner.put_workflow(definition, workflow_id="stored")
    workflow_execution = run_workflow(owner, definition)

    # A runner of the same owner, in another session.
    prompt, gate = make_unique_text(), threading.Event()
    model.on(prompt, call("shell", {"command": "printf %s $WAKELINE_API_KEY"}), block_until(gate, say("done")))
    runner_trace_id = owner.start(prompt)
    runner_key = model.wait_for(lambda request: request.prompt == prompt and request.results).results[0]

    # A route with a parameter that is not named here fails the test.
    path_parameters = {
        "id": workflow_execution.execution_id,
        "trace_id": turn.trace_id,
        "session_id": turn.session_id,
        "run_id": turn.agent_run.run_id,
        "command_id": turn.execution_id,
        "ref": turn.archive_ref,
        "workflow_id": "stored",
        "grant_id": "any",
        "cid": "each",
        "path": "each",
        "index": 0,
    }
    bodies = {
        "/v1/agent/chat": {"message": "x", "sessionId": turn.session_id},
        "/v1/agent/chat/cancel": {"traceId": waiting_trace_id},
        "/executions/{id}/approve": {"requestId": "any", "decision": "approved"},
        "/executions": {"workflowId": "stored"},
    }
    private_values = [marker, turn.execution_id, workflow_execution.execution_id]
    before = owner.execution(workflow_execution.execution_id), owner.result(turn.trace_id)

    paths = owner.http.get("/openapi.json").json()["paths"]
    routes = [
        (method.upper(), path) for path, methods in paths.items() for method in methods if path not in PUBLIC_PATHS
    ]
    assert len(routes) > 45
    with httpx2.Client(base_url=server.url) as http:
        for method, path in routes:

            def send_request(key, method=method, path=path):
                headers = {"Authorization": f"Bearer {key}"} if key else {}
                body = None if method == "GET" else bodies.get(path)
                return http.request(method, path.format(**path_parameters), headers=headers, json=body)

            assert [send_request(key).status_code for key in (None, removed_user.key)] == [401, 401], (method, path)
            stranger_response, runner_response = send_request(stranger.key), send_request(runner_key)
            if method != "PUT" and (re.search("{", path) or (method == "POST" and path in bodies)):
                assert stranger_response.status_code == 404, (method, path)
            if method != "GET" or re.search("{", path):
                assert runner_response.status_code == (404 if method == "GET" else 403), (method, path)
            assert not any(text in stranger_response.text + runner_response.text for text in private_values), (
                method,
                path,
            )

    assert (owner.execution(workflow_execution.execution_id), owner.result(turn.trace_id)) == before
    assert owner.workflow("stored").version == 1
    gate.set()
    assert owner.wait(runner_trace_id).status == "completed"
