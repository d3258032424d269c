"""The MCP server at `/mcp`, whose tools read executions."""
