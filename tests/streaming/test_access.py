"""Browser sign-in, and authorization on the WebSocket."""

import concurrent.futures
import contextlib

import httpx2
import pytest
from websockets import ConnectionClosed, InvalidStatus

from tests.support.model import call
from tests.support.server import User, make_unique_text
from tests.support.websocket import Socket, open_socket
from wakeline.storage import users

NEW_SESSION = {"providerProfile": "test"}


def sign_in(server, token, **headers):
    return httpx2.post(f"{server.url}/auth/session", json={"token": token}, headers={"Origin": server.url} | headers)


def get_cookie(response):
    return response.raise_for_status().headers["set-cookie"].partition(";")[0]


def get_handshake_status(url, headers, query=""):
    with pytest.raises(InvalidStatus) as rejected, Socket(url, headers, query):
        pass
    return rejected.value.response.status_code


def wait_for_close(socket):
    code = socket.receive_until("ERROR")[-1]["error"]["code"]
    with pytest.raises(ConnectionClosed) as closed:
        socket.receive_until()
    return code, closed.value.rcvd.code


def test_link_signs_in_once(server):
    """Neither the link's token nor the cookie works as an API key."""
    link = server.run_on_store(lambda store: store.db.write(users.issue_link_token, "ana"))
    assert httpx2.get(f"{server.url}/v1/me", headers={"Authorization": f"Bearer {link}"}).status_code == 401
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        accepted, *rejected = sorted(
            threads.map(sign_in, [server] * 4, [link] * 4), key=lambda response: response.status_code
        )
    assert [response.status_code for response in rejected] == [401] * 3 and accepted.json()["name"] == "ana"
    attributes = accepted.headers["set-cookie"].lower().split("; ")
    assert {"httponly", "samesite=strict"} <= set(attributes) and "secure" not in attributes

    name, _, token = get_cookie(accepted).partition("=")
    me = httpx2.get(f"{server.url}/v1/me", headers={"Cookie": f"{name}={token}"})
    assert me.json() == accepted.json()
    assert (me.headers["cache-control"], me.headers["x-content-type-options"]) == ("no-store", "nosniff")
    for headers in ({"Authorization": f"Bearer {token}"}, {"Cookie": f"{name}={server.ana.key}"}):
        assert httpx2.get(f"{server.url}/v1/me", headers=headers).status_code == 401
    assert sign_in(server, token).status_code == 401
    assert sign_in(server, "x" * 5000).status_code == 413
    assert token.encode() not in server.read_stored_bytes()


@pytest.mark.parametrize(
    "foreign_headers",
    [
        {},
        {"Origin": "https://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ],
    ids=str,
)
def test_cookie_requires_same_origin(server, ana, foreign_headers):
    cookie = {"Cookie": get_cookie(sign_in(server, ana.key))}
    with httpx2.Client(base_url=server.url, headers=cookie) as browser:
        for response in (
            browser.post("/v1/agent/sessions", json=NEW_SESSION, headers=foreign_headers),
            browser.post("/auth/session", json={"token": ana.key}, headers=foreign_headers),
            browser.delete("/auth/session", headers=foreign_headers),
        ):
            assert (response.status_code, response.json()["error"]["code"]) == (403, "cross_origin")
        assert get_handshake_status(server.url, cookie | foreign_headers) == 403
        for own_headers in ({"Origin": server.url}, {"Sec-Fetch-Site": "same-origin"}):
            assert browser.post("/v1/agent/sessions", json=NEW_SESSION, headers=own_headers).status_code == 201


def test_socket_requires_key_in_header(server, ana):
    assert get_handshake_status(server.url, {}, f"?token={ana.key}") == 401
    assert get_handshake_status(server.url, {"Authorization": "Bearer wlk_wrong"}) == 401


def test_subscription_to_other_user_returns_not_found(server, ana):
    """An admin's subscription succeeds, and is audited."""
    bob, turn = server.get_user("bob"), ana.run_turn("hello")
    existing, missing = (bob.http.get(f"/executions/{id}/trace-snapshot") for id in (turn.execution_id, "cmd_none"))
    assert (existing.status_code, existing.content) == (404, missing.content)
    with open_socket(bob) as outsider, open_socket(server.admin) as admin:
        for kind, id in {"execution": turn.execution_id, "session": turn.session_id}.items():
            errors = []
            for name in (id, f"{id[:4]}none"):
                outsider.subscribe(name, kind)
                errors.append(outsider.receive_frame() | {"scope": None})
            assert errors[0] == errors[1] and errors[0]["error"]["code"] == f"{kind}_not_found"
            admin.subscribe(id, kind)
            assert admin.receive_until()[-1]["traceId"] == turn.trace_id
            assert server.run_sql(f"SELECT actor, action FROM audit WHERE target = '{id}'") == [
                ("admin", "privileged_read")
            ]


def test_socket_closes_when_credential_is_revoked(server, ana, model):
    removed_user = server.get_user(make_unique_text("removed"))
    browser = {"Cookie": get_cookie(sign_in(server, ana.key)), "Origin": server.url}
    model.on(prompt := make_unique_text(), call("shell", {"command": "echo $WAKELINE_API_KEY"}), call("list_files"))
    trace_id = ana.start(prompt, "always_ask")
    ana.decide(trace_id, ana.wait_for_approvals(trace_id)[0].request_id, "approved")
    key = model.wait_for(lambda request: request.prompt == prompt and request.results).results[0].strip()
    assert sign_in(server, key).status_code == 401

    with (
        contextlib.closing(User(server.url, "runner", key)) as runner,
        open_socket(runner) as runner_socket,
        open_socket(removed_user) as removed_socket,
        Socket(server.url, browser) as browser_socket,
    ):
        runner_socket.subscribe(ana.run_turn("another session").execution_id)
        assert runner_socket.receive_frame()["error"]["code"] == "execution_not_found"
        browser_socket.subscribe(trace_id)
        assert browser_socket.receive_frame()["type"] == "EXECUTION_START"
        ana.cancel(trace_id)
        server.run_on_store(lambda store: store.db.write(users.remove_user, removed_user.name))
        assert httpx2.delete(f"{server.url}/auth/session", headers=browser).status_code == 204
        assert [wait_for_close(socket) for socket in (runner_socket, removed_socket)] == [("invalid_key", 1008)] * 2
        assert wait_for_close(browser_socket) == ("signed_out", 1008)
    assert httpx2.get(f"{server.url}/v1/me", headers=browser).status_code == 401
