"""The invariants of executions, attempts and events, on both databases."""

import asyncio
import random

import psycopg
import pytest

from tests.storage.support import (
    claim_execution,
    create_session,
    finish_execution,
    make_log_event,
    start_turn,
    submit_turn,
)
from wakeline.auth.authentication import authenticate, create_execution_key
from wakeline.core.errors import ConflictError
from wakeline.core.events import ExecutionSignaled, LogMessage, ModelResponded, RedactedEvent, Usage
from wakeline.core.notifications import Notification
from wakeline.core.records import QueueEntry
from wakeline.core.time import now_ms
from wakeline.db.schema import metadata
from wakeline.storage import attempts, encrypted_values, events, executions, retention, sessions, users
from wakeline.storage.attempts import AttemptSupersededError, Batch
from wakeline.storage.store import open_store
from wakeline.storage.tables import EXECUTIONS

pytestmark = pytest.mark.anyio


def record_batch(db, claimed, number, *texts):
    return db.write(
        attempts.record_batch, Batch(claimed, number, list(map(make_log_event, texts))), attempts.noop_operation
    )


async def load_log_messages(db, execution):
    stored_events = await events.load_all_events(db, execution.id)
    return [stored.event.message for stored in stored_events if isinstance(stored.event, LogMessage)]


async def test_trace_id_is_unique_per_owner(db):
    session = await create_session(db)
    resends = await asyncio.gather(*(submit_turn(db, session, trace_id="mine") for _ in range(20)))
    [execution_id] = {execution.id for execution in resends}
    with pytest.raises(ConflictError, match="taken"):
        await submit_turn(db, session, "another message", trace_id="mine")
    assert (await db.read(sessions.find_session, session.id)).turn_count == 1
    assert (await submit_turn(db, await create_session(db, "ben"), trace_id="mine")).id != execution_id


async def test_seq_has_no_gaps_with_two_writers(db, config, tmp_path):
    generator = random.Random(11)
    session = await create_session(db)
    turns = [await submit_turn(db, session) for _ in range(8)]

    async def write_batches(writer, turn):
        all_texts = []
        for number in range(1, 16):
            texts = [f"{number}.{index}" for index in range(generator.randint(1, 5))]
            if generator.random() < 0.3:
                with pytest.raises(ZeroDivisionError):
                    await writer.write(
                        lambda tx: events.insert_and_count_events(tx, turn, [make_log_event("rolled back")]) / 0
                    )
            await record_batch(writer, turn, number, *texts)
            all_texts += texts
        return all_texts

    async def write_with_second_store():
        async with open_store(tmp_path, config) as other:
            return await asyncio.gather(*(write_batches(other.db, turn) for turn in turns[4:]))

    second_writer = asyncio.ensure_future(asyncio.to_thread(asyncio.run, write_with_second_store()))
    written = await asyncio.gather(*(write_batches(db, turn) for turn in turns[:4])) + await second_writer
    stored = await db.read(events.list_run_events, turns[0].run_id, 0, 10_000)
    assert [event.seq for event in stored] == list(range(1, len(turns) + sum(map(len, written)) + 1))
    assert [(await load_log_messages(db, turn))[1:] for turn in turns] == written


async def test_new_claim_fences_out_old_attempt(db):
    old = await start_turn(db)
    new = await claim_execution(db, old)
    with pytest.raises(AttemptSupersededError):
        await record_batch(db, old, 1, "old")
    await record_batch(db, new, 1, "new")
    assert await load_log_messages(db, new) == ["accepted", "new"]


async def test_out_of_order_batch_is_rejected(db):
    claimed = await start_turn(db)
    await record_batch(db, claimed, 1, "one")
    for number in (3, 1):
        with pytest.raises(AttemptSupersededError):
            await record_batch(db, claimed, number, "out of order")
    assert await load_log_messages(db, claimed) == ["accepted", "one"]


async def test_late_batch_is_stored_until_trace_expires(db):
    claimed = await start_turn(db)
    await db.write(finish_execution, claimed.id)
    await record_batch(db, claimed, 1, "late")
    assert [event.late for event in await events.load_all_events(db, claimed.id)] == [False, False, True]
    await db.write(retention.expire_batch, 2 * claimed.created_at)
    with pytest.raises(AttemptSupersededError):
        await record_batch(db, claimed, 2, "after expiry")


