"""Workers' leases, their shared queue for model permits, and a worker that was wrongly presumed dead."""

import asyncio
import threading

import pytest
from sqlalchemy import text

from tests.storage.support import POLICY, create_session, finish_execution, submit_turn
from wakeline.core.ids import ArchiveRef
from wakeline.core.records import Outcome
from wakeline.core.time import now_ms
from wakeline.db.database import WriteScope, write_scope
from wakeline.runtime.dispatch.temporal.lease import WorkerLease
from wakeline.storage import archives, attempts, cluster, retention

pytestmark = pytest.mark.anyio


@pytest.fixture
async def leases(db, bus):
    leases = [WorkerLease(db, bus, has_monthly_budget=True) for _ in range(2)]
    for lease in leases:
        await lease.renew()
    return leases


def advance_time(db, milliseconds):
    return db.write(lambda tx: tx.cursor.execute(f"UPDATE runners SET expires_at = expires_at - {milliseconds}"))


async def expire_other_leases(db, lease):
    """Advances time by a whole lease, during which only `lease` is renewed."""
    for _ in range(cluster.LEASE_DURATION // cluster.LEASE_RENEWAL_INTERVAL):
        await advance_time(db, cluster.LEASE_RENEWAL_INTERVAL)
        await lease.renew()


def count_tickets(db):
    return db.write(lambda tx: tx.fetch_value(text("SELECT count(*) FROM tickets")))


async def test_outage_expires_no_other_workers_lease(db, leases):
    first, other = leases
    turn = await submit_turn(db, await create_session(db))
    await db.write(attempts.claim_execution, turn.id, other.runner_id)
    await other.acquire_permit("test", 1, "ana")

    await advance_time(db, 10 * cluster.LEASE_DURATION)
    assert await db.write(attempts.claim_execution, turn.id, first.runner_id) is None
    await advance_time(db, 10 * cluster.LEASE_DURATION)
    await first.renew()
    assert await count_tickets(db) == 1

    await expire_other_leases(db, first)
    assert (await db.write(attempts.claim_execution, turn.id, first.runner_id)).lease.attempt == 2
    assert await count_tickets(db) == 0


async def test_presumed_dead_worker_requeues_for_permit(db, leases):
    healthy, frozen = leases
    release_permit = await healthy.acquire_permit("test", 1, "ana")
    waiting = [asyncio.create_task(frozen.acquire_permit("test", 1, "ana")) for _ in range(3)]
    while await count_tickets(db) < 4:
        await asyncio.sleep(0)
    await expire_other_leases(db, healthy)
    await frozen.renew()

    release_permit()
    while waiting:
        [admitted], waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        while await count_tickets(db) <= len(waiting):
            await asyncio.sleep(0)
        assert not any(task.done() for task in waiting)
        admitted.result()()
    assert await count_tickets(db) == 0


@pytest.mark.parametrize("limit", [1, 3])
async def test_permits_rotate_between_owners_across_workers(db, leases, limit):
    release_callbacks = [await leases[0].acquire_permit("test", limit, "ana") for _ in range(limit)]
    owners = {}
    for index, owner in enumerate(["ana"] * 4 + ["ben"] * 2 + ["cy"]):
        owners[asyncio.create_task(leases[index % 2].acquire_permit("test", limit, owner))] = owner
        while await count_tickets(db) < limit + len(owners):
            await asyncio.sleep(0)
    assert not any(task.done() for task in owners)

    order = []
    while owners:
        release_callbacks.pop(0)()
        [admitted], _ = await asyncio.wait(owners, return_when=asyncio.FIRST_COMPLETED)
        release_callbacks.append(admitted.result())
        order.append(owners.pop(admitted))
    assert (sorted(order[:3]), sorted(order[3:5]), order[5:]) == (["ana", "ben", "cy"], ["ana", "ben"], ["ana"] * 2)


async def test_archive_written_after_deletion_is_removed(store, services, monkeypatch):
    db, objects, ref = store.db, store.archives.objects, ArchiveRef.generate().hex
    collector, put = services.garbage_collector, objects.put
    turn = await submit_turn(db, await create_session(db))
    await db.write(archives.reserve_archive, turn, ref, None, 0, POLICY, Outcome("completed", now_ms(), "answer"))

    async def stall_and_put(*arguments):
        await db.write(finish_execution, turn.id)
        await db.write(retention.delete_execution, turn.id, "ana")
        await collector.collect_garbage()
        await asyncio.sleep(cluster.LEASE_RENEWAL_INTERVAL / 1000)
        await put(*arguments)

    monkeypatch.setattr(objects, "put", stall_and_put)
    await services.archive_writer.write_archive(ref)
    assert [name async for name in objects.list_names()] == [ref]
    await collector.collect_garbage()
    assert [name async for name in objects.list_names()] == []


@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
async def test_blocked_writes_do_not_delay_lease_renewal(db, leases):
    """They occupy every writer connection, and the release of a permit waits behind them."""
    release_permit, may_continue = await leases[0].acquire_permit("test", 1, "ana"), threading.Event()

    @write_scope(lambda lane: WriteScope(lane, [lane]))
    def block(tx, lane):
        may_continue.wait()

    blocked = [db.write(block, f"lane {number}") for number in range(20)]
    release_permit()
    try:
        await asyncio.wait_for(leases[0].renew(), 3)
    finally:
        may_continue.set()
    await asyncio.gather(*blocked)
