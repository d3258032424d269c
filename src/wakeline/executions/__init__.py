"""Reads and controls executions of every kind."""
