"""Pure functions that derive API responses, rows, logs, archives and model context from stored records and events."""
