"""Keeps one user's CPU-bound work from delaying other users' requests on the event loop."""

import asyncio
import contextvars
import heapq
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from wakeline.core import large_json
from wakeline.core.concurrency import split_into_batches, yield_to_other_tasks

P = ParamSpec("P")
T = TypeVar("T")

_TIME_SLICE_SECONDS = 0.01
_SORT_BATCH_SIZE = 10_000

# The default executor also serves disk and DNS calls, which must not wait behind these.
_executor = ThreadPoolExecutor(64, thread_name_prefix="cpu")


class CpuQueue:
    """Runs functions in a thread, one at a time, since each busy thread takes a share of the GIL from the event loop.

    A function must not hold the GIL for long in one call: see `large_json` and `sort_in_batches`.
    """

    def __init__(self) -> None:
        self._thread_lock = asyncio.Lock()
        self._slice_lock = asyncio.Lock()
        self._slice_waiter_count = 0
        self._slice_started_at: float | None = None

    async def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        await self._thread_lock.acquire()
        context = contextvars.copy_context()
        future = asyncio.wrap_future(_executor.submit(lambda: context.run(function, *args, **kwargs)))
        # A thread cannot be canceled, so the lock is held until it returns.
        future.add_done_callback(lambda _: self._thread_lock.release())
        return await asyncio.shield(future)

    async def run_if_large(self, value: Any, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls `function` on the event loop if `value`, which is JSON data or bytes, is small."""
        return function(*args, **kwargs) if large_json.is_small(value) else await self.run(function, *args, **kwargs)

    async def encode(self, value: Any) -> bytes:
        return await self.run_if_large(value, large_json.encode, value)

    async def decode(self, data: bytes) -> Any:
        return await self.run_if_large(data, large_json.decode, data)

    async def wait_for_time_slice(self) -> None:
        """Precedes a short step on the event loop. The steps of all callers share 10 ms of each loop iteration."""
        if self._slice_waiter_count or self._is_slice_expired():
            self._slice_waiter_count += 1
            try:
                async with self._slice_lock:
                    if self._is_slice_expired():
                        await yield_to_other_tasks()
            finally:
                self._slice_waiter_count -= 1

    def _is_slice_expired(self) -> bool:
        if self._slice_started_at is None:
            self._slice_started_at = time.perf_counter()
            asyncio.get_running_loop().call_soon(self._end_slice)
        return time.perf_counter() - self._slice_started_at > _TIME_SLICE_SECONDS

    def _end_slice(self) -> None:
        self._slice_started_at = None


_queues = WeakValueDictionary[tuple[str, str], CpuQueue]()


def get_cpu_queue(user: str, purpose: Literal["requests", "executions"]) -> CpuQueue:
    """Returns the user's queue. Their requests have a separate one, so they do not wait behind their own workflows."""
    return _queues.setdefault((user, purpose), CpuQueue())


def sort_in_batches(items: list[T], key: Callable[[T], Any] | None = None, *, reverse: bool = False) -> list[T]:
    """Returns the same list as `sorted`, which would hold the GIL throughout."""
    runs = [sorted(batch, key=key, reverse=reverse) for batch in split_into_batches(items, _SORT_BATCH_SIZE)]  # type: ignore[type-var,arg-type]
    return list(heapq.merge(*runs, key=key, reverse=reverse))  # type: ignore[arg-type]
