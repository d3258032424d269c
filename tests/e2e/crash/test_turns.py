"""SIGKILL at each point of a turn: nothing is lost, repeated or left running."""

import signal
import threading

import httpx2
import pytest

from tests.support.model import block_until, call, say
from tests.support.server import find_processes_named, format_profile, format_table, make_unique_text, wait_until
from tests.workflows.support import make_loop, make_shell, make_workflow, wait_for_execution

pytestmark = pytest.mark.standalone


def make_append_call(name, then="true"):
    return call("shell", {"command": f"echo line >> {name}; {then}"})


def echo_result(request):
    return say(f"got: {request.results[-1]}")


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_turns_resume_after_crash_at_any_step(serve, model, request, database, tmp_path):
    server = serve(
        format_profile("test", model, approval="never"),
        format_profile("always_ask", model, approval="always"),
        format_table("workspaces.default", path=tmp_path, members=["ana"], concurrent=True),
        store_url=request.getfixturevalue("postgres").create_database() if database == "postgres" else None,
    )
    ana, marker, restarted, pausing = server.ana, make_unique_text("tool"), threading.Event(), threading.Event()
    scripts = {
        "model": [make_append_call("model"), block_until(restarted, echo_result)],
        "tool": [make_append_call("tool", f"exec -a {marker} sleep 600"), echo_result],
        "approval": [make_append_call("approval"), echo_result],
        "paused": [block_until(pausing, make_append_call("paused")), echo_result],
    }
    prompts = {point: make_unique_text(point) for point in scripts}
    sessions = {point: ana.create_session("always_ask" if point == "approval" else "test") for point in scripts}
    for point, steps in scripts.items():
        model.on(prompts[point], *steps)
    turns = {point: ana.start(prompts[point], sessions[point]) for point in scripts}
    queued = ana.start("queued", sessions["tool"])

    model.wait_for(lambda request: request.prompt == prompts["model"] and request.step == 1)
    wait_until(lambda: find_processes_named(marker))
    [pending_request] = ana.wait_for_approvals(turns["approval"])
    model.wait_for(lambda request: request.prompt == prompts["paused"])
    ana.pause(turns["paused"])
    pausing.set()
    wait_until(lambda: ana.execution(turns["paused"]).waiting_for == "resume")

    server.kill()
    wait_until(lambda: not find_processes_named(marker))
    restarted.set()
    # An open request must stay open, even if the new config no longer requires approval.
    server.config_file.write_text(server.config_file.read_text().replace('"always"', '"never"'))
    server.start()
    during_recovery = ana.start(new_prompt := make_unique_text(), sessions["model"])

    assert ana.wait_for_approvals(turns["approval"]) == [pending_request]
    assert ana.execution(turns["paused"]).waiting_for == "resume"
    assert not (tmp_path / "approval").exists() and not (tmp_path / "paused").exists()
    ana.decide(turns["approval"], pending_request.request_id, "approved")
    ana.resume(turns["paused"])

    results = {point: ana.wait(trace_id) for point, trace_id in turns.items()}
    assert {(item.status, item.agent_run.attempt) for item in results.values()} == {("completed", 2)}
    assert "Outcome unknown" in results["tool"].reply.content
    assert ana.archive(results["tool"].archive_ref)["statuses"] == {"unknown": 1}
    replies = [ana.wait(trace_id).reply.content for trace_id in (queued, during_recovery)]
    assert replies == ["echo: queued", f"echo: {new_prompt}"]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(scripts, "line\n")
    first_requests = [request.prompt for request in model.requests if request.step == 0]
    assert {first_requests.count(prompt) for prompt in (*prompts.values(), new_prompt)} == {1}
    assert ana.executions("active").items == []


