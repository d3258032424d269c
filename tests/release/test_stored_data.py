"""What release 0.1.0 stored still opens, reads the same, resumes and retries. `record.py` shows how it was written."""

import contextlib
import json
import shutil
import sqlite3
import tarfile
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import psycopg
import pytest

from tests.support.model import call, say
from tests.support.server import Server, User, make_unique_text, wait_until
from wakeline.storage.verification import verify_store

# By protocol, what the provider expects back with the interrupted turn's first response.
SIGNATURE = "c2lnbmF0dXJl"
PROVIDER_STATE = {
    "anthropic": SIGNATURE,
    "google": SIGNATURE,
    "openai-responses": SIGNATURE,
    "openai-chat": "Charge once.",
}
CHARGE = call("shell", {"command": "echo charge >> effects.log; echo receipt-7"})


@dataclass
class UpgradedStore:
    """`ana` owns the finished work, and `ben` the work that was unfinished when the release was killed.

    A restore cancels unfinished work, so `is_restored` changes what the tests expect of it.
    """

    server: Server
    ana: User
    ben: User
    is_restored: bool
    expected_responses: dict
    actual_responses: dict
    resumed_requests: dict

    def get_work_directory(self, execution):
        return self.server.get_directory(execution.session_id or execution.execution_id) / "work"

    def count_effects(self, execution):
        log = self.get_work_directory(execution) / "effects.log"
        return Counter(log.read_text().splitlines() if log.exists() else ())


def extract_recording(database, directory):
    with tarfile.open(Path(__file__).parent / f"0.1.0/{database}.tar.xz") as tar:
        tar.extractall(directory, filter="data")


def load_expected_responses(directory):
    """Returns the release's responses by path, with the deliberate changes that CHANGELOG.md lists."""
    responses = json.loads((directory / "responses.json").read_text())
    # The release returned search hits in the order of storage.
    responses["/executions?q=Lyon"]["items"].sort(key=lambda hit: hit["createdAt"], reverse=True)
    return responses


def script_resumed_turns(model):
    """Returns the latest request of each prompt. A turn that lost its checkpoints would run CHARGE again."""
    requests = {}

    def answer(request):
        requests[request.prompt] = request
        return say("Charged.")

    model.on("Charge the card over", CHARGE, answer)
    model.on("Charge after approval", CHARGE, answer)
    return requests


@pytest.fixture(scope="module", params=["data_dir-sqlite", "data_dir-postgres", "backup-sqlite", "backup-postgres"])
def store(request, model, tmp_path_factory):
    """A server on the release's data dir, upgraded in place, or on its backup, restored."""
    directory = tmp_path_factory.mktemp("release")
    source, database = request.param.split("-")
    extract_recording(database if source == "data_dir" else "sqlite", directory)
    store_url = request.getfixturevalue("postgres").create_database() if database == "postgres" else None
    config = (directory / "wakeline.toml").read_text().replace("$MODEL_ORIGIN", model.base_url("anthropic"))
    if source == "backup":
        shutil.rmtree(directory / "data")
    elif store_url:
        with psycopg.connect(store_url) as connection:
            connection.execute((directory / "database.sql").read_bytes())
            assert connection.execute("SELECT version_num FROM alembic_version").fetchall() == [("0001",)]

    with contextlib.closing(Server(directory, config, store_url=store_url, empty=True)) as server:
        keys = json.loads((directory / "keys.json").read_text())
        server.admin, server.ana, ben = (server.get_user(name, key=keys[name]) for name in ("admin", "ana", "ben"))
        if source == "backup":
            server.run_cli("restore", "backup.zip", *server.store_options)
        resumed_requests = script_resumed_turns(model)
        server.start()
        # Read before any test changes the store.
        expected = load_expected_responses(directory)
        actual = {path: server.ana.http.get(path).json() for path in expected}
        yield UpgradedStore(server, server.ana, ben, source == "backup", expected, actual, resumed_requests)


def wait_for_end(user, execution_id):
    return wait_until(lambda: (execution := user.execution(execution_id, wait=30)).terminal_evidence and execution)


