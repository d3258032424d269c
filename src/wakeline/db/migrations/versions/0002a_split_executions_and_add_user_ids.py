"""Split `commands` and `trash`, link executions to their root and parent, and give users ids.

It also adds scoped grants, learned secrets, the export queue and a sequence of event ids, and shortens
keys that are too long to index.
"""

import hashlib
import secrets
from typing import Any

import sqlalchemy as sa
from alembic import op

# Development builds used "0002" for another schema, which must not pass as this one.
revision = "0002a"
down_revision = "0001"

_DROPPED_INDEXES = (
    "commands_by_folder commands_by_owner_and_workflow commands_by_workflow commands_pinned commands_to_close "
    "commands_to_sweep commands_unfinished one_active_command_per_place one_active_command_per_session"
)
_MOVED_COLUMNS = (
    "workflow_id workflow_version workflow_name retry_of rerun_of rerun_iteration folder place failed_iterations "
    "waiting_for cancel_requested pause_requested attempt claims holder batch event_count trace_expires_at closes_at "
    "trace_swept pinned"
)


def upgrade() -> None:
    _link_executions()
    _copy_execution_parts()
    _shrink_commands()
    _split_trash()
    _add_user_ids()
    _create_grants()
    _shorten_long_keys()
    op.add_column("tickets", sa.Column("owner", sa.Text))
    op.create_table("masked_values", _make_primary_key("scope_id"), _make_required("data", sa.LargeBinary))
    op.create_table("export_queue", _make_primary_key("command_id"), _make_required("due_at", sa.BigInteger))
    op.create_index("export_queue_by_time", "export_queue", ["due_at"])
    if op.get_bind().dialect.name == "postgresql":
        op.execute("CREATE SEQUENCE event_ids")


def _link_executions() -> None:
    """A workflow's `folder` is the id of its root. The root of a turn is found by following `retry_of`."""
    for name in ("root_execution_id", "parent_execution_id", "lineage_lock"):
        op.add_column("commands", sa.Column(name, sa.Text))
    op.add_column("commands", sa.Column("restored_at", sa.BigInteger))
    op.execute(
        "UPDATE commands SET root_execution_id = coalesce(folder, id), "
        "parent_execution_id = coalesce(retry_of, rerun_of)"
    )
    connection = op.get_bind()
    retries = sa.text("SELECT id, retry_of FROM commands WHERE kind = 'turn' AND retry_of IS NOT NULL ORDER BY turn")
    set_root = sa.text("UPDATE commands SET root_execution_id = :root_id WHERE id = :id")
    root_ids: dict[str, str] = {}
    for execution_id, parent_id in connection.execute(retries).all():
        root_ids[execution_id] = root_ids.get(parent_id, parent_id)
        connection.execute(set_root, {"root_id": root_ids[execution_id], "id": execution_id})
    op.create_table(
        "deleted_members",
        _make_primary_key("root_execution_id"),
        _make_primary_key("execution_id"),
        sa.Column("lineage_lock", sa.Text),
    )


def _copy_execution_parts() -> None:
    _create_part(
        "workflow_executions",
        "kind = 'workflow'",
        owner=_make_required("owner"),
        created_at=_make_required("created_at", sa.BigInteger),
        workflow_id=sa.Column("workflow_id", sa.Text),
        workflow_version=sa.Column("version", sa.Integer),
        workflow_name=sa.Column("name", sa.Text),
        rerun_of=sa.Column("rerun_of", sa.Text),
        rerun_iteration=sa.Column("rerun_iteration", sa.Text),
        failed_iterations=_make_required("failed_iterations", sa.Integer),
    )
    _create_part(
        "execution_queue",
        "finished_at IS NULL",
        waiting_for=sa.Column("waiting_for", sa.Text),
        cancel_requested=_make_required("cancel_requested", sa.Boolean),
        pause_requested=_make_required("pause_requested", sa.Boolean),
        place=sa.Column("exclusive_workspace_path", sa.Text),
        closes_at=sa.Column("closes_at", sa.BigInteger),
    )
    _create_part(
        "execution_leases",
        "true",
        attempt=_make_required("attempt", sa.Integer),
        claims=_make_required("claims"),
        holder=sa.Column("owner_id", sa.Text),
        batch=_make_required("batch_number", sa.BigInteger),
        event_count=_make_required("event_count", sa.BigInteger),
    )
    _create_part(
        "execution_retention",
        "finished_at IS NOT NULL OR pinned",
        trace_expires_at=sa.Column("trace_expires_at", sa.BigInteger),
        trace_swept=_make_required("is_trace_deleted", sa.Boolean),
        pinned=_make_required("is_pinned", sa.Boolean),
    )
    is_stored = "workflow_id IS NOT NULL"
    for name, columns, condition in (
        ("executions_by_workflow", ["workflow_id", "created_at"], is_stored),
        ("executions_by_owner_and_workflow", ["owner", "workflow_id", "created_at"], is_stored),
        ("executions_with_failed_iterations", ["created_at"], "failed_iterations > 0"),
    ):
        _create_partial_index(name, "workflow_executions", columns, condition)
    _create_partial_index("open_traces_by_time", "execution_queue", ["closes_at"], "closes_at IS NOT NULL")
    is_active = "exclusive_workspace_path IS NOT NULL AND coalesce(waiting_for, '') <> 'queue'"
    _create_partial_index(
        "one_active_execution_per_path", "execution_queue", ["exclusive_workspace_path"], is_active, unique=True
    )
    can_expire = "NOT is_trace_deleted AND NOT is_pinned"
    _create_partial_index("traces_by_expiry", "execution_retention", ["trace_expires_at"], can_expire)


