"""Archives: the catalog in the database, and the compressed objects at `archives/ab/cd/<ref>` in an object store."""

import asyncio
import contextlib
import hashlib
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec
import zstandard
from sqlalchemy import bindparam, select, text

from wakeline.core.archive import Archive
from wakeline.core.errors import GoneError, UnavailableError, WakelineError
from wakeline.core.fault_injection import crash_if_requested
from wakeline.core.ids import ArchiveRef
from wakeline.core.policy import Policy
from wakeline.core.records import ArchiveState, CatalogEntry, Execution, Outcome
from wakeline.db.database import Database, Transaction
from wakeline.db.schema import archives, executions
from wakeline.projections.archive import build_archive
from wakeline.storage import events, retention
from wakeline.storage.executions import find_visible_execution
from wakeline.storage.tables import CATALOG, EXECUTIONS

T = TypeVar("T")

ARCHIVES_DIRECTORY = "archives"
_directory_lock = threading.Lock()

_OBJECT_CONCURRENCY = 16
# In the order of the index, so that no page sorts all later rows.
_SELECT_PAGE = (
    CATALOG.select.where(archives.c.state == bindparam("state"), archives.c.expires_at >= bindparam("expires_at"))
    .where((archives.c.expires_at > bindparam("expires_at")) | (archives.c.ref > bindparam("ref")))
    .order_by(archives.c.expires_at, archives.c.ref)
    .limit(100)
)
_MARK_STORED = (
    archives.update()
    .where(archives.c.ref == bindparam("ref"), archives.c.state != "swept")
    .values(state="stored", checksum=bindparam("checksum"))
)
_ENQUEUE_IF_ORPHANED = text(
    "INSERT INTO deletion_queue (kind, name) SELECT 'archive', CAST(:ref AS text) "
    "WHERE NOT EXISTS (SELECT 1 FROM archives WHERE ref = :ref AND state <> 'swept') ON CONFLICT DO NOTHING"
)
_SELECT_EXECUTION = EXECUTIONS.select.where(
    executions.c.id == select(archives.c.execution_id).where(archives.c.ref == bindparam("ref")).scalar_subquery()
)

_decode_archive = msgspec.json.Decoder(Archive).decode
_compress = zstandard.ZstdCompressor().compress


def reserve_archive(
    tx: Transaction,
    execution: Execution,
    ref: str,
    node: str | None,
    after_seq: int,
    policy: Policy,
    outcome: Outcome,
    retained_from: int | None = None,
) -> CatalogEntry:
    """Adds a pending catalog entry for the events of `node` that follow `after_seq` and exist now."""
    entry = CatalogEntry(
        ref=ref,
        execution_id=execution.id,
        node=node,
        after_seq=after_seq,
        last_seq=events.get_last_seq(tx, execution.run_id),
        policy=policy,
        terminal_status=outcome.status,
        error_code=outcome.error.code if outcome.error else None,
        finished_at=outcome.finished_at,
        expires_at=(retained_from or outcome.finished_at) + policy.archive_lifetime,
    )
    return CATALOG.insert(tx, entry)


def mark_stored(tx: Transaction, ref: str, checksum: str) -> None:
    """Records that the object was written, or queues it for deletion if its archive was deleted or has expired."""
    tx.execute(_MARK_STORED, ref=ref, checksum=checksum)
    delete_if_orphaned(tx, ref)


def delete_if_orphaned(tx: Transaction, ref: str) -> None:
    """Queues the deletion of the object `ref`, if its archive was deleted or has expired during the write."""
    tx.execute(_ENQUEUE_IF_ORPHANED, ref=ref)


def find_entry(tx: Transaction, ref: str) -> CatalogEntry | None:
    return CATALOG.find_one(tx, ref=ref)


def find_archive(tx: Transaction, ref: str) -> tuple[Execution, CatalogEntry] | None:
    """Returns the catalog entry `ref` with the execution that it belongs to."""
    get_execution = EXECUTIONS.fetch_first_later(tx, _SELECT_EXECUTION, ref=ref)
    entry, execution = find_entry(tx, ref), get_execution()
    return (execution, entry) if execution and entry else None


def find_visible_archive(tx: Transaction, ref: str) -> tuple[Execution, CatalogEntry, Execution] | None:
    """Like `find_archive`, for a `ref` from a caller.

    The third item is the execution whose pin decides the archive's expiry: the first item, or a pinned retry of it.
    """
    entry = find_entry(tx, ref)
    execution = entry and find_visible_execution(tx, entry.execution_id)
    if not (entry and execution):
        return None
    return execution, entry, (not execution.retention.is_pinned and retention.find_pinned_retry(tx, entry)) or execution


def list_entries(tx: Transaction, execution_id: str, node: str | None = None) -> list[CatalogEntry]:
    """Returns the execution's catalog entries, or only those of `node`, oldest first."""
    entries = CATALOG.find_all(tx, execution_id=execution_id, **({"node": node} if node else {}))
    return sorted(entries, key=lambda entry: entry.last_seq)


async def iterate_entry_pages(db: Database, state: ArchiveState) -> AsyncIterator[list[CatalogEntry]]:
    cursor: dict[str, object] = {"expires_at": 0, "ref": ""}
    while entries := await db.read(CATALOG.fetch_all, _SELECT_PAGE, state=state, **cursor):
        yield entries
        cursor = {"expires_at": entries[-1].expires_at, "ref": entries[-1].ref}


