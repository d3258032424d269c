import base64
import random
import threading
from datetime import timedelta

import pytest

from tests.support.archives import get_archive_path, get_archive_status
from tests.support.model import block_until, call, calls, fail, say
from tests.support.server import format_profile, format_table, get_api_error, make_unique_text, wait_until
from wakeline.storage.verification import verify_store

EXPIRED, STORED = (410, "archive_expired"), (200, None)


def get_lifetimes(result):
    ended, retention = result.terminal_evidence.finished_at, result.retention
    return retention.trace_expires_at - ended, retention.archive_expires_at - ended


def expire_execution(server, result, *, trace=False, archive=False):
    """Moves the trace's or the archive's expiry time into the past."""
    if trace:
        server.run_sql(
            f"UPDATE execution_retention SET trace_expires_at = 1 WHERE execution_id = '{result.execution_id}'"
        )
    if archive:
        server.run_sql(f"UPDATE archives SET expires_at = 1 WHERE ref = '{result.archive_ref}'")


def count_events(server, result):
    return server.run_sql(f"SELECT count(*) FROM events WHERE command_id = '{result.execution_id}'")[0][0]


def get_database_bytes(server):
    return sum(path.stat().st_size for path in server.data_dir.glob("wakeline.db*"))


def test_expired_data_is_unreadable_before_collection(server, ana, make_prompt):
    result = ana.run_turn(make_prompt())
    expire_execution(server, result, trace=True, archive=True)

    trace = ana.trace(result.trace_id)
    assert (trace.trace_status, trace.events, ana.logs(result.trace_id).items) == ("expired", [], [])
    assert ana.http.get(f"/api/v1/runs/{result.agent_run.run_id}/events").json()["items"] == []
    assert get_archive_status(ana, result.archive_ref) == EXPIRED
    assert "some notes" not in ana.export(result.trace_id)
    assert get_api_error(ana.pin, result.trace_id) == (409, "pin_refused")


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_trace_and_archive_expire_independently(serve, model, make_prompt, request, database):
    """The result outlives both, and a pin overrides their expiry times."""
    store_url = request.getfixturevalue("postgres").create_database() if database == "postgres" else None
    server = serve(
        format_profile("test", model, replay_turns=3), format_table("archive", sweep_every="50ms"), store_url=store_url
    )
    ana, session = server.ana, server.ana.create_session("test")
    contents = [make_unique_text("content") for _ in range(3)]
    pinned, no_trace, no_archive = (ana.run_turn(make_prompt(content), session) for content in contents)
    ana.pin(pinned.trace_id)
    expire_execution(server, pinned, trace=True, archive=True)
    expire_execution(server, no_trace, trace=True)
    expire_execution(server, no_archive, archive=True)
    wait_until(
        lambda: not (count_events(server, no_trace) or get_archive_path(server, no_archive.archive_ref).exists())
    )

    assert ana.trace(no_trace.trace_id).trace_status == "expired"
    assert get_archive_status(ana, no_trace.archive_ref) == get_archive_status(ana, pinned.archive_ref) == STORED
    assert get_archive_status(ana, no_archive.archive_ref) == EXPIRED
    assert ana.trace(no_archive.trace_id).trace_status == ana.trace(pinned.trace_id).trace_status == "complete"
    for result in (pinned, no_trace, no_archive):
        current = ana.result(result.trace_id)
        assert (current.reply, current.terminal_evidence) == (result.reply, result.terminal_evidence)

    prompt = make_unique_text()
    by_key = call("get_execution_trace", {"trace_key": f"{session.session_id}:3"})
    model.on(prompt, by_key, lambda model_request: say(model_request.results[0]))
    assert '"unavailable_reason":"expired"' in ana.run_turn(prompt, session).reply.content
    model_request = model.wait_for(lambda model_request: model_request.prompt == prompt)
    assert [content in model_request.text for content in contents] == [True, True, False]
    assert no_archive.archive_ref in model_request.text

    assert "Its trace expires at" in server.run_cli("unpin", pinned.trace_id).stderr
    assert min(get_lifetimes(ana.result(pinned.trace_id))) > timedelta(hours=24)
    assert (get_archive_status(ana, pinned.archive_ref), ana.trace(pinned.trace_id).trace_status) == (
        STORED,
        "complete",
    )

    expire_execution(server, pinned, trace=True, archive=True)
    ana.unpin(pinned.trace_id)
    assert get_archive_status(ana, pinned.archive_ref) == EXPIRED
    wait_until(lambda: not (count_events(server, pinned) or get_archive_path(server, pinned.archive_ref).exists()))
    assert server.run_on_store(verify_store).problems == []


