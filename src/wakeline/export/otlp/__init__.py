"""Exports finished executions to an OpenTelemetry collector."""
