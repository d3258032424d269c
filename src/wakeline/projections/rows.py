"""Builds the rows that the web UI and the CLI show for a trace. An event that yields no row counts as noise."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, assert_never

from wakeline.api_models.traces import ContentMark, RowKind, RowTone, TraceRow
from wakeline.core import events as e
from wakeline.core.checkpoints import get_parent_path
from wakeline.core.event_index import get_pair_key, qualify_key
from wakeline.core.events import RawEvent, Span, SpanRole, StoredEvent
from wakeline.core.payload import Payload
from wakeline.core.time import to_datetime
from wakeline.projections.events import (
    describe_compaction,
    describe_created_grant,
    describe_decision,
    describe_end,
    describe_grant_use,
    describe_signal,
    format_call_title,
    format_payload,
    list_marks,
)
from wakeline.projections.span_text import extract_text

_TONES: dict[str, RowTone] = {
    "running": "active",
    "pending": "warning",
    "success": "success",
    "approved": "success",
    "completed": "success",
    "failure": "danger",
    "failed": "danger",
    "blocked": "danger",
    "rejected": "warning",
    "canceled": "warning",
    "unknown": "warning",
}
_SPAN_ROW_KINDS: dict[SpanRole, RowKind] = {"model": "assistant", "tool": "tool"}
_NODE_EVENTS = (e.NodeStarted, e.NodeEnded, e.IterationStarted, e.IterationEnded)
_OPENING_EVENTS = (e.ToolCalled, e.ApprovalRequested, e.NodeStarted, e.IterationStarted)


class RowList(NamedTuple):
    """The rows of a list of events, and the number of events that yielded no row."""

    rows: list[TraceRow]
    noise_count: int

    @classmethod
    def from_groups(cls, groups: list[list[TraceRow]]) -> Self:
        """Flattens the row groups that `EventPairs` yields."""
        return cls([row for rows in groups for row in rows], noise_count=groups.count([]))


def _get_parent_key(raw_event: RawEvent) -> str | None:
    event = raw_event.event
    if isinstance(event, _NODE_EVENTS):
        return get_parent_path(raw_event.node or "") or None
    if isinstance(event, e.ModelResponded | e.ToolCalled) and event.parent:
        return qualify_key(raw_event, event.parent)
    return raw_event.node


def find_unopened_pairs(events: Iterable[StoredEvent]) -> set[str]:
    """Returns the keys of the pairs that `events` close but do not open."""
    opened: set[str] = set()
    missing: set[str] = set()
    for stored_event in events:
        if (pair_key := get_pair_key(stored_event)) and pair_key not in opened:
            (opened if isinstance(stored_event.event, _OPENING_EVENTS) else missing).add(pair_key)
    return missing


class EventPairs:
    """Matches each closing event, such as a tool result, with its opening event, so that both form one row."""

    def __init__(self, opening_events: Iterable[StoredEvent] = ()) -> None:
        self._open_events = {
            get_pair_key(stored): stored for stored in opening_events if isinstance(stored.event, _OPENING_EVENTS)
        }
        self._pairs_by_seq: dict[int, tuple[StoredEvent, StoredEvent]] = {}

    def add_event(self, stored_event: StoredEvent) -> None:
        first = stored_event
        if pair_key := get_pair_key(stored_event):
            if isinstance(stored_event.event, _OPENING_EVENTS):
                self._open_events[pair_key] = stored_event
            else:
                first = self._open_events.pop(pair_key, stored_event)
        self._pairs_by_seq[first.seq] = first, stored_event

    def __iter__(self) -> Iterator[list[TraceRow]]:
        """Yields the rows of each pair or single event in `seq` order. The list is empty for noise."""
        return (list(_build_pair_rows(*self._pairs_by_seq[seq])) for seq in sorted(self._pairs_by_seq))


def build_rows(events: Sequence[StoredEvent], opening_events: Iterable[StoredEvent] = ()) -> RowList:
    """Returns the rows of `events`.

    `opening_events` are the earlier events for the keys from `find_unopened_pairs`. With them, a row that was opened on
    an earlier page is returned again in full.
    """
    pairs = EventPairs(opening_events)
    for stored_event in events:
        pairs.add_event(stored_event)
    return RowList.from_groups(list(pairs))


def build_unlisted_rows(events: Iterable[StoredEvent]) -> Iterator[TraceRow]:
    """Yields a row for each model response without text. Lists omit it as noise, but a timeline shows its duration."""
    return (
        TraceRow(
            row_id=f"assistant-{stored_event.seq}",
            seq=stored_event.seq,
            kind="assistant",
            title="Assistant, choosing calls",
            node_id=stored_event.node,
            parent_key=_get_parent_key(stored_event),
            marks=_list_row_marks(stored_event),
            **_build_timing_fields(stored_event, event.duration_ms),
        )
        for stored_event in events
        if isinstance(event := stored_event.event, e.ModelResponded) and event.duration_ms and not event.text
    )


def _build_pair_rows(first: StoredEvent, last: StoredEvent) -> Iterator[TraceRow]:
    """Yields the rows of a pair of events. For a single event, `first` and `last` are the same."""

    def build_row(
        kind: RowKind, title: str, body: Payload | None = None, row_input: Payload | None = None, **overrides: Any
    ) -> TraceRow:
        fields: dict[str, Any] = {
            "row_id": f"{kind}-{first.seq}",
            "body": format_payload(body),
            "input": row_input and format_payload(row_input),
            "tone": _TONES.get(overrides.get("status", ""), "neutral"),
            "started_at": to_datetime(first.at),
            "key": get_pair_key(first),
            "parent_key": _get_parent_key(first),
            "marks": _list_row_marks(last, row_input, body),
        }
        return TraceRow(seq=first.seq, kind=kind, title=title, node_id=first.node, **fields | overrides)

    opening_event = first.event
    match event := last.event:
        case e.Span():
            yield _build_span_row(last, event)
        case e.ExecutionRequested():
            yield build_row("request", "Request", event.input)
        case e.AttemptStarted():
            if event.attempt > 1:
                yield build_row("setup", f"Resumed as attempt {event.attempt}", tone="warning")
        case e.AgentReady():
            description = f"{event.agent} agent, {'in' if event.sandboxed else 'without'} a sandbox"
            yield build_row("setup", f"{event.provider} {event.model}", Payload(description))
        case e.ModelResponded():
            if event.text:
                timing = _build_timing_fields(last, event.duration_ms)
                yield build_row("assistant", "Assistant", event.text, body_format="markdown", **timing)
        case e.ContextCompacted():
            yield build_row("setup", describe_compaction(event), event.summary, body_format="markdown")
        case e.ToolCalled():
            title = format_call_title(event.name, event.arguments)
            yield build_row("tool", title, row_input=event.arguments, status="running")
        case e.ToolFinished():
            arguments = opening_event.arguments if isinstance(opening_event, e.ToolCalled) else None
            title = format_call_title(event.name, arguments) if arguments else event.name
            timing = _build_timing_fields(last, event.duration_ms)
            yield build_row("tool", title, event.result, arguments, status=event.status, **timing)
        case e.ApprovalRequested():
            title = f"Approval for {format_call_title(event.tool, event.arguments)}"
            yield build_row("approval", title, row_input=event.arguments, status="pending")
        case e.ApprovalResolved():
            title, arguments, wait_ms = describe_decision(event), None, last.at - first.at
            if isinstance(opening_event, e.ApprovalRequested):
                tool, arguments = opening_event.tool, opening_event.arguments
                title += f": {format_call_title(tool, arguments)}{describe_created_grant(event, tool)}"
            yield build_row("approval", title, event.reason, arguments, status=event.decision, duration_ms=wait_ms)
        case e.GrantUsed():
            yield build_row("approval", describe_grant_use(event), row_input=event.arguments, status="approved")
        case e.NodeStarted():
            yield build_row("node", f"{event.node_type} {first.node}", row_input=event.input, status="running")
        case e.IterationStarted():
            yield build_row("node", f"iteration {first.node}", row_input=event.item, status="running")
        case e.NodeEnded() | e.IterationEnded():
            kind = event.node_type if isinstance(event, e.NodeEnded) else "iteration"
            title = f"{kind} {first.node}" + (" (reused)" if event.reused else "")
            title += f": {event.error_code}" if event.error_code else ""
            yield build_row(
                "node",
                title,
                event.output or event.error,
                _get_node_input(opening_event),
                status=event.status,
                duration_ms=event.duration_ms,
                archive_ref=event.archive_ref if isinstance(event, e.NodeEnded) else None,
                body_format="json" if event.output else "text",
            )
        case e.WorkspaceChanged():
            yield build_row("setup", f"Files changed: {event.files}", event.patch)
        case e.ExecutionSignaled():
            yield build_row("blocker", describe_signal(event))
        case e.LogMessage():
            if event.level in ("WARN", "ERROR"):
                yield build_row("blocker", event.message, event.detail, tone="warning")
        case e.ExecutionEnded(implied=True):
            pass
        case e.ExecutionEnded():
            if event.status == "blocked":
                yield build_row("blocker", "Blocked until a person fixes this", event.error, tone="danger")
            is_partial = event.status == "completed" and event.failed_iterations > 0
            error = None if event.status == "blocked" else event.error
            tone = "warning" if is_partial else _TONES[event.status]
            yield build_row("terminal", describe_end(event), error, status=event.status, tone=tone)
        case _:
            assert_never(event)


def _get_node_input(opening_event: e.Event) -> Payload | None:
    if isinstance(opening_event, e.IterationStarted):
        return opening_event.item
    return opening_event.input if isinstance(opening_event, e.NodeStarted) else None


def _list_row_marks(stored_event: StoredEvent, *payloads: Payload | None) -> list[ContentMark]:
    return [*list_marks(*payloads), "late"] if stored_event.late else list_marks(*payloads)


def _build_timing_fields(end: RawEvent, duration_ms: int) -> dict[str, Any]:
    return {"started_at": to_datetime(end.at - duration_ms), "duration_ms": duration_ms}


def _build_span_row(stored_event: StoredEvent, span: Span) -> TraceRow:
    kind = _SPAN_ROW_KINDS.get(span.role, "node")
    message_text = extract_text(span.output.value, "assistant") if span.output and kind == "assistant" else ""
    if span.is_log_record and span.role in ("agent", "model") and span.input and span.output is None:
        kind, message_text = "request", extract_text(span.input.value, "user")
    has_content = span.role != "other" or span.input or span.output or span.error
    return TraceRow(
        row_id=f"span-{span.span_id}",
        seq=stored_event.seq,
        kind=kind,
        title=format_call_title(span.name, span.input) if kind == "tool" and span.input else span.name,
        body="\n\n".join(filter(None, [format_payload(span.error), message_text or format_payload(span.output)])),
        body_format="markdown" if message_text and kind == "assistant" else "text",
        tone="danger" if span.error else "success" if kind == "tool" else "neutral",
        status="failure" if span.error else "success" if kind == "tool" else None,
        input=format_payload(span.input) if span.input else None,
        attributes=span.attributes.value if span.attributes else None,
        started_at=to_datetime(stored_event.at),
        duration_ms=None if span.is_log_record and kind != "tool" else span.duration_ms,
        key=span.span_id,
        parent_key=span.parent_id,
        collapsible=span.parent_id is not None and not has_content,
        marks=_list_row_marks(stored_event, span.input, span.output, span.error, span.attributes),
    )
