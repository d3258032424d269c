import json
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ingest.transcripts import transcripts as t
from wakeline.api_models.imports import ImportedTurn
from wakeline.core.errors import InvalidInputError
from wakeline.ingest.transcripts.batches import encode_turn

deterministic = settings(derandomize=True, max_examples=40, deadline=None, database=None)
texts = st.text(min_size=1, max_size=12).map("a{}".format)
conversations = st.lists(st.tuples(texts, st.lists(texts, max_size=3), texts), min_size=1, max_size=4)
writers = st.sampled_from([t.make_codex_turn, t.make_claude_turn])
invalid_values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts, lambda inner: st.lists(inner, max_size=2)
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("transcripts") / "session.jsonl"


def make_records(writer, conversation):
    return [record for index, turn in enumerate(conversation) for record in writer(f"turn-{index}", *turn)]


def build_expected(conversation):
    return [
        (prompt, [("run", "success", output) for output in outputs], answer) for prompt, outputs, answer in conversation
    ]


@deterministic
@given(writers, conversations, st.data())
def test_invalid_lines_lose_no_turns(file, writer, conversation, data):
    lines = t.write_records(file, make_records(writer, conversation)).read_bytes().splitlines(keepends=True)
    for noise in (b'{"type": "novelty"}\n', b'{"type": "us\n', b"\xff\n", b"17\n", b"\r\n"):
        lines.insert(data.draw(st.integers(0, len(lines))), noise)
    file.write_bytes(b"".join(lines))
    turns, skipped = t.read_transcript(file)

    assert list(map(t.summarize_turn, turns)) == build_expected(conversation)
    assert [t.count_output_tokens(turn.steps) for turn in turns] == [
        5 * (len(outputs) + 1) for _, outputs, _ in conversation
    ]
    assert skipped == {"the unknown record type novelty": 1, "not valid JSON": 2, "not a JSON object": 1}


@deterministic
@given(writers, conversations, st.data())
def test_truncated_file_keeps_ids_and_answers(file, writer, conversation, data):
    """A turn may lose its answer, but never gets a wrong one."""
    content = t.write_records(file, make_records(writer, conversation)).read_bytes()
    all_turns, _ = t.read_transcript(file)
    file.write_bytes(content[: data.draw(st.integers(content.index(b"\n"), len(content)))])
    turns, skipped = t.read_transcript(file)

    assert turns[:-1] == all_turns[: len(turns)][:-1]
    assert all(
        turn.id == full.id and turn.end in (None, full.end) for turn, full in zip(turns, all_turns, strict=False)
    )
    assert set(skipped) <= {"a half-written last line"}


@deterministic
@given(writers, st.data())
def test_malformed_record_affects_only_its_turn(file, writer, data):
    conversation = [("first", ["one"], "done"), ("second", ["two"], "over")]
    first, second = (writer(f"turn-{index}", *turn) for index, turn in enumerate(conversation))
    record = first[data.draw(st.integers(0, len(first) - 1))]
    part = data.draw(st.sampled_from([record, record.get("payload") or record["message"]]))
    part[data.draw(st.sampled_from(sorted(part)))] = data.draw(invalid_values)
    turns, _ = t.read_transcript(t.write_records(file, first + second))

    assert t.summarize_turn(turns[-1]) == build_expected(conversation)[1]
    assert [ImportedTurn.model_validate_json(encode_turn(turn)) for turn in turns] == turns


@deterministic
@given(writers, conversations)
def test_duplicate_lines_count_once(file, writer, conversation):
    lines = t.write_records(file, make_records(writer, conversation)).read_bytes().splitlines(keepends=True)
    expected = t.read_transcript(file)
    for duplicated in (lines * 2, [line * 2 for line in lines]):
        file.write_bytes(b"".join(duplicated))
        assert t.read_transcript(file) == expected


