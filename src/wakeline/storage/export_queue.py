"""Finished executions that await OTLP export. Each is queued with its terminal event, so a crash loses none.

A process leases the executions that it is sending, by moving their `due_at` into the future.
"""

from collections.abc import Iterable

from sqlalchemy import bindparam, select

from wakeline.core.notifications import Notification
from wakeline.core.time import now_ms
from wakeline.db.database import Transaction, WriteScope, write_scope
from wakeline.db.schema import export_queue
from wakeline.db.sql import build_in_list, encode_list

QUEUED = Notification("notable", "export")

_SCOPE = WriteScope("export_queue", ["export_queue"])
_INSERT = export_queue.insert()
_SELECT_DUE = (
    select(export_queue.c.execution_id)
    .where(export_queue.c.due_at <= bindparam("now"))
    .order_by(export_queue.c.due_at)
    .limit(bindparam("limit"))
)
_HAS_ID = build_in_list(export_queue.c.execution_id, "ids")
_RESCHEDULE = export_queue.update().where(_HAS_ID).values(due_at=bindparam("time"))
_RELEASE_ALL = export_queue.update().where(export_queue.c.due_at > bindparam("now")).values(due_at=0)
_DELETE = export_queue.delete().where(_HAS_ID)


def enqueue_execution(tx: Transaction, execution_id: str) -> None:
    tx.execute(_INSERT, execution_id=execution_id, due_at=now_ms())
    tx.publish_notification(*QUEUED)


def list_due_ids(tx: Transaction, limit: int) -> list[str]:
    return tx.fetch_column(_SELECT_DUE, now=now_ms(), limit=limit)


@write_scope(_SCOPE)
def lease_due_executions(tx: Transaction, limit: int, duration: int) -> list[str]:
    execution_ids = list_due_ids(tx, limit)
    postpone_executions(tx, execution_ids, duration)
    return execution_ids


@write_scope(_SCOPE)
def postpone_executions(tx: Transaction, execution_ids: Iterable[str], delay: int) -> None:
    tx.execute(_RESCHEDULE, ids=encode_list(execution_ids), time=now_ms() + delay)


def release_leases(tx: Transaction) -> None:
    """Makes every execution due. Only for a standalone server at its start, when no other process has a lease."""
    tx.execute(_RELEASE_ALL, now=now_ms())


@write_scope(_SCOPE)
def remove_executions(tx: Transaction, execution_ids: Iterable[str]) -> None:
    tx.execute(_DELETE, ids=encode_list(execution_ids))
