"""The subcommands that call a server, run without a terminal."""

import json
import subprocess
import threading
from importlib.metadata import version

from tests.support.model import block_until, call, fail, say
from tests.support.server import WAKELINE, make_unique_text


def test_send_approve_and_read_turn(server, ana, model):
    model.on(prompt := make_unique_text(), call("shell", {"command": "echo hi"}), say("All done."))
    session = server.run_cli("session", "create", "--profile", "always_ask").stdout.strip()
    trace_id = server.run_cli("send", "-", "--session", session, input=prompt).stdout.strip()
    ana.wait_for_approvals(trace_id)
    assert "command: echo hi" in server.run_cli("approve", trace_id).stderr

    process = server.run_cli("result", trace_id, "--wait")
    inspection = json.loads(server.run_cli("inspect", trace_id, "--json").stdout)
    trace = server.run_cli("trace", trace_id, "--full").stdout
    assert process.stdout == "All done.\n"
    for name in ("traceId", "sessionId", "conversationId", "threadId", "runId", "commandId"):
        assert inspection[name] in process.stderr and inspection[name] in trace
    assert "Approved by ana" in server.run_cli("logs", inspection["commandId"]).stdout
    assert trace_id in server.run_cli("list", "--session", session).stdout
    assert "attempt.started" in trace


def test_workflow_result_omits_session_ids(server, ana):
    execution = ana.execution(ana.run({"nodes": {"a": {"type": "set", "value": 1}}}).execution_id, wait=30)
    output = server.run_cli("result", execution.trace_id).stderr
    assert (
        output
        == f"\ntrace {execution.trace_id}  run {execution.run_id}  command {execution.execution_id}  status completed\n"
    )


def test_version_needs_no_server(server):
    assert server.run_cli("--version").stdout == f"wakeline {version('wakeline')}\n"


def test_demo_reads_sample_workspace(server):
    reply = server.run_cli("send", "What is urgent?", "--profile", "demo", "--wait").stdout
    assert "tickets.csv" in reply and "scripted" in reply


def test_only_success_exits_0(server, model):
    model.on(prompt := make_unique_text(), fail(401))
    result = json.loads(server.run_cli("send", prompt, "--profile", "test", "--wait", "--json", status=1).stdout)
    assert (result["status"], result["reply"]) == ("blocked", None)
    rejected = server.run_cli("pause", result["traceId"], "--json", status=1)
    assert json.loads(rejected.stdout)["error"]["code"] == "execution_finished"
    assert "--profile" in server.run_cli("send", "hello", status=1).stderr


def test_invalid_environment_variable_is_named(server):
    for variable, value in (("WAKELINE_API_KEY", ""), ("WAKELINE_URL", "http://127.0.0.1:port")):
        env = server.get_cli_env() | {variable: value}
        process = subprocess.run([*WAKELINE, "list"], env=env, capture_output=True, text=True, check=False)
        assert (process.returncode, variable in process.stderr, "Traceback" in process.stderr) == (1, True, False)


def test_control_characters_are_escaped(server, ana, model):
    control_text = "\x1b]0;title\x07\x9b2J\u202e"
    model.on(prompt := make_unique_text() + control_text, call("read_file", {"path": control_text}), say(control_text))
    trace_id = ana.run_turn(prompt).trace_id
    for arguments in (["result", trace_id], ["trace", trace_id, "--full"], ["logs", trace_id], ["list"]):
        output = server.run_cli(*arguments).stdout
        assert r"\u001b]0;title" in output
        assert not set(output) & set("\x1b\x07\x9b\u202e")
    assert json.loads(server.run_cli("result", trace_id, "--json").stdout)["reply"]["content"] == control_text


def test_chat_reads_turns_from_pipe(server):
    process = server.run_cli("chat", "--profile", "test", input="one\n\ntwo\\\nlines\n")
    assert process.stdout == "echo: one\necho: two\nlines\n"


def test_first_message_resend_creates_no_extra_session(server):
    """A first message that is rejected leaves no session either."""
    user, id = server.get_user(make_unique_text("user")), make_unique_text("trace")
    for _ in range(2):
        process = server.run_cli("send", "hello", "--profile", "test", "--trace-id", id, "--wait", user=user)
        assert process.stdout == "echo: hello\n"
    for message, profile in (("another", "test"), ("hello", "always_ask")):
        rejected = server.run_cli("send", message, "--profile", profile, "--trace-id", id, user=user, status=1)
        assert "idempotency_conflict" in rejected.stderr
    server.run_cli("send", "", "--profile", "test", user=user, status=1)
    assert [session.turn_count for session in user.sessions().items] == [1]


def test_stdout_is_empty_without_reply(server, ana, model):
    model.on(prompt := make_unique_text(), fail(400, "no such model"))
    waited = server.run_cli("send", prompt, "--profile", "test", "--wait", status=1)
    assert (waited.stdout, "no such model" in waited.stderr) == ("", True)

    model.on(prompt := make_unique_text(), call("shell", {"command": "rm a\u200bb\U000e0041 # 你好"}))
    ana.wait_for_approvals(trace_id := ana.start(prompt, "always_ask"))
    pending = server.run_cli("result", trace_id)
    assert pending.stdout == ""
    assert r"command: rm a\u200bb\udb40\udc41 # 你好" in pending.stderr
    ana.cancel(trace_id)


def test_wait_reports_pause(server, ana, model):
    model.on(prompt := make_unique_text(), block_until(gate := threading.Event(), call("list_files")), say("Done."))
    trace_id = ana.start(prompt)
    model.wait_for(lambda request: request.prompt == prompt)
    ana.pause(trace_id)
    gate.set()
    argv, pipe = [*WAKELINE, "result", trace_id, "--wait"], subprocess.PIPE
    with subprocess.Popen(argv, env=server.get_cli_env(), stdout=pipe, stderr=pipe, text=True) as process:
        try:
            assert f"wakeline resume {trace_id}" in process.stderr.readline()
        finally:
            ana.resume(trace_id)
        assert process.communicate()[0] == "Done.\n"


def test_nested_loop_failures_appear_in_every_view(server):
    failing_node = {"type": "set", "value": "{{ item.absent }}"}
    inner = {"type": "loop", "count": 1, "on_error": "continue", "nodes": {"it": failing_node}}
    outer = {"type": "loop", "for_each": ["你好", "abcd"], "nodes": {"inner": inner}}
    (file := server.directory / make_unique_text()).write_text(json.dumps({"nodes": {"outer": outer}}))
    user, id = server.get_user(make_unique_text("user")), make_unique_text("trace")
    assert "subflows: 2" in server.run_cli("run", file, "--trace-id", id, "--wait", user=user, status=3).stderr
    assert "Failed iterations: 2" in server.run_cli("result", id, user=user).stderr
    assert "completed (2 failed)" in server.run_cli("list", user=user).stdout
    assert "None" not in server.run_cli("search", "", user=user).stdout
    assert "No row is at inner" in server.run_cli("trace", id, "--node", "inner", user=user).stderr
    items = server.run_cli("iterations", id, "outer", user=user).stdout
    assert "你好  {" in items and "abcd  {" in items


def test_missing_file_is_named(server):
    assert (
        server.run_cli("run", "absent.yaml", status=1).stderr == "absent.yaml: No such file or directory. (io_error)\n"
    )
