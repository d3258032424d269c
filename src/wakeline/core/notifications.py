"""In-process delivery of the notifications that a commit publishes. A notification is only a hint to read again."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")

# The subject is an execution's id, unless the comment names another. The names are PostgreSQL channels too.
Topic = Literal[
    "ready",  # It can be claimed.
    "withdrawn",  # It was canceled while queued.
    "signaled",  # It was told to cancel, pause or resume.
    "retaken",  # It has a new attempt.
    "ended",  # It has its result.
    "appended",  # The session, or the run if that has no session, has new events.
    "decided",  # The approval request has a decision.
    "freed",  # A permit for the profile's model was released.
    "notable",  # A queue has a new entry. The subject is empty for the outbox, and `export` for the export queue.
    "text",  # The subject is a chunk of model text, from a cluster's worker to its servers.
    "listening",  # A server has connected, and needs the open text streams from their start.
    "echo",  # The subject is a nonce, by which a server learns that all earlier notifications have arrived.
]


class Notification(NamedTuple):
    topic: Topic
    subject: str


class NotificationBus:
    """Calls the subscribers of a topic, and wakes the watchers of one notification."""

    def __init__(self) -> None:
        self.is_closed = False
        self._subscriptions: list[Mapping[Topic, Callable[[str], object]]] = []
        self._watchers: dict[Notification, set[asyncio.Event]] = {}

    def publish(self, notification: Notification) -> None:
        for handlers in self._subscriptions:
            if handler := handlers.get(notification.topic):
                handler(notification.subject)
        for watcher in self._watchers.get(notification, ()):
            watcher.set()

    def close(self) -> None:
        """Sets `is_closed` and wakes all watchers, so that waiting requests do not delay a shutdown."""
        self.is_closed = True
        self.wake_all()

    def wake_all(self) -> None:
        for watchers in self._watchers.values():
            for watcher in watchers:
                watcher.set()

    @contextlib.contextmanager
    def subscribe(self, handlers: Mapping[Topic, Callable[[str], object]]) -> Iterator[None]:
        """Calls each topic's handler with the subject of every notification, for the duration of the block."""
        self._subscriptions.append(handlers)
        try:
            yield
        finally:
            self._subscriptions.remove(handlers)

    @contextlib.contextmanager
    def watch(self, notification: Notification) -> Iterator[asyncio.Event]:
        """Yields an event that is set whenever `notification` is published."""
        watcher = asyncio.Event()
        self._watchers.setdefault(notification, set()).add(watcher)
        try:
            yield watcher
        finally:
            self._watchers[notification].remove(watcher)
            if not self._watchers[notification]:
                del self._watchers[notification]

    async def wait_until(
        self, notification: Notification, probe: Callable[[], Awaitable[T | None]], seconds: float
    ) -> T | None:
        """Calls `probe` now and after each `notification`. Returns its first true result, or None after `seconds`."""
        with self.watch(notification) as watcher, contextlib.suppress(TimeoutError):
            deadline = asyncio.get_running_loop().time() + seconds
            while not (result := await probe()):
                async with asyncio.timeout_at(deadline):
                    await watcher.wait()
                watcher.clear()
            return result
        return None
