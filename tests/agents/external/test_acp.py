"""Behaviour that the protocol allows, or that a faulty agent shows, and that OpenCode never does."""

import contextlib
import json
import sys
from pathlib import Path

import pytest

from tests.support.model.script import RawResponse
from tests.support.server import Server, format_table, wait_until
from wakeline.config import load_config

AGENT_SCRIPT = Path(__file__).with_name("scripted_acp_agent.py")
PERMISSION_REQUEST = {"toolCall": {"toolCallId": "call"}, "options": [{"optionId": "yes", "kind": "allow_once"}]}


def make_chunk(text, message_id="message"):
    return {"sessionUpdate": "agent_message_chunk", "messageId": message_id, "content": {"type": "text", "text": text}}


def start_call(**fields):
    return {"sessionUpdate": "tool_call", "toolCallId": "call", "title": "Run", "rawInput": {"command": "ls"}, **fields}


def update_call(output=None, **fields):
    content = output and [{"type": "content", "content": {"type": "text", "text": output}}]
    return {"sessionUpdate": "tool_call_update", "toolCallId": "call", "content": content, **fields}


def end_call(output=None):
    return update_call(output, status="completed")


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    def format_agent_profile(name, replies, approval="never", **settings):
        command = [sys.executable, "-IS", AGENT_SCRIPT, json.dumps(replies)]
        settings |= {"agent": "acp", "command": command, "approval": approval, "base_url": model.base_url()}
        extra_keys = 'price = {input = 0, output = 1e6}\nenv = {RELAY = "{model_url}", TOKEN = "{token}"}\n'
        return format_table(f"profiles.{name}", **settings) + extra_keys

    def make_initialize_reply(**fields):
        return {"initialize": {"protocolVersion": 1, **fields}}

    logins = [{"id": "browser", "name": "Log in"}, {"id": "key-prompt", "name": "Type a key", "type": "terminal"}]
    keys = [{"id": "other-key", "name": "Other"}, {"id": "api-key", "name": "API key"}]
    config = [
        format_agent_profile("keyed", make_initialize_reply(authMethods=logins + keys)),
        format_agent_profile("interactive", make_initialize_reply(authMethods=logins)),
        format_agent_profile("unresumable", make_initialize_reply()),
        format_agent_profile(
            "system",
            make_initialize_reply(agentCapabilities={"loadSession": True, "sessionCapabilities": {"systemPrompt": {}}}),
            instructions="Be brief, in Welsh.",
        ),
        format_agent_profile("instructed", {}, instructions="Answer in Welsh."),
        format_table("workspaces.confined", read_paths=[AGENT_SCRIPT, sys.base_prefix]),
        format_table("profiles.no-stdout", agent="acp", command=["sh", "-c", "exec sleep 600 >&-"])
        + "price = {input = 0, output = 0}\n",
        format_agent_profile("test", {}),
        format_agent_profile("always_ask", {}, "always"),
        format_agent_profile("short-timeout", {}, timeout="3s"),
        format_agent_profile("no-session-id", {"session/new": {}}),
        format_agent_profile("invalid-options", {"session/new": {"sessionId": "a", "configOptions": [1]}}, model="any"),
        format_table("workspaces.default", sandbox="none"),
        format_table("limits", agent_processes=1, execution_usd=1),
    ]
    with contextlib.closing(Server(tmp_path_factory.mktemp("acp"), "".join(config))) as server:
        yield server.start()