def list_differences(expected, actual, path):
    """Yields each value of `expected` that `actual` lacks or changed. Objects may have new fields."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key in actual:
                yield from list_differences(value, actual[key], f"{path}.{key}")
            else:
                yield f"{path}.{key} is missing"
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, (expected_item, actual_item) in enumerate(zip(expected, actual, strict=True)):
            yield from list_differences(expected_item, actual_item, f"{path}[{index}]")
    elif expected != actual:
        yield f"{path}: expected {expected!r:.300}, got {actual!r:.300}"


def test_api_responses_are_unchanged(store):
    differences = list(list_differences(store.expected_responses, store.actual_responses, "GET "))
    assert not differences, "\n".join(differences)


def test_store_passes_verify(store):
    assert store.server.run_on_store(verify_store).problems == []


def test_session_continues_with_history_and_files(store, model):
    session = store.ana.session(store.ana.execution("first-turn").session_id)
    write = call("write_file", {"path": "notes.txt", "content": "Parcel 42 is in Nice.\n"})
    notes = store.get_work_directory(store.ana.execution("first-turn")) / "notes.txt"
    assert notes.read_text() == "Parcel 42 is in Lyon. naïve 語\n"
    model.on(prompt := make_unique_text(), write, say("Updated."))

    trace_id = store.ana.send(session, prompt).trace_id
    # The release's session-wide approvals covered any call of a tool, so the upgrade drops them.
    (request,) = store.ana.wait_for_approvals(trace_id)
    store.ana.decide(trace_id, request.request_id, "approved")

    assert wait_for_end(store.ana, trace_id).status == "completed"
    assert notes.read_text() == "Parcel 42 is in Nice.\n"
    assert "It is in **Lyon**." in model.wait_for(lambda request: request.prompt == prompt).text


def test_retry_of_failed_batch_repeats_no_side_effect(store):
    batch = store.ana.execution("failed-batch")
    before = store.count_effects(batch)
    assert (before["pay a"], before["pay b"], before["label b"], before["send b"], before["send c"]) == (1, 1, 1, 0, 1)
    (store.get_work_directory(batch) / "fixed-b").touch()

    retry = wait_for_end(store.ana, store.ana.retry("failed-batch").execution_id)

    assert (retry.status, retry.outputs) == ("completed", {"labels": ["label-a", "label-b", "label-c"]})
    assert store.count_effects(batch) == before + Counter(["send b", "close"])
    assert store.server.run_on_store(verify_store).problems == []


def test_stored_workflow_still_runs(store, model):
    model.on("Label invoice a", say("new-label"))
    accepted = store.ana.run(workflow_id="invoices", inputs={"invoices": ["a"]})
    execution = wait_for_end(store.ana, accepted.execution_id)
    assert execution.workflow_version == 2
    assert execution.nodes["each"].output["outputs"] == ["new-label"]


def test_paused_workflow_finishes_without_repeating_nodes(store):
    execution_id = store.ben.execution("workflow-awaiting-approval").execution_id
    original = store.ben.execution(execution_id)
    if store.is_restored:
        assert wait_for_end(store.ben, execution_id).status == "canceled"
        execution_id = store.ben.retry(execution_id, confirm_unknown=True).execution_id

    (request,) = store.ben.wait_for_approvals(execution_id)
    store.ben.decide(execution_id, request.request_id, "approved")

    execution = wait_for_end(store.ben, execution_id)
    assert (execution.status, execution.outputs) == ("completed", {"version": "v1"})
    assert store.count_effects(original) == Counter(["build", "publish"])


def test_paused_turn_runs_approved_call_once(store):
    if not store.is_restored:
        (request,) = store.ben.wait_for_approvals("turn-awaiting-approval")
        store.ben.decide("turn-awaiting-approval", request.request_id, "approved")
    execution = wait_for_end(store.ben, "turn-awaiting-approval")
    expected = ("canceled", 0) if store.is_restored else ("completed", 1)
    assert (execution.status, store.count_effects(execution)["charge"]) == expected


def test_interrupted_command_is_not_repeated(store):
    execution = wait_for_end(store.ben, "interrupted-command")
    assert execution.error.code == ("canceled" if store.is_restored else "outcome_unknown")
    assert store.count_effects(execution) == Counter(["transfer"])


@pytest.mark.parametrize("protocol", PROVIDER_STATE)
def test_interrupted_turn_resumes_with_provider_state(store, protocol):
    execution = wait_for_end(store.ben, f"interrupted-{protocol}")
    assert store.count_effects(execution) == Counter(["charge"])
    assert execution.status == ("canceled" if store.is_restored else "completed"), execution.error
    if not store.is_restored:
        request = store.resumed_requests[f"Charge the card over {protocol}"]
        assert "receipt-7" in request.results[0]
        assert "Charging." in request.text
        assert PROVIDER_STATE[protocol] in request.text


def test_recorded_data_does_not_expire_this_century(tmp_path):
    extract_recording("sqlite", tmp_path)
    with contextlib.closing(sqlite3.connect(tmp_path / "data/wakeline.db")) as connection:
        (first_expiry,) = connection.execute(
            "SELECT min(expires_at) FROM (SELECT trace_expires_at AS expires_at FROM commands "
            "UNION SELECT expires_at FROM archives UNION SELECT expires_at FROM approvals "
            "UNION SELECT expires_at FROM keys)"
        ).fetchone()
    assert datetime.fromtimestamp(first_expiry / 1000, UTC).year > 2100
