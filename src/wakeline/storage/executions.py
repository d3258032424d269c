"""Creates, looks up and signals executions. `wakeline.storage.attempts` runs and finishes them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import bindparam, select

from wakeline.core.errors import ConflictError
from wakeline.core.events import ExecutionSignaled, RedactedEvent, StoredEvent
from wakeline.core.limits import MAX_RESULT_TRACE_EVENTS, MAX_SEQ
from wakeline.core.records import Approval, Execution, ExecutionResult, Lease, Run, TurnEntry
from wakeline.core.time import now_ms
from wakeline.db.database import Transaction, WriteScope, write_scope
from wakeline.db.schema import archives, executions, results, turns
from wakeline.projections.executions import StoredExecutionState
from wakeline.storage import encrypted_values, events, lineage, sessions, users
from wakeline.storage.encrypted_values import ContentName
from wakeline.storage.tables import (
    APPROVALS,
    CATALOG,
    DELETED_SESSION_IDS,
    EXECUTIONS,
    IS_VISIBLE,
    LEASES,
    OPEN_APPROVALS,
    QUEUE,
    RESULTS,
    RUNS,
    TURNS,
    WORKFLOW_DETAILS,
)

_SELECT_VISIBLE = EXECUTIONS.select.where(IS_VISIBLE)
_SELECT_VISIBLE_BY_ID = _SELECT_VISIBLE.where(executions.c.id == bindparam("id"))
_SELECT_BY_TRACE = _SELECT_VISIBLE.where(executions.c.trace_id == bindparam("trace_id"))
_SELECT_BY_TRACE_AND_OWNER = _SELECT_BY_TRACE.where(executions.c.owner == bindparam("owner"))
_SELECT_TURNS_BY_TRACE = TURNS.select.where(
    turns.c.trace_id == bindparam("trace_id"), turns.c.session_id.not_in(DELETED_SESSION_IDS)
)
_IS_TRACE_ID_USED = select(
    *(
        select(table.c.owner)
        .where(table.c.trace_id == bindparam("trace_id"), table.c.owner == bindparam("owner"))
        .exists()
        for table in (executions, turns)
    )
)
_SELECT_UNFINISHED_IN_RUN = select(executions.c.id).where(
    executions.c.finished_at.is_(None), executions.c.run_id == bindparam("run_id")
)
_SELECT_RESULT = RESULTS.select.where(results.c.execution_id == bindparam("id"))
_SELECT_RESULT_ARCHIVE = CATALOG.select.where(
    results.c.execution_id == bindparam("id"), archives.c.ref == results.c.archive_ref
)
_SELECT_OLDEST_APPROVALS = OPEN_APPROVALS.limit(bindparam("limit"))


class NewExecution(Struct, frozen=True):
    """All that is stored when an execution is created. `contents` must have the key "input"."""

    draft: Execution
    events: Sequence[RedactedEvent]
    contents: Mapping[ContentName, Any]
    checkpoints: Mapping[str, bytes] = {}
    learned_secrets: Sequence[str] = ()


class TraceLookup(NamedTuple):
    """What a traceId names. `deleted_turns` is filled only if `executions` is empty."""

    executions: list[Execution]
    deleted_turns: list[TurnEntry]


def _get_submission_scope(new_execution: NewExecution, *_: object, **__: object) -> WriteScope:
    """Locks the session or lineage, and the traceId."""
    draft = new_execution.draft
    return WriteScope(draft.directory_name, [draft.directory_name, get_trace_lock_key(draft.owner, draft.trace_id)])


def get_trace_lock_key(owner: str, trace_id: str) -> str:
    return f"trace/{owner}/{trace_id}"


@write_scope(_get_submission_scope)
def submit_execution(
    tx: Transaction, new_execution: NewExecution, planned_from: lineage.Lineage | None = None
) -> Execution:
    """Queues a turn or a workflow, or returns the existing execution if the request is a resend.

    For a retry or a rerun, `planned_from` is the lineage as it was read. Raises `ConflictError` if that has changed,
    or if another request has the traceId.
    """
    draft = new_execution.draft
    if not draft.session_id:
        users.require_active_user(tx, draft.owner)
    try:
        require_unused_trace_id(tx, draft)
    except ConflictError:
        if resent := find_resent_execution(tx, draft.owner, draft.trace_id, draft.fingerprint):
            return resent
        raise
    if planned_from:
        lineage.require_unchanged(tx, draft, planned_from)
    execution = create_execution(tx, new_execution)
    tx.publish_notification("ready", execution.id)
    return execution


def create_execution(tx: Transaction, new_execution: NewExecution, staged_run: Run | None = None) -> Execution:
    """Stores an execution of any kind, at the end of its session's run or else in a run of its own.

    `staged_run` is an existing run that holds the execution's first events.
    """
    draft = new_execution.draft
    execution = replace(
        draft,
        root_execution_id=draft.root_execution_id or draft.id,
        queue=replace(draft.queue, waiting_for="queue" if draft.status == "accepted" else None),
        lease=Lease(event_count=len(new_execution.events) + (staged_run.last_event_seq if staged_run else 0)),
    )
    if draft.session_id:
        execution = sessions.append_turn(tx, execution, draft.session_id)
    else:
        execution = replace(execution, run_id=(staged_run or sessions.create_run(tx, draft)).id, seq=1)
    EXECUTIONS.insert(tx, execution)
    QUEUE.insert(tx, execution.queue, execution_id=draft.id)
    LEASES.insert(tx, execution.lease, execution_id=draft.id)
    if draft.kind == "workflow":
        WORKFLOW_DETAILS.insert(
            tx, draft.workflow, execution_id=draft.id, owner=draft.owner, created_at=draft.created_at
        )
    for name, value in new_execution.contents.items():
        encrypted_values.save_content(tx, draft.id, name, value)
    if new_execution.checkpoints:
        encrypted_values.save_checkpoints(tx, draft.id, new_execution.checkpoints)
    encrypted_values.add_learned_secrets(tx, encrypted_values.get_scope_id(execution), new_execution.learned_secrets)
    if new_execution.events:
        events.insert_events(tx, execution, new_execution.events)
    return execution


def require_unused_trace_id(tx: Transaction, draft: Execution) -> None:
    """Raises `ConflictError` if the owner has an execution, or a deleted turn, with the traceId of `draft`."""
    if any(tx.fetch_rows(_IS_TRACE_ID_USED, trace_id=draft.trace_id, owner=draft.owner)[0]):
        message = f"The traceId {draft.trace_id} is taken by another request. Use a new one."
        raise ConflictError("idempotency_conflict", message)


def find_execution(tx: Transaction, execution_id: str) -> Execution | None:
    return EXECUTIONS.find_one(tx, id=execution_id)


def get_execution(tx: Transaction, execution_id: str) -> Execution:
    if execution := find_execution(tx, execution_id):
        return execution
    raise lineage.make_deleted_error(execution_id)


def get_unfinished_execution(tx: Transaction, execution_id: str) -> Execution:
    """Like `get_execution`, but raises `ConflictError` if it has finished."""
    execution = get_execution(tx, execution_id)
    if execution.finished_at is not None:
        raise ConflictError("execution_finished", f"Execution {execution_id} has already ended as {execution.status}.")
    return execution


def find_visible_execution(tx: Transaction, execution_id: str) -> Execution | None:
    """Like `find_execution`, but hides the remaining turns of a deleted session. Use it for an id from a caller."""
    return EXECUTIONS.fetch_first(tx, _SELECT_VISIBLE_BY_ID, id=execution_id)


def find_resent_execution(tx: Transaction, owner: str, trace_id: str, fingerprint: str) -> Execution | None:
    return EXECUTIONS.find_one(tx, trace_id=trace_id, owner=owner, fingerprint=fingerprint)


def lookup_trace(tx: Transaction, trace_id: str, owner: str | None) -> TraceLookup:
    """Returns the visible records with `trace_id` that belong to `owner`, or to any user if that is None."""
    statement = _SELECT_BY_TRACE_AND_OWNER if owner else _SELECT_BY_TRACE
    if matches := EXECUTIONS.fetch_all(tx, statement, trace_id=trace_id, owner=owner):
        return TraceLookup(matches, [])
    entries = TURNS.fetch_all(tx, _SELECT_TURNS_BY_TRACE, trace_id=trace_id)
    return TraceLookup([], [entry for entry in entries if owner in (None, entry.owner)])


def find_result(tx: Transaction, execution_id: str) -> ExecutionResult | None:
    return RESULTS.find_one(tx, execution_id=execution_id)


def list_open_approvals(tx: Transaction, execution_id: str, limit: int | None = None) -> list[Approval]:
    """Returns the oldest `limit` undecided requests, or all of them."""
    statement = OPEN_APPROVALS if limit is None else _SELECT_OLDEST_APPROVALS
    return APPROVALS.fetch_all(tx, statement, execution_id=execution_id, limit=limit)


def read_state(tx: Transaction, execution_id: str, approval_limit: int | None = None) -> StoredExecutionState:
    """Reads an execution with its result, its catalog entry and up to `approval_limit` open approval requests."""
    get_result = RESULTS.fetch_first_later(tx, _SELECT_RESULT, id=execution_id)
    get_archive = CATALOG.fetch_first_later(tx, _SELECT_RESULT_ARCHIVE, id=execution_id)
    get_event_count = events.count_events_later(tx, execution_id)
    execution = get_execution(tx, execution_id)
    needs_approval = execution.queue.waiting_for == "approval"
    return StoredExecutionState(
        read_at=now_ms(),
        execution=execution,
        result=get_result(),
        archive=get_archive(),
        approvals=list_open_approvals(tx, execution_id, approval_limit) if needs_approval else [],
        stored_event_count=get_event_count(),
    )


def read_result(
    tx: Transaction, execution_id: str, *, with_output: bool
) -> tuple[StoredExecutionState, Any, list[StoredEvent]]:
    """Returns the state, the output if requested and completed, and the first and last events of the trace.

    Late events are omitted.
    """
    state = read_state(tx, execution_id)
    output = _read_output(tx, state) if with_output else None
    if state.trace_status == "expired":
        return state, output, []
    limit = MAX_RESULT_TRACE_EVENTS // 2
    tail = events.list_last_events(tx, execution_id, state.result.seq if state.result else MAX_SEQ, limit)
    head = events.list_events(tx, execution_id, 0, limit) if len(tail) == limit else []
    return state, output, [event for event in head if event.seq < tail[0].seq] + tail


def read_details(
    tx: Transaction, execution_id: str, approval_limit: int | None = None, *, with_output: bool
) -> tuple[StoredExecutionState, Any, list[tuple[Execution, ExecutionResult | None]]]:
    """Returns the state, the output if requested and completed, and the later retries and reruns with their results."""
    state = read_state(tx, execution_id, approval_limit)
    return state, _read_output(tx, state) if with_output else None, lineage.list_retries(tx, state.execution)


def is_run_closed(tx: Transaction, run_id: str) -> bool:
    """Returns whether the run accepts no more executions and has no unfinished one."""
    run = sessions.find_run(tx, run_id)
    return run is None or (run.canceled and not tx.fetch_rows(_SELECT_UNFINISHED_IN_RUN, run_id=run_id))


def set_wait_state(
    tx: Transaction, execution: Execution, waiting_for: Literal["approval", "resume"] | None
) -> Execution:
    """Sets a started execution to `paused`, or back to `running` if `waiting_for` is None."""
    execution = EXECUTIONS.update_part(tx, execution, "queue", waiting_for=waiting_for)
    return EXECUTIONS.update(tx, execution, status="paused" if waiting_for else "running")


def signal_execution(tx: Transaction, execution_id: str, event: ExecutionSignaled) -> Execution:
    """Records a cancel, pause or resume for the current attempt to act on. A cancel or a pause is idempotent."""
    execution = (get_execution if event.signal == "cancel" else get_unfinished_execution)(tx, execution_id)
    queue = execution.queue
    if queue.closes_at is not None:
        return _signal_external_trace(tx, execution, event)
    if event.signal == "cancel":
        if queue.cancel_requested or execution.finished_at is not None:
            return execution
        execution = EXECUTIONS.update_part(tx, execution, "queue", cancel_requested=True)
        if execution.status == "accepted":
            tx.publish_notification("withdrawn", execution_id)
    elif event.signal == "pause":
        if queue.pause_requested:
            return execution
        execution = EXECUTIONS.update_part(tx, execution, "queue", pause_requested=True)
    else:
        if not queue.pause_requested:
            hint = "Approve or reject its request" if queue.waiting_for == "approval" else "There is nothing to resume"
            raise ConflictError("not_paused", f"No user paused execution {execution_id}. {hint}.")
        execution = EXECUTIONS.update_part(tx, execution, "queue", pause_requested=False)
        if queue.waiting_for == "resume":
            execution = set_wait_state(tx, execution, None)
    events.insert_and_count_events(tx, execution, [RedactedEvent(event, now_ms())])
    tx.publish_notification("signaled", execution_id)
    return execution


def cancel_run(tx: Transaction, run: Run, actor: str) -> list[Execution]:
    """Closes `run` to new executions, and cancels and returns its unfinished ones."""
    RUNS.update(tx, run, canceled=True)
    execution_ids = tx.fetch_column(_SELECT_UNFINISHED_IN_RUN, run_id=run.id)
    return [signal_execution(tx, execution_id, ExecutionSignaled("cancel", actor)) for execution_id in execution_ids]


def _signal_external_trace(tx: Transaction, execution: Execution, event: ExecutionSignaled) -> Execution:
    """Cancels an OTLP trace, which only stops the wait for its spans."""
    if event.signal != "cancel":
        message = f"Trace {execution.trace_id} was received by OTLP, so Wakeline cannot pause or resume it."
        raise ConflictError("runs_elsewhere", message)
    tx.publish_notification("signaled", execution.id)
    return EXECUTIONS.update_part(tx, execution, "queue", cancel_requested=True, closes_at=now_ms())


def _read_output(tx: Transaction, state: StoredExecutionState) -> Any:
    is_completed = state.result is not None and state.result.status == "completed"
    return encrypted_values.read_content(tx, state.execution.id, "output") if is_completed else None
