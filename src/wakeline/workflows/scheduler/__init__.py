"""Runs a workflow's graph, records its progress, and decides what a retry reuses."""
