"""The queue and the attempts: which executions may start, who holds each, and what an attempt writes up to its result.

An attempt writes through `record_batch`, which rejects the write unless that attempt still holds the lease.
`fail_execution` and `save_checkpoints_if_current` write outside the batches, and check the attempt themselves.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, Concatenate, ParamSpec, TypeVar

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Text, bindparam, exists, func, select, text

from wakeline.core.events import ModelResponded, RedactedEvent
from wakeline.core.records import Claim, Execution, ExecutionResult, Outcome, Summary
from wakeline.core.time import format_day, now_ms
from wakeline.db import schema
from wakeline.db.database import Transaction, WriteScope, write_scope
from wakeline.db.schema import execution_leases, execution_queue, execution_retention, executions
from wakeline.db.sql import bypass_index
from wakeline.storage import archives, checkpoints, cluster, encrypted_values, events
from wakeline.storage.executions import find_execution, get_execution, set_wait_state
from wakeline.storage.reports import ADD_USAGE, USAGE_COUNTERS, WORKFLOWS_PROFILE, get_month_cost
from wakeline.storage.tables import EXECUTIONS, RESULTS, SESSIONS

P = ParamSpec("P")
T = TypeVar("T")

# An operation for `record_batch`. It receives the execution as it was claimed, and must read again what can change.
AttemptOperation = Callable[Concatenate[Transaction, Execution, P], T]

_MAX_STORED_CLAIMS = 100

_queue, _lease = execution_queue.c, execution_leases.c
_IS_UNFINISHED = executions.c.finished_at.is_(None)
_QUEUE_JOIN = executions.join(execution_queue, _queue.execution_id == executions.c.id)
# Only an OTLP trace has `closes_at`, and no attempt runs one.
_SELECT_UNFINISHED_NATIVE = select(_queue.execution_id).where(_queue.closes_at.is_(None))
_SELECT_CANCELING = _SELECT_UNFINISHED_NATIVE.where(_queue.cancel_requested)
_LEASE_OWNER = select(_lease.owner_id).where(_lease.execution_id == _queue.execution_id).scalar_subquery()
_SELECT_ORPHANED = _SELECT_UNFINISHED_NATIVE.where(
    _queue.waiting_for.is_distinct_from("queue") | _queue.cancel_requested,
    func.coalesce(_LEASE_OWNER, "").not_in(cluster.LIVE_RUNNER_IDS),
)
_SELECT_NEXT_IN_SESSION = (
    select(executions.c.id, executions.c.status)
    .where(_IS_UNFINISHED, executions.c.session_id == bindparam("session_id"))
    .order_by(executions.c.turn)
    .limit(1)
)
_SELECT_NEXT_AFTER_FINISH = _SELECT_NEXT_IN_SESSION.where(executions.c.id != bindparam("id"))
_HAS_PATH = _queue.exclusive_workspace_path == bindparam("path")
# The condition is that of the partial index, so that the planner uses the index.
_COUNT_ACTIVE_IN_PATH = select(func.count()).where(_HAS_PATH, text("coalesce(waiting_for, '') <> 'queue'"))
# Bypassing the owner's index makes the planner scan the unfinished executions, which are few.
_HAS_OWNER = bypass_index(executions.c.owner) == bindparam("owner", type_=Text)
_COUNT_ACTIVE_OF_OWNER = (
    select(func.count())
    .select_from(_QUEUE_JOIN)
    .where(text("status IN ('running', 'paused')"), _HAS_OWNER, _queue.closes_at.is_(None))
)
_earlier = executions.alias("earlier")
_IS_FIRST_IN_SESSION = ~exists().where(
    _earlier.c.session_id == executions.c.session_id,
    _earlier.c.turn < executions.c.turn,
    _earlier.c.finished_at.is_(None),
)
_ROUND = func.row_number().over(partition_by=executions.c.owner, order_by=(executions.c.created_at, executions.c.id))
_QUEUED = (
    select(executions.c.id, executions.c.owner, _queue.exclusive_workspace_path)
    .select_from(_QUEUE_JOIN)
    .where(executions.c.status == "accepted", _IS_FIRST_IN_SESSION)
)
_SELECT_QUEUED = _QUEUED.order_by(_ROUND, executions.c.created_at, executions.c.id)
_SELECT_BACKLOG = _SELECT_QUEUED.where(executions.c.created_at < bindparam("before"), ~_queue.cancel_requested)
# Owners rotate in the order of their names, starting after the owner of the execution that has just finished.
_SELECT_UNBLOCKED = (
    _QUEUED.where(_HAS_PATH | _HAS_OWNER)
    .order_by(_ROUND, executions.c.owner <= bindparam("last_owner"), executions.c.owner)
    .limit(200)
)
_ADVANCE_BATCH = (
    execution_leases.update()
    .where(_lease.execution_id == bindparam("id"), _lease.attempt == bindparam("claimed_attempt"))
    .where(_lease.batch_number == bindparam("previous_batch"))
    .where(
        ~exists().where(execution_retention.c.execution_id == bindparam("id"), execution_retention.c.is_trace_deleted)
    )
    .values(batch_number=_lease.batch_number + 1, event_count=_lease.event_count + bindparam("count"))
    .returning(select(executions.c.finished_at).where(executions.c.id == bindparam("id")).scalar_subquery())
)
_SET_TRACE_EXPIRY = text(
    "INSERT INTO execution_retention (execution_id, trace_expires_at, is_trace_deleted, is_pinned) "
    "VALUES (:id, :expires_at, false, false) "
    "ON CONFLICT (execution_id) DO UPDATE SET trace_expires_at = excluded.trace_expires_at"
)


class AttemptSupersededError(Exception):
    """Raised when an attempt may write no more: a later attempt holds the lease, or one of its batches was lost."""


class Batch(Struct, frozen=True):
    """One write of the attempt that claimed `execution`. `number` counts from 1, so a gap reveals a lost one."""

    execution: Execution
    number: int
    events: Sequence[RedactedEvent] = ()
    checkpoints: Mapping[str, bytes] = {}
    learned_secrets: Sequence[str] = ()


class _CapacityTracker:
    """Allows one active execution for each exclusive workspace path, and `user_concurrency` for each owner."""

    def __init__(self, tx: Transaction, user_concurrency: int | None) -> None:
        self._tx = tx
        self._limit = user_concurrency
        self._count_by_path: dict[str, int] = {}
        self._count_by_owner = Counter[str]()

    def try_reserve(self, owner: str, path: str | None) -> bool:
        if path and path not in self._count_by_path:
            self._count_by_path[path] = self._tx.fetch_value(_COUNT_ACTIVE_IN_PATH, path=path)
        if self._limit and owner not in self._count_by_owner:
            self._count_by_owner[owner] = self._tx.fetch_value(_COUNT_ACTIVE_OF_OWNER, owner=owner)
        if (path and self._count_by_path[path]) or (self._limit and self._count_by_owner[owner] >= self._limit):
            return False
        self._count_by_owner[owner] += 1
        if path:
            self._count_by_path[path] = 1
        return True


def list_unfinished_native_ids(tx: Transaction) -> list[str]:
    """Lists the unfinished turns and workflows."""
    return tx.fetch_column(_SELECT_UNFINISHED_NATIVE)


def list_canceling_ids(tx: Transaction) -> list[str]:
    return tx.fetch_column(_SELECT_CANCELING)


def list_orphaned_ids(tx: Transaction) -> list[str]:
    """Lists the started or canceled executions whose lease no live worker holds."""
    return tx.fetch_column(_SELECT_ORPHANED, now=now_ms())


def list_startable_ids(tx: Transaction, user_concurrency: int | None, blocked_by: Execution | None = None) -> list[str]:
    """Lists the queued executions for which there is capacity, round-robin by owner and oldest first for each.

    With `blocked_by`, which has just finished, it lists only those that this execution may have blocked.
    """
    if blocked_by:
        path, owner = blocked_by.queue.exclusive_workspace_path, blocked_by.owner if user_concurrency else None
        rows = tx.fetch_rows(_SELECT_UNBLOCKED, path=path, owner=owner, last_owner=blocked_by.owner)
    else:
        rows = tx.fetch_rows(_SELECT_QUEUED)
    capacity = _CapacityTracker(tx, user_concurrency)
    return [execution_id for execution_id, owner, path in rows if capacity.try_reserve(owner, path)]


def list_backlog(tx: Transaction, user_concurrency: int | None, before: int) -> dict[str, list[str]]:
    """Returns the ids of the startable executions accepted before the time `before`, by owner and oldest first."""
    capacity = _CapacityTracker(tx, user_concurrency)
    backlog: dict[str, list[str]] = {}
    for execution_id, owner, path in tx.fetch_rows(_SELECT_BACKLOG, before=before):
        if capacity.try_reserve(owner, path):
            backlog.setdefault(owner, []).append(execution_id)
    return backlog


@write_scope(lambda execution_id, *_, **__: WriteScope(execution_id, [execution_id]))
def claim_execution(
    tx: Transaction, execution_id: str, runner_id: str, user_concurrency: int | None = None
) -> Execution | None:
    """Starts a new attempt, which fences out every earlier one.

    Returns None if the execution has finished, must wait in the queue, or is leased by another live worker.
    """
    execution = find_execution(tx, execution_id)
    if execution is None or execution.finished_at is not None:
        return None
    lease = execution.lease
    if lease.owner_id and lease.owner_id != runner_id and cluster.is_runner_alive(tx, lease.owner_id, runner_id):
        return None
    # An execution that was canceled in the queue is claimed out of order only to be finished, and never starts.
    if execution.status == "accepted" and not execution.queue.cancel_requested:
        session_id, path = execution.session_id, execution.queue.exclusive_workspace_path
        has_earlier_turns = session_id and execution.turn != 1
        if has_earlier_turns and tx.fetch_value(_SELECT_NEXT_IN_SESSION, session_id=session_id) != execution_id:
            return None
        # No `WriteScope` declares these keys, so they are always locked after a scope's keys.
        tx.acquire_locks(*[f"path/{path}"] * bool(path), *[f"owner/{execution.owner}"] * bool(user_concurrency))
        if not _CapacityTracker(tx, user_concurrency).try_reserve(execution.owner, path):
            return None
        execution = EXECUTIONS.update(tx, execution, status="running", started_at=now_ms())
        execution = EXECUTIONS.update_part(tx, execution, "queue", waiting_for=None)
    if lease.attempt:
        # The worker that was presumed dead may be alive, and must stop its processes.
        tx.publish_notification("signaled", execution_id)
        tx.publish_notification("retaken", execution_id)
    claim = Claim(lease.attempt + 1, runner_id, now_ms())
    claims = (*lease.claims, claim)[-_MAX_STORED_CLAIMS:]
    return EXECUTIONS.update_part(
        tx, execution, "lease", attempt=claim.attempt, claims=claims, owner_id=runner_id, batch_number=0
    )


def release_execution(tx: Transaction, execution_id: str, runner_id: str) -> None:
    """Ends the lease if `runner_id` holds it, so that another worker can claim the execution immediately."""
    if (execution := find_execution(tx, execution_id)) and execution.lease.owner_id == runner_id:
        EXECUTIONS.update_part(tx, execution, "lease", owner_id=None)


def _get_batch_scope(batch: Batch, operation: object, /, *_: object, **__: object) -> WriteScope:
    """A budget check must follow every charge that this process has queued, for any execution."""
    execution = batch.execution
    return WriteScope(execution.id, [execution.id, execution.directory_name], is_barrier=operation is read_month_cost)


@write_scope(_get_batch_scope)
def record_batch(
    tx: Transaction, batch: Batch, operation: AttemptOperation[P, T], /, *args: P.args, **kwargs: P.kwargs
) -> T:
    """Stores `batch`, and then runs `operation` behind the same fence. Raises `AttemptSupersededError`."""
    execution = batch.execution
    fence = {"id": execution.id, "claimed_attempt": execution.lease.attempt, "previous_batch": batch.number - 1}
    get_rows = tx.fetch_later(_ADVANCE_BATCH, **fence, count=len(batch.events))
    allocation = events.allocate_ids(tx, execution.run_id, len(batch.events)) if batch.events else None
    if not (rows := get_rows()):
        raise AttemptSupersededError(execution.id)
    if (finished_at := rows[0][0]) is not None:
        execution = replace(execution, finished_at=finished_at)
    if batch.events:
        events.insert_events(tx, execution, batch.events, allocation)
        _add_response_usage(tx, execution.owner, batch.events)
    if batch.checkpoints and finished_at is None:
        encrypted_values.save_checkpoints(tx, execution.id, batch.checkpoints)
    encrypted_values.add_learned_secrets(tx, encrypted_values.get_scope_id(execution), batch.learned_secrets)
    return operation(tx, execution, *args, **kwargs)


def noop_operation(tx: Transaction, execution: Execution) -> None:
    """The operation of a batch that only stores its events and checkpoints."""


def read_last_seq(tx: Transaction, execution: Execution, on_read: Callable[[int], None] | None = None) -> int:
    """Returns the seq of the run's newest event. `on_read` receives it before any later event can be read."""
    seq = events.get_last_seq(tx, execution.run_id)
    if on_read:
        on_read(seq)
    return seq


