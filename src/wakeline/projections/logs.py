"""Formats each event as one log line."""

from typing import assert_never

from wakeline.api_models.traces import LogLine
from wakeline.core import events as e
from wakeline.core.event_index import get_log_level
from wakeline.core.events import Event, StoredEvent
from wakeline.core.payload import Payload
from wakeline.core.time import format_duration, to_datetime
from wakeline.projections.events import (
    describe_compaction,
    describe_decision,
    describe_end,
    describe_grant_use,
    describe_signal,
    format_call_title,
    format_one_line,
    format_payload,
)

_MAX_DETAIL_CHARS = 300


def build_log_line(stored_event: StoredEvent) -> LogLine:
    return LogLine(
        seq=stored_event.seq,
        time=to_datetime(stored_event.at),
        level=get_log_level(stored_event.event),
        message=("(late) " if stored_event.late else "") + _format_message(stored_event.event),
        node_id=stored_event.node,
    )


def _format_message(event: Event) -> str:
    match event:
        case e.ExecutionRequested():
            return _append_detail(f"Accepted a {event.kind}", event.input)
        case e.AttemptStarted():
            return f"Attempt {event.attempt} started on {event.runner_id}"
        case e.AgentReady():
            return f"The {event.agent} agent is using {event.provider} {event.model}"
        case e.ModelResponded():
            tokens = f"{event.usage.input_tokens} tokens in, {event.usage.output_tokens} out"
            message = f"Step {event.iteration} took {format_duration(event.duration_ms)} ({tokens})"
            return _append_detail(message, event.text)
        case e.ContextCompacted():
            return _append_detail(describe_compaction(event), event.summary)
        case e.ToolCalled():
            return f"Calling {format_call_title(event.name, event.arguments)}"
        case e.ToolFinished():
            message = f"{event.name} ended with {event.status} after {format_duration(event.duration_ms)}"
            return message if event.status == "success" else _append_detail(message, event.result)
        case e.ApprovalRequested():
            return f"Waiting for approval of {format_call_title(event.tool, event.arguments)}"
        case e.ApprovalResolved():
            return _append_detail(describe_decision(event), event.reason)
        case e.GrantUsed():
            return describe_grant_use(event)
        case e.NodeStarted():
            return f"The {event.node_type} node started" + ("" if event.total is None else f" on {event.total:,} items")
        case e.IterationStarted():
            return _append_detail("The iteration started", event.item)
        case e.NodeEnded() | e.IterationEnded():
            subject = f"The {event.node_type} node" if isinstance(event, e.NodeEnded) else "The iteration"
            if event.reused or event.status == "skipped":
                return _append_detail(f"{subject} was {'reused' if event.reused else 'skipped'}", event.error)
            code = f" ({event.error_code})" if event.error_code else ""
            message = f"{subject} ended as {event.status}{code} after {format_duration(event.duration_ms)}"
            return _append_detail(message, event.error)
        case e.Span():
            outcome = "failed after" if event.error else "took"
            return _append_detail(f"{event.name} {outcome} {format_duration(event.duration_ms)}", event.error)
        case e.WorkspaceChanged():
            return f"Files changed: {event.files}"
        case e.ExecutionSignaled():
            return describe_signal(event)
        case e.LogMessage():
            return _append_detail(event.message, event.detail)
        case e.ExecutionEnded():
            return _append_detail(describe_end(event), event.error)
        case _:
            assert_never(event)


def _append_detail(message: str, detail: Payload | None) -> str:
    return f"{message}: {format_one_line(format_payload(detail), _MAX_DETAIL_CHARS)}" if detail else message
