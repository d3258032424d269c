"""The live frames of one run, read and encoded once for all its subscribers."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from wakeline.core.concurrency import wait_for_event
from wakeline.core.errors import UnavailableError
from wakeline.core.events import AttemptStarted, ExecutionEnded, ModelResponded, StoredEvent
from wakeline.core.notifications import Notification, NotificationBus
from wakeline.core.records import Run
from wakeline.db.database import Database
from wakeline.projections.events import ends_text_stream
from wakeline.projections.live import build_chunk_frame, build_event_frames
from wakeline.runtime.text_streams import TextStream, TextStreamRegistry
from wakeline.storage import events, traces

EVENT_BATCH_SIZE = 100
# A subscriber that falls further behind reads from the event store again, so none needs its own queue.
_MAX_BUFFERED_CHARS = 1024 * 1024
# Notifications are only hints. Without one, the event store is still read this often.
_POLL_SECONDS = 2
# Chunks that arrive within this time share a frame.
_CHUNK_SECONDS = 0.01


class EncodedFrame(NamedTuple):
    """A frame as it is sent. A text chunk has no `seq`."""

    execution_id: str
    text: str
    seq: int | None = None
    is_terminal: bool = False


def encode_frames(batch: traces.LiveBatch) -> Iterator[tuple[StoredEvent, EncodedFrame]]:
    for execution, group, opening_events in batch.groups:
        for stored, frame in zip(group, build_event_frames(execution, group, opening_events), strict=True):
            is_terminal = isinstance(stored.event, ExecutionEnded)
            yield stored, EncodedFrame(execution.id, frame.model_dump_json(), stored.seq, is_terminal)


class RunFeed:
    """Merges a run's stored events with its text streams, and buffers the latest frames.

    `cursor` is the seq of the last event read, or -1 before the start. Frames are numbered, and `next_number` is that
    of the next one. `has_ended` means that the run can have no more frames.
    """

    def __init__(self, db: Database, bus: NotificationBus, streams: TextStreamRegistry, run: Run) -> None:
        self.cursor = -1
        self.next_number = 0
        self.has_ended = False
        self._db = db
        self._bus = bus
        self._streams = streams
        self._run = run
        self._frames: deque[EncodedFrame] = deque()
        self._buffered_chars = 0
        self._stream_offsets: dict[TextStream, int] = {}
        self._chunk_timer: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()
        self._reader_task = asyncio.create_task(self._read_until_ended())
        self._reader_task.add_done_callback(lambda _: self._wake_subscribers())

    def close(self) -> None:
        self._reader_task.cancel()
        self._stream_offsets.clear()
        self._frames.clear()

    async def wait_for_change(self) -> None:
        """Raises the reader task's exception, if it failed."""
        if self._reader_task.done():
            self._reader_task.result()
        await self._changed.wait()

    def find_frame(self, number: int) -> EncodedFrame | None:
        """Returns None if the frame is no longer buffered."""
        return self._frames[number - self.next_number] if self.next_number - number <= len(self._frames) else None

    def build_partial_text_frames(self) -> list[EncodedFrame]:
        """Returns one frame for each stream that is open at the cursor, with its text so far."""
        texts = ((stream, stream.read()[:offset]) for stream, offset in self._stream_offsets.items())
        return [_encode_chunk(stream, text, 0) for stream, text in texts if text]

    async def _read_until_ended(self) -> None:
        with self._bus.watch(Notification("appended", self._run.session_id or self._run.id)) as appended:
            # The streams are watched only after this, so that each one's last event is beyond the cursor.
            self.cursor = await self._db.read(events.get_last_seq, self._run.id)
            await self._streams.wait_until_current()
            with self._streams.watch_run(self._run.id, self._on_text):
                while not self.has_ended:
                    appended.clear()
                    with contextlib.suppress(UnavailableError):
                        while await self._read_batch():
                            await asyncio.sleep(0)
                    await wait_for_event(_POLL_SECONDS, appended)

    async def _read_batch(self) -> bool:
        """Returns whether the event store may hold more."""
        batch = await self._db.read(traces.read_run_batch, self._run.id, self.cursor, EVENT_BATCH_SIZE)
        if any(isinstance(stored.event, ModelResponded) for stored in batch.events):
            await self._streams.wait_until_current()
        self.has_ended = batch.is_run_closed
        while self._buffered_chars > _MAX_BUFFERED_CHARS:
            self._buffered_chars -= len(self._frames.popleft().text)
        for stored, frame in encode_frames(batch):
            for stream in [stream for stream in self._stream_offsets if _ends_stream(stored, stream)]:
                self._append_new_text(stream)
                del self._stream_offsets[stream]
            self._append_frame(frame)
        self.cursor = batch.events[-1].seq if batch.events else self.cursor
        self._append_all_new_text()
        return len(batch.events) == EVENT_BATCH_SIZE

    def _on_text(self, stream: TextStream) -> None:
        if stream not in self._stream_offsets:
            self._stream_offsets[stream] = 0
            if position_write := stream.request_position():
                position_write.add_done_callback(lambda _: self._append_all_new_text())
        self._chunk_timer = self._chunk_timer or asyncio.get_running_loop().call_later(_CHUNK_SECONDS, self._on_timer)

    def _on_timer(self) -> None:
        self._chunk_timer = None
        self._append_all_new_text()

    def _append_all_new_text(self) -> None:
        for stream in self._stream_offsets:
            if stream.after_seq is not None and stream.after_seq <= self.cursor:
                self._append_new_text(stream)
        self._wake_subscribers()

    def _append_new_text(self, stream: TextStream) -> None:
        offset = self._stream_offsets[stream]
        if text := stream.read(offset):
            self._stream_offsets[stream] += len(text)
            self._append_frame(_encode_chunk(stream, text, offset))

    def _append_frame(self, frame: EncodedFrame) -> None:
        self._frames.append(frame)
        self._buffered_chars += len(frame.text)
        self.next_number += 1

    def _wake_subscribers(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


class FeedRegistry:
    """Keeps one `RunFeed` for each run that has a subscriber."""

    def __init__(self, db: Database, bus: NotificationBus, streams: TextStreamRegistry) -> None:
        self._db = db
        self._bus = bus
        self._streams = streams
        self._feeds: dict[str, RunFeed] = {}
        self._subscriber_counts = Counter[str]()

    @contextlib.contextmanager
    def open_feed(self, run: Run) -> Iterator[RunFeed]:
        if run.id not in self._feeds:
            self._feeds[run.id] = RunFeed(self._db, self._bus, self._streams, run)
        self._subscriber_counts[run.id] += 1
        try:
            yield self._feeds[run.id]
        finally:
            self._subscriber_counts[run.id] -= 1
            if not self._subscriber_counts[run.id]:
                del self._subscriber_counts[run.id]
                self._feeds.pop(run.id).close()


def _ends_stream(stored: StoredEvent, stream: TextStream) -> bool:
    if stored.execution_id != stream.execution.id or stream.after_seq is None or stored.seq <= stream.after_seq:
        return False
    return isinstance(stored.event, AttemptStarted | ExecutionEnded) or (
        stored.node == stream.node and ends_text_stream(stored.event)
    )


def _encode_chunk(stream: TextStream, text: str, offset: int) -> EncodedFrame:
    frame = build_chunk_frame(stream.execution, stream.node, text, offset)
    return EncodedFrame(stream.execution.id, frame.model_dump_json())
