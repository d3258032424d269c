"""The built-in agent, which runs in the server process. `agent` has its loop and `conversation` its model requests."""