def test_config_change_leaves_stored_data_unchanged(serve, model, make_prompt):
    def format_config(**archive):
        profiles = [
            format_profile(retention, model, retention=retention) for retention in ("ephemeral", "standard", "extended")
        ]
        return "".join([*profiles, format_table("archive", sweep_every="50ms", **archive)])

    def read_views(result):
        archive = ana.archive(result.archive_ref, mode="detail")
        return ana.result(result.trace_id), ana.trace(result.trace_id), archive

    server = serve(format_config(ttl="10d"))
    ana, day = server.ana, timedelta(days=1)
    model.on(failing := make_unique_text(), fail(400))
    masked = make_prompt("password=hunter2-and-more")
    results = [
        ana.run_turn(masked, "standard"),
        ana.run_turn(failing, "extended"),
        ana.run_turn(make_prompt(), "ephemeral"),
    ]
    assert list(map(get_lifetimes, results)) == [(30 * day, 10 * day), (90 * day, 120 * day), (day / 24, day / 24)]
    assert get_api_error(ana.pin, results[2].trace_id) == (409, "pin_refused")
    before = list(map(read_views, results))
    assert "hunter2" not in str(before)

    server.configure(format_config(ttl="1ms", redaction="diagnostic"))
    server.restart()
    short_lived = ana.run_turn(make_prompt(), "standard")
    wait_until(lambda: not count_events(server, short_lived))
    assert list(map(read_views, results)) == before

    server.configure(format_config(ttl="1000d", redaction="strict"))
    server.restart()
    assert list(map(read_views, results)) == before
    assert get_archive_status(ana, short_lived.archive_ref) == EXPIRED
    assert ana.result(short_lived.trace_id).reply == short_lived.reply


@pytest.mark.standalone
def test_content_is_stored_once_and_space_is_reclaimed(serve, model, tmp_path):
    noise = base64.b64encode(random.Random(1).randbytes(600_000)).decode()
    # Random words, since the store would compress a repeated line to nothing.
    letters = random.Random(2).choices("abcdefghijklmnopqrstuvwxyz    \n", k=49_000)
    (tmp_path / "big.txt").write_text("".join(letters))
    server = serve(
        format_profile("test", model, history_chars=2_000_000, context_chars=2_000_000),
        format_profile("reader", model, context_chars=4_000),
        format_table("workspaces.default", path=tmp_path, members=["ana"]),
        format_table("archive", sweep_every="100ms"),
    )
    ana, session = server.ana, server.ana.create_session("test")

    def measure_checkpointed_bytes():
        wait_until(lambda: not (server.data_dir / "wakeline.db-wal").stat().st_size)
        return sum(path.stat().st_size for path in server.data_dir.rglob("*") if path.is_file())

    model.on(picture := make_unique_text(), say("A cat."))
    ana.run_turn(f"{picture} data:image/png;base64,{noise}", session)
    with_image = measure_checkpointed_bytes()
    for _ in range(19):
        ana.run_turn(last := make_unique_text(), session)
    assert noise in model.wait_for(lambda model_request: model_request.prompt == last).text
    assert measure_checkpointed_bytes() - with_image < len(noise) / 2

    baseline_bytes = measure_checkpointed_bytes()
    model.on(prompt := make_unique_text(), calls(*[call("read_file", {"path": "big.txt"})] * 100), say("Read."))
    results = []
    while get_database_bytes(server) < baseline_bytes + 20e6:
        results.append(ana.run_turn(prompt, "reader"))
        measure_checkpointed_bytes()
    undeletable = get_archive_path(server, min(result.archive_ref for result in results))
    undeletable.unlink()
    undeletable.mkdir()
    for result in results:
        expire_execution(server, result, trace=True, archive=True)

    wait_until(lambda: get_database_bytes(server) < baseline_bytes + 1e6)
    wait_until(lambda: not any(get_archive_path(server, result.archive_ref).is_file() for result in results))
    assert ana.result(results[0].trace_id).reply.content == "Read."


def test_deletion_removes_only_that_executions_bytes(server, ana, model):
    session, argument = ana.create_session("test"), make_unique_text("argument")
    model.on(prompt := make_unique_text(), call("read_file", {"path": argument}), say("Done."))
    deleted, retained = ana.run_turn(prompt, session), ana.run_turn(make_unique_text(), session)
    assert argument.encode() in server.read_stored_bytes()

    assert get_api_error(server.get_user("ben").delete, deleted.execution_id) == (404, "execution_not_found")
    ana.pin(deleted.trace_id)
    assert get_api_error(ana.delete, deleted.trace_id) == (409, "execution_pinned")
    ana.unpin(deleted.trace_id)
    ana.delete(deleted.trace_id)

    assert get_archive_status(ana, deleted.archive_ref) == (404, "archive_not_found")
    assert get_api_error(ana.result, deleted.trace_id) == (409, "agentrun_trace_command_not_found")
    wait_until(lambda: not any(text.encode() in server.read_stored_bytes() for text in (argument, prompt)))
    assert ana.result(retained.trace_id) == retained


def test_session_deletion_is_atomic(server, ana, model, make_prompt):
    session, gate = ana.create_session("test"), threading.Event()
    first = ana.run_turn(make_prompt(), session)
    model.on(prompt := make_unique_text(), block_until(gate, say("Late.")))
    second = ana.start(prompt, session)
    assert get_api_error(ana.delete_session, session.session_id) == (409, "execution_unfinished")
    gate.set()
    ana.wait(second)
    ana.pin(second)
    assert get_api_error(ana.delete_session, session.session_id) == (409, "execution_pinned")
    assert get_archive_status(ana, first.archive_ref) == STORED

    directory = server.get_directory(session.session_id)
    assert (directory / "work" / "notes.txt").exists()
    ana.unpin(second)
    ana.delete_session(session.session_id)
    assert get_api_error(ana.result, first.trace_id) == (404, "trace_not_found")
    wait_until(
        lambda: (
            not (
                directory.exists()
                or get_archive_path(server, first.archive_ref).exists()
                or count_events(server, first)
            )
        )
    )
