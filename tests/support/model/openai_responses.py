"""OpenAI's Responses API."""

import uuid

from tests.support.model import openai_chat
from tests.support.model.rules import require, validate_output_schema, validate_results, validate_tools
from tests.support.model.script import CACHED_TOKENS, OUTPUT_TOKENS, SIGNATURE, get_content_text, omit_none

PATHS = ["/v1/responses"]

build_error = openai_chat.build_error


def validate_request(body):
    functions = [tool for tool in body.get("tools", ()) if tool["type"] == "function"]
    validate_tools([(function["name"], function.get("parameters")) for function in functions])
    output_format = (body.get("text") or {}).get("format") or {}
    if output_format.get("type") == "json_schema":
        is_strict = bool(output_format.get("strict"))
        validate_output_schema(output_format["schema"], is_closed=is_strict, requires_all=is_strict)
    items = body["input"]
    item_ids = [item["id"] for item in items if item.get("id")]
    require(len(set(item_ids)) == len(item_ids), "Duplicate item found; remove duplicate items from your input")
    validate_results(
        [item["call_id"] for item in items if item.get("type") == "function_call"],
        [item["call_id"] for item in items if item.get("type") == "function_call_output"],
    )
    for item, next_item in zip(items, [*items[1:], {}], strict=True):
        if item.get("type") == "reasoning":
            is_available = body.get("store", True) or item.get("encrypted_content")
            require(is_available, "Item not found. Items are not persisted when `store` is set to false")
            require(_is_from_model(next_item), "A reasoning item was provided without its required following item")


def _is_from_model(item):
    return item.get("role") == "assistant" or item.get("type") in ("reasoning", "function_call")


def parse_conversation(body):
    is_in_response = False
    for item in body["input"]:
        # One response is a run of items: reasoning, a message and calls.
        is_from_model = _is_from_model(item)
        if is_from_model and not is_in_response:
            yield "assistant", get_content_text(item.get("content"))
        elif item.get("role") == "user":
            yield "user", get_content_text(item["content"])
        elif item.get("type") == "function_call_output":
            yield "tool", get_content_text(item["output"])
        is_in_response = is_from_model


def list_tool_names(body):
    return [tool["name"] for tool in body.get("tools", ())]


def generate_events(answer, request=None):
    for number, (kind, fields) in enumerate(_generate_event_fields(answer)):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _generate_items(answer):
    """Yields each output item as its initial value, its deltas, and the fields that it has gained at the end."""
    for kind, value in answer.get_parts():
        suffix = uuid.uuid4().hex
        if kind == "thinking":
            final_fields = {"summary": [{"type": "summary_text", "text": value}], "encrypted_content": SIGNATURE}
            deltas = [("reasoning_summary_text.delta", {"summary_index": 0, "delta": value})]
            yield {"type": "reasoning", "id": f"rs_{suffix}", "summary": []}, deltas, final_fields
        elif kind == "call":
            item = omit_none(type="function_call", id=f"fc_{suffix}", call_id=value.id, name=value.name, arguments="")
            yield item, [("function_call_arguments.delta", {"delta": value.arguments})], {"arguments": value.arguments}
        else:
            final_fields = {"content": [{"type": "output_text", "text": "".join(value), "annotations": []}]}
            deltas = [("output_text.delta", {"content_index": 0, "delta": text, "logprobs": []}) for text in value]
            phase = {"commentary": "commentary", "text": "final_answer"}[kind] if answer.parts else None
            yield (
                omit_none(type="message", id=f"msg_{suffix}", role="assistant", content=[], phase=phase),
                deltas,
                final_fields,
            )


def _generate_event_fields(answer):
    common_fields = {"id": "resp_1", "object": "response", "created_at": 1, "model": "scripted"}
    yield "created", {"response": {**common_fields, "status": "in_progress", "output": []}}
    output = []
    for index, (item, deltas, final_fields) in enumerate(_generate_items(answer)):
        yield "output_item.added", {"output_index": index, "item": item}
        for kind, fields in deltas:
            yield kind, {"output_index": index, "item_id": item["id"], **fields}
        output.append({**item, **final_fields, "status": "completed"})
        yield "output_item.done", {"output_index": index, "item": output[-1]}
    if answer.is_finished:
        reason = {"length": "max_output_tokens", "filter": "content_filter"}.get(answer.finish)
        status = "incomplete" if reason else "completed"
        usage = {
            "input_tokens": answer.input_tokens,
            "input_tokens_details": {"cached_tokens": CACHED_TOKENS},
            "output_tokens": OUTPUT_TOKENS,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": answer.input_tokens + OUTPUT_TOKENS,
        }
        status_fields = {"status": status, "incomplete_details": reason and {"reason": reason}}
        yield status, {"response": {**common_fields, **status_fields, "output": output, "usage": usage}}
