"""External agents: programs such as Claude Code, each with its own tools and its own conversation storage.

`agent.ExternalAgent` runs them all. Each program has a package that implements `driver.AgentProgram` with two main
modules: `driver` controls the process, and `turn` translates one turn's messages for the `TurnReporter`.
"""
