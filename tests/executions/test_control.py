"""Cancel, pause, resume and approve, and the limits on a turn."""

import threading

import psutil

from tests.support.model import block_until, call, calls, say
from tests.support.server import find_processes_named, get_api_error, make_unique_text, wait_until

WRITE = call("write_file", {"path": "a.txt", "content": "a"})


def script_prompt(model, *steps):
    model.on(prompt := make_unique_text(), *steps)
    return prompt


def echo_results(request):
    return say(" | ".join(request.results))


def list_statuses(user, trace_id, kind="tool"):
    return [row.status for row in user.trace(trace_id).rows if row.kind == kind]


def test_cancel_ends_parallel_calls_and_processes(ana, model):
    """Each call has exactly one result, in the trace and in the next model request."""
    session, marker = ana.create_session("replaying"), make_unique_text("slow")
    slow = call("shell", {"command": f"(exec -a {marker} sleep 600) & wait"})
    trace_id = ana.start(script_prompt(model, calls(call("list_files"), slow)), session)
    processes = wait_until(lambda: find_processes_named(marker))
    wait_until(lambda: list_statuses(ana, trace_id) == ["success", "running"])

    assert [ana.cancel(trace_id).status for _ in range(2)] == ["canceled"] * 2
    assert psutil.wait_procs(processes, timeout=5)[1] == []
    assert list_statuses(ana, trace_id) == ["success", "canceled"]
    assert ana.result(trace_id).reply is None

    next_prompt = make_unique_text()
    assert ana.run_turn(next_prompt, session).reply.content == f"echo: {next_prompt}"
    messages = model.wait_for(lambda request: request.prompt == next_prompt).body["messages"]
    call_ids = [item["id"] for message in messages for item in message.get("tool_calls", ())]
    assert call_ids == [message["tool_call_id"] for message in messages if message["role"] == "tool"]


def test_calls_wait_for_earlier_side_effect(ana, model):
    commands = ("sleep 0.2; echo one > log", "cat log; sleep 0.2; echo two >> log")
    first, second = (call("shell", {"command": command}) for command in commands)
    read = call("read_file", {"path": "log"})
    result = ana.run_turn(script_prompt(model, calls(first, read, second, read, read), echo_results))
    assert result.reply.content.split(" | ") == ["", "one\n", "one\n", "one\ntwo\n", "one\ntwo\n"]


def test_canceling_queued_turn_affects_no_other(ana, model):
    session, gate = ana.create_session("test"), threading.Event()
    first = ana.start(script_prompt(model, block_until(gate, say("first"))), session)
    second, third = ana.start(never := make_unique_text(), session), ana.start("third", session)
    assert ana.execution(second).waiting_for == "queue"
    assert ana.cancel(second).status == "canceled"
    assert ana.execution(third).status == "accepted"
    gate.set()
    assert ana.wait(third).reply.content == "echo: third"
    assert (ana.result(first).reply.content, ana.result(first).agent_run.attempt) == ("first", 1)
    assert not any(request.prompt == never for request in model.requests)
    assert ana.cancel(first).status == "completed"


def test_thread_continues_after_run_is_canceled(ana, model):
    session = ana.create_session("test")
    ana.run_turn(earlier := make_unique_text(), session)
    blocked = ana.send(session, script_prompt(model, block_until(threading.Event(), say("never"))))
    assert ana.http.post(f"/api/v1/runs/{blocked.agent_run.run_id}/cancel").json()["status"] == "canceled"
    assert ana.result(blocked.trace_id).status == "canceled"
    result = ana.run_turn(script_prompt(model, lambda request: say(request.conversation[0][1])), session)
    assert (result.reply.content, result.thread_id) == (earlier, session.thread_id)
    assert result.agent_run.run_id != blocked.agent_run.run_id


def test_pause_blocks_next_step_until_resume(ana, model):
    gate = threading.Event()
    trace_id = ana.start(prompt := script_prompt(model, block_until(gate, WRITE), say("done")))
    model.wait_for(lambda request: request.prompt == prompt)
    assert get_api_error(ana.resume, trace_id) == (409, "not_paused")
    ana.pause(trace_id)
    gate.set()
    wait_until(lambda: ana.execution(trace_id).waiting_for == "resume")
    assert (ana.execution(trace_id, wait=0.1).status, list_statuses(ana, trace_id)) == ("paused", ["running"])
    ana.resume(trace_id)
    assert ana.wait(trace_id).reply.content == "done"
    assert get_api_error(ana.pause, trace_id) == (409, "execution_finished")


def test_approval_does_not_resume_paused_turn(ana, model):
    trace_id = ana.start(script_prompt(model, WRITE, say("done")), "always_ask")
    [request] = ana.wait_for_approvals(trace_id)
    ana.pause(trace_id)
    assert ana.decide(trace_id, request.request_id, "approved").waiting_for == "resume"
    assert ana.cancel(trace_id).status == "canceled"
    assert list_statuses(ana, trace_id) == ["canceled"]


