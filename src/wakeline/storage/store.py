"""Opens a data dir: its database, its secret key and its archive objects."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import select

from wakeline.config import Config, NotifyConfig
from wakeline.core.errors import ConflictError, InvalidInputError, UnavailableError
from wakeline.core.notifications import Notification
from wakeline.crypto.encryption import Encryptor
from wakeline.crypto.keys import KEY_ENV_VAR, KEY_FILE_NAME, load_secret_key
from wakeline.db import migrations
from wakeline.db.database import Backend, Cursor, Database, Transaction
from wakeline.db.notifications import send_hints, send_stream_text
from wakeline.db.schema import settings
from wakeline.db.sqlite import DATABASE_FILE, SqliteBackend
from wakeline.storage.archives import ArchiveStore, DiskObjectStore, ObjectStore
from wakeline.storage.attempts import flush_usage
from wakeline.storage.events import flush_search_index, sync_event_ids

if TYPE_CHECKING:
    from wakeline.storage.s3 import S3ObjectStore

# The subdirectory of a data dir that holds the private directories of sessions and lineages.
PRIVATE_DIRECTORIES = "folders"
STORE_NOT_FOUND_CODE = "store_not_found"

_POSTGRES_MARKER_FILE = "on-postgresql"
_LOCK_CHECK_SECONDS = 1
_SELECT_FINGERPRINT = select(settings.c.value).where(settings.c.name == "key_fingerprint")
_INSERT_SETTING = settings.insert()


@dataclass(frozen=True)
class Store:
    """An open data dir."""

    data_dir: Path
    db: Database
    archives: ArchiveStore

    def get_directory(self, name: str) -> Path:
        """Returns the private directory of the session or lineage `name`, which is deleted with it."""
        return self.data_dir / PRIVATE_DIRECTORIES / name

    def get_private_workspace(self, name: str) -> Path:
        """Returns the working directory of the session or lineage `name`, for a workspace that has no `path`."""
        return self.get_directory(name) / "work"


@asynccontextmanager
async def open_store(
    data_dir: Path,
    config: Config,
    *,
    create: bool = True,
    serving: bool = False,
    is_background: bool = False,
    on_commit: Callable[[Notification], None] = lambda _: None,
) -> AsyncIterator[Store]:
    """Opens the store, and migrates its schema if needed. `on_commit` receives this process's notifications.

    With `serving`, it raises `ConflictError` while another server has the store, unless both belong to a cluster.
    `is_background` gives S3 longer timeouts, for jobs that no request waits for.
    """
    data_dir = data_dir.resolve()
    if not (config.store.url or (data_dir / DATABASE_FILE).exists()):
        if (data_dir / _POSTGRES_MARKER_FILE).exists():
            raise InvalidInputError("invalid_data_dir", f"The store of {data_dir} is in PostgreSQL. Pass its --config.")
        if not create:
            raise InvalidInputError(STORE_NOT_FOUND_CODE, f"There is no store in {data_dir}. Check --data-dir.")
    objects = open_object_store(data_dir, config, is_background=is_background)
    backend = open_backend(data_dir, config)
    try:
        key = await _prepare_backend(backend, data_dir, config, create=create, serving=serving)
        db = Database(
            backend,
            Encryptor(key),
            before_commit=[flush_search_index, flush_usage, *([send_stream_text] if config.is_clustered else [])],
            after_commit=[send_hints] if config.is_clustered else [],
            on_commit=on_commit,
            has_webhook=config.notify != NotifyConfig(),
            has_otlp_export=bool(config.otlp.endpoint),
        )
        await asyncio.gather(db.write(_check_key_fingerprint, data_dir), db.write(sync_event_ids))
        write_postgres_marker(data_dir, config)
    except BaseException:
        backend.close()
        raise
    try:
        with closing(objects):
            yield Store(data_dir, db, ArchiveStore(db, objects))
    finally:
        await db.close()


@asynccontextmanager
async def hold_server_lock(store: Store, config: Config, stop: Callable[[], object]) -> AsyncIterator[None]:
    """Takes the server lock again whenever its connection is lost.

    If another server has taken it meanwhile, this calls `stop`, and raises `ConflictError` when the block ends.
    """
    backend, is_held = store.db.backend, True

    async def renew_lock() -> None:
        nonlocal is_held
        while is_held:
            await asyncio.sleep(_LOCK_CHECK_SECONDS)
            with suppress(*backend.outage_errors):
                is_held = await asyncio.to_thread(backend.acquire_server_lock, shared=config.is_clustered)
        stop()

    task = asyncio.create_task(renew_lock())
    try:
        yield
    finally:
        task.cancel()
    if not is_held:
        raise ConflictError(
            "store_in_use",
            f"Another server took the store of {store.data_dir} while this process was disconnected from the database, "
            "so this one has stopped. Stop the other server before restarting it.",
        )


def open_object_store(data_dir: Path, config: Config, *, is_background: bool = False) -> ObjectStore:
    url = config.archive.url
    return open_bucket(url, config, is_background=is_background) if url else DiskObjectStore(data_dir)


def open_bucket(url: str, config: Config, *, is_background: bool = False) -> "S3ObjectStore":
    """Creates the client for `url` without sending a request, so that a server can start while S3 is down."""
    try:
        from wakeline.storage.s3 import S3ObjectStore
    except ModuleNotFoundError:
        message = "[archive] url needs Wakeline installed with its `s3` extra."
        raise InvalidInputError("extra_missing", message) from None
    return S3ObjectStore(url, config.archive, is_background=is_background)


def open_backend(data_dir: Path, config: Config) -> Backend:
    """Creates `data_dir` if needed, and returns the backend that `[store] url` selects."""
    try:
        data_dir.mkdir(parents=True, exist_ok=True)
        data_dir.chmod(0o700)
        if config.store.url is None:
            return SqliteBackend(data_dir)
    except (OSError, sqlite3.DatabaseError) as error:
        raise InvalidInputError("invalid_data_dir", f"The data dir {data_dir} cannot be used: {error}.") from None
    try:
        from wakeline.db.postgres import PostgresBackend
    except ModuleNotFoundError:
        message = "[store] url needs Wakeline installed with its `postgres` extra."
        raise InvalidInputError("extra_missing", message) from None
    return PostgresBackend(config.store.url)


def write_postgres_marker(data_dir: Path, config: Config) -> None:
    """Marks a data dir whose store is in PostgreSQL, so that a subcommand without the config creates no second one."""
    if config.store.url:
        (data_dir / _POSTGRES_MARKER_FILE).touch()


async def _prepare_backend(backend: Backend, data_dir: Path, config: Config, *, create: bool, serving: bool) -> bytes:
    """Takes the server lock, migrates the schema, and returns the secret key, which is generated for a new store."""

    def is_new_store(cursor: Cursor) -> bool:
        cursor.execute("SELECT 1 FROM settings")
        return not cursor.fetchall()

    try:
        if serving and not backend.acquire_server_lock(shared=config.is_clustered):
            raise ConflictError("store_in_use", f"Another server is using the store of {data_dir}. Stop it first.")
        if (revision := backend.get_revision()) != migrations.LATEST_REVISION:
            if revision is None and not create:
                message = "The database holds no store. Check --data-dir and [store] url."
                raise InvalidInputError(STORE_NOT_FOUND_CODE, message)
            migrations.require_known_revision(revision)
            # A second process that starts concurrently waits here, and then finds nothing to migrate.
            with backend.open_connection(writing=True) as connection:
                migrations.upgrade_schema(connection)
        return load_secret_key(data_dir, create=await backend.read(is_new_store))
    except backend.outage_errors as error:
        raise UnavailableError("store_unavailable", f"The database cannot be opened: {error}") from None


def _check_key_fingerprint(tx: Transaction, data_dir: Path) -> None:
    stored_fingerprint = tx.fetch_value(_SELECT_FINGERPRINT)
    if stored_fingerprint is None:
        tx.execute(_INSERT_SETTING, name="key_fingerprint", value=tx.encryptor.fingerprint)
    elif stored_fingerprint != tx.encryptor.fingerprint:
        raise InvalidInputError(
            "secret_key_wrong",
            f"This store was encrypted with the key {stored_fingerprint}, not {tx.encryptor.fingerprint}. "
            f"Put that key in {data_dir / KEY_FILE_NAME} or {KEY_ENV_VAR}.",
        )
