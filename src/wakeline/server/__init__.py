"""The HTTP, WebSocket and MCP server."""