def test_request_is_decided_once_and_attributed(server, ana, model):
    commands = calls(*(call("shell", {"command": f"echo {word}"}) for word in ("kept", "dropped")))
    trace_id = ana.start(script_prompt(model, commands, echo_results), "always_ask")
    [first] = ana.wait_for_approvals(trace_id)
    server.admin.decide(trace_id, first.request_id, "approved")
    [second] = ana.wait_for_approvals(trace_id)
    assert get_api_error(ana.decide, trace_id, first.request_id, "rejected") == (409, "approval_decided")
    assert get_api_error(ana.decide, trace_id, "apr_unknown", "approved") == (404, "approval_not_found")
    ana.decide(trace_id, second.request_id, "rejected", reason="Not today.")
    kept, dropped = ana.wait(trace_id).reply.content.split(" | ")
    assert kept == "kept\n" and "rejected, and did not run. Not today." in dropped
    titles = [row.title for row in ana.trace(trace_id).rows if row.kind == "approval"]
    assert titles == ["Approved by admin: shell: echo kept", "Rejected by ana: shell: echo dropped"]


def test_session_scope_covers_one_command_and_session(ana, model):
    session, echo = ana.create_session("always_ask"), call("shell", {"command": "echo hi"})
    prompt = script_prompt(model, calls(echo, echo), echo_results)
    trace_id = ana.start(prompt, session)
    ana.decide(trace_id, ana.wait_for_approvals(trace_id)[0].request_id, "approved", scope="session")
    assert ana.wait(trace_id).reply.content == ana.run_turn(prompt, session).reply.content == "hi\n | hi\n"
    for pending_id in (ana.start(prompt, "always_ask"), ana.start(script_prompt(model, WRITE), session)):
        ana.wait_for_approvals(pending_id)
        assert ana.cancel(pending_id).approvals == []
        assert set(list_statuses(ana, pending_id, "approval")) == {"rejected"}


def test_session_scope_excludes_unsandboxed_commands(server, ana, model):
    echo = call("shell", {"command": "echo hi"})
    trace_id = ana.start(script_prompt(model, echo, echo, say("done")), workspace="open")
    for _ in range(2):
        [request] = ana.wait_for_approvals(trace_id)
        assert not request.session_scope
        assert "counts once" in server.run_cli("approve", trace_id, "--scope", "session").stderr
    assert ana.wait(trace_id).status == "completed"


def test_undecided_request_times_out_as_rejected(ana, model):
    result = ana.run_turn(script_prompt(model, WRITE, echo_results), "short_approval")
    assert "Nobody decided within 200ms" in result.reply.content
    assert list_statuses(ana, result.trace_id) == ["rejected"]


def test_timeout_excludes_approval_wait(ana, model):
    waiting = ana.start(script_prompt(model, WRITE, say("done")), "short_timeout")
    [request] = ana.wait_for_approvals(waiting)
    # This turn starts later with the same timeout, so when it ends, the first has waited longer than the timeout.
    stalled = ana.run_turn(script_prompt(model, block_until(threading.Event(), say("never"))), "short_timeout")
    assert (stalled.status, stalled.error.code) == ("failed", "timeout")
    ana.decide(waiting, request.request_id, "approved")
    assert ana.wait(waiting).status == "completed"


def test_endless_tool_calls_reach_max_iterations(ana, model):
    result = ana.run_turn(script_prompt(model, calls(call("list_files"), text="Nearly there.")), "two_iterations")
    assert (result.status, result.error.code, result.reply) == ("failed", "max_iterations", None)
    assert result.trace_summary.tool_calls == 2


def test_retry_creates_new_execution(ana, model):
    failed = ana.run_turn(prompt := script_prompt(model, say("")))
    model.on(prompt, say("better"))
    retry = ana.retry(failed.trace_id)
    assert (retry.retry_of, ana.wait(retry.trace_id).reply.content) == (failed.execution_id, "better")
    assert ana.result(failed.trace_id) == failed


def test_max_concurrent_permit_is_released_on_cancel(ana, model):
    model.on(prompt := make_unique_text(), block_until(gate := threading.Event(), say("late")))
    ids = []
    for number in range(2):
        ids.append(ana.start(f"{prompt} {number}", "two_permits"))
        model.wait_for(lambda request, number=number: request.prompt == f"{prompt} {number}")
    ids.append(ana.start(f"{prompt} 2", "two_permits"))
    assert ana.run_turn("another profile is not blocked").status == "completed"
    assert sum(prompt in request.prompt for request in model.requests) == 2
    ana.cancel(ids[0])
    model.wait_for(lambda request: request.prompt == f"{prompt} 2")
    gate.set()
    assert [ana.wait(id).status for id in ids] == ["canceled", "completed", "completed"]
