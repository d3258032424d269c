"""Delivers the ids of ready executions to an executor: in this process, or through Temporal."""
