"""Each node type and its scheduling, through a real server."""

import hashlib
import json
import socket
import threading

import pytest

from tests.support.mcp import FILESYSTEM_COMMAND, FILESYSTEM_READ_PATHS, SAMPLE_COMMAND, SAMPLE_READ_PATHS
from tests.support.model import block_until, call, respond_in_order, say
from tests.support.server import PROVIDER_KEY, find_processes_named, format_table, make_unique_text, wait_until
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
from wakeline.client import ApiError


def test_resend_outlives_stored_workflow(ana):
    stored, trace_id = (
        ana.put_workflow(make_workflow({"one": make_set(1)}), workflow_id=make_unique_text()),
        make_unique_text(),
    )
    first = ana.run(workflow_id=stored.workflow_id, trace_id=trace_id)
    ana.delete_workflow(stored.workflow_id)
    assert ana.run(workflow_id=stored.workflow_id, trace_id=trace_id).execution_id == first.execution_id


def test_output_is_logged_on_failure_and_timeout(ana):
    nodes = {
        "tests": make_shell("echo FAILED $((6 * 7)); exit 1"),
        "slow": make_shell("echo at $((9 * 9)); sleep 60", timeout="1s"),
    }
    execution = run_workflow(ana, make_workflow(nodes))
    assert "FAILED 42" in execution.nodes["tests"].error.message
    logged = {row.body.strip() for row in ana.trace(execution.execution_id).rows if row.title == "The command's stdout"}
    assert logged == {"FAILED 42", "at 81"}


def test_failure_output_is_masked_before_truncation(ana):
    print_table = make_shell(
        "echo user,password; for n in $(seq 900); do echo user$n,hunter$((n * 7919)); done; exit 1"
    )
    message = run_workflow(ana, make_workflow({"table": print_table})).error.message
    assert ("user900,[REDACTED]" in message, "hunter" in message) == (True, False)


def test_loop_node_is_skipped_with_outer_need(ana):
    body = {"pay": make_set("paid", needs=["gate"]), "note": make_set("noted")}
    each = make_loop(body, "{{ [nodes.pay is defined, nodes.note is defined] }}", count=1, **{"if": "true"})
    execution = run_workflow(ana, make_workflow({"gate": make_set(1, **{"if": "false"}), "each": each}))
    assert execution.nodes["each"].output["outputs"] == [[False, True]]


def test_item_is_never_evaluated(ana, model):
    items = ["$(touch x)", "{{ 7*7 }}", "`touch x`; touch x", "{% for x in y %}"]
    body = {
        "env": make_shell('printf %s "$ITEM"; ls', env={"ITEM": "{{ item }}"}),
        "stdin": make_shell("cat", stdin="{{ nodes.env.stdout }}"),
        "ask": make_agent("{{ nodes.stdin.stdout }}"),
        "wrapped": make_set("<{{ nodes.ask.text }}>"),
    }
    nodes = {"each": make_loop(body, "{{ nodes.wrapped.value }}", for_each="{{ inputs.items }}")}
    execution = run_workflow(ana, make_workflow(nodes, {"all": "{{ nodes.each.outputs }}"}, items=items))
    assert execution.outputs == {"all": [f"<echo: {item}>" for item in items]}


def test_conditions_and_failures_skip_only_dependents(ana):
    nodes = {
        "no": make_set(1, **{"if": "{{ false }}"}),
        "after_no": make_set(2, needs=["no"]),
        "anyway": make_set(3, needs=["no"], **{"if": "{{ true }}"}),
        "bad": make_shell("echo why >&2; exit 3"),
        "after_bad": make_set(4, needs=["bad"], **{"if": "{{ true }}"}),
        "independent": make_shell("sleep 0.2"),
    }
    execution = run_workflow(ana, make_workflow(nodes))
    assert list(get_statuses(execution).values()) == [
        "skipped",
        "skipped",
        "completed",
        "failed",
        "skipped",
        "completed",
    ]
    assert (execution.status, execution.error.code, execution.outputs) == ("failed", "shell_failed", None)
    assert "Node bad" in execution.error.message
    assert "why" in execution.error.message


