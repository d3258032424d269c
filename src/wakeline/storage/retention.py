"""Pins, deletes and expires records. Their large data goes to the deletion queue."""

from sqlalchemy import bindparam, exists, select, text

from wakeline.core.errors import ConflictError
from wakeline.core.limits import UNPIN_GRACE_PERIOD
from wakeline.core.records import CatalogEntry, Execution, Session
from wakeline.core.time import now_ms
from wakeline.db import schema
from wakeline.db.database import Transaction
from wakeline.db.schema import archives, execution_retention, executions
from wakeline.storage import audit, lineage
from wakeline.storage.deletion_queue import enqueue_deletion
from wakeline.storage.encrypted_values import get_scope_id
from wakeline.storage.executions import find_execution, find_visible_execution, get_execution
from wakeline.storage.tables import CATALOG, DELETED_SESSION_IDS, EXECUTIONS, IS_RETRY_OF_ROOT

_RECORD_BATCH_SIZE = 40
_AUDIT_BATCH_SIZE = 400
# The tables whose rows are deleted in the same transaction as their execution.
_DEPENDENT_TABLES = (
    *(schema.workflow_executions, schema.execution_queue, schema.execution_leases, execution_retention),
    *(archives, schema.results, schema.contents, schema.grants),
)

_retention = execution_retention.c
_retries, _retry_retention = executions.alias("retries"), execution_retention.alias("retry_retention")
_IS_RETRY_IN_LINEAGE = (
    _retries.c.root_execution_id == executions.c.root_execution_id
) & _retries.c.parent_execution_id.is_not(None)
_SELECT_UNFINISHED_RETRY = (
    select(executions.c.trace_id).where(IS_RETRY_OF_ROOT, executions.c.finished_at.is_(None)).limit(1)
)
# A pinned retry keeps the archives of the nodes that completed before it, since it may have reused them.
_PINNED_RETRY = (
    select(_retries.c.id)
    .where(_IS_RETRY_IN_LINEAGE, _retries.c.id > executions.c.id)
    .where(_retry_retention.c.execution_id == _retries.c.id, _retry_retention.c.is_pinned)
    .where(archives.c.node.is_not(None), archives.c.terminal_status == "completed")
    .correlate(executions, archives)
)
_SELECT_PINNED_RETRY = (
    select(_PINNED_RETRY.limit(1).scalar_subquery())
    .select_from(archives.join(executions, executions.c.id == archives.c.execution_id))
    .where(archives.c.ref == bindparam("ref"))
)
_SELECT_EXPIRED_TRACE_IDS = (
    select(executions.c.id)
    .where(_retention.execution_id == executions.c.id, _retention.trace_expires_at <= bindparam("now"))
    .where(text("NOT is_trace_deleted AND NOT is_pinned"))
    # An archive that is still to be written needs its events.
    .where(
        ~exists().where(
            archives.c.execution_id == executions.c.id, archives.c.checksum.is_(None), archives.c.state != "swept"
        )
    )
    # A retry or a rerun reads the checkpoints of the earlier members of its lineage, again after each restart.
    .where(~exists().where(_IS_RETRY_IN_LINEAGE, _retries.c.finished_at.is_(None)))
    .limit(_RECORD_BATCH_SIZE)
)
_SELECT_EXPIRED_ARCHIVES = (
    CATALOG.select.where(archives.c.state == bindparam("state"), archives.c.expires_at <= bindparam("now"))
    .where(
        exists()
        .where(executions.c.id == archives.c.execution_id, executions.c.finished_at.is_not(None))
        .where(_retention.execution_id == executions.c.id, ~_retention.is_pinned, ~_PINNED_RETRY.exists())
    )
    .limit(_RECORD_BATCH_SIZE)
)
_SELECT_TURNS = EXECUTIONS.select.where(executions.c.session_id == bindparam("session_id"))
_SELECT_TURN_BATCH = _SELECT_TURNS.limit(_RECORD_BATCH_SIZE)
_SELECT_UNDELETABLE_TURN = [
    _SELECT_TURNS.where(condition).limit(1) for condition in (executions.c.finished_at.is_(None), _retention.is_pinned)
]
_SELECT_DELETED_SESSION = DELETED_SESSION_IDS.limit(1)
_INSERT_DELETED_SESSION = text("INSERT INTO deleted_sessions (session_id) VALUES (:session_id) ON CONFLICT DO NOTHING")
_SET_PINNED = text(
    "INSERT INTO execution_retention (execution_id, is_trace_deleted, is_pinned) VALUES (:id, false, :pinned) "
    "ON CONFLICT (execution_id) DO UPDATE SET is_pinned = excluded.is_pinned"
)
_DELETE_EXPIRED_KEYS = schema.keys.delete().where(schema.keys.c.expires_at <= bindparam("now"))
_SELECT_SECRETS_SCOPE = select(schema.masked_values.c.scope_id).where(
    schema.masked_values.c.scope_id == bindparam("id")
)
_SELECT_OTHER_IN_CONVERSATION = text(
    "SELECT id FROM commands WHERE kind = 'import' AND conversation_id = :conversation_id AND owner = :owner "
    "AND id <> :id LIMIT 1"
)


