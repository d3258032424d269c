"""Records executions that ran outside Wakeline, from OTLP traces and from transcript files."""
