"""A PostgreSQL cursor that sends statements in libpq's pipeline mode, and waits only when a result is needed.

psycopg's own pipeline sends each statement immediately, and libpq sends whenever it has buffered 8 KB.
A process that froze after such a send would hold its locks with no timeout running, since the server counts a
transaction as idle only after a Sync message. So libpq is given the commands only together with their Sync.
"""

import functools
import re
import select
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import psycopg
from psycopg import errors, pq
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq.abc import PGresult

_PLACEHOLDER = re.compile(r"%\((\w+)\)s|%%")
# A connection with more prepared statements than this is replaced, to bound the server's memory.
_MAX_PREPARED_STATEMENTS = 1000


@functools.lru_cache(_MAX_PREPARED_STATEMENTS)
def _number_placeholders(sql: str) -> tuple[bytes, list[str]]:
    """Returns `sql` with `$1`, `$2`, … for its named parameters, and the names in that order."""
    names = list(dict.fromkeys(filter(None, _PLACEHOLDER.findall(sql))))
    return _PLACEHOLDER.sub(lambda match: f"${names.index(match[1]) + 1}" if match[1] else "%", sql).encode(), names


class PipelineCursor:
    """Implements `Cursor` on `connection`, which it owns. After an error in PostgreSQL it must be closed.

    A statement's error is raised by the next call that waits, and by every later `execute`. A writer ends each round
    trip with a Sync, inside an explicit transaction. A reader sends none before `end_read`, so its statements share
    one implicit transaction.
    """

    def __init__(self, connection: psycopg.Connection[Any], *, is_writer: bool) -> None:
        self.connection = connection
        self._pgconn = connection.pgconn
        self._is_writer = is_writer
        self._transformer = Transformer(connection)
        self._statement_names: dict[tuple[str, object], bytes] = {}
        self._unsent: list[Callable[[], None]] = []
        # For each command that has no response yet, the list that will receive it.
        self._pending: deque[list[PGresult]] = deque()
        self.last_response: list[PGresult] = []
        self.is_committing = False
        self._error: psycopg.Error | None = None
        self._pgconn.enter_pipeline_mode()

    @property
    def rowcount(self) -> int:
        return self._wait_for_result(self.last_response).command_tuples or 0

    def execute(self, sql: str, parameters: Mapping[str, Any] | None = None, /) -> None:
        if self._error:
            raise self._error
        query, names = _number_placeholders(sql)
        transformer = self._transformer
        values = transformer.dump_sequence([(parameters or {})[name] for name in names], [PyFormat.AUTO] * len(names))
        key = sql, transformer.types
        if (statement_name := self._statement_names.get(key)) is None:
            statement_name = self._statement_names[key] = b"s%d" % len(self._statement_names)
            self._unsent.append(functools.partial(self._pgconn.send_prepare, statement_name, query, transformer.types))
            self._pending.append([])
        self._unsent.append(
            functools.partial(self._pgconn.send_query_prepared, statement_name, values, transformer.formats)
        )
        self.last_response = []
        self._pending.append(self.last_response)

    def executemany(self, sql: str, rows: Iterable[Mapping[str, Any]], /) -> None:
        for parameters in rows:
            self.execute(sql, parameters)

    def fetchall(self) -> list[Any]:
        return self._load_rows(self.last_response)

    def fetch_later(self) -> Callable[[], list[Any]]:
        """Returns a function that fetches the rows of the last statement."""
        return functools.partial(self._load_rows, self.last_response)

    def wait_for_responses(self) -> None:
        """Makes one round trip. Raises the error of the first statement that failed."""
        if self._is_writer:
            self._send_sync()
        else:
            self._send_commands()
            self._pgconn.send_flush_request()
        pgconn, poller = self._pgconn, select.poll()
        while self._pending:
            while (is_sending := pgconn.flush()) or pgconn.is_busy():
                poller.register(pgconn.socket, select.POLLIN | (select.POLLOUT if is_sending else 0))
                poller.poll()
                pgconn.consume_input()
            # None separates the responses of two commands.
            if (result := pgconn.get_result()) is not None:
                if result.status == pq.ExecStatus.FATAL_ERROR:
                    error = errors.error_from_result(result)
                    self._error = error if error.sqlstate else psycopg.OperationalError(str(error))
                    raise self._error
                self._pending.popleft().append(result)

    def end_read(self) -> None:
        """Ends a reader's transaction without waiting. The next round trip collects the response."""
        self._send_sync()

    def is_reusable(self) -> bool:
        """Returns False if the server has closed this idle connection, or it has too many prepared statements."""
        try:
            # The first call may read only the server's last message, and the second then sees the end of the stream.
            self._pgconn.consume_input()
            self._pgconn.consume_input()
        except psycopg.OperationalError:
            return False
        return len(self._statement_names) <= _MAX_PREPARED_STATEMENTS

    def _send_commands(self) -> None:
        commands, self._unsent = self._unsent, []
        for send in commands:
            send()

    def _send_sync(self) -> None:
        self._send_commands()
        self._pgconn.pipeline_sync()
        self._pending.append([])

    def _wait_for_result(self, response: list[PGresult]) -> PGresult:
        if not response:
            self.wait_for_responses()
        return response[0]

    def _load_rows(self, response: list[PGresult]) -> list[Any]:
        result = self._wait_for_result(response)
        self._transformer.set_pgresult(result)
        return self._transformer.load_rows(0, result.ntuples, tuple)