def read_month_cost(tx: Transaction, execution: Execution) -> float:
    """Returns what the execution's owner has spent in this calendar month, in USD."""
    owner, month = execution.owner, format_day(now_ms())[:7]
    pending_rows = (row for row in tx.pending_usage_rows if row["owner"] == owner and row["day"].startswith(month))
    return get_month_cost(tx, owner, month) + float(sum(row["cost_usd"] for row in pending_rows))


def mark_paused(tx: Transaction, execution: Execution) -> None:
    """Sets the status `paused`, if the pause is still requested and the execution waits for nothing else."""
    execution = get_execution(tx, execution.id)
    if execution.queue.pause_requested and execution.queue.waiting_for is None:
        set_wait_state(tx, execution, "resume")


def update_model(tx: Transaction, execution: Execution, /, **changes: str | None) -> None:
    """Updates the execution's `model`, and its `provider` if that is in `changes`."""
    EXECUTIONS.update(tx, execution, **changes)


def set_native_thread_id(tx: Transaction, execution: Execution, thread_id: str) -> None:
    if execution.session_id:
        SESSIONS.update_row(tx, execution.session_id, native_thread_id=thread_id)


def commit_archive(tx: Transaction, execution: Execution, ref: str, checksum: str | None) -> None:
    """Marks the archive `ref` as stored, unless `checksum` is None because its object is still to be written."""
    if checksum:
        archives.mark_stored(tx, ref, checksum)


