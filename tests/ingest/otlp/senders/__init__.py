"""Real frameworks and code agents, each set up by its recipe in docs/guides/send-traces.md and run for one turn."""