def test_legacy_codex_duplicate_records_are_merged(file):
    records = [
        t.make_session_meta("thread"),
        t.make_event("user_message", message="Build it"),
        t.make_response_item("function_call", name="shell", call_id="a", arguments="{broken"),
        t.make_token_count(5),
        t.make_token_count(5),
        t.make_event("exec_command_end", call_id="a", exit_code=2, aggregated_output="no target"),
        t.make_response_item("function_call_output", call_id="a", output="Exit code: 2"),
        t.make_event("web_search_end", call_id="b", action={"query": "make"}),
        t.make_response_item("web_search_call", action={"query": "make"}),
        t.make_event("agent_message", message="It has no target."),
        t.make_message("assistant", "It has no target."),
        t.make_token_count(10),
        t.make_event("user_message", message="Add one"),
    ]
    (first, second), skipped = t.read_transcript(t.write_records(file, records))

    calls = [("shell", "failure", "no target"), ("web_search", "success", "")]
    assert (t.summarize_turn(first), t.summarize_turn(second)) == (
        ("Build it", calls, "It has no target."),
        ("Add one", [], None),
    )
    assert ([step.text for step in first.steps], t.count_output_tokens(first.steps)) == (
        ["", "", "It has no target."],
        10,
    )
    assert (first.steps[0].calls[0].arguments, skipped) == ("{broken", {})


@pytest.mark.parametrize(
    ("ending", "end"),
    [
        ([t.make_message("assistant", "Looking.", phase="commentary"), t.make_event("task_complete")], "no_answer"),
        ([t.make_event("task_complete", error={"message": "quota"})], "provider_error"),
        ([t.make_message("assistant", "Half"), t.make_event("turn_aborted")], "canceled"),
        ([t.make_message("assistant", "Half")], None),
    ],
)
def test_codex_turn_end(file, ending, end):
    [turn], _ = t.read_transcript(t.write_records(file, [*t.make_codex_turn("one", "Go", [], "")[:4], *ending]))
    assert t.summarize_turn(turn) == ("Go", [], end)


def test_late_codex_item_joins_its_turn(file):
    late = t.make_completed_item("one", "CommandExecution", id="call", status="failed", aggregated_output="killed")
    first, second = t.make_codex_turn("one", "A", ["running"], "a"), t.make_codex_turn("two", "B", ["fine"], "b")
    turns, _ = t.read_transcript(t.write_records(file, [*first, *second[:-1], late, second[-1]]))
    assert [t.summarize_turn(turn)[1] for turn in turns] == [
        [("run", "failure", "killed")],
        [("run", "success", "fine")],
    ]


def test_codex_subagent_nests_without_copied_history(tmp_path):
    one, two, child_turn_id, thread = (str(uuid.uuid4()) for _ in range(4))
    earlier, turn = t.make_codex_turn(one, "A", [], "a"), t.make_codex_turn(two, "B", ["spawned"], "b")
    turn.insert(5, t.make_completed_item(two, "SubAgentActivity", id="call", kind="started", agent_thread_id=thread))
    child = [
        t.make_session_meta(thread),
        t.make_session_meta("parent"),
        *earlier,
        *t.make_codex_turn(child_turn_id, "Help", ["inner"], "helped"),
    ]
    t.write_records(tmp_path / f"sessions/2020/03/02/rollout-later-{thread}.jsonl", child)
    parent = t.write_records(
        tmp_path / "sessions/2020/03/01/rollout-parent.jsonl", [t.make_session_meta("parent"), *earlier, *turn]
    )
    (_, second), skipped = t.read_transcript(parent)

    [spawn] = t.list_calls(second.steps)
    assert ([step.text for step in spawn.steps], t.count_output_tokens(second.steps), skipped) == (
        ["", "helped"],
        20,
        {},
    )


