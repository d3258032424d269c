"""Claims executions, runs their attempts and records what they do."""
