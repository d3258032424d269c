"""Receives OpenTelemetry spans and log records over OTLP/HTTP, and stores each trace as an execution."""
