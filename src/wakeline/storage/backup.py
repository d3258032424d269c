"""Writes a store to one ZIP file, and restores it.

The file holds the secret key, the rows of one snapshot, the archive objects that those rows name, and the private
directories. Rows are MessagePack, so a backup of one kind of database restores into the other.
"""

import asyncio
import contextlib
import errno
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, MetaData, select

from wakeline.config import Config
from wakeline.core.errors import ConflictError, GoneError, InvalidInputError, UnavailableError, WakelineError
from wakeline.core.ids import ArchiveRef
from wakeline.core.time import now_ms
from wakeline.crypto.encryption import Encryptor
from wakeline.crypto.keys import KEY_ENV_VAR, KEY_FILE_NAME, load_secret_key
from wakeline.db import migrations, schema
from wakeline.db.database import Transaction
from wakeline.db.schema import execution_queue, executions
from wakeline.storage import archives, events
from wakeline.storage.archives import ARCHIVES_DIRECTORY, ObjectStore, ObjectStoreUnreachableError, map_concurrently
from wakeline.storage.directories import pack_trees, remove_tree, unpack_trees
from wakeline.storage.store import PRIVATE_DIRECTORIES, Store, open_backend, open_object_store, write_postgres_marker

_FORMAT = 1
_MANIFEST_MEMBER = "manifest.json"
_DIRECTORIES_MEMBER = "folders.tar"
# The file holds the secret key.
_FILE_MODE = 0o600
_ROW_BATCH_SIZE = 200
_SELECT_DIRECTORY_NAMES = select(schema.sessions.c.id).union(
    select(executions.c.root_execution_id).where(executions.c.kind == "workflow")
)
_SELECT_STORED_REFS = select(schema.archives.c.ref).where(schema.archives.c.state == "stored")


class BackupManifest(Struct, rename="camel"):
    """The contents of a backup. `swept` names archives that expired or were deleted while the backup ran.

    `lost` names what the backup lacks: archives that were missing or corrupt, and files that could not be read.
    """

    format: int
    revision: str
    created_at: int
    members: int = 0
    rows: dict[str, int] = {}
    archives: int = 0
    swept: list[str] = []
    lost: list[str] = []


async def create_backup(store: Store, target: Path) -> BackupManifest:
    """Writes `store` to the new file `target`. A server may be running."""
    manifest = BackupManifest(_FORMAT, migrations.LATEST_REVISION, now_ms())
    with (
        create_backup_file(target) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bundle,
    ):
        with store.db.backend.open_connection(writing=False) as snapshot:
            _dump_tables(snapshot, bundle, manifest)
            refs = snapshot.scalars(_SELECT_STORED_REFS).all()
            directories = [store.get_directory(name) for name in snapshot.scalars(_SELECT_DIRECTORY_NAMES)]
        await map_concurrently(lambda ref: _copy_archive(store, ref, bundle, manifest), refs)
        with bundle.open(_DIRECTORIES_MEMBER, "w", force_zip64=True) as member:
            manifest.lost += map(str, pack_trees(store.data_dir / PRIVATE_DIRECTORIES, directories, member))
        # The secret key is written last, so that the file of an interrupted backup does not contain it.
        bundle.writestr(KEY_FILE_NAME, load_secret_key(store.data_dir, create=False).hex() + "\n")
        manifest.members = len(bundle.namelist())
        bundle.writestr(_MANIFEST_MEMBER, msgspec.json.encode(manifest))
    return manifest


@contextlib.contextmanager
def create_backup_file(target: Path) -> Iterator[BinaryIO]:
    """Yields a file that becomes `target`, durably, when the block ends without an error.

    Until then the file has no name, so a killed process leaves no hidden copy of the store. A file system without
    unnamed files, such as NFS, gets a visible `TARGET.partial`.
    """
    if target.exists():
        raise ConflictError("backup_exists", f"{target} exists already. Name a new file.")
    with contextlib.ExitStack() as cleanup:
        partial_path = None
        if (descriptor := _open_unnamed_file(target.parent)) is None:
            partial_path = target.with_name(f"{target.name}.partial")
            descriptor = os.open(partial_path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, _FILE_MODE)
            cleanup.callback(partial_path.unlink, missing_ok=True)
        file = cleanup.enter_context(os.fdopen(descriptor, "wb"))
        yield file
        file.flush()
        os.fsync(descriptor)
        if partial_path:
            partial_path.replace(target)
        else:
            # With a directory descriptor Python calls linkat, which follows the link in /proc.
            os.link(f"/proc/self/fd/{descriptor}", target, src_dir_fd=descriptor, follow_symlinks=True)
    archives.sync_directory(target.parent)