def test_generated_claude_rows_are_not_prompts_or_answers(file):
    context = {"type": "text", "text": "<system-reminder>context</system-reminder>"}
    rows = [
        t.make_user_row("<command-name>/model</command-name>"),
        t.make_user_row("<local-command-stdout>Set</local-command-stdout>"),
        t.make_user_row([context, {"type": "text", "text": "One"}, {"type": "image", "source": {}}]),
        t.make_assistant_row("API Error: 500", model="<synthetic>", isApiErrorMessage=True),
        t.make_user_row("<command-name>/review</command-name><command-args>17</command-args>"),
        t.make_user_row("The command's own text", isMeta=True),
        t.make_assistant_row("Half", isAbortedMidStream=True),
        t.make_user_row("[Request interrupted by user]"),
        t.make_user_row("Summary so far", isCompactSummary=True),
        t.make_user_row("Three \ud83d"),
        t.make_tool_use_row("a"),
        t.make_tool_result_row("a", "No.", is_error=True, toolDenialKind="permission-rule"),
        t.make_assistant_row("No response requested.", model="<synthetic>"),
        t.make_user_row("Four"),
        t.make_assistant_row("The first half"),
        t.make_user_row("Your response above was cut off mid-stream.", isMeta=True),
        t.make_assistant_row(" and the second."),
    ]
    assert list(map(t.summarize_turn, t.read_transcript(t.write_records(file, rows))[0])) == [
        ("One\n[image]", [], "provider_error"),
        ("/review 17", [], "canceled"),
        ("Three ?", [("run", "rejected", "No.")], None),
        ("Four", [], "The first half and the second."),
    ]


@pytest.mark.parametrize(("call_id", "first_answer"), [("task", "It is done."), ("other", "It runs.")])
def test_background_task_reply_answers_no_later_turn(file, call_id, first_answer):
    notification = t.make_user_row(f"<task-notification><tool-use-id>{call_id}</tool-use-id></task-notification>")
    rows = [
        t.make_user_row("A"),
        t.make_tool_use_row("task"),
        t.make_tool_result_row("task", "Begun"),
        t.make_assistant_row("It runs."),
    ]
    turns, _ = t.read_transcript(
        t.write_records(
            file,
            [*rows, t.make_user_row("B"), t.make_assistant_row("b"), notification, t.make_assistant_row("It is done.")],
        )
    )
    assert [turn.end.text for turn in turns] == [first_answer, "b"]


def test_claude_row_follows_parent_and_counts_once(file):
    first, second = t.make_user_row("A"), t.make_user_row("B")
    answers = [
        t.make_assistant_row("a", parentUuid=first["uuid"]),
        t.make_assistant_row("b", parentUuid=second["uuid"]),
    ]
    turns, _ = t.read_transcript(t.write_records(file, [first, second, *answers, first, *answers]))
    assert list(map(t.summarize_turn, turns)) == [("A", [], "a"), ("B", [], "b")]


def test_trajectory_has_one_turn_per_uncopied_request(file):
    call = {"tool_call_id": "a", "function_name": "bash", "arguments": {}}
    steps = [
        {"source": "system", "message": "Be brief."},
        {"source": "user", "message": "Old", "is_copied_context": True},
        {"source": "agent", "message": "old", "is_copied_context": True},
        {"source": "user", "message": [{"type": "text", "text": "A"}], "timestamp": None},
        {"source": "agent", "message": "", "tool_calls": [call], "observation": {"results": [{"content": "out"}]}},
        {"source": "agent", "message": "a", "tool_calls": [call | {"function_name": "finish"}]},
        {"source": "user", "message": "B", "timestamp": "2020-03-01T11:00:00+02:00"},
        {"source": "agent", "message": "Looking.", "tool_calls": [call]},
    ]
    file.write_text(json.dumps({"schema_version": "ATIF-v1.6", "session_id": "run", "steps": steps}, indent=2))
    turns, skipped = t.read_transcript(file)

    assert list(map(t.summarize_turn, turns)) == [
        ("A", [("bash", "success", "out"), ("finish", "unknown", "")], "a"),
        ("B", [("bash", "unknown", "")], None),
    ]
    assert ({turn.started_at.isoformat() for turn in turns}, skipped) == ({"2020-03-01T09:00:00+00:00"}, {})


@pytest.mark.parametrize(
    ("text", "cause"), [('{\n"steps": [1,,]\n}', "not valid JSON.* line 2 "), ('{"a": 1}', "not a transcript")]
)
def test_unknown_format_is_rejected_with_cause(file, text, cause):
    file.write_text(text)
    with pytest.raises(InvalidInputError, match=cause):
        t.read_transcript(file)
