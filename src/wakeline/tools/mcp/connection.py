"""One live connection to an MCP server."""

import asyncio
from collections.abc import Callable
from typing import Any

from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from pydantic import ValidationError

from wakeline.config import McpServerConfig
from wakeline.redaction.logs import strip_pydantic_inputs
from wakeline.tools.base import ExecutionWorkspace, MessageTooLargeError, ToolError, UnknownOutcomeError, wait_shielded
from wakeline.tools.mcp.replies import TOO_LARGE_CODE, TOO_LARGE_MESSAGE, UNREADABLE_CODE, describe_validation_error
from wakeline.tools.mcp.transport import McpTransport

START_TIMEOUT_SECONDS = 60
CALL_TIMEOUT_SECONDS = 600
IDLE_TIMEOUT_SECONDS = 300

_UNREADABLE_REPLY = "The MCP server's reply could not be read."


class ConnectionLostError(ToolError):
    """Raised when the connection breaks. Unless `is_unsent`, the server may have executed the call."""

    def __init__(self, cause: str, stderr_excerpt: str, *, is_unsent: bool) -> None:
        super().__init__(f"{cause}. {stderr_excerpt}")
        self.cause = cause
        self.stderr_excerpt = stderr_excerpt
        self.is_unsent = is_unsent


class McpConnection:
    """A connection that outlives turns. It runs in its own task, since one task must enter and exit the SDK."""

    def __init__(
        self, server: McpServerConfig, workspace: ExecutionWorkspace, on_closed: Callable[["McpConnection"], None]
    ) -> None:
        self.root = workspace.root
        self.tools: list[types.Tool] = []
        self.instructions = ""
        self._is_local = server.command is not None
        self._active_call_count = 0
        self._client: Client | None = None
        self._cause = "it was closed"
        self._startup_finished = asyncio.Event()
        self._closing = asyncio.Event()
        self._transport = McpTransport(server, workspace, self._closing.set)
        self._idle_timer: asyncio.TimerHandle | None = None
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(lambda _: self._handle_closed(on_closed))

    @property
    def is_usable(self) -> bool:
        return not self._closing.is_set()

    @property
    def is_idle(self) -> bool:
        return self._client is not None and not self._active_call_count

    async def wait_until_ready(self) -> Client:
        """Returns the client once the server has listed its tools. Raises `ConnectionLostError` if that failed."""
        await self._startup_finished.wait()
        if self._client is None:
            raise ConnectionLostError(self._cause, self._transport.format_stderr(), is_unsent=True)
        self._reset_idle_timer()
        return self._client

    async def call_tool(self, tool_name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """Raises `ToolError`, or its subclass `UnknownOutcomeError` or `ConnectionLostError`, if there is no result."""
        client = await self.wait_until_ready()
        self._active_call_count += 1
        try:
            async with asyncio.timeout(CALL_TIMEOUT_SECONDS):
                return await client.call_tool(tool_name, arguments)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            self.request_close()
            cause, stderr_excerpt = self._transport.describe_failure(error), self._transport.format_stderr()
            if self._transport.has_oversized_message:
                raise MessageTooLargeError(f"The MCP server was stopped: {cause}.", stderr_excerpt) from None
            is_unsent = isinstance(error, SessionNotFoundError)
            raise ConnectionLostError(cause, stderr_excerpt, is_unsent=is_unsent) from None
        except (MCPError, ValueError, RuntimeError) as error:
            raise _to_tool_error(error) from None
        except (asyncio.CancelledError, TimeoutError) as error:
            # A server may ignore the cancel request, so a local one is stopped unless it has other calls.
            if self._is_local and self._active_call_count == 1:
                await self.close()
            if isinstance(error, TimeoutError):
                raise UnknownOutcomeError(f"The MCP server did not respond within {CALL_TIMEOUT_SECONDS}s.") from None
            raise
        finally:
            self._active_call_count -= 1
            self._reset_idle_timer()

    def request_close(self) -> None:
        self._closing.set()
        if not self._startup_finished.is_set():
            self._task.cancel()

    async def close(self) -> None:
        """Closes the connection, and waits until the server's processes have exited."""
        self.request_close()
        await wait_shielded(asyncio.gather(self._task, return_exceptions=True))

    async def _run(self) -> None:
        try:
            async with (
                asyncio.timeout(START_TIMEOUT_SECONDS) as start_timeout,
                Client(self._transport.open(), cache=None, validate_tool_results=False) as client,
            ):
                self.instructions = (client.instructions or "").strip()
                page = await client.list_tools()
                self.tools += page.tools
                while page.next_cursor:
                    page = await client.list_tools(cursor=page.next_cursor)
                    self.tools += page.tools
                start_timeout.reschedule(None)
                self._client = client
                self._startup_finished.set()
                self._reset_idle_timer()
                await self._closing.wait()
        except TimeoutError:
            timeout_error = TimeoutError(f"it did not respond within {START_TIMEOUT_SECONDS}s")
            self._cause = self._transport.describe_failure(timeout_error)
        except Exception as error:  # Callers see any server or network failure as a lost connection.
            self._cause = self._transport.describe_failure(error)

    def _handle_closed(self, on_closed: Callable[["McpConnection"], None]) -> None:
        self._client = None
        self._closing.set()
        self._startup_finished.set()
        self._reset_idle_timer()
        on_closed(self)

    def _reset_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if self.is_usable and self.is_idle:
            self._idle_timer = asyncio.get_running_loop().call_later(IDLE_TIMEOUT_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.is_idle:
            self.request_close()


def _to_tool_error(error: Exception) -> ToolError:
    if isinstance(error, ValidationError):
        return UnknownOutcomeError(_UNREADABLE_REPLY, f"Cause: {describe_validation_error(error)}.")
    message = strip_pydantic_inputs(str(error))
    if isinstance(error, MCPError) and error.code == TOO_LARGE_CODE:
        return MessageTooLargeError(TOO_LARGE_MESSAGE)
    if isinstance(error, MCPError) and error.code == UNREADABLE_CODE:
        return UnknownOutcomeError(_UNREADABLE_REPLY, f"Cause: {message}.")
    return ToolError(f"The MCP call failed: {message}")
