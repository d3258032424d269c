"""Migration from a standalone server to a cluster by backup and restore."""

import asyncio
import contextlib
import json
import zipfile

import pytest
from sqlalchemy.exc import IntegrityError

from tests.support.cluster import Cluster
from tests.support.model import call, fail, say
from tests.support.server import Server, format_profile, format_table, make_unique_text
from tests.workflows.support import make_agent, make_loop, make_shell, make_workflow, run_workflow, wait_for_execution
from wakeline.config import Config
from wakeline.core.errors import ConflictError, UnavailableError
from wakeline.db.postgres import PostgresBackend
from wakeline.storage.backup import create_backup, restore_backup
from wakeline.storage.verification import verify_store

SEARCHES = ("4411", "发票", "naïve", "notes.txt", "nowhere")
SPAN = {"traceId": "ab" * 16, "spanId": "cd" * 8, "name": "naïve", "startTimeUnixNano": "1", "endTimeUnixNano": "2"}
BATCH = make_workflow(
    {
        "each": make_loop({"step": make_shell('test "$N" != 1 -o -e fixed', env={"N": "{{ index }}"})}, count=3),
        "tell": make_agent("Sum up INV-4411"),
    }
)


def read_all_responses(user):
    """Returns every API response about the user's records, by path."""
    paths = ["/executions", "/v1/agent/sessions", "/workflows", "/usage?by=profile", "/usage?by=day"]
    paths += [f"/executions?q={text}" for text in SEARCHES]
    for session in user.sessions().items:
        paths.append(f"/v1/agent/sessions/{session.session_id}/messages")
    for item in user.executions().items:
        paths += [f"/executions/{item.execution_id}{part}" for part in ("", "/trace", "/logs", "/export")]
        paths += [f"/v1/agent/chat/{part}/{item.trace_id}" for part in ("result", "inspect")]
        paths += [f"/api/v1/runs/{item.run_id}/{part}" for part in ("commands", "events")]
        paths += [f"/executions/{item.execution_id}/containers/each/iterations"] * (item.kind == "workflow")
        refs = {
            user.execution(item.execution_id).archive_ref,
            *(row.archive_ref for row in user.trace(item.trace_id).rows),
        }
        paths += [f"/executions/archives/{ref}?mode=detail" for ref in refs if ref]
    return {path: user.http.get(path).raise_for_status().json() for path in paths}


@pytest.fixture(scope="module")
def config(model):
    return format_profile("test", model, approval="never", max_retries=0) + format_table(
        "profiles.test.price", input=1, output=2
    )


@pytest.fixture(scope="module")
def original(model, config, tmp_path_factory):
    """A stopped server's backup file, its user's key, and its responses to that user."""
    with contextlib.closing(Server(tmp_path_factory.mktemp("original"), config)) as server:
        ana = server.start().ana
        session = ana.create_session("test", title="Invoices")
        write = call("write_file", {"path": "notes.txt", "content": "naïve"})
        model.on(prompt := make_unique_text(), write, say("发票 INV-4411"))
        model.on(failing_prompt := make_unique_text(), fail(400))
        ana.pin(ana.run_turn(prompt, session).trace_id)
        ana.delete(ana.run_turn(make_unique_text(), session).trace_id)
        ana.run_turn(failing_prompt, session)
        ana.run_turn("a NUL \0 and 🙂", session)
        run_workflow(ana, None, workflow_id=ana.put_workflow(BATCH).workflow_id)
        ana.import_spans(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [SPAN]}]}]}).encode())
        ana.wait(SPAN["traceId"])
        expected_responses = read_all_responses(ana)
        server.run_cli("backup", file := server.directory / "backup.zip", *server.store_options)
    return file, ana.key, expected_responses


def test_backup_restores_into_cluster_and_back(original, services, model, config, tmp_path):
    file, key, expected_responses = original
    has_hits = [bool(expected_responses[f"/executions?q={text}"]["items"]) for text in SEARCHES]
    assert has_hits == [True, True, True, True, False]
    with contextlib.closing(Cluster(tmp_path, config, services=services, servers=1, workers=1, empty=True)) as cluster:
        ana = cluster.get_user("ana", key=key)
        cluster.run_cli("restore", file, *cluster.store_options, user=ana)
        cluster.start()
        assert read_all_responses(ana) == expected_responses
        assert not (cluster.data_dir / "archives").exists()

        read = call("read_file", {"path": "notes.txt"})
        model.on(prompt := make_unique_text(), read, lambda request: say(request.results[0]))
        assert "naïve" in ana.run_turn(prompt, ana.sessions().items[0]).reply.content
        assert "INV-4411" in model.wait_for(lambda request: request.prompt == prompt).text
        assert len(ana.executions(search=prompt).items) == 1
        [batch] = [item for item in ana.executions().items if item.kind == "workflow"]
        (cluster.get_directory(batch.execution_id) / "work" / "fixed").touch()
        assert wait_for_execution(ana, ana.retry(batch.execution_id)).status == "completed"
        assert cluster.run_on_store(verify_store).problems == []

        # Restore the cluster's backup into a standalone server.
        back = tmp_path / "back.zip"
        assert cluster.run_on_store(lambda store: create_backup(store, back)).lost == []
    (tmp_path / "back").mkdir()
    with contextlib.closing(Server(tmp_path / "back", config, empty=True)) as server:
        asyncio.run(restore_backup(back, server.data_dir, Config()))
        assert server.run_on_store(verify_store).problems == []


def test_failed_restore_leaves_no_data(original, postgres, s3, tmp_path):
    def restore(file, archive):
        asyncio.run(
            restore_backup(file, target, Config.model_validate({"store": {"url": database}, "archive": archive}))
        )

    def assert_untouched():
        with contextlib.closing(PostgresBackend(database)) as backend:
            assert (backend.get_revision(), target.exists(), s3.create_client(prefix).list().collect()) == (
                None,
                False,
                [],
            )

    file, database, prefix, target = original[0], postgres.create_database(), make_unique_text(), tmp_path / "data"
    with pytest.raises(UnavailableError, match="NoSuchBucket"):
        restore(file, {"url": "s3://absent", "endpoint": s3.endpoint})
    assert_untouched()

    # The database rejects these rows after every archive has been uploaded.
    with zipfile.ZipFile(file) as intact, zipfile.ZipFile(broken := tmp_path / "broken.zip", "w") as copy:
        for name in intact.namelist():
            copy.writestr(name.replace("tables/keys/0", "tables/users/1"), intact.read(name.replace("keys/", "users/")))
    with pytest.raises(IntegrityError):
        restore(broken, s3.get_archive_settings(prefix))
    assert_untouched()

    s3.create_client(used_prefix := make_unique_text()).put("archives/ab/cd/another", b"store")
    with pytest.raises(ConflictError, match="name an empty prefix"):
        restore(file, s3.get_archive_settings(used_prefix))
    assert len(s3.create_client(used_prefix).list().collect()) == 1
    assert_untouched()
