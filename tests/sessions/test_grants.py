"""An approval for the session covers what the request shows, until it is revoked."""

import json

from sqlalchemy import select

from tests.support.model import call, say
from tests.support.server import get_api_error, make_unique_text, wait_until
from tests.workflows.support import make_loop, make_workflow
from wakeline.db.schema import grants
from wakeline.storage.verification import verify_store


def start_turn(user, model, session, *steps):
    model.on(prompt := make_unique_text(), *steps, say("Done."))
    return user.start(prompt, session)


def create_grant(user, model, session, step):
    trace_id = start_turn(user, model, session, step)
    [request] = user.wait_for_approvals(trace_id)
    user.decide(trace_id, request.request_id, "approved", scope="session")
    assert user.wait(trace_id).status == "completed"
    grant = user.list_grants(session.session_id).items[-1]
    assert (grant.request_id, grant.scope) == (request.request_id, request.grant)
    return grant


def needs_approval(user, model, session, step):
    trace_id = start_turn(user, model, session, step)
    result = wait_until(lambda: ((current := user.result(trace_id)).terminal_evidence or current.approvals) and current)
    user.cancel(trace_id)
    return bool(result.approvals)


def get_approval_titles(user, id):
    return [row.title for row in user.trace(id).rows if row.kind == "approval"]


def test_command_grant_covers_one_command_and_session(ana, model):
    session, command = ana.create_session("always_ask"), call("shell", {"command": "echo ok"})
    grant = create_grant(ana, model, session, command)
    assert (grant.scope.kind, grant.scope.arguments) == ("call", {"command": "echo ok"})
    assert grant.grant_id in get_approval_titles(ana, grant.execution_id)[0]

    covered = ana.wait(start_turn(ana, model, session, call("shell", {"command": "echo ok", "timeout": 5})))
    assert get_approval_titles(ana, covered.trace_id) == [f"Covered by ana's grant {grant.grant_id}: shell: echo ok"]
    for other in ("rm notes.txt", "echo ok; rm notes.txt", "echo ok "):
        assert needs_approval(ana, model, session, call("shell", {"command": other}))
    assert needs_approval(ana, model, "always_ask", command)


def test_file_tool_grant_excludes_credentials_files(ana, model):
    session = ana.create_session("always_ask")
    grant = create_grant(ana, model, session, call("write_file", {"path": "a", "content": ""}))
    assert grant.scope.description == "every write_file call"
    assert not needs_approval(ana, model, session, call("write_file", {"path": ".env", "content": "A=1"}))
    create_grant(ana, model, session, call("read_file", {"path": "a"}))
    assert not needs_approval(ana, model, session, call("read_file", {"path": "b"}))
    assert needs_approval(ana, model, session, call("read_file", {"path": ".env"}))
    assert needs_approval(ana, model, session, call("edit_file", {"path": "a", "old_text": "a", "new_text": "b"}))


def test_grant_is_listed_revoked_and_audited(server, ana, model):
    session, command = ana.create_session("always_ask"), call("shell", {"command": "echo  ok"})
    grant_id, session_id = create_grant(ana, model, session, command).grant_id, session.session_id
    listing = server.run_cli("session", "grants", session_id).stdout
    assert grant_id in listing and json.dumps({"command": "echo  ok"}) in listing

    other_user = server.get_user(make_unique_text("user"))
    own_session_id = other_user.create_session("always_ask").session_id
    assert get_api_error(other_user.list_grants, session_id)[0] == 404
    assert get_api_error(other_user.revoke_grant, session_id, grant_id)[0] == 404
    assert get_api_error(other_user.revoke_grant, own_session_id, grant_id) == (404, "grant_not_found")

    assert "is revoked" in server.run_cli("session", "revoke", session_id, grant_id).stdout
    assert get_api_error(ana.revoke_grant, session_id, grant_id) == (404, "grant_not_found")
    assert needs_approval(ana, model, session, command)
    for action in ("grant.created", "grant.revoked"):
        entries = ana.http.get("/audit", params={"action": action}).json()["items"]
        assert ("ana", f"{session_id}/{grant_id}") in [(entry["actor"], entry["target"]) for entry in entries]


def test_grant_is_encrypted_and_deletion_cascades(server, ana, model):
    """A grant is deleted with its execution or its session."""
    session = ana.create_session("always_ask")
    first, second = (create_grant(ana, model, session, call("shell", {"command": f"echo {n}"})) for n in range(2))

    def read_rows():
        statement = select(grants).where(grants.c.session_id == session.session_id)
        return server.run_on_store(lambda store: store.db.read(lambda tx: tx.fetch_rows(statement)))

    assert len(rows := read_rows()) == 2 and "echo" not in str(rows)
    ana.delete(first.execution_id)
    assert ana.list_grants(session.session_id).items == [second]
    ana.delete_session(session.session_id)
    assert read_rows() == []


def test_verify_reports_undecryptable_grant(server, ana, model):
    session = ana.create_session("always_ask")
    intact, damaged = (create_grant(ana, model, session, call("shell", {"command": f"echo {n}"})) for n in range(2))
    intact_scope = f"SELECT scope FROM grants WHERE id = '{intact.grant_id}'"
    server.run_sql(f"UPDATE grants SET scope = ({intact_scope}) WHERE id = '{damaged.grant_id}'")
    problems = server.run_on_store(verify_store).problems
    ana.delete_session(session.session_id)
    execution_ids = {problem.partition(":")[0] for problem in problems}
    assert execution_ids & {intact.execution_id, damaged.execution_id} == {damaged.execution_id}


def test_decision_response_limits_open_requests(ana):
    definition = make_workflow(
        {"each": make_loop({"ask": {"type": "approval", "message": "?"}}, count=30, concurrency=30)}
    )
    execution_id = ana.run(definition).execution_id
    requests = ana.wait_for_approvals(execution_id, 30)
    sizes = []
    while requests:
        requests = ana.decide(execution_id, requests[0].request_id, "approved").approvals
        sizes.append(len(requests))
    assert sizes == [min(remaining, 10) for remaining in reversed(range(30))]
    assert ana.wait(execution_id).status == "completed"
