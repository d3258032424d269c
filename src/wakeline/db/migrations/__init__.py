"""Upgrades a database to the schema of this release. `scripts/migration` generates a new revision."""

from pathlib import Path

from sqlalchemy import Connection

from wakeline.core.errors import InvalidInputError

MIGRATIONS_DIRECTORY = Path(__file__).parent
REVISIONS = sorted(path.name.partition("_")[0] for path in MIGRATIONS_DIRECTORY.glob("versions/[0-9]*.py"))
LATEST_REVISION = REVISIONS[-1]


def require_known_revision(revision: str | None) -> None:
    """Raises `InvalidInputError` if a later release wrote `revision`."""
    if revision and revision not in REVISIONS:
        message = f"A later release wrote this data (schema {revision}). Upgrade Wakeline."
        raise InvalidInputError("store_too_new", message)


def upgrade_schema(connection: Connection, revision: str = "head") -> None:
    # Alembic is slow to import, and few starts need it.
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "wakeline.db:migrations")
    command.upgrade(config, revision)
