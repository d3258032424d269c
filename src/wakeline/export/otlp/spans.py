"""Converts the events of a finished execution to spans that follow OpenTelemetry's GenAI conventions."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from wakeline.core import events as e
from wakeline.core.checkpoints import get_parent_path
from wakeline.core.event_index import get_pair_key, qualify_key
from wakeline.core.events import StoredEvent
from wakeline.core.payload import Payload
from wakeline.core.records import Execution
from wakeline.projections.events import format_compact

Attributes = Mapping[str, str | int | bool | None]

_NANOSECONDS_PER_MS = 1_000_000
_OK_STATUSES = ("completed", "success", "approved")
_ERROR_STATUSES = ("failed", "blocked", "failure")
_OPERATION = "gen_ai.operation.name"


def derive_trace_id(execution_id: str) -> bytes:
    return _compute_hash(execution_id, 16)


def encode_attributes(attributes: Attributes) -> list[KeyValue]:
    return [KeyValue(key=key, value=_encode_value(value)) for key, value in attributes.items() if value is not None]


@dataclass
class _PendingResponse:
    """A model response whose span has no attributes yet. External agents report text, calls and usage separately."""

    span: Span
    event: e.ModelResponded
    agent: e.AgentReady | None

    def merge_event(self, event: e.ModelResponded, at: int) -> None:
        self.event = replace(self.event, usage=self.event.usage + event.usage, text=event.text or self.event.text)
        # An event that reports only usage may come much later, and must not extend the span.
        if event.duration_ms:
            start = (at - event.duration_ms) * _NANOSECONDS_PER_MS
            self.span.start_time_unix_nano = min(self.span.start_time_unix_nano, start)
            self.span.end_time_unix_nano = at * _NANOSECONDS_PER_MS

    def finish_span(self) -> Span:
        """Adds the attributes. Only these spans carry usage, so that a sum over a trace counts each token once."""
        usage = self.event.usage
        attributes = {
            _OPERATION: "chat",
            **_build_model_attributes(self.agent),
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens or None,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens or None,
            "gen_ai.output.messages": _encode_messages("assistant", self.event.text),
        }
        self.span.attributes.extend(encode_attributes(attributes))
        return self.span


class SpanBuilder:
    """Converts events to spans in order, and retains only the events of open spans. The root span comes last.

    Ids are hashes of the execution id and an event's `seq`, so a span that is sent again has the same id. `mask`
    redacts the workflow name and the trace id.
    """

    def __init__(self, execution: Execution, mask: Callable[[str], str]) -> None:
        self._execution = execution
        self._mask = mask
        self._trace_id = derive_trace_id(execution.id)
        self._root_id = _compute_hash(f"{execution.id}/root", 8)
        self._request: Payload | None = None
        self._open_events: dict[str | None, StoredEvent] = {}
        # By node path, which is None in a turn.
        self._agents: dict[str | None, e.AgentReady] = {}
        self._answers: dict[str | None, Payload | None] = {}
        # By node, and then by step.
        self._responses: defaultdict[str | None, dict[int, _PendingResponse]] = defaultdict(dict)

    def add_event(self, stored_event: StoredEvent) -> list[Span]:
        """Returns the spans that `stored_event` ends."""
        if stored_event.late:
            return []
        match event := stored_event.event:
            case e.ExecutionRequested():
                self._request = event.input
            case e.AgentReady():
                self._agents[stored_event.node] = event
                return self._flush_responses(stored_event.node)
            case e.ToolCalled() | e.ApprovalRequested() | e.NodeStarted() | e.IterationStarted():
                self._open_events[get_pair_key(stored_event)] = stored_event
            case e.ModelResponded():
                return self._add_response(stored_event, event)
            case e.ToolFinished() | e.ApprovalResolved() | e.NodeEnded() | e.IterationEnded():
                responses = self._flush_responses(stored_event.node) if isinstance(event, e.NodeEnded) else []
                first = self._open_events.pop(get_pair_key(stored_event), stored_event)
                return [*responses, self._build_pair_span(first, stored_event)]
            case e.ExecutionEnded():
                unclosed = [self._build_pair_span(opening, stored_event) for opening in self._open_events.values()]
                responses = [span for node in list(self._responses) for span in self._flush_responses(node)]
                return [*responses, *unclosed, self._build_root_span(stored_event, event)]
        return []

    def _add_response(self, stored_event: StoredEvent, event: e.ModelResponded) -> list[Span]:
        if event.text and not event.parent:
            self._answers[stored_event.node] = event.text
        if existing := self._responses.get(stored_event.node, {}).get(event.iteration):
            existing.merge_event(event, stored_event.at)
            return []
        ready = self._agents.get(stored_event.node)
        # A subagent may use a different model, which no event names.
        agent = None if event.parent else ready
        span = self._build_span(stored_event, stored_event, f"chat {agent.model}" if agent else "chat", {})
        span.kind = Span.SPAN_KIND_CLIENT
        span.start_time_unix_nano -= event.duration_ms * _NANOSECONDS_PER_MS
        response = _PendingResponse(span, event, agent)
        # Each event of the built-in agent is one complete request, even if a step made several.
        if ready is None or ready.agent == "builtin":
            return [response.finish_span()]
        pending_by_step = self._responses[stored_event.node]
        finished_steps = [step for step, pending in pending_by_step.items() if pending.event.parent == event.parent]
        pending_by_step[event.iteration] = response
        return [pending_by_step.pop(step).finish_span() for step in finished_steps]

    def _flush_responses(self, node: str | None) -> list[Span]:
        return [pending.finish_span() for pending in self._responses.pop(node, {}).values()]

    def _build_pair_span(self, first: StoredEvent, last: StoredEvent) -> Span:
        """`last` is the execution's end if nothing closed the pair, and is `first` if nothing opened it."""
        attributes: dict[str, str | int | bool | None] = {}
        match opening := first.event:
            case e.ToolCalled() | e.ToolFinished():
                name = f"execute_tool {opening.name}"
                attributes |= {_OPERATION: "execute_tool", "gen_ai.tool.name": opening.name}
                if isinstance(opening, e.ToolCalled):
                    attributes["gen_ai.tool.call.id"] = opening.call_id
                    attributes["gen_ai.tool.call.arguments"] = _encode_payload(opening.arguments)
            case e.NodeStarted(node_type="agent"):
                name = f"invoke_agent {first.node}"
                node_input = opening.input and opening.input.value
                prompt = Payload(node_input.get("prompt")) if isinstance(node_input, dict) else opening.input
                attributes |= self._pop_agent_attributes(first.node, first.node, prompt, last)
            case e.NodeStarted() | e.NodeEnded():
                name = f"{opening.node_type} {first.node}"
                if isinstance(opening, e.NodeStarted):
                    attributes["input.value"] = _encode_payload(opening.input)
            case e.IterationStarted() | e.IterationEnded():
                name = f"iteration {first.node}"
                if isinstance(opening, e.IterationStarted):
                    attributes["input.value"] = _encode_payload(opening.item)
            case _:
                name = f"approval {opening.tool}" if isinstance(opening, e.ApprovalRequested) else "approval"

        status, error_code, error = "unknown", None, None
        match closing := last.event:
            case e.ToolFinished():
                status, attributes["gen_ai.tool.call.result"] = closing.status, _encode_payload(closing.result)
            case e.ApprovalResolved():
                status, attributes["wakeline.decided_by"] = closing.decision, closing.decided_by
            case e.NodeEnded() | e.IterationEnded():
                status, error_code, error = closing.status, closing.error_code, closing.error
                attributes["output.value"] = _encode_payload(closing.output)
                attributes["wakeline.reused"] = closing.reused or None
        return _set_status(self._build_span(first, last, name, attributes), status, error_code, error)

    def _build_root_span(self, last: StoredEvent, ended: e.ExecutionEnded) -> Span:
        execution = self._execution
        if execution.kind == "turn":
            name = f"invoke_agent {execution.profile}"
            attributes = self._pop_agent_attributes(None, execution.profile, self._request, last)
        else:
            title = execution.workflow.name and self._mask(execution.workflow.name)
            name = f"invoke_workflow {title}" if title else "invoke_workflow"
            attributes = {
                _OPERATION: "invoke_workflow",
                "gen_ai.workflow.name": title,
                "input.value": _encode_payload(self._request),
            }
        ids = {
            "gen_ai.conversation.id": execution.session_id,
            "user.id": execution.owner,
            "wakeline.execution_id": execution.id,
            "wakeline.trace_id": self._mask(execution.trace_id),
        }
        span = self._build_span(last, last, name, {**attributes, **ids})
        span.span_id, span.parent_span_id = self._root_id, b""
        span.start_time_unix_nano = execution.created_at * _NANOSECONDS_PER_MS
        return _set_status(span, ended.status, ended.error_code, ended.error)

    def _pop_agent_attributes(
        self, node: str | None, name: str | None, prompt: Payload | None, last: StoredEvent
    ) -> Attributes:
        answer = self._answers.pop(node, None)
        completed = isinstance(last.event, e.ExecutionEnded | e.NodeEnded) and last.event.status == "completed"
        return {
            _OPERATION: "invoke_agent",
            "gen_ai.agent.name": name,
            **_build_model_attributes(self._agents.pop(node, None)),
            "gen_ai.input.messages": _encode_messages("user", prompt),
            "gen_ai.output.messages": _encode_messages("assistant", answer) if completed else None,
        }

    def _build_span(self, first: StoredEvent, last: StoredEvent, name: str, attributes: Attributes) -> Span:
        return Span(
            trace_id=self._trace_id,
            span_id=self._derive_span_id(first),
            parent_span_id=self._find_parent_id(first),
            name=name,
            kind=Span.SPAN_KIND_INTERNAL,
            start_time_unix_nano=first.at * _NANOSECONDS_PER_MS,
            end_time_unix_nano=last.at * _NANOSECONDS_PER_MS,
            attributes=encode_attributes({**attributes, "wakeline.node": first.node}),
        )

    def _find_parent_id(self, stored_event: StoredEvent) -> bytes:
        """Returns the span id of the call that started the subagent, or of the innermost open node or iteration."""
        event, path = stored_event.event, stored_event.node or ""
        if isinstance(event, e.ModelResponded | e.ToolCalled) and event.parent:
            call = self._open_events.get(qualify_key(stored_event, event.parent))
            if call:
                return self._derive_span_id(call)
        if isinstance(event, e.NodeStarted | e.NodeEnded | e.IterationStarted | e.IterationEnded):
            path = get_parent_path(path)
        while path and path not in self._open_events:
            path = get_parent_path(path)
        return self._derive_span_id(self._open_events[path]) if path else self._root_id

    def _derive_span_id(self, opening: StoredEvent) -> bytes:
        return _compute_hash(f"{self._execution.id}/{opening.seq}", 8)


