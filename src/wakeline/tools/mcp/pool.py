"""The tools of MCP servers, and the pool that keeps their connections open between turns."""

import asyncio
import dataclasses
import logging
from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
from mcp import types

from wakeline.config import McpServerConfig
from wakeline.core.errors import ExecutionBlocked
from wakeline.core.messages import ToolSpec
from wakeline.redaction.truncation import HeadTailBuffer
from wakeline.tools.base import (
    OUTPUT_BYTES_PER_END,
    ExecutionWorkspace,
    ToolEffect,
    ToolError,
    ToolResult,
    UnknownOutcomeError,
)
from wakeline.tools.git.guard import DISABLED_SUMMARY, guard_git
from wakeline.tools.mcp.connection import ConnectionLostError, McpConnection
from wakeline.tools.mcp.results import extract_data, format_result
from wakeline.tools.mcp.schemas import UnsupportedSchemaError, adapt_schema
from wakeline.tools.sandbox.process import get_sandbox_error

log = logging.getLogger(__name__)

# Each private workspace has its own servers, so a burst of sessions would otherwise leave one process per session.
MAX_IDLE_CONNECTIONS = 16


class McpPool:
    """Keeps a connection for each pair of MCP server and workspace."""

    def __init__(self, servers: Mapping[str, McpServerConfig]) -> None:
        self._servers = servers
        # The key and the hidden inodes with which each connection was opened, least recently used first.
        self._connections: dict[McpConnection, tuple[Hashable, Hashable]] = {}

    async def list_tools(self, server_name: str, workspace: ExecutionWorkspace) -> list["McpTool"]:
        """Returns the server's tools, and connects if needed. Raises `ExecutionBlocked` if it cannot start."""
        server = self._servers[server_name]
        if server.command and (sandbox_error := await get_sandbox_error(workspace.config)):
            message = f"The MCP server {server_name} must run in the sandbox. {sandbox_error}"
            raise ExecutionBlocked("sandbox_unavailable", message)
        connection = self.get_connection(server_name, workspace)
        try:
            await connection.wait_until_ready()
        except ConnectionLostError as error:
            remedy = f"Check [mcp.{server_name}] in the config."
            if server.command and workspace.config.is_sandboxed:
                remedy += (
                    " In the sandbox it sees only the system's programs, the workspace and the workspace's read_paths,"
                    " and has no network unless network = true: install it first, and add its path to read_paths."
                )
            message = f"The MCP server {server_name} did not start: {error}{remedy}"
            raise ExecutionBlocked("mcp_unavailable", message) from None
        tools = []
        for tool in connection.tools:
            spec = ToolSpec(tool.name, tool.description or "", tool.input_schema)
            effect: ToolEffect = "read" if tool.annotations and tool.annotations.read_only_hint else "external"
            tools.append(McpTool(spec, effect, self, workspace, server_name, tool.name, connection.instructions))
        return tools

    def get_connection(self, server_name: str, workspace: ExecutionWorkspace) -> McpConnection:
        # A sandbox no longer masks a file that is replaced on the host, as an editor does when it saves the config.
        hidden_inodes = tuple(path.stat().st_ino for path in workspace.hidden_paths if path.exists())
        key = (server_name, workspace.root, workspace.config)
        selected = None
        for connection, (connection_key, connection_inodes) in self._connections.items():
            if connection_key == key and connection.is_usable:
                if connection_inodes == hidden_inodes:
                    selected = connection
                elif connection.is_idle:
                    connection.request_close()
        selected = selected or McpConnection(self._servers[server_name], workspace, self._connections.__delitem__)
        self._connections.pop(selected, None)
        idle = [connection for connection in self._connections if connection.is_idle and connection.is_usable]
        for connection in idle[:-MAX_IDLE_CONNECTIONS]:
            connection.request_close()
        self._connections[selected] = (key, hidden_inodes)
        return selected

    def stop_orphaned_processes(self) -> None:
        for connection in self._connections:
            if connection.is_idle and not connection.root.exists():
                connection.request_close()

    async def close(self, root: Path | None = None) -> None:
        """Closes the connections of the workspace at `root`, or all connections."""
        connections = [connection for connection in self._connections if root in (None, connection.root)]
        await asyncio.gather(*(connection.close() for connection in connections))


@dataclass(frozen=True, slots=True)
class McpTool:
    """A `Tool` that calls the tool `original_name` of an MCP server."""

    spec: ToolSpec
    effect: ToolEffect
    pool: McpPool
    workspace: ExecutionWorkspace
    server: str
    original_name: str
    server_instructions: str
    # Set by `adapt_for_model`. A tool that has a `schema_error` must not be offered to a model.
    original_argument_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    schema_error: str | None = None

    @property
    def qualified_name(self) -> str:
        return f"{self.server}.{self.original_name}"

    def adapt_for_model(self, name: str) -> Self:
        """Returns the tool under `name`, with a schema that model servers accept."""
        spec = msgspec.structs.replace(self.spec, name=name)
        try:
            adapted = adapt_schema(spec.parameters)
        except UnsupportedSchemaError as error:
            return dataclasses.replace(self, spec=spec, schema_error=str(error))
        spec = msgspec.structs.replace(spec, parameters=adapted.schema)
        return dataclasses.replace(self, spec=spec, original_argument_names=adapted.original_names)

    async def run(self, arguments: dict[str, Any]) -> ToolResult:
        arguments = {self.original_argument_names.get(name, name): value for name, value in arguments.items()}
        try:
            result = await self._call_with_retry(arguments)
        except UnknownOutcomeError as error:
            return ToolResult(f"{error}\nThe outcome of the call is unknown.", failed=True)
        except ToolError as error:
            return ToolResult(str(error), failed=True)
        output = HeadTailBuffer(bytes_per_end=OUTPUT_BYTES_PER_END)
        output.append(format_result(result).encode())
        return ToolResult(output.get_content(), failed=result.is_error)

    async def fetch_data(self, arguments: dict[str, Any]) -> Any:
        """Calls the tool, and returns its untruncated result as `extract_data` does. Raises `ToolError` if it fails."""
        result = await self._call_with_retry(arguments)
        if result.is_error:
            raise ToolError(format_result(result))
        return extract_data(result)

    async def _call_with_retry(self, arguments: dict[str, Any]) -> types.CallToolResult:
        try:
            # Text that cannot be encoded would otherwise break the connection for all callers.
            msgspec.json.encode(arguments)
            try:
                return await self._call_once(arguments)
            except ConnectionLostError as error:
                if self.effect != "read" and not error.is_unsent:
                    raise
                return await self._call_once(arguments)
        except ConnectionLostError as error:
            prefix = f"The MCP server {self.server} was lost:"
            if error.is_unsent:
                raise ToolError(f"{prefix} {error}The call was not made.") from None
            raise UnknownOutcomeError(f"{prefix} {error.cause}.", error.stderr_excerpt) from None
        except UnicodeEncodeError as error:
            raise ToolError(str(error)) from None

    async def _call_once(self, arguments: dict[str, Any]) -> types.CallToolResult:
        def log_disabled(_: str) -> None:
            log.warning("%s, after a call of %s in %s.", DISABLED_SUMMARY, self.qualified_name, self.workspace.root)

        async with nullcontext() if self.effect == "read" else guard_git(self.workspace, log_disabled):
            return await self.pool.get_connection(self.server, self.workspace).call_tool(self.original_name, arguments)
