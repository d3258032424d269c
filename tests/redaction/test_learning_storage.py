"""Learned secrets through a real server: their scope, persistence and deletion."""

import contextlib
import secrets
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.executions.test_reports import webhook  # noqa: F401
from tests.export.test_otlp import collector  # noqa: F401
from tests.ingest.otlp.builders import generate_trace_id, make_span, post_spans
from tests.ingest.transcripts import transcripts
from tests.support.model import block_until, call, fail, say
from tests.support.server import Server, User, format_profile, format_table, make_unique_text, wait_until
from tests.support.websocket import join_streamed_text, open_socket
from tests.workflows.support import make_shell, make_workflow, run_workflow, wait_for_execution
from wakeline.api_models.imports import ImportRequest
from wakeline.storage.verification import verify_store


def create_password():
    return f"Falcon{secrets.token_hex(3)}7"


def count_sets(server, scope_suffix):
    return server.run_sql(f"SELECT count(*) FROM masked_values WHERE scope_id LIKE '%{scope_suffix}'")[0][0]


def test_session_value_stays_masked_after_restart(serve, model):
    server, password = serve(format_profile("test", model, approval="never")), create_password()
    ana, session = server.ana, server.ana.create_session("test")
    command = f"export PASSWORD={password}; echo $PASSWORD"
    model.on(prompt := make_unique_text(), call("shell", {"command": command}), say(f"It is {password}."))
    first = ana.run_turn(prompt, session)
    assert first.reply.content == f"It is {password}."
    assert ana.get_tool_rows(first.trace_id)[0].body.count("[REDACTED]") == 1
    ana.delete(first.trace_id)
    server.restart()

    gate = threading.Event()
    model.on(
        prompt := f"{make_unique_text()} {password}", block_until(gate, say(f"Still {password}.", chunk=3, pause=0.005))
    )
    trace_id = ana.start(prompt, session)
    model.wait_for(lambda request: request.prompt == prompt)
    with open_socket(ana) as socket:
        socket.subscribe(trace_id)
        frames = [socket.receive_frame() for _ in range(3)]
        gate.set()
        assert join_streamed_text(frames + socket.receive_until()) == "Still [REDACTED]."
    model.on(prompt := make_unique_text(), fail(400, f"rejected {password}"))
    assert "rejected [REDACTED]" in ana.run_turn(prompt, session).error.message
    assert password.encode() not in server.read_stored_bytes()

    model.on(prompt := make_unique_text(), say(f"Unrelated {password}."))
    assert password in ana.trace(ana.run_turn(prompt).trace_id).model_dump_json()
    assert count_sets(server, session.session_id) == 1
    ana.delete_session(session.session_id)
    assert count_sets(server, session.session_id) == 0


def test_prompt_value_is_masked_in_trace_and_export(server, ana, model):
    password = create_password()
    model.on(prompt := f"{make_unique_text()} with password={password}", say(f"Using {password}."))
    trace_id = ana.run_turn(prompt).trace_id
    assert "Using [REDACTED]." in ana.trace(trace_id).model_dump_json()
    assert password not in ana.export(trace_id)
    assert password.encode() not in server.read_stored_bytes()


def test_title_value_is_masked_in_turns(server, ana, model):
    password = create_password()
    session = ana.create_session("test", title=f"Rotate password={password}")
    model.on(prompt := make_unique_text(), say(f"Using {password}."))
    assert "Using [REDACTED]." in ana.trace(ana.run_turn(prompt, session).trace_id).model_dump_json()
    assert password.encode() not in server.read_stored_bytes()


def test_shell_node_masks_exported_variable(server, ana):
    password = create_password()
    execution = run_workflow(
        ana, make_workflow({"print": make_shell(f"export PASSWORD={password}; echo $PASSWORD; exit 1")})
    )
    assert "[REDACTED]" in execution.nodes["print"].error.message
    assert password not in ana.export(execution.execution_id)
    assert password.encode() not in server.read_stored_bytes()


def test_notifications_and_spans_mask_learned_values(serve, model, webhook, collector):  # noqa: F811
    webhook.is_up = True
    server = serve(
        format_profile("test", model, approval="always"),
        format_profile("diagnostic", model, approval="always", redaction="diagnostic", retention="ephemeral"),
        format_table("notify", url=f"http://127.0.0.1:{webhook.server_port}"),
        format_table("otlp", endpoint=f"http://127.0.0.1:{collector.server_port}"),
    )
    for profile_name in ("test", "diagnostic"):
        password = create_password()
        prompt = f"{make_unique_text()} password={password}"
        model.on(prompt, call("shell", {"command": f"echo {password}"}), say(f"Printed {password}."))
        webhook.accepted.clear()
        trace_id = server.ana.start(prompt, profile_name)
        [request] = server.ana.wait_for_approvals(trace_id)
        wait_until(lambda: "echo [REDACTED]" in str(webhook.accepted))
        server.ana.decide(trace_id, request.request_id, "approved")
        exported = str(collector.wait_for_trace(server.ana.wait(trace_id)))
        assert "Printed [REDACTED]." in exported
        assert password not in exported + str(webhook.accepted)