def _create_part(table: str, condition: str, **columns: sa.Column[Any]) -> None:
    """Creates `table` from the rows of `commands` that meet `condition`. `columns` are keyed by their old names."""
    op.create_table(table, _make_primary_key("execution_id"), *columns.values(), sqlite_with_rowid=False)
    op.execute(f"INSERT INTO {table} SELECT id, {', '.join(columns)} FROM commands WHERE {condition}")


def _shrink_commands() -> None:
    for name in _DROPPED_INDEXES.split():
        op.drop_index(name, "commands")
    with op.batch_alter_table("commands") as commands:
        commands.alter_column("root_execution_id", nullable=False)
        for name in _MOVED_COLUMNS.split():
            commands.drop_column(name)
    # SQLite recreates the other indexes in any order, and its planner breaks a tie in favor of the newest one.
    _create_partial_index("commands_unfinished", "commands", ["session_id", "turn"], "finished_at IS NULL")
    is_active = "status IN ('running', 'paused')"
    _create_partial_index("one_active_command_per_session", "commands", ["session_id"], is_active, unique=True)
    _create_partial_index("imports_by_conversation", "commands", ["conversation_id"], "kind = 'import'")
    _create_partial_index("retries_by_root", "commands", ["root_execution_id"], "parent_execution_id IS NOT NULL")
    is_unfinished = "lineage_lock IS NOT NULL AND finished_at IS NULL"
    _create_partial_index("one_unfinished_retry", "commands", ["lineage_lock"], is_unfinished, unique=True)


def _split_trash() -> None:
    op.create_table("deletion_queue", _make_primary_key("kind"), _make_primary_key("name"))
    op.create_table("deleted_sessions", _make_primary_key("session_id"))
    op.create_table("staged_imports", _make_primary_key("execution_id"))
    op.execute("INSERT INTO deletion_queue SELECT kind, name FROM trash WHERE kind IN ('archive', 'trace')")
    op.execute("INSERT INTO deletion_queue SELECT 'directory', name FROM trash WHERE kind = 'folder'")
    op.execute("INSERT INTO deleted_sessions SELECT name FROM trash WHERE kind = 'session'")
    op.execute("INSERT INTO staged_imports SELECT name FROM trash WHERE kind = 'staged'")
    op.drop_table("trash")


def _add_user_ids() -> None:
    old_users = op.get_bind().execute(sa.text("SELECT name, admin, created_at, removed FROM users")).all()
    op.drop_table("users")
    users = op.create_table(
        "users",
        _make_primary_key("id"),
        _make_required("name"),
        _make_required("admin", sa.Boolean),
        _make_required("created_at", sa.BigInteger),
        _make_required("removed", sa.Boolean),
    )
    op.create_index("one_user_per_name", "users", ["name"], unique=True)
    op.bulk_insert(
        users, [{"id": f"usr_{user.created_at:011x}{secrets.token_hex(6)}", **user._mapping} for user in old_users]
    )
    op.execute("DELETE FROM keys WHERE owner NOT IN (SELECT name FROM users)")
    op.execute("UPDATE keys SET owner = (SELECT id FROM users WHERE users.name = keys.owner)")
    op.execute("ALTER TABLE keys RENAME COLUMN owner TO user_id")


def _create_grants() -> None:
    """The earlier grants covered whole tools and named no execution, so they cannot be narrowed and are dropped."""
    op.drop_column("sessions", "grants")
    op.drop_column("approvals", "grantable")
    op.add_column("approvals", sa.Column("grant_scope", sa.LargeBinary))
    op.create_table(
        "grants",
        _make_primary_key("id"),
        _make_required("session_id"),
        _make_required("digest"),
        sa.Column("tool", sa.LargeBinary),
        sa.Column("scope", sa.LargeBinary),
        _make_required("granted_by"),
        _make_required("command_id"),
        _make_required("request_id"),
        _make_required("created_at", sa.BigInteger),
    )
    op.create_index("one_grant_per_scope", "grants", ["session_id", "digest"], unique=True)
    op.create_index("grants_by_command", "grants", ["command_id"])


def _shorten_long_keys() -> None:
    """Replaces each key of over 2,000 bytes with its digest. A character has at most four bytes."""
    op.add_column("checkpoints", sa.Column("full_name", sa.Text))
    connection = op.get_bind()
    for table, column in (("checkpoints", "name"), ("iterations", "container"), ("approvals", "key")):
        candidates = sa.text(f"SELECT DISTINCT command_id, {column} FROM {table} WHERE length({column}) > 500")
        keep_name = ", full_name = :key" if table == "checkpoints" else ""
        update = sa.text(f"UPDATE {table} SET {column} = :digest{keep_name} WHERE command_id = :id AND {column} = :key")
        for execution_id, key in connection.execute(candidates).all():
            if len(data := key.encode()) > 2_000:
                digest = f"#{hashlib.sha256(data).hexdigest()}"
                connection.execute(update, {"id": execution_id, "key": key, "digest": digest})


def _make_primary_key(name: str) -> sa.Column[str]:
    return sa.Column(name, sa.Text, primary_key=True)


def _make_required(name: str, sql_type: Any = sa.Text) -> sa.Column[Any]:
    return sa.Column(name, sql_type, nullable=False)


def _create_partial_index(name: str, table: str, columns: list[str], where: str, *, unique: bool = False) -> None:
    op.create_index(name, table, columns, unique=unique, sqlite_where=sa.text(where), postgresql_where=sa.text(where))
