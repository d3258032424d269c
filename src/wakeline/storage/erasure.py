"""Counts and deletes everything that one user owns."""

from typing import Any

from sqlalchemy import Select, Table, bindparam, func, select

from wakeline.core.events import ExecutionSignaled
from wakeline.db import schema
from wakeline.db.database import Transaction
from wakeline.db.schema import execution_leases, executions
from wakeline.storage import audit, listing, reports, retention, sessions, users
from wakeline.storage.executions import signal_execution

_BATCH_SIZE = 50


def _count_owned(table: Table) -> Select[Any]:
    return select(func.count()).select_from(table).where(table.c.owner == bindparam("owner"))


_COUNT_RECORDS = {
    "sessions": _count_owned(schema.sessions),
    "executions": _count_owned(executions),
    "archives": _count_owned(executions).join(schema.archives, schema.archives.c.execution_id == executions.c.id),
    "workflowVersions": _count_owned(schema.workflows),
    "keys": select(func.count()).where(
        schema.keys.c.user_id == schema.users.c.id, schema.users.c.name == bindparam("owner")
    ),
}
_SELECT_UNFINISHED = select(executions.c.id).where(
    executions.c.owner == bindparam("owner"), executions.c.finished_at.is_(None)
)
_SELECT_ANY_CLAIMED = _SELECT_UNFINISHED.where(
    execution_leases.c.execution_id == executions.c.id, execution_leases.c.attempt > 0
).limit(1)


def count_records(tx: Transaction, owner: str) -> dict[str, int]:
    """Returns the numbers of the user's records by type. Raises `NotFoundError` if there is no such user."""
    users.get_user(tx, owner)
    return {name: tx.fetch_value(statement, owner=owner) for name, statement in _COUNT_RECORDS.items()}


def deactivate_user(tx: Transaction, owner: str) -> int:
    """Revokes the user's keys, and cancels their unfinished executions. Returns the number of those."""
    users.remove_user(tx, owner)
    execution_ids = tx.fetch_column(_SELECT_UNFINISHED, owner=owner)
    for execution_id in execution_ids:
        signal_execution(tx, execution_id, ExecutionSignaled("cancel", audit.OPERATOR))
    return len(execution_ids)


def has_claimed_executions(tx: Transaction, owner: str) -> bool:
    """Returns whether any unfinished execution of `owner` has an attempt."""
    return bool(tx.fetch_rows(_SELECT_ANY_CLAIMED, owner=owner))


def erase_batch(tx: Transaction, owner: str) -> bool:
    """Deletes one batch of executions, even pinned or unfinished, or else of sessions. Returns whether it found any."""
    execution_batch = listing.list_executions(tx, listing.ExecutionFilters(owner=owner), 0, _BATCH_SIZE)
    for execution in execution_batch:
        retention.delete_execution_rows(tx, execution)
        tx.delete_rows(schema.approvals, execution_id=execution.id)
    session_batch = [] if execution_batch else sessions.list_sessions(tx, owner, 0, _BATCH_SIZE)
    for session in session_batch:
        retention.delete_session_rows(tx, session)
    return bool(execution_batch or session_batch)


def erase_workflows(tx: Transaction, owner: str) -> None:
    tx.delete_rows(schema.workflows, owner=owner)


def erase_user(tx: Transaction, owner: str) -> None:
    reports.anonymize_usage(tx, owner)
    tx.delete_rows(schema.users, name=owner)
    audit.record_action(tx, audit.OPERATOR, "user.erased", owner, owner)
