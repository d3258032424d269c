"""The character budgets of replayed history and of compaction."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.archives import turn_events
from wakeline.core.archive import ArchivedCall, ArchivedStep
from wakeline.core.events import ToolCalled
from wakeline.core.messages import AssistantMessage, ToolCall, ToolMessage, UserMessage
from wakeline.core.payload import Payload
from wakeline.core.records import Summary
from wakeline.projections.archive import build_steps
from wakeline.projections.model_context import (
    ContextWindow,
    PastTurn,
    SummaryPlan,
    build_history,
    compact_turn,
    count_chars,
    replay_steps,
    select_recent_turns,
    truncate_latest_arguments,
    truncate_latest_results,
    truncate_old_results,
)

SEEDED_SETTINGS = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def assert_paired(messages):
    """Asserts what providers require: ids are unique, and each response's results follow it immediately."""
    pending_ids, ids = [], []
    for message in messages:
        if isinstance(message, ToolMessage):
            assert message.call_id == pending_ids.pop(0)
        else:
            assert not pending_ids
            pending_ids = [call.id for call in getattr(message, "calls", ())]
            ids += pending_ids
    assert not pending_ids
    assert len(set(ids)) == len(ids)


def make_past_turn(number, prompt="prompt"):
    return compact_turn(PastTurn("ses_1", number, "completed", prompt, f"answer {number}", Summary(), "a" * 32))


@settings(SEEDED_SETTINGS, max_examples=200)
@given(turn_events())
def test_turn_replays_only_with_one_result_per_call(capture):
    events, is_paired = capture
    messages = replay_steps(1, build_steps(events))

    assert_paired(messages)
    keys = {call.id: json.loads(call.arguments)["key"] for item in messages for call in getattr(item, "calls", ())}
    assert list(keys.values()) == [
        item.event.key for item in events if is_paired and isinstance(item.event, ToolCalled)
    ]
    assert all(item.content == f"result of {keys[item.call_id]}" for item in messages if isinstance(item, ToolMessage))


@pytest.mark.parametrize("mark", ["masked", "cut", "withheld"])
@pytest.mark.parametrize("marked", ["text", "arguments", "result"])
def test_turn_with_inexact_step_is_not_replayed(mark, marked):
    def make_step(**marks):
        text, arguments, result = (Payload("{}", **marks.get(name, {})) for name in ("text", "arguments", "result"))
        return ArchivedStep(1, 1, 0, text, tool_calls=[ArchivedCall("id", "tool", arguments, "success", 1, result)])

    assert len(replay_steps(1, [make_step(), make_step()])) == 4
    assert replay_steps(1, [make_step(), make_step(**{marked: {mark: True}})]) == []


@settings(SEEDED_SETTINGS, max_examples=25)
@given(st.lists(st.tuples(turn_events(), st.sampled_from([1, 90, 900])), min_size=1, max_size=4))
def test_every_history_budget_keeps_pairs_together(turns):
    newest_first = [make_past_turn(number, "p" * size) for number, (_, size) in enumerate(turns, 1)][::-1]
    steps = {number: build_steps(events) for number, ((events, _), _) in enumerate(turns, 1)}
    all_messages = build_history(newest_first, steps, 10**6)

    for budget in [*range(0, count_chars(all_messages), 3), count_chars(all_messages)]:
        messages = build_history(select_recent_turns(newest_first, budget), steps, budget)
        assert count_chars(messages) <= budget
        assert_paired(messages)
        assert not messages or messages[-1].text.startswith(f"answer {len(turns)}")
    assert messages == all_messages


def test_huge_turn_is_truncated_and_earlier_turns_stay():
    messages = build_history(select_recent_turns([make_past_turn(2, "x" * 10**6), make_past_turn(1)], 5_000), {}, 5_000)
    assert [type(message) for message in messages] == [UserMessage, AssistantMessage] * 2
    assert "cut from 1000000 bytes" in messages[2].text


def test_compaction_fits_any_capacity_and_counts_calls():
    for seed in range(300):
        rng = random.Random(seed)
        step_sizes = [
            [(rng.choice([0, 50, 3_000]), rng.choice([0, 300, 9_000])) for _ in range(rng.randint(1, 3))]
            for _ in range(rng.randrange(30))
        ]
        check_compaction(step_sizes, rng.choices([1, 100, 4_000], k=rng.randrange(5)), rng.randint(1_000, 40_000))


def check_compaction(step_sizes, prompt_sizes, capacity):
    turns = [make_past_turn(number, "p" * size) for number, size in enumerate(prompt_sizes, 1)]
    window = ContextWindow(build_history(turns[::-1], {}, 10**6))
    for number, sizes in enumerate(step_sizes):
        calls = tuple(ToolCall(f"{number}.{index}", "shell", "a" * size) for index, (size, _) in enumerate(sizes))
        results = [ToolMessage(call.id, "shell", "r" * size) for call, (_, size) in zip(calls, sizes, strict=True)]
        window.steps.append([AssistantMessage("", calls), *results])
        if window.get_size() > capacity:
            window = truncate_latest_arguments(truncate_old_results(window, capacity), capacity)
            if (plan := SummaryPlan(window, capacity)).is_needed:
                assert len(plan.format_transcript("the prompt")) <= capacity
                window = plan.apply_summary("s" * 20_000, ())
            window = truncate_latest_results(window, capacity)

        messages = window.get_messages("the prompt")
        assert count_chars(messages) - len("the prompt") <= capacity
        assert_paired(messages)
        remaining_calls = sum(isinstance(message, ToolMessage) for message in messages)
        assert remaining_calls + window.call_counts.get("shell", 0) == sum(map(len, step_sizes[: number + 1]))
        if capacity > 4 * sum(prompt_sizes) + 15_000:
            assert all(turn.prompt in messages for turn in turns)


def test_execution_records_are_removed_before_prompts():
    turns = [make_past_turn(number, f"prompt {number}") for number in range(100)]
    window = SummaryPlan(ContextWindow(build_history(turns[::-1], {}, 10**6)), 8_000).apply_summary("summary", ())
    assert window.history[::2] == [turn.prompt for turn in turns]
    assert "ses_1:99" in window.history[-1].text and window.get_size() <= 8_000
