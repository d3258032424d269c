"""Garbage collection, erasure and configuration checks."""
