"""The only path from running work to the event store. It redacts each event as it is emitted."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ParamSpec, TypeVar

import msgspec

from wakeline.core.backoff import retry_on_outage
from wakeline.core.errors import UnavailableError
from wakeline.core.events import Event, ModelResponded, RawEvent, RedactedEvent
from wakeline.core.limits import LARGE_VALUE_BYTES, MIB
from wakeline.core.records import Execution
from wakeline.core.time import now_ms
from wakeline.db.database import Database
from wakeline.projections.events import ends_text_stream
from wakeline.redaction.learning import LearnedSecrets
from wakeline.redaction.logs import current_learned_secrets
from wakeline.redaction.redactor import Redactor
from wakeline.runtime.text_streams import TextStream, TextStreamRegistry
from wakeline.storage import attempts, encrypted_values
from wakeline.storage.attempts import AttemptOperation, AttemptSupersededError, Batch

P = ParamSpec("P")
T = TypeVar("T")
# Queues one write each time it is called.
_Write = Callable[[], asyncio.Future[T]]

# Events that nobody waits for or watches are buffered this long, so that a quick series of steps shares one write.
_LINGER_SECONDS = 0.02
_MAX_BUFFERED_EVENTS, _MAX_BUFFERED_BYTES = 256, 8 * MIB


class Recorder:
    """Buffers one attempt's events and checkpoints, and writes them as numbered batches.

    After a write fails it writes nothing more, and the next attempt continues from what is stored.
    """

    def __init__(self, db: Database, redactor: Redactor, streams: TextStreamRegistry, execution: Execution) -> None:
        self.redactor = redactor
        self._db = db
        self._streams = streams
        self._execution = execution
        self._learned = LearnedSecrets()
        self._events: list[RedactedEvent] = []
        self._checkpoints: dict[str, bytes] = {}
        self._uncommitted_bytes = 0
        self._writer = _OrderedWriter()
        self._batch_number = 0
        self._last_write: asyncio.Future[Any] | None = None
        self._flush_timer: asyncio.TimerHandle | None = None
        self._failure: BaseException | None = None
        self._on_failure: Callable[[], None] | None = None
        self._streams_by_node: dict[str | None, TextStream] = {}
        self._is_streaming = execution.policy.redaction != "strict"

    @property
    def is_backlogged(self) -> bool:
        return len(self._events) >= _MAX_BUFFERED_EVENTS or self._uncommitted_bytes >= _MAX_BUFFERED_BYTES

    async def load_learned_secrets(self) -> None:
        """Must be awaited before the first event with a payload, in the task that runs the attempt."""
        scope_id = encrypted_values.get_scope_id(self._execution)
        self._learned = LearnedSecrets(await self._db.read(encrypted_values.read_learned_secrets, scope_id))
        self.redactor = self.redactor.with_learning(self._learned)
        current_learned_secrets.set(self._learned)

    def redact_event(self, event: Event, node: str | None = None) -> RedactedEvent:
        """Timestamps and redacts `event`. Every event passes here, so this also ends the text stream of `node`."""
        if node in self._streams_by_node and ends_text_stream(event):
            is_complete = isinstance(event, ModelResponded) and event.text is not None
            self._streams.end_stream(self._streams_by_node.pop(node), is_complete=is_complete)
        return self.redactor.redact_event(RawEvent(event, now_ms(), node), self._execution.policy)

    def emit(self, event: Event, node: str | None = None) -> None:
        self._events.append(self.redact_event(event, node))
        self._schedule_flush()

    def stream_text(self, chunk: str, node: str | None = None) -> None:
        if not self._is_streaming:
            return
        if node not in self._streams_by_node:
            execution = self._execution
            masker = self.redactor.create_stream_masker(execution.policy.redaction)
            self._streams_by_node[node] = TextStream(
                execution.ids, execution.lease.attempt, node, masker, self._record_stream_position
            )
        self._streams.write_chunk(self._streams_by_node[node], chunk)

    def save_checkpoint(self, name: str, value: object) -> None:
        self._checkpoints[name] = msgspec.json.encode(value)
        self._uncommitted_bytes += len(self._checkpoints[name])
        self._schedule_flush()

    async def commit(self) -> None:
        """Returns once everything recorded so far is durable."""
        self.flush()
        if self._last_write:
            await self._wait_for_write(self._last_write)
        self._uncommitted_bytes = 0
        self.raise_if_failed()

    async def commit_with(self, operation: AttemptOperation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs the storage `operation` in one fenced transaction with everything recorded so far."""
        result: T = await self._wait_for_write(self._write_batch(operation, *args, **kwargs))
        return result

    def flush(self) -> None:
        if self._events or self._checkpoints:
            self._write_batch(attempts.noop_operation)

    def flush_soon(self) -> None:
        """Flushes when the current task next awaits, so that what it records until then is committed together."""
        asyncio.get_running_loop().call_soon(self.flush)

    def fail(self, cause: BaseException) -> None:
        if not self._failure:
            self._failure = cause
            if self._on_failure:
                self._on_failure()

    def raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure

    @contextlib.contextmanager
    def notify_on_failure(self, callback: Callable[[], None]) -> Iterator[None]:
        self._on_failure = callback
        try:
            yield
        finally:
            self._on_failure = None

    def close(self) -> None:
        """Ends the attempt's text streams. Events that are emitted after this are stored as late."""
        self.flush()
        self._writer.close()
        self._is_streaming = False
        while self._streams_by_node:
            self._streams.end_stream(self._streams_by_node.popitem()[1], is_complete=False)

    def _record_stream_position(self, stream: TextStream) -> asyncio.Future[Any]:
        # The callback runs in the transaction, so no reader sees the stream's last event before its position is set.
        return self._write_batch(attempts.read_last_seq, stream.set_position)

    def _schedule_flush(self) -> None:
        delay = 0 if self._streams.is_watched(self._execution.run_id) else _LINGER_SECONDS
        self._flush_timer = self._flush_timer or asyncio.get_running_loop().call_later(delay, self.flush)

    def _write_batch(self, operation: AttemptOperation[..., Any], /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        if self._flush_timer:
            self._flush_timer.cancel()
        self._batch_number += 1
        batch = Batch(
            self._execution, self._batch_number, self._events, self._checkpoints, self._learned.unsaved_values
        )
        self._events, self._checkpoints, self._learned.unsaved_values, self._flush_timer = [], {}, [], None
        if sum(map(len, batch.checkpoints.values())) > LARGE_VALUE_BYTES:
            self._db.expect_large_write()
        self._last_write = self._writer.submit(
            partial(self._db.write, attempts.record_batch, batch, operation, *args, **kwargs)
        )
        self._last_write.add_done_callback(self._on_write_done)
        return self._last_write

    def _on_write_done(self, write: asyncio.Future[Any]) -> None:
        if error := write.exception():
            self.fail(error)

    async def _wait_for_write(self, write: asyncio.Future[T]) -> T:
        await asyncio.wait([write])
        self.raise_if_failed()
        return write.result()


class _OrderedWriter:
    """Resends an attempt's batches in order during a short database outage, which would otherwise end the attempt.

    Storage rejects a batch whose number is not the next, so none can be applied twice.
    """

    def __init__(self) -> None:
        self._pending: deque[tuple[_Write[Any], asyncio.Future[Any]]] = deque()
        self._resend_task: asyncio.Task[None] | None = None
        self._is_closed = False

    def submit(self, write: _Write[T]) -> asyncio.Future[T]:
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        write().add_done_callback(partial(self._on_first_try_done, write, result))
        return result

    def close(self) -> None:
        """Discards the pending batches, as a crash would."""
        self._is_closed = True
        if self._resend_task:
            self._resend_task.cancel()
        while self._pending:
            self._pending.popleft()[1].set_exception(AttemptSupersededError())

    def _on_first_try_done(self, write: _Write[T], result: asyncio.Future[T], first_try: asyncio.Future[T]) -> None:
        if (error := first_try.exception()) is None:
            result.set_result(first_try.result())
        elif self._pending:
            self._pending.append((write, result))
        elif not self._is_closed and isinstance(error, UnavailableError):
            self._pending.append((write, result))
            self._resend_task = asyncio.create_task(self._resend_pending(error))
        else:
            result.set_exception(error)

    async def _resend_pending(self, outage: UnavailableError) -> None:
        try:
            while self._pending:
                write, result = self._pending[0]
                result.set_result(await retry_on_outage(write))
                self._pending.popleft()
        except Exception as error:
            # A rejected batch number may mean that the first try was committed. A new attempt reads what is stored.
            self._pending.popleft()[1].set_exception(outage if isinstance(error, AttemptSupersededError) else error)
            self._resend_task = None
            self.close()
