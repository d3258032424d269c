"""Haystack's own tracer. A model request's name, finish reason and usage are in the metadata of its reply."""

from wakeline.ingest.otlp.conventions.base import Convention, parse_json_text
from wakeline.ingest.otlp.decode import Json, RawSpan

_OPERATIONS = {"haystack.agent.run": "invoke_agent", "haystack.agent.step.llm": "chat"}


def _preprocess_spans(spans: list[RawSpan]) -> list[RawSpan]:
    for span in spans:
        attributes = span.attributes
        component_type = attributes.get("haystack.component.type")
        if span.name in _OPERATIONS:
            attributes["gen_ai.operation.name"] = _OPERATIONS[span.name]
            _move_request(attributes, "haystack.agent.step.llm")
        elif span.name == "haystack.component.run" and "ChatGenerator" in str(component_type):
            attributes["gen_ai.operation.name"] = "chat"
            _move_request(attributes, "haystack.component")
    return spans


def _move_request(attributes: Json, prefix: str) -> None:
    if f"{prefix}.input" in attributes:
        attributes["gen_ai.input.messages"] = attributes.pop(f"{prefix}.input")
    match parse_json_text(attributes.get(f"{prefix}.output")):
        case {"replies": [{"meta": dict(metadata)}, *_] as replies}:
            del attributes[f"{prefix}.output"]
            attributes["gen_ai.output.messages"] = replies
            attributes["gen_ai.response.model"] = metadata.get("model")
            attributes["gen_ai.response.finish_reasons"] = metadata.get("finish_reason")
            _copy_usage(attributes, metadata.get("usage"))


def _copy_usage(attributes: Json, usage: object) -> None:
    match usage:
        case {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}:
            attributes |= {"gen_ai.usage.input_tokens": input_tokens, "gen_ai.usage.output_tokens": output_tokens}
    match usage:
        case {"prompt_tokens_details": {"cached_tokens": cached_tokens}}:
            attributes["gen_ai.usage.cache_read.input_tokens"] = cached_tokens


CONVENTION = Convention(
    attributes={
        "input": ("haystack.agent.step.tool.input", "haystack.agent.input"),
        "output": ("haystack.agent.step.tool.output", "haystack.agent.output"),
        "tool_name": ("haystack.tool.name",),
    },
    preprocess=_preprocess_spans,
)
