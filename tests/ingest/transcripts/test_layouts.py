"""Transcripts that are compressed, in another encoding, or spread over several files."""

import gzip
import json
import uuid

import pytest
import zstandard

from tests.ingest.transcripts import transcripts as t
from wakeline.core.errors import InvalidInputError

COMPRESSORS = {".zst": zstandard.compress, ".gz": gzip.compress}


def compress_file(path, suffix=".zst"):
    """Writes two frames, as appending to a compressed file does."""
    data, target = path.read_bytes(), path.with_name(path.name + suffix)
    target.write_bytes(COMPRESSORS[suffix](data[:100]) + COMPRESSORS[suffix](data[100:]))
    path.unlink()
    return target


def run_import(server, path, status=0):
    return json.loads(server.run_cli("import", path, "--json", status=status).stdout)


def list_outcomes(path):
    return list(map(t.summarize_turn, t.read_transcript(path)[0]))


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_rollout_includes_compressed_subagent(tmp_path, suffix):
    turn_id, thread = str(uuid.uuid4()), str(uuid.uuid4())
    turn = t.make_codex_turn(turn_id, "Find it", ["spawned"], "Found")
    turn.insert(
        5, t.make_completed_item(turn_id, "SubAgentActivity", id="call", kind="started", agent_thread_id=thread)
    )
    child = [t.make_session_meta(thread), *t.make_codex_turn("child", "Help", ["inner"], "helped")]
    parent = t.write_records(tmp_path / "rollout-parent.jsonl", [t.make_session_meta("parent"), *turn])
    child_path = t.write_records(tmp_path / f"rollout-later-{thread}.jsonl", child)
    expected = t.read_transcript(parent)
    assert t.count_output_tokens(expected[0][0].steps) == 20

    compress_file(child_path, suffix)
    assert t.read_transcript(compress_file(parent, suffix)) == expected


def test_directory_import_reads_compressed_files(server, tmp_path):
    """Unreadable files are reported."""

    def write_rollout(name, answer):
        return t.write_records(tmp_path / f"{name}.jsonl", t.make_codex_turn(str(uuid.uuid4()), name, [], answer))

    compress_file(write_rollout("idle", "compressed"))
    compress_file(write_rollout("resumed", "stale"))
    write_rollout("resumed", "current")
    (tmp_path / "corrupt.jsonl.zst").write_bytes(b"not Zstandard")
    utf16 = write_rollout("utf16", "lost")
    utf16.write_text(utf16.read_text(), encoding="utf-16")

    summary = run_import(server, tmp_path, status=1)

    assert [server.ana.result(item["traceId"]).reply.content for item in summary["items"]] == ["compressed", "current"]
    corrupt, wrong_encoding = (failure["reason"] for failure in summary["failed"])
    assert "corrupt.jsonl.zst cannot be decompressed" in corrupt
    assert wrong_encoding == "line 1 of utf16.jsonl is not UTF-8 (byte 0xff); save it as UTF-8"


@pytest.mark.parametrize("writer", [t.make_codex_turn, t.make_claude_turn])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_non_utf8_json_lines_are_rejected(tmp_path, writer, encoding):
    path = t.write_records(tmp_path / "session.jsonl", writer("one", "Where is it?", ["42"], "In Orleans."))
    path.write_text(path.read_text().replace("Orleans", "Orléans"), encoding=encoding)
    with pytest.raises(InvalidInputError, match="UTF-8"):
        t.read_transcript(path)


def test_byte_order_mark_and_crlf_are_ignored(tmp_path):
    path = t.write_records(tmp_path / "session.jsonl", t.make_claude_turn("one", "Where is it?", ["42"], "In Lyon."))
    expected = t.read_transcript(path)
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert t.read_transcript(path) == expected


def test_last_line_with_partial_character_is_skipped(tmp_path):
    path = t.write_records(tmp_path / "session.jsonl", t.make_claude_turn("one", "Where is it?", [], "In Lyon."))
    path.write_bytes(path.read_bytes() + '{"usage": {}, "text": "語'.encode()[:-1])
    turns, skipped = t.read_transcript(path)
    assert (turns[0].end.text, skipped) == ("In Lyon.", {"a half-written last line": 1})