@pytest.mark.standalone
def test_restore_keeps_values_and_verify_checks_them(serve, model, tmp_path):
    config, password = format_profile("test", model), create_password()
    original, backup_path = serve(config), tmp_path / "backup.zip"
    session = original.ana.create_session("test")
    model.on(prompt := f"{make_unique_text()} password={password}", say("Done."))
    original.ana.run_turn(prompt, session)
    original.run_cli("backup", backup_path, *original.store_options)

    (directory := tmp_path / "restored").mkdir()
    with contextlib.closing(Server(directory, config)) as restored:
        shutil.rmtree(restored.data_dir)
        restored.run_cli("restore", backup_path, *restored.store_options)
        with User(restored.start().url, "ana", original.ana.key) as ana:
            model.on(prompt := make_unique_text(), say(f"Still {password}."))
            assert "Still [REDACTED]." in ana.trace(ana.run_turn(prompt, session).trace_id).model_dump_json()
        assert password.encode() not in restored.read_stored_bytes()
        assert restored.run_on_store(verify_store).problems == []
        restored.run_sql("UPDATE masked_values SET data = substr(data, 1, length(data) - 1)")
        assert len(restored.run_on_store(verify_store).problems) == 2


def test_expiry_keeps_only_session_values(serve, model):
    server = serve(format_profile("test", model), format_table("archive", sweep_every="50ms"))
    ana, assignment = server.ana, f"PASSWORD={create_password()}"
    model.on(prompt := f"{make_unique_text()} {assignment}", say("Done."))
    turn = ana.run_turn(prompt)
    run_workflow(ana, make_workflow({"print": make_shell(f"echo {assignment}")}))
    post_spans(ana, make_span(generate_trace_id(), 1, attributes={"input.value": assignment}), final=True)
    assert count_sets(server, "") == 3
    server.run_sql("UPDATE execution_retention SET trace_expires_at = 1")
    wait_until(lambda: not server.run_sql("SELECT 1 FROM execution_retention WHERE NOT is_trace_deleted"))
    assert server.run_sql("SELECT scope_id FROM masked_values") == [(turn.session_id,)]


def test_retry_masks_values_from_reused_node(server, ana):
    password = create_password()
    prefix, suffix = password[:4], password[4:]
    nodes = {
        "read": make_shell(f"echo PASSWORD=$(printf %s {prefix} {suffix})"),
        "use": make_shell(f"printf %s {prefix} {suffix}; exit 1", needs=["read"]),
    }
    first = run_workflow(ana, make_workflow(nodes))
    retry = wait_for_execution(ana, ana.retry(first.execution_id))
    assert "[REDACTED]" in retry.nodes["use"].error.message
    assert password.encode() not in server.read_stored_bytes()
    ana.delete(retry.execution_id)
    assert count_sets(server, first.execution_id) == 1
    ana.delete(first.execution_id)
    assert count_sets(server, first.execution_id) == 0


def test_value_stays_masked_in_otlp_trace(server, ana):
    password, trace_id = create_password(), generate_trace_id()
    child = make_span(trace_id, 3, 2, attributes={"output.value": f"child {password}"})
    post_spans(ana, child, make_span(trace_id, 2, 1, attributes={"input.value": f"PASSWORD={password}"}))
    post_spans(ana, make_span(trace_id, 1, attributes={"output.value": f"root {password}"}), final=True)
    assert ana.result(trace_id).reply.content == "root [REDACTED]"
    assert password.encode() not in server.read_stored_bytes()
    assert count_sets(server, trace_id) == 1
    ana.delete(trace_id)
    assert count_sets(server, trace_id) == 0


def test_concurrent_otlp_requests_share_learned_values(ana):
    def send_span(trace_id, number, text):
        post_spans(ana, make_span(trace_id, number, 1, attributes={"input.value": text}))

    with ThreadPoolExecutor(2) as pool:
        for _ in range(20):
            trace_id, passwords = generate_trace_id(), [create_password(), create_password()]
            texts = [f"PASSWORD={first}\nother {second}" for first, second in (passwords, reversed(passwords))]
            list(pool.map(send_span, [trace_id] * 2, [2, 3], texts))
            post_spans(ana, make_span(trace_id, 1), final=True)
            inputs = [row.input for row in sorted(ana.trace(trace_id).rows, key=lambda row: row.seq) if row.input]
            assert inputs[1] == "PASSWORD=[REDACTED]\nother [REDACTED]"


def test_value_stays_masked_in_imported_conversation(server, tmp_path):
    user = server.get_user(make_unique_text("user"))
    password, path = create_password(), tmp_path / f"{make_unique_text('conversation')}.jsonl"
    records = [
        *transcripts.make_claude_turn("a", make_unique_text(), [f"PASSWORD={password}"], "Read."),
        *transcripts.make_claude_turn("b", make_unique_text(), [password], "Used."),
    ]
    for turns in (
        records,
        [*records, *transcripts.make_claude_turn("c", make_unique_text(), [password], "Used again.")],
    ):
        receipts = user.import_turns(
            ImportRequest(turns=transcripts.read_transcript(transcripts.write_records(path, turns))[0])
        )
    assert [receipt.outcome for receipt in receipts] == ["known", "known", "new"]
    assert user.get_tool_rows(receipts[2].trace_id)[0].body == "[REDACTED]"
    assert password.encode() not in server.read_stored_bytes()
    scope_suffix = f"{user.name}/{user.result(receipts[0].trace_id).conversation_id}"
    for receipt in receipts:
        assert count_sets(server, scope_suffix) == 1
        user.delete(receipt.trace_id)
    assert count_sets(server, scope_suffix) == 0


def test_user_erasure_deletes_learned_values(server, model):
    user = server.get_user(make_unique_text("erased"))
    model.on(prompt := f"{make_unique_text()} password={create_password()}", say("Done."))
    session = user.create_session("test")
    user.run_turn(prompt, session)
    assert count_sets(server, session.session_id) == 1
    server.run_cli("user", "erase", user.name, "--yes", *server.store_options)
    assert count_sets(server, session.session_id) == 0


def test_missing_key_hint_is_not_masked(ana):
    request = ana.http.build_request("GET", "/v1/me")
    del request.headers["Authorization"]
    assert "`Authorization: Bearer KEY`" in ana.http.send(request).json()["error"]["message"]