async def restore_backup(source: Path, data_dir: Path, config: Config) -> BackupManifest:
    """Restores the file `source` into a new store. If it fails, it leaves nothing behind."""
    if data_dir.exists() and any(path.name != "lost+found" for path in data_dir.iterdir()):
        raise ConflictError("store_not_empty", f"{data_dir} is not empty. Restore into a new --data-dir.")
    with source.open("rb") as file:
        try:
            bundle = zipfile.ZipFile(file)
            manifest = _read_manifest(bundle)
        except Exception as error:
            # What zipfile raises depends on which byte is wrong, and may be of almost any class.
            message = f"{source} is damaged, or is not a backup of Wakeline: {error}"
            raise InvalidInputError("invalid_backup", message) from None
        migrations.require_known_revision(
            manifest.revision if manifest.format == _FORMAT else f"format {manifest.format}"
        )
        _check_key_variable(bundle, data_dir)
        await _unpack_bundle(bundle, manifest, data_dir, config)
    return manifest


def _open_unnamed_file(directory: Path) -> int | None:
    """Returns None if the operating system or the file system has no unnamed files."""
    if not hasattr(os, "O_TMPFILE"):
        return None
    try:
        return os.open(directory, os.O_TMPFILE | os.O_WRONLY, _FILE_MODE)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        return None


def _dump_tables(snapshot: Connection, bundle: zipfile.ZipFile, manifest: BackupManifest) -> None:
    for name, table in schema.metadata.tables.items():
        manifest.rows[name] = 0
        column_names = [str(column.name) for column in table.columns]
        result = snapshot.execute(select(table), execution_options={"yield_per": _ROW_BATCH_SIZE})
        for number, rows in enumerate(result.partitions()):
            bundle.writestr(f"tables/{name}/{number}", msgspec.msgpack.encode([column_names, list(map(tuple, rows))]))
            manifest.rows[name] += len(rows)


async def _copy_archive(store: Store, ref: str, bundle: zipfile.ZipFile, manifest: BackupManifest) -> None:
    entry = await store.db.read(archives.find_entry, ref)
    if entry is None or entry.state == "swept":
        manifest.swept.append(ref)
        return
    try:
        data = await store.archives.read_verified_bytes(entry)
        bundle.writestr(f"{ARCHIVES_DIRECTORY}/{ref}", data, zipfile.ZIP_STORED)
        manifest.archives += 1
    except ObjectStoreUnreachableError:
        raise
    except WakelineError as error:
        (manifest.swept if isinstance(error, GoneError) else manifest.lost).append(ref)


def _check_key_variable(bundle: zipfile.ZipFile, data_dir: Path) -> None:
    """Raises if `KEY_ENV_VAR`, which overrides the restored key file, holds a key other than the backup's."""
    backup_key = bytes.fromhex(bundle.read(KEY_FILE_NAME).decode())
    if os.environ.get(KEY_ENV_VAR) and load_secret_key(data_dir, create=False) != backup_key:
        raise InvalidInputError(
            "secret_key_wrong",
            f"{KEY_ENV_VAR} differs from the backup's key (fingerprint {Encryptor(backup_key).fingerprint}). "
            "Unset it, or set it to that key. Nothing was restored.",
        )


def _read_manifest(bundle: zipfile.ZipFile) -> BackupManifest:
    """Raises if a member of `bundle` is corrupt or missing."""
    if corrupt_member := bundle.testzip():
        raise ValueError(f"{corrupt_member} does not match its checksum")
    manifest = msgspec.json.decode(bundle.read(_MANIFEST_MEMBER), type=BackupManifest)
    if manifest.members != (member_count := len(bundle.namelist()) - 1):
        raise ValueError(f"it has {member_count} of its {manifest.members} members")
    return manifest


