"""Interactions between tries, timeouts, reruns and crashes."""

import threading

import pytest

from tests.support.model import block_until, call, fail, say
from tests.support.server import format_profile, format_table, make_unique_text, wait_until
from tests.workflows.support import (
    get_statuses,
    make_agent,
    make_loop,
    make_set,
    make_shell,
    make_workflow,
    run_workflow,
    wait_for_execution,
)
from wakeline.core.errors import WakelineError

FAILS_ONCE = '[ -e "seen$N" ] || { touch "seen$N"; exit 1; }'


def test_unknown_outcome_after_restart_needs_confirmation(serve, tmp_path):
    server = serve(format_table("workspaces.here", path=tmp_path, members=["*"], approval="never", secrets=["TOKEN"]))
    ana = server.restart(TOKEN="dummy-token-for-a-node").ana
    send_workflow = make_workflow({"send": make_shell("touch sent; sleep 100", env={"TOKEN": "{{ secrets.TOKEN }}"})})
    pay_node = make_shell(f"{FAILS_ONCE}; touch paid; sleep 100")
    batch = run_workflow(ana, make_workflow({"each": make_loop({"pay": pay_node}, count=1)}), workspace="here")
    sent, rerun = ana.run(send_workflow, workspace="here"), ana.rerun(batch.execution_id, "each", 0)
    wait_until(lambda: (tmp_path / "sent").exists() and (tmp_path / "paid").exists())

    server.restart()

    # Its secret is now missing too, which must not hide that it had started.
    assert wait_for_execution(ana, sent).error.code == "outcome_unknown"
    assert wait_for_execution(ana, rerun).error.code == "outcome_unknown"
    with pytest.raises(WakelineError, match=r"each\.0\.pay"):
        ana.retry(batch.execution_id)
    with pytest.raises(WakelineError, match=r"each\.0\.pay"):
        ana.rerun(batch.execution_id, "each", 0)


def test_restart_keeps_sources_and_rechecks_permissions(serve, model, tmp_path):
    def build_config(*members):
        return (
            format_profile("test", model, approval="never"),
            format_profile("always_ask", model, approval="always"),
            format_profile("restricted", model, members=members),
            format_table("workspaces.here", path=tmp_path, members=["*"], approval="never", keep_failed="5s"),
            format_table("workspaces.restricted", members=members),
            format_table("archive", sweep_every="100ms"),
        )

    server, gate = serve(*build_config("ana")), {"type": "approval", "message": "Go on?"}
    ana = server.ana
    first = ana.run(
        make_workflow({"pay": make_shell("echo >> paid"), "gate": gate | {"needs": ["pay"]}}), workspace="here"
    )
    ana.decide(first.execution_id, ana.wait_for_approvals(first.execution_id)[0].request_id, "rejected")
    retry = ana.retry(wait_for_execution(ana, first).execution_id)
    model.on(
        prompt := make_unique_text(), call("shell", {"command": "echo >> sent; sleep 100"}), fail(400, "Not that.")
    )
    interrupted = ana.run(make_workflow({"send": make_agent(prompt, retries=1)}), workspace="here")
    turn = ana.start(prompt, "always_ask", workspace="restricted")
    in_workspace = ana.run(make_workflow({"gate": gate}), workspace="restricted")
    with_profile = ana.run(make_workflow({"gate": gate, "ask": make_agent("Hello", "restricted", needs=["gate"])}))
    for execution_id in (turn, in_workspace.execution_id):
        ana.wait_for_approvals(execution_id)
    wait_until(lambda: (tmp_path / "sent").exists() and ana.trace(first.execution_id).trace_status == "expired")
    with pytest.raises(WakelineError, match="may still need execution"):
        ana.delete(first.execution_id)

    server.configure("".join(build_config("ben")))
    server.restart()

    for execution_id in (retry.execution_id, with_profile.execution_id):
        ana.decide(execution_id, ana.wait_for_approvals(execution_id)[0].request_id, "approved")
    assert (wait_for_execution(ana, retry).status, wait_for_execution(ana, interrupted).error.code) == (
        "completed",
        "outcome_unknown",
    )
    assert (tmp_path / "paid").read_text() == (tmp_path / "sent").read_text() == "\n"
    assert [
        (execution.status, execution.error.code)
        for execution in (ana.wait(turn), wait_for_execution(ana, in_workspace), wait_for_execution(ana, with_profile))
    ] == [
        ("blocked", "workspace_forbidden"),
        ("blocked", "workspace_forbidden"),
        ("blocked", "profile_forbidden"),
    ]
    ana.delete(first.execution_id)


