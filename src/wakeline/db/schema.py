"""The tables. Invariants are unique indexes, so that no bug in a higher layer can break them.

Table and column names are stored in backups and in the associated data of encrypted values. So the table
`executions` is named `commands` in SQL, and the column `execution_id` is named `command_id` where
`_make_execution_id` defines it.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    SmallInteger,
    Table,
    Text,
    text,
)

metadata = MetaData()


def is_in_metadata(name: str | None, kind: str, parents: object) -> bool:
    """Alembic's `include_name` hook. It excludes the search index, whose definition differs by database."""
    return not (kind == "table" and name and name.startswith("search"))


def _make_required(name: str, sql_type: Any = Text) -> Column[Any]:
    return Column(name, sql_type, nullable=False)


def _make_execution_id(*, primary_key: bool = False) -> Column[str]:
    return Column("command_id", Text, key="execution_id", nullable=False, primary_key=primary_key)


def _make_json(name: str) -> Column[str]:
    return Column(name, Text, nullable=False, info={"codec": "json"})


def _make_encrypted(name: str) -> Column[bytes]:
    return Column(name, LargeBinary, info={"codec": "encrypted"})


def _make_partial_index(name: str, *columns: str, where: str, unique: bool = False) -> Index:
    return Index(name, *columns, unique=unique, sqlite_where=text(where), postgresql_where=text(where))


settings = Table("settings", metadata, Column("name", Text, primary_key=True), _make_required("value"))

users = Table(
    "users",
    metadata,
    Column("id", Text, primary_key=True),
    _make_required("name"),
    _make_required("admin", Boolean),
    _make_required("created_at", BigInteger),
    _make_required("removed", Boolean),
    Index("one_user_per_name", "name", unique=True),
)

keys = Table(
    "keys",
    metadata,
    Column("digest", Text, primary_key=True),
    _make_required("user_id"),
    _make_required("kind"),
    _make_required("created_at", BigInteger),
    Column("expires_at", BigInteger),
)

sessions = Table(
    "sessions",
    metadata,
    Column("id", Text, primary_key=True),
    _make_required("owner"),
    _make_required("conversation_id"),
    _make_required("thread_id"),
    _make_required("profile"),
    _make_required("workspace"),
    _make_encrypted("title"),
    _make_required("created_at", BigInteger),
    _make_required("updated_at", BigInteger),
    Column("run_id", Text),
    _make_required("turn_count", Integer),
    Column("last_trace_id", Text),
    Column("native_thread", Text, key="native_thread_id"),
    Index("sessions_by_owner", "owner", "updated_at"),
    Index("sessions_by_time", "updated_at"),
)

turns = Table(
    "turns",
    metadata,
    _make_required("session_id"),
    _make_required("number", Integer),
    _make_required("owner"),
    _make_required("trace_id"),
    PrimaryKeyConstraint("session_id", "number"),
    Index("turns_by_trace", "trace_id", "owner", unique=True),
    sqlite_with_rowid=False,
)

runs = Table(
    "runs",
    metadata,
    Column("id", Text, primary_key=True),
    _make_required("owner"),
    Column("session_id", Text),
    _make_required("created_at", BigInteger),
    _make_required("canceled", Boolean),
    _make_required("last_command_seq", BigInteger),
    _make_required("last_event_seq", BigInteger),
    Index("runs_by_session", "session_id"),
    sqlite_with_rowid=False,
)

