"""Group commit, the order of lanes, and how one operation's error is separated from an outage."""

import asyncio
import random
import sqlite3
import threading

import psycopg
import pytest
from sqlalchemy import text

from tests.storage.support import create_session, submit_turn
from wakeline.core.errors import UnavailableError
from wakeline.db.database import WriteScope, write_scope
from wakeline.storage import attempts, users
from wakeline.storage.tables import SESSIONS

pytestmark = pytest.mark.anyio


async def test_constraint_violation_fails_only_its_operation(db):
    session = await create_session(db)
    group = submit_turn(db, session), db.write(SESSIONS.insert, session), submit_turn(db, session)
    before, duplicate, after = await asyncio.gather(*group, return_exceptions=True)
    assert "unique" in str(duplicate).lower()
    assert (before.seq, after.seq) == (1, 2)
    assert set(await db.read(attempts.list_unfinished_native_ids)) == {before.id, after.id}


async def test_data_error_fails_only_its_operation(db, store_url):
    def write_bad_data(tx):
        if store_url:
            # SQLSTATE 54000: the index entry is too large.
            tx.execute(text("INSERT INTO settings VALUES (:name, '')"), name=random.Random(0).randbytes(4000).hex())
        else:
            tx.execute(text("SELECT abs(-9223372036854775807 - 1)"))

    def add_user(name):
        return db.write(users.add_user, name, admin=False)

    _, error, _ = await asyncio.gather(
        add_user("ana"), db.write(write_bad_data), add_user("bob"), return_exceptions=True
    )
    assert isinstance(error, psycopg.errors.ProgramLimitExceeded if store_url else sqlite3.OperationalError)
    assert [user.name for user in await db.read(users.list_users)] == ["ana", "bob"]


@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
async def test_store_survives_postgres_restart(db, postgres):
    session = await create_session(db)
    first = await submit_turn(db, session)
    postgres.stop()
    try:
        for start_request in (lambda: submit_turn(db, session), lambda: db.read(attempts.list_unfinished_native_ids)):
            with pytest.raises(UnavailableError):
                await start_request()
    finally:
        postgres.start()
    second = await submit_turn(db, session)
    assert (second.seq, set(await db.read(attempts.list_unfinished_native_ids))) == (2, {first.id, second.id})


@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
async def test_blocked_lane_delays_only_its_writes_and_barriers(db):
    may_continue, order = threading.Event(), []

    @write_scope(lambda name, scope: scope)
    def record_name(tx, name, scope):
        if name == "blocked":
            may_continue.wait()
        order.append(name)

    blocked = db.write(record_name, "blocked", WriteScope("a", []))
    same_lane = db.write(record_name, "same lane", WriteScope("a", []))
    other_lane = db.write(record_name, "other lane", WriteScope("b", []))
    barrier = db.write(record_name, "barrier", WriteScope("b", [], is_barrier=True))
    unscoped = db.write(lambda tx: order.append("unscoped"))
    await other_lane
    await db.write(record_name, "later lane", WriteScope("c", []))
    may_continue.set()
    await asyncio.gather(blocked, same_lane, barrier, unscoped)
    assert order == ["other lane", "later lane", "blocked", "same lane", "barrier", "unscoped"]


@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
async def test_deadlock_is_retried(db):
    first_locks_taken = {"a": threading.Event(), "b": threading.Event()}

    @write_scope(lambda key, other_key: WriteScope(key, [key]))
    def lock_both(tx, key, other_key):
        tx.fetch_value(text("SELECT 1"))
        first_locks_taken[key].set()
        first_locks_taken[other_key].wait()
        tx.acquire_locks(other_key)
        return key

    assert await asyncio.gather(db.write(lock_both, "a", "b"), db.write(lock_both, "b", "a")) == ["a", "b"]


async def test_deferred_error_is_attributed_to_its_operation(db):
    """On PostgreSQL the failed insert is reported only when a later operation of the group waits for a result."""
    session = await create_session(db)
    group = db.write(SESSIONS.insert, session), db.write(users.add_user, "ana", admin=False)
    error, key = await asyncio.gather(*group, return_exceptions=True)
    assert ("unique" in str(error).lower(), key[:4]) == (True, "wlk_")
