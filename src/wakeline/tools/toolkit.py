"""The registry of built-in tools, and access to the tools of MCP servers."""

import asyncio
import importlib
import re
import zlib
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from wakeline.config import Config
from wakeline.core.context import TurnHistory
from wakeline.tools.base import ExecutionWorkspace, Tool, TypedTool, get_command_effect
from wakeline.tools.builtin import files, search, shell, trace
from wakeline.tools.sandbox.process import get_sandbox_error

if TYPE_CHECKING:
    from wakeline.tools.mcp.pool import McpPool, McpTool

_MAX_NAME_CHARS = 64


class Toolkit:
    """Creates the tools of an execution. A server has one toolkit, which keeps MCP connections open between turns."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._mcp_pool: McpPool | None = None
        self._can_sandbox: bool | None = None

    def create_builtin_tools(self, workspace: ExecutionWorkspace) -> list[Tool]:
        """Returns the built-in tools that act on `workspace`. Raises `ExecutionBlocked` if it is missing."""
        workspace.check_root()
        return [
            TypedTool(files.READ_FILE, "read", files.read_file, workspace),
            TypedTool(files.WRITE_FILE, "write", files.write_file, workspace),
            TypedTool(files.EDIT_FILE, "write", files.edit_file, workspace),
            TypedTool(search.LIST_FILES, "read", search.list_files, workspace),
            TypedTool(search.SEARCH_FILES, "read", search.search_files, workspace),
            TypedTool(shell.SHELL, get_command_effect(workspace.config), shell.run_shell, workspace),
        ]

    def create_trace_tool(self, memory: TurnHistory) -> Tool:
        return TypedTool(trace.GET_EXECUTION_TRACE, "read", trace.get_execution_trace, memory)

    async def load_mcp_tools(
        self, workspace: ExecutionWorkspace, server_names: Sequence[str], reserved_names: Iterable[str]
    ) -> list["McpTool"]:
        """Returns the servers' tools, adapted for a model. Raises `ExecutionBlocked` if a server cannot start."""
        names = set(reserved_names)
        tools = []
        for server_name in dict.fromkeys(server_names):
            for tool in await self.list_mcp_tools(workspace, server_name):
                names.add(name := choose_tool_name(server_name, tool.original_name, names))
                tools.append(tool.adapt_for_model(name))
        return tools

    async def list_mcp_tools(self, workspace: ExecutionWorkspace, server_name: str) -> list["McpTool"]:
        workspace.check_root()
        return await (await self._load_mcp_pool()).list_tools(server_name, workspace)

    async def is_sandboxed(self, workspace: ExecutionWorkspace) -> bool:
        """Whether `workspace` is configured with a sandbox, and one can start on this machine."""
        if workspace.config.is_sandboxed and self._can_sandbox is None:
            self._can_sandbox = not await get_sandbox_error(workspace.config)
        return workspace.config.is_sandboxed and bool(self._can_sandbox)

    async def release_workspace(self, root: Path) -> None:
        """Closes the MCP connections of the workspace at `root`, so that it can be deleted."""
        if self._mcp_pool:
            await self._mcp_pool.close(root)

    def stop_orphaned_processes(self) -> None:
        """Closes the idle MCP connections whose workspace has been deleted."""
        if self._mcp_pool:
            self._mcp_pool.stop_orphaned_processes()

    async def close(self) -> None:
        if self._mcp_pool:
            await self._mcp_pool.close()

    async def _load_mcp_pool(self) -> "McpPool":
        if self._mcp_pool is None:
            # The SDK is slow to import, so it is imported on first use, in a thread that does not block other turns.
            module = await asyncio.to_thread(importlib.import_module, "wakeline.tools.mcp.pool")
            self._mcp_pool = self._mcp_pool or module.McpPool(self._config.mcp)
        return self._mcp_pool


def choose_tool_name(server_name: str, tool_name: str, used_names: Container[str]) -> str:
    """Returns a name outside `used_names` that every provider accepts, and that is stable between turns."""
    for candidate in (tool_name, f"{server_name}_{tool_name}"):
        name = re.sub(r"^(?![A-Za-z_])|[^A-Za-z0-9_-]", "_", candidate)
        if len(name) <= _MAX_NAME_CHARS and name not in used_names:
            return name
    while True:
        name = f"{name[: _MAX_NAME_CHARS - 9]}_{zlib.crc32(name.encode()):08x}"
        if name not in used_names:
            return name
