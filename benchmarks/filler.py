"""Fills a store in bulk with copies of its real records. Each copy has distinct ids, owner, times and text."""

import hashlib
import itertools
import os
import random
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import msgspec
import psycopg
import zstandard
from psycopg import Cursor as PostgresCursor

from wakeline.core.event_index import extract_search_text
from wakeline.core.events import Event
from wakeline.core.ids import ArchiveRef
from wakeline.core.time import format_day
from wakeline.crypto.encryption import Encryptor
from wakeline.crypto.keys import load_secret_key
from wakeline.db import schema
from wakeline.db.database import Transaction
from wakeline.db.postgres import PostgresBackend
from wakeline.db.sqlite import DATABASE_FILE, SqliteBackend
from wakeline.storage import events
from wakeline.storage.archives import ARCHIVES_DIRECTORY

# In a copy, this text is replaced with a ticket number and a passage of Python's reference manual.
PLACEHOLDER = "blank " * 24 + "blank"
FIRST_TICKET = 1_000_000

Row = dict[str, Any]
Rows = dict[str, list[Row]]

_EXECUTION_TABLES = ("events", "results", "contents", "checkpoints", "iterations", "spans", "archives")
_EXECUTION_PART_TABLES = ("workflow_executions", "execution_leases", "execution_retention")
_TIME_COLUMNS = {"at", "created_at", "updated_at", "started_at", "finished_at", "expires_at", "trace_expires_at"}
# Each table's encrypted column, and the template of its associated data.
_ENCRYPTED_COLUMNS = {
    "contents": ("data", "contents:{command_id}:{name}"),
    "checkpoints": ("data", "checkpoints:{command_id}:{name}"),
    "results": ("error", "results.error:{command_id}"),
    "sessions": ("title", "sessions.title:{id}"),
}
_ACTIONS = ["privileged_read"] * 6 + ["approval.approved"] * 3 + ["user.signed_in"]
_BATCH_SIZE = 2_000


def fill_store(data_dir: Path, url: str | None, executions: int, owners: Sequence[str], since: int, until: int) -> None:
    """Copies the store's runs in rotation, evenly over the period. Each copy has a random owner and an audit entry."""
    encryptor = Encryptor(load_secret_key(data_dir, create=False))
    with _open_postgres(url, encryptor) if url else _open_sqlite(data_dir, encryptor) as tx:
        copier = _Copier(tx, data_dir)
        originals = itertools.cycle([copier.read_run(run) for run in _select(tx, "runs")])
        while copier.executions < executions:
            timestamp = since + (until - since) * copier.executions // executions
            copier.copy_run(next(originals), copier.random.choice(owners), timestamp)
            if len(copier.rows["commands"]) >= _BATCH_SIZE:
                copier.flush()
        copier.flush()
        _insert(tx, "usage", list(copier.usage.values()))
    os.sync()


