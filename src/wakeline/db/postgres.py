"""The PostgreSQL backend. Each transaction runs in a thread, on a pooled connection in pipeline mode."""

import asyncio
import contextlib
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from sqlalchemy import Connection, NullPool, create_engine
from sqlalchemy.dialects.postgresql.psycopg import dialect as psycopg_dialect

from wakeline.core.errors import InvalidInputError
from wakeline.db.database import GLOBAL_LOCK, Cursor
from wakeline.db.pipeline import PipelineCursor

T = TypeVar("T")

_READER_COUNT, _WRITER_COUNT = 4, 8
_MAX_DEADLOCK_RETRIES = 3
_CONNECTION_WAIT_SECONDS = 5
# Without these, a half-open connection would block its thread for 15 minutes.
_TIMEOUTS = {"connect_timeout": 5, "keepalives_idle": 10, "keepalives_interval": 5, "tcp_user_timeout": 30_000}
# Keepalives on PostgreSQL's side, which releases a disconnected server's lock only when it closes the connection.
_SET_KEEPALIVES = "SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 4"
_SNAPSHOT = "ISOLATION LEVEL REPEATABLE READ READ ONLY"
# Statements are short whatever the planner estimates, so JIT compilation would take longer than running them.
_CONFIGURE_READER = f"SET SESSION CHARACTERISTICS AS TRANSACTION {_SNAPSHOT}; SET jit = off"
# The timeout keeps a frozen process from holding its locks permanently.
_CONFIGURE_WRITER = "SET idle_in_transaction_session_timeout = '5s'; SET jit = off"
# Each statement must see what the previous holder of a lock committed.
_BEGIN_WRITE = "BEGIN ISOLATION LEVEL READ COMMITTED"

# Every connection that a server writes on holds the advisory lock (_SERVER_CLASS, token). A standalone server has a
# random token, and all processes of a cluster have 0. Release 0.1.0 took only _LEGACY_SERVER_LOCK.
# _ADMISSION_LOCK makes checking for another server's token and taking the lock atomic.
_SERVER_CLASS, _LEGACY_SERVER_LOCK, _ADMISSION_LOCK = 0x57414B45, 0x57414B45_02, 0x57414B45_03
_ADVISORY_LOCKS = (
    "pg_locks JOIN pg_database ON database = pg_database.oid "
    "WHERE datname = current_database() AND locktype = 'advisory'"
)
_TOKEN_LOCKS = f"{_ADVISORY_LOCKS} AND objsubid = 2 AND classid = {_SERVER_CLASS}"
_TAKE_TOKEN_LOCK = (
    f"SELECT pg_advisory_lock_shared({_SERVER_CLASS}, %(token)s), pg_try_advisory_lock_shared({_LEGACY_SERVER_LOCK}) "
    f"WHERE NOT EXISTS (SELECT FROM {_TOKEN_LOCKS} AND objid::bigint <> %(token)s)"
)
_SELECT_LEGACY_SERVERS = (
    f"SELECT pid FROM {_ADVISORY_LOCKS} AND objsubid = 1 AND "
    f"((classid::bigint << 32) | objid::bigint) = {_LEGACY_SERVER_LOCK} EXCEPT SELECT pid FROM {_TOKEN_LOCKS}"
)
# psycopg also raises OperationalError for these SQLSTATE classes, which the statement causes. Class 54 holds the
# program limits, such as the size of an index entry.
_STATEMENT_ERROR_CLASSES = ("26", "27", "2F", "38", "39", "3B", "54")
# Data exceptions, constraint violations, invalid statements and program limits.
_DATA_ERROR_CLASSES = ("22", "23", "42", "54")


class _ServerLockTakenError(psycopg.OperationalError):
    """Another server holds the server lock. A write treats that as an outage."""


