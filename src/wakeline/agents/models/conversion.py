"""Converts between Wakeline's messages and pydantic-ai's, whose format changes too often to be stored."""

import codecs
import json
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_ai import messages as ai
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition
from pydantic_core import to_jsonable_python

from wakeline.core.events import Usage
from wakeline.core.messages import (
    AssistantMessage,
    JsonSchema,
    Message,
    ModelResponse,
    ResponsePart,
    ToolCall,
    ToolMessage,
    ToolSpec,
    UserMessage,
)

# The keys of a `provider_state`, and the pydantic-ai attribute that each one stores.
_STATE_ATTRIBUTES = {"id": "id", "signature": "signature", "provider": "provider_name", "details": "provider_details"}


def to_parameters(tools: Sequence[ToolSpec], output_schema: JsonSchema | None = None) -> ModelRequestParameters:
    return ModelRequestParameters(
        function_tools=[
            # Strict mode would rewrite schemas, and reject some of those that MCP servers send.
            ToolDefinition(
                name=tool.name, description=tool.description, parameters_json_schema=tool.parameters, strict=False
            )
            for tool in tools
        ],
        output_mode="native" if output_schema else "text",
        output_object=OutputObjectDefinition(output_schema, name="answer") if output_schema else None,
        # The node's prompt already contains the schema.
        prompted_output_template=False if output_schema else None,
    )


def to_history(
    instructions: str, messages: Sequence[Message], provider_name: str, *, binds_thinking: bool = False
) -> list[ai.ModelMessage]:
    """Converts `instructions` and `messages` to pydantic-ai's message history.

    With `binds_thinking`, the provider rejects a thinking part whose prefix has changed, so those parts are omitted.
    """
    request: list[ai.ModelRequestPart] = [ai.SystemPromptPart(instructions)] if instructions else []
    history: list[ai.ModelMessage] = [ai.ModelRequest(request)] if request else []
    for message in messages:
        if isinstance(message, AssistantMessage):
            parts = _to_response_parts(message, omit_thinking=binds_thinking and message.has_changed_prefix)
            attributes = {"provider_name": provider_name, **_to_attributes(message.provider_state)}
            history.append(ai.ModelResponse(list(parts), **attributes))
            request = []
            continue
        # The results of one response's calls must reach the provider as one message.
        if not request:
            history.append(ai.ModelRequest(request))
        request.append(_to_request_part(message))
    return history


def to_model_response(response: ai.ModelResponse) -> ModelResponse:
    parts, calls = [], []
    for part in response.parts:
        if isinstance(part, ai.ToolCallPart):
            call_id, name, arguments = map(
                repair_surrogates, (part.tool_call_id or "", part.tool_name, _get_arguments(part))
            )
            calls.append(ToolCall(call_id, name, arguments, _get_state(part)))
            parts.append(ResponsePart("call"))
        elif isinstance(part, ai.ThinkingPart):
            parts.append(ResponsePart("thinking", repair_surrogates(part.content), _get_state(part)))
        elif isinstance(part, ai.TextPart):
            is_commentary = (part.provider_details or {}).get("phase") == "commentary"
            text = repair_surrogates(part.content)
            parts.append(ResponsePart("commentary" if is_commentary else "text", text, _get_state(part)))
    usage = to_usage(response)
    text = "".join(part.text for part in parts if part.kind == "text")
    message = AssistantMessage(text, tuple(calls), input_tokens=usage.input_tokens)
    if parts != message.get_parts():
        message = AssistantMessage(text, message.calls, _get_state(response), tuple(parts), usage.input_tokens)
    return ModelResponse(message, usage)


def to_usage(response: ai.ModelResponse) -> Usage:
    usage = response.usage
    return Usage.from_reported_tokens(
        usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens
    )


def _to_request_part(message: UserMessage | ToolMessage) -> ai.ModelRequestPart:
    if isinstance(message, UserMessage):
        return ai.UserPromptPart(message.text)
    return ai.ToolReturnPart(
        message.name, message.content, message.call_id, outcome="failed" if message.failed else "success"
    )


def _to_response_parts(message: AssistantMessage, *, omit_thinking: bool) -> Iterator[ai.ModelResponsePart]:
    calls = iter(message.calls)
    for part in message.get_parts():
        if part.kind == "call":
            call = next(calls)
            yield ai.ToolCallPart(call.name, call.arguments, call.id, **_to_attributes(call.provider_state))
        elif part.kind != "thinking":
            yield ai.TextPart(part.text, **_to_attributes(part.provider_state))
        elif not omit_thinking:
            yield ai.ThinkingPart(part.text, **_to_attributes(part.provider_state))


def _get_arguments(part: ai.ToolCallPart) -> str:
    """Returns the arguments as JSON text. Some providers send none for a tool without parameters."""
    return part.args if part.args and isinstance(part.args, str) else _encode_json(part.args or {})


def _get_state(source: ai.ModelResponse | ai.ModelResponsePart) -> dict[str, Any] | None:
    state = {key: value for key, name in _STATE_ATTRIBUTES.items() if (value := getattr(source, name, None))}
    return json.loads(repair_surrogates(_encode_json(state))) if state else None


def _to_attributes(state: dict[str, Any] | None) -> dict[str, Any]:
    return {name: state[key] for key, name in _STATE_ATTRIBUTES.items() if key in state} if state else {}


def _encode_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=to_jsonable_python)


def repair_surrogates(text: str) -> str:
    """Joins the surrogate pairs in `text` and replaces lone surrogates, which JSON allows, with U+FFFD for UTF-8."""
    return text if text.isascii() else SurrogateRepairer().feed(text, is_final=True)


class SurrogateRepairer:
    """Applies `repair_surrogates` to a stream, in which a pair may be split between two chunks."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-16-le")("replace")

    def feed(self, chunk: str, *, is_final: bool = False) -> str:
        return self._decoder.decode(chunk.encode("utf-16-le", "surrogatepass"), is_final)