# Each execution's request and status. The next four tables hold the other parts of the `Execution` record.
executions = Table(
    "commands",
    metadata,
    Column("id", Text, primary_key=True),
    _make_required("owner"),
    _make_required("trace_id"),
    _make_required("kind"),
    _make_required("workspace"),
    _make_json("policy"),
    _make_required("fingerprint"),
    _make_required("created_at", BigInteger),
    _make_required("run_id"),
    _make_required("seq", BigInteger),
    _make_required("root_execution_id"),
    Column("parent_execution_id", Text),
    Column("lineage_lock", Text),
    Column("session_id", Text),
    Column("conversation_id", Text),
    Column("thread_id", Text),
    Column("turn", Integer),
    Column("profile", Text),
    Column("provider", Text),
    Column("model", Text),
    Column("preview", Text),
    _make_required("status"),
    Column("started_at", BigInteger),
    Column("finished_at", BigInteger),
    Column("restored_at", BigInteger),
    Index("one_command_per_trace", "trace_id", "owner", unique=True),
    Index("commands_by_run", "run_id", "seq", unique=True),
    Index("commands_by_session", "session_id", "turn", unique=True),
    Index("commands_by_owner", "owner", "created_at"),
    Index("commands_by_status", "status", "created_at"),
    Index("commands_by_kind", "kind", "created_at"),
    Index("commands_by_owner_and_status", "owner", "status", "created_at"),
    Index("commands_by_owner_and_kind", "owner", "kind", "created_at"),
    Index("commands_by_time", "created_at"),
    _make_partial_index(
        "one_active_command_per_session", "session_id", where="status IN ('running', 'paused')", unique=True
    ),
    _make_partial_index("commands_unfinished", "session_id", "turn", where="finished_at IS NULL"),
    _make_partial_index("imports_by_conversation", "conversation_id", where="kind = 'import'"),
    _make_partial_index("retries_by_root", "root_execution_id", where="parent_execution_id IS NOT NULL"),
    _make_partial_index(
        "one_unfinished_retry", "lineage_lock", where="lineage_lock IS NOT NULL AND finished_at IS NULL", unique=True
    ),
)


def _make_part_table(name: str, *items: Column[Any] | Index) -> Table:
    return Table(name, metadata, Column("execution_id", Text, primary_key=True), *items, sqlite_with_rowid=False)


# A row for each execution of a workflow. `owner` and `created_at` are copied from `executions` for the indexes.
workflow_executions = _make_part_table(
    "workflow_executions",
    _make_required("owner"),
    _make_required("created_at", BigInteger),
    Column("workflow_id", Text, key="id"),
    Column("version", Integer),
    Column("name", Text),
    Column("rerun_of", Text),
    Column("rerun_iteration", Text),
    _make_required("failed_iterations", Integer),
    _make_partial_index("executions_by_workflow", "id", "created_at", where="workflow_id IS NOT NULL"),
    _make_partial_index(
        "executions_by_owner_and_workflow", "owner", "id", "created_at", where="workflow_id IS NOT NULL"
    ),
    _make_partial_index("executions_with_failed_iterations", "created_at", where="failed_iterations > 0"),
)

# A row for each unfinished execution.
execution_queue = _make_part_table(
    "execution_queue",
    Column("waiting_for", Text),
    _make_required("cancel_requested", Boolean),
    _make_required("pause_requested", Boolean),
    Column("exclusive_workspace_path", Text),
    Column("closes_at", BigInteger),
    _make_partial_index("open_traces_by_time", "closes_at", where="closes_at IS NOT NULL"),
    _make_partial_index(
        "one_active_execution_per_path",
        "exclusive_workspace_path",
        where="exclusive_workspace_path IS NOT NULL AND coalesce(waiting_for, '') <> 'queue'",
        unique=True,
    ),
)

# A row for each execution. Every batch updates it, so it has no secondary index.
execution_leases = _make_part_table(
    "execution_leases",
    _make_required("attempt", Integer),
    _make_json("claims"),
    Column("owner_id", Text),
    _make_required("batch_number", BigInteger),
    _make_required("event_count", BigInteger),
)

# A row for each execution that has finished or was pinned.
execution_retention = _make_part_table(
    "execution_retention",
    Column("trace_expires_at", BigInteger),
    _make_required("is_trace_deleted", Boolean),
    _make_required("is_pinned", Boolean),
    _make_partial_index("traces_by_expiry", "trace_expires_at", where="NOT is_trace_deleted AND NOT is_pinned"),
)

