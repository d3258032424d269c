"""Writes executions in external formats: OTLP spans and ATIF trajectories."""
