"""Amazon Bedrock's ConverseStream."""

import json
import struct
import zlib

from tests.support.model.rules import require, validate_results, validate_tools
from tests.support.model.script import CACHED_TOKENS, OUTPUT_TOKENS, SIGNATURE, get_content_text, omit_none

PATHS = ["/model/{model}/converse-stream"]

_ERRORS = {
    400: "ValidationException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    429: "ThrottlingException",
    503: "ServiceUnavailableException",
}


def validate_request(body):
    specs = _get_tool_specs(body)
    require("toolConfig" not in body or specs, "toolConfig.tools must have at least one tool")
    validate_tools([(spec["name"], spec["inputSchema"]["json"]) for spec in specs])
    call_ids = []
    for index, message in enumerate(body["messages"]):
        require(message["role"] == ("user", "assistant")[index % 2], "roles must alternate, starting with user")
        blocks = message["content"]
        require(blocks and all(block.get("text", "-").strip() for block in blocks), "a content block is blank")
        validate_results(call_ids, [block["toolResult"]["toolUseId"] for block in blocks if "toolResult" in block])
        call_ids = [block["toolUse"]["toolUseId"] for block in blocks if "toolUse" in block]
        require(specs or not call_ids, "toolConfig must be defined when toolUse blocks are used")
    validate_results(call_ids, [])


def parse_conversation(body):
    for message in body["messages"]:
        if message["role"] == "assistant":
            yield "assistant", get_content_text(message["content"])
            continue
        for block in message["content"]:
            if "toolResult" in block:
                yield "tool", get_content_text(block["toolResult"]["content"])
            elif "text" in block:
                yield "user", block["text"]


def list_tool_names(body):
    return [spec["name"] for spec in _get_tool_specs(body)]


def build_error(failure):
    return {
        "__type": failure.code or _ERRORS.get(failure.status, "InternalServerException"),
        "message": failure.message,
    }


def generate_events(answer, request=None):
    yield "messageStart", {"role": "assistant"}
    for index, (kind, value) in enumerate(answer.get_parts()):
        if kind == "call":
            start = {"toolUse": omit_none(toolUseId=value.id, name=value.name)}
            yield "contentBlockStart", {"contentBlockIndex": index, "start": start}
            deltas = [{"toolUse": {"input": value.arguments}}]
        elif kind == "thinking":
            deltas = [{"reasoningContent": {"text": value}}, {"reasoningContent": {"signature": SIGNATURE}}]
        else:
            deltas = [{"text": text} for text in value]
        for delta in deltas:
            yield "contentBlockDelta", {"contentBlockIndex": index, "delta": delta}
        yield "contentBlockStop", {"contentBlockIndex": index}
    if answer.is_finished:
        stop_reason = "tool_use" if answer.calls else "end_turn"
        reason = {"stop": stop_reason, "length": "max_tokens", "filter": "content_filtered"}.get(
            answer.finish, answer.finish
        )
        yield "messageStop", {"stopReason": reason}
        usage = {
            "inputTokens": answer.input_tokens - CACHED_TOKENS,
            "cacheReadInputTokens": CACHED_TOKENS,
            "outputTokens": OUTPUT_TOKENS,
            "totalTokens": answer.input_tokens + OUTPUT_TOKENS,
        }
        yield "metadata", {"usage": usage, "metrics": {"latencyMs": 1}}


def encode_event(event):
    """Encodes one message of AWS's binary event stream."""
    event_type, fields = event
    header_type_string = 7
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH{len(value)}s", len(name), name, header_type_string, len(value), value)
        for name, value in ((b":message-type", b"event"), (b":event-type", event_type.encode()))
    )
    payload = json.dumps(fields).encode()
    prelude = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))


def _get_tool_specs(body):
    return [tool["toolSpec"] for tool in body.get("toolConfig", {}).get("tools", ()) if "toolSpec" in tool]
