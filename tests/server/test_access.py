"""Authorization between users, admins and runners."""

import contextlib

import pytest

from tests.support.model import call, say
from tests.support.server import User, make_unique_text, wait_until


def test_other_users_record_returns_not_found(server, ana):
    ben, result = server.get_user("ben"), ana.run_turn("hello")
    existing_ids = result.trace_id, result.command_id, result.session_id, result.agent_run.run_id, result.archive_ref
    missing_ids = "trc_none", "cmd_none", "ses_none", "run_none", "0" * 32

    def send_requests(trace, command, session, run, ref):
        requests = [
            *(("GET", f"/v1/agent/chat/{view}/{trace}?owner=ana", None) for view in ("result", "trace", "inspect")),
            *(("GET", f"/executions/{command}{view}", None) for view in ("", "/trace", "/logs", "/export")),
            *(
                ("POST", f"/executions/{command}/{suffix}", None)
                for suffix in ("cancel", "pause", "resume", "retry", "pin")
            ),
            *(
                ("GET", f"/api/v1/runs/{run}{suffix}", None)
                for suffix in ("", "/commands", f"/commands/{command}", "/events")
            ),
            *((method, f"/v1/agent/sessions/{session}", None) for method in ("GET", "DELETE")),
            ("GET", f"/v1/agent/sessions/{session}/messages", None),
            ("GET", f"/executions/archives/{ref}", None),
            ("DELETE", f"/executions/{command}", None),
            ("POST", f"/api/v1/runs/{run}/cancel", None),
            ("POST", f"/executions/{command}/approve", {"requestId": "apr_1", "decision": "approved"}),
            ("POST", "/v1/agent/chat", {"message": "hi", "sessionId": session}),
            ("POST", "/v1/agent/chat/cancel", {"traceId": trace}),
        ]
        responses = (ben.http.request(method, path, json=body) for method, path, body in requests)
        return [(response.status_code, response.text) for response in responses]

    assert (outcomes := send_requests(*existing_ids)) == send_requests(*missing_ids)
    assert {status for status, _ in outcomes} == {404}
    for listing in ("/executions", "/v1/agent/sessions"):
        assert {item["owner"] for item in ben.http.get(listing).json()["items"]} <= {"ben"}


def test_listing_other_owner_is_forbidden(server, ana):
    for listing in ("/executions", "/v1/agent/sessions", "/workflows", "/approvals", "/usage", "/audit"):
        assert ana.http.get(f"{listing}?owner=ana").status_code == 200
        responses = [ana.http.get(f"{listing}?owner={name}") for name in ("admin", "nobody")]
        assert {(response.status_code, response.json()["error"]["code"]) for response in responses} == {
            (403, "admins_only")
        }


def test_write_for_other_owner_keeps_own_workflow(server, ana):
    path = f"/workflows/{make_unique_text('flow')}"
    original, replacement = (
        {"definition": {"name": name, "nodes": {"a": {"type": "set", "value": 1}}}} for name in "ab"
    )
    for user in (ana, server.admin):
        assert user.http.put(path, json=original).is_success
        assert user.http.put(f"{path}?owner=ben", json=replacement).json()["error"]["code"] == "not_owner"
        assert user.http.delete(f"{path}?owner=ben").status_code == 404
        assert user.http.get(path).json()["name"] == "a"
    assert ana.http.get(f"{path}?owner=admin").status_code == 404


def test_owner_parameter_excludes_other_users(server, ana):
    result, admin = ana.run_turn("hello"), server.admin.http
    for path in (f"/executions/{result.command_id}", f"/v1/agent/sessions/{result.session_id}"):
        assert admin.delete(f"{path}?owner=ben").status_code == 404
        assert admin.get(f"{path}?owner=ana").status_code == 200
    definition = {"name": "a", "nodes": {"a": {"type": "set", "value": 1}}}
    for path, body in (
        ("/executions", {"definition": definition}),
        ("/v1/agent/sessions", {"providerProfile": "test"}),
    ):
        assert admin.post(f"{path}?owner=ana", json=body).json()["error"]["code"] == "not_owner"


