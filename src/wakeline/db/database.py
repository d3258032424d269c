"""Transactions and the mapping of rows to records.

An operation is a function whose first parameter is a `Transaction`. `Database.read` runs one on a snapshot, and
`Database.write` queues one in a lane, whose queued operations are committed as a group. SQLite has one lane. On
PostgreSQL an operation excludes all other writes of all processes, unless it declares a `WriteScope`.
"""

import asyncio
import functools
import hashlib
import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Protocol, TypeVar

import msgspec
from msgspec.structs import asdict, replace
from sqlalchemy import Boolean, ClauseElement, Connection, Dialect, FromClause, Select, Table, bindparam, select, text

from wakeline.core.errors import UnavailableError
from wakeline.core.notifications import Notification, Topic
from wakeline.crypto.encryption import Encryptor

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R", bound=msgspec.Struct)
F = TypeVar("F", bound=Callable[..., Any])

log = logging.getLogger(__name__)

# On SQLite a group's statements run on the event loop, so this bounds how long one group blocks it.
_MAX_GROUP_SIZE = 128
# PostgreSQL's lock table is small, so a group with more keys than this takes the global lock instead.
_MAX_LOCK_KEYS = 200

# An advisory lock. An operation with a `WriteScope` shares it, and any other write takes it exclusively.
GLOBAL_LOCK = 0x57414B45_01
_SHARE_GLOBAL_LOCK = text(f"SELECT pg_advisory_xact_lock_shared({GLOBAL_LOCK})")
_PING = text("SELECT 1")
_TAKE_LOCKS = text("SELECT pg_advisory_xact_lock(id) FROM unnest(CAST(:ids AS bigint[])) AS id")


class WriteScope(NamedTuple):
    """Lets an operation run concurrently with the operations of other lanes that have none of its `lock_keys`.

    The keys must cover everything that it checks and then acts on. A process applies the operations of one `lane` in
    call order. With `is_barrier`, the operation also waits for all earlier writes of its process. With
    `is_urgent` it has a reserved connection, so writes that are blocked on other keys cannot delay it.
    If `lock_keys` is None, it takes `GLOBAL_LOCK` exclusively.
    """

    lane: str
    lock_keys: Collection[str] | None
    is_barrier: bool = False
    is_urgent: bool = False


_EXCLUSIVE_SCOPE = WriteScope("", None, is_barrier=True)


def write_scope(scope: WriteScope | Callable[..., WriteScope]) -> Callable[[F], F]:
    """Decorates an operation with its scope, or with a function that computes it from the arguments after `tx`."""

    def decorate(operation: F) -> F:
        operation.__dict__["get_scope"] = scope if callable(scope) else lambda *_, **__: scope
        return operation

    return decorate


class Cursor(Protocol):
    """The part of a DB-API cursor that `Transaction` uses."""

    @property
    def rowcount(self) -> int: ...
    def execute(self, sql: Any, parameters: Any = ..., /) -> object: ...
    def executemany(self, sql: Any, parameters: Any, /) -> object: ...
    def fetchall(self) -> Sequence[Any]: ...


class Backend(Protocol):
    """The database-specific interface, implemented for SQLite and for PostgreSQL."""

    has_concurrent_writers: bool

    @property
    def dialect(self) -> Dialect: ...

    @property
    def outage_errors(self) -> tuple[type[Exception], ...]:
        """The driver's exception classes that may indicate an outage."""

    def is_outage(self, error: Exception) -> bool:
        """Whether `error` is transient, such as a full disk or a lost connection, and not caused by the statement."""

    def is_data_error(self, error: Exception) -> bool:
        """Whether the database rejected a statement or a value, so that the transaction has not committed."""

    async def read(self, body: Callable[[Cursor], T], *, is_large: bool = False) -> T:
        """Runs `body` on a snapshot. With `is_large`, it never runs on the event loop."""

    async def write(
        self,
        body: Callable[[Cursor], T],
        before_commit: Callable[[], None],
        after_commit: Callable[[], None],
        *,
        is_large: bool = False,
        is_urgent: bool = False,
    ) -> T:
        """Runs `body` and `before_commit` in one transaction, perhaps more than once, and returns when it is durable.

        Statements that `after_commit` executes run after the commit, and may be lost. Neither hook runs on the event
        loop, nor does `body` with `is_large`. For `is_urgent`, see `WriteScope`.
        """

    async def reclaim_space(self) -> bool:
        """Frees unused disk space without blocking other work. Returns False if a reader kept it from finishing."""

    def get_revision(self) -> str | None:
        """Returns the revision of the schema, or None if the database is empty."""

    def open_connection(self, *, writing: bool) -> AbstractContextManager[Connection]:
        """Opens one long transaction on a separate connection, for migrations and backups."""

    def acquire_server_lock(self, *, shared: bool) -> bool:
        """Takes the server lock, or takes it again if it was lost. Returns False if another server has it.

        Only the processes of a cluster take it as `shared`.
        """

    def close(self) -> None: ...