def write_agent(session, relative_path, texts, since, **metadata):
    path = session.with_suffix("") / "subagents" / f"{relative_path}.jsonl"
    rows = [
        t.make_user_row('<teammate-message teammate_id="team-lead">Search</teammate-message>'),
        *map(t.make_assistant_row, texts),
    ]
    t.write_records(path, [row | {"isSidechain": True} for row in rows], since)
    path.with_suffix(".meta.json").write_text(json.dumps(metadata))


def test_workflow_agents_nest_under_their_call(server, tmp_path):
    rows = []
    for run in ("wf_1", "wf_2"):
        started = t.make_tool_result_row(run, "Started", toolUseResult={"status": "async_launched", "runId": run})
        rows += [
            t.make_user_row(f"Run {run}"),
            t.make_tool_use_row(run, "Workflow"),
            started,
            t.make_assistant_row("Running."),
        ]
    session = t.write_records(tmp_path / "session.jsonl", rows)
    write_agent(session, "workflows/wf_1/agent-b", ["b1", "b2"], 10, inWorkflowRun=True)
    write_agent(session, "workflows/wf_1/agent-a", ["a1"], 20, inWorkflowRun=True)
    write_agent(session, "workflows/wf_2/agent-c", ["c1"], 30, inWorkflowRun=True)
    t.write_records(tmp_path / "session/subagents/workflows/wf_1/journal.jsonl", [{"type": "started"}])
    summary = run_import(server, tmp_path)
    assert (summary["files"], summary["turns"]["new"], summary["skipped"]) == (4, 2, [])

    with (tmp_path / "session/subagents/workflows/wf_1/agent-b.jsonl").open("a") as file:
        print(json.dumps(t.make_assistant_row("b3", timestamp=t.format_timestamp(40), isSidechain=True)), file=file)
    nested = [
        [step.text for step in call.steps]
        for turn in t.read_transcript(session)[0]
        for call in t.list_calls(turn.steps)
    ]
    assert nested == [["b1", "b2", "a1", "b3"], ["c1"]]
    assert [item["outcome"] for item in run_import(server, tmp_path)["items"]] == ["replaced", "known"]


def build_spawn_turn():
    spawned = t.make_tool_result_row(
        "spawn", "Started", toolUseResult={"status": "teammate_spawned", "name": "locator"}
    )
    return [
        t.make_user_row("Find 42"),
        t.make_tool_use_row("spawn", "Task"),
        spawned,
        t.make_assistant_row("Searching."),
    ]


def build_message(sender, prefix=""):
    return f'{prefix}<teammate-message teammate_id="{sender}" color="blue">\nLyon\n</teammate-message>'


def list_answers(tmp_path, rows):
    return [(prompt, answer) for prompt, _, answer in list_outcomes(t.write_records(tmp_path / "session.jsonl", rows))]


@pytest.mark.parametrize("prefix", ["", "Another Claude session sent a message:\n"])
@pytest.mark.parametrize(("sender", "expected"), [("locator", "In Lyon."), ("system", "Searching.")])
def test_teammate_reply_joins_spawning_turn(tmp_path, prefix, sender, expected):
    rows = [*build_spawn_turn(), t.make_user_row("Hello"), t.make_assistant_row("Hi.")]
    rows += [t.make_user_row(build_message(sender, prefix)), t.make_assistant_row("In Lyon.")]
    assert list_answers(tmp_path, rows) == [("Find 42", expected), ("Hello", "Hi.")]


def test_teammate_reply_joins_last_addressing_turn(tmp_path):
    rows = [*build_spawn_turn(), t.make_user_row(build_message("locator")), t.make_assistant_row("42 is in Lyon.")]
    rows += [
        t.make_user_row("Find 43"),
        t.make_tool_use_row("ask", "SendMessage", to="locator"),
        t.make_tool_result_row("ask", "Sent"),
        t.make_assistant_row("Asked."),
    ]
    rows += [t.make_user_row(build_message("locator")), t.make_assistant_row("43 is in Nice.")]
    assert list_answers(tmp_path, rows) == [("Find 42", "42 is in Lyon."), ("Find 43", "43 is in Nice.")]


def test_queued_teammate_message_is_not_prompt(tmp_path):
    queued = {"type": "attachment", "attachment": {"commandMode": "prompt", "prompt": build_message("locator")}}
    assert list_answers(tmp_path, [*build_spawn_turn()[:3], queued, t.make_assistant_row("Lyon.")]) == [
        ("Find 42", "Lyon.")
    ]