# The deleted members of a lineage that still has others. A retry must know that their results are missing.
deleted_members = Table(
    "deleted_members",
    metadata,
    _make_required("root_execution_id"),
    _make_required("execution_id"),
    Column("lineage_lock", Text),
    PrimaryKeyConstraint("root_execution_id", "execution_id"),
)

events = Table(
    "events",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
    _make_required("run_id"),
    _make_required("seq", BigInteger),
    _make_execution_id(),
    _make_required("at", BigInteger),
    Column("node", Text),
    _make_required("late", Boolean),
    # These two are derived from the body, so that a page of rows or logs is found without decoding other events.
    _make_required("level", SmallInteger),
    # The key that links two events, such as a tool call and its result.
    Column("pair", Text),
    # JSON, in a Zstandard frame if it is long.
    _make_required("body", LargeBinary),
    # The `hash_owner` value under which the event is in the search index, or NULL if it is not indexed.
    Column("indexed_for", Integer),
    Index("one_event_per_seq", "run_id", "seq", unique=True),
    Index("events_by_command", "execution_id", "seq"),
)

# An index of the iterations' events, derived from them as they are appended.
iterations = Table(
    "iterations",
    metadata,
    _make_execution_id(),
    # The path of the loop node.
    _make_required("container"),
    _make_required("position", Integer),
    _make_required("status"),
    _make_required("started_seq", BigInteger),
    Column("ended_seq", BigInteger),
    PrimaryKeyConstraint("execution_id", "container", "position"),
    _make_partial_index(
        "iterations_unsuccessful", "execution_id", "status", "container", "position", where="status <> 'completed'"
    ),
    sqlite_with_rowid=False,
)

# The ids of the spans that a trace has received, so that a resent span is stored once.
spans = Table(
    "spans",
    metadata,
    _make_execution_id(),
    _make_required("span_id"),
    PrimaryKeyConstraint("execution_id", "span_id"),
    sqlite_with_rowid=False,
)

workflows = Table(
    "workflows",
    metadata,
    Column("key", Text, primary_key=True),
    _make_required("owner"),
    _make_required("id"),
    _make_required("version", Integer),
    _make_required("name"),
    _make_encrypted("description"),
    _make_encrypted("definition"),
    _make_required("created_at", BigInteger),
    _make_required("newest", Boolean),
    Index("one_workflow_per_version", "owner", "id", "version", unique=True),
)

results = Table(
    "results",
    metadata,
    _make_execution_id(primary_key=True),
    _make_required("status"),
    _make_required("seq", BigInteger),
    _make_required("event_count", BigInteger),
    _make_required("finished_at", BigInteger),
    _make_json("summary"),
    Column("archive_ref", Text),
    _make_encrypted("error"),
)


def _make_values_table(name: str, *extra_columns: Column[Any]) -> Table:
    columns = _make_execution_id(), _make_required("name"), _make_required("data", LargeBinary)
    return Table(name, metadata, *columns, *extra_columns, PrimaryKeyConstraint("execution_id", "name"))


contents = _make_values_table("contents")
# `full_name` is set if `name` is a digest (see `shorten_key`).
checkpoints = _make_values_table("checkpoints", Column("full_name", Text))

# The learned secrets of a session or another scope, which stay masked in it. `data` is encrypted.
masked_values = Table(
    "masked_values", metadata, Column("scope_id", Text, primary_key=True), _make_required("data", LargeBinary)
)

approvals = Table(
    "approvals",
    metadata,
    Column("id", Text, primary_key=True),
    _make_execution_id(),
    _make_required("key"),
    Column("node", Text),
    _make_required("tool"),
    _make_encrypted("arguments"),
    _make_required("requested_at", BigInteger),
    _make_required("expires_at", BigInteger),
    _make_encrypted("decision"),
    _make_encrypted("grant_scope"),
    Index("one_approval_per_step", "execution_id", "key", unique=True),
    _make_partial_index("approvals_open", "execution_id", "requested_at", where="decision IS NULL"),
)

