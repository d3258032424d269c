"""Tests the import through the CLI and a real server."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import atif
import pytest

from tests.ingest.transcripts import transcripts as t
from tests.support.model import call, say
from tests.support.server import PROVIDER_KEY, make_unique_text
from wakeline.api_models.imports import ImportRequest
from wakeline.client import ApiError


def run_import(server, *paths, **options):
    return json.loads(server.run_cli("import", *paths, "--json", **options).stdout)


def import_file(user, file):
    return user.import_turns(ImportRequest(turns=t.read_transcript(file)[0]))


def describe_execution(user, trace_id):
    """Returns the values that an export and its import must share."""
    result, execution = user.result(trace_id), user.execution(trace_id)
    rows = [row for row in user.trace(trace_id).rows if row.kind != "setup"]
    row_fields = [(row.kind, row.title, row.input, row.body, row.status, row.parent_key) for row in rows]
    return (
        result.status,
        result.reply,
        result.trace_summary,
        execution.created_at,
        execution.finished_at,
        execution.model,
        row_fields,
    )


def test_directory_is_imported_once_and_redacted(server, ana, tmp_path):
    """The execution keeps the transcript's timestamps."""
    prompt, answer = f"Deploy {make_unique_text()} with {PROVIDER_KEY}", f"Done with {PROVIDER_KEY}"
    rows = [
        t.make_user_row(prompt),
        t.make_tool_use_row("outer", "Agent"),
        t.make_tool_result_row("outer", "Helped."),
        t.make_assistant_row(answer),
    ]
    transcript = t.write_records(tmp_path / "project/talk.jsonl", [*rows, {"type": "novelty\x1b[2J"}])
    t.write_claude_subagent(
        transcript, "helper", "outer", t.make_claude_turn("inner", "Help", [PROVIDER_KEY], "Helped.")
    )
    with transcript.open("a") as file:
        file.write('{"type": "us')
    (tmp_path / "settings.json").write_text("{}")
    summary = run_import(server, tmp_path)

    assert (summary["files"], summary["turns"]["new"], summary["failed"]) == (2, 1, [])
    assert sorted((Path(item["path"]).name, item["line"] or 0) for item in summary["skipped"]) == [
        ("settings.json", 0),
        ("talk.jsonl", 5),
        ("talk.jsonl", 6),
    ]
    result = ana.result(trace_id := summary["items"][0]["traceId"])
    assert (result.reply.content, result.conversation_id, result.agent_run.attempt) == (answer, "talk", 0)
    assert (result.trace_summary.usage.input_tokens, result.trace_summary.usage.output_tokens) == (12, 20)
    outer, inner = ana.get_tool_rows(trace_id)
    assert (inner.parent_key, inner.body) == (outer.key, "[REDACTED]")
    assert ana.archive(result.archive_ref)["statuses"] == {"success": 2}
    assert PROVIDER_KEY.encode() not in server.read_stored_bytes()
    execution = ana.execution(trace_id)
    assert (execution.kind, execution.created_at, execution.duration_ms) == (
        "import",
        datetime(2020, 3, 1, 9, tzinfo=UTC),
        3000,
    )
    retention = result.retention
    assert min(retention.trace_expires_at, retention.archive_expires_at) > datetime.now(UTC) + timedelta(days=29)
    with pytest.raises(ApiError) as error:
        ana.retry(trace_id)
    assert (error.value.status, error.value.code) == (409, "runs_elsewhere")

    second_run = server.run_cli("import", tmp_path)
    assert "0 new, 1 already there" in second_run.stdout
    assert "talk.jsonl:5: skipped: the unknown record type novelty\\u001b[2J" in second_run.stderr


def test_finished_turn_replaces_unfinished_version(server, ana, tmp_path):
    """The reverse never happens."""
    records = t.make_codex_turn(str(uuid.uuid4()), "Build", ["built"], "It builds.")
    partial_file, full_file = (
        t.write_records(tmp_path / "part", records[:5]),
        t.write_records(tmp_path / "whole", records),
    )
    [first] = import_file(ana, partial_file)
    unfinished = ana.result(first.trace_id)
    assert (unfinished.status, unfinished.reply, unfinished.error.code) == ("failed", None, "turn_unfinished")
    assert ana.archive(unfinished.archive_ref)["statuses"] == {"unknown": 1}

    ana.pin(first.trace_id)
    assert [import_file(ana, file)[0].outcome for file in (partial_file, full_file)] == ["known", "pinned"]
    ana.unpin(first.trace_id)
    with ThreadPoolExecutor(4) as pool:
        outcomes = sorted(receipt.outcome for [receipt] in pool.map(import_file, [ana] * 4, [full_file] * 4))
    assert outcomes == ["known", "known", "known", "replaced"]
    assert import_file(ana, partial_file)[0].outcome == "known"
    assert ana.result(first.trace_id).reply.content == "It builds."
    assert import_file(server.get_user("ben"), full_file)[0].outcome == "new"