class _ConnectionPool:
    """Runs transactions in up to `size` threads, and opens a connection only when all others are in use."""

    def __init__(self, size: int, connect: Callable[[], PipelineCursor]) -> None:
        self._executor = ThreadPoolExecutor(size, thread_name_prefix="postgres")
        self._connect = connect
        self._open: set[PipelineCursor] = set()
        self._idle: list[PipelineCursor] = []
        self._waiter_count = 0
        self._changed = threading.Condition()

    async def run(self, transaction: Callable[[PipelineCursor], T]) -> T:
        """`transaction` must leave its connection idle, unless it raises a `psycopg.Error`."""
        return await asyncio.get_running_loop().run_in_executor(self._executor, self._run_in_thread, transaction)

    def close(self) -> None:
        self._executor.shutdown()
        self._close_idle()

    def _run_in_thread(self, transaction: Callable[[PipelineCursor], T]) -> T:
        cursor, is_reused = self._acquire()
        cursor.is_committing = False
        try:
            if not is_reused or cursor.is_reusable():
                return transaction(cursor)
            cursor.connection.close()
        except psycopg.Error as error:
            cursor.connection.close()
            if not isinstance(error, PostgresBackend.outage_errors):
                raise
            # After a failover or a network partition, the other connections are probably broken too.
            self._close_idle()
            if not is_reused or cursor.is_committing:
                raise
        finally:
            with self._changed:
                self._open.remove(cursor) if cursor.connection.closed else self._idle.append(cursor)
                self._changed.notify_all()
        return self._run_in_thread(transaction)

    def _acquire(self) -> tuple[PipelineCursor, bool]:
        """Returns a cursor, and whether it was used before."""
        with self._changed:
            if self._idle and not self._waiter_count:
                return self._idle.pop(), True
        try:
            cursor = self._connect()
        except psycopg.OperationalError:
            # PostgreSQL may be at its connection limit, and then the open connections still work.
            with self._changed:
                self._waiter_count += 1
                self._changed.wait_for(lambda: self._idle or not self._open, _CONNECTION_WAIT_SECONDS)
                self._waiter_count -= 1
                if not self._idle:
                    raise
                return self._idle.pop(), True
        with self._changed:
            self._open.add(cursor)
        return cursor, False

    def _close_idle(self) -> None:
        with self._changed:
            while self._idle:
                self._open.remove(cursor := self._idle.pop())
                cursor.connection.close()