def test_independent_nodes_run_concurrently(ana):
    barrier = 'touch "$ME"; until test -e "$OTHER"; do sleep 0.02; done'
    nodes = {name: make_shell(barrier, env={"ME": name, "OTHER": other}, timeout="20s") for name, other in ("ab", "ba")}
    assert run_workflow(ana, make_workflow(nodes)).status == "completed"


def test_open_ended_loops_end_and_are_bounded(ana):
    double = {"next": make_set("{{ (previous or 1) * 2 }}")}
    nodes = {
        "until": make_loop(double, "{{ nodes.next.value }}", until="nodes.next.value >= 8"),
        "while": make_loop(double, "{{ nodes.next.value }}", **{"while": "index < 2"}),
        "endless": make_loop(double, "{{ 1 }}", max_iterations=3, **{"while": "true"}),
    }
    execution = run_workflow(ana, make_workflow(nodes))
    assert [execution.nodes[name].output["outputs"] for name in ("until", "while")] == [[2, 4, 8], [2, 4]]
    assert execution.nodes["endless"].error.code == "max_iterations"


def test_fail_fast_starts_no_further_iteration(ana):
    execution = run_workflow(
        ana,
        make_workflow({"each": make_loop({"check": make_shell('test "$N" != 1', env={"N": "{{ item }}"})}, count=5)}),
    )
    assert [iteration.status for iteration in ana.iterations(execution.execution_id, "each").items] == [
        "completed",
        "failed",
    ]
    assert (execution.status, execution.failed_iterations) == ("failed", 1)
    assert "each.1.check" in execution.error.message


def test_timeout_kills_process_and_retries_repeat(ana):
    name = make_unique_text("sleeper")
    nodes = {
        "slow": make_shell(f"exec -a {name} sleep 60", timeout="300ms", idempotent=True),
        "third": make_shell("echo x >> tries; test $(wc -l < tries) = 3", retries=2),
    }
    execution = run_workflow(ana, make_workflow(nodes))
    assert (execution.nodes["slow"].error.code, execution.nodes["third"].status, find_processes_named(name)) == (
        "timeout",
        "completed",
        [],
    )
    assert sum("begins in" in line.message for line in ana.logs(execution.execution_id, level="WARN").items) == 2


def test_invalid_answer_gets_two_corrections(ana, model):
    schema = {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}}
    corrected_prompt, invalid_prompt = make_unique_text(), make_unique_text()
    model.on(corrected_prompt, respond_in_order(say("no"), say('{"n": "x"}'), say('{"n": 1}')), anywhere=True)
    model.on(invalid_prompt, say("no"), anywhere=True)
    execution = run_workflow(
        ana,
        make_workflow(
            {
                "good": make_agent(corrected_prompt, output_schema=schema),
                "bad": make_agent(invalid_prompt, output_schema=schema),
            }
        ),
    )

    assert execution.nodes["good"].output["json"] == {"n": 1}
    assert ana.archive(execution.nodes["good"].output["archive_ref"])["step_count"] == 3
    assert execution.nodes["bad"].error.code == "output_invalid"
    assert sum(invalid_prompt in request.text for request in model.requests) == 3


def test_agent_reads_only_own_execution(ana, model):
    first, second = make_unique_text(), make_unique_text()
    foreign_ref = ana.run_turn(make_unique_text()).archive_ref
    model.on(first, call("shell", {"command": "echo $((6 * 7))"}), say("done"))
    model.on(
        second,
        call("get_execution_trace", {"trace_key": "first", "mode": "detail"}),
        lambda request: call("get_execution_trace", {"archive_ref": request.prompt.split()[1]}),
        call("get_execution_trace", {"archive_ref": foreign_ref}),
        lambda request: say(f"[{','.join(request.results)}]"),
    )
    execution = run_workflow(
        ana,
        make_workflow({"first": make_agent(first), "second": make_agent(second + " {{ nodes.first.archive_ref }}")}),
    )

    by_key, by_ref, foreign = json.loads(execution.nodes["second"].output["text"])
    assert by_key["content"]["steps"][0]["tool_calls"][0]["result"] == "42\n"
    assert (by_ref["content"]["tool_names"], foreign["unavailable_reason"]) == (["shell"], "not_available")
    assert execution.trace_summary.tool_calls == 4