def test_next_try_keeps_failure_that_successors_read(ana):
    step = make_shell(f'[ "$N" = 1 ] || {FAILS_ONCE.replace("exit 1", "[ $N = 0 ] && exit 1; sleep 100")}')
    body = {"step": step | {"env": {"N": "{{ index }}"}, "idempotent": True}}
    chain = make_loop(body, "{{ [previous] }}", until="index == 2", on_error="continue")
    outer = make_loop({"chain": chain}, "{{ nodes.chain.outputs }}", count=1, retries=1, timeout="3s")

    execution = run_workflow(ana, make_workflow({"outer": outer}, {"chain": "{{ nodes.outer.outputs[0] }}"}))

    assert execution.outputs == {"chain": [None, [None], [[None]]]}
    assert execution.failed_iterations == 1


@pytest.mark.parametrize("mode", [{"count": 3}, {"while": "index < 3"}])
def test_continue_loop_uses_retries_before_accepting_failure(ana, mode):
    script = 'echo >> "tries$N"; n=$(wc -l < "tries$N"); [ $N != 2 ] && [ $n -gt $N ] && echo $n'
    body = {"step": make_shell(script, env={"N": "{{ index }}"})}
    each = make_loop(body, "{{ nodes.step.stdout | int }}", on_error="continue", retries=1, **mode)

    execution = run_workflow(ana, make_workflow({"each": each}, {"each": "{{ nodes.each }}"}))

    assert (execution.outputs, execution.failed_iterations) == ({"each": {"outputs": [1, 2, None], "failed": [2]}}, 1)


def test_next_try_does_not_repeat_rejected_approval(ana):
    body = {"flaky": make_shell(FAILS_ONCE), "gate": {"type": "approval", "message": "May I?"}}
    accepted = ana.run(make_workflow({"each": make_loop(body, count=1, retries=1)}))
    (request,) = ana.wait_for_approvals(accepted.execution_id)

    ana.decide(accepted.execution_id, request.request_id, "rejected")

    execution = wait_until(lambda: (current := ana.execution(accepted.execution_id)).status != "running" and current)
    assert (execution.status, execution.error.code) == ("failed", "approval_rejected")


def test_timeout_excludes_wait_for_effect_slot(ana):
    nodes = {
        "blockers": make_loop({"hold": make_shell("sleep 100")}, count=64, concurrency=64),
        "gate": {"type": "approval", "message": "Are all slots in use?"},
        "queued": make_shell("true", needs=["gate"], timeout="1s"),
    }
    accepted = ana.run(make_workflow(nodes))
    (request,) = ana.wait_for_approvals(accepted.execution_id)
    wait_until(lambda: ana.iterations(accepted.execution_id, "blockers").total == 64)
    ana.decide(accepted.execution_id, request.request_id, "approved")

    wait_until(lambda: ana.execution(accepted.execution_id).nodes["queued"].status != "pending")
    assert ana.execution(accepted.execution_id, wait=1.5).nodes["queued"].status == "running"
    assert ana.cancel(accepted.execution_id).nodes["queued"].status == "canceled"


def test_timeout_excludes_wait_for_agent_slot(ana, model):
    """A node also releases its slot while it waits for an approval."""
    model.on(prompt := make_unique_text(), block_until(gate := threading.Event(), call("list_files")))
    nodes = {
        "blockers": make_loop({"ask": make_agent(prompt, "always_ask")}, count=64, concurrency=64),
        "gate": {"type": "approval", "message": "Are all slots in use?"},
        "queued": make_agent(make_unique_text(), "always_ask", needs=["gate"]),
        "timed": make_agent(make_unique_text(), "always_ask", needs=["gate"], timeout="1s"),
    }
    execution_id = ana.run(make_workflow(nodes)).execution_id
    (request,) = ana.wait_for_approvals(execution_id)
    wait_until(lambda: sum(request.prompt == prompt for request in model.requests) == 64)
    ana.decide(execution_id, request.request_id, "approved")

    wait_until(lambda: ana.execution(execution_id).nodes["timed"].status != "pending")
    assert ana.execution(execution_id, wait=1.5).nodes["timed"].status == "running"
    gate.set()
    ana.wait_for_approvals(execution_id, 64)
    wait_until(lambda: ana.execution(execution_id).nodes["queued"].status != "running")
    assert ana.cancel(execution_id).nodes["queued"].status == "completed"


def test_cancel_closes_all_approvals_and_iterations(ana):
    body = {"gate": {"type": "approval", "message": "{{ index }}?"}, "after": make_set(1, needs=["gate"])}
    execution_id = ana.run(make_workflow({"each": make_loop(body, count=200, concurrency=200)})).execution_id
    ana.wait_for_approvals(execution_id, 200)

    canceled = ana.cancel(execution_id)

    assert (canceled.status, canceled.approvals) == ("canceled", [])
    assert ana.iterations(execution_id, "each", status="canceled").total == 200
    assert sum("before anyone decided" in line.message for line in ana.logs(execution_id).items) == 200