def test_turn_survives_crash_at_accept_and_archive(serve, model):
    server = serve(format_profile("test", model), env={"WAKELINE_CRASH_AT": "accepted"})
    ana, prompt, gate = server.ana, make_unique_text(), threading.Event()
    model.on(prompt, block_until(gate, say("the answer")))
    session = ana.create_session("test")
    with pytest.raises(httpx2.TransportError):
        ana.http.post("/v1/agent/chat", json={"message": prompt, "sessionId": session.session_id, "traceId": "mine"})
    assert server.process.wait(30) == -signal.SIGKILL

    server.start(WAKELINE_CRASH_AT="after_archive")
    resent = ana.send(session, prompt, trace_id="mine")
    gate.set()
    assert server.process.wait(30) == -signal.SIGKILL

    model.on(prompt, say("another answer"))
    server.start(WAKELINE_CRASH_AT="")
    result = ana.wait("mine")
    assert (result.execution_id, result.reply.content) == (resent.execution_id, "the answer")
    assert [row.kind for row in ana.trace("mine").rows].count("terminal") == 1
    assert (ana.session(session.session_id).turn_count, ana.executions("active").items) == (1, [])


def test_turn_survives_postgres_outage_and_shutdown(serve, model, postgres, tmp_path, tmp_path_factory):
    server = serve(
        format_profile("test", model, approval="never"),
        format_table("workspaces.default", path=tmp_path, members=["ana"]),
        format_table(
            "workspaces.batch", path=(gates := tmp_path_factory.mktemp("gates")), members=["ana"], approval="never"
        ),
        store_url=postgres.create_database(),
    )
    ana, prompt, marker, database_down = server.ana, make_unique_text(), make_unique_text("tool"), threading.Event()
    second_call = make_append_call("second", f"exec -a {marker} sleep 600")
    model.on(prompt, make_append_call("first"), block_until(database_down, second_call), echo_result)
    trace_id = ana.start(prompt)
    model.wait_for(lambda request: request.prompt == prompt and request.step == 1)
    step = make_shell(
        'touch "began$N"; until [ -e "go$N" ]; do sleep 0.05; done; touch "ended$N"', env={"N": "{{ item }}"}
    )
    batch = ana.run(make_workflow({"each": make_loop({"step": step}, count=2, concurrency=2)}), workspace="batch")
    wait_until(lambda: len(list(gates.iterdir())) == 2)
    postgres.stop()
    try:
        database_down.set()
        (gates / "go0").touch()
        wait_until(lambda: (gates / "ended0").exists() and server.log.count("commit failed") > 6)
        assert ana.http.get(f"/executions/{trace_id}").json()["error"]["code"] == "store_unavailable"
        health = httpx2.get(f"{server.url}/healthz")
        assert (health.status_code, health.json()["error"]["code"]) == (503, "store_unavailable")
        assert str(postgres.port) not in health.text
        assert not (tmp_path / "second").exists()
    finally:
        postgres.start()

    assert ana.http.get("/healthz").status_code == 200
    (gates / "go1").touch()
    assert (wait_for_execution(ana, batch).status, ana.result(batch.trace_id).agent_run.attempt) == ("completed", 1)
    wait_until(lambda: find_processes_named(marker))
    assert (server.stop(), find_processes_named(marker)) == (0, [])
    server.start()
    assert "Outcome unknown" in ana.wait(trace_id).reply.content
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"first": "line\n", "second": "line\n"}


def test_restart_does_not_reset_timeout(serve, model):
    server, prompt = serve(format_profile("test", model, approval="always", timeout="6s")), make_unique_text()
    # Each sleep is shorter than the timeout, but their sum is longer.
    model.on(prompt, *[call("shell", {"command": f"sleep {seconds}"}) for seconds in (3, 5)], say("In time."))
    ana = server.ana
    id = ana.start(prompt)
    [first] = ana.wait_for_approvals(id)
    ana.decide(id, first.request_id, "approved")
    [second] = ana.wait_for_approvals(id)

    server.restart()

    ana.decide(id, second.request_id, "approved")
    result = ana.wait(id)
    assert (result.status, result.error and result.error.code) == ("failed", "timeout")
    assert [row.status for row in ana.get_tool_rows(id)] == ["success", "canceled"]
