"""Codex. It traces its own functions, about 500 spans in 20 traces for one prompt, and sends content as log records."""

from wakeline.ingest.otlp.conventions.base import Convention, LogContent, parse_count, parse_json_text
from wakeline.ingest.otlp.decode import RawLogRecord, RawSpan

# Sent in place of the prompt unless `log_user_prompt` is set.
_OMITTED = "[REDACTED]"


def _preprocess_spans(spans: list[RawSpan]) -> list[RawSpan]:
    return [span for span in spans if span.resource.get("telemetry.sdk.language") != "rust" or _convert_span(span)]


def _convert_span(span: RawSpan) -> bool:
    """Rewrites a turn or a model response in the GenAI conventions. Returns False for any other span of Codex."""
    if not str(span.resource.get("service.name")).lower().startswith("codex"):
        return True
    attributes = span.attributes
    if span.name == "session_task.turn":
        # Its ancestors end as soon as the turn has been dispatched, so this is the span that ends the trace.
        span.name, span.parent_id = "invoke_agent codex", ""
        attributes |= {"gen_ai.operation.name": "invoke_agent", "gen_ai.request.model": attributes.pop("model", None)}
    elif span.name == "handle_responses" and "gen_ai.usage.input_tokens" in attributes:
        span.name = attributes["gen_ai.operation.name"] = "chat"
    else:
        return False
    return True


def _read_log_record(record: RawLogRecord) -> LogContent | None:
    attributes = record.attributes
    match record.name:
        case "codex.user_prompt" if attributes.get("prompt", _OMITTED) != _OMITTED:
            return LogContent("Request", "agent", input=[{"role": "user", "content": attributes["prompt"]}])
        case "codex.agent_response":
            return LogContent(
                "Assistant",
                "model" if attributes.get("agent.type", "main") == "main" else "aside",
                output=[{"role": "assistant", "content": attributes.get("response")}],
                ending="unfinished" if _is_true(attributes.get("response_truncated")) else "completed",
            )
        case "codex.tool_result":
            return LogContent(
                str(attributes.get("tool_name")),
                "tool",
                input=parse_json_text(attributes.get("arguments")),
                output=attributes.get("output"),
                error=None if _is_true(attributes.get("success")) else "",
                duration_ms=parse_count(attributes.get("duration_ms")),
            )
    return None


def _is_true(value: object) -> bool:
    """Codex sends some booleans as text."""
    return value in (True, "true")


CONVENTION = Convention(preprocess=_preprocess_spans, read_log_record=_read_log_record)
