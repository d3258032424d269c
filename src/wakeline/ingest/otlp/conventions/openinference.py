"""OpenInference, as its instrumentations for LangChain, LlamaIndex, OpenAI Agents and others write it."""

from typing import Any

from wakeline.ingest.otlp.conventions.base import (
    Convention,
    gather_numbered_messages,
    parse_json_text,
    unwrap_tool_message,
)
from wakeline.ingest.otlp.decode import RawSpan

_KIND = "openinference.span.kind"
_INPUT_MESSAGES, _OUTPUT_MESSAGES = "llm.input_messages.", "llm.output_messages."
_PYTHON_CALL_KEYS = {"args", "kwargs", "sanitize_inputs_outputs"}


def _preprocess_spans(spans: list[RawSpan]) -> list[RawSpan]:
    for span in spans:
        attributes = span.attributes
        kind = attributes.get(_KIND)
        if kind == "TOOL":
            for key, unwrap in (("input.value", _unwrap_arguments), ("output.value", _unwrap_result)):
                if key in attributes:
                    attributes[key] = unwrap(parse_json_text(attributes[key]))
        elif kind == "LLM" and span.name.endswith("._prepare_chat_with_tools"):
            # LlamaIndex labels this helper LLM, although it sends no request.
            attributes[_KIND] = "PROMPT"
        # The messages of a chain are an incomplete copy of its `input.value`.
        elif kind not in ("CHAIN", "AGENT") or "input.value" not in attributes:
            gather_numbered_messages(attributes, (_INPUT_MESSAGES, _OUTPUT_MESSAGES))
    return spans


def _unwrap_arguments(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() <= _PYTHON_CALL_KEYS and not value.get("args"):
        return value.get("kwargs", value)
    return value


def _unwrap_result(value: Any) -> Any:
    match value:
        case {"raw_output": raw_output, "tool_name": _, "is_error": False}:
            return raw_output
    return unwrap_tool_message(value)


CONVENTION = Convention(
    role_attribute=_KIND,
    roles={
        **dict.fromkeys(("agent", "chain"), "agent"),
        **dict.fromkeys(("embedding", "retriever", "reranker", "guardrail", "evaluator", "prompt"), "aside"),
        "llm": "model",
        "tool": "tool",
    },
    attributes={
        "input": (_INPUT_MESSAGES, "input.value"),
        "output": (_OUTPUT_MESSAGES, "output.value"),
        "tool_name": ("tool.name",),
        "model": ("llm.model_name",),
        "provider": ("llm.provider", "llm.system"),
        "finish_reason": ("llm.finish_reason",),
        "input_tokens": ("llm.token_count.prompt",),
        "output_tokens": ("llm.token_count.completion",),
        "cache_read_tokens": ("llm.token_count.prompt_details.cache_read",),
        "cache_write_tokens": ("llm.token_count.prompt_details.cache_write",),
    },
    preprocess=_preprocess_spans,
)
