"""The `tool` node."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from wakeline.config import Workspace
from wakeline.core.checkpoints import OUTCOME_UNKNOWN
from wakeline.core.errors import ExecutionBlocked, ExecutionFailed
from wakeline.tools.base import ExecutionWorkspace, MessageTooLargeError, ToolEffect, ToolError, UnknownOutcomeError
from wakeline.tools.toolkit import Toolkit
from wakeline.workflows.expressions.fields import Json, Scope
from wakeline.workflows.hints import describe_unknown_name
from wakeline.workflows.nodes.base import Name, Node, ObjectField
from wakeline.workflows.nodes.execution import NodeTry, apply_timeout
from wakeline.workflows.nodes.values import PreparedValue, make_too_large_error

if TYPE_CHECKING:
    from wakeline.tools.mcp.pool import McpTool


class ToolNode(Node, title="Tool"):
    """One call of an MCP tool. Its output is {result}."""

    output_names = ("result",)
    has_side_effect = True

    type: Literal["tool"]
    server: Name
    name: Name
    arguments: ObjectField | None = None

    @property
    def is_invalidated_by_upstream(self) -> bool:
        return self.idempotent

    def find_workspace_problem(self, name: str, workspace: Workspace) -> str | None:
        return None if self.server in workspace.mcp else f"add the server {self.server} to mcp in [workspaces.{name}]"

    def resolve_inputs(self, scope: Scope) -> Json:
        arguments = self.arguments.evaluate_as(dict, scope) if self.arguments else {}
        return {"server": self.server, "name": self.name, "arguments": arguments}

    async def execute(self, node_try: NodeTry) -> PreparedValue:
        host, arguments = node_try.host, node_try.inputs["arguments"]
        async with apply_timeout(node_try.context, self.timeout):
            tool = await find_tool(host.toolkit, host.workspace, self.server, self.name)
        await node_try.authorize_call(f"{self.server}.{self.name}", arguments, tool.effect)
        is_repeatable = self.idempotent or tool.effect == "read"
        return await node_try.run_side_effect(
            lambda: tool.call(arguments, idempotent=is_repeatable), is_repeatable=is_repeatable
        )


@dataclass(frozen=True, slots=True)
class NodeTool:
    """An MCP tool whose result is a node's output, and whose errors are a node's failures."""

    _tool: "McpTool"

    @property
    def effect(self) -> ToolEffect:
        return self._tool.effect

    async def call(self, arguments: Json, *, idempotent: bool = False) -> Json:
        name = self._tool.qualified_name
        try:
            return {"result": await self._tool.fetch_data(arguments)}
        except ToolError as error:
            if isinstance(error, UnknownOutcomeError) and self.effect != "read" and not idempotent:
                # Only the summary, since strict redaction keeps the text of this code.
                raise ExecutionFailed(
                    OUTCOME_UNKNOWN,
                    f"{error.summary} So {name} may or may not have taken effect. "
                    "Check, and then retry with confirmUnknown; or mark the node idempotent.",
                ) from None
            if isinstance(error, MessageTooLargeError):
                raise make_too_large_error("The tool's result") from None
            raise ExecutionFailed("tool_failed", f"{name} failed: {error}") from None


async def find_tool(toolkit: Toolkit, workspace: ExecutionWorkspace, server: str, name: str) -> NodeTool:
    """Raises `mcp_unavailable` if `workspace` may not call `server`, or `tool_failed` if it has no tool `name`."""
    if server not in workspace.config.mcp:
        raise ExecutionBlocked(
            "mcp_unavailable", f"The workspace may not call the MCP server {server}. Add it to its mcp list."
        )
    tools = {tool.original_name: tool for tool in await toolkit.list_mcp_tools(workspace, server)}
    if name not in tools:
        raise ExecutionFailed(
            "tool_failed", f"On the MCP server {server}: {describe_unknown_name('tool', name, tools)}"
        )
    return NodeTool(tools[name])
