"""OpenAI's Chat Completions API."""

from itertools import count

from tests.support.model.rules import require, validate_output_schema, validate_results, validate_tools
from tests.support.model.script import CACHED_TOKENS, OUTPUT_TOKENS, get_content_text, omit_none

PATHS = ["/v1/chat/completions"]


def validate_request(body):
    require(body["messages"], "messages: empty array")
    require(body.get("tools") != [], "tools: empty array")
    for key in ("tool_choice", "parallel_tool_calls"):
        require(body.get("tools") or body.get(key) is None, f"{key} is only allowed when tools are specified")
    require(body.get("stream") or "stream_options" not in body, "stream_options is only allowed with stream")
    functions = [tool["function"] for tool in body.get("tools") or ()]
    validate_tools([(function["name"], function.get("parameters")) for function in functions], max_count=128)
    if functions and body["model"].startswith("gpt-5.6"):
        require(body.get("reasoning_effort") == "none", "Function tools with reasoning_effort are not supported")
    if output_format := (body.get("response_format") or {}).get("json_schema"):
        is_strict = bool(output_format.get("strict"))
        validate_output_schema(output_format["schema"], is_closed=is_strict, requires_all=is_strict)
    call_ids, result_ids = [], []
    for index, message in enumerate(body["messages"]):
        if message["role"] == "tool":
            result_ids.append(message["tool_call_id"])
            continue
        validate_results(call_ids, result_ids)
        require(message.get("tool_calls") != [], f"messages.{index}.tool_calls: empty array")
        call_ids, result_ids = [call["id"] for call in message.get("tool_calls") or ()], []
        require(call_ids or message.get("content") is not None, f"messages.{index}.content: expected a string")
    validate_results(call_ids, result_ids)


def parse_conversation(body):
    for message in body["messages"]:
        if message["role"] in ("user", "assistant", "tool"):
            yield message["role"], get_content_text(message.get("content"))


def list_tool_names(body):
    return [tool["function"]["name"] for tool in body.get("tools") or ()]


def build_error(failure):
    return {"error": {"message": failure.message, "type": failure.code or "error", "code": failure.code}}


def generate_events(answer, request=None):
    common_fields = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "scripted"}

    def make_chunk(finish_reason=None, **delta):
        return {**common_fields, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    yield make_chunk(role="assistant")
    call_indexes = count()
    for kind, value in answer.get_parts():
        if kind == "thinking":
            yield make_chunk(reasoning_content=value)
        elif kind != "call":
            yield from (make_chunk(content=text) for text in value)
        elif request and "mistral" in request.body["model"]:
            # Mistral sends each call in one chunk.
            function = {"name": value.name, "arguments": value.arguments}
            yield make_chunk(tool_calls=[omit_none(index=next(call_indexes), id=value.id, function=function)])
        else:
            index, function = next(call_indexes), {"name": value.name, "arguments": ""}
            yield make_chunk(tool_calls=[omit_none(index=index, id=value.id, type="function", function=function)])
            yield make_chunk(tool_calls=[{"index": index, "function": {"arguments": value.arguments}}])
    if answer.is_finished:
        stop_reason = "tool_calls" if answer.calls else "stop"
        yield make_chunk({"stop": stop_reason, "length": "length", "filter": "content_filter"}[answer.finish])
        usage = {
            "prompt_tokens": answer.input_tokens,
            "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
            "completion_tokens": OUTPUT_TOKENS,
            "total_tokens": answer.input_tokens + OUTPUT_TOKENS,
        }
        # Groq's SDK reads the usage from `x_groq`.
        yield {**common_fields, "choices": [], "usage": usage, "x_groq": {"usage": usage}}
        yield "[DONE]"