def test_approvals_are_decided_once_and_independently(server, ana):
    log = server.directory / "project" / make_unique_text()
    nodes = {name: make_shell(f"echo {name} >> {log.name}") for name in ("permitted", "denied")}
    accepted = ana.run(make_workflow(nodes), workspace="project")
    requests = {request.node_id: request.request_id for request in ana.wait_for_approvals(accepted.execution_id, 2)}

    ana.decide(accepted.execution_id, requests["permitted"], "approved")
    with pytest.raises(ApiError, match="already approved"):
        ana.decide(accepted.execution_id, requests["permitted"], "approved")
    ana.decide(accepted.execution_id, requests["denied"], "rejected", reason="not today")

    assert wait_for_execution(ana, accepted).nodes["denied"].error.code == "approval_rejected"
    assert log.read_text() == "permitted\n"


def test_execution_continues_after_client_disconnects(server, ana, model):
    gate, prompt, trace_id = threading.Event(), make_unique_text(), make_unique_text()
    model.on(prompt, block_until(gate, say("late")))
    ana.run(make_workflow({"ask": make_agent(prompt), "then": make_set("{{ nodes.ask.text }}")}), trace_id=trace_id)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(
            f"GET /executions/{trace_id}?wait=60 HTTP/1.1\r\nAuthorization: Bearer {ana.key}\r\n\r\n".encode()
        )
        model.wait_for(lambda request: request.prompt == prompt)
    gate.set()
    assert ana.execution(trace_id, wait=30).nodes["then"].output == {"value": "late"}


def test_pause_blocks_and_cancel_closes_nodes(ana, model):
    gate, prompt, blocked_prompt, name = (
        threading.Event(),
        make_unique_text(),
        make_unique_text(),
        make_unique_text("sleeper"),
    )
    model.on(prompt, block_until(gate, say("go")))
    model.on(blocked_prompt, block_until(threading.Event(), say("never")))
    body = {
        "sleep": make_shell(f"exec -a {name} sleep 60"),
        "ask": make_agent(blocked_prompt),
        "gate": {"type": "approval", "message": "?"},
    }
    execution_id = ana.run(
        make_workflow({"first": make_agent(prompt), "each": make_loop(body, count=1, needs=["first"])})
    ).execution_id
    model.wait_for(lambda request: request.prompt == prompt)
    ana.pause(execution_id)
    gate.set()
    paused = wait_until(lambda: (current := ana.execution(execution_id)).waiting_for == "resume" and current)
    assert get_statuses(paused) == {"first": "completed", "each": "pending"}

    ana.resume(execution_id)
    wait_until(lambda: find_processes_named(name) and ana.execution(execution_id).approvals)
    model.wait_for(lambda request: request.prompt == blocked_prompt)
    canceled = ana.cancel(execution_id)

    assert (canceled.status, canceled.nodes["each"].status, canceled.approvals) == ("canceled", "canceled", [])
    assert find_processes_named(name) == []
    rows = ana.trace(execution_id).rows
    assert not [row for row in rows if row.status in ("running", "pending")]
    [ref] = [row.archive_ref for row in rows if row.node_id == "each.0.ask" and row.kind == "node"]
    assert ana.archive(ref)["terminal_status"] == "canceled"


def test_secret_reaches_command_but_no_record(server, ana):
    node = make_shell('printf %s "$KEY" | sha256sum; echo "$KEY" >&2', env={"KEY": "{{ secrets.SCRIPTED_KEY }}"})
    execution = run_workflow(ana, make_workflow({"use": node}), workspace="no_approval")
    assert execution.nodes["use"].output["stdout"].split()[0] == hashlib.sha256(PROVIDER_KEY.encode()).hexdigest()
    assert PROVIDER_KEY.encode() not in server.read_stored_bytes()
    with pytest.raises(ApiError, match="add that to secrets"):
        ana.run(make_workflow({"use": node}))


