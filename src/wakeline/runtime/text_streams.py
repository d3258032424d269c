"""Model text in transit to subscribers. It is the only live data that does not pass through the event store."""

import asyncio
import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any

from wakeline.core.records import Execution, ExecutionIds
from wakeline.redaction.redactor import StreamMasker


class TextStream:
    """The text of one model response. It is masked only when read, so an unwatched stream costs almost nothing.

    `request_after_seq` starts the write that sets `after_seq`, the seq of the last event before this text. The copy of
    another process's stream has neither that nor a `masker`, since it arrives with its position and masked.
    """

    def __init__(
        self,
        execution: ExecutionIds,
        attempt: int,
        node: str | None,
        masker: StreamMasker | None = None,
        request_after_seq: Callable[["TextStream"], asyncio.Future[Any]] | None = None,
    ) -> None:
        self.execution = execution
        self.attempt = attempt
        self.node = node
        self.after_seq: int | None = None
        self.written_chars = 0
        self._masker = masker
        self._request_after_seq = request_after_seq
        self._unmasked: list[str] = []
        self._masked = io.StringIO()
        self._is_complete = False

    def request_position(self) -> asyncio.Future[Any] | None:
        """Starts and returns the write that sets `after_seq`. Later calls return None."""
        request_after_seq, self._request_after_seq = self._request_after_seq, None
        return request_after_seq(self) if request_after_seq else None

    def set_position(self, after_seq: int) -> None:
        self.after_seq = after_seq

    def write(self, chunk: str) -> None:
        self._unmasked.append(chunk)
        self.written_chars += len(chunk)

    def close(self, *, is_complete: bool) -> None:
        """Releases the masker's buffered tail only if `is_complete`, since it may be the first half of a secret."""
        self._is_complete = is_complete
        if not is_complete:
            self._unmasked, self._masked = [], io.StringIO()

    def read(self, offset: int = 0) -> str:
        """Returns the masked text from `offset` on."""
        self._masked.seek(0, io.SEEK_END)
        if self._unmasked:
            text = "".join(self._unmasked)
            self._masked.write(self._masker.mask_chunk(text) if self._masker else text)
            self._unmasked.clear()
        if self._is_complete and self._masker:
            self._masked.write(self._masker.flush())
        self._masked.seek(offset)
        return self._masked.read()


class TextStreamRegistry:
    """The open streams of this process, by run. A run has at most one watcher, which serves all its subscribers."""

    def __init__(self) -> None:
        self._open_streams: dict[str, set[TextStream]] = {}
        self._watchers: dict[str, Callable[[TextStream], None]] = {}

    def write_chunk(self, stream: TextStream, chunk: str) -> None:
        stream.write(chunk)
        self._open_streams.setdefault(stream.execution.run_id, set()).add(stream)
        if watcher := self._watchers.get(stream.execution.run_id):
            watcher(stream)

    def end_stream(self, stream: TextStream, *, is_complete: bool) -> None:
        stream.close(is_complete=is_complete)
        run_id = stream.execution.run_id
        self._open_streams[run_id].remove(stream)
        if not self._open_streams[run_id]:
            del self._open_streams[run_id]

    def get_partial_text(self, execution: Execution) -> str:
        """Returns the text so far of a turn's current response."""
        streams = self._open_streams.get(execution.run_id, ())
        return "".join(
            stream.read() for stream in streams if (stream.execution.id, stream.node) == (execution.id, None)
        )

    async def wait_until_current(self) -> None:
        """Returns once the streams are at least as recent as the event store was. In one process they always are."""

    def is_watched(self, run_id: str) -> bool:
        return run_id in self._watchers

    @contextlib.contextmanager
    def watch_run(self, run_id: str, watcher: Callable[[TextStream], None]) -> Iterator[None]:
        """Calls `watcher` with each stream that is open now, and then with each stream that receives text."""
        self._watchers[run_id] = watcher
        try:
            for stream in self._open_streams.get(run_id, ()):
                watcher(stream)
            yield
        finally:
            if self._watchers.get(run_id) is watcher:
                del self._watchers[run_id]
