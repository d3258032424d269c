"""Traces that arrive as OTLP spans. No attempt claims their executions: each stays open until its spans stop coming."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from sqlalchemy import bindparam, func, select, text

from wakeline.core.events import RedactedEvent, Span
from wakeline.core.records import Execution, Outcome, QueueEntry, Summary
from wakeline.core.time import HOUR, now_ms
from wakeline.db.database import Transaction, WriteScope, write_scope
from wakeline.db.schema import execution_queue, spans
from wakeline.db.sql import build_in_list, encode_list
from wakeline.storage import attempts, encrypted_values, events, users
from wakeline.storage.executions import NewExecution, create_execution, find_execution, get_trace_lock_key
from wakeline.storage.tables import EXECUTIONS, TURNS

# The `closes_at` of a trace that has its root span, and that its sender has marked as final.
CLOSE_IMMEDIATELY = 0

# How long a trace stays open after its last span if its root, or its root's remote parent, is missing.
_ROOT_TIMEOUT = HOUR
_CLOSE_RETRY_DELAY = HOUR
# Sentinel span ids: the trace has a root or a span with a remote parent; its timeout has been extended once.
_ROOT_MARKER = ""
_DEFERRED_MARKER = "deferred"
# The prefix of the checkpoints that hold long answers.
_ANSWER_PREFIX = "answer/"

_INSERT_SPAN_ID = text(
    "INSERT INTO spans (command_id, span_id) VALUES (:execution_id, :span_id) ON CONFLICT DO NOTHING"
)
_SELECT_SPAN_ID = text("SELECT 1 FROM spans WHERE command_id = :execution_id AND span_id = :span_id")
_SELECT_KNOWN_IDS = select(spans.c.span_id).where(
    spans.c.execution_id == bindparam("execution_id"), build_in_list(spans.c.span_id, "ids")
)
_closes_at = execution_queue.c.closes_at
_SELECT_NEXT_CLOSE = select(func.min(_closes_at)).where(_closes_at.is_not(None))
_SELECT_DUE = EXECUTIONS.select.where(_closes_at <= bindparam("now")).order_by(_closes_at).limit(10)


class TraceSpans(NamedTuple):
    """The redacted spans of one trace. `draft` becomes its execution if the trace is new.

    `long_answers` maps span ids to answers that `events` truncate. They are stored encrypted until the trace closes.
    """

    draft: Execution
    events: Sequence[RedactedEvent]
    long_answers: Mapping[str, str]
    learned_secrets: Sequence[str]


@dataclass(slots=True)
class SpanCounts:
    """What `add_spans` stored. Spans are rejected if their traceId belongs to another kind or to an expired trace."""

    new_traces: int = 0
    new_spans: int = 0
    rejected_spans: int = 0


class TraceResult(NamedTuple):
    """What was derived from all spans of a trace, to finish its execution with."""

    outcome: Outcome
    terminal_event: RedactedEvent
    summary: Summary
    prompt: str
    preview: str | None
    started_at: int | None
    provider: str | None
    model: str | None
    # Whether spans may still be missing, because the root's parent is in another service.
    is_partial: bool


def _get_traces_scope(owner: str, trace_ids: Collection[str], *_: object, **__: object) -> WriteScope:
    return WriteScope(f"spans/{owner}", [get_trace_lock_key(owner, trace_id) for trace_id in trace_ids])


@write_scope(_get_traces_scope)
def add_spans(
    tx: Transaction,
    owner: str,
    trace_ids: Collection[str],
    redact_traces: Callable[[dict[str, list[str]]], Iterable[TraceSpans]],
    quiet_period: int,
) -> SpanCounts:
    """Stores the new spans of several traces. A trace with a root closes `quiet_period` after its last new span.

    `redact_traces` receives the current learned secrets of each of `trace_ids`, and returns the spans to store.
    """
    users.require_active_user(tx, owner)
    counts = SpanCounts()
    for trace in redact_traces(encrypted_values.read_trace_secrets(tx, owner, trace_ids)):
        identity = {"trace_id": trace.draft.trace_id, "owner": owner}
        existing = EXECUTIONS.find_one(tx, **identity)
        if (
            (existing.kind != "otlp" or existing.is_trace_expired(now_ms()))
            if existing
            else TURNS.find_one(tx, **identity)
        ):
            counts.rejected_spans += len(trace.events)
        else:
            counts.new_traces += existing is None
            counts.new_spans += _add_trace_spans(tx, trace, existing, quiet_period)
    return counts


@write_scope(_get_traces_scope)
def mark_final(tx: Transaction, owner: str, trace_ids: Collection[str]) -> None:
    """Makes each open trace that has a root due immediately."""
    for trace_id in trace_ids:
        execution = EXECUTIONS.find_one(tx, trace_id=trace_id, owner=owner)
        if execution and execution.queue.closes_at and _has_span(tx, execution.id, _ROOT_MARKER):
            _set_close_time(tx, execution, CLOSE_IMMEDIATELY)


def find_next_close_time(tx: Transaction) -> int | None:
    close_time: int | None = tx.fetch_value(_SELECT_NEXT_CLOSE)
    return close_time


def list_due_traces(tx: Transaction, now: int) -> list[Execution]:
    return EXECUTIONS.fetch_all(tx, _SELECT_DUE, now=now)


def read_long_answer(tx: Transaction, execution_id: str, span_id: str) -> str:
    """Returns "" if `add_spans` was given no long answer for `span_id`."""
    return encrypted_values.read_checkpoint(tx, execution_id, _ANSWER_PREFIX + span_id, str) or ""


@write_scope(lambda due, _: _get_traces_scope(due.owner, [due.trace_id]))
def close_trace(tx: Transaction, due: Execution, trace_result: TraceResult) -> None:
    """Finishes the trace `due`, unless it has received spans or a cancel since it was read, or is deferred."""
    execution = find_execution(tx, due.id)
    if execution is None or execution.queue.closes_at is None:
        return
    is_canceled = execution.queue.cancel_requested
    if (execution.lease.event_count, is_canceled) != (due.lease.event_count, due.queue.cancel_requested):
        return
    # Another service may export to this server too, and its span can arrive while the caller is still running.
    if trace_result.is_partial and not is_canceled and _extend_partial_trace_timeout(tx, execution):
        return
    execution = EXECUTIONS.update(
        tx,
        execution,
        created_at=trace_result.started_at or execution.created_at,
        started_at=trace_result.started_at,
        provider=trace_result.provider,
        model=trace_result.model,
        preview=trace_result.preview,
    )
    encrypted_values.save_content(tx, execution.id, "input", trace_result.prompt)
    outcome, terminal_event = trace_result.outcome, trace_result.terminal_event
    attempts.finish_execution(tx, execution, outcome, terminal_event, trace_result.summary, retained_from=now_ms())


def schedule_close_retry(tx: Transaction, execution_id: str) -> None:
    """Schedules another try for an open trace that could not be closed."""
    if (execution := find_execution(tx, execution_id)) and execution.queue.closes_at is not None:
        _set_close_time(tx, execution, now_ms() + _CLOSE_RETRY_DELAY)


def _add_trace_spans(tx: Transaction, trace: TraceSpans, existing: Execution | None, quiet_period: int) -> int:
    """Returns the number of new spans."""
    execution_id = (existing or trace.draft).id
    entries = {entry.event.span_id: entry for entry in trace.events if isinstance(entry.event, Span)}
    if existing:
        known_ids = set(tx.fetch_column(_SELECT_KNOWN_IDS, execution_id=execution_id, ids=encode_list(entries)))
        entries = {id: entry for id, entry in entries.items() if id not in known_ids}
    new_events = list(entries.values())
    adds_root = any(_can_be_root(entry) for entry in new_events)
    span_ids = [*entries, _ROOT_MARKER] if adds_root else entries
    tx.execute_many(_INSERT_SPAN_ID, [{"execution_id": execution_id, "span_id": id} for id in span_ids])
    has_root = adds_root or bool(existing and _has_span(tx, execution_id, _ROOT_MARKER))
    closes_at = now_ms() + (quiet_period if has_root else _ROOT_TIMEOUT)
    answers = {
        _ANSWER_PREFIX + id: msgspec.json.encode(answer) for id, answer in trace.long_answers.items() if id in entries
    }
    if existing is None:
        draft = replace(trace.draft, status="running", queue=QueueEntry(closes_at=closes_at))
        create_execution(tx, NewExecution(draft, new_events, {"input": ""}, answers, trace.learned_secrets))
        return len(new_events)

    if new_events:
        if existing.queue.closes_at and not existing.queue.cancel_requested:
            if has_root:
                tx.delete_rows(spans, execution_id=execution_id, span_id=_DEFERRED_MARKER)
            _set_close_time(tx, existing, closes_at)
        events.insert_and_count_events(tx, existing, new_events)
    if answers and existing.queue.closes_at is not None:
        encrypted_values.save_checkpoints(tx, execution_id, answers)
    encrypted_values.add_learned_secrets(tx, encrypted_values.get_scope_id(existing), trace.learned_secrets)
    return len(new_events)


def _extend_partial_trace_timeout(tx: Transaction, execution: Execution) -> bool:
    """Extends the wait of a quiet trace to `_ROOT_TIMEOUT`. Returns False if it has waited that long, or is final."""
    if execution.queue.closes_at == CLOSE_IMMEDIATELY or not _has_span(tx, execution.id, _ROOT_MARKER):
        return False
    if not tx.count_changes(_INSERT_SPAN_ID, execution_id=execution.id, span_id=_DEFERRED_MARKER):
        return False
    _set_close_time(tx, execution, now_ms() + _ROOT_TIMEOUT)
    return True


def _set_close_time(tx: Transaction, execution: Execution, closes_at: int) -> None:
    EXECUTIONS.update_part(tx, execution, "queue", closes_at=closes_at)


def _has_span(tx: Transaction, execution_id: str, span_id: str) -> bool:
    return bool(tx.fetch_value(_SELECT_SPAN_ID, execution_id=execution_id, span_id=span_id))


def _can_be_root(entry: RedactedEvent) -> bool:
    return isinstance(span := entry.event, Span) and (span.parent_id is None or span.has_remote_parent)
