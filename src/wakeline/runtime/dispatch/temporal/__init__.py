"""Dispatch in a cluster. Temporal carries only execution ids; PostgreSQL holds the record."""