def test_lead_message_is_teammate_session_prompt(tmp_path):
    message = build_message("team-lead")
    assert list_answers(tmp_path, [t.make_user_row(message), t.make_assistant_row("Done.")]) == [(message, "Done.")]


def test_in_process_teammate_nests_under_spawn_call(tmp_path):
    session = t.write_records(tmp_path / "session.jsonl", build_spawn_turn())
    write_agent(session, "agent-alocator-1f", ["Lyon"], 10, taskKind="in_process_teammate", name="locator")
    [turn], skipped = t.read_transcript(session)
    assert ([step.text for step in turn.steps[0].calls[0].steps], skipped) == (["Lyon"], {})


def build_agent_step(message, call_id=None):
    calls = [{"tool_call_id": call_id, "function_name": "shell", "arguments": {}}] if call_id else []
    return {"source": "agent", "message": message, "tool_calls": calls, "metrics": {"completion_tokens": 5}}


def write_trajectory(path, steps, continuation=None, encoding="utf-8"):
    document = {"schema_version": "ATIF-v1.7", "session_id": str(path), "continued_trajectory_ref": continuation}
    path.write_text(json.dumps(document | {"steps": steps}, indent=2), encoding=encoding)
    return path


FIRST_SEGMENT = [{"source": "user", "message": "Find 42"}, build_agent_step("", "one"), build_agent_step("Depot 7.")]
COPIED_CONTEXT = [
    step | {"is_copied_context": True} for step in (*FIRST_SEGMENT, {"source": "user", "message": "Go on"})
]


def test_continued_trajectory_replaces_first_segment(server, tmp_path):
    write_trajectory(tmp_path / "trajectory.json", FIRST_SEGMENT, "trajectory.cont-1.json")
    summary = run_import(server, tmp_path)
    [item] = summary["items"]
    unfinished = server.ana.result(item["traceId"])
    assert (unfinished.error.code, unfinished.reply) == ("turn_unfinished", None)
    assert [skipped["reason"] for skipped in summary["skipped"]] == ["a continuation whose file is missing"]

    second = [*COPIED_CONTEXT, build_agent_step("", "two")]
    write_trajectory(tmp_path / "trajectory.cont-1.json", second, "trajectory.cont-2.json")
    write_trajectory(tmp_path / "trajectory.cont-2.json", [*COPIED_CONTEXT, build_agent_step("Lyon.")])
    summary = run_import(server, tmp_path)

    assert (summary["files"], summary["skipped"]) == (3, [])
    assert [(receipt["traceId"], receipt["outcome"]) for receipt in summary["items"]] == [(item["traceId"], "replaced")]
    result = server.ana.result(item["traceId"])
    assert (result.reply.content, result.trace_summary.usage.output_tokens) == ("Lyon.", 20)
    assert len(server.ana.get_tool_rows(item["traceId"])) == 2


@pytest.mark.parametrize("continuation", ["trajectory.json", "other.json", "empty.json", "s3://bucket/next.json"])
def test_unusable_continuation_leaves_no_answer(tmp_path, continuation):
    (tmp_path / "other.json").write_text("{}")
    write_trajectory(tmp_path / "empty.json", COPIED_CONTEXT)
    path = write_trajectory(tmp_path / "trajectory.json", FIRST_SEGMENT, continuation)
    assert list_outcomes(path) == [("Find 42", [("shell", "unknown", "")], None)]


def test_handoff_after_compaction_starts_no_turn(tmp_path):
    compaction = {"source": "system", "message": "", "extra": {"context_management": {"type": "compaction"}}}
    steps = [*FIRST_SEGMENT[:2], compaction, {"source": "user", "message": "Summary"}, build_agent_step("Lyon.")]
    steps += [compaction, {"source": "user", "message": "Find 43"}, build_agent_step("Nice.")]
    (first, second), _ = t.read_transcript(write_trajectory(tmp_path / "trajectory.json", steps))
    assert (first.prompt, first.steps[0].observations, first.end.text) == ("Find 42", ["Summary"], "Lyon.")
    assert t.summarize_turn(second) == ("Find 43", [], "Nice.")


def test_utf16_json_document_is_read(tmp_path):
    steps = [{"source": "user", "message": "Où \ud83d"}, build_agent_step("Lyon.")]
    assert list_outcomes(write_trajectory(tmp_path / "trajectory.json", steps, encoding="utf-16")) == [
        ("Où ?", [], "Lyon.")
    ]