def read_received(server, session):
    lines = (server.get_directory(session.session_id) / "work/received.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def get_parameters(server, session, method):
    return [message["params"] for message in read_received(server, session) if message.get("method") == method]


def send_in_child(update, session="child"):
    return {"sessionId": session, "update": update}


def update_subagent(state=None, session_id="child", **fields):
    return {
        "sessionUpdate": "subagent_update",
        "sessionId": session_id,
        **({"state": state} if state else {}),
        **fields,
    }


def run_actions(ana, *actions, session="test"):
    """Runs a turn with `actions`. Returns its answer or error code, and the status and output of each call."""
    result = ana.run_turn(json.dumps(actions), session)
    calls = [(row.status, row.body) for row in ana.get_tool_rows(result.trace_id)]
    return result.error.code if result.error else result.reply.content, calls


def test_late_call_update_creates_no_call(ana):
    session, one_call = ana.create_session("test"), [("success", "out")]
    assert run_actions(ana, start_call(), end_call("out"), make_chunk("A", "a"), end_call("out"), session=session) == (
        "A",
        one_call,
    )
    assert run_actions(ana, make_chunk("B", "b"), end_call("OLD"), make_chunk("OLD", "a"), session=session) == ("B", [])
    assert run_actions(ana, make_chunk("C", "c"), end_call("OLD"), make_chunk("OLD", "a"), session=session) == ("C", [])
    assert run_actions(
        ana, *[start_call(), PERMISSION_REQUEST, end_call("out")] * 2, make_chunk("D", "d"), session=session
    ) == ("D", one_call * 2)


def test_arguments_and_output_may_follow_call_status(ana):
    actions = (
        start_call(status="in_progress", rawInput={}),
        update_call(rawInput={"command": "make"}),
        end_call(),
        update_call("out"),
    )
    [row] = ana.get_tool_rows(ana.run_turn(json.dumps([*actions, make_chunk("Done.")])).trace_id)
    assert ("make" in row.input, row.body) == (True, "out")


def test_late_arguments_and_output_are_logged(ana):
    other_call = start_call(toolCallId="other", status="completed")
    actions = (
        start_call(status="in_progress", rawInput={}),
        other_call,
        update_call(rawInput={"command": "make"}),
        end_call(),
    )
    result = ana.run_turn(json.dumps([*actions, make_chunk("Done."), update_call("out")]))
    warnings = [row.body for row in ana.trace(result.trace_id).rows if row.kind == "blocker"]
    assert (result.reply.content, warnings) == ("Done.", ['call: {"command": "make"}', "call: out"])


def test_edit_keeps_diff(ana):
    edit = start_call(content=[{"type": "diff", "path": "a", "oldText": "old", "newText": "new"}])
    assert run_actions(ana, edit, end_call("Edited."), make_chunk("Done."))[1] == [
        ("success", "Edited.\n--- a\n+++ a\n@@ -1 +1 @@\n-old\n+new")
    ]


@pytest.mark.parametrize("status", ["pending", "in_progress"])
def test_unfinished_call_has_status_unknown(ana, status):
    answer, [(call_status, _)] = run_actions(ana, start_call(status=status), make_chunk("Done."))
    assert (answer, call_status) == ("Done.", "unknown")


@pytest.mark.parametrize(
    ("profile", "actions", "outcome"),
    [
        ("test", ["A banner\n", make_chunk("fine")], "fine"),
        ("test", ['got {"jsonrpc": "2.0", "method": "session/prompt"}\n', make_chunk("fine")], "fine"),
        ("test", ["Loading...", make_chunk("one "), make_chunk("two")], "agent_error"),
        ("test", [make_chunk("fine"), {"result": "done"}], "agent_error"),
        ("test", [{"error": "boom"}], "provider_error"),
        ("test", [{"result": None, "error": {"message": "boom"}}], "provider_error"),
        ("no-session-id", [], "agent_error"),
        ("invalid-options", [], "agent_error"),
    ],
)
def test_malformed_message_has_error_code(ana, profile, actions, outcome):
    assert run_actions(ana, *actions, session=profile) == (outcome, [])


def test_first_budget_rejection_ends_turn(ana):
    usage_update = {"sessionUpdate": "token_usage", "usage": {"outputTokens": 2}}
    assert run_actions(ana, usage_update, "retry-relay") == ("budget_exceeded", [])


def test_process_wait_is_logged_and_not_timed(ana):
    first_id = ana.start(
        json.dumps([start_call(), PERMISSION_REQUEST, 3.0, end_call("out"), make_chunk("Held.")]), "always_ask"
    )
    [request] = ana.wait_for_approvals(first_id)
    waiting_id = ana.start(json.dumps([make_chunk("Done.")]), "short-timeout")
    wait_until(lambda: any("agent_processes" in row.title for row in ana.trace(waiting_id).rows))
    ana.decide(first_id, request.request_id, "approved")
    assert ana.wait(waiting_id).status == "completed"


def test_process_pool_rotates_between_users(server, ana):
    first_id, ben = (
        ana.start(json.dumps([start_call(), PERMISSION_REQUEST, end_call("out"), make_chunk("Held.")]), "always_ask"),
        server.get_user("ben"),
    )
    [request] = ana.wait_for_approvals(first_id)
    turns = []
    for user in (ana, ana, ana, ben):
        turns.append((user, trace_id := user.start(json.dumps([make_chunk("Done.")]))))
        wait_until(
            lambda user=user, trace_id=trace_id: any(
                "agent_processes" in row.title for row in user.trace(trace_id).rows
            )
        )
    ana.decide(first_id, request.request_id, "approved")
    finish_order = sorted(
        (user.execution(user.wait(trace_id).execution_id).finished_at, user.name) for user, trace_id in turns
    )
    assert [name for _, name in finish_order] == ["ana", "ben", "ana", "ana"]


def test_compactions_and_notices_are_logged_not_answered(server, ana):
    """The client must also request them as capabilities."""
    session = ana.create_session("test")
    compaction = {"sessionUpdate": "compaction_update", "compactionId": "c", "status": "completed"}
    notice = {"sessionUpdate": "notice", "severity": "warning", "title": "Low quota"}
    result = ana.run_turn(json.dumps([make_chunk("The "), notice, make_chunk("answer."), compaction]), session)

    assert result.reply.content == "The answer."
    assert [row.body for row in ana.trace(result.trace_id).rows if row.kind == "blocker"] == ["Low quota"]
    assert any("compacted" in row.title for row in ana.trace(result.trace_id).rows)
    [params] = get_parameters(server, session, "initialize")
    assert params["clientCapabilities"]["session"].keys() >= {"compaction", "notices"}


@pytest.mark.parametrize(
    ("profile", "outcome", "expected_methods"),
    [("keyed", "Done.", ["other-key", "api-key"]), ("interactive", "credential_rejected", ["browser"])],
)
def test_authenticates_when_agent_requires_it(server, ana, profile, outcome, expected_methods):
    session = ana.create_session(profile)
    assert run_actions(ana, make_chunk("Done."), session=session) == (outcome, [])
    assert [params["methodId"] for params in get_parameters(server, session, "authenticate")] == expected_methods


def test_instructions_use_system_prompt_if_supported(server, ana):
    session = ana.create_session("system")
    for _ in range(2):
        assert run_actions(ana, make_chunk("Done.", None), session=session) == ("Done.", [])
    instructions = load_config(server.config_file).profiles["system"].instructions
    expected = {"mode": "append", "content": [{"type": "text", "text": instructions}]}
    for method in ("session/new", "session/load"):
        assert [params["systemPrompt"] for params in get_parameters(server, session, method)] == [expected]
    assert instructions not in str(get_parameters(server, session, "session/prompt"))


def test_changed_instructions_precede_next_prompt_once(server):
    sessions = [server.ana.create_session(name) for name in ("instructed", "system")]
    for number in range(4):
        if number == 2:
            server.config_file.write_text(server.config_file.read_text().replace("Welsh", "Basque"))
            server.restart()
        for session in sessions:
            run_actions(server.ana, make_chunk("Done.", None), session=session)
    for session, first in zip(sessions, [(1, 0), (0, 0)], strict=True):
        prompts = [str(params) for params in get_parameters(server, session, "session/prompt")]
        assert [("Welsh" in text, "Basque" in text) for text in prompts] == [first, (0, 0), (0, 1), (0, 0)]


def test_cancel_answers_permission_request_with_cancelled(server, ana):
    session = ana.create_session("always_ask")
    permission_request = PERMISSION_REQUEST | {
        "options": [{"optionId": kind, "kind": kind} for kind in ("allow_once", "reject_once")]
    }
    ana.wait_for_approvals(trace_id := ana.start(json.dumps([start_call(), permission_request]), session))
    ana.cancel(trace_id)
    notification, reply = read_received(server, session)[-2:]
    assert (notification["method"], reply["result"]["outcome"]) == ("session/cancel", {"outcome": "cancelled"})


@pytest.mark.parametrize(("decision", "expected"), [("approved", "allow_always"), ("rejected", "reject_always")])
def test_allow_always_option_is_fallback_limited_to_turn(server, ana, decision, expected):
    session = ana.create_session("always_ask")
    permission_request = PERMISSION_REQUEST | {
        "options": [{"optionId": kind, "kind": kind} for kind in ("allow_always", "reject_always")]
    }
    [request] = ana.wait_for_approvals(
        trace_id := ana.start(
            json.dumps([start_call(), permission_request, end_call("out"), make_chunk("Done.")]), session
        )
    )
    assert any("standing approval" in row.title for row in ana.trace(trace_id).rows)
    ana.decide(trace_id, request.request_id, decision)
    ana.wait(trace_id)
    assert read_received(server, session)[-1]["result"]["outcome"]["optionId"] == expected
    run_actions(ana, make_chunk("Next.", "next"), session=session)
    assert len(get_parameters(server, session, "initialize")) == 2


@pytest.mark.parametrize(
    ("granted", "other_call"),
    [
        ({"kind": "execute"}, {"kind": "execute", "rawInput": {"command": "rm notes.txt"}}),
        ({"title": "get_issue (tracker)"}, {"title": "delete_issue (tracker)"}),
        ({"title": "Edit a.txt", "kind": "edit"}, {"title": "Delete a.txt", "kind": "delete"}),
    ],
    ids=["command", "unnamed-tool", "file-tool"],
)
def test_grant_covers_only_same_call(ana, granted, other_call):
    actions = [
        action
        for fields in (granted, granted, other_call)
        for action in (start_call(**fields), PERMISSION_REQUEST, end_call("out"), make_chunk("Done."))
    ]
    trace_id = ana.start(json.dumps(actions), "always_ask", workspace="confined")
    for decision in ("approved", "rejected"):
        [request] = ana.wait_for_approvals(trace_id)
        assert request.grant
        ana.decide(trace_id, request.request_id, decision, scope="session")
    assert ana.wait(trace_id).status == "completed"
    assert [row.status for row in ana.get_tool_rows(trace_id)] == ["success", "success", "rejected"]


def test_announced_subagents_nest_to_any_depth(ana):
    idle = {"state": "idle", "stopReason": "end_turn"}
    failed = {"state": "idle", "stopReason": "error", "error": {"message": "boom"}}
    actions = [
        update_subagent({"state": "running"}, title="Tester"),
        send_in_child(update_subagent({"state": "running"}, "grandchild")),
        send_in_child(start_call(), "grandchild"),
        send_in_child(end_call("out"), "grandchild"),
        send_in_child(update_subagent(failed, "grandchild")),
        send_in_child(make_chunk("The report.", "report")),
        update_subagent(idle),
        make_chunk("Done."),
    ]
    result = ana.run_turn(json.dumps(actions))
    child, grandchild, call = ana.get_tool_rows(result.trace_id)
    assert (child.parent_key, grandchild.parent_key, call.parent_key) == (None, child.key, grandchild.key)
    assert (result.reply.content, child.status, child.body, "Tester" in child.input) == (
        "Done.",
        "success",
        "The report.",
        True,
    )
    assert (grandchild.status, "boom" in grandchild.body) == ("failure", True)


def test_subagent_nests_under_referring_call(ana):
    reference = start_call(content=[{"type": "session", "sessionId": "child"}])
    result = ana.run_turn(
        json.dumps(
            [
                update_subagent(),
                reference,
                send_in_child(start_call()),
                send_in_child(end_call("a")),
                end_call("b"),
                make_chunk("Done."),
            ]
        )
    )
    outer, inner = ana.get_tool_rows(result.trace_id)
    assert inner.parent_key == outer.key


def test_subagent_that_outlives_turn_is_stopped(server, ana):
    session = ana.create_session("test")
    actions = update_subagent({"state": "running"}), send_in_child(make_chunk("Working.", "child")), make_chunk("Done.")
    answer, [(status, _)] = run_actions(ana, *actions, session=session)
    assert (answer, status) == ("Done.", "unknown")
    run_actions(ana, make_chunk("Next.", "next"), session=session)
    assert len(get_parameters(server, session, "initialize")) == 2


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ({"type": "resource_link", "name": "a [1]", "uri": "file:///a (1)"}, r"[a \[1\]](file:///a%20%281%29)"),
        ({"type": "image", "mimeType": "image/png", "data": "AAAA"}, "![image](data:image/png;base64,AAAA)"),
        ({"type": "resource", "resource": {"uri": "x", "text": "```"}}, "\n\n[x](x)\n````\n```\n````\n\n"),
        ({"type": "resource", "resource": {"uri": "x", "blob": "AA", "mimeType": "a/b"}}, "[x](data:a/b;base64,AA)"),
    ],
)
def test_non_text_blocks_are_part_of_answer(ana, block, expected):
    assert run_actions(ana, make_chunk("See "), make_chunk("") | {"content": block}, make_chunk(".")) == (
        f"See {expected}.",
        [],
    )