@pytest.mark.standalone
def test_cancel_after_archive_crash_closes_all_nodes(serve, model, postgres, tmp_path):
    workspace_config = format_table("workspaces.default", path=tmp_path, members=["*"], approval="never")
    server = serve(
        format_profile("test", model),
        workspace_config,
        store_url=postgres.create_database(),
        env={"WAKELINE_CRASH_AT": "during_archive"},
    )
    ana, prompt = server.ana, make_unique_text()
    model.on(prompt, say("Once."))
    nodes = {
        "send": make_shell("touch sent; sleep 100"),
        "gates": make_loop({"gate": {"type": "approval", "message": "Well?"}}, count=2, concurrency=2),
        "flaky": make_loop({"step": make_shell(FAILS_ONCE)}, count=1, retries=1),
        "sent": make_shell("until [ -e sent ]; do sleep 0.05; done", needs=["flaky"]),
        "ask": make_agent(prompt, needs=["sent"]),
    }
    execution_id = ana.run(make_workflow(nodes)).execution_id
    server.process.wait(60)
    server.run_sql("UPDATE execution_queue SET cancel_requested = true")

    ana = server.start(WAKELINE_CRASH_AT="").ana

    execution = ana.execution(execution_id, wait=60)
    assert (execution.status, execution.approvals, execution.failed_iterations) == ("canceled", [], 0)
    assert execution.nodes["send"].error.code == "outcome_unknown"
    assert get_statuses(execution) == {
        "send": "failed",
        "gates": "canceled",
        "flaky": "completed",
        "sent": "completed",
        "ask": "canceled",
    }
    assert ana.iterations(execution_id, "gates", status="canceled").total == 2
    ((ref,),) = server.run_sql("SELECT ref FROM archives WHERE state = 'stored'")
    assert ana.archive(ref)["terminal_status"] == "completed"
    assert sum(prompt in request.prompt for request in model.requests) == 1


def test_nested_loops_share_concurrency_limit(ana):
    inner = make_loop({"gate": {"type": "approval", "message": "Go on?"}}, count=40, concurrency=40)
    accepted = ana.run(make_workflow({"outer": make_loop({"inner": inner}, count=40, concurrency=40)}))
    ana.wait_for_approvals(accepted.execution_id, 1000)
    ana.cancel(accepted.execution_id)
    wait_for_execution(ana, accepted)
    types = [event.type for event in ana.trace(accepted.execution_id).events]
    assert types.count("iteration.started") == 40 + 1000


def test_sensitive_input_is_masked_everywhere(server, ana):
    password, api_key, name = make_unique_text("swordfish"), make_unique_text("marlin"), make_unique_text("sub")
    ana.put_workflow(make_workflow({"use": make_set("{{ inputs.api_key }}")}, api_key=""), workflow_id=name)
    nodes = {
        "copy": make_set("{{ inputs.password }}"),
        "sub": {"type": "subflow", "workflow": name, "inputs": {"api_key": api_key}},
        "each": make_loop({"fail": make_shell("cat >&2; exit 1", stdin="{{ item }}")}, for_each="{{ [inputs.note] }}"),
    }
    first = run_workflow(ana, make_workflow(nodes, password=password, note=f"use {password}"))
    assert first.nodes["copy"].output == {"value": password}
    assert "use [REDACTED]" in first.error.message
    wait_for_execution(ana, ana.rerun(first.execution_id, "each", 0))
    stored = server.read_stored_bytes()
    assert password.encode() not in stored and api_key.encode() not in stored


def test_subflow_secret_stays_masked_across_lineage(serve):
    """It also stays masked after a restart."""
    server, api_key = serve(), make_unique_text("marlin")
    ana = server.ana
    ana.put_workflow(
        make_workflow({"idle": make_set(1)}, {"line": "use {{ inputs.api_key }}"}, api_key=""), workflow_id="sub"
    )
    body = {"fail": make_shell("cat >&2; exit 1", stdin="{{ item }}")}
    nodes = {
        "sub": {"type": "subflow", "workflow": "sub", "inputs": {"api_key": api_key}},
        "gate": {"type": "approval", "message": "Go on?", "needs": ["sub"]},
        "each": make_loop(body, for_each="{{ [nodes.sub.outputs.line] }}", needs=["gate"]),
    }
    first = ana.run(make_workflow(nodes))
    [request] = ana.wait_for_approvals(first.execution_id)

    server.restart()

    ana.decide(first.execution_id, request.request_id, "approved")
    assert "use [REDACTED]" in wait_for_execution(ana, first).nodes["each"].error.message
    rerun = wait_for_execution(ana, ana.rerun(first.execution_id, "each", 0))
    assert "use [REDACTED]" in rerun.error.message
    assert "use [REDACTED]" in wait_for_execution(ana, ana.retry(first.execution_id)).error.message
    ana.delete(first.execution_id)
    assert "use [REDACTED]" in wait_for_execution(ana, ana.retry(rerun.execution_id, from_start=True)).error.message
    assert api_key.encode() not in server.read_stored_bytes()
