"""An OpenAI-compatible model that requests three reads of one file, then answers.

Run `python -m benchmarks.model PORT [SECONDS]`; SECONDS delays each response. It is a bare asyncio protocol because it
shares the cores with the measured server. For the `steps` workload, `POST /increment` returns its JSON number plus one.
"""

import asyncio
import sys
from pathlib import Path
from typing import Any

import httptools
import msgspec
import uvloop

WORKSPACE = Path(__file__).parent / "workspace"
FILE = "incident.md"
READS = 3

_LAST_LINE = (WORKSPACE / FILE).read_text().splitlines()[-1]
_USAGE = {"prompt_tokens": 900, "completion_tokens": 20, "total_tokens": 920}
_RESPONSE_FIELDS = {"id": "chatcmpl-1", "created": 1, "model": "bench", "usage": _USAGE}


class Message(msgspec.Struct):
    role: str
    content: str | None = None


class Request(msgspec.Struct):
    messages: list[Message]
    stream: bool = False


def format_answer(prompt: str, reads: int = READS) -> str:
    """Returns an answer that identifies `prompt` and the number of reads that reached the end of the file."""
    return f"After {reads} reads, the cause is an exhausted connection pool. You asked: {prompt}"


def build_response(request: Request) -> tuple[bytes, bytes]:
    start = max(index for index, message in enumerate(request.messages) if message.role == "user")
    results = [message.content or "" for message in request.messages[start:] if message.role == "tool"]
    message: dict[str, Any] = {"role": "assistant"}
    if len(results) < READS:
        function = {"name": "read_file", "arguments": f'{{"path": "{FILE}"}}'}
        message["tool_calls"] = [{"index": 0, "id": f"call_{len(results)}", "type": "function", "function": function}]
    else:
        complete_reads = sum(_LAST_LINE in text for text in results)
        message["content"] = format_answer(request.messages[start].content or "", complete_reads)
    choice = {"index": 0, "finish_reason": "stop" if "content" in message else "tool_calls"}

    kind, field = ("chat.completion.chunk", "delta") if request.stream else ("chat.completion", "message")
    body = msgspec.json.encode({**_RESPONSE_FIELDS, "object": kind, "choices": [{**choice, field: message}]})
    if request.stream:
        return b"text/event-stream", b"data: %b\n\ndata: [DONE]\n\n" % body
    return b"application/json", body


class Connection(asyncio.Protocol):
    def __init__(self, delay_seconds: float) -> None:
        self._delay_seconds = delay_seconds

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._parser = httptools.HttpRequestParser(self)
        self._body = bytearray()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._url = url

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if self._url == b"/increment":
            kind, body = b"application/json", b"%d" % (int(self._body) + 1)
        else:
            kind, body = build_response(msgspec.json.decode(self._body, type=Request))
        self._body.clear()
        response = b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nContent-Length: %d\r\n\r\n%b" % (kind, len(body), body)
        asyncio.get_running_loop().call_later(self._delay_seconds, self._transport.write, response)


async def serve(port: int, delay_seconds: float = 0) -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(delay_seconds), "127.0.0.1", port, backlog=2048)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), *map(float, sys.argv[2:])))
