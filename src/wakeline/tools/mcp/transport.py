"""The MCP transports: the standard streams of a confined process, and streamable HTTP."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import anyio
import httpx2
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.client._transport import TransportStreams
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from wakeline.config import McpServerConfig
from wakeline.core.payload import TruncatedText
from wakeline.redaction.logs import strip_pydantic_inputs
from wakeline.redaction.truncation import HeadTailBuffer
from wakeline.tools.base import ExecutionWorkspace, MessageTooLargeError, ToolError, wait_shielded
from wakeline.tools.mcp.replies import MAX_MESSAGE_BYTES, ValidatedBodyStream, parse_message_line
from wakeline.tools.sandbox.process import Pipe, Process, select_env_vars, start_process
from wakeline.tools.sandbox.programs import resolve_program

STDERR_BYTES_PER_END = 4_000


class McpTransport:
    """The transport of one connection, and the cause of its failure. Calls `on_disconnect` if the server stops."""

    def __init__(
        self, server: McpServerConfig, workspace: ExecutionWorkspace, on_disconnect: Callable[[], None]
    ) -> None:
        self._server = server
        self._workspace = workspace
        self._on_disconnect = on_disconnect
        self._stderr = HeadTailBuffer(bytes_per_end=STDERR_BYTES_PER_END)
        self._failure_reason = ""
        self.has_oversized_message = False

    def open(self) -> AbstractAsyncContextManager[TransportStreams]:
        command = self._server.command
        return self._open_stdio(command) if command else self._open_http(str(self._server.url))

    def describe_failure(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return self._failure_reason or strip_pydantic_inputs(str(error)).rstrip(".") or type(error).__name__

    def format_stderr(self) -> str:
        stderr = self._stderr.get_content()
        if isinstance(stderr, TruncatedText):
            # Only whole lines are kept, since no rule would recognize half of a secret.
            stderr = "\n".join([*stderr.head.split("\n")[:-1], "…", *stderr.tail.split("\n")[1:]])
        return f"It wrote:\n{strip_pydantic_inputs(stderr.strip())}\n" if stderr.strip() else ""

    @asynccontextmanager
    async def _open_http(self, url: str) -> AsyncIterator[TransportStreams]:
        headers = {}
        if variable := self._server.api_key_env:
            if not (key := os.environ.get(variable, "").strip()):
                raise ToolError(f"{variable} is not set in Wakeline's environment")
            headers["Authorization"] = f"Bearer {key}"

        async def validate_response(response: httpx2.Response) -> None:
            response.stream = ValidatedBodyStream(response)
            # The SDK's error omits the status.
            if response.request.method == "POST":
                self._failure_reason = f"it returned HTTP {response.status_code}" if response.status_code > 400 else ""

        timeout = httpx2.Timeout(30, read=None)
        async with (
            httpx2.AsyncClient(headers=headers, timeout=timeout, event_hooks={"response": [validate_response]}) as http,
            streamable_http_client(url, http_client=http, max_sse_event_size=MAX_MESSAGE_BYTES) as streams,
        ):
            yield streams

    @asynccontextmanager
    async def _open_stdio(self, command: Sequence[str]) -> AsyncIterator[TransportStreams]:
        argv, grants = resolve_program(command, self._workspace)
        to_client, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
        outgoing, from_client = anyio.create_memory_object_stream[SessionMessage]()
        # Not `workspace.env`, which belongs to one attempt: the server outlives it.
        env = select_env_vars(self._server.pass_env)
        async with start_process(self._workspace, argv, env=env, grants=grants) as process:
            tasks = [
                asyncio.create_task(self._receive_messages(process, to_client)),
                asyncio.create_task(_send_messages(from_client, process.stdin)),
            ]
            try:
                with incoming, outgoing:
                    yield incoming, outgoing
            finally:
                for task in tasks:
                    task.cancel()
                await wait_shielded(asyncio.gather(*tasks, return_exceptions=True))

    async def _receive_messages(
        self, process: Process, to_client: MemoryObjectSendStream[SessionMessage | Exception]
    ) -> None:
        async def collect_stderr() -> None:
            async for chunk in process.stderr:
                self._stderr.append(chunk)

        with to_client:
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(collect_stderr())
                    async for line in process.stdout.read_lines(MAX_MESSAGE_BYTES):
                        if message := parse_message_line(line):
                            await to_client.send(SessionMessage(message))
                self._failure_reason = f"it exited with code {await process.wait()}"
            except* ToolError as errors:
                self._failure_reason = str(errors.exceptions[0])
                self.has_oversized_message = isinstance(errors.exceptions[0], MessageTooLargeError)
            self._on_disconnect()


async def _send_messages(from_client: MemoryObjectReceiveStream[SessionMessage], stdin: Pipe) -> None:
    with from_client:
        async for item in from_client:
            await stdin.write(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
