"""The ASGI endpoint of `/mcp`."""

from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope, Send

from wakeline.server.guard import authenticate_connection, get_services
from wakeline.server.parameters import Caller


class McpEndpoint:
    """Authenticates a request and passes it to the MCP SDK, which is imported lazily to keep startup fast."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # All tools are read-only, so the key is checked as for a GET. Cookies are ignored: any page could send one.
        headers = [(name, value) for name, value in scope["headers"] if name == b"authorization"]
        connection = HTTPConnection({**scope, "method": "GET", "headers": headers})
        caller = Caller(get_services(connection), await authenticate_connection(connection))

        from wakeline.server.mcp.protocol import handle_mcp_request

        await handle_mcp_request(caller, scope, receive, send)
