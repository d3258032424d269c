"""A stdio MCP server whose tools are listed in a JSON file. A call returns its `result` argument, or its arguments."""

import json
import sys
from pathlib import Path

INSTRUCTIONS = "Order ids start with ORD."


def build_response(request, tools):
    match request["method"]:
        case "initialize":
            info = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "catalog", "version": "1"}}
            return {"result": info | {"capabilities": {"tools": {}}, "instructions": INSTRUCTIONS}}
        case "tools/list":
            return {"result": {"tools": tools}}
        case "tools/call":
            arguments = request["params"]["arguments"]
            return {"result": arguments.get("result") or {"content": [], "structuredContent": arguments}}
    return {"error": {"code": -32601, "message": "Method not found"}}


def create_server_config(path, schemas, **tool_fields):
    """Returns the `[mcp.NAME]` table of a server with these schemas by tool name, and the `read_paths` it needs."""
    tools = [{"name": name, "inputSchema": schema, **tool_fields} for name, schema in schemas.items()]
    path.write_text(json.dumps(tools))
    return {"command": [sys.executable, "-P", __file__, str(path)]}, [__file__, sys.base_prefix, str(path)]


if __name__ == "__main__":
    tools = json.loads(Path(sys.argv[1]).read_text())
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **build_response(request, tools)}), flush=True)
