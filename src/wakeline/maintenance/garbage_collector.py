"""Frees the disk space of expired and deleted records, in batches small enough not to delay other work."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from wakeline.core.concurrency import wait_for_event
from wakeline.core.ids import ArchiveRef
from wakeline.core.time import SECOND, now_ms
from wakeline.storage import deletion_queue, events, imports, retention, search
from wakeline.storage.deletion_queue import DeletionKind
from wakeline.storage.directories import remove_tree
from wakeline.storage.store import Store

log = logging.getLogger(__name__)

# The search index is merged after one deleted batch for every this many stored events.
_EVENTS_PER_UNMERGED_BATCH = 50_000
_DELETE_WAIT_SECONDS = 5
# A turn commits several times. With no delay between batches, each of those commits would wait behind one.
_BATCH_DELAY_SECONDS = 0.025


class GarbageCollector:
    """`stop_processes` stops whatever runs in a private directory, and in the private workspace inside it."""

    def __init__(self, store: Store, stop_processes: Callable[[Path, Path], Awaitable[None]]) -> None:
        self._store = store
        self._db = store.db
        self._stop_processes = stop_processes
        self._unmerged_batch_count = 0
        self._requested = asyncio.Event()
        self._next_round_done = asyncio.Event()

    async def run(self, interval: int) -> None:
        """Collects every `interval` milliseconds and on request, until canceled."""
        while True:
            self._requested.clear()
            round_done, self._next_round_done = self._next_round_done, asyncio.Event()
            await self.collect_garbage()
            round_done.set()
            await wait_for_event(interval / SECOND, self._requested)

    async def collect_after_delete(self) -> None:
        """Requests a round, and waits briefly for it. The deleted records are already unreadable."""
        self._requested.set()
        await wait_for_event(_DELETE_WAIT_SECONDS, self._next_round_done)

    async def collect_after_session_delete(self) -> None:
        await self._remove_deleted_turns()
        await self.collect_after_delete()

    async def collect_garbage(self, *, merge_index: bool = False) -> None:
        """Runs each step even if an earlier one failed, since on a full disk a later step is what frees space."""
        for step in (
            self._remove_deleted_turns,
            partial(self._repeat_write, partial(self._db.write, imports.abandon_stale_imports)),
            partial(self._repeat_write, partial(self._db.write, retention.expire_batch, now_ms())),
            partial(self._delete_queued, "archive", self._delete_archive),
            partial(self._delete_queued, "directory", self._delete_directory),
            partial(self._delete_traces, merge_index=merge_index),
            self._db.reclaim_space,
        ):
            try:
                await step()
            except Exception:
                log.exception("A step of garbage collection failed, and will be retried")

    async def _remove_deleted_turns(self) -> None:
        await self._repeat_write(partial(self._db.write, retention.remove_turn_batch))

    async def _repeat_write(self, write_batch: Callable[[], Awaitable[bool]]) -> int:
        """Calls `write_batch` until it returns False. Returns how often it returned True."""
        batch_count = 0
        while await write_batch():
            batch_count += 1
            await asyncio.sleep(_BATCH_DELAY_SECONDS)
        return batch_count

    async def _delete_traces(self, *, merge_index: bool) -> None:
        """A merge rewrites the whole search index, so without `merge_index` it waits until enough has been deleted."""
        delete_batch = partial(self._db.write, deletion_queue.delete_trace_batch)
        self._unmerged_batch_count += await self._repeat_write(delete_batch)
        merge_threshold = self._unmerged_batch_count * _EVENTS_PER_UNMERGED_BATCH
        if merge_index or merge_threshold > await self._db.read(events.get_max_event_id):
            if await self._db.write(search.merge_index_batch, is_first=True):
                await self._repeat_write(partial(self._db.write, search.merge_index_batch, is_first=False))
            self._unmerged_batch_count = 0

    async def _delete_queued(self, kind: DeletionKind, delete: Callable[[str], Awaitable[None]]) -> None:
        """What cannot be deleted stays queued for the next round, and blocks nothing else."""
        last_name, last_error = "", None
        while names := await self._db.read(deletion_queue.list_queued_names, kind, last_name):
            deleted_names = []
            for name in names:
                try:
                    await delete(name)
                    deleted_names.append(name)
                except OSError as error:
                    last_error = error
            await self._db.write(deletion_queue.mark_deleted, kind, deleted_names)
            last_name = names[-1]
        if last_error:
            log.warning("Some files of deleted or expired records cannot be removed yet: %s", last_error)

    async def _delete_archive(self, ref: str) -> None:
        await self._store.archives.objects.delete(ArchiveRef(ref))

    async def _delete_directory(self, name: str) -> None:
        await self._stop_processes(self._store.get_directory(name), self._store.get_private_workspace(name))
        await asyncio.to_thread(remove_tree, self._store.get_directory(name))