class ObjectStore(Protocol):
    """Stores the bytes of archives.

    Failures are `OSError`. `FileNotFoundError` means that the store works and lacks the object, and `ConnectionError`
    that it cannot be used at all.
    """

    async def put(self, ref: ArchiveRef, data: bytes) -> None:
        """Returns when the object and its name are durable."""

    async def get(self, ref: ArchiveRef) -> bytes: ...

    async def delete(self, ref: ArchiveRef) -> None:
        """Succeeds if there is no such object."""

    def list_names(self) -> AsyncIterator[str]:
        """Yields the name of every file at the path of an object, including partial and foreign ones."""

    def close(self) -> None: ...


class ObjectStoreUnreachableError(UnavailableError):
    """Raised when the object store is unreachable; the archive may still exist."""

    def __init__(self, error: OSError) -> None:
        super().__init__("archive_unavailable", f"Archive storage unavailable: {error}. Retry later.")


class ArchiveStore:
    """Writes an archive's object from its events, and verifies it against the catalog's checksum when reading."""

    def __init__(self, db: Database, objects: ObjectStore) -> None:
        self._db = db
        self.objects = objects

    async def build_archive(self, execution: Execution, entry: CatalogEntry) -> Archive:
        """Projects the events of `entry`. The result is deterministic, so a write can be repeated after a crash."""
        stored = await events.load_node_events(self._db, execution.id, entry.node, entry.after_seq, entry.last_seq)
        return build_archive(execution, entry, stored)

    async def write_archive(self, archive: Archive) -> str:
        """Returns the checksum for the catalog."""
        data = _compress(msgspec.json.encode(archive))
        await self.objects.put(ArchiveRef(archive.ref), data)
        return hashlib.sha256(data).hexdigest()

    async def read_archive(self, entry: CatalogEntry) -> Archive:
        return _decode_archive(zstandard.decompress(await self.read_verified_bytes(entry)))

    async def read_verified_bytes(self, entry: CatalogEntry) -> bytes:
        """Returns the object. Raises `WakelineError` if it is pending, expired, unreachable, missing or corrupt."""
        ref = entry.ref
        if entry.state == "pending":
            raise UnavailableError("archive_pending", f"Archive {ref} is not written yet. Retry later.")
        try:
            data = await self.objects.get(ArchiveRef(ref))
        except FileNotFoundError:
            if await self._db.read(find_entry, ref) != entry:
                raise GoneError("archive_expired", f"Archive {ref} expired or was deleted during the read.") from None
            raise _make_corrupt_error(ref, "is missing from its storage") from None
        except ConnectionError as error:
            raise ObjectStoreUnreachableError(error) from None
        except OSError as error:
            raise UnavailableError("archive_unavailable", f"Archive {ref} cannot be read: {error}.") from error
        if hashlib.sha256(data).hexdigest() != entry.checksum:
            raise _make_corrupt_error(ref, "does not match its checksum")
        return data


class DiskObjectStore:
    """Implements `ObjectStore` in the data dir."""

    def __init__(self, data_dir: Path) -> None:
        self._root = data_dir / ARCHIVES_DIRECTORY

    async def put(self, ref: ArchiveRef, data: bytes) -> None:
        await asyncio.to_thread(write_durably, self._root / ref.key, data)

    async def get(self, ref: ArchiveRef) -> bytes:
        return await asyncio.to_thread((self._root / ref.key).read_bytes)

    async def delete(self, ref: ArchiveRef) -> None:
        await asyncio.to_thread(_remove_file, self._root / ref.key)

    async def list_names(self) -> AsyncIterator[str]:
        for path in self._root.glob("*/*/*"):
            yield path.name

    def close(self) -> None:
        """Does nothing, since no file stays open."""


async def map_concurrently(function: Callable[[T], Awaitable[None]], items: Iterable[T]) -> None:
    """Calls `function` on several of `items` at a time, to hide S3's round trips.

    After a failure no more calls start, and it is raised when those in progress have ended.
    """
    pending = (item for item in items)

    async def run_worker() -> None:
        with contextlib.closing(pending):
            for item in pending:
                await function(item)

    for error in await asyncio.gather(*(run_worker() for _ in range(_OBJECT_CONCURRENCY)), return_exceptions=True):
        if error:
            raise error


def write_durably(path: Path, data: bytes) -> None:
    """Replaces `path` atomically, creates its missing parents, and syncs the file and every changed directory."""
    partial_path = _get_partial_path(path)
    # The lock keeps other threads from using the directory before it is synced, or removing it while it is empty.
    with _directory_lock:
        _create_directory_durably(path.parent)
        descriptor = os.open(partial_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    with os.fdopen(descriptor, "wb") as file:
        file.write(data)
        crash_if_requested("during_archive")
        file.flush()
        os.fsync(file.fileno())
    partial_path.replace(path)
    sync_directory(path.parent)


def _create_directory_durably(directory: Path) -> None:
    if not directory.exists():
        _create_directory_durably(directory.parent)
        directory.mkdir(mode=0o700, exist_ok=True)
        sync_directory(directory.parent)


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_file(path: Path) -> None:
    for file in (path, _get_partial_path(path)):
        file.unlink(missing_ok=True)
    # An empty directory uses as much disk as a small archive. A write that races with this `rmdir` is retried.
    with _directory_lock, contextlib.suppress(OSError):
        path.parent.rmdir()


def _get_partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.part")


def _make_corrupt_error(ref: str, problem: str) -> WakelineError:
    return WakelineError("archive_corrupt", f"Archive {ref} {problem}. Restore it from a backup.")
