"""Validates an MCP server's messages, and repairs lone surrogates. An unreadable reply fails its call immediately."""

import codecs
import json
import re
from collections.abc import AsyncIterator
from contextlib import aclosing

import httpx2
from mcp import types
from pydantic import ValidationError

from wakeline.core.limits import MIB
from wakeline.tools.base import ToolError
from wakeline.tools.files.encoding import is_utf8

MAX_MESSAGE_BYTES = 16 * MIB
TOO_LARGE_MESSAGE = f"The MCP server's reply is over the limit of {MAX_MESSAGE_BYTES // MIB} MiB."

# The codes of the errors that replace a reply. The SDK also uses the first for what it cannot parse.
UNREADABLE_CODE = types.PARSE_ERROR
TOO_LARGE_CODE = -32799

_NOT_UTF8 = "it is not UTF-8"
_LONE_SURROGATE = re.compile(rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]\w\w\\u[dD])[c-fC-F]\w\w)")


def parse_message_line(line: bytearray) -> types.JSONRPCMessage | None:
    """Returns the message in a stdout `line`, or None for other output that no call waits for.

    Raises `ToolError` if `line` may be a reply and its request id cannot be read.
    """
    line = line.removeprefix(codecs.BOM_UTF8)
    try:
        return types.jsonrpc_message_adapter.validate_json(_replace_lone_surrogates(line), by_name=False)
    except ValidationError as error:
        cause = describe_validation_error(error) if is_utf8(line) else _NOT_UTF8
    # Many servers print a banner or a log among their messages.
    if not line.startswith(b"{") or b'"jsonrpc"' not in line:
        return None
    try:
        fields = json.loads(line.decode(errors="replace"), strict=False)
    except (ValueError, RecursionError):
        raise ToolError("it sent a message that is not JSON, or is nested too deep") from None
    if "jsonrpc" in fields and "method" not in fields and type(fields.get("id")) in (int, str):
        return _create_error_reply(UNREADABLE_CODE, cause, fields["id"])
    return None


def describe_validation_error(error: ValidationError) -> str:
    """Returns the location and the message of `error`. Unlike `str(error)`, it quotes no value."""
    errors = error.errors(include_input=False)
    relevant = next((item for item in errors if item["loc"][:1] == ("JSONRPCResponse",)), errors[0])
    return f"{'.'.join(map(str, relevant['loc']))}: {relevant['msg']}" if relevant["loc"] else relevant["msg"]


class ValidatedBodyStream(httpx2.AsyncByteStream):
    """Replaces the body of an HTTP response, which the SDK would read whole, by one that is validated and bounded."""

    def __init__(self, response: httpx2.Response) -> None:
        self._source = httpx2.Response(
            response.status_code, headers=response.headers, stream=response.stream, request=response.request
        )
        # The limit applies to the decompressed body, so it is decompressed here.
        response.headers.pop("content-encoding", None)
        if response.is_server_error:
            response.headers["content-type"] = "application/json"
        self._is_event_stream = response.headers.get("content-type", "").lower().startswith("text/event-stream")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        pending = bytearray()
        async with aclosing(self._source.aiter_bytes()) as chunks:
            async for chunk in chunks:
                pending += chunk
                if len(pending) > MAX_MESSAGE_BYTES:
                    yield self._encode_error(TOO_LARGE_CODE, TOO_LARGE_MESSAGE)
                    return
                if self._is_event_stream and (b"\n" in chunk or b"\r" in chunk):
                    end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
                    yield b"".join(map(self._validate_data, pending[:end].splitlines(keepends=True)))
                    del pending[:end]
        yield self._validate_data(pending)

    async def aclose(self) -> None:
        await self._source.aclose()

    def _validate_data(self, data: bytearray) -> bytes:
        # A gateway's error does not tell whether the server behind it executed the call.
        if self._source.is_server_error and b'"jsonrpc"' not in data:
            return self._encode_error(UNREADABLE_CODE, f"it is an HTTP {self._source.status_code}")
        if not is_utf8(data):
            return self._encode_error(UNREADABLE_CODE, _NOT_UTF8)
        return bytes(_replace_lone_surrogates(data))

    def _encode_error(self, code: int, cause: str) -> bytes:
        """Returns an error reply. It needs no id, since the SDK knows which request a response belongs to."""
        message = _create_error_reply(code, cause, None).model_dump_json().encode()
        return b"data: %b\n\n" % message if self._is_event_stream else message


def _create_error_reply(code: int, cause: str, request_id: int | str | None) -> types.JSONRPCError:
    return types.JSONRPCError(jsonrpc="2.0", id=request_id, error=types.ErrorData(code=code, message=cause))


def _replace_lone_surrogates(data: bytearray) -> bytearray:
    """Replaces each escaped lone surrogate, which JavaScript leaves when it truncates text, by U+FFFD."""
    if not re.search(rb"\\u[dD]", data) or not is_utf8(data):
        return data
    # An escaped backslash begins no escape, so it is temporarily replaced by a byte that never occurs in UTF-8.
    return bytearray(_LONE_SURROGATE.sub(rb"\\ufffd", data.replace(b"\\\\", b"\xff")).replace(b"\xff", b"\\\\"))
