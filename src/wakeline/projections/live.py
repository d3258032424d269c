"""Builds the messages of a live subscription: the initial snapshot, and a frame for each event or text chunk."""

from collections.abc import Iterable, Iterator
from typing import Any

from wakeline.api_models.base import ErrorInfo
from wakeline.api_models.streaming import ChunkFrame, EventFrame, TraceSnapshot
from wakeline.api_models.traces import TraceRow
from wakeline.core import events as e
from wakeline.core.event_index import get_pair_key
from wakeline.core.events import Event, StoredEvent
from wakeline.core.limits import MAX_SNAPSHOT_BYTES, MAX_SNAPSHOT_ROWS
from wakeline.core.records import Execution, ExecutionIds
from wakeline.core.time import to_datetime
from wakeline.projections.events import ends_text_stream, format_payload
from wakeline.projections.executions import StoredExecutionState
from wakeline.projections.rows import build_rows, build_unlisted_rows
from wakeline.redaction.truncation import truncate_text

Fields = dict[str, Any]

_END_FRAME_TYPES = {"completed": "EXECUTION_COMPLETE", "canceled": "EXECUTION_CANCELLED"}
# The partial text and the latest row fit in `MAX_SNAPSHOT_BYTES` even if JSON escapes every character as \uXXXX.
_MAX_ROW_CHARS = 8_000
_MAX_PARTIAL_TEXT_CHARS = 20_000


def build_event_frames(
    execution: Execution, events: Iterable[StoredEvent], opening_events: Iterable[StoredEvent]
) -> Iterator[EventFrame]:
    """Yields one frame for each of `events`. See `build_rows` for `opening_events`."""
    latest_by_pair = {get_pair_key(opening_event): [opening_event] for opening_event in opening_events}
    for stored_event in events:
        pair_key = get_pair_key(stored_event)
        rows = build_rows([stored_event], latest_by_pair.get(pair_key, ())).rows
        if pair_key:
            latest_by_pair[pair_key] = [stored_event]
        yield EventFrame(
            **_build_id_fields(execution, stored_event.node),
            **_build_event_fields(stored_event.event, stored_event.node or ""),
            seq=stored_event.seq,
            event_type=str(stored_event.event.__struct_config__.tag),
            created_at=to_datetime(stored_event.at),
            rows=rows,
            unlisted_rows=list(build_unlisted_rows([stored_event])),
            noise=not rows,
            ends_stream=ends_text_stream(stored_event.event),
        )


def build_chunk_frame(execution: ExecutionIds, node: str | None, content: str, offset: int) -> ChunkFrame:
    return ChunkFrame(**_build_id_fields(execution, node), content=content, offset=offset)


def _build_id_fields(execution: Execution | ExecutionIds, node: str | None) -> Fields:
    return {
        "execution_id": execution.id,
        "trace_id": execution.trace_id,
        "run_id": execution.run_id,
        "session_id": execution.session_id,
        "node_id": node,
    }


def _build_event_fields(event: Event, node: str) -> Fields:
    match event:
        case e.ExecutionRequested():
            return {"type": "EXECUTION_START", "status": "accepted"}
        case e.ToolCalled():
            return {"type": "TOOL_EXECUTION_STARTED", "status": "running", "tool_name": event.name}
        case e.ToolFinished():
            frame_type = "TOOL_EXECUTION_COMPLETED" if event.status == "success" else "TOOL_EXECUTION_FAILED"
            return {"type": frame_type, "status": event.status, "tool_name": event.name}
        case e.ApprovalRequested(request_id=request_id, tool=tool):
            return {"type": "APPROVAL_REQUESTED", "status": "pending", "request_id": request_id, "tool_name": tool}
        case e.ApprovalResolved():
            return {"type": "APPROVAL_RESOLVED", "status": event.decision, "request_id": event.request_id}
        case e.NodeStarted():
            return {"type": "NODE_START", "status": "running"}
        case e.NodeEnded():
            frame_type = "NODE_COMPLETE" if event.status in ("completed", "skipped") else "NODE_FAILED"
            return _build_end_fields(frame_type, event)
        case e.IterationStarted():
            return {"type": "LOOP_ITERATION_STARTED", "status": "running", **_build_iteration_fields(node)}
        case e.IterationEnded():
            frame_type = "LOOP_ITERATION_COMPLETED" if event.status == "completed" else "LOOP_ITERATION_FAILED"
            return _build_end_fields(frame_type, event) | _build_iteration_fields(node)
        case e.ExecutionEnded():
            return _build_end_fields(_END_FRAME_TYPES.get(event.status, "EXECUTION_FAILED"), event)
    return {"type": "EXECUTION_PROGRESS"}