grants = Table(
    "grants",
    metadata,
    Column("id", Text, primary_key=True),
    _make_required("session_id"),
    _make_required("digest"),
    _make_encrypted("tool"),
    _make_encrypted("scope"),
    _make_required("granted_by"),
    _make_execution_id(),
    _make_required("request_id"),
    _make_required("created_at", BigInteger),
    Index("one_grant_per_scope", "session_id", "digest", unique=True),
    Index("grants_by_command", "execution_id"),
)

archives = Table(
    "archives",
    metadata,
    Column("ref", Text, primary_key=True),
    _make_execution_id(),
    Column("node", Text),
    _make_required("after_seq", BigInteger),
    _make_required("last_seq", BigInteger),
    _make_json("policy"),
    _make_required("terminal_status"),
    Column("error_code", Text),
    _make_required("finished_at", BigInteger),
    _make_required("expires_at", BigInteger),
    _make_required("state"),
    Column("checksum", Text),
    Index("archives_by_command", "execution_id"),
    Index("archives_by_state", "state", "expires_at"),
)

# Data of deleted records that is still to be removed. The deleting transaction adds it, so a crash leaves no orphan.
deletion_queue = Table(
    "deletion_queue", metadata, _make_required("kind"), _make_required("name"), PrimaryKeyConstraint("kind", "name")
)

# Tombstones of deleted sessions whose turns are still being removed in batches. Those turns are hidden.
deleted_sessions = Table("deleted_sessions", metadata, Column("session_id", Text, primary_key=True))

# Imports whose events are being written in batches, and whose execution does not exist yet.
staged_imports = Table("staged_imports", metadata, Column("execution_id", Text, primary_key=True))

usage = Table(
    "usage",
    metadata,
    _make_required("owner"),
    _make_required("day"),
    _make_required("profile"),
    *(
        _make_required(name, BigInteger)
        for name in ("executions", "failures", "duration_ms", "input_tokens", "output_tokens")
    ),
    _make_required("cost_usd", Double),
    # How many responses had a price, and how many had none.
    _make_required("priced", BigInteger),
    _make_required("unpriced", BigInteger),
    PrimaryKeyConstraint("owner", "day", "profile"),
)

outbox = Table(
    "outbox",
    metadata,
    Column("id", Text, primary_key=True),
    _make_execution_id(),
    _make_required("seq", BigInteger),
    _make_required("due_at", BigInteger),
    _make_required("tries", Integer),
    Index("outbox_by_time", "due_at", "seq"),
)

# Ended executions that `[otlp] endpoint` has not yet received. A process that is sending one moves `due_at` ahead.
export_queue = Table(
    "export_queue",
    metadata,
    _make_execution_id(primary_key=True),
    _make_required("due_at", BigInteger),
    Index("export_queue_by_time", "due_at"),
)

# The lease of each live worker of a cluster.
runners = Table("runners", metadata, Column("id", Text, primary_key=True), _make_required("expires_at", BigInteger))

# A cluster's model requests, in progress or waiting. They are admitted in the order of (number, id).
tickets = Table(
    "tickets",
    metadata,
    Column("id", Text, primary_key=True),
    _make_required("profile"),
    _make_required("number", BigInteger),
    _make_required("runner_id"),
    Column("owner", Text),
    Index("tickets_in_order", "profile", "number"),
)

audit = Table(
    "audit",
    metadata,
    Column("id", Text, primary_key=True),
    _make_required("at", BigInteger),
    _make_required("actor"),
    _make_required("action"),
    Column("owner", Text),
    _make_required("target"),
    # The condition is always true, and hides the index from queries that omit it. Otherwise PostgreSQL would scan
    # this index to filter by a rare actor.
    _make_partial_index("audit_by_time", "at", where="id <> ''"),
    Index("audit_by_owner", "owner", "at"),
    Index("audit_by_actor", "actor", "at"),
    Index("audit_by_action", "action", "at"),
    Index("audit_by_owner_and_action", "owner", "action", "at"),
)
