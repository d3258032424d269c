import asyncio

from wakeline.runtime.dispatch.temporal.slots import SlotSupplier


async def reserve_all(slots):
    """Reserves every free slot, and returns their count."""
    count = 0
    while True:
        reserving = asyncio.create_task(slots.reserve_slot(None))
        for _ in range(5):
            await asyncio.sleep(0)
        if reserving.cancel():
            return count
        count += 1


def test_execution_uses_one_slot_across_activities():
    async def check():
        (lease_valid := asyncio.Event()).set()
        slots, work = SlotSupplier(3, lease_valid), asyncio.create_task(asyncio.Event().wait())
        assert await reserve_all(slots) == 3
        with slots.transfer_slot(work), slots.transfer_slot(work):
            assert await reserve_all(slots) == 1
        # Temporal times out both activities, as after an outage.
        for _ in range(2):
            slots.release_slot(None)
        assert await reserve_all(slots) == 0

        work.cancel()
        lease_valid.clear()
        assert await reserve_all(slots) == 0
        lease_valid.set()
        assert await reserve_all(slots) == 1

    asyncio.run(check())