@functools.cache
def _compile_statement(statement: ClauseElement, dialect: Dialect) -> tuple[str, dict[str, Any]]:
    compiled = statement.compile(dialect=dialect)
    return str(compiled), {name: value for name, value in (compiled.params or {}).items() if value is not None}


class Transaction:
    """Runs SQLAlchemy Core statements directly on the driver.

    Each statement is compiled once and cached for the life of the process, so it must be a constant or be cached too.
    """

    def __init__(self, cursor: Cursor, dialect: Dialect, encryptor: Encryptor) -> None:
        self.cursor = cursor
        self.dialect = dialect
        self.encryptor = encryptor
        self.has_webhook = False
        self.has_otlp_export = False
        self.notifications: list[Notification] = []
        # Pairs of an event id and its words. They are written to the search index last, in one statement.
        self.pending_search_rows: list[tuple[int, str]] = []
        # Rows to add to the usage totals. They are written last, so that those contended rows are locked only briefly.
        self.pending_usage_rows: list[dict[str, Any]] = []

    def execute(self, statement: ClauseElement, /, **parameters: Any) -> None:
        """On PostgreSQL this does not wait: the statement is sent, and its error raised, when a result is needed."""
        sql, constants = _compile_statement(statement, self.dialect)
        self.cursor.execute(sql, constants | parameters)

    def count_changes(self, statement: ClauseElement, /, **parameters: Any) -> int:
        """Executes `statement`, and returns the number of rows that it changed."""
        self.execute(statement, **parameters)
        return self.cursor.rowcount

    def execute_many(self, statement: ClauseElement, rows: Sequence[dict[str, Any]]) -> None:
        self.cursor.executemany(_compile_statement(statement, self.dialect)[0], rows)

    def fetch_rows(self, statement: ClauseElement, /, **parameters: Any) -> list[Any]:
        self.execute(statement, **parameters)
        return list(self.cursor.fetchall())

    def fetch_later(self, statement: ClauseElement, /, **parameters: Any) -> Callable[[], list[Any]]:
        """Executes `statement`, and returns a function for its rows, so that it shares the next fetch's round trip."""
        self.execute(statement, **parameters)
        return self.cursor.fetch_later() if hasattr(self.cursor, "fetch_later") else list(self.cursor.fetchall()).copy

    def fetch_column(self, statement: ClauseElement, /, **parameters: Any) -> list[Any]:
        """Returns the first value of each row."""
        return [row[0] for row in self.fetch_rows(statement, **parameters)]

    def fetch_value(self, statement: ClauseElement, /, **parameters: Any) -> Any:
        """Returns the first value of the first row, or None if there is no row."""
        rows = self.fetch_rows(statement, **parameters)
        return rows[0][0] if rows else None

    def delete_rows(self, table: Table, /, **filters: Any) -> None:
        """Deletes the rows of `table` whose columns equal `filters`."""
        self.execute(_build_delete(table, tuple(filters)), **filters)

    def acquire_locks(self, *keys: str) -> None:
        """Locks `keys` until the transaction ends, for keys that a `WriteScope` cannot know before the first read."""
        if keys and self.dialect.name == "postgresql":
            ids = (int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], signed=True) for key in keys)
            # Sorted, so that two transactions take their common keys in the same order.
            self.execute(_TAKE_LOCKS, ids=sorted(ids))

    def publish_notification(self, topic: Topic, subject: str) -> None:
        """Queues a notification, which is delivered after the commit."""
        self.notifications.append(Notification(topic, subject))


def _build_conditions(table: Table, names: Iterable[str]) -> list[Any]:
    return [table.c[name] == bindparam(name) for name in names]


@functools.cache
def _build_delete(table: Table, names: tuple[str, ...]) -> ClauseElement:
    return table.delete().where(*_build_conditions(table, names))


