"""OpenLLMetry: `traceloop.*` on workflows, tasks and tools, and numbered messages on model requests."""

from typing import Any

from wakeline.ingest.otlp.conventions.base import (
    Convention,
    gather_numbered_messages,
    parse_json_value,
    unwrap_tool_message,
)
from wakeline.ingest.otlp.decode import Json, RawSpan

_KIND = "traceloop.span.kind"
_PROMPTS, _COMPLETIONS = "gen_ai.prompt.", "gen_ai.completion."
_INPUT, _OUTPUT = "traceloop.entity.input", "traceloop.entity.output"
_DUPLICATE_ATTRIBUTES = {
    _INPUT: ("gen_ai.task.input", "gen_ai.tool.call.arguments"),
    _OUTPUT: ("gen_ai.task.output", "gen_ai.tool.call.result"),
}


def _preprocess_spans(spans: list[RawSpan]) -> list[RawSpan]:
    for span in spans:
        attributes = span.attributes
        if _KIND in attributes:
            _unwrap_entity(attributes)
        elif "openinference.span.kind" not in attributes:
            gather_numbered_messages(attributes, (_PROMPTS, _COMPLETIONS))
            if "llm.request.type" in attributes:
                attributes[_KIND] = attributes["llm.request.type"]
    return spans


def _unwrap_entity(attributes: Json) -> None:
    if attributes[_KIND] == "tool" and "traceloop.entity.name" in attributes:
        attributes.setdefault("gen_ai.tool.name", attributes["traceloop.entity.name"])
    for key, duplicate_keys in _DUPLICATE_ATTRIBUTES.items():
        if key in attributes:
            for duplicate_key in duplicate_keys:
                if attributes.get(duplicate_key) == attributes[key]:
                    del attributes[duplicate_key]
            attributes[key] = _unwrap_value(parse_json_value(attributes[key]))


def _unwrap_value(value: Any) -> Any:
    """Removes the envelope that the LangChain callbacks and the decorators put around arguments and results."""
    match value:
        case {"kwargs": _, "inputs": content} | {"kwargs": _, "outputs": content} | {"kwargs": _, "output": content}:
            return value if content is None else unwrap_tool_message(content)
        case {"args": [], "kwargs": content}:
            return content
        case {"args": [content], "kwargs": keywords} if not keywords:
            return content
    return value


CONVENTION = Convention(
    role_attribute=_KIND,
    roles={
        **dict.fromkeys(("workflow", "task", "agent"), "agent"),
        **dict.fromkeys(("chat", "completion"), "model"),
        **dict.fromkeys(("embedding", "rerank"), "aside"),
        "tool": "tool",
    },
    attributes={"input": (_PROMPTS, _INPUT), "output": (_COMPLETIONS, _OUTPUT)},
    preprocess=_preprocess_spans,
)
