"""`wakeline mcp`: a stdio proxy for the server's `/mcp`, so that the tools are implemented only there."""

import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

import typer

from wakeline.cli.options import create_client
from wakeline.core.errors import WakelineError

if TYPE_CHECKING:
    from wakeline.client import Client

T = TypeVar("T")

app = typer.Typer()


@app.command("mcp")
def serve_mcp() -> None:
    """Serve your executions to an MCP client over stdio."""
    import asyncio

    with create_client() as client:
        client.me()
        asyncio.run(_run_proxy(client))


async def _run_proxy(client: "Client") -> None:
    import asyncio
    from importlib.metadata import version

    import httpx2
    import mcp
    from mcp import types
    from mcp.client.streamable_http import streamable_http_client
    from mcp.server import Server, ServerRequestContext

    headers = {"Authorization": f"Bearer {os.environ['WAKELINE_API_KEY'].strip()}"}
    http = httpx2.AsyncClient(headers=headers, timeout=60)

    async def forward_request(request: Callable[[mcp.Client], Awaitable[T]]) -> T:
        """Opens a new connection for each request, so that the server may restart in between."""
        try:
            async with mcp.Client(streamable_http_client(f"{client.url}/mcp", http_client=http)) as upstream:
                return await request(upstream)
        except Exception as error:
            # The SDK's errors do not say that the key was revoked, or that the server is unreachable.
            try:
                await asyncio.to_thread(client.me)
            except WakelineError as cause:
                raise mcp.MCPError(types.INTERNAL_ERROR, cause.message) from None
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise error from None

    async def list_tools(_: ServerRequestContext, __: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        return types.ListToolsResult(tools=(await forward_request(lambda upstream: upstream.list_tools())).tools)

    async def call_tool(_: ServerRequestContext, call: types.CallToolRequestParams) -> types.CallToolResult:
        result = await forward_request(lambda upstream: upstream.call_tool(call.name, call.arguments))
        return types.CallToolResult(content=result.content, is_error=result.is_error)

    server = Server("wakeline", version=version("wakeline"), on_list_tools=list_tools, on_call_tool=call_tool)
    async with http, mcp.stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())