def _build_end_fields(frame_type: str, event: e.NodeEnded | e.IterationEnded | e.ExecutionEnded) -> Fields:
    error = ErrorInfo(code=event.error_code, message=format_payload(event.error)) if event.error_code else None
    return {"type": frame_type, "status": event.status, "error": error}


def _build_iteration_fields(node: str) -> Fields:
    loop_path, _, index = node.rpartition(".")
    return {"cid": loop_path, "index": int(index)}


class SnapshotBuilder:
    """Collects the rows of a trace from its end backwards, for a snapshot of bounded size."""

    def __init__(self) -> None:
        self._rows: dict[str, tuple[TraceRow, int]] = {}
        self._has_truncated_row = False

    @property
    def is_full(self) -> bool:
        return len(self._rows) > MAX_SNAPSHOT_ROWS or sum(size for _, size in self._rows.values()) > MAX_SNAPSHOT_BYTES

    def add_earlier_rows(self, rows: list[TraceRow]) -> None:
        """Adds `rows`, which precede those added so far. A row that is already present is newer, and is kept."""
        for row in reversed(rows):
            if row.row_id not in self._rows:
                truncated_row = self._truncate_row(row)
                self._rows[row.row_id] = truncated_row, _measure_json_bytes(truncated_row) + len(",")

    def build_snapshot(
        self, state: StoredExecutionState, cursor: int, partial_text: str, *, has_first_event: bool
    ) -> TraceSnapshot:
        """Returns the latest rows that fit. `has_first_event` says whether all of the trace's rows were added."""
        execution = state.execution
        snapshot = TraceSnapshot(
            execution_id=execution.id,
            trace_id=execution.trace_id,
            run_id=execution.run_id,
            cursor=cursor,
            status=execution.status,
            trace_status=state.trace_status,
            rows=[],
            partial_text=partial_text[:_MAX_PARTIAL_TEXT_CHARS],
            truncated=False,
        )
        snapshot.rows = list(self._select_latest_rows(MAX_SNAPSHOT_BYTES - _measure_json_bytes(snapshot)))[::-1]
        has_all_rows = has_first_event and len(snapshot.rows) == len(self._rows) and not self._has_truncated_row
        snapshot.truncated = not has_all_rows or len(partial_text) > _MAX_PARTIAL_TEXT_CHARS
        return snapshot

    def _select_latest_rows(self, remaining_bytes: int) -> Iterable[TraceRow]:
        for row, size in sorted(self._rows.values(), key=lambda item: -item[0].seq)[:MAX_SNAPSHOT_ROWS]:
            if (remaining_bytes := remaining_bytes - size) < 0:
                return
            yield row

    def _truncate_row(self, row: TraceRow) -> TraceRow:
        body = truncate_text(row.body, _MAX_ROW_CHARS)
        row_input = row.input and truncate_text(row.input, _MAX_ROW_CHARS)
        if (body, row_input) == (row.body, row.input):
            return row
        self._has_truncated_row = True
        marks = list(dict.fromkeys([*row.marks, "cut"]))
        return row.model_copy(update={"body": body, "input": row_input, "marks": marks})


def _measure_json_bytes(model: TraceRow | TraceSnapshot) -> int:
    return len(model.model_dump_json().encode())