def set_pinned(tx: Transaction, execution_id: str, actor: str, *, pinned: bool) -> None:
    """Pins or unpins an execution. After unpinning, its trace and archives last at least `UNPIN_GRACE_PERIOD`."""
    if (execution := find_visible_execution(tx, execution_id)) is None:
        raise lineage.make_deleted_error(execution_id)
    if pinned and execution.policy.is_short_lived:
        message = f"Execution {execution_id} is ephemeral or diagnostic, and cannot be pinned. Export it instead."
        raise ConflictError("pin_refused", message)
    entries, now = CATALOG.find_all(tx, execution_id=execution_id), now_ms()
    if pinned and (execution.is_trace_expired(now) or any(entry.is_expired(execution, now) for entry in entries)):
        message = f"The trace or an archive of execution {execution_id} has expired. Export what remains instead."
        raise ConflictError("pin_refused", message)
    audit.record_action(
        tx, actor, "execution.pinned" if pinned else "execution.unpinned", execution.owner, execution_id
    )
    if execution.retention.is_pinned and not pinned:
        _extend_expiry(tx, execution, entries, now + UNPIN_GRACE_PERIOD)
    tx.execute(_SET_PINNED, id=execution_id, pinned=pinned)


def find_pinned_retry(tx: Transaction, entry: CatalogEntry) -> Execution | None:
    """Returns a pinned retry that keeps this archive of an earlier execution from expiry and deletion."""
    retry_id = tx.fetch_value(_SELECT_PINNED_RETRY, ref=entry.ref) if entry.node else None
    return find_execution(tx, retry_id) if retry_id else None


def delete_execution(tx: Transaction, execution_id: str, actor: str) -> None:
    """Raises `ConflictError` if the execution is unfinished or pinned, or its lineage has an unfinished retry."""
    execution = get_execution(tx, execution_id)
    if execution.finished_at and (
        retry := tx.fetch_value(_SELECT_UNFINISHED_RETRY, root_id=execution.root_execution_id)
    ):
        message = f"The retry {retry} may still need execution {execution_id}. Wait for it to finish, or cancel it."
        raise ConflictError("execution_unfinished", message)
    _require_deletable(execution)
    for entry in CATALOG.find_all(tx, execution_id=execution_id, state="stored"):
        if pinned_retry := find_pinned_retry(tx, entry):
            CATALOG.update(tx, entry, execution_id=pinned_retry.id)
    delete_execution_rows(tx, execution)
    audit.record_action(tx, actor, "execution.deleted", execution.owner, execution_id)


def delete_execution_rows(tx: Transaction, execution: Execution) -> None:
    """Deletes `execution` with no checks and no audit entry."""
    for entry in CATALOG.find_all(tx, execution_id=execution.id):
        enqueue_deletion(tx, "archive", entry.ref)
    enqueue_deletion(tx, "trace", execution.id)
    for table in _DEPENDENT_TABLES:
        tx.delete_rows(table, execution_id=execution.id)
    _release_learned_secrets(tx, execution)
    tx.delete_rows(executions, id=execution.id)
    has_other_members = lineage.record_deletion(tx, execution)
    if execution.session_id is None:
        tx.delete_rows(schema.runs, id=execution.run_id)
    if execution.kind == "workflow" and not has_other_members:
        enqueue_deletion(tx, "directory", execution.directory_name)


def delete_session(tx: Transaction, session: Session, actor: str) -> None:
    delete_session_rows(tx, session)
    audit.record_action(tx, actor, "session.deleted", session.owner, session.id)


def delete_session_rows(tx: Transaction, session: Session) -> None:
    """Deletes `session` and one batch of its turns. `remove_turn_batch` deletes the others, also after a crash.

    Raises `ConflictError` if a turn is unfinished or pinned.
    """
    for statement in _SELECT_UNDELETABLE_TURN:
        if turn := EXECUTIONS.fetch_first(tx, statement, session_id=session.id):
            _require_deletable(turn)
    tx.delete_rows(schema.runs, session_id=session.id)
    tx.delete_rows(schema.sessions, id=session.id)
    enqueue_deletion(tx, "directory", session.id)
    tx.execute(_INSERT_DELETED_SESSION, session_id=session.id)
    _remove_turns(tx, session.id)


