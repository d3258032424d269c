"""Anthropic's Messages API."""

import hashlib
import json
import re
import uuid

from tests.support.model.rules import require, validate_output_schema, validate_results, validate_tools
from tests.support.model.script import CACHED_TOKENS, OUTPUT_TOKENS, SIGNATURE, get_content_text, omit_none

PATHS = [
    "/v1/messages",
    "/v1/projects/{project}/locations/{location}/publishers/anthropic/models/{model}:streamRawPredict",
]

_ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def validate_request(body):
    require(body.get("max_tokens", 0) >= 1, "max_tokens: field required")
    require(body["messages"], "messages: at least one message is required")
    require("tool_choice" not in body or body.get("tools"), "tool_choice may only be specified with tools")
    specs = [(tool["name"], tool.get("input_schema")) for tool in body.get("tools", ())]
    validate_tools(specs, name_pattern=r"[a-zA-Z0-9_-]{1,128}")
    if output_format := body.get("output_config", {}).get("format"):
        validate_output_schema(output_format["schema"], is_closed=True)
    blocks = [*body.get("tools", ()), *_get_blocks(body.get("system", []))]
    call_ids, all_call_ids = [], []
    for index, message in enumerate(body["messages"]):
        content = _get_blocks(message["content"])
        blocks += content
        require(content, f"messages.{index}: content must not be empty")
        require(all(block["text"].strip() for block in content if block["type"] == "text"), "a text block is blank")
        result_ids = [block["tool_use_id"] for block in content if block["type"] == "tool_result"]
        validate_results(call_ids, result_ids)
        require(all("tool_use_id" in block for block in content[: len(result_ids)]), "tool_result blocks come first")
        call_ids = [block["id"] for block in content if block["type"] == "tool_use"]
        all_call_ids += call_ids
        for position, block in enumerate(content):
            if block["type"] == "thinking" and block["signature"] != SIGNATURE:
                expected = _compute_signature(body, index, position, block["thinking"])
                require(block["signature"] == expected, f"messages.{index}.content.{position}: invalid signature")
    validate_results(call_ids, [])
    require(len(set(all_call_ids)) == len(all_call_ids), "tool_use ids must be unique")
    require(
        all(re.fullmatch(r"[a-zA-Z0-9_-]+", call_id) for call_id in all_call_ids),
        "a tool_use id has invalid characters",
    )
    require(sum("cache_control" in block for block in (body, *blocks)) <= 4, "at most 4 blocks may have cache_control")


def get_prefix(body, message_count=None):
    """Returns the parts of a request that a prompt cache and a thinking block's signature depend on."""
    contents = [body.get("system", []), *(message["content"] for message in body["messages"][:message_count])]
    return [
        [{key: value for key, value in block.items() if key != "cache_control"} for block in _get_blocks(content)]
        for content in (body.get("tools", []), *contents)
    ]


def _compute_signature(body, message_index, position, text):
    return hashlib.sha256(
        json.dumps([get_prefix(body, message_index), position, text], sort_keys=True).encode()
    ).hexdigest()


def _get_blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def parse_conversation(body):
    for message in body["messages"]:
        if message["role"] != "user" or isinstance(message["content"], str):
            yield message["role"], get_content_text(message["content"])
            continue
        for block in message["content"]:
            if block["type"] == "tool_result":
                yield "tool", get_content_text(block["content"])
            elif not block["text"].startswith("<system-reminder>"):
                yield "user", block["text"]


def list_tool_names(body):
    return [tool["name"] for tool in body.get("tools", ())]


def build_error(failure):
    kind = failure.code or _ERRORS.get(failure.status, "api_error")
    return {"type": "error", "error": {"type": kind, "message": failure.message}}


def _generate_blocks(answer, body):
    for position, (kind, value) in enumerate(answer.get_parts()):
        if kind == "thinking":
            signature = _compute_signature(body, len(body["messages"]), position, value) if answer.parts else SIGNATURE
            deltas = [
                {"type": "thinking_delta", "thinking": value},
                {"type": "signature_delta", "signature": signature},
            ]
            yield {"type": "thinking", "thinking": "", "signature": ""}, deltas
        elif kind == "call":
            block = omit_none(type="tool_use", id=value.id, name=value.name, input={})
            yield block, [{"type": "input_json_delta", "partial_json": value.arguments}]
        else:
            yield {"type": "text", "text": ""}, [{"type": "text_delta", "text": text} for text in value]


def generate_events(answer, request=None):
    usage = {
        "input_tokens": answer.input_tokens - CACHED_TOKENS,
        "cache_read_input_tokens": CACHED_TOKENS,
        "output_tokens": 1,
    }
    # Claude Code merges the messages that share an id.
    message_id = f"msg_{uuid.uuid4().hex}"
    message = {"id": message_id, "type": "message", "role": "assistant", "model": "scripted", "content": []}
    yield {"type": "message_start", "message": {**message, "usage": usage}}
    for index, (block, deltas) in enumerate(_generate_blocks(answer, request and request.body)):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    if answer.is_finished:
        stop_reason = "tool_use" if answer.calls else "end_turn"
        reason = {"stop": stop_reason, "length": "max_tokens", "filter": "refusal"}.get(answer.finish, answer.finish)
        yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": OUTPUT_TOKENS}}
        yield {"type": "message_stop"}
