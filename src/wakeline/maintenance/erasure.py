"""Removes a user, or erases them and every byte that they own. The server may be running."""

import asyncio
import contextlib

from msgspec import Struct

from wakeline.core.errors import UnavailableError
from wakeline.core.time import format_rfc3339, now_ms, to_datetime
from wakeline.maintenance.garbage_collector import GarbageCollector
from wakeline.storage import deletion_queue, erasure, imports
from wakeline.storage.store import Store

_STOP_TIMEOUT_SECONDS = 15
_MAX_COLLECTION_TRIES = 20


class ErasureReceipt(Struct, frozen=True, rename="camel"):
    """`removed` counts only this run, not an earlier interrupted one. `erased_at` is None for a dry run."""

    user: str
    removed: dict[str, int]
    erased_at: str | None = None


async def remove_user(store: Store, name: str) -> int:
    """Revokes the user's keys and cancels their unfinished executions, in one transaction. Returns how many.

    It then waits for those that are running to stop. If no server is running, the next one ends them.
    """
    canceled_count = await store.db.write(erasure.deactivate_user, name)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_STOP_TIMEOUT_SECONDS):
            while await store.db.read(erasure.has_claimed_executions, name):
                await asyncio.sleep(0.2)
    return canceled_count


async def erase_user(store: Store, name: str, *, dry_run: bool) -> ErasureReceipt:
    """Raises `UnavailableError` if bytes remain. The erasure can then be repeated."""
    db = store.db
    record_counts = await db.read(erasure.count_records, name)
    if dry_run:
        return ErasureReceipt(name, record_counts)
    await remove_user(store, name)
    while await db.write(erasure.erase_batch, name):
        pass
    # The user's row stays until the bytes are gone, so that an interrupted erasure can be repeated.
    collector = GarbageCollector(store, stop_processes=lambda *_: asyncio.sleep(0))
    await db.write(erasure.erase_workflows, name)
    await db.write(imports.abandon_stale_imports, owner=name)
    for _ in range(_MAX_COLLECTION_TRIES):
        await collector.collect_garbage(merge_index=True)
        if not await db.read(deletion_queue.has_pending_deletions) and await db.reclaim_space():
            await db.write(erasure.erase_user, name)
            return ErasureReceipt(name, record_counts, format_rfc3339(to_datetime(now_ms())))
        await asyncio.sleep(0.25)
    raise UnavailableError(
        "erasure_unfinished",
        f"{name}'s records are unreadable, but bytes remain: a backup is running, or a file cannot be removed. "
        "Run this again.",
    )
