"""Claude Code. Its spans follow the GenAI conventions but hold no response text, which it sends as log records."""

from wakeline.core.events import SpanRole
from wakeline.ingest.otlp.conventions.base import Convention, LogContent, parse_json_text
from wakeline.ingest.otlp.decode import Json, RawLogRecord, RawSpan

_PREFIX = "claude_code."
# Sent in place of content whose OTEL_LOG_* variable is not set.
_OMITTED = "<REDACTED>"
_TRUNCATION_MARKER = "[TRUNCATED - Content exceeds"
_ARGUMENT_ATTRIBUTES = {"full_command": "command", "file_path": "file_path", "subagent_type": "subagent_type"}
_TOOLS_WITH_ARGUMENTS_ON_SPAN = ("Bash", "Read")
# Other query sources are background requests, such as for a title or a suggestion.
_CONVERSATION_SOURCES = ("sdk", "repl_main_thread", "agent")


def _preprocess_spans(spans: list[RawSpan]) -> list[RawSpan]:
    claude_spans = [span for span in spans if span.name.startswith(_PREFIX)]
    # A call's failure is reported only on a child span, which ends, and so is exported, just before the call's own.
    errors = {span.parent_id: error for span in claude_spans if (error := _get_tool_error(span))}
    for span in claude_spans:
        attributes = span.attributes
        match span.name.removeprefix(_PREFIX):
            case "interaction" if attributes.get("user_prompt", _OMITTED) != _OMITTED:
                attributes["gen_ai.input.messages"] = [{"role": "user", "content": attributes.pop("user_prompt")}]
            case "llm_request" if not _is_conversation(attributes.get("query_source_safe")):
                attributes["gen_ai.operation.name"] = "background_request"
            case "tool":
                _move_tool_content(span)
                span.error = span.error or errors.get(span.span_id)
    return spans


def _get_tool_error(span: RawSpan) -> str | None:
    if span.name == f"{_PREFIX}tool.blocked_on_user" and span.attributes.get("decision") == "reject":
        return "The call was rejected."
    return span.error if span.name == f"{_PREFIX}tool.execution" else None


def _move_tool_content(span: RawSpan) -> None:
    attributes = span.attributes
    if arguments := {name: attributes.pop(key) for key, name in _ARGUMENT_ATTRIBUTES.items() if key in attributes}:
        attributes.setdefault("gen_ai.tool.call.arguments", arguments)
    for event in span.events:
        keys = [key for key in ("output", "content", "diff") if key in event]
        if event.get("name") == "tool.output" and keys:
            attributes.setdefault("gen_ai.tool.call.result", event.pop(keys[0]))


def _is_conversation(query_source: object) -> bool:
    return query_source is None or str(query_source).startswith(_CONVERSATION_SOURCES)


def _read_log_record(record: RawLogRecord) -> LogContent | None:
    attributes = record.attributes
    match record.body:
        case "claude_code.user_prompt" if messages := _build_messages("user", attributes.get("prompt")):
            return LogContent("Request", "agent", input=messages)
        case "claude_code.assistant_response" if messages := _build_messages("assistant", attributes.get("response")):
            role: SpanRole = "model" if _is_conversation(attributes.get("query_source")) else "aside"
            is_truncated = _TRUNCATION_MARKER in str(attributes["response"])[-100:]
            return LogContent("Assistant", role, output=messages, ending="unfinished" if is_truncated else None)
        case "claude_code.tool_result" if "tool_input" in attributes:
            if (tool := attributes.get("tool_name")) not in _TOOLS_WITH_ARGUMENTS_ON_SPAN:
                return LogContent(f"Arguments of {tool}", "aside", input=parse_json_text(attributes["tool_input"]))
    return None


def _build_messages(role: str, text: object) -> list[Json] | None:
    return [{"role": role, "content": text}] if text and text != _OMITTED else None


CONVENTION = Convention(
    role_attribute="gen_ai.operation.name",
    roles={"background_request": "aside"},
    preprocess=_preprocess_spans,
    read_log_record=_read_log_record,
)
