"""Alembic's entry point."""

from alembic import context

from wakeline.db.schema import is_in_metadata, metadata

context.configure(
    connection=context.config.attributes["connection"], target_metadata=metadata, include_name=is_in_metadata
)
context.run_migrations()
