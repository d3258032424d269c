import hashlib
import json
import threading

import pytest
from markdown_it import MarkdownIt

from tests.support.archives import flip_byte, get_archive_path, get_archive_status
from tests.support.model import block_until, call, calls, fail, say
from tests.support.server import make_unique_text


def test_each_mode_shows_only_its_fields(server, ana, make_prompt):
    content = make_unique_text("content")
    ref = ana.run_turn(make_prompt(content, "An answer")).archive_ref

    summary = ana.archive(ref)
    assert summary == ana.archive(ref, mode="unknown")
    assert (summary["terminal_status"], summary["step_count"], summary["tool_call_count"]) == ("completed", 3, 2)
    assert (summary["tool_names"], summary["statuses"]) == (["write_file", "read_file"], {"success": 2})
    assert summary["policy"].keys() == {"version", "retention", "redaction", "expires_at"}
    assert content not in json.dumps(summary)

    with_calls = ana.archive(ref, mode="tool_calls")
    write, read, _ = with_calls["steps"]
    assert write["tool_calls"][0]["arguments"]["content"] == content
    assert "result" not in read["tool_calls"][0]
    assert "An answer" not in json.dumps(with_calls)

    detail = json.loads(server.run_cli("archive", ref, "--mode", "detail").stdout)
    assert content in detail["steps"][1]["tool_calls"][0]["result"]
    assert (detail["steps"][2]["text"], detail["truncated"], detail["next_step"]) == ("An answer", False, None)


def test_failed_turn_with_duplicate_call_id_is_archived(ana, model):
    prompt = make_unique_text()
    model.on(prompt, calls(call("list_files", id="twin"), call("list_files", id="twin")), fail(400))
    archive = ana.archive(ana.run_turn(prompt).archive_ref, mode="detail")

    [step] = archive["steps"]
    assert (archive["terminal_status"], step["replay_blocked"]) == ("failed", True)
    assert [tool_call["call_id"] for tool_call in step["tool_calls"]] == ["twin", "twin"]


@pytest.mark.parametrize("ref", ["A" * 32, "a" * 31, "a" * 32 + "%00", "..%2F..%2Fsecret.key", "ab/cd/" + "a" * 32])
def test_malformed_ref_is_rejected(ana, ref):
    assert get_archive_status(ana, ref) == (400, "invalid_archive_ref")


def test_corruption_is_reported_only_to_owner(server, ana, make_prompt):
    result = ana.run_turn(make_prompt())
    ref, path = result.archive_ref, get_archive_path(server, result.archive_ref)
    assert hashlib.sha256(path.read_bytes()).hexdigest() == ana.inspect(result.trace_id).archive.checksum

    for offset in (0, len(path.read_bytes()) // 2, -1):
        flip_byte(path, offset)
        assert get_archive_status(ana, ref) == (500, "archive_corrupt")
        assert (
            get_archive_status(server.get_user("ben"), ref)
            == get_archive_status(ana, "0" * 32)
            == (404, "archive_not_found")
        )
        assert json.loads(ana.export(result.trace_id))["unavailableArchives"] == {ref: "archive_corrupt"}
        assert ana.result(result.trace_id) == result
        flip_byte(path, offset)
    assert get_archive_status(ana, ref) == get_archive_status(server.admin, ref) == (200, None)


def test_strict_mode_stores_no_plaintext_payload(server, ana, model):
    prompt, pattern, thought, answer, error_text = (
        make_unique_text(word) for word in ("ask", "find", "think", "say", "error")
    )
    file_text = make_unique_text("found")
    (server.directory / "project" / f"{pattern}.txt").write_text(file_text)
    gate = threading.Event()
    read_calls = calls(call("read_file", {"path": f"{pattern}.txt"}), call("read_file", f'{{"{pattern}'), text=thought)
    model.on(prompt, read_calls, block_until(gate, say(answer)))
    model.on(f"{prompt} again", fail(400, error_text))
    session = ana.create_session("strict", workspace="project")

    def list_plaintext_values():
        stored = server.read_stored_bytes()
        return [text for text in (prompt, pattern, file_text, thought, answer, error_text) if text.encode() in stored]

    trace_id = ana.start(prompt, session)
    model.wait_for(lambda request: file_text in request.text)
    assert list_plaintext_values() == []
    gate.set()
    result = ana.wait(trace_id)
    assert ana.run_turn(f"{prompt} again", session).status == "failed"

    assert list_plaintext_values() == []
    assert result.reply.content == answer
    first = ana.archive(result.archive_ref, mode="detail")["steps"][0]["tool_calls"][0]
    assert (first["tool_name"], first["result"], first["result_marks"]) == ("read_file", None, ["withheld"])
    assert first["result_bytes"] >= len(file_text)
    assert not any(text in ana.export(trace_id) for text in (prompt, pattern, file_text, thought, answer))


def test_export_is_not_truncated(server, ana, make_prompt, tmp_path):
    content = "a long line\n" * 3_000
    result = ana.run_turn(make_prompt(content))
    assert ana.archive(result.archive_ref, mode="detail")["truncated"]

    output = server.run_cli("export", result.trace_id, "--output", tmp_path / "export.json", "--json").stdout
    assert json.loads(output) == {"file": str(tmp_path / "export.json")}
    document = json.loads((tmp_path / "export.json").read_text())
    assert document["archives"][0]["steps"][0]["tool_calls"][0]["arguments"]["content"] == content
    assert len(document["events"]) == result.runner_trace.event_count
    server.run_cli("export", result.trace_id, "--format", "markdown", "--output", tmp_path / "export.md", "--json")
    assert (tmp_path / "export.md").read_text().startswith("# ")
    assert server.get_user("ben").http.get(f"/executions/{result.execution_id}/export").status_code == 404


def test_markdown_export_escapes_user_text(ana, model):
    markup = "` ``x`` <script>1</script> ![i](http://127.0.0.1/i)\n```\n# Forged\n````\r~~~\n[a](javascript:1) **b**"
    prompt = f"{make_unique_text()} {markup}"
    model.on(prompt, calls(call("read_file", {"path": markup}), call(markup), text=markup), say(markup))
    result = ana.run_turn(prompt, conversation_id="`<b>*c*</b>")

    blocks = MarkdownIt().parse(ana.export(result.trace_id, format="markdown"))
    inline = [token for block in blocks for token in block.children or ()]
    assert {token.type for token in inline} == {"text", "code_inline"}
    assert not [block for block in blocks if block.type == "html_block"]
    assert not [token for token in inline if token.type == "text" and "Forged" in token.content]
    assert any(block.content == markup.replace("\r", "\n") + "\n" for block in blocks if block.type == "fence")