async def _unpack_bundle(bundle: zipfile.ZipFile, manifest: BackupManifest, data_dir: Path, config: Config) -> None:
    async with contextlib.AsyncExitStack() as resources, contextlib.AsyncExitStack() as rollback:
        objects = resources.enter_context(contextlib.closing(open_object_store(data_dir, config, is_background=True)))
        rollback.callback(_remove_data_dir, data_dir)
        with contextlib.closing(open_backend(data_dir, config)) as backend:
            try:
                if backend.get_revision() is not None:
                    raise ConflictError("store_not_empty", "The database of [store] url has tables; name an empty one.")
                if await anext(objects.list_names(), None):
                    raise ConflictError("store_not_empty", f"{config.archive.url} has archives; name an empty prefix.")
                await asyncio.to_thread(archives.write_durably, data_dir / KEY_FILE_NAME, bundle.read(KEY_FILE_NAME))
                with bundle.open(_DIRECTORIES_MEMBER) as member:
                    unpack_trees(member, data_dir / PRIVATE_DIRECTORIES)
                await _restore_archives(bundle, objects, rollback)
                write_postgres_marker(data_dir, config)
                # Last, and in one transaction: until it commits, there is no store.
                with backend.open_connection(writing=True) as connection:
                    _load_tables(connection, bundle, manifest)
                    encryptor = Encryptor(load_secret_key(data_dir, create=False))
                    events.rebuild_search_index(Transaction(connection.connection.cursor(), backend.dialect, encryptor))
            except ConnectionError as error:
                raise ObjectStoreUnreachableError(error) from None
            except backend.outage_errors as error:
                raise UnavailableError("store_unavailable", f"The database cannot be used: {error}") from None
        rollback.pop_all()


async def _restore_archives(bundle: zipfile.ZipFile, objects: ObjectStore, rollback: contextlib.AsyncExitStack) -> None:
    started_refs: list[ArchiveRef] = []

    async def put_object(name: str) -> None:
        started_refs.append(ref := ArchiveRef(name.rpartition("/")[2]))
        await objects.put(ref, bundle.read(name))

    @rollback.push_async_callback
    async def delete_objects() -> None:
        try:
            await map_concurrently(objects.delete, started_refs)
        except ConnectionError as error:
            raise UnavailableError(
                "archive_unavailable",
                f"The restore failed, and cannot delete the archives that it uploaded ({error}). "
                "Delete them, and restore again.",
            ) from None

    await map_concurrently(put_object, _list_members(bundle, ARCHIVES_DIRECTORY))


def _remove_data_dir(data_dir: Path) -> None:
    try:
        remove_tree(data_dir)
    except OSError:
        # A volume's mount point can be emptied, but not removed.
        if any(data_dir.iterdir()):
            raise


def _load_tables(connection: Connection, bundle: zipfile.ZipFile, manifest: BackupManifest) -> None:
    """Inserts the rows into the schema revision that they came from, and then migrates that."""
    migrations.upgrade_schema(connection, manifest.revision)
    backup_schema = MetaData()
    backup_schema.reflect(connection, only=list(manifest.rows))
    for name in _list_members(bundle, "tables"):
        column_names, rows = msgspec.msgpack.decode(bundle.read(name))
        table = backup_schema.tables[name.split("/")[1]]
        connection.execute(table.insert(), [dict(zip(column_names, row, strict=True)) for row in rows])
    migrations.upgrade_schema(connection)

    for ref in manifest.swept:
        connection.execute(schema.archives.update().where(schema.archives.c.ref == ref).values(state="swept"))
    # Unfinished executions may have continued after the backup, so resuming them could repeat side effects.
    is_runnable = execution_queue.c.closes_at.is_(None)
    connection.execute(execution_queue.update().where(is_runnable).values(cancel_requested=True))
    runnable_ids = select(execution_queue.c.execution_id).where(is_runnable)
    connection.execute(executions.update().where(executions.c.id.in_(runnable_ids)).values(restored_at=now_ms()))


def _list_members(bundle: zipfile.ZipFile, directory: str) -> list[str]:
    return [name for name in bundle.namelist() if name.startswith(f"{directory}/")]
