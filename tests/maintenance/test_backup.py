import asyncio
import contextlib
import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support.archives import flip_byte, get_archive_path
from tests.support.model import block_until, call, say
from tests.support.server import Server, User, format_profile, format_table, make_unique_text, wait_until
from wakeline.config import Config, load_config
from wakeline.core.errors import ConflictError, InvalidInputError
from wakeline.maintenance.doctor import run_checks
from wakeline.storage.backup import create_backup, restore_backup
from wakeline.storage.directories import remove_tree
from wakeline.storage.store import open_store
from wakeline.storage.verification import verify_store

KILLED_WHILE_WRITING = """
import os, pathlib, sys
from wakeline.storage.backup import create_backup_file

with create_backup_file(pathlib.Path(sys.argv[1])) as file:
    file.write(b"half of a backup" * 10_000)
    os.kill(os.getpid(), 9)
"""


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    config = format_profile("test", model) + format_table("archive", sweep_every="50ms")
    with contextlib.closing(Server(tmp_path_factory.mktemp("original"), config)) as server:
        yield server.start()


@pytest.fixture(scope="module")
def backup_under_load(original, model, tmp_path_factory):
    """A backup taken while turns run and others are deleted, with one finished turn and one unfinished."""
    ana, file = original.ana, tmp_path_factory.mktemp("backup") / "backup.zip"
    write = call("write_file", {"path": "deep/notes.txt", "content": "naïve 語"})
    model.on(prompt := make_unique_text(), write, say("Written."))
    model.on(blocked_prompt := make_unique_text(), block_until(threading.Event(), say("Never.")))
    finished, unfinished = ana.run_turn(prompt), ana.start(blocked_prompt)
    workspace = original.get_directory(finished.session_id) / "work"
    (workspace / "link").symlink_to(original.config_file)
    (workspace / "twin").hardlink_to(workspace / "deep" / "notes.txt")
    model.wait_for(lambda request: request.prompt == blocked_prompt)

    with ThreadPoolExecutor(4) as pool:
        backup = pool.submit(original.run_cli, "backup", file, *original.store_options)

        def run_turns(*, delete_sessions):
            while not backup.done():
                result = ana.run_turn(prompt)
                assert result.status == "completed"
                if delete_sessions:
                    ana.delete_session(result.session_id)

        def verify_repeatedly():
            while not backup.done():
                assert original.run_on_store(verify_store).problems == []

        turn_jobs = [pool.submit(run_turns, delete_sessions=delete) for delete in (False, True)]
        for job in [backup, *turn_jobs, pool.submit(verify_repeatedly)]:
            job.result()
    return file, finished, unfinished


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_backup_under_load_restores_and_verifies(original, backup_under_load, model, request, database, tmp_path):
    file, finished, unfinished = backup_under_load
    assert file.stat().st_mode & 0o777 == 0o600
    with contextlib.closing(Server(tmp_path, format_profile("test", model))) as copy:
        shutil.rmtree(copy.data_dir)
        copy.store_url = request.getfixturevalue("postgres").create_database() if database == "postgres" else None
        copy.configure(format_profile("test", model))
        (copy.data_dir / "lost+found").mkdir(parents=True)
        asyncio.run(run_checks(load_config(copy.config_file), copy.data_dir))
        copy.run_cli("restore", file, *copy.store_options)
        assert (copy.data_dir / "on-postgresql").exists() == (database == "postgres")
        assert json.loads(copy.run_cli("verify", *copy.store_options, "--json").stdout)["problems"] == []
        copy.start()

        with User(copy.url, "ana", original.ana.key) as ana:
            assert ana.result(finished.trace_id) == finished
            assert ana.export(finished.trace_id) == original.ana.export(finished.trace_id)
            assert ana.wait(unfinished).status == "canceled"
            prompt = make_unique_text()
            model.on(prompt, call("read_file", {"path": "twin"}), lambda request: say(request.results[0]))
            assert "naïve 語" in ana.run_turn(prompt, ana.session(finished.session_id)).reply.content
        assert "Written." in model.wait_for(lambda request: request.prompt == prompt).text
        assert (copy.get_directory(finished.session_id) / "work" / "link").is_symlink()
        assert copy.run_on_store(verify_store).problems == []