def finish_turn(
    tx: Transaction,
    execution: Execution,
    outcome: Outcome,
    terminal_event: RedactedEvent,
    summary: Summary,
    archive_ref: str,
    checksum: str | None,
) -> None:
    commit_archive(tx, execution, archive_ref, checksum)
    finish_execution(tx, execution, outcome, terminal_event, summary, archive_ref)


def finish_workflow(
    tx: Transaction, execution: Execution, outcome: Outcome, terminal_event: RedactedEvent, summary: Summary
) -> None:
    checkpoints.retain_node_states(tx, execution)
    finish_execution(tx, execution, outcome, terminal_event, summary)


def fail_execution(tx: Transaction, claimed: Execution, outcome: Outcome, terminal_event: RedactedEvent) -> None:
    """Finishes an execution whose attempt raised an exception, unless it is finished or has a later attempt."""
    if _is_current_attempt(execution := get_execution(tx, claimed.id), claimed):
        finish_execution(tx, execution, outcome, terminal_event, Summary())


@write_scope(lambda claimed, _: WriteScope(claimed.id, [claimed.id]))
def save_checkpoints_if_current(tx: Transaction, claimed: Execution, values: Mapping[str, bytes]) -> None:
    """Saves checkpoints outside the attempt's batches, unless that attempt is over."""
    if (execution := find_execution(tx, claimed.id)) and _is_current_attempt(execution, claimed):
        encrypted_values.save_checkpoints(tx, execution.id, values)