def _set_status(span: Span, status: str, error_code: str | None, error: Payload | None) -> Span:
    span.attributes.extend(encode_attributes({"wakeline.status": status}))
    if status in _OK_STATUSES:
        span.status.code = Status.STATUS_CODE_OK
    elif status in _ERROR_STATUSES:
        span.status.code, span.status.message = Status.STATUS_CODE_ERROR, _encode_payload(error) or ""
        span.attributes.extend(encode_attributes({"error.type": error_code or status}))
    return span


def _build_model_attributes(agent: e.AgentReady | None) -> Attributes:
    return {"gen_ai.provider.name": agent.provider, "gen_ai.request.model": agent.model} if agent else {}


def _encode_messages(role: str, content: Payload | None) -> str | None:
    text = _encode_payload(content)
    return format_compact([{"role": role, "parts": [{"type": "text", "content": text}]}]) if text else None


def _encode_payload(payload: Payload | None) -> str | None:
    return None if payload is None or payload.withheld else format_compact(payload.value)


def _encode_value(value: str | int | bool) -> AnyValue:
    if isinstance(value, str):
        return AnyValue(string_value=value)
    return AnyValue(bool_value=value) if isinstance(value, bool) else AnyValue(int_value=value)


def _compute_hash(text: str, size: int) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=size).digest()
