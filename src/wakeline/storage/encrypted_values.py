"""Unredacted values, which are stored only encrypted and bound to their row: contents, checkpoints, learned secrets.

Contents last until their execution is deleted, and checkpoints until its trace is. Learned secrets belong to a scope,
which is the set of executions that share them.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import msgspec
from sqlalchemy import Table, bindparam, case, func, select, text

from wakeline.core.limits import LARGE_VALUE_BYTES
from wakeline.core.records import Execution
from wakeline.db.database import Database, Transaction
from wakeline.db.schema import checkpoints, contents, masked_values
from wakeline.db.sql import build_in_list, encode_list
from wakeline.redaction.learning import merge_learned_values

T = TypeVar("T")

# A prompt and its answer; or a workflow's plan, its outputs and the states of its top-level nodes. "extent" is the
# fingerprint of an imported turn.
ContentName = Literal["input", "output", "nodes", "extent"]

# A PostgreSQL index entry holds 2,704 bytes. Stored keys depend on this value, so changing it needs a migration.
_MAX_KEY_BYTES = 2_000
_MAX_LISTED_VALUE_BYTES = 4096

_ON_CONFLICT = "ON CONFLICT (command_id, name) DO UPDATE SET data = excluded.data"
_UPSERT = {
    contents: text(
        f"INSERT INTO contents (command_id, name, data) VALUES (:execution_id, :name, :data) {_ON_CONFLICT}"
    ),
    checkpoints: text(
        "INSERT INTO checkpoints (command_id, name, full_name, data) "
        f"VALUES (:execution_id, :name, :full_name, :data) {_ON_CONFLICT}"
    ),
}
_SELECT_DATA = {
    table: select(table.c.data).where(
        table.c.execution_id == bindparam("execution_id"), table.c.name == bindparam("name")
    )
    for table in (contents, checkpoints)
}
_SELECT_SIZE = {table: query.with_only_columns(func.length(table.c.data)) for table, query in _SELECT_DATA.items()}
_SELECT_CONTENTS = select(contents.c.execution_id, contents.c.data).where(
    build_in_list(contents.c.execution_id, "ids"), contents.c.name == bindparam("name")
)
_FULL_NAME = func.coalesce(checkpoints.c.full_name, checkpoints.c.name)
_SELECT_CHECKPOINTS = select(_FULL_NAME, checkpoints.c.data).where(
    checkpoints.c.execution_id == bindparam("execution_id"), build_in_list(checkpoints.c.name, "names")
)
_SELECT_CHECKPOINTS_SIZE = _SELECT_CHECKPOINTS.with_only_columns(func.sum(func.length(checkpoints.c.data)))
_SELECT_CHECKPOINT_PAGE = (
    select(_FULL_NAME, case((func.length(checkpoints.c.data) <= _MAX_LISTED_VALUE_BYTES, checkpoints.c.data)))
    .where(checkpoints.c.execution_id == bindparam("execution_id"), checkpoints.c.name > bindparam("after"))
    .where(_FULL_NAME.like(bindparam("pattern")))
    .order_by(checkpoints.c.name)
    .limit(1000)
)
_SELECT_SECRETS = select(masked_values.c.data).where(masked_values.c.scope_id == bindparam("scope_id"))
_SELECT_SECRETS_BY_SCOPE = select(masked_values).where(build_in_list(masked_values.c.scope_id, "ids"))
_UPSERT_SECRETS = text(
    "INSERT INTO masked_values (scope_id, data) VALUES (:scope_id, :data) "
    "ON CONFLICT (scope_id) DO UPDATE SET data = excluded.data"
)


def shorten_key(key: str) -> str:
    """Returns `key`, or a digest of it if it is too long to index. No node path starts with the digest's `#`."""
    data = key.encode()
    return key if len(data) <= _MAX_KEY_BYTES else f"#{hashlib.sha256(data).hexdigest()}"


