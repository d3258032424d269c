"""Approval requests, and the session grants that approvals create.

Each request is decided once, and an execution is paused while it has an open one. A grant lasts until it is revoked,
or until the execution that created it is deleted.
"""

from typing import Any

import msgspec
from msgspec.structs import replace
from sqlalchemy import Text, bindparam, func, select

from wakeline.core.audit import AuditAction
from wakeline.core.errors import ConflictError, NotFoundError
from wakeline.core.events import ApprovalRequested, ApprovalResolved, GrantUsed, RedactedEvent
from wakeline.core.grants import Grant, GrantScope
from wakeline.core.ids import generate_id
from wakeline.core.payload import Payload
from wakeline.core.records import Approval, Decision, Execution, Session
from wakeline.core.time import now_ms
from wakeline.db.database import Transaction
from wakeline.db.schema import approvals, executions, grants
from wakeline.db.sql import add_paging
from wakeline.storage import audit, events
from wakeline.storage.encrypted_values import shorten_key
from wakeline.storage.executions import get_execution, get_unfinished_execution, list_open_approvals, set_wait_state
from wakeline.storage.tables import APPROVALS, GRANTS, OPEN_APPROVALS

_SELECT_OPEN_BY_ID = OPEN_APPROVALS.where(approvals.c.id == bindparam("id"))
_PREFIX = bindparam("prefix", type_=Text)
_SELECT_OPEN_UNDER_NODE = OPEN_APPROVALS.where(func.substr(approvals.c.node + ".", 1, func.length(_PREFIX)) == _PREFIX)
_SELECT_ANY_OPEN = OPEN_APPROVALS.with_only_columns(approvals.c.id).limit(1)
_OWNER = select(executions.c.owner).where(executions.c.id == approvals.c.execution_id).scalar_subquery()
_SELECT_OPEN_OF_OWNER = add_paging(
    APPROVALS.select.where(approvals.c.decision.is_(None), bindparam("owner") == _OWNER).order_by(
        approvals.c.requested_at, approvals.c.id
    )
)
_DELETE_GRANT = grants.delete().where(grants.c.id == bindparam("id"), grants.c.session_id == bindparam("session_id"))
_SELECT_GRANTS = add_paging(GRANTS.select.where(grants.c.session_id == bindparam("session_id")).order_by(grants.c.id))


def find_approval(tx: Transaction, request_id: str) -> Approval | None:
    """Returns None once the request's execution has finished."""
    return APPROVALS.find_one(tx, id=request_id)


def list_pending_approvals(tx: Transaction, owner: str, offset: int, limit: int) -> list[tuple[Approval, Execution]]:
    """Returns a page of the open requests of all executions of `owner`, oldest first."""
    page = APPROVALS.fetch_all(tx, _SELECT_OPEN_OF_OWNER, owner=owner, offset=offset, limit=limit)
    return [(approval, get_execution(tx, approval.execution_id)) for approval in page]


def build_request(
    execution_id: str, key: str, node: str | None, tool: str, arguments: Any, timeout: int, scope: GrantScope | None
) -> Approval:
    """Returns a request that is not stored yet, and that expires in `timeout` milliseconds."""
    now, key = now_ms(), shorten_key(key)
    return Approval(generate_id("apr"), execution_id, key, node, tool, arguments, now, now + timeout, grant_scope=scope)


def request_approval(
    tx: Transaction, execution: Execution, approval: Approval, requested: RedactedEvent
) -> Approval | Decision:
    """Opens `approval`, or returns an earlier attempt's request, or the decision of a grant that covers the call."""
    if earlier := APPROVALS.find_one(tx, execution_id=execution.id, key=approval.key):
        return earlier
    if grant := _find_grant(tx, execution, approval):
        call = requested.event
        assert isinstance(call, ApprovalRequested)
        used = GrantUsed(grant.id, grant.granted_by, call.tool, call.arguments)
        events.insert_and_count_events(tx, execution, [RedactedEvent(used, requested.at, requested.node)])
        return Decision("approved", grant.granted_by, "session")
    events.insert_and_count_events(tx, set_wait_state(tx, execution, "approval"), [requested])
    return APPROVALS.insert(tx, approval)