class PostgresBackend:
    """Implements `Backend` with separate connection pools for reads and writes."""

    dialect = psycopg_dialect(paramstyle="pyformat")  # type: ignore[no-untyped-call]
    # After a failover, the old primary may continue as a replica.
    outage_errors = (psycopg.OperationalError, errors.IdleInTransactionSessionTimeout, errors.ReadOnlySqlTransaction)
    has_concurrent_writers = True

    def __init__(self, url: str) -> None:
        self.url = url
        self._readers = _ConnectionPool(_READER_COUNT, lambda: self._open_cursor(is_writer=False))
        self._writers = _ConnectionPool(_WRITER_COUNT, lambda: self._open_cursor(is_writer=True))
        self._reserved_writer = _ConnectionPool(1, lambda: self._open_cursor(is_writer=True))
        self._server_token: int | None = None
        # Holds the server lock even while no writer is connected.
        self._lock_connection: psycopg.Connection[Any] | None = None

    def is_outage(self, error: Exception) -> bool:
        return isinstance(error, self.outage_errors) and not (error.sqlstate or "").startswith(_STATEMENT_ERROR_CLASSES)

    def is_data_error(self, error: Exception) -> bool:
        return isinstance(error, psycopg.Error) and (error.sqlstate or "").startswith(_DATA_ERROR_CLASSES)

    async def read(self, body: Callable[[Cursor], T], *, is_large: bool = False) -> T:
        def run_read(cursor: PipelineCursor) -> T:
            try:
                return body(cursor)
            finally:
                # After an error in the connection this fails too, and the first error is the informative one.
                with contextlib.suppress(psycopg.OperationalError):
                    cursor.end_read()

        return await self._readers.run(run_read)

    async def write(
        self,
        body: Callable[[Cursor], T],
        before_commit: Callable[[], None],
        after_commit: Callable[[], None],
        *,
        is_large: bool = False,
        is_urgent: bool = False,
    ) -> T:
        def run_write(cursor: PipelineCursor) -> T:
            cursor.execute(_BEGIN_WRITE)
            try:
                result = body(cursor)
                before_commit()
            except Exception as error:
                if not isinstance(error, psycopg.Error):
                    cursor.execute("ROLLBACK")
                    cursor.wait_for_responses()
                raise
            cursor.execute("COMMIT")
            cursor.is_committing, commit_response = True, cursor.last_response
            try:
                after_commit()
                cursor.wait_for_responses()
            except psycopg.Error:
                if not commit_response:
                    raise
                cursor.connection.close()
            return result

        pool = self._reserved_writer if is_urgent else self._writers
        for _ in range(_MAX_DEADLOCK_RETRIES):
            with contextlib.suppress(errors.DeadlockDetected):
                return await pool.run(run_write)
        return await pool.run(run_write)

    async def reclaim_space(self) -> bool:
        def vacuum() -> None:
            with self._connect() as connection:
                connection.execute("VACUUM events, checkpoints")

        await asyncio.to_thread(vacuum)
        return True

    def get_revision(self) -> str | None:
        with self._connect() as connection:
            if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
                message = f"The database of [store] url has the encoding {encoding}. Create one with UTF8."
                raise InvalidInputError("invalid_config", message)
            [(has_schema,)] = connection.execute("SELECT to_regclass('alembic_version')")
            return (
                connection.execute("SELECT version_num FROM alembic_version").fetchall()[0][0] if has_schema else None
            )

    @contextlib.contextmanager
    def open_connection(self, *, writing: bool) -> Iterator[Connection]:
        engine = create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(self.url), poolclass=NullPool)
        with engine.begin() as connection:
            connection.exec_driver_sql(
                f"SELECT pg_advisory_xact_lock({GLOBAL_LOCK})" if writing else f"SET TRANSACTION {_SNAPSHOT}"
            )
            yield connection

    def acquire_server_lock(self, *, shared: bool) -> bool:
        if self._server_token is None:
            with self._connect() as connection:
                if connection.execute(_SELECT_LEGACY_SERVERS).fetchall():
                    return False
            self._server_token = 0 if shared else 1 + secrets.randbelow(2**31 - 1)
        if self._lock_connection:
            with contextlib.suppress(*self.outage_errors):
                self._lock_connection.execute("SELECT 1")
                return True
            self._lock_connection.close()
        try:
            self._lock_connection = self._connect(_CONFIGURE_WRITER, self._server_token)
        except _ServerLockTakenError:
            return False
        return True

    def close(self) -> None:
        self._readers.close()
        self._writers.close()
        self._reserved_writer.close()
        if self._lock_connection:
            self._lock_connection.close()

    def _open_cursor(self, *, is_writer: bool) -> PipelineCursor:
        # Each writer holds the server lock, so that nothing is ever written without it.
        connection = (
            self._connect(_CONFIGURE_WRITER, self._server_token) if is_writer else self._connect(_CONFIGURE_READER)
        )
        return PipelineCursor(connection, is_writer=is_writer)

    def _connect(self, settings: str = "", server_token: int | None = None) -> psycopg.Connection[Any]:
        connection = psycopg.connect(make_conninfo("", **_TIMEOUTS | conninfo_to_dict(self.url)), autocommit=True)
        try:
            connection.execute(f"{_SET_KEEPALIVES}; {settings}")
            if server_token is not None:
                connection.execute(f"BEGIN; SELECT pg_advisory_xact_lock({_ADMISSION_LOCK})")
                if not any(is_locked for _, is_locked in connection.execute(_TAKE_TOKEN_LOCK, {"token": server_token})):
                    raise _ServerLockTakenError("another server is using this store")
                connection.commit()
        except BaseException:
            connection.close()
            raise
        return connection
