"""The migrations, on rows that the recorded release in `tests/release` does not have."""

import contextlib
import hashlib

import msgspec
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData

from tests.storage.support import POLICY
from wakeline.core.records import Claim, Lease, QueueEntry, RetentionState, WorkflowDetails
from wakeline.db import migrations, schema
from wakeline.storage import deletion_queue, executions, imports, users
from wakeline.storage.store import open_backend, open_store
from wakeline.storage.tables import EXECUTIONS

pytestmark = pytest.mark.anyio


def make_command_row(id, **columns):
    """Returns a row of `commands` in schema 0001."""
    defaults = {"owner": "ana", "kind": "turn", "workspace": "default", "policy": msgspec.json.encode(POLICY).decode()}
    defaults |= {"fingerprint": "", "status": "failed", "finished_at": 2, "claims": "[]"}
    defaults |= dict.fromkeys(["created_at", "seq", "failed_iterations", "attempt", "batch", "event_count"], 0)
    defaults |= dict.fromkeys(["cancel_requested", "pause_requested", "trace_swept", "pinned"], False)
    return defaults | {"id": id, "trace_id": id, "run_id": id} | columns


@contextlib.asynccontextmanager
async def open_upgraded_database(data_dir, config, **rows_by_table):
    """Inserts the rows into schema 0001, and then opens the store."""
    with (
        contextlib.closing(open_backend(data_dir, config)) as backend,
        backend.open_connection(writing=True) as connection,
    ):
        migrations.upgrade_schema(connection, "0001")
        (old_schema := MetaData()).reflect(connection, only=list(rows_by_table))
        for table, rows in rows_by_table.items():
            for row in rows:
                connection.execute(old_schema.tables[table].insert(), row)
    async with open_store(data_dir, config) as store:
        yield store.db


async def test_migrations_match_schema(db):
    with db.backend.open_connection(writing=False) as connection:
        context = MigrationContext.configure(connection, opts={"include_name": schema.is_in_metadata})
        assert compare_metadata(context, schema.metadata) == []


async def test_migrations_keep_partial_index_conditions(db):
    """Alembic's comparison ignores the conditions, and SQLite recreates a table's indexes to drop a column."""
    option = f"{db.backend.dialect.name}_where"

    def list_partial_indexes(metadata):
        indexes = (index for table in metadata.tables.values() for index in table.indexes)
        return sorted(index.name for index in indexes if index.dialect_kwargs.get(option) is not None)

    with db.backend.open_connection(writing=False) as connection:
        (actual := MetaData()).reflect(connection, only=list(schema.metadata.tables))
    assert list_partial_indexes(actual) == list_partial_indexes(schema.metadata)


async def test_upgrade_splits_commands(config, tmp_path):
    queue = {
        "status": "paused",
        "finished_at": None,
        "waiting_for": "resume",
        "pause_requested": True,
        "place": "/repo",
    }
    lease = {"attempt": 2, "claims": '[[2, "rnr", 5]]', "holder": "rnr", "batch": 3, "event_count": 4}
    workflow = {"workflow_id": "invoices", "workflow_version": 2, "workflow_name": "Pay", "failed_iterations": 1}
    commands = [
        make_command_row("paused", **queue, **lease, pinned=True),
        make_command_row(
            "expired", kind="workflow", folder="expired", **workflow, trace_expires_at=7, trace_swept=True
        ),
        make_command_row("open", kind="otlp", status="running", finished_at=None, closes_at=9),
    ]
    async with open_upgraded_database(tmp_path, config, commands=commands) as db:
        paused, expired, open_trace = [await db.read(executions.get_execution, row["id"]) for row in commands]
    assert paused.queue == QueueEntry("resume", pause_requested=True, exclusive_workspace_path="/repo")
    assert (paused.lease, paused.retention) == (
        Lease(2, (Claim(2, "rnr", 5),), "rnr", 3, 4),
        RetentionState(is_pinned=True),
    )
    assert expired.workflow == WorkflowDetails("invoices", 2, "Pay", failed_iterations=1)
    assert (expired.retention, open_trace.queue) == (RetentionState(7, is_trace_deleted=True), QueueEntry(closes_at=9))


async def test_upgrade_links_root_and_parent(config, tmp_path):
    workflow = {"kind": "workflow", "folder": "flow"}
    commands = [
        make_command_row("turn", turn=1),
        make_command_row("retry", turn=2, retry_of="turn"),
        make_command_row("second_retry", turn=3, retry_of="retry"),
        make_command_row("flow", **workflow),
        make_command_row("rerun", **workflow, rerun_of="flow"),
        make_command_row("rerun_retry", **workflow, rerun_of="flow", retry_of="rerun"),
    ]
    async with open_upgraded_database(tmp_path, config, commands=commands) as db:
        stored = await db.read(EXECUTIONS.find_all)
    assert {row.id: (row.root_execution_id, row.parent_execution_id, row.retry_of) for row in stored} == {
        "turn": ("turn", None, None),
        "retry": ("turn", "turn", "turn"),
        "second_retry": ("turn", "retry", "retry"),
        "flow": ("flow", None, None),
        "rerun": ("flow", "flow", None),
        "rerun_retry": ("flow", "rerun", "rerun"),
    }


async def test_upgrade_splits_trash(config, tmp_path):
    trash = [{"kind": kind, "name": f"old_{kind}"} for kind in ("archive", "trace", "folder", "session", "staged")]
    commands = [make_command_row("hidden", session_id="old_session")]
    async with open_upgraded_database(tmp_path, config, trash=trash, commands=commands) as db:
        assert await db.read(executions.find_visible_execution, "hidden") is None
        assert await db.write(imports.abandon_stale_imports)
        queued = [await db.read(deletion_queue.list_queued_names, kind) for kind in ("archive", "trace", "directory")]
    assert queued == [["old_archive"], ["old_staged", "old_trace"], ["old_folder"]]


async def test_upgrade_links_keys_to_user_ids(config, tmp_path):
    names = ("ana", "ben")
    old_users = [{"name": name, "admin": name == "ana", "created_at": 1, "removed": False} for name in names]
    keys = [
        {"digest": hashlib.sha256(name.encode()).hexdigest(), "owner": name, "kind": "api", "created_at": 1}
        for name in names
    ]
    async with open_upgraded_database(tmp_path, config, users=old_users, keys=keys) as db:
        ana, ben = [await db.read(users.find_user_by_token, name, "api") for name in names]
    assert [(user.id[:4], user.name, user.admin) for user in (ana, ben)] == [
        ("usr_", "ana", True),
        ("usr_", "ben", False),
    ]
    assert ana.id != ben.id