def remove_turn_batch(tx: Transaction) -> bool:
    """Deletes one batch of the turns of any deleted session. Returns whether there was such a session."""
    if session_id := tx.fetch_value(_SELECT_DELETED_SESSION):
        _remove_turns(tx, session_id)
    return bool(session_id)


def expire_batch(tx: Transaction, now: int) -> bool:
    """Expires one batch of archives, traces, audit entries and keys. Returns whether there were any."""
    entries = [
        entry
        for state in ("stored", "pending")
        for entry in CATALOG.fetch_all(tx, _SELECT_EXPIRED_ARCHIVES, state=state, now=now)
    ]
    for entry in entries:
        CATALOG.update(tx, entry, state="swept", checksum=None)
        enqueue_deletion(tx, "archive", entry.ref)
    execution_ids = tx.fetch_column(_SELECT_EXPIRED_TRACE_IDS, now=now)
    for execution_id in execution_ids:
        execution = EXECUTIONS.update(tx, get_execution(tx, execution_id), preview=None)
        EXECUTIONS.update_part(tx, execution, "retention", is_trace_deleted=True)
        # An import's secrets outlive its trace, since its preview is then derived from the encrypted prompt.
        if execution.kind != "import":
            _release_learned_secrets(tx, execution)
        enqueue_deletion(tx, "trace", execution_id)
    row_count = audit.delete_expired_entries(tx, now, _AUDIT_BATCH_SIZE) + tx.count_changes(
        _DELETE_EXPIRED_KEYS, now=now
    )
    return bool(entries or execution_ids or row_count)


def _extend_expiry(tx: Transaction, execution: Execution, entries: list[CatalogEntry], earliest: int) -> None:
    """Delays to `earliest` the expiry of the trace, of `entries`, and of the earlier archives that the pin kept."""
    earlier_ids = [
        member.id for member in lineage.list_members(tx, execution.root_execution_id) if member.id < execution.id
    ]
    earlier_entries = (entry for id in earlier_ids for entry in CATALOG.find_all(tx, execution_id=id))
    reusable_entries = [entry for entry in earlier_entries if entry.node and entry.terminal_status == "completed"]
    for entry in (*entries, *reusable_entries):
        if entry.expires_at < earliest and entry.state != "swept":
            CATALOG.update(tx, entry, expires_at=earliest)
    if (expires_at := execution.retention.trace_expires_at) is not None and expires_at < earliest:
        EXECUTIONS.update_part(tx, execution, "retention", trace_expires_at=earliest)


def _remove_turns(tx: Transaction, session_id: str) -> None:
    batch = EXECUTIONS.fetch_all(tx, _SELECT_TURN_BATCH, session_id=session_id)
    for turn in batch:
        delete_execution_rows(tx, turn)
    if len(batch) < _RECORD_BATCH_SIZE:
        tx.delete_rows(schema.turns, session_id=session_id)
        tx.delete_rows(schema.masked_values, scope_id=session_id)
        tx.delete_rows(schema.deleted_sessions, session_id=session_id)


def _require_deletable(execution: Execution) -> None:
    if execution.finished_at is None:
        message = f"Execution {execution.trace_id} is still {execution.status}. Cancel it first."
        raise ConflictError("execution_unfinished", message)
    if execution.retention.is_pinned:
        raise ConflictError("execution_pinned", f"Execution {execution.trace_id} is pinned. Unpin it first.")


def _release_learned_secrets(tx: Transaction, execution: Execution) -> None:
    """Deletes the learned secrets of a scope whose last execution is being deleted or has expired.

    A session's are deleted only with the session, since it can have more turns.
    """
    if execution.session_id or not tx.fetch_value(_SELECT_SECRETS_SCOPE, id=(scope_id := get_scope_id(execution))):
        return
    if execution.kind == "workflow":
        members = lineage.list_members(tx, execution.root_execution_id)
        if any(member.id != execution.id and not member.retention.is_trace_deleted for member in members):
            return
    conversation = {"id": execution.id, "owner": execution.owner, "conversation_id": execution.conversation_id}
    if execution.kind != "import" or not tx.fetch_value(_SELECT_OTHER_IN_CONVERSATION, **conversation):
        tx.delete_rows(schema.masked_values, scope_id=scope_id)
