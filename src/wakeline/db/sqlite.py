"""The SQLite backend.

Statements run on the event loop, and only the commit, which waits for the disk, runs in a thread. The driver releases
the GIL for every row, so a thread would queue behind a busy loop for each one. Every statement must therefore be
bounded. The exception is a transaction on a large value, which has few rows and runs entirely in a thread.
"""

import asyncio
import fcntl
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

from sqlalchemy import Connection, NullPool, create_engine
from sqlalchemy.dialects import sqlite

from wakeline.db.database import Cursor

T = TypeVar("T")

DATABASE_FILE = "wakeline.db"
_VACUUM_BATCH_PAGES = 128
_BUSY_TIMEOUT_MS = 10_000


class SqliteBackend:
    """Implements `Backend` with one reader and one writer connection to a database in WAL mode."""

    dialect = sqlite.dialect(paramstyle="named")
    outage_errors = (sqlite3.OperationalError,)
    has_concurrent_writers = False

    def __init__(self, data_dir: Path) -> None:
        self.path = data_dir / DATABASE_FILE
        self.path.touch(mode=0o600)
        self._server_lock = (data_dir / "server.lock").open("a")
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="commit")
        self._write_lock = asyncio.Lock()
        with (data_dir / "setup.lock").open("a") as setup_lock:
            # Switching a new file to WAL does not wait for another process that is making the same change.
            fcntl.flock(setup_lock, fcntl.LOCK_EX)
            self._writer = self._connect()
            if not self.path.stat().st_size:
                self._writer.executescript("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;")
        self._writer.executescript(
            "PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;"
            "PRAGMA cache_size = -16000; PRAGMA journal_size_limit = 8388608;"
        )
        self._reader = self._connect()

    def is_outage(self, error: Exception) -> bool:
        # SQLITE_ERROR is caused by the statement or its data, such as an integer overflow.
        error_code = getattr(error, "sqlite_errorcode", None)
        return isinstance(error, self.outage_errors) and error_code != sqlite3.SQLITE_ERROR

    def is_data_error(self, error: Exception) -> bool:
        # The driver raises OverflowError for an integer of more than 64 bits.
        return isinstance(error, sqlite3.DataError | sqlite3.IntegrityError | OverflowError)

    async def read(self, body: Callable[[Cursor], T], *, is_large: bool = False) -> T:
        if is_large:
            return await asyncio.to_thread(self._read_on_new_connection, body)
        cursor = self._reader.execute("BEGIN")
        try:
            return body(cursor)
        finally:
            self._reader.rollback()

    async def write(
        self,
        body: Callable[[Cursor], T],
        before_commit: Callable[[], None],
        after_commit: Callable[[], None],
        *,
        is_large: bool = False,
        is_urgent: bool = False,
    ) -> T:
        def run_body() -> T:
            return body(self._writer.execute("BEGIN IMMEDIATE"))

        def commit() -> None:
            before_commit()
            self._writer.commit()
            after_commit()

        async with self._write_lock:
            try:
                result = await self._run_in_thread(run_body) if is_large else run_body()
                await self._run_in_thread(commit)
            except Exception:
                self._writer.rollback()
                raise
        return result

    async def reclaim_space(self) -> bool:
        while await self._run_between_writes(self._vacuum_batch):
            await asyncio.sleep(0.025)  # So that a turn's several commits do not each wait behind a batch.
        return await self._run_between_writes(self._truncate_wal)

    def get_revision(self) -> str | None:
        has_schema = self._reader.execute("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'").fetchall()
        return self._reader.execute("SELECT version_num FROM alembic_version").fetchall()[0][0] if has_schema else None

    @contextmanager
    def open_connection(self, *, writing: bool) -> Iterator[Connection]:
        with create_engine("sqlite://", creator=self._connect, poolclass=NullPool).begin() as connection:
            # A migration copies tables, and user erasure relies on freed pages being overwritten.
            connection.exec_driver_sql("PRAGMA secure_delete = ON")
            connection.exec_driver_sql("BEGIN IMMEDIATE" if writing else "BEGIN")
            yield connection

    def acquire_server_lock(self, *, shared: bool) -> bool:
        try:
            fcntl.flock(self._server_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        self._executor.shutdown()
        self._reader.close()
        self._writer.close()
        self._server_lock.close()

    def _connect(self) -> sqlite3.Connection:
        timeout = _BUSY_TIMEOUT_MS / 1000
        return sqlite3.connect(
            self.path, timeout=timeout, isolation_level=None, check_same_thread=False, cached_statements=512
        )

    def _read_on_new_connection(self, body: Callable[[Cursor], T]) -> T:
        with closing(self._connect()) as connection:
            return body(connection.execute("BEGIN"))

    async def _run_in_thread(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function)

    async def _run_between_writes(self, function: Callable[[], T]) -> T:
        async def run_locked() -> T:
            async with self._write_lock:
                return await self._run_in_thread(function)

        # The thread keeps using the connection if the caller is canceled, so the lock must stay held.
        return await asyncio.shield(run_locked())

    def _vacuum_batch(self) -> int:
        """Returns the number of free pages that remain."""
        self._writer.executescript(f"PRAGMA incremental_vacuum({_VACUUM_BATCH_PAGES})")
        return int(self._writer.execute("PRAGMA freelist_count").fetchall()[0][0])

    def _truncate_wal(self) -> bool:
        # A backup's snapshot pins the WAL. Waiting would block every write, so garbage collection retries later.
        self._writer.execute("PRAGMA busy_timeout = 20")
        try:
            return not self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]
        finally:
            self._writer.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_MS}")
