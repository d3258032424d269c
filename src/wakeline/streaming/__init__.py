"""Live subscriptions to executions and sessions."""
