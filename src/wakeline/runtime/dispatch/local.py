"""Runs executions as tasks of this process."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from wakeline.config import Config
from wakeline.core.backoff import compute_backoff
from wakeline.core.concurrency import run_in_background, run_periodically
from wakeline.core.notifications import Notification, NotificationBus
from wakeline.core.time import SECOND
from wakeline.db.database import Database
from wakeline.runtime.executor import Executor
from wakeline.storage import attempts, cluster
from wakeline.storage.attempts import AttemptSupersededError

log = logging.getLogger(__name__)

_READY_SCAN_SECONDS = 15
_CANCEL_SCAN_SECONDS = 1


class DeliveryQueue:
    """Calls `handler` with each delivered execution id, and retries until it returns.

    An id may be delivered any number of times. Calls for the same id never overlap.
    """

    def __init__(self, handler: Callable[[str], Awaitable[None]]) -> None:
        self.tasks: dict[str, asyncio.Task[None]] = {}
        self._handler = handler
        self._pending_ids: set[str] = set()
        self._is_closed = False

    def deliver(self, execution_id: str) -> asyncio.Task[None]:
        self._pending_ids.add(execution_id)
        if execution_id not in self.tasks:
            self.tasks[execution_id] = asyncio.create_task(self._handle_deliveries(execution_id))
        return self.tasks[execution_id]

    async def cancel(self, execution_id: str) -> None:
        """Cancels the handler's call for `execution_id`. A later delivery starts a new one."""
        self._pending_ids.discard(execution_id)
        if task := self.tasks.get(execution_id):
            task.cancel()
            await asyncio.wait([task])
            self.tasks.pop(execution_id, None)

    async def aclose(self, grace_seconds: float = 0) -> None:
        """Waits up to `grace_seconds` for the calls in progress, and cancels the rest."""
        if grace_seconds and self.tasks:
            await asyncio.wait(self.tasks.values(), timeout=grace_seconds)
        self._is_closed = True
        await asyncio.gather(*map(self.cancel, self.tasks))

    async def _handle_deliveries(self, execution_id: str) -> None:
        failure_count = 0
        while execution_id in self._pending_ids and not self._is_closed:
            self._pending_ids.remove(execution_id)
            try:
                await self._handler(execution_id)
            except AttemptSupersededError:
                log.info("A later attempt has taken over execution %s", execution_id)
            except Exception:
                log.exception("Execution %s stopped, and will be resumed", execution_id)
                self._pending_ids.add(execution_id)
                await asyncio.sleep(compute_backoff(failure_count, 200, 5 * SECOND, jitter=False) / SECOND)
                failure_count += 1
        del self.tasks[execution_id]


class LocalDispatcher(DeliveryQueue):
    """A delivery queue that can stop the attempts of `executor` between steps. `handler` defaults to executing."""

    def __init__(self, executor: Executor, handler: Callable[[str], Awaitable[None]] | None = None) -> None:
        super().__init__(handler or executor.execute)
        self.executor = executor

    async def stop_execution(self, execution_id: str, timeout: int) -> None:
        """Stops the execution between two steps, or within a step after `timeout` milliseconds."""
        await self.executor.drain_attempt(execution_id, timeout)
        await self.cancel(execution_id)

    async def drain(self, timeout: int) -> None:
        """Starts no more attempts, and stops the active ones as `stop_execution` does."""
        self._is_closed = True
        await asyncio.gather(*(self.stop_execution(id, timeout) for id in self.executor.active_attempts))


@contextlib.asynccontextmanager
async def dispatch_locally(
    config: Config, db: Database, bus: NotificationBus, executor: Executor
) -> AsyncIterator[LocalDispatcher]:
    """Runs every unfinished and every new execution. The caller must be the only server on its store."""
    dispatcher = LocalDispatcher(executor)

    async def deliver_startable() -> None:
        # A commit can succeed although its response is lost, and then nothing reports its execution as ready.
        for execution_id in await db.read(attempts.list_startable_ids, config.limits.user_concurrency):
            dispatcher.deliver(execution_id)

    async def apply_external_cancels() -> None:
        # Another process, such as `wakeline user erase`, cancels through the database and cannot notify this one.
        for execution_id in await db.read(attempts.list_canceling_ids):
            if execution_id in executor.active_attempts:
                bus.publish(Notification("signaled", execution_id))
            else:
                dispatcher.deliver(execution_id)

    async with (
        contextlib.aclosing(dispatcher),
        run_in_background(
            run_periodically(_READY_SCAN_SECONDS, deliver_startable),
            run_periodically(_CANCEL_SCAN_SECONDS, apply_external_cancels),
        ),
    ):
        with bus.subscribe({"ready": dispatcher.deliver, "withdrawn": dispatcher.deliver}):
            # The workers of a cluster that used this store a moment ago would still hold their leases.
            await db.write(cluster.remove_all_runners)
            for execution_id in await db.read(attempts.list_unfinished_native_ids):
                dispatcher.deliver(execution_id)
            yield dispatcher
