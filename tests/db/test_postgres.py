"""Failures that only PostgreSQL has: terminated or half-open connections, and a primary that became a replica."""

import asyncio
import contextlib
import os
import signal
import socket
import threading

import psutil
import psycopg
import pytest
from sqlalchemy import text

from tests.support.server import find_processes_named, make_unique_text, wait_until
from tests.workflows.support import make_shell, make_workflow
from wakeline.config import Config
from wakeline.core.errors import ConflictError, InvalidInputError, UnavailableError
from wakeline.db.database import WriteScope, write_scope
from wakeline.storage import users
from wakeline.storage.store import open_store

pytestmark = pytest.mark.anyio

SELECT_LOCK_HOLDERS = """
SELECT pid FROM pg_locks JOIN pg_database ON database = pg_database.oid
WHERE datname = current_database() AND locktype = 'advisory' AND objid::bigint % 256 = 2
"""
SELECT_WRITER_STATES = """
SELECT DISTINCT state FROM pg_stat_activity JOIN pg_locks USING (pid)
WHERE datname = current_database() AND locktype = 'advisory'
"""


@pytest.fixture
def store_url(postgres):
    return postgres.create_database()


def disconnect_all(url, *setup_statements):
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in setup_statements:
            connection.execute(statement.format(database=connection.info.dbname))
        others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        connection.execute(f"SELECT pg_terminate_backend(pid, 5000) {others}")


async def test_non_utf8_database_is_rejected(store_url, tmp_path):
    with psycopg.connect(store_url, autocommit=True) as connection:
        connection.execute(
            f"CREATE DATABASE {connection.info.dbname}a ENCODING SQL_ASCII LOCALE 'C' TEMPLATE template0"
        )
    with pytest.raises(InvalidInputError, match="SQL_ASCII"):
        async with open_store(tmp_path, Config(store={"url": f"{store_url}a"})):
            pass


async def test_server_writes_only_while_holding_lock(config, store_url, tmp_path):
    async with open_store(tmp_path, config, serving=True) as first:
        disconnect_all(store_url)
        async with open_store(tmp_path, config, serving=True):
            with pytest.raises(UnavailableError, match="another server"):
                await first.db.write(users.add_user, "ana", admin=False)
        disconnect_all(store_url)
        await first.db.write(users.add_user, "ana", admin=False)
        with pytest.raises(ConflictError):
            async with open_store(tmp_path, config, serving=True):
                pass


@pytest.mark.standalone
def test_idle_server_reacquires_lock(serve, store_url):
    server = serve(store_url=store_url)
    before = server.run_sql(SELECT_LOCK_HOLDERS)
    disconnect_all(store_url)
    wait_until(lambda: server.run_sql(SELECT_LOCK_HOLDERS) not in ([], before))
    assert "Another server is using" in server.run_cli("serve", *server.store_options, "--port", 0, status=1).stderr
    assert server.stop() == 0


@pytest.mark.standalone
async def test_displaced_server_stops_with_its_processes(serve, config, store_url):
    server, name = serve(store_url=store_url), make_unique_text("sleeper")
    server.ana.run(make_workflow({"sleep": make_shell(f"exec -a {name} sleep 100")}))
    wait_until(lambda: find_processes_named(name))
    # Stopped, so that it cannot reconnect first.
    server.process.send_signal(signal.SIGSTOP)
    disconnect_all(store_url)
    async with open_store(server.data_dir, config, serving=True):
        server.process.send_signal(signal.SIGCONT)
        assert server.process.wait(30) == 1
    assert "Another server took the store" in server.log
    assert "Traceback" not in server.log
    assert not find_processes_named(name)


async def test_own_lost_connection_is_not_another_server(config, tmp_path):
    async with open_store(tmp_path, config, serving=True) as store:
        backend = store.db.backend
        descriptor = await store.db.write(lambda tx: tx.cursor.connection.fileno())
        # The writer's connection breaks while the database still sees it as open, as in a network partition.
        with socket.socket(fileno=os.dup(descriptor)), socket.socket() as unconnected:
            os.dup2(unconnected.fileno(), descriptor)
            assert await store.db.write(users.add_user, "ana", admin=False)
            assert backend.acquire_server_lock(shared=False)


async def test_read_only_replica_is_temporary_outage(store, store_url):
    disconnect_all(store_url, 'ALTER DATABASE "{database}" SET default_transaction_read_only = on')
    with pytest.raises(UnavailableError, match="read-only"):
        await store.db.write(users.add_user, "ana", admin=False)
    with psycopg.connect(store_url, autocommit=True, options="-c default_transaction_read_only=off") as connection:
        connection.execute(f'ALTER DATABASE "{connection.info.dbname}" RESET default_transaction_read_only')
    assert await store.db.write(users.add_user, "ana", admin=False)


@pytest.mark.standalone
def test_health_check_fails_while_database_hangs(serve, postgres, store_url):
    server = serve(store_url=store_url)
    postgres.freeze()
    sessions = psutil.Process(postgres.pid).children()
    try:
        for session in sessions:
            with contextlib.suppress(psutil.NoSuchProcess):
                session.suspend()
        assert server.ana.http.get("/healthz", timeout=20).status_code == 503
    finally:
        for session in sessions:
            with contextlib.suppress(psutil.NoSuchProcess):
                session.resume()
        postgres.thaw()
    wait_until(lambda: server.ana.http.get("/healthz").status_code == 200)


async def test_stalled_large_write_is_idle_in_transaction(db, store_url):
    """Only in that state does PostgreSQL's timeout release the locks of a frozen process."""
    is_stalled, may_continue = threading.Event(), threading.Event()

    def write_and_stall(tx):
        tx.fetch_value(text("SELECT 1"))
        tx.execute(text("INSERT INTO settings VALUES ('large', :value)"), value="x" * 200_000)
        is_stalled.set()
        may_continue.wait()

    write = db.write(write_and_stall)
    try:
        await asyncio.to_thread(is_stalled.wait)
        with psycopg.connect(store_url) as connection:
            states = connection.execute(SELECT_WRITER_STATES).fetchall()
    finally:
        may_continue.set()
    await write
    assert states == [("idle in transaction",)]


async def test_connection_limit_only_delays_writes(store_url, tmp_path):
    @write_scope(lambda lane: WriteScope(lane, [lane]))
    def write_slowly(tx, lane):
        tx.fetch_value(text("SELECT pg_sleep(0.02)"))
        return lane

    with psycopg.connect(store_url, autocommit=True) as connection:
        role = connection.info.dbname
        connection.execute(f"CREATE ROLE {role} LOGIN CONNECTION LIMIT 4; GRANT ALL ON SCHEMA public TO {role}")
    async with open_store(tmp_path, Config(store={"url": store_url.replace("//wakeline@", f"//{role}@")})) as store:
        lanes = list(map(str, range(30)))
        assert await asyncio.gather(*(store.db.write(write_slowly, lane) for lane in lanes)) == lanes


@pytest.mark.parametrize("lock_function", ["pg_advisory_lock", "pg_advisory_lock_shared"])
async def test_running_server_of_first_release_blocks_start(config, store_url, tmp_path, lock_function):
    """That release's standalone server took this lock exclusively, and its cluster shared it."""
    with psycopg.connect(store_url, autocommit=True) as connection:
        connection.execute(f"SELECT {lock_function}({0x57414B45_02})")
        with pytest.raises(ConflictError, match="Another server"):
            async with open_store(tmp_path, config, serving=True):
                pass