async def test_execution_has_one_result(db):
    claimed = await start_turn(db)
    await db.write(finish_execution, claimed.id, "first")
    with pytest.raises(Exception, match=r"(?i)unique"):
        await db.write(finish_execution, claimed.id, "second")
    assert await db.read(encrypted_values.read_content, claimed.id, "output") == "first"
    assert (
        (await db.read(executions.find_result, claimed.id)).seq == await db.read(events.count_events, claimed.id) == 2
    )
    assert await claim_execution(db, claimed) is None


async def test_session_has_one_active_turn(db):
    session = await create_session(db)
    first, second = await submit_turn(db, session), await submit_turn(db, session)
    assert await claim_execution(db, second) is None
    await claim_execution(db, first)
    with pytest.raises(Exception, match=r"(?i)unique"):
        await db.write(EXECUTIONS.update, second, status="running")
    await db.write(finish_execution, first.id)
    assert (await claim_execution(db, second)).status == "running"


async def test_exclusive_workspace_has_one_active_turn(db):
    queue = QueueEntry(exclusive_workspace_path="/repository")
    first, second = [await submit_turn(db, await create_session(db), queue=queue) for _ in range(2)]
    first = await claim_execution(db, first)
    assert (await claim_execution(db, second), await db.read(attempts.list_startable_ids, None)) == (None, [])
    with pytest.raises(Exception, match=r"(?i)unique"):
        await db.write(EXECUTIONS.update_part, second, "queue", waiting_for=None)
    await db.write(finish_execution, first.id)
    assert await db.read(attempts.list_startable_ids, None, first) == [second.id]


async def test_finishing_queued_turn_does_not_redispatch_running_turn(db, bus):
    session = await create_session(db)
    running, queued = await claim_execution(db, await submit_turn(db, session)), await submit_turn(db, session)
    with bus.watch(Notification("ended", queued.id)) as ended, bus.watch(Notification("ready", running.id)) as ready:
        await db.write(executions.signal_execution, queued.id, ExecutionSignaled("cancel", "ana"))
        await db.write(finish_execution, (await claim_execution(db, queued)).id)
    assert (ended.is_set(), ready.is_set()) == (True, False)


async def test_pin_before_finish_is_kept(db):
    claimed = await start_turn(db)
    await db.write(retention.set_pinned, claimed.id, "ana", pinned=True)
    await db.write(finish_execution, claimed.id)
    assert not await db.write(retention.expire_batch, claimed.created_at + 2 * claimed.policy.archive_lifetime)
    with pytest.raises(ConflictError, match="is pinned"):
        await db.write(retention.delete_session, await db.read(sessions.find_session, claimed.session_id), "ana")


async def test_deletion_removes_all_parts(db):
    claimed = await start_turn(db)
    await db.write(finish_execution, claimed.id)
    await db.write(retention.delete_execution, claimed.id, "ana")
    for name in ("commands", "execution_queue", "execution_leases", "execution_retention", "results", "contents"):
        assert await db.read(lambda tx, table: tx.fetch_rows(table.select()), metadata.tables[name]) == [], name


async def test_new_claim_revokes_old_runner_key(db):
    await db.write(users.add_user, "ana", admin=False)
    old = await start_turn(db)
    new = await claim_execution(db, old)
    principals = [await authenticate(db, create_execution_key(db.encryptor, attempt)) for attempt in (old, new)]
    assert [principal and principal.name for principal in principals] == [None, "ana"]


async def test_budget_check_sees_queued_charges(db):
    """The charges are another execution's, not awaited, and its own in the same batch."""
    spender, checker = await start_turn(db), await start_turn(db)
    charge = RedactedEvent(ModelResponded(1, 0, Usage(input_tokens=1, cost_usd=0.25), profile="test"), now_ms())
    for number in (1, 2):
        db.write_best_effort(attempts.record_batch, Batch(spender, number, [charge]), attempts.noop_operation)
    assert await db.write(attempts.record_batch, Batch(checker, 1, [charge]), attempts.read_month_cost) == 0.75


async def test_oversized_usage_fails_only_its_batch(db):
    turns = await start_turn(db), await start_turn(db)
    charge = RedactedEvent(ModelResponded(1, 0, Usage(input_tokens=2**63), profile="test"), now_ms())
    oversized = db.write(attempts.record_batch, Batch(turns[0], 1, [charge]), attempts.noop_operation)
    error, result = await asyncio.gather(oversized, record_batch(db, turns[1], 1, "one"), return_exceptions=True)
    assert (isinstance(error, OverflowError | psycopg.DataError), result) == (True, None)