class RecordTable(Generic[R]):
    """Maps the rows of `table` to records, encoding the columns that the schema marks as JSON or encrypted.

    A record with an encrypted column must have the primary key as its first field. `parts` maps the record's last
    fields, in order, to tables with the same primary key. Reads join them, and a part whose row is missing has its
    defaults. Writes go to one table at a time.
    """

    def __init__(self, table: Table, record_type: type[R], **parts: "RecordTable[Any]") -> None:
        fields = [field for field in msgspec.structs.fields(record_type) if field.name not in parts]
        columns = [table.c[field.name] for field in fields]
        self._table = table
        self._record_type = record_type
        self._parts = parts
        self._names: list[str] = [field.name for field in fields]
        self._key = next(iter(table.primary_key))
        self._codecs = [
            (index, field.name, codec == "encrypted", msgspec.json.Decoder(field.type).decode)
            for index, field in enumerate(fields)
            if (codec := columns[index].info.get("codec"))
        ]
        # SQLite returns these as 0 and 1.
        self._boolean_indexes = [index for index, column in enumerate(columns) if isinstance(column.type, Boolean)]
        self._insert = table.insert().inline()
        self._get_select = functools.cache(lambda names: self.select.where(*_build_conditions(table, names)))
        self._get_update = functools.cache(self._build_update)

        source: FromClause = table
        for part in parts.values():
            source = source.outerjoin(part._table, part._key == self._key)
            columns += [part._key, *(part._table.c[name] for name in part._names)]
        self.select: Select[Any] = select(*columns).select_from(source)

    def fetch_all(self, tx: Transaction, statement: ClauseElement, /, **parameters: Any) -> list[R]:
        """Runs `statement`, which must be built on `self.select`."""
        return [self._decode_row(tx, row) for row in tx.fetch_rows(statement, **parameters)]

    def fetch_first(self, tx: Transaction, statement: ClauseElement, /, **parameters: Any) -> R | None:
        rows = tx.fetch_rows(statement, **parameters)
        return self._decode_row(tx, rows[0]) if rows else None

    def fetch_first_later(
        self, tx: Transaction, statement: ClauseElement, /, **parameters: Any
    ) -> Callable[[], R | None]:
        get_rows = tx.fetch_later(statement, **parameters)
        return lambda: self._decode_row(tx, rows[0]) if (rows := get_rows()) else None

    def find_all(self, tx: Transaction, /, **filters: Any) -> list[R]:
        """Returns the records whose columns equal `filters`."""
        return self.fetch_all(tx, self._get_select(tuple(filters)), **filters)

    def find_one(self, tx: Transaction, /, **filters: Any) -> R | None:
        return self.fetch_first(tx, self._get_select(tuple(filters)), **filters)

    def insert(self, tx: Transaction, record: R, /, **other_columns: Any) -> R:
        tx.execute(self._insert, **self._encode_values(tx, asdict(record) | other_columns))
        return record

    def insert_all(self, tx: Transaction, records: Iterable[R]) -> None:
        tx.execute_many(self._insert, [self._encode_values(tx, asdict(record)) for record in records])

    def update(self, tx: Transaction, record: R, /, **changes: Any) -> R:
        """Writes `changes` to the row of `record`, and returns a copy of `record` with them."""
        self.update_row(tx, getattr(record, self._key.key), **changes)
        return replace(record, **changes)

    def update_part(self, tx: Transaction, record: R, field: str, /, **changes: Any) -> R:
        """Like `update`, for the part that is in `field`."""
        self._parts[field].update_row(tx, getattr(record, self._key.key), **changes)
        return replace(record, **{field: replace(getattr(record, field), **changes)})

    def update_row(self, tx: Transaction, key: str, /, **changes: Any) -> None:
        tx.execute(self._get_update(tuple(changes)), **self._encode_values(tx, {self._key.key: key, **changes}))

    def _build_update(self, names: tuple[str, ...]) -> ClauseElement:
        statement = self._table.update().where(self._key == bindparam(self._key.key))
        return statement.values({name: bindparam(name) for name in names})

    def _decode_row(self, tx: Transaction, row: Sequence[Any], start: int = 0) -> R:
        end = start + len(self._names)
        values = list(row[start:end])
        for index in self._boolean_indexes:
            values[index] = bool(values[index])
        for index, name, is_encrypted, decode in self._codecs:
            if (data := values[index]) is not None:
                if is_encrypted:
                    data = tx.encryptor.decrypt(data, self._build_associated_data(name, values[0]))
                values[index] = decode(data)
        for part in self._parts.values():
            values.append(part._default if row[end] is None else part._decode_row(tx, row, end + 1))
            end += 1 + len(part._names)
        return self._record_type(*values)

    @functools.cached_property
    def _default(self) -> R:
        return self._record_type()

    def _encode_values(self, tx: Transaction, values: dict[str, Any]) -> dict[str, Any]:
        for _, name, is_encrypted, _ in self._codecs:
            if values.get(name) is not None:
                data = msgspec.json.encode(values[name])
                if is_encrypted:
                    values[name] = tx.encryptor.encrypt(data, self._build_associated_data(name, values[self._key.key]))
                else:
                    values[name] = data.decode()
        return values

    def _build_associated_data(self, name: str, key: str) -> str:
        """Binds a ciphertext to its cell. Stored data depends on this format, and on the table's and column's names."""
        return f"{self._table.name}.{self._table.c[name].name}:{key}"