def save_content(tx: Transaction, execution_id: str, name: ContentName, value: Any) -> None:
    _save_values(tx, contents, execution_id, {name: msgspec.json.encode(value)})


def read_content(tx: Transaction, execution_id: str, name: ContentName) -> Any:
    """Returns the decoded value, or None if there is none."""
    data = _read_value(tx, contents, execution_id, name)
    return data and msgspec.json.decode(data)


def read_contents(tx: Transaction, execution_ids: Iterable[str], name: ContentName) -> dict[str, Any]:
    """Returns the decoded value of each of `execution_ids` that has one."""
    return {
        execution_id: msgspec.json.decode(_decrypt_value(tx, contents, execution_id, name, data))
        for execution_id, data in tx.fetch_rows(_SELECT_CONTENTS, ids=encode_list(execution_ids), name=name)
    }


def read_content_json(tx: Transaction, execution_id: str, name: ContentName) -> bytes | None:
    return _read_value(tx, contents, execution_id, name)


async def load_content_json(db: Database, execution_id: str, name: ContentName) -> bytes | None:
    """Like `read_content_json`, but a large value does not block the event loop."""
    return await _load_value(db, contents, execution_id, name)


def save_checkpoints(tx: Transaction, execution_id: str, values: Mapping[str, bytes]) -> None:
    """`values` maps the names of checkpoints to their JSON."""
    _save_values(tx, checkpoints, execution_id, values)


def read_checkpoint(tx: Transaction, execution_id: str, name: str, value_type: type[T]) -> T | None:
    data = read_checkpoint_json(tx, execution_id, name)
    return None if data is None else msgspec.json.decode(data, type=value_type)


def read_checkpoint_json(tx: Transaction, execution_id: str, name: str) -> bytes | None:
    return _read_value(tx, checkpoints, execution_id, name)


async def load_checkpoint_json(db: Database, execution_id: str, name: str) -> bytes | None:
    """Like `read_checkpoint_json`, but a large value does not block the event loop."""
    return await _load_value(db, checkpoints, execution_id, name)


def read_checkpoints(tx: Transaction, execution_id: str, names: Iterable[str], value_type: type[T]) -> dict[str, T]:
    """Returns the decoded value of each of `names` that exists."""
    rows = tx.fetch_rows(_SELECT_CHECKPOINTS, execution_id=execution_id, names=encode_list(map(shorten_key, names)))
    return {
        name: msgspec.json.decode(_decrypt_value(tx, checkpoints, execution_id, name, data), type=value_type)
        for name, data in rows
    }


def get_checkpoints_size(tx: Transaction, execution_id: str, names: Iterable[str]) -> int:
    keys = encode_list(map(shorten_key, names))
    return tx.fetch_value(_SELECT_CHECKPOINTS_SIZE, execution_id=execution_id, names=keys) or 0


def read_checkpoint_page(
    tx: Transaction, execution_id: str, after: str, prefix: str, suffix: str
) -> dict[str, bytes | None]:
    """Returns up to 1,000 checkpoints whose names follow `after`. A large one maps to None, to bound the memory used.

    `prefix` and `suffix` are matched with LIKE, so some other names may match too.
    """
    pattern = f"{prefix}%{suffix}"
    rows = tx.fetch_rows(_SELECT_CHECKPOINT_PAGE, execution_id=execution_id, after=shorten_key(after), pattern=pattern)
    return {name: data and _decrypt_value(tx, checkpoints, execution_id, name, data) for name, data in rows}


def retain_checkpoint(tx: Transaction, execution_id: str, name: str, data: bytes) -> None:
    """Stores a copy of a checkpoint that lasts until the execution is deleted."""
    _save_values(tx, contents, execution_id, {name: data})


async def load_retained_checkpoint(db: Database, execution_id: str, name: str) -> bytes | None:
    return await _load_value(db, contents, execution_id, name)


