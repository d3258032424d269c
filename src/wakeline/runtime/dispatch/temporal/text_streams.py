"""Carries model text from a worker to every server. It is masked before it is sent, and is never stored."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Iterator
from typing import Literal

import msgspec

from wakeline.core.errors import UnavailableError
from wakeline.core.notifications import Notification, NotificationBus
from wakeline.core.records import ExecutionIds
from wakeline.db.database import Database
from wakeline.db.notifications import send_notifications
from wakeline.runtime.text_streams import TextStream, TextStreamRegistry
from wakeline.storage import cluster

_SEND_INTERVAL_SECONDS = 0.03
# This many characters fit in one notification, even if each is escaped.
_FRAGMENT_CHARS = 1000
_ECHO_TIMEOUT_SECONDS = 1

StreamState = Literal["open", "complete", "void"]


class TextFragment(msgspec.Struct, array_like=True):
    """The `text` at `offset` of a worker's stream number `stream`. The state `void` retracts the stream."""

    stream: int
    attempt: int
    execution: ExecutionIds
    node: str | None
    after_seq: int
    offset: int
    text: str
    state: StreamState


class StreamBroadcaster(TextStreamRegistry):
    """A worker's streams. A stream's last fragment is committed before the event that ends it."""

    def __init__(self, db: Database) -> None:
        super().__init__()
        self._db = db
        self._numbers = itertools.count()
        # Each open stream's number, and how much of it has been sent.
        self._sent: dict[TextStream, tuple[int, int]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def write_chunk(self, stream: TextStream, chunk: str) -> None:
        stream.write(chunk)
        if stream not in self._sent:
            self._sent[stream] = next(self._numbers), 0
            stream.request_position()
        self._timer = self._timer or asyncio.get_running_loop().call_later(_SEND_INTERVAL_SECONDS, self._send_all)

    def end_stream(self, stream: TextStream, *, is_complete: bool) -> None:
        stream.close(is_complete=is_complete)
        self._send_stream(stream, "complete" if is_complete else "void")
        del self._sent[stream]

    def resend_all(self) -> None:
        """Sends the open streams from their start, for a server that has just connected."""
        self._sent = {stream: (number, 0) for stream, (number, _) in self._sent.items()}
        self._send_all()

    def _send_all(self) -> None:
        self._timer = None
        for stream in self._sent:
            self._send_stream(stream, "open")

    def _send_stream(self, stream: TextStream, state: StreamState) -> None:
        number, offset = self._sent[stream]
        text = stream.read(offset)
        self._sent[stream] = number, offset + len(text)

        def build_notifications() -> Iterator[Notification]:
            # This runs in commit order, after the write that sets `after_seq`.
            if stream.after_seq is not None:
                for start in range(0, len(text) or 1, _FRAGMENT_CHARS):
                    end = start + _FRAGMENT_CHARS
                    fragment = TextFragment(
                        *(number, stream.attempt, stream.execution, stream.node, stream.after_seq),
                        *(offset + start, text[start:end], state if end >= len(text) else "open"),
                    )
                    yield Notification("text", msgspec.json.encode(fragment).decode())

        if text or state != "open":
            self._db.write_best_effort(cluster.publish_notifications, stream.execution.id, build_notifications)


class StreamMirror(TextStreamRegistry):
    """A server's copies of the workers' streams."""

    def __init__(self, db: Database, bus: NotificationBus) -> None:
        super().__init__()
        self._db = db
        self._bus = bus
        self._copies: dict[str, dict[tuple[int, int], TextStream]] = {}

    def add_fragment(self, message: str) -> None:
        fragment = msgspec.json.decode(message, type=TextFragment)
        execution_id, key = fragment.execution.id, (fragment.attempt, fragment.stream)
        copy = self._copies.get(execution_id, {}).get(key)
        if copy is None:
            if fragment.offset:
                return
            copy = self._copies.setdefault(execution_id, {})[key] = TextStream(
                fragment.execution, fragment.attempt, fragment.node
            )
            copy.after_seq = fragment.after_seq
        if fragment.offset <= copy.written_chars:
            self.write_chunk(copy, fragment.text[copy.written_chars - fragment.offset :])
        if fragment.state != "open":
            self.end_stream(self._copies[execution_id].pop(key), is_complete=fragment.state == "complete")

    def discard_streams(self, execution_id: str) -> None:
        """Ends the copies of an attempt that is over, and that may have died in the middle of a stream."""
        for copy in self._copies.pop(execution_id, {}).values():
            self.end_stream(copy, is_complete=False)

    def request_resend(self) -> None:
        """Discards all copies, which may have gaps, and asks the workers for their open streams."""
        for execution_id in list(self._copies):
            self.discard_streams(execution_id)
        self._db.write_best_effort(cluster.publish_notifications, "listening", lambda: [Notification("listening", "")])

    async def wait_until_current(self) -> None:
        """Returns when this server has received the text of every event that it has read so far.

        It sends itself a notification and waits for it, since notifications arrive in commit order.
        """
        echo = Notification("echo", secrets.token_hex(8))
        with self._bus.watch(echo) as received, contextlib.suppress(UnavailableError, TimeoutError):
            await self._db.read(send_notifications, [echo], sender="")
            await asyncio.wait_for(received.wait(), _ECHO_TIMEOUT_SECONDS)