def test_execution_keeps_subflow_versions(server, ana):
    name = make_unique_text("sub")

    def make_subflow(factor):
        return make_workflow(
            {"times": make_set(f"{{{{ inputs.n * {factor} }}}}")}, {"n": "{{ nodes.times.value }}"}, n=0
        )

    assert ana.put_workflow(make_subflow(2), workflow_id=name).version == 1
    nodes = {
        "gate": {"type": "approval", "message": "Go?"},
        "sub": {"type": "subflow", "workflow": name, "inputs": {"n": 21}, "needs": ["gate"]},
    }
    accepted = ana.run(main := make_workflow(nodes, {"n": "{{ nodes.sub.outputs.n }}"}))
    assert [ana.put_workflow(make_subflow(3), workflow_id=name).version for _ in range(2)] == [2, 2]
    ana.decide(accepted.execution_id, ana.wait_for_approvals(accepted.execution_id)[0].request_id, "approved")

    assert wait_for_execution(ana, accepted).outputs == {"n": 42}
    assert ana.workflow(name, version=1).definition == make_subflow(2)
    assert run_workflow(ana, None, workflow_id=name, inputs={"n": 1}).outputs == {"n": 3}
    assert [item.workflow_version for item in ana.executions(workflow_id=name).items] == [2]
    with pytest.raises(ApiError, match="no stored workflow"):
        server.get_user("ben").run(main)
    ana.put_workflow(main, workflow_id=name)
    with pytest.raises(ApiError, match="cycle"):
        ana.run(main)


def test_tool_node_calls_real_mcp_server(serve, tmp_path):
    (tmp_path / "note.txt").write_text("from the real server")
    server = serve(
        format_table("mcp.files", command=FILESYSTEM_COMMAND),
        format_table(
            "workspaces.default", path=tmp_path, members=["ana"], mcp=["files"], read_paths=FILESYSTEM_READ_PATHS
        ),
    )
    read = {"type": "tool", "server": "files", "name": "read_text_file", "arguments": {"path": "note.txt"}}
    assert "from the real server" in json.dumps(
        run_workflow(server.ana, make_workflow({"read": read})).nodes["read"].output
    )


def test_interrupted_tool_call_repeats_only_if_idempotent(serve, tmp_path):
    settings = {"members": ["ana"], "approval": "never", "mcp": ["sample"], "read_paths": SAMPLE_READ_PATHS}
    server = serve(
        format_table("mcp.sample", command=SAMPLE_COMMAND),
        format_table("workspaces.default", path=tmp_path, **settings),
    )
    node = {"type": "tool", "server": "sample", "name": "append_and_die", "retries": 1}
    for idempotent, code, line_count in [(False, "outcome_unknown", 1), (True, "tool_failed", 3)]:
        assert run_workflow(server.ana, make_workflow({"a": node | {"idempotent": idempotent}})).error.code == code
        assert (tmp_path / "lines").read_text() == "line\n" * line_count


def test_invalid_submission_is_rejected_before_running(server, ana, tmp_path):
    (file := tmp_path / "cycle.yaml").write_text(
        "name: x\nnodes:\n  a: {type: set, value: 1, needs: [b]}\n  b: {type: set, value: 1, needs: [a]}\n"
    )
    response = ana.http.post("/executions", json={"definition": file.read_text()})
    [problem] = response.json()["error"]["details"]["problems"]
    assert (response.status_code, problem["node"] in "ab", problem["line"] in (3, 4)) == (422, True, True)
    assert "cycle" in server.run_cli("validate", file, status=1).stderr
    for definition, options in [
        (make_workflow({"a": make_agent("hi", "absent")}), {}),
        (make_workflow({"a": make_set(1)}), {"inputs": {"x": 1}}),
    ]:
        with pytest.raises(ApiError) as raised:
            ana.run(definition, **options)
        assert raised.value.status == 422


def test_secret_in_rejection_reason_is_masked(ana):
    execution_id = ana.run(
        make_workflow({"gate": {"type": "approval", "message": "Go?"}}, api_token="plumwalrus4411x")
    ).execution_id
    ana.decide(
        execution_id,
        ana.wait_for_approvals(execution_id)[0].request_id,
        "rejected",
        reason="Not with plumwalrus4411x in it.",
    )
    exported = ana.export(execution_id)
    assert "Not with [REDACTED] in it." in exported
    assert "plumwalrus4411x" not in exported


def test_iterations_of_unknown_loop_are_not_found(ana):
    execution_id = run_workflow(
        ana, make_workflow({"each": make_loop({"inner": make_loop({"one": make_set(1)}, count=1)}, count=1)})
    ).execution_id
    assert ana.iterations(execution_id, "each.0.inner").total == 1
    for path in ("each.inner", "0.each", "each.0.0.inner"):
        assert ana.http.get(f"/executions/{execution_id}/containers/{path}/iterations").status_code == 404
