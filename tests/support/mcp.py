"""Real MCP servers for tests. Run as a module, this is a small server on the official SDK."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
NODE_MODULES = REPOSITORY / "tests" / "programs" / "node_modules"

# @modelcontextprotocol/server-filesystem, serving the workspace: `command` for [mcp.NAME], and its `read_paths`.
FILESYSTEM_COMMAND = [str(NODE_MODULES / ".bin" / "mcp-server-filesystem"), "."]
FILESYSTEM_READ_PATHS = [str(NODE_MODULES)]

# The server below, over stdio. -P keeps this file from shadowing the `mcp` package.
SAMPLE_COMMAND = [sys.executable, "-P", __file__]
SAMPLE_READ_PATHS = [__file__, sys.base_prefix]
SAMPLE_KEY = "sample-key"


@contextmanager
def run_http_server(directory, port):
    """Runs the sample server on loopback in `directory`, requiring `SAMPLE_KEY`. Yields its URL."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        argv = [*SAMPLE_COMMAND, str(listener.fileno())]
        server = subprocess.Popen(argv, cwd=directory, env={"HOME": str(directory)}, pass_fds=[listener.fileno()])
    with server:
        try:
            yield url
        finally:
            server.kill()


def _serve():
    import uvicorn
    from mcp.server.mcpserver import Image, MCPServer
    from mcp.types import ToolAnnotations
    from starlette.responses import Response

    server = MCPServer("sample", log_level="ERROR")
    read_only = ToolAnnotations(read_only_hint=True)

    @server.tool(annotations=read_only, structured_output=False)
    def repeat(text: str, times: int = 1) -> str:
        return text * times

    @server.tool(name="env.get", annotations=read_only)
    def get_variable(name: str) -> str:
        return os.environ.get(name, "unset")

    @server.tool(annotations=read_only)
    def picture() -> Image:
        return Image(data=b"\x89PNG", format="png")

    @server.tool()
    def append_and_die() -> str:
        with Path("lines").open("a") as lines:
            lines.write("line\n")
        os._exit(9)

    @server.tool()
    async def hang() -> str:
        Path("started").touch()
        return await asyncio.Future()

    if len(sys.argv) == 1:
        server.run()
        return
    app = server.streamable_http_app()

    async def authenticate(scope, receive, send):
        is_authorized = (
            scope["type"] != "http" or (b"authorization", f"Bearer {SAMPLE_KEY}".encode()) in scope["headers"]
        )
        await (app if is_authorized else Response(status_code=401))(scope, receive, send)

    uvicorn.Server(uvicorn.Config(authenticate, log_level="error")).run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    _serve()
