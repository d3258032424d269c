"""Operations stay correct and bounded when there are more records than one batch holds."""

import asyncio

import pytest

from tests.storage.support import (
    create_execution,
    create_session,
    finish_execution,
    make_draft,
    make_searchable_event,
    start_turn,
    submit_turn,
)
from wakeline.auth.authorization import Principal
from wakeline.core.concurrency import TimeSlice
from wakeline.core.errors import NotFoundError, UnauthenticatedError, UnavailableError
from wakeline.core.events import ExecutionEnded, NodeEnded, NodeStarted, RedactedEvent
from wakeline.core.records import Outcome, Summary
from wakeline.core.time import now_ms
from wakeline.db.schema import staged_imports
from wakeline.executions import search
from wakeline.maintenance.erasure import erase_user
from wakeline.projections.fingerprint import TurnFingerprint
from wakeline.storage import deletion_queue, events, imports, listing, retention, sessions, users
from wakeline.storage.listing import ExecutionFilters
from wakeline.storage.tables import EXECUTIONS

pytestmark = pytest.mark.anyio

ANA = Principal("ana")
FOX = make_searchable_event("fox")


def search_for_fox(db):
    return search.search_executions(db, ExecutionFilters(q="fox"), 1)


async def test_filtered_search_skips_many_newer_matches(db, monkeypatch):
    monkeypatch.setattr(search, "MAX_EVENTS_SEARCHED", 1000)

    def store_executions(tx):
        *older, newest = [create_execution(tx, "a red fox", created_at=1 + index // 40) for index in range(81)]
        # Their events interleave, and the latest with both words does not have the phrase.
        for execution in older:
            events.insert_and_count_events(tx, execution, [make_searchable_event("a fox that is red")])
        events.insert_and_count_events(tx, newest, [make_searchable_event("a red fox")] * 12_000)
        return [execution.id for execution in older]

    older_ids, filters = await db.write(store_executions), ExecutionFilters(q='"red fox"', until=3)
    all_hits, first_hits = [await search.search_executions(db, filters, limit) for limit in (100, 30)]
    assert sorted(execution.id for execution, _ in all_hits) == sorted(older_ids)
    assert first_hits == all_hits[:30]


async def test_opening_event_is_found_at_any_distance(db):
    turn = await start_turn(db)
    starts = [RedactedEvent(NodeStarted("set"), now_ms(), f"n{number}") for number in range(2000)]
    last_seq = await db.write(events.insert_and_count_events, turn, starts)
    await db.write(
        events.insert_and_count_events, turn, [RedactedEvent(NodeEnded("set", "completed", 0), now_ms(), "n0")]
    )
    opening = await db.read(events.list_opening_events, turn.id, ["n0", "n1999", "none"], last_seq)
    assert sorted((event.seq, event.node) for event in opening) == [(last_seq - 1999, "n0"), (last_seq, "n1999")]


async def test_deleted_long_session_is_hidden_until_collected(db, services):
    session = await create_session(db)
    turns = await asyncio.gather(*(submit_turn(db, session) for _ in range(100)))
    await asyncio.gather(*(db.write(finish_execution, turn.id, status="canceled") for turn in turns))
    await db.write(events.insert_and_count_events, turns[-1], [FOX])
    await db.write(retention.delete_session, session, "ana")
    remaining = await db.read(EXECUTIONS.find_all)
    assert 0 < len(remaining) < 100

    assert await db.read(listing.list_executions, ExecutionFilters(), 0, 100) == []
    assert await search_for_fox(db) == []
    for name in (name for turn in turns for name in (turn.id, turn.trace_id)):
        with pytest.raises(NotFoundError):
            await services.access.get_execution(ANA, name)
    with pytest.raises(NotFoundError):
        await db.write(retention.set_pinned, remaining[0].id, "ana", pinned=True)

    await services.garbage_collector.collect_garbage()
    assert await db.read(EXECUTIONS.find_all) == []
    assert await db.read(sessions.list_turn_entries, session.id, 0, 100) == []
    assert not await db.read(deletion_queue.has_pending_deletions)


async def test_staged_import_is_hidden_and_expires(db, services, monkeypatch):
    draft = make_draft(kind="import")
    await db.write(users.add_user, "ana", admin=False)
    await db.write(imports.stage_events, draft, [FOX], is_first=True)
    await services.garbage_collector.collect_garbage()
    assert (await db.read(events.count_events, draft.id), await search_for_fox(db)) == (1, [])

    monkeypatch.setattr(imports, "STAGING_TIMEOUT", -1)
    await services.garbage_collector.collect_garbage()
    assert await db.read(events.count_events, draft.id) == 0
    assert await db.read(lambda tx: tx.fetch_rows(staged_imports.select())) == []
    with pytest.raises(UnavailableError):
        await db.write(imports.stage_events, draft, [FOX], is_first=False)


async def test_imports_with_same_id_stay_distinct(db):
    await db.write(users.add_user, "ana", admin=False)

    async def import_turn(fact):
        draft = make_draft(kind="import", trace_id="imp_ab", created_at=1)
        turn_events, outcome = [FOX, RedactedEvent(ExecutionEnded("completed"), 2)], Outcome("completed", 2, "Done.")
        fingerprint = TurnFingerprint(frozenset([fact]), 0, 0, 2)
        turn = imports.ImportedExecution(draft, "fox", turn_events, outcome, Summary(), fingerprint, [])
        return (await db.write(imports.import_turn, turn, is_staged=False))[0]

    first, repeated = [await import_turn(fact) for fact in range(12)], [await import_turn(fact) for fact in range(12)]
    assert [result.outcome for result in first + repeated] == ["new"] * 12 + ["known"] * 12
    assert [result.trace_id for result in first] == [result.trace_id for result in repeated]


async def test_erasure_stops_only_that_users_import(store, db):
    erased, other = (make_draft(kind="import", trace_id="imp", owner=owner) for owner in ("ana", "bob"))
    for draft in (erased, other):
        await db.write(users.add_user, draft.owner, admin=False)
        await db.write(imports.stage_events, draft, [FOX], is_first=True)

    await erase_user(store, "ana", dry_run=False)
    await db.write(imports.stage_events, other, [FOX], is_first=False)
    with pytest.raises(UnauthenticatedError):
        await db.write(imports.stage_events, erased, [FOX], is_first=True)
    assert [await db.read(events.count_events, draft.id) for draft in (erased, other)] == [0, 2]


@pytest.mark.parametrize("view", ["export", "trace"])
@pytest.mark.parametrize("loss", ["deleted", "expired"])
async def test_trace_lost_during_read_is_reported(db, services, monkeypatch, view, loss):
    turn = await submit_turn(db, await create_session(db))
    await db.write(events.insert_and_count_events, turn, [FOX] * 300)
    await db.write(finish_execution, turn.id, status="canceled")

    async def collect_between_batches(_):
        monkeypatch.undo()
        if loss == "deleted":
            await db.write(retention.delete_execution, turn.id, "ana")
        else:
            await db.write(retention.expire_batch, 2 * now_ms())
        await db.write(deletion_queue.delete_trace_batch)

    monkeypatch.setattr(TimeSlice, "yield_if_expired", collect_between_batches)
    queries = services.executions
    request = queries.load_export(ANA, turn) if view == "export" else queries.get_trace(turn, 0, 1000)
    if loss == "deleted":
        with pytest.raises(NotFoundError):
            await request
    else:
        response = await request
        assert ((response.inspection if view == "export" else response).trace_status, response.events) == (
            "expired",
            [],
        )