@pytest.mark.parametrize(
    ("profile", "first_id", "second_id"), [("test", None, None), ("unresumable", None, None), ("test", "a", "b")]
)
def test_late_text_without_id_skips_next_turn(ana, profile, first_id, second_id):
    session, reply = ana.create_session(profile), {"result": {"stopReason": "end_turn"}}
    ana.start(json.dumps([make_chunk("A", first_id), reply, 0.1, make_chunk("OLD", None)]), session)
    result = ana.run_turn(json.dumps([make_chunk("B", second_id)]), session)
    assert (result.reply.content, "OLD" in ana.export(result.trace_id)) == ("B", False)


def test_answer_without_id_follows_turn_with_ids(ana):
    session = ana.create_session("test")
    assert [
        run_actions(ana, make_chunk(text, message_id), session=session)[0]
        for text, message_id in (("A", "a"), ("B", None))
    ] == ["A", "B"]


@pytest.mark.parametrize(("profile", "workspace"), [("test", "default"), ("no-stdout", "confined")])
def test_agent_that_closes_stdout_is_stopped(ana, profile, workspace):
    error = ana.run_turn(json.dumps([make_chunk("Partial"), "close"]), profile, workspace=workspace).error
    assert (error.code, "closed its stdout" in error.message) == ("agent_exited", True), error


@pytest.mark.parametrize(
    "response",
    [
        RawResponse(b'data: {"choices": [{"delta": {"content": "No usage follows."}}]}\n\ndata: [DONE]\n\n'),
        RawResponse(b'{"choices": [{"message": {"content": "No usage follows."}}]}', "application/json"),
        RawResponse(b'{\n"usage": {"prompt_tokens": 3,\n"completion_tokens": 2}}', "application/json"),
    ],
    ids=["streamed-estimate", "json-estimate", "json-usage"],
)
def test_response_counts_toward_budget_before_next_request(ana, model, response):
    model.on("relayed request", response)
    before = len(model.requests)
    result = ana.run_turn(json.dumps([make_chunk("Working"), *["request-model"] * 10, make_chunk(" done.")]))
    assert (result.error.code, len(model.requests) - before) == ("budget_exceeded", 1)
    assert result.trace_summary.usage.cost_usd in (2, 6)