class _Write(NamedTuple):
    number: int
    operation: Callable[[Transaction], Any]
    scope: WriteScope
    is_large: bool
    future: asyncio.Future[Any]


class Database:
    """Runs operations on `backend`, and raises `UnavailableError` for its outages.

    The hooks `before_commit` and `after_commit` run for each write transaction. `on_commit` then receives each
    distinct notification. `has_webhook` and `has_otlp_export` tell operations to fill the outbox and the export queue.
    """

    def __init__(
        self,
        backend: Backend,
        encryptor: Encryptor,
        *,
        before_commit: Sequence[Callable[[Transaction], None]],
        after_commit: Sequence[Callable[[Transaction], None]],
        on_commit: Callable[[Notification], None],
        has_webhook: bool,
        has_otlp_export: bool,
    ) -> None:
        self.backend = backend
        self.encryptor = encryptor
        self._before_commit = before_commit
        self._after_commit = after_commit
        self._on_commit = on_commit
        self._has_webhook = has_webhook
        self._has_otlp_export = has_otlp_export
        # Each lane's uncommitted writes, oldest first. An empty lane is removed.
        self._lanes: dict[str, list[_Write]] = {}
        self._lane_tasks: set[asyncio.Task[None]] = set()
        self._write_numbers = itertools.count()
        self._group_committed = asyncio.Event()
        self._is_next_write_large = False

    async def read(self, query: Callable[Concatenate[Transaction, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs `query` on a snapshot."""
        return await self._read(lambda tx: query(tx, *args, **kwargs), is_large=False)

    async def read_large(
        self, query: Callable[Concatenate[Transaction, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Like `read`, for a query that returns megabytes and would block the event loop."""
        return await self._read(lambda tx: query(tx, *args, **kwargs), is_large=True)

    def write(
        self, operation: Callable[Concatenate[Transaction, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        """Queues `operation`, which applies atomically even if the future is never awaited, and may be run again.

        It follows the earlier writes of its lane, or all earlier writes if it has no `WriteScope`.
        """
        get_scope = getattr(operation, "get_scope", None) if self.backend.has_concurrent_writers else None
        scope: WriteScope = get_scope(*args, **kwargs) if get_scope else _EXCLUSIVE_SCOPE
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        if scope.lane not in self._lanes:
            self._lanes[scope.lane] = []
            self._lane_tasks.add(task := asyncio.create_task(self._drain_lane(scope.lane)))
            task.add_done_callback(self._lane_tasks.discard)
        is_large, self._is_next_write_large = self._is_next_write_large, False
        self._lanes[scope.lane].append(
            _Write(next(self._write_numbers), lambda tx: operation(tx, *args, **kwargs), scope, is_large, future)
        )
        return future

    def write_best_effort(
        self, operation: Callable[Concatenate[Transaction, P], object], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Like `write`, but discards the result and any error."""
        self.write(operation, *args, **kwargs).cancel()

    def expect_large_write(self) -> None:
        """Keeps the next `write`, which must follow with no `await` in between, off the event loop."""
        self._is_next_write_large = True

    async def check_connection(self) -> None:
        """Raises `UnavailableError` unless the database answers a query."""
        await self.read(Transaction.fetch_value, _PING)

    async def reclaim_space(self) -> bool:
        """See `Backend.reclaim_space`."""
        try:
            return await self.backend.reclaim_space()
        except self.backend.outage_errors as error:
            raise _to_unavailable_error(error) from error

    async def close(self) -> None:
        while self._lane_tasks:
            await asyncio.wait(self._lane_tasks)
        self.backend.close()

    async def _read(self, query: Callable[[Transaction], T], *, is_large: bool) -> T:
        try:
            return await self.backend.read(lambda cursor: query(self._wrap_cursor(cursor)), is_large=is_large)
        except self.backend.outage_errors as error:
            if not self.backend.is_outage(error):
                raise
            raise _to_unavailable_error(error) from error

    async def _drain_lane(self, name: str) -> None:
        lane = self._lanes[name]
        while lane:
            others = (other[0].number for other in self._lanes.values() if other and other is not lane)
            if not (group := _take_ready_writes(lane, min(others, default=None))):
                await self._group_committed.wait()
                continue
            results, notifications = await self._commit_group(group)
            del lane[: len(group)]
            self._group_committed.set()
            self._group_committed.clear()
            for write, result in zip(group, results, strict=True):
                if not (future := write.future).cancelled():
                    future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)
            for notification in dict.fromkeys(notifications):
                try:
                    self._on_commit(notification)
                except Exception:
                    log.exception("Failed to deliver a notification with topic %s", notification.topic)
        del self._lanes[name]

    async def _commit_group(self, group: list[_Write]) -> tuple[list[Any], list[Notification]]:
        """Returns each operation's result or exception, and the notifications of all."""
        tx: Transaction | None = None
        is_applied = False

        def apply_operations(cursor: Cursor) -> list[Any]:
            nonlocal tx, is_applied
            tx, is_applied = self._wrap_cursor(cursor), False
            tx.has_webhook, tx.has_otlp_export = self._has_webhook, self._has_otlp_export
            if self.backend.has_concurrent_writers:
                _lock_group(tx, group)
            if len(group) == 1:
                results = [group[0].operation(tx)]
            else:
                results = [self._run_in_savepoint(tx, write.operation) for write in group]
            is_applied = True
            return results

        def run_hooks(hooks: Sequence[Callable[[Transaction], None]]) -> None:
            assert tx is not None
            for hook in hooks:
                hook(tx)

        hooks = functools.partial(run_hooks, self._before_commit), functools.partial(run_hooks, self._after_commit)
        try:
            results = await self.backend.write(
                apply_operations,
                *hooks,
                is_large=any(write.is_large for write in group),
                is_urgent=group[0].scope.is_urgent,
            )
        except Exception as error:
            is_operation_error = tx is not None and not is_applied and not self.backend.is_outage(error)
            if not (is_operation_error or self.backend.is_data_error(error)):
                log.error("Database commit failed: %s", error)
                results = [_to_unavailable_error(error) for _ in group]
            elif len(group) == 1:
                return [error], []
            else:
                # The error may surface long after its statement. Committing each operation separately isolates it.
                commits = [await self._commit_group([write]) for write in group]
                return [result for (result,), _ in commits], [item for _, published in commits for item in published]
        # A commit can succeed though its response is lost. Notifications are only hints, so they are always returned.
        return results, tx.notifications if tx else []

    def _run_in_savepoint(self, tx: Transaction, operation: Callable[[Transaction], Any]) -> Any:
        """Returns the result of `operation`, or rolls back only that operation and returns its exception."""
        buffers: list[list[Any]] = [tx.notifications, tx.pending_search_rows, tx.pending_usage_rows]
        lengths = list(map(len, buffers))
        tx.cursor.execute("SAVEPOINT operation")
        try:
            result = operation(tx)
        except Exception as error:
            if self.backend.is_outage(error):
                raise
            # On PostgreSQL this raises after a failed statement, which may have been an earlier operation's.
            tx.cursor.execute("ROLLBACK TO operation")
            for buffer, length in zip(buffers, lengths, strict=True):
                del buffer[length:]
            result = error
        tx.cursor.execute("RELEASE operation")
        return result

    def _wrap_cursor(self, cursor: Cursor) -> Transaction:
        return Transaction(cursor, self.backend.dialect, self.encryptor)


def _take_ready_writes(lane: list[_Write], oldest_other_number: int | None) -> list[_Write]:
    """Returns the first writes of `lane`, up to a barrier that must wait for an older write of another lane."""

    def is_ready(write: _Write) -> bool:
        return not write.scope.is_barrier or oldest_other_number is None or write.number < oldest_other_number

    return list(itertools.takewhile(is_ready, lane[:_MAX_GROUP_SIZE]))


def _lock_group(tx: Transaction, group: list[_Write]) -> None:
    keys = {key for write in group for key in write.scope.lock_keys or ()}
    if len(keys) > _MAX_LOCK_KEYS or any(write.scope.lock_keys is None for write in group):
        tx.execute(_TAKE_LOCKS, ids=[GLOBAL_LOCK])
    else:
        tx.execute(_SHARE_GLOBAL_LOCK)
        tx.acquire_locks(*keys)


def _to_unavailable_error(error: Exception) -> UnavailableError:
    cause = str(error).partition("\n")[0]
    return UnavailableError("store_unavailable", f"Database unavailable: {cause}. Retry later.")