def make_trajectory(*answers, ids=True):
    steps = [{"source": "user", "message": "Fix it"}, *({"source": "agent", "message": text} for text in answers)]
    return [{"schema_version": "ATIF-v1.5", "session_id": "reused" if ids else None, "steps": steps}]


def make_rollout(*answers):
    events = [
        {"type": "user_message", "message": "Fix it"},
        *({"type": "agent_message", "message": text} for text in answers),
    ]
    return [{"timestamp": "2020-03-01T09:00:00Z", "type": "event_msg", "payload": event} for event in events]


def make_conversation(*answers):
    return [t.make_user_row("Fix it") | {"uuid": "reused"}, *map(t.make_assistant_row, answers)]


@pytest.mark.parametrize(
    "records", [make_trajectory, partial(make_trajectory, ids=False), make_rollout, make_conversation]
)
def test_shared_ids_merge_only_for_extensions(server, tmp_path, records):
    user = server.get_user(make_unique_text("importer"))

    def import_answers(*answers):
        [receipt] = import_file(user, t.write_records(tmp_path / "file", records(*answers)))
        return receipt.outcome, receipt.trace_id

    runs = [("A",), ("B",), ("Hm", "C")]
    outcomes, ids = zip(*(import_answers(*answers) for answers in runs), strict=True)
    assert (outcomes, [user.result(trace_id).reply.content for trace_id in ids]) == (("new",) * 3, ["A", "B", "C"])
    assert import_answers("B", "D") == ("replaced", ids[1])
    assert [import_answers(*answers) for answers in runs] == [("known", trace_id) for trace_id in ids]
    user.delete(ids[0])
    assert [import_answers("Hm"), import_answers("A")] == [("known", ids[2]), ("new", ids[0])]


def test_growing_transcript_yields_each_turn_once(server, tmp_path):
    user = server.get_user(make_unique_text("importer"))
    for records in (
        t.make_codex_turn(str(uuid.uuid4()), "Go", ["a", "b"], "Done."),
        t.make_claude_turn("", "Go", ["a"], "Done."),
    ):
        files = [t.write_records(tmp_path / str(count), records[:count]) for count in range(1, len(records) + 1)]
        [trace_id] = {receipt.trace_id for file in files for receipt in import_file(user, file)}
        assert {receipt.outcome for file in files for receipt in import_file(user, file)} == {"known"}
        assert user.result(trace_id).reply.content == "Done."


def test_codex_turns_sharing_timestamp_stay_distinct(tmp_path):
    turns, _ = t.read_transcript(t.write_records(tmp_path / "file", [*make_rollout("A"), *make_rollout("B")]))
    assert ([turn.end.text for turn in turns], len({turn.id for turn in turns})) == (["A", "B"], 2)


def test_import_larger_than_one_request(server, ana, tmp_path):
    deep = json.loads("[" * 70 + "]" * 70)
    rows = [
        *t.make_claude_turn("big", "Read", ["line\n" * 3_500_000], "Read."),
        t.make_user_row("Deep"),
        t.make_tool_use_row("deep", value=deep),
    ]
    rows += [row for number in range(105) for row in t.make_claude_turn("", f"Turn {number}", [], "Done.")]
    summary = run_import(server, t.write_records(tmp_path / "long.jsonl", rows), user=server.get_user("bulk"))

    assert summary["turns"]["new"] == 107
    events = server.get_user("bulk").trace(summary["items"][0]["traceId"]).events
    [result] = [event.payload["result"] for event in events if event.type == "tool.finished"]
    assert (result["size"], result["cut"]) == (17_500_000, True)


