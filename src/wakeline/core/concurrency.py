"""Asyncio primitives that keep long work, or one user's backlog, from delaying other requests."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterable, Iterator
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from wakeline.core.errors import UnavailableError

log = logging.getLogger(__name__)
T = TypeVar("T")
# A coroutine that runs until it is canceled.
BackgroundTask = Coroutine[Any, Any, None]

_SLICE_SECONDS = 0.003
_SHORT_WORK_SECONDS = 0.1
# Sleeping, instead of yielding once, lets a request finish its many loop iterations between two slices.
_YIELD_SECONDS = 0.002

_blocking_locks = WeakValueDictionary[Hashable, asyncio.Lock]()


class TimeSlice:
    """Limits how long one piece of work holds the event loop at a time."""

    def __init__(self) -> None:
        # Read at the first expiry, since it costs a system call and most work ends within one slice.
        self._start_cpu_time: float | None = None
        self._resumed_at = time.perf_counter()

    @property
    def is_expired(self) -> bool:
        return time.perf_counter() - self._resumed_at >= _SLICE_SECONDS

    async def yield_if_expired(self) -> None:
        """Yields for one loop iteration while the work is still short, and for `_YIELD_SECONDS` after that."""
        if self.is_expired:
            self._start_cpu_time = self._start_cpu_time or time.thread_time()
            is_short = time.thread_time() - self._start_cpu_time < _SHORT_WORK_SECONDS
            await asyncio.sleep(0 if is_short else _YIELD_SECONDS)
            self._resumed_at = time.perf_counter()


async def yield_to_other_tasks() -> None:
    await asyncio.sleep(_YIELD_SECONDS)


async def throttle_blocking_step(name: Hashable) -> None:
    """Precedes a step that blocks the event loop. Steps with the same `name` run one at a time, with a delay."""
    loop, lock = asyncio.get_running_loop(), _blocking_locks.setdefault(name, asyncio.Lock())
    await lock.acquire()
    # The delay starts only after the caller's step.
    loop.call_soon(loop.call_later, _YIELD_SECONDS, lock.release)


async def iterate_cooperatively(items: Iterable[T]) -> AsyncIterator[T]:
    """Yields `items`, and lets other tasks run after each time slice."""
    time_slice = TimeSlice()
    for item in items:
        yield item
        if time_slice.is_expired:
            await time_slice.yield_if_expired()


def split_into_batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Consumes `items` lazily, so a filter on them sees the effects of the previous batch."""
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


async def wait_for_event(seconds: float | None, event: asyncio.Event) -> None:
    """Returns when `event` is set or `seconds` have passed."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def run_periodically(seconds: float, action: Callable[[], Awaitable[None]]) -> None:
    """Calls `action` after every `seconds` until canceled. A failure does not end the loop."""
    while True:
        await asyncio.sleep(seconds)
        try:
            await action()
        except UnavailableError:
            pass
        except Exception:
            log.exception("Periodic task %s failed, and runs again in %g s", action.__qualname__, seconds)


@contextlib.asynccontextmanager
async def run_in_background(*coroutines: BackgroundTask) -> AsyncIterator[None]:
    """Runs `coroutines` as tasks for the duration of the block, then cancels them and waits for them."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class FairSemaphore:
    """A semaphore that serves each owner's waiters in order of arrival, and gives each owner one permit per round."""

    def __init__(self, capacity: int) -> None:
        self._free_count = capacity
        self._queues: OrderedDict[str, deque[asyncio.Future[None]]] = OrderedDict()

    def is_locked(self) -> bool:
        """Returns whether `acquire` would wait."""
        return self._free_count == 0

    async def acquire(self, owner: str) -> None:
        if self._free_count:
            self._free_count -= 1
            return
        waiter = asyncio.get_running_loop().create_future()
        self._queues.setdefault(owner, deque()).append(waiter)
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                # The permit was granted just before the cancellation.
                self.release()
            raise

    def release(self) -> None:
        while self._queues:
            owner, queue = next(iter(self._queues.items()))
            waiter = queue.popleft()
            if not queue:
                del self._queues[owner]
            if not waiter.cancelled():
                if queue:
                    self._queues.move_to_end(owner)
                waiter.set_result(None)
                return
        self._free_count += 1
