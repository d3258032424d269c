"""Stateless MCP over streamable HTTP. Each request gets a new MCP server that is bound to its caller."""

from importlib.metadata import version

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Receive, Scope, Send

from wakeline.core.errors import WakelineError
from wakeline.core.limits import MAX_PROJECTION_CHARS, MAX_SOCKET_MESSAGE_BYTES
from wakeline.redaction.truncation import truncate_text
from wakeline.server.mcp.tools import create_tools
from wakeline.server.parameters import Caller
from wakeline.tools.base import ToolResult

_VERSION = version("wakeline")
_READ_ONLY = types.ToolAnnotations(read_only_hint=True, open_world_hint=False)


async def handle_mcp_request(caller: Caller, scope: Scope, receive: Receive, send: Send) -> None:
    tools = {tool.spec.name: tool for tool in create_tools(caller)}

    async def list_tools(_: ServerRequestContext, __: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=[
                types.Tool(
                    name=name,
                    description=tool.spec.description,
                    input_schema=tool.spec.parameters,
                    annotations=_READ_ONLY,
                )
                for name, tool in tools.items()
            ]
        )

    async def call_tool(_: ServerRequestContext, call: types.CallToolRequestParams) -> types.CallToolResult:
        if call.name not in tools:
            raise MCPError(types.INVALID_PARAMS, f"There is no such tool. Available tools: {', '.join(tools)}.")
        try:
            result = await tools[call.name].run(call.arguments or {})
        except WakelineError as error:
            result = ToolResult(error.message, failed=True)
        content = result.content
        if result.failed and isinstance(content, str):
            content = caller.services.redactor.mask_text(content)
        text = truncate_text(content, MAX_PROJECTION_CHARS)
        return types.CallToolResult(content=[types.TextContent(text=text)], is_error=result.failed)

    server = Server("wakeline", version=_VERSION, on_list_tools=list_tools, on_call_tool=call_tool)
    manager = StreamableHTTPSessionManager(
        server, json_response=True, stateless=True, max_request_body_size=MAX_SOCKET_MESSAGE_BYTES
    )
    async with manager.run():
        await manager.handle_request(scope, receive, send)
