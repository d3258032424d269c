"""Agents, each of which turns one prompt into one answer and records every step through its `AgentContext`.

`builtin` is Wakeline's own agent, `models` connects it to providers, and `external` runs programs such as Claude Code.
"""