class _Copier:
    def __init__(self, tx: Transaction, data_dir: Path) -> None:
        self.random = random.Random(0)
        self.executions = 0
        self.rows: Rows = defaultdict(list)
        self.usage: dict[tuple[str, str, str], Row] = {}
        self._tx = tx
        self._archives = data_dir / ARCHIVES_DIRECTORY
        self._event_ids = itertools.count(events.get_max_event_id(tx) + 1)
        self._prose = " ".join(re.findall("[A-Za-z]+", " ".join(topics.values())))
        self._compress = zstandard.ZstdCompressor(level=1).compress

    def read_run(self, run: Row) -> Rows:
        """Returns all rows of `run` by table, with their values decrypted and decompressed."""
        tx, commands = self._tx, _select(self._tx, "commands", run_id=run["id"])
        rows = {"runs": [run], "commands": commands, "sessions": _select(tx, "sessions", id=run["session_id"])}
        rows["turns"] = _select(tx, "turns", session_id=run["session_id"])
        for table in (*_EXECUTION_TABLES, *_EXECUTION_PART_TABLES):
            rows[table] = [row for command in commands for row in _select(tx, table, execution_id=command["id"])]
        for table, (column, associated_data) in _ENCRYPTED_COLUMNS.items():
            for row in rows[table]:
                row[column] = row[column] and tx.encryptor.decrypt(row[column], associated_data.format_map(row))
        rows["events"].sort(key=lambda row: row["seq"])
        for row in rows["events"]:
            row["body"] = events.decompress_body(row["body"])
            row["text"] = extract_search_text(msgspec.json.decode(row["body"], type=Event))
        for row in rows["archives"]:
            row["object"] = zstandard.decompress((self._archives / ArchiveRef(row["ref"]).key).read_bytes())
        return rows

    def copy_run(self, original: Rows, owner: str, timestamp: int) -> None:
        [run], commands = original["runs"], original["commands"]
        ids = {run["id"], *(row[key] for row in commands for key in ("id", "trace_id", "session_id", "thread_id"))}
        id_map = {name: self._generate_id(name, timestamp) for name in sorted(filter(None, ids))} | {
            run["owner"]: owner
        }
        id_map |= {row["ref"]: self._generate_id(row["ref"], timestamp) for row in original["archives"]}
        texts = {
            id_map[row["id"]]: self._generate_text(self.executions + number) for number, row in enumerate(commands)
        }
        shift_ms = timestamp - run["created_at"]
        for table, rows in original.items():
            if table == "events":
                self._copy_events(rows, id_map, texts, shift_ms, events.hash_owner(owner))
                continue
            for row in rows:
                copy = {
                    name: value and value + shift_ms if name in _TIME_COLUMNS else id_map.get(value, value)
                    for name, value in row.items()
                }
                self._update_derived_columns(
                    table, copy, id_map, texts.get(copy.get("command_id") or copy.get("id", ""), PLACEHOLDER)
                )
                self.rows[table].append(copy)
        action = self.random.choice(_ACTIONS)
        actor = "admin" if action == "privileged_read" else owner
        entry = {
            "id": self._generate_id("aud_", timestamp),
            "at": timestamp,
            "actor": actor,
            "action": action,
            "owner": owner,
        }
        self.rows["audit"].append(entry | {"target": id_map[commands[0]["id"]]})
        self.executions += len(commands)

    def flush(self) -> None:
        for table, rows in self.rows.items():
            _insert(self._tx, table, rows)
        self.rows.clear()
        events.flush_search_index(self._tx)

    def _copy_events(
        self, rows: list[Row], id_map: dict[str, str], texts: dict[str, str], shift_ms: int, owner_tag: int
    ) -> None:
        documents, placeholder = [], PLACEHOLDER.encode()
        for row in rows:
            id, command = next(self._event_ids), id_map[row["command_id"]]
            body = row["body"].replace(placeholder, texts[command].encode())
            changes = {"id": id, "run_id": id_map[row["run_id"]], "command_id": command, "at": row["at"] + shift_ms}
            changes["body"] = self._compress(body) if len(body) >= 512 else body
            if row["text"]:
                changes["indexed_for"] = owner_tag
                documents.append((id, owner_tag, row["text"].replace(PLACEHOLDER, texts[command])))
            self.rows["events"].append(row | changes)
        events.add_to_search_index(self._tx, documents)

    def _update_derived_columns(self, table: str, row: Row, id_map: dict[str, str], text: str) -> None:
        """Recomputes the ciphertext, archive object, preview and usage that depend on the row's new ids and times."""
        if table in _ENCRYPTED_COLUMNS:
            column, associated_data = _ENCRYPTED_COLUMNS[table]
            if row[column]:
                plaintext = row[column].replace(PLACEHOLDER.encode(), text.encode())
                row[column] = self._tx.encryptor.encrypt(plaintext, associated_data.format_map(row))
        elif table == "archives":
            content = row["object"].replace(PLACEHOLDER.encode(), text.encode())
            for name in re.findall(rb'"(?:ref|command_id|trace_id)":"(\w+)"', content):
                content = content.replace(name, id_map[name.decode()].encode())
            path, content = self._archives / ArchiveRef(row["ref"]).key, self._compress(content)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            row["checksum"] = hashlib.sha256(content).hexdigest()
        elif table == "commands":
            row["preview"] = text if "blank" in (row["preview"] or "") else row["preview"]
            key = row["owner"], format_day(row["created_at"]), row["profile"] or "(workflows)"
            if key not in self.usage:
                self.usage[key] = dict(
                    zip(_get_columns("usage"), itertools.chain(key, itertools.repeat(0)), strict=False)
                )
            self.usage[key]["executions"] += 1

    def _generate_id(self, name: str, timestamp: int) -> str:
        prefix, separator, _ = name.partition("_")
        return (
            f"{prefix}_{timestamp:011x}{self.random.randbytes(6).hex()}"
            if separator
            else self.random.randbytes(16).hex()
        )

    def _generate_text(self, number: int) -> str:
        start = self.random.randrange(len(self._prose) - len(PLACEHOLDER))
        return f"Ticket INV-{FIRST_TICKET + number} {self._prose[start : start + len(PLACEHOLDER)]}"[: len(PLACEHOLDER)]


def _get_columns(table: str) -> list[str]:
    return [column.name for column in schema.metadata.tables[table].c]


def _select(tx: Transaction, table: str, **filters: object) -> list[Row]:
    definition = schema.metadata.tables[table]
    if None in filters.values():
        return []
    return [
        dict(zip(_get_columns(table), row, strict=True))
        for row in tx.fetch_rows(definition.select().filter_by(**filters))
    ]


def _insert(tx: Transaction, table: str, rows: list[Row]) -> None:
    columns = _get_columns(table)
    target, values = f"{table} ({', '.join(columns)})", ([row[name] for name in columns] for row in rows)
    if isinstance(tx.cursor, PostgresCursor):
        with tx.cursor.copy(f"COPY {target} FROM STDIN".encode()) as stream:
            for row in values:
                stream.write_row(row)
    else:
        tx.cursor.executemany(f"INSERT INTO {target} VALUES ({', '.join('?' * len(columns))})", values)


@contextmanager
def _open_sqlite(data_dir: Path, encryptor: Encryptor) -> Iterator[Transaction]:
    with closing(sqlite3.connect(data_dir / DATABASE_FILE)) as database:
        database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -500000")
        with database:
            yield Transaction(database.cursor(), SqliteBackend.dialect, encryptor)
        database.execute("PRAGMA journal_mode = WAL")


@contextmanager
def _open_postgres(url: str, encryptor: Encryptor) -> Iterator[Transaction]:
    """Drops the large indexes and rebuilds them afterwards, which is faster. VACUUM stands in for autovacuum."""
    with psycopg.connect(url, autocommit=True) as database:
        database.execute("SET maintenance_work_mem = '512MB'; SET synchronous_commit = off")
        index_query = "SELECT indexname, indexdef FROM pg_indexes WHERE tablename IN ('events', 'search')"
        indexes = [
            (name, definition) for name, definition in database.execute(index_query) if not name.endswith("_pkey")
        ]
        with database.transaction():
            for name, _ in indexes:
                database.execute(f"DROP INDEX {name}".encode())
            yield Transaction(database.cursor(), PostgresBackend.dialect, encryptor)
            for _, definition in indexes:
                database.execute(definition)
        database.execute("VACUUM ANALYZE")
        database.execute("CHECKPOINT")
