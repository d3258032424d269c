"""Runs processes in a bubblewrap sandbox and within resource limits. `process` is the entry point."""
