"""Connections and transactions on SQLite or PostgreSQL, commit notifications, the schema and its migrations."""
