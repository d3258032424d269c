import json
import re

from tests.support.model import call, calls, fail, say
from tests.support.server import make_unique_text


def run_read_turn(server, model, session, content):
    """Runs a turn whose only payload is `content`, as the result of one read."""
    prompt, name = make_unique_text(), make_unique_text("file")
    (server.directory / "project" / name).write_text(content)
    model.on(prompt, call("read_file", {"path": name}), say("I read it."))
    return server.ana.run_turn(prompt, session)


def get_next_request(ana, model, session):
    ana.run_turn(prompt := make_unique_text(), session)
    return model.wait_for(lambda request: request.prompt == prompt)


def call_trace_tool(ana, model, session, *queries):
    model.on(
        prompt := make_unique_text(), calls(*(call("get_execution_trace", query) for query in queries)), say("Seen.")
    )
    ana.run_turn(prompt, session)
    return model.wait_for(lambda request: request.prompt == prompt and request.results).results


def test_earlier_turn_has_prompt_answer_and_record(server, ana, model):
    """The execution record contains no payload."""
    session, content = ana.create_session("test", workspace="project"), make_unique_text("content")
    first = run_read_turn(server, model, session, content)
    model.on(failing_prompt := make_unique_text(), fail(400))
    ana.run_turn(failing_prompt, session)

    request = get_next_request(ana, model, session)
    assert content not in request.text
    assert [role for role, _ in request.conversation] == ["user", "assistant"] * 2 + ["user"]
    answer, record = re.fullmatch(
        r"(.*)\n\n<execution_record>(.*)</execution_record>", request.conversation[1][1]
    ).groups()
    assert answer == "I read it."
    assert json.loads(record) == {
        "tool_names": ["read_file"],
        "statuses": {"success": 1},
        "archive_ref": first.archive_ref,
        "trace_key": f"{session.session_id}:1",
    }
    assert "ended failed" in request.conversation[3][1]

    sibling_session = ana.create_session("test", conversation_id=session.conversation_id)
    assert len(get_next_request(ana, model, sibling_session).conversation) == 1


def test_only_latest_exact_turns_are_replayed(server, ana, model):
    session = ana.create_session("replaying", workspace="project")
    old, masked, latest = make_unique_text("old"), make_unique_text("masked"), make_unique_text("latest")
    for content in (old, f"{masked} password=hunter2-and-more", latest):
        run_read_turn(server, model, session, content)

    request = get_next_request(ana, model, session)
    [replayed] = [text for role, text in request.conversation if role == "tool"]
    assert latest in replayed
    assert old not in request.text
    assert masked not in request.text


def test_deleted_turn_is_omitted_without_renumbering(ana, model):
    session, prompts = ana.create_session("test"), [make_unique_text() for _ in range(3)]
    results = [ana.run_turn(prompt, session) for prompt in prompts]
    ana.delete(results[1].trace_id)

    request = get_next_request(ana, model, session)
    assert [prompt in request.text for prompt in prompts] == [True, False, True]
    keys = [{"trace_key": f"{session.session_id}:{number}"} for number in (2, 3)]
    deleted_result, existing_result = map(json.loads, call_trace_tool(ana, model, session, *keys))
    assert (deleted_result["unavailable_reason"], existing_result["content"]["archive_ref"]) == (
        "not_available",
        results[2].archive_ref,
    )


def test_long_session_keeps_latest_turns_within_budget(ana, model):
    session, prompts = ana.create_session("test"), [f"{make_unique_text()} {'word ' * 1_000}" for _ in range(7)]
    for prompt in prompts:
        ana.run_turn(prompt, session)

    *history, _ = get_next_request(ana, model, session).conversation
    assert sum(len(text) for _, text in history) <= 48_000
    assert [text for role, text in history if role == "user"] == prompts[-4:]


def test_trace_tool_accepts_archive_ref_or_trace_key(server, ana, model):
    session, content = ana.create_session("test", workspace="project"), make_unique_text("content")
    ref = run_read_turn(server, model, session, f"{content}\n" + "filler\n" * 5_000).archive_ref

    selectors = [{"archive_ref": ref}, {"trace_key": f"{session.session_id}:1"}]
    queries = [selector | {"mode": "detail"} for selector in selectors]
    by_ref, by_key, summary, later_steps = call_trace_tool(
        ana, model, session, *queries, selectors[0], queries[1] | {"from_step": 2}
    )
    assert by_ref == by_key
    assert content in by_ref
    assert len(by_ref) <= 24_000
    assert json.loads(summary) == {"found": True, "content": ana.archive(ref), "unavailable_reason": None}
    assert [step["text"] for step in json.loads(later_steps)["content"]["steps"]] == ["I read it."]


def test_trace_tool_reads_only_current_session(server, ana, model):
    """This also holds for an admin."""
    ana_session, admin_session = ana.create_session("test"), server.admin.create_session("test")
    refs = [
        ana.run_turn(make_unique_text(), ana_session).archive_ref,
        server.admin.run_turn(make_unique_text(), admin_session).archive_ref,
    ]
    session = server.admin.create_session("test")
    keys = [f"{ana_session.session_id}:1", f"{admin_session.session_id}:1"]
    keys += [f"{session.session_id}:{number}" for number in ("0", "1", "-1", "x", "9" * 30)]
    queries = [*({"archive_ref": ref} for ref in [*refs, "../secret.key"]), *({"trace_key": key} for key in keys)]

    *answers, missing_key_error = call_trace_tool(server.admin, model, session, *queries, {})
    not_found = {"found": False, "content": None, "unavailable_reason": "not_available"}
    assert list(map(json.loads, answers)) == [not_found] * len(queries)
    assert "give archive_ref or trace_key" in missing_key_error


def test_context_limit_is_learned_from_overflow_error(server, ana, model):
    prompt, name, window_chars, read_count = make_unique_text(), make_unique_text("file"), 100_000, 12
    (server.directory / "project" / name).write_text("a line of an ordinary log\n" * 1_000)

    def respond(request):
        if sum(len(text) for _, text in request.conversation) > window_chars:
            return fail(400, "This model's maximum context length is exceeded", code="context_length_exceeded")
        return (
            call("read_file", {"path": "./" * request.step + name})
            if request.step < read_count
            else say(request.results[-1][:200])
        )

    model.on(prompt, respond)
    result = ana.run_turn(prompt, workspace="project")

    assert "an ordinary log" in result.reply.content
    assert result.trace_summary.tool_calls == read_count
    assert len([request for request in model.requests if request.prompt == prompt]) == read_count + 2
