"""Long turns of the built-in agent: compaction, repeated calls and recovery."""

import contextlib
import json
import threading
from dataclasses import replace
from itertools import count, pairwise

import pytest

from tests.support.model import (
    ScriptedModel,
    anthropic,
    block_until,
    call,
    calls,
    commentary,
    fail,
    say,
    sequence,
    think,
)
from tests.support.server import Server, format_profile, format_table, make_unique_text
from wakeline.agents.builtin.conversation import SUMMARY_INSTRUCTIONS

CLAUDE = "anthropic:claude-sonnet-5-6"


@pytest.fixture(scope="module")
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    workspace = tmp_path_factory.mktemp("workspace")
    for name, size in [("20k", 20_000), ("48k", 48_000), ("small", 600)]:
        (workspace / name).write_text(("a line of a log file " * 4 + "\n") * (size // 85))
    config = [
        format_profile("test", model, max_iterations=250),
        format_profile("300k", model, context_chars=300_000, approval="never"),
        format_profile("8k", model, context_tokens=8_000, max_iterations=100, approval="never"),
        format_profile("responses", model, "openai-responses"),
        format_profile("claude", model, "anthropic", context_chars=60_000).replace("anthropic:scripted", CLAUDE),
        format_table("workspaces.default", path=workspace, members=["*"], concurrent=True),
    ]
    directory = tmp_path_factory.mktemp("server")
    with contextlib.closing(Server(directory, "".join(config))) as server:
        yield server.start()


@pytest.fixture(autouse=True)
def clear_requests(model):
    model.requests.clear()
    yield
    assert not model.rejections


def make_read_call(path, number):
    """Each `number` gives different arguments, so that the calls are not detected as a loop."""
    return call("read_file", {"path": "./" * number + path}, id=f"read_{number}")


def get_compaction_rows(user, result):
    return [row for row in user.trace(result.trace_id).rows if row.title.startswith("Context compacted")]


def is_summary_request(request):
    return SUMMARY_INSTRUCTIONS in request.text


def test_long_turn_requests_extend_each_other(ana, model):
    numbers = count()
    model.on(
        prompt := make_unique_text(),
        lambda _: make_read_call("20k", number) if (number := next(numbers)) < 200 else say("Done."),
    )
    result = ana.run_turn(prompt)

    assert (result.reply.content, result.trace_summary.tool_calls) == ("Done.", 200)
    conversations = [request.body["messages"] for request in model.requests]
    changed_count = sum(current[: len(previous)] != previous for previous, current in pairwise(conversations))
    assert 0 < changed_count <= 20
    assert len(get_compaction_rows(ana, result)) == changed_count
    assert max(sum(len(text) for _, text in request.conversation) for request in model.requests) <= 400_000
    assert all(request.prompt == prompt for request in model.requests)


def test_large_results_are_truncated_first(ana, model):
    session = ana.create_session("300k")
    ana.run_turn(earlier_prompt := make_unique_text(), session)
    command = call("shell", {"command": "echo paid"})
    model.on(
        prompt := make_unique_text(),
        command,
        calls(*(make_read_call("48k", number) for number in range(7))),
        say("Done."),
    )
    result = ana.run_turn(prompt, session)

    previous, current = model.requests[-2:]
    assert current.conversation[: len(previous.conversation)] == previous.conversation
    assert current.conversation[0] == ("user", earlier_prompt) and "paid" in current.results[0]
    assert [30_000 < len(text) < 43_000 for text in current.results[1:]] == [True] * 7
    [row] = get_compaction_rows(ana, result)
    assert "messages truncated: 7" in row.title


def test_summary_keeps_prompts_and_commands_within_window(ana, model):
    """The window is measured in the tokens that the provider reports."""
    session = ana.create_session("8k")
    ana.run_turn(earlier_prompt := make_unique_text(), session)
    numbers, token_counts = count(), []

    def respond(request):
        # Far denser than the default estimate, so only the reported usage keeps the request in the window.
        token_counts.append(len(json.dumps([request.conversation, request.body.get("tools")])) // 2)
        if is_summary_request(request):
            step = say("The logs are ordinary.")
        elif number := next(numbers):
            step = make_read_call("small", number) if number < 40 else say("Done.")
        else:
            step = call("shell", {"command": "echo paid"})
        return replace(step, input_tokens=token_counts[-1])

    model.on(prompt := make_unique_text(), respond)
    result = ana.run_turn(prompt, session)

    assert result.reply.content == "Done."
    assert max(token_counts) <= 8_000
    assert result.trace_summary.usage.input_tokens == sum(token_counts)
    last_request = model.requests[-1]
    assert last_request.conversation[0] == ("user", earlier_prompt) and last_request.prompt.startswith(prompt)
    assert (
        "The logs are ordinary." in last_request.prompt
        and 'shell {"command": "echo paid"} (succeeded)' in last_request.prompt
    )
    rows = get_compaction_rows(ana, result)
    assert [row.body for row in rows] == ["The logs are ordinary."] * sum(map(is_summary_request, model.requests))


def test_signed_thinking_survives_compaction_and_crash(server, model):
    release_event = threading.Event()

    def respond(request):
        step = request.step
        response = sequence(
            think("a"), think("b"), make_read_call("20k", step), think("c"), make_read_call("small", step + 10)
        )
        return response if step < 4 else block_until(release_event, say("Done."))

    model.on(prompt := make_unique_text(), respond)
    trace_id = server.ana.start(prompt, "claude")
    before_crash = model.wait_for(lambda request: request.step == 4)
    server.kill()
    release_event.set()
    result = server.start().ana.wait(trace_id)

    assert result.reply.content == "Done."
    assert anthropic.get_prefix(model.requests[-1].body) == anthropic.get_prefix(before_crash.body)
    last_response = before_crash.body["messages"][-2]["content"]
    assert [block["type"] for block in last_response] == ["thinking", "thinking", "tool_use", "thinking", "tool_use"]
    assert len(get_compaction_rows(server.ana, result)) == 1


@pytest.mark.parametrize("cycle_length", [1, 2])
def test_repeated_calls_get_hint_then_fail_turn(ana, model, cycle_length):
    def respond(request):
        return call("read_file", {"path": "./" * (request.step % cycle_length) + "small"})

    model.on(prompt := make_unique_text(), respond)
    result = ana.run_turn(prompt)

    assert (result.error.code, result.trace_summary.tool_calls) == ("loop_detected", 6 * cycle_length)
    has_hint = ["repeated the same calls" in text for text in model.requests[-1].results]
    assert has_hint.index(True) == 3 * cycle_length - 1


def test_commentary_only_response_is_not_answer(ana, model):
    model.on(
        prompt := make_unique_text(), commentary("Let me think."), sequence(commentary("Nearly there."), say("42"))
    )
    assert ana.run_turn(prompt, "responses").reply.content == "42"


def test_compacted_turn_retry_omits_deleted_turn(ana, model):
    session = ana.create_session("8k")
    deleted = ana.run_turn(deleted_prompt := make_unique_text(), session)
    numbers, is_recovered = count(), threading.Event()

    def respond(request):
        if is_summary_request(request):
            return say(f"The user said {deleted_prompt}." if deleted_prompt in request.text else "Files were read.")
        if is_recovered.is_set():
            return say("Done.")
        return fail(400) if "<context_summary>" in request.prompt else make_read_call("small", next(numbers))

    model.on(prompt := make_unique_text(), respond)
    failed = ana.run_turn(prompt, session)
    assert failed.error.code == "provider_error" and deleted_prompt in model.requests[-1].prompt
    ana.delete(deleted.trace_id)
    model.requests.clear()
    is_recovered.set()

    assert ana.wait(ana.retry(failed.trace_id).trace_id).reply.content == "Done."
    assert "Calls already made: read_file" in model.requests[-1].prompt
    assert not any(deleted_prompt in request.text for request in model.requests)
