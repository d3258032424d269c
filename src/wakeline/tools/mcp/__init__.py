"""The MCP client. Its SDK is slow to import, so the toolkit loads this package on first use."""
