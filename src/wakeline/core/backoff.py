"""Delays between retries."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from wakeline.core.errors import UnavailableError
from wakeline.core.time import SECOND

T = TypeVar("T")

OUTAGE_TIMEOUT_SECONDS = 30
_MAX_EXPONENT = 32


def compute_backoff(attempt: int, initial: int = 500, maximum: int = 30 * SECOND, *, jitter: bool = True) -> int:
    """Returns the delay in milliseconds after the failure of try number `attempt`, which counts from 0.

    The delay starts at `initial` and doubles up to `maximum`. `jitter` shortens it by up to half, so that callers
    which failed together do not retry together.
    """
    delay = min(initial << min(attempt, _MAX_EXPONENT), maximum)
    return round(delay * random.uniform(0.5, 1)) if jitter else delay


async def retry_on_outage(operation: Callable[[], Awaitable[T]]) -> T:
    """Repeats the idempotent `operation` while it raises `UnavailableError`, for up to `OUTAGE_TIMEOUT_SECONDS`."""
    deadline, attempt = time.monotonic() + OUTAGE_TIMEOUT_SECONDS, 0
    while True:
        try:
            return await operation()
        except UnavailableError:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(compute_backoff(attempt, 100, SECOND, jitter=False) / SECOND)
        attempt += 1
