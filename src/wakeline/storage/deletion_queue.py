"""The queue of large data that belonged to deleted or expired records, which the garbage collector removes."""

from collections.abc import Iterable
from typing import Literal

from sqlalchemy import Delete, Table, bindparam, select, text, tuple_

from wakeline.db import schema
from wakeline.db.database import Transaction, WriteScope, write_scope
from wakeline.db.schema import deletion_queue
from wakeline.storage import events

# An archive's object by its ref, an execution's events and checkpoints by its id, or a private directory by its name.
DeletionKind = Literal["archive", "trace", "directory"]

_PAGE_SIZE = 40
_ROW_BATCH_SIZE = 400

_ENQUEUE = text("INSERT INTO deletion_queue (kind, name) VALUES (:kind, :name) ON CONFLICT DO NOTHING")
_SELECT_OF_KIND = select(deletion_queue.c.name).where(deletion_queue.c.kind == bindparam("kind"))
_SELECT_PAGE = _SELECT_OF_KIND.where(deletion_queue.c.name > bindparam("after")).order_by("name").limit(_PAGE_SIZE)
_SELECT_ONE = _SELECT_OF_KIND.where(deletion_queue.c.name == bindparam("name"))
_HAS_PENDING = select(select(deletion_queue).exists(), select(schema.deleted_sessions).exists())


def _build_batch_delete(table: Table) -> Delete:
    keys = select(*table.primary_key).where(table.c.execution_id == bindparam("execution_id")).limit(bindparam("limit"))
    return table.delete().where(tuple_(*table.primary_key).in_(keys.correlate(None)))


_DELETE_TRACE_ROWS = [
    _build_batch_delete(table) for table in (schema.checkpoints, schema.iterations, schema.spans, schema.export_queue)
]


def enqueue_deletion(tx: Transaction, kind: DeletionKind, name: str) -> None:
    tx.execute(_ENQUEUE, kind=kind, name=name)


def list_queued_names(tx: Transaction, kind: DeletionKind, after: str = "") -> list[str]:
    """Returns a page of the names that follow `after`, in order."""
    return tx.fetch_column(_SELECT_PAGE, kind=kind, after=after)


def is_queued(tx: Transaction, kind: DeletionKind, name: str) -> bool:
    return bool(tx.fetch_rows(_SELECT_ONE, kind=kind, name=name))


def has_pending_deletions(tx: Transaction) -> bool:
    """Returns whether anything is queued, or a deleted session still has turns."""
    return any(tx.fetch_rows(_HAS_PENDING)[0])


def mark_deleted(tx: Transaction, kind: DeletionKind, names: Iterable[str]) -> None:
    for name in names:
        tx.delete_rows(deletion_queue, kind=kind, name=name)


# A queued trace accepts no more writes, so only its row in the export queue can be contended.
@write_scope(WriteScope("deletion_queue", ["deletion_queue", "export_queue"]))
def delete_trace_batch(tx: Transaction) -> bool:
    """Deletes one batch of the rows of queued traces. Returns whether any trace was queued."""
    limit = _ROW_BATCH_SIZE
    execution_ids = list_queued_names(tx, "trace")
    for execution_id in execution_ids:
        limit -= events.delete_events(tx, execution_id, limit)
        for statement in _DELETE_TRACE_ROWS:
            limit -= tx.count_changes(statement, execution_id=execution_id, limit=limit)
        if not limit:
            break
        mark_deleted(tx, "trace", [execution_id])
    return bool(execution_ids)