def test_damaged_backup_is_rejected_without_leftovers(backup_under_load, tmp_path):
    data, damaged, target = backup_under_load[0].read_bytes(), tmp_path / "damaged.zip", tmp_path / "data"
    tar_offset = data.index(b"folders.tar")
    # An entry of the ZIP's central directory.
    entry_offset = data.rindex(b"tables/events/0")
    offsets = [60, tar_offset + 100, entry_offset, entry_offset - 36, entry_offset - 38, entry_offset - 14]
    variants = [b"", b"not a backup", data[: len(data) // 2], data[:-30]]
    variants += [data[:offset] + bytes([data[offset] ^ 0x41]) + data[offset + 1 :] for offset in offsets]

    for variant in variants:
        damaged.write_bytes(variant)
        with pytest.raises(InvalidInputError, match="is damaged, or is not a backup"):
            asyncio.run(restore_backup(damaged, target, Config()))
        assert not target.exists()


def test_backup_and_restore_never_overwrite(original, backup_under_load):
    with pytest.raises(ConflictError, match="exists already"):
        original.run_on_store(lambda store: create_backup(store, backup_under_load[0]))
    with pytest.raises(ConflictError, match="is not empty"):
        asyncio.run(restore_backup(backup_under_load[0], original.data_dir, Config()))
    assert original.ana.result(backup_under_load[1].trace_id) == backup_under_load[1]


def test_backup_reports_corrupt_archive(original, tmp_path):
    result = original.ana.run_turn(make_unique_text())
    flip_byte(get_archive_path(original, result.archive_ref))
    process = original.run_cli("backup", tmp_path / "backup.zip", *original.store_options, status=1)
    original.ana.delete(result.trace_id)
    assert result.archive_ref in process.stderr


def test_backup_includes_directory_of_deleted_root_execution(serve, tmp_path):
    server = serve(format_table("workspaces.default", approval="never"))
    ana, write = server.ana, {"type": "shell", "run": "echo kept > note"}
    first = ana.execution(ana.run({"name": "note", "nodes": {"write": write}}).execution_id, wait=30).execution_id
    assert ana.execution(ana.retry(first).execution_id, wait=30).status == "completed"
    ana.delete(first)

    server.run_on_store(lambda store: create_backup(store, tmp_path / "backup.zip"))
    asyncio.run(restore_backup(tmp_path / "backup.zip", tmp_path / "copy", Config()))
    assert [note.read_text() for note in tmp_path.glob("copy/folders/*/work/note")] == ["kept\n"]


def test_deep_directory_blocks_neither_backup_nor_deletion(serve, model, tmp_path, request):
    server, long_name = serve(format_profile("test", model)), "n" * 250
    # If the test failed, pytest could not remove these, and its later runs would crash.
    for directory in (tmp_path / "copy", server.data_dir / "folders"):
        request.addfinalizer(partial(remove_tree, directory))
    # Deeper than Python's recursion limit, and then longer than the maximum path.
    command = f"echo kept > note; for p in {'d/' * 1020} {f'{long_name}/' * 12}; do mkdir -p $p; cd -P $p; done"
    model.on(prompt := make_unique_text(), call("shell", {"command": command}), say("Nested."))
    session_id = server.ana.run_turn(prompt).session_id

    manifest = server.run_on_store(lambda store: create_backup(store, tmp_path / "backup.zip"))
    assert [path.endswith(f"/{long_name}") for path in manifest.lost] == [True]
    asyncio.run(restore_backup(tmp_path / "backup.zip", tmp_path / "copy", Config()))
    assert (tmp_path / "copy/folders" / session_id / "work/note").read_text() == "kept\n"

    server.ana.delete_session(session_id)
    wait_until(lambda: not server.get_directory(session_id).exists())


def test_killed_backup_leaves_no_file(tmp_path):
    process = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path / "backup.zip"], check=False)
    assert (process.returncode, list(tmp_path.iterdir())) == (-9, [])


def test_restore_rejects_another_secret_key(tmp_path, monkeypatch):
    backup, restored = tmp_path / "backup.zip", tmp_path / "restored"

    async def write_backup():
        async with open_store(tmp_path / "original", Config()) as store:
            await create_backup(store, backup)

    asyncio.run(write_backup())
    assert backup.stat().st_mode & 0o777 == 0o600

    monkeypatch.setenv("WAKELINE_SECRET_KEY", "ab" * 32)
    with pytest.raises(InvalidInputError, match="WAKELINE_SECRET_KEY differs"):
        asyncio.run(restore_backup(backup, restored, Config()))
    assert not restored.exists()

    monkeypatch.setenv("WAKELINE_SECRET_KEY", (tmp_path / "original/secret.key").read_text())
    asyncio.run(restore_backup(backup, restored, Config()))
    assert (restored / "wakeline.db").exists()
