"""The inbox, the webhook, the audit log and erasure."""

import csv
import io
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from tests.ingest.otlp.builders import generate_trace_id, make_span, post_spans
from tests.support.mcp import FILESYSTEM_COMMAND
from tests.support.model import call, fail, say
from tests.support.secrets import PLANTED_SECRETS
from tests.support.server import find_processes_named, format_profile, format_table, make_unique_text, wait_until
from tests.workflows.support import make_set, make_workflow, run_workflow
from wakeline.client import Client
from wakeline.db.schema import metadata
from wakeline.storage import audit, users


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, is_up = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), listener.is_up
            (listener.accepted if is_up else listener.rejected).append(body)
            self.send_response(200 if is_up else 503)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.is_up, listener.accepted, listener.rejected = False, [], []
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield listener
        listener.shutdown()


def test_approval_webhook_survives_outage_and_crash(serve, model, webhook):
    """The approval also appears in the inbox and the audit log."""
    url = f"http://127.0.0.1:{webhook.server_port}/hook-secret"
    server = serve(
        format_profile("test", model, approval="always"), format_table("notify", url_env="HOOK"), env={"HOOK": url}
    )
    ana, prompt, broken, planted = server.ana, make_unique_text(), make_unique_text(), PLANTED_SECRETS[0]
    command = f"echo <!channel> `x` <http://a|b> & {planted.text}"
    model.on(prompt, call("shell", {"command": command}), say("done"))
    model.on(broken, fail(400))
    id = ana.start(prompt)
    [waiting] = wait_until(lambda: ana.approvals().items)
    assert (waiting.trace_id, waiting.arguments) == (id, {"command": command})
    assert server.get_user("ben").approvals().items == []
    assert waiting.request_id in server.run_cli("approvals").stdout

    wait_until(lambda: webhook.rejected)
    server.kill()
    webhook.is_up = True
    server.start()
    [posted] = wait_until(lambda: webhook.accepted)
    assert (posted["executionId"], posted["url"].endswith(waiting.execution_id)) == (waiting.execution_id, True)
    assert "&lt;!channel&gt;" in posted["text"]
    assert not any(text in posted["text"] for text in ("<", "`x`", planted.secret))

    server.admin.decide(id, waiting.request_id, "rejected")
    assert (ana.wait(id).status, ana.approvals().items) == ("completed", [])
    ana.run_turn(broken)
    assert "provider_error" in wait_until(lambda: webhook.accepted[1:])[0]["text"]
    assert (len(webhook.accepted), "hook-secret" in server.log) == (2, False)

    ana.delete(id)
    about_ana = [(line.actor, line.action) for line in ana.audit().items]
    assert about_ana[:2] == [("ana", "execution.deleted"), ("admin", "approval.rejected")]
    assert ("admin", "privileged_read") in about_ana
    assert {line.owner for line in server.get_user("ben").audit().items} == {"ben"}
    assert "approval.rejected" in server.run_cli("audit", "--actor", "admin", "--csv", user=server.admin).stdout


def test_webhook_is_masked_under_diagnostic_policy(serve, webhook):
    hook, planted = format_table("notify", url=f"http://127.0.0.1:{webhook.server_port}"), PLANTED_SECRETS[0]
    ana = serve(hook, format_table("archive", redaction="diagnostic", ttl="1h")).ana
    ask = {"type": "approval", "message": "Use {{ inputs.password }} or " + planted.text}
    id = ana.run(make_workflow({"ask": ask}, password="plumwalrus4411x")).execution_id
    text, exported = wait_until(lambda: webhook.rejected)[0]["text"], ana.export(id)
    assert text.count("[REDACTED]") == 2
    assert all(secret in exported and secret not in text for secret in (planted.secret, "plumwalrus4411x"))


def test_delayed_webhook_reports_decided_request(serve, webhook):
    ana = serve(format_table("notify", url=f"http://127.0.0.1:{webhook.server_port}")).ana
    id = ana.run(make_workflow({"ask": {"type": "approval", "message": "Go?"}})).execution_id
    assert "needs approval" in wait_until(lambda: webhook.rejected)[0]["text"]
    ana.decide(id, ana.wait_for_approvals(id)[0].request_id, "approved")
    wait_until(lambda: "no longer waits" in webhook.rejected[-1]["text"])
    webhook.is_up = True
    assert "needs approval" not in wait_until(lambda: webhook.accepted)[0]["text"]


def test_audit_export_is_complete(server):
    """An unknown action filter is rejected."""
    user = server.get_user(make_unique_text("user"))

    def insert_entries(tx):
        for number in range(1100):
            audit.record_action(tx, "admin", "privileged_read", user.name, f"cmd_{number}")

    def exported(*options):
        return list(csv.DictReader(io.StringIO(server.run_cli("audit", "--csv", *options, user=user).stdout)))

    server.run_on_store(lambda store: store.db.write(insert_entries))
    *reads, added = exported()
    assert (len(reads), len({row["target"] for row in reads}), added["action"]) == (1100, 1100, "user.added")
    assert (exported("--until", reads[-1]["time"]), len(exported("--limit", 3))) == ([added], 3)
    assert user.http.get("/audit", params={"action": "approved"}).status_code == 422