def finish_execution(
    tx: Transaction,
    execution: Execution,
    outcome: Outcome,
    terminal_event: RedactedEvent,
    summary: Summary,
    archive_ref: str | None = None,
    retained_from: int | None = None,
) -> None:
    """Writes the result, the terminal event and the terminal status. A second result violates a unique key.

    Retention starts at the end of the execution, or at `retained_from` for one that was received or imported later.
    """
    id, status, finished_at = execution.id, outcome.status, outcome.finished_at
    if execution.kind == "workflow":
        failed_count = get_execution(tx, id).workflow.failed_iterations
        terminal_event = replace(terminal_event, event=replace(terminal_event.event, failed_iterations=failed_count))
    get_event_count = events.increase_event_count(tx, id, 1)
    session_id = execution.session_id
    get_next_turns = tx.fetch_later(_SELECT_NEXT_AFTER_FINISH, session_id=session_id, id=id) if session_id else list
    seq = events.insert_events(tx, execution, [terminal_event])
    RESULTS.insert(
        tx, ExecutionResult(id, status, seq, get_event_count(), finished_at, summary, archive_ref, outcome.error)
    )
    if status == "completed":
        encrypted_values.save_content(tx, id, "output", outcome.output)
    execution = EXECUTIONS.update(tx, execution, status=status, finished_at=finished_at)
    expires_at = (retained_from or finished_at) + execution.policy.get_trace_lifetime(status)
    tx.execute(_SET_TRACE_EXPIRY, id=id, expires_at=expires_at)
    tx.delete_rows(execution_queue, execution_id=id)
    tx.delete_rows(schema.approvals, execution_id=id)
    if not execution.keeps_checkpoints:
        tx.delete_rows(schema.checkpoints, execution_id=id)
    if execution.is_native:
        duration, failures = finished_at - (execution.started_at or finished_at), int(status in ("failed", "blocked"))
        profile = execution.profile or WORKFLOWS_PROFILE
        _add_usage(tx, execution.owner, finished_at, profile, executions=1, failures=failures, duration_ms=duration)
    tx.publish_notification("ended", id)
    for next_id, next_status in get_next_turns():
        # After a cancel in the queue, the session's next turn is the running one, which must not be claimed again.
        if next_status == "accepted":
            tx.publish_notification("ready", next_id)


