"""Limits how many executions a worker runs. An execution uses no slot while it waits for a person."""

import asyncio
import contextlib
from collections.abc import Iterator

from temporalio.worker import (
    CustomSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
)


class SlotSupplier(CustomSlotSupplier):
    """Supplies `count` slots to Temporal, and none unless `lease_valid` is set.

    An execution resumes immediately after its wait, even if the worker then exceeds `count`.
    """

    def __init__(self, count: int, lease_valid: asyncio.Event) -> None:
        self._lease_valid = lease_valid
        self._tasks: set[asyncio.Task[None]] = set()
        self._free_count = count
        self._freed = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def set_waiting(self, waiting: bool) -> None:
        self._add_free_slots(1 if waiting else -1)

    def occupy_slot(self, work: asyncio.Task[None]) -> None:
        """Counts one slot as used until `work` is done."""
        if work not in self._tasks:
            self._tasks.add(work)
            self._add_free_slots(-1)
            work.add_done_callback(self._on_done)

    @contextlib.contextmanager
    def transfer_slot(self, work: asyncio.Task[None]) -> Iterator[None]:
        """Moves an activity's slot to `work`, which may outlive that activity or be served by two."""
        self.occupy_slot(work)
        self._add_free_slots(1)
        try:
            yield
        finally:
            self._add_free_slots(-1)

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        while await self._lease_valid.wait() and self._free_count <= 0:
            self._freed.clear()
            await self._freed.wait()
        self._free_count -= 1
        return SlotPermit()

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        """Returns None to disable eager execution, so that Temporal's queue balances the work between workers."""
        return None

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        """A slot counts from when it is reserved."""

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        self._loop.call_soon_threadsafe(self._add_free_slots, 1)

    def _on_done(self, work: asyncio.Task[None]) -> None:
        self._tasks.remove(work)
        self._add_free_slots(1)

    def _add_free_slots(self, slots: int) -> None:
        self._free_count += slots
        self._freed.set()