def test_repeated_admin_delete_keeps_other_user(server, ana):
    trace_id, admin = make_unique_text("nightly"), server.admin
    for user in (ana, admin):
        user.wait(user.send(user.create_session("test"), "hello", trace_id=trace_id).trace_id)
    path = f"/executions/{trace_id}"
    assert [admin.http.delete(url).status_code for url in (path, path, f"{path}?owner=ana")] == [204, 409, 204]


def test_admin_read_of_shared_trace_id(server, ana):
    """The admin must name the owner, and the read is audited."""
    trace_id, users = make_unique_text("shared"), (ana, server.get_user("ben"))
    turns = [user.send(user.create_session("test"), user.name, trace_id=trace_id) for user in users]
    assert [user.wait(trace_id).reply.content for user in users] == ["echo: ana", "echo: ben"]
    path = f"/v1/agent/chat/result/{trace_id}"
    assert server.admin.http.get(path).json()["error"]["details"] == {"owners": ["ana", "ben"]}
    assert server.admin.http.get(f"{path}?owner=ben").json()["reply"]["content"] == "echo: ben"
    audit_rows = [
        server.run_sql(f"SELECT actor, action, owner FROM audit WHERE target = '{turn.execution_id}'") for turn in turns
    ]
    assert audit_rows == [[], [("admin", "privileged_read", "ben")]]


def test_revoked_key_fails_immediately(server):
    user = server.get_user(make_unique_text("user"))
    new_key = server.run_cli("user", "rotate", user.name, *server.store_options).stdout.strip()
    assert user.http.get("/v1/me").status_code == 401
    with contextlib.closing(User(server.url, user.name, new_key)) as rotated:
        assert rotated.me().name == user.name
        server.run_cli("user", "remove", user.name, *server.store_options)
        assert rotated.http.get("/v1/me").status_code == 401


def test_removing_user_cancels_their_executions(server):
    user = server.get_user(make_unique_text("user"))
    append = {"type": "shell", "run": "echo x >> count; sleep 0.05"}
    loop = {"type": "loop", "count": 5000, "concurrency": 1, "nodes": {"append": append}}
    execution_id = user.run({"name": "long", "nodes": {"each": loop}}).execution_id
    count_file = server.get_directory(execution_id) / "work/count"
    wait_until(count_file.exists)

    assert "Executions canceled: 1." in server.run_cli("user", "remove", user.name, *server.store_options).stdout
    assert server.admin.execution(execution_id).status == "canceled"


def test_runner_key_is_read_only_and_scoped(server, ana, model):
    """The key reads only its session, and expires with its attempt."""
    admin, prompt = server.admin, make_unique_text()
    other_ids = [admin.run_turn("another session").execution_id, ana.run_turn("another user").execution_id]
    model.on(prompt, call("shell", {"command": "echo $WAKELINE_API_KEY"}), call("list_files"), say("done"))
    trace_id = admin.start(prompt, "always_ask")
    admin.decide(trace_id, admin.wait_for_approvals(trace_id)[0].request_id, "approved")
    key = (
        model.wait_for(lambda model_request: model_request.prompt == prompt and model_request.results)
        .results[0]
        .strip()
    )
    [request] = admin.wait_for_approvals(trace_id)

    with contextlib.closing(User(server.url, "runner", key)) as runner:
        assert [info.trace_id for info in runner.executions().items] == [trace_id]
        assert key not in runner.trace(trace_id).model_dump_json()
        assert [runner.http.get(f"/executions/{other_id}").status_code for other_id in other_ids] == [404, 404]
        decision = {"requestId": request.request_id, "decision": "approved"}
        assert runner.http.post(f"/executions/{trace_id}/approve", json=decision).status_code == 403
        admin.cancel(trace_id)
        assert runner.http.get(f"/executions/{trace_id}").status_code == 401


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        ({"providerProfile": "private"}, 403, "profile_forbidden"),
        ({"providerProfile": "nope"}, 422, "unknown_profile"),
        ({"providerProfile": "test", "workspace": "nope"}, 422, "unknown_workspace"),
    ],
)
def test_session_needs_permitted_profile_and_workspace(ana, body, status, code):
    response = ana.http.post("/v1/agent/sessions", json=body)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