def test_program_truncation_is_marked_and_redacted(ana, tmp_path):
    """No part of a secret that the truncation split is visible."""

    def make_head_and_tail(end_chars):
        return ("x\n" * end_chars + PROVIDER_KEY[:-2])[-end_chars:], (PROVIDER_KEY[2:] + "\ny" * end_chars)[:end_chars]

    gap = "\n\n... [70 characters truncated] ...\n\n"
    preview = (
        "<persisted-output>\nOutput too large (1.5MB). Saved.\n\nPreview (first 2KB):\nx\n...\n</persisted-output>"
    )
    claude = t.make_claude_turn("", "Read", [gap.join(make_head_and_tail(5000)), preview, gap], "Read.")
    codex = t.make_codex_turn(
        str(uuid.uuid4()), "Read", ["\n... 70 bytes omitted ...\n".join(make_head_and_tail(2**19))], "Read."
    )
    ids = [import_file(ana, t.write_records(tmp_path / "file", records))[0].trace_id for records in (claude, codex)]

    results = [
        event.payload["result"]
        for trace_id in ids
        for event in ana.trace(trace_id).events
        if event.type == "tool.finished"
    ]
    sizes = [(result["size"], result.get("cut")) for result in results]
    assert sizes == [(10_070, True), (3 * 2**19, True), (len(gap), None), (2**20 + 70, True)]
    assert PROVIDER_KEY[2:-2] not in str(results)


def test_failed_file_does_not_stop_import(server, ana, tmp_path):
    trace_id = uuid.uuid4().hex
    span = {"traceId": trace_id, "name": "work", "startTimeUnixNano": f"{10**18}", "endTimeUnixNano": f"{2 * 10**18}"}
    spans = [span | {"spanId": "02" * 8, "parentSpanId": "01" * 8}, span | {"spanId": "01" * 8}, span]
    lines = [json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [item]}]}]}) for item in spans]
    (otlp := tmp_path / "spans").write_text("\n".join([*lines, '{"resourceSp']))
    (notes := tmp_path / "notes.txt").write_text("Buy milk")
    summary = run_import(server, notes, otlp, status=1)

    assert ([item["path"] for item in summary["failed"]], summary["otlp"]) == ([str(notes)], {"traces": 1, "spans": 2})
    assert [item["reason"][:21] for item in summary["skipped"]] == ["a half-written last l", "1 spans were rejected"]
    assert ana.execution(trace_id).status == "completed"
    with pytest.raises(ApiError, match="json"):
        ana.export(trace_id, format="atif")


def test_atif_export_is_valid_and_round_trips(server, ana, model, tmp_path):
    model.on(prompt := make_unique_text(), call("read_file", {"path": "absent"}), say("It is not there."))
    rows = [
        t.make_user_row("Nest"),
        t.make_tool_use_row("outer", "Agent"),
        t.make_tool_result_row("outer", "Failed", is_error=True),
        t.make_assistant_row("Sorry."),
    ]
    rows += [
        t.make_user_row("Fail"),
        t.make_assistant_row("API Error", isApiErrorMessage=True),
        t.make_user_row("Stop"),
        t.make_tool_use_row("open"),
    ]
    rows += [
        t.make_user_row("Go on"),
        t.make_assistant_row("One half", stop="max_tokens"),
        t.make_assistant_row(" and the other."),
    ]
    transcript = t.write_records(tmp_path / "talk.jsonl", rows)
    t.write_claude_subagent(
        transcript, "helper", "outer", t.make_claude_turn("inner", "Help", ["one", "two"], "Helped.")
    )
    for trace_id in [ana.run_turn(prompt).trace_id, *(receipt.trace_id for receipt in import_file(ana, transcript))]:
        (file := tmp_path / f"{trace_id}.json").write_text(ana.export(trace_id, format="atif"))
        assert atif.Trajectory.model_validate_json(file.read_text()).trajectory_id == trace_id
        [reimported] = import_file(ana, file)
        assert describe_execution(ana, reimported.trace_id) == describe_execution(ana, trace_id)
    assert server.run_cli("export", trace_id, "--format", "atif").stdout == file.read_text()


def test_atif_export_contains_only_redacted_data(ana, model):
    model.on(prompt := make_unique_text(), call("read_file", {"path": prompt}), say(f"No {prompt}."))
    exported = ana.export(ana.run_turn(prompt, "strict").trace_id, format="atif")
    assert len(atif.Trajectory.model_validate_json(exported).steps) == 3
    assert prompt not in exported
