"""The tools that agents and workflow nodes call, and the sandbox that confines them.

`base` defines a tool, and `toolkit` registers the tools in `builtin` and loads those of MCP servers.
"""
