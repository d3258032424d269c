"""GenAI content that is sent as events, either on the span or as log records."""

from typing import Any

from wakeline.ingest.otlp.conventions.base import Convention, LogContent, parse_json_text
from wakeline.ingest.otlp.decode import Json, RawLogRecord, RawSpan

_MESSAGE_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_CHOICE = "gen_ai.choice"
_INPUT, _OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
# The span attributes that an event may hold instead.
_CONTENT_ATTRIBUTES = (_INPUT, _OUTPUT, "gen_ai.prompt", "gen_ai.completion")


def _move_events_to_attributes(spans: list[RawSpan]) -> list[RawSpan]:
    for span in spans:
        if span.events:
            _move_span_events(span)
    return spans


def _move_span_events(span: RawSpan) -> None:
    content: Json = {}
    messages: list[Json] = []
    choices: list[Json] = []
    other_events: list[Json] = []
    for event in span.events:
        name = str(event.get("name"))
        if name in _MESSAGE_ROLES:
            messages.append(_build_message(_MESSAGE_ROLES[name], event))
        elif name == _CHOICE:
            choices.append(_build_choice(event))
        elif event_content := {key: event[key] for key in _CONTENT_ATTRIBUTES if key in event}:
            content |= event_content
        else:
            other_events.append(event)
    # On a tool's span, Strands reports the arguments as a message, and the result as a choice.
    is_tool = span.attributes.get("gen_ai.operation.name") == "execute_tool"
    for key, items in ((_INPUT, messages), (_OUTPUT, choices)):
        if items:
            content[key] = _unwrap_text_block(items[0].get("content")) if is_tool else items
    span.attributes, span.events = content | span.attributes, other_events


def _build_message(role: str, event: Json) -> Json:
    fields = {key: value for key, value in event.items() if key != "name"}
    body = parse_json_text(fields.pop("gen_ai.event.content", None))
    if "content" in fields:
        fields["content"] = _parse_content(role, fields["content"])
    return {"role": role, **fields, **(body if isinstance(body, dict) else {})}


def _build_choice(event: Json) -> Json:
    choice = _build_message("assistant", event)
    message = choice.pop("message", None)
    if isinstance(message, dict):
        return choice | message
    # Strands appends a newline to an agent's answer.
    content = _parse_content("assistant", message.removesuffix("\n") if isinstance(message, str) else message)
    return choice if content is None else choice | {"content": content}


def _parse_content(role: str, content: Any) -> Any:
    """Decodes content blocks and tool arguments. Any other JSON is the message's own text."""
    parsed = parse_json_text(content)
    is_blocks = isinstance(parsed, list) and all(isinstance(block, dict) and len(block) == 1 for block in parsed)
    return parsed if is_blocks or role == "tool" else content


def _unwrap_text_block(content: Any) -> Any:
    match content:
        case [{"text": str(text)}]:
            return text
    return content


def _read_log_record(record: RawLogRecord) -> LogContent | None:
    body = parse_json_text(record.body)
    fields = body if isinstance(body, dict) else {}
    if record.name in _MESSAGE_ROLES and fields:
        return LogContent("Messages", "model", [{"role": _MESSAGE_ROLES[record.name], **fields}], is_history=True)
    if record.name == _CHOICE and fields:
        message = fields.get("message")
        choice = {"role": "assistant", "finish_reason": fields.get("finish_reason")}
        return LogContent("Messages", "model", output=[choice | (message if isinstance(message, dict) else fields)])
    messages, choices = (parse_json_text(record.attributes.get(key)) for key in (_INPUT, _OUTPUT))
    return LogContent("Messages", "model", messages, choices) if messages or choices else None


CONVENTION = Convention(preprocess=_move_events_to_attributes, read_log_record=_read_log_record)