def get_scope_id(execution: Execution) -> str:
    """Returns the scope of the execution's learned secrets: its session, lineage, imported conversation or trace."""
    if execution.kind == "otlp":
        return get_trace_scope_id(execution.owner, execution.trace_id)
    if execution.kind == "import" and execution.conversation_id:
        return get_conversation_scope_id(execution.owner, execution.conversation_id)
    return execution.directory_name


def get_trace_scope_id(owner: str, trace_id: str) -> str:
    return f"otlp/{owner}/{trace_id}"


def get_conversation_scope_id(owner: str, conversation_id: str) -> str:
    return f"import/{owner}/{conversation_id}"


def read_learned_secrets(tx: Transaction, scope_id: str) -> list[str]:
    data = tx.fetch_value(_SELECT_SECRETS, scope_id=scope_id)
    return _decrypt_secrets(tx, scope_id, data) if data else []


def read_trace_secrets(tx: Transaction, owner: str, trace_ids: Iterable[str]) -> dict[str, list[str]]:
    """Returns the learned secrets of each of the OTLP traces `trace_ids`, which may be none."""
    scope_ids = {trace_id: get_trace_scope_id(owner, trace_id) for trace_id in trace_ids}
    rows = dict(tx.fetch_rows(_SELECT_SECRETS_BY_SCOPE, ids=encode_list(scope_ids.values())))
    return {
        trace_id: _decrypt_secrets(tx, scope_id, rows[scope_id]) if scope_id in rows else []
        for trace_id, scope_id in scope_ids.items()
    }


def add_learned_secrets(tx: Transaction, scope_id: str, values: Sequence[str]) -> None:
    """Merges `values` into the stored set, which another process may have extended since it was read."""
    if values and (merged := merge_learned_values(stored := read_learned_secrets(tx, scope_id), values)) != stored:
        data = tx.encryptor.encrypt(msgspec.json.encode(merged), f"{masked_values.name}:{scope_id}")
        tx.execute(_UPSERT_SECRETS, scope_id=scope_id, data=data)


def _decrypt_secrets(tx: Transaction, scope_id: str, data: bytes) -> list[str]:
    return msgspec.json.decode(tx.encryptor.decrypt(data, f"{masked_values.name}:{scope_id}"), type=list[str])


async def _load_value(db: Database, table: Table, execution_id: str, name: str) -> bytes | None:
    def read_if_small(tx: Transaction) -> tuple[bool, bytes | None]:
        size = tx.fetch_value(_SELECT_SIZE[table], execution_id=execution_id, name=shorten_key(name)) or 0
        return (True, _read_value(tx, table, execution_id, name)) if size <= LARGE_VALUE_BYTES else (False, None)

    is_small, data = await db.read(read_if_small)
    return data if is_small else await db.read_large(_read_value, table, execution_id, name)


def _read_value(tx: Transaction, table: Table, execution_id: str, name: str) -> bytes | None:
    data = tx.fetch_value(_SELECT_DATA[table], execution_id=execution_id, name=shorten_key(name))
    return _decrypt_value(tx, table, execution_id, name, data) if data else None


def _decrypt_value(tx: Transaction, table: Table, execution_id: str, name: str, data: bytes) -> bytes:
    return tx.encryptor.decrypt(data, _build_associated_data(table, execution_id, name))


def _save_values(tx: Transaction, table: Table, execution_id: str, values: Mapping[str, bytes]) -> None:
    rows = [
        {
            "execution_id": execution_id,
            "name": (key := shorten_key(name)),
            "full_name": None if key == name else name,
            "data": tx.encryptor.encrypt(data, _build_associated_data(table, execution_id, name)),
        }
        for name, data in values.items()
    ]
    tx.execute_many(_UPSERT[table], rows)


def _build_associated_data(table: Table, execution_id: str, name: str) -> str:
    return f"{table.name}:{execution_id}:{name}"