def flush_usage(tx: Transaction) -> None:
    """Writes the pending usage rows. They are sorted, so that two transactions cannot deadlock on them."""
    if tx.pending_usage_rows:
        tx.execute_many(ADD_USAGE, sorted(tx.pending_usage_rows, key=itemgetter("owner", "day", "profile")))


def _is_current_attempt(execution: Execution, claimed: Execution) -> bool:
    return execution.lease.attempt == claimed.lease.attempt and execution.finished_at is None


def _add_response_usage(tx: Transaction, owner: str, entries: Iterable[RedactedEvent]) -> None:
    for entry in entries:
        if isinstance(event := entry.event, ModelResponded) and event.profile and any(event.usage.tokens):
            usage, priced = event.usage, int(event.usage.cost_usd is not None)
            tokens = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
            cost = {"cost_usd": usage.cost_usd or 0.0, "priced": priced, "unpriced": 1 - priced}
            _add_usage(tx, owner, entry.at, event.profile, **tokens, **cost)


def _add_usage(tx: Transaction, owner: str, time: int, profile: str, **counters: Any) -> None:
    values = dict.fromkeys(USAGE_COUNTERS, 0) | counters
    tx.pending_usage_rows.append({"owner": owner, "day": format_day(time), "profile": profile, **values})