@pytest.mark.standalone
def test_erasure_stops_users_mcp_servers(serve, model):
    server = serve(
        format_profile("test", model, mcp=["files"]),
        format_table("mcp.files", command=FILESYSTEM_COMMAND),
        format_table("workspaces.default", sandbox="none"),
    )

    def list_children():
        return set(psutil.Process(server.process.pid).children(recursive=True))

    server.get_user("ben").run_turn(make_unique_text())
    ben_processes = list_children()
    server.ana.run_turn(make_unique_text())
    assert list_children() > ben_processes > set()
    assert "sessions (this run)" in server.run_cli("user", "erase", "ana", "--yes", *server.store_options).stdout
    wait_until(lambda: list_children() == ben_processes)


def read_all_bytes(server):
    """With PostgreSQL, every row of every table too."""
    tables = metadata.tables if server.store_url else ()
    return server.read_stored_bytes() + repr([server.run_sql(f"SELECT * FROM {name}") for name in tables]).encode()


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_erasure_removes_data_and_revokes_keys(serve, model, request, database):
    store_url = request.getfixturevalue("postgres").create_database() if database == "postgres" else None
    server = serve(format_profile("test", model), store_url=store_url)
    ana, ben = server.ana, server.get_user("ben")
    marker, name = "zq" + make_unique_text("x")[2:], make_unique_text("sleeper")
    ben_trace_id = ben.run_turn("of ben").trace_id
    model.on(f"{marker} done", call("shell", {"command": f"echo {marker} | tee file"}), say(marker))
    model.on(f"{marker} open", call("shell", {"command": f"echo {marker} > file; exec -a {name} sleep 60"}))
    ana.pin(ana.run_turn(f"{marker} done", title=marker).trace_id)
    ana.put_workflow(definition := make_workflow({"a": make_set(marker)}) | {"name": marker})
    run_workflow(ana, definition)
    ana.wait_for_approvals(ana.run(make_workflow({"ask": {"type": "approval", "message": marker}})).execution_id)
    post_spans(ana, make_span(generate_trace_id(), 2, 1, marker, {"input.value": marker}))
    ana.start(f"{marker} open")
    wait_until(lambda: find_processes_named(name))

    planned = json.loads(server.run_cli("user", "erase", "ana", "--dry-run", "--json", *server.store_options).stdout)
    server.run_cli("user", "erase", "ana", *server.store_options, input="n\n", status=1)
    assert (marker.encode() in read_all_bytes(server), ana.me().name) == (True, "ana")
    receipt = json.loads(server.run_cli("user", "erase", "ana", "--yes", "--json", *server.store_options).stdout)

    counts = {"sessions": 2, "executions": 5, "workflowVersions": 1, "keys": 1}
    assert (planned["erasedAt"], planned["removed"]) == (None, receipt["removed"])
    assert receipt["removed"].items() >= counts.items()
    assert (marker.encode() in read_all_bytes(server), find_processes_named(name)) == (False, [])
    assert ana.http.get("/v1/me").status_code == 401
    assert [item.trace_id for item in server.admin.executions(search="ben").items] == [ben_trace_id]
    assert server.admin.audit(action="user.erased").items[0].target == "ana"
    assert "All is in order" in server.run_cli("verify", *server.store_options).stdout
    assert {line.key: line.executions for line in server.admin.usage("user").items} == {"(erased)": 4, "ben": 1}

    key = server.run_cli("user", "add", "ana", *server.store_options).stdout.strip()
    with Client(server.url, key) as new_user:
        assert ([line.action for line in new_user.audit().items], new_user.usage().items) == (["user.added"], [])


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/v1/agent/sessions", {"providerProfile": "test"}),
        ("POST", "/executions", {"definition": {"name": "late", "nodes": {"a": {"type": "set", "value": 1}}}}),
        ("PUT", "/workflows/late", {"definition": {"name": "late", "nodes": {"a": {"type": "set", "value": 1}}}}),
    ],
)
def test_request_of_removed_user_stores_nothing(server, method, path, body):
    user, data = server.get_user(make_unique_text("slow")), json.dumps(body).encode()
    head = f"{method} {path} HTTP/1.1\r\nAuthorization: Bearer {user.key}\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as sender:
        sender.sendall(f"{head}Content-Length: {len(data)}\r\nExpect: 100-continue\r\n\r\n".encode())
        assert b" 100 " in sender.recv(1000), "the key was not accepted"
        server.run_on_store(lambda store: store.db.write(users.remove_user, user.name))
        sender.sendall(data)
        assert b" 401 " in sender.recv(1000)