def decide_approval(
    tx: Transaction, execution_id: str, request_id: str, decision: Decision, redacted_reason: Payload | None
) -> None:
    """Records a user's decision. A new grant also approves the other open requests that it covers."""
    execution = get_unfinished_execution(tx, execution_id)
    approval = APPROVALS.find_one(tx, id=request_id, execution_id=execution_id)
    if approval is None:
        message = f"Execution {execution_id} has no request with this requestId. Take one from its approvals."
        raise NotFoundError("approval_not_found", message)
    if earlier := approval.decision:
        decider = f"by {earlier.by}" if earlier.by else "because it timed out or was withdrawn"
        message = f"Request {approval.id} was already {earlier.verdict} {decider}."
        raise ConflictError("approval_decided", message)
    if approval.expires_at <= now_ms() or execution.queue.cancel_requested:
        raise ConflictError("approval_closed", f"Request {approval.id} has timed out, or its execution was canceled.")

    actor, grant = decision.by or "", None
    if decision.scope == "session" and decision.verdict == "approved":
        grant = _find_grant(tx, execution, approval) or _create_grant(tx, execution, approval, actor)
    if grant:
        open_requests = list_open_approvals(tx, execution_id)
        requests = [request for request in open_requests if _compute_digest(tx, execution, request) == grant.digest]
    else:
        decision, requests = replace(decision, scope="once"), [approval]
    action: AuditAction = "approval.approved" if decision.verdict == "approved" else "approval.rejected"
    for request in requests:
        audit.record_action(tx, actor, action, execution.owner, f"{execution_id}/{request.id}")
        _resolve_request(tx, execution, request, decision, redacted_reason, grant)


def withdraw_approvals(
    tx: Transaction, execution: Execution, /, reason: str, *, request_id: str | None = None, node: str | None = None
) -> None:
    """Rejects, in no user's name, the open request `request_id`, or those under the path `node`, or else all."""
    statement = _SELECT_OPEN_BY_ID if request_id else _SELECT_OPEN_UNDER_NODE if node else OPEN_APPROVALS
    if requests := APPROVALS.fetch_all(tx, statement, execution_id=execution.id, id=request_id, prefix=f"{node}."):
        execution = get_execution(tx, execution.id)
    for request in requests:
        _resolve_request(tx, execution, request, Decision("rejected", reason=reason), Payload(reason, len(reason)))


def list_grants(tx: Transaction, session_id: str, offset: int, limit: int) -> list[Grant]:
    return GRANTS.fetch_all(tx, _SELECT_GRANTS, session_id=session_id, offset=offset, limit=limit)


def revoke_grant(tx: Transaction, session: Session, grant_id: str, actor: str) -> None:
    if not tx.count_changes(_DELETE_GRANT, id=grant_id, session_id=session.id):
        raise NotFoundError("grant_not_found", f"Session {session.id} has no such grant. It may already be revoked.")
    audit.record_action(tx, actor, "grant.revoked", session.owner, f"{session.id}/{grant_id}")


def _resolve_request(
    tx: Transaction,
    execution: Execution,
    approval: Approval,
    decision: Decision,
    reason: Payload | None,
    grant: Grant | None = None,
) -> None:
    APPROVALS.update(tx, approval, decision=decision, arguments=None, grant_scope=None)
    resolved = ApprovalResolved(approval.id, decision.verdict, decision.by, decision.scope, reason)
    if grant:
        resolved = replace(resolved, grant_id=grant.id, grant_kind=grant.scope.kind)
    events.insert_and_count_events(tx, execution, [RedactedEvent(resolved, now_ms(), approval.node)])
    tx.publish_notification("decided", approval.id)
    if not tx.fetch_value(_SELECT_ANY_OPEN, execution_id=execution.id):
        set_wait_state(tx, execution, "resume" if execution.queue.pause_requested else None)


def _find_grant(tx: Transaction, execution: Execution, approval: Approval) -> Grant | None:
    digest = _compute_digest(tx, execution, approval)
    return GRANTS.find_one(tx, session_id=execution.session_id, digest=digest) if digest else None


def _create_grant(tx: Transaction, execution: Execution, approval: Approval, actor: str) -> Grant | None:
    session_id, scope, digest = execution.session_id, approval.grant_scope, _compute_digest(tx, execution, approval)
    if not (session_id and scope and digest):
        return None
    grant = Grant(
        generate_id("grt"), session_id, digest, approval.tool, scope, actor, execution.id, approval.id, now_ms()
    )
    audit.record_action(tx, actor, "grant.created", execution.owner, f"{session_id}/{grant.id}")
    return GRANTS.insert(tx, grant)


def _compute_digest(tx: Transaction, execution: Execution, approval: Approval) -> str | None:
    """Returns the digest of the grant that would cover `approval`, or None without a grant scope or a session.

    The hash is keyed, so the database alone cannot confirm a guess of the arguments.
    """
    if not (execution.session_id and approval.grant_scope):
        return None
    fields = ["grant", execution.session_id, approval.tool, approval.grant_scope]
    return tx.encryptor.compute_mac(msgspec.json.encode(fields, order="sorted"))
