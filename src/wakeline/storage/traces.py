"""Reads of events that need one snapshot with their execution: for live frames, iterations and workspace diffs."""

import itertools
from typing import NamedTuple

from wakeline.core.concurrency import split_into_batches
from wakeline.core.events import IterationEnded, IterationStarted, StoredEvent, WorkspaceChanged
from wakeline.core.limits import MAX_PAGE_BYTES, MAX_SEQ
from wakeline.core.records import Execution
from wakeline.core.status import TraceStatus
from wakeline.core.time import now_ms
from wakeline.db.database import Transaction
from wakeline.projections.executions import StoredExecutionState
from wakeline.projections.rows import find_unopened_pairs
from wakeline.storage import events, executions, iterations

_ITERATION_BATCH_SIZE = 50
_DIFF_BATCH_SIZE = 20


class EventGroup(NamedTuple):
    """Consecutive `events` of one execution, and the earlier events that opened the pairs which they close."""

    execution: Execution
    events: list[StoredEvent]
    opening_events: list[StoredEvent]


class LiveBatch(NamedTuple):
    """`events` are all that were read. `groups` omit late events, and those of expired or deleted traces."""

    events: list[StoredEvent]
    groups: list[EventGroup]
    # Set only by `read_run_batch`, if the run can have no more events.
    is_run_closed: bool = False


class IterationPage(NamedTuple):
    """`items` holds each iteration's index, start event and end event. `total` counts all that match the filter."""

    items: list[tuple[int, IterationStarted, IterationEnded | None]]
    total: int
    trace_status: TraceStatus


def read_run_batch(tx: Transaction, run_id: str, after: int, limit: int, through: int = MAX_SEQ) -> LiveBatch:
    """Reads up to `limit` events after the seq `after`, and groups those up to the seq `through`."""
    batch = events.list_run_events(tx, run_id, after, limit)
    return LiveBatch(
        batch, _group_events(tx, batch, through), len(batch) < limit and executions.is_run_closed(tx, run_id)
    )


def read_execution_batch(
    tx: Transaction, execution_id: str, after: int, limit: int, through: int = MAX_SEQ
) -> LiveBatch | None:
    """Like `read_run_batch`. Returns None if the trace has expired, and raises `NotFoundError` if it was deleted."""
    if executions.get_execution(tx, execution_id).is_trace_expired(now_ms()):
        return None
    batch = events.list_events(tx, execution_id, after, limit)
    return LiveBatch(batch, _group_events(tx, batch, through))


def read_state_and_cursor(tx: Transaction, execution_id: str) -> tuple[StoredExecutionState, int]:
    """Returns the execution's state, and the seq of its last event or 0."""
    last_events = events.list_last_events(tx, execution_id, MAX_SEQ, 1)
    return executions.read_state(tx, execution_id), last_events[0].seq if last_events else 0


def read_tail(
    tx: Transaction, execution_id: str, through: int, limit: int
) -> tuple[list[StoredEvent], list[StoredEvent]]:
    """Returns the last `limit` events up to the seq `through`, and the earlier events that opened their pairs."""
    batch = events.list_last_events(tx, execution_id, through, limit)
    return batch, _list_opening_events(tx, batch) if batch else []


def read_iteration_page(
    tx: Transaction, execution_id: str, container: str, status: str | None, offset: int, limit: int
) -> IterationPage:
    """Reads up to `limit` iterations of the loop at the path `container`, fewer if their events are large."""
    trace_status = executions.read_state(tx, execution_id).trace_status
    counts = {} if trace_status == "expired" else iterations.count_by_status(tx, execution_id, container)
    page = IterationPage([], counts.get(status, 0) if status else sum(counts.values()), trace_status)
    rows = iterations.list_iteration_seqs(tx, execution_id, container, status, offset, limit) if counts else []
    remaining_bytes = MAX_PAGE_BYTES
    for batch in split_into_batches(rows, _ITERATION_BATCH_SIZE):
        stored = events.list_events_by_seq(tx, execution_id, (seq for _, *seqs in batch for seq in seqs if seq))
        by_seq: dict[int | None, StoredEvent] = {event.seq: event for event in stored}
        for index, start_seq, end_seq in batch:
            if (start := by_seq.get(start_seq)) and isinstance(start.event, IterationStarted):
                end = by_seq.get(end_seq)
                end_event = end.event if end and isinstance(end.event, IterationEnded) else None
                page.items.append((index, start.event, end_event))
                remaining_bytes -= start.json_bytes + (end.json_bytes if end else 0)
                if remaining_bytes <= 0:
                    return page
    return page


def read_workspace_change(tx: Transaction, execution_id: str) -> tuple[StoredExecutionState, WorkspaceChanged | None]:
    """Returns the execution's state, and the event with its patch if it changed files and its trace has not expired."""
    state = executions.read_state(tx, execution_id)
    if state.result and state.result.summary.changes and state.trace_status != "expired":
        # Only the results of open calls and the terminal event come after it.
        through = state.result.seq
        while batch := events.list_last_events(tx, execution_id, through, _DIFF_BATCH_SIZE):
            for stored in reversed(batch):
                if isinstance(stored.event, WorkspaceChanged):
                    return state, stored.event
            through = batch[0].seq - 1
    return state, None


def _group_events(tx: Transaction, batch: list[StoredEvent], through: int) -> list[EventGroup]:
    groups = []
    for execution_id, group in itertools.groupby(batch, lambda event: event.execution_id):
        # The terminal frame must be the last one, so late events are omitted.
        visible = [event for event in group if not event.late and event.seq <= through]
        execution = executions.find_execution(tx, execution_id) if visible else None
        if execution and not execution.is_trace_expired(now_ms()):
            groups.append(EventGroup(execution, visible, _list_opening_events(tx, visible)))
    return groups


def _list_opening_events(tx: Transaction, batch: list[StoredEvent]) -> list[StoredEvent]:
    return events.list_opening_events(tx, batch[0].execution_id, find_unopened_pairs(batch), batch[0].seq - 1)
