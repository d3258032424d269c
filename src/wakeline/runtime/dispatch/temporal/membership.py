"""What every process of a cluster does: it receives the others' notifications, and sends ready ids to Temporal."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable

from wakeline.config import Config
from wakeline.core.concurrency import run_in_background
from wakeline.core.notifications import NotificationBus, Topic
from wakeline.db.notifications import listen_for_notifications
from wakeline.runtime.dispatch.local import DeliveryQueue, LocalDispatcher
from wakeline.runtime.dispatch.temporal.dispatcher import TemporalDispatcher

_FLUSH_SECONDS = 2


@contextlib.asynccontextmanager
async def join_cluster(
    config: Config,
    bus: NotificationBus,
    local: LocalDispatcher,
    temporal: TemporalDispatcher,
    topics: Iterable[Topic],
    on_connect: Callable[[], None],
) -> AsyncIterator[None]:
    """Publishes other processes' `topics` on `bus`. Notifications may have been missed before each `on_connect`."""
    outgoing, connected = DeliveryQueue(temporal.deliver), asyncio.Event()

    def handle_connect() -> None:
        connected.set()
        bus.wake_all()
        on_connect()

    listener = listen_for_notifications(config.store.url or "", topics, bus.publish, handle_connect)
    # An execution that was canceled while queued has nothing to run, so it does not wait for a worker.
    with bus.subscribe({"ready": outgoing.deliver, "withdrawn": local.deliver}):
        try:
            async with contextlib.aclosing(local), run_in_background(listener):
                await connected.wait()
                yield
        finally:
            # A server's periodic scan delivers the ids that are still unsent after this.
            await outgoing.aclose(_FLUSH_SECONDS)
