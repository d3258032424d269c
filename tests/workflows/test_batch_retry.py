"""A batch in which a few items fail: inspect them, rerun one and retry the others, repeating no model request."""

import json
import re

import pytest

from tests.support.model import fail, say
from tests.support.secrets import PLANTED_SECRETS
from tests.support.server import format_profile, make_unique_text
from tests.workflows.support import (
    make_agent,
    make_loop,
    make_set,
    make_shell,
    make_workflow,
    run_workflow,
    wait_for_execution,
)
from wakeline.client import ApiError

BATCH = """
name: labels
inputs:
  tickets: {type: array}
nodes:
  each:
    type: loop
    for_each: "{{ inputs.tickets }}"
    concurrency: 16
    on_error: continue
    nodes:
      judge: {type: agent, profile: test, prompt: "MARK {{ item.id }}"}
    output: "{{ nodes.judge.text }}"
outputs:
  labels: "{{ nodes.each.outputs }}"
"""


def read_record(user, execution_id):
    """Returns the execution's API responses without the list of its retries."""
    paths = ["", "/export", "/logs?limit=5000", "/containers/each/iterations?limit=1000"]
    bodies = [user.http.get(f"/executions/{execution_id}{path}").text for path in paths]
    return [re.sub(r'"retries": ?\[\s*(\{[^{}]*\},?\s*)*\]', "", body) for body in bodies]


def test_only_failed_items_run_again(server, ana, model, tmp_path):
    """Twelve of 1,000 items fail."""
    marker, failing_ids = make_unique_text(), set(range(40, 1000, 80))
    model.on(
        marker, lambda request: fail(400) if (n := int(request.prompt.split()[1])) in failing_ids else say(f"label {n}")
    )
    (file := tmp_path / "labels.yaml").write_text(BATCH.replace("MARK", marker))
    (tickets := tmp_path / "tickets.csv").write_text("id,text\n" + "".join(f"{n},ticket\n" for n in range(1000)))

    def count_requests():
        return sum(marker in request.prompt for request in model.requests)

    first = json.loads(
        server.run_cli("run", file, "--input", f"tickets=@{tickets}", "--wait", "--json", status=3).stdout
    )
    execution_id = first["traceId"]
    assert (first["status"], first["failedIterations"], count_requests()) == ("completed", 12, 1000)
    failed = json.loads(server.run_cli("iterations", execution_id, "each", "--status", "failed", "--json").stdout)
    assert [item["index"] for item in failed["items"]] == sorted(failing_ids)
    assert {item["error"]["code"] for item in failed["items"]} == {"provider_error"}
    assert (
        len(re.findall(r"ERROR \[each\.\d+\.judge\]", server.run_cli("logs", execution_id, "--level", "ERROR").stdout))
        == 12
    )
    before = read_record(ana, execution_id)

    failing_ids.clear()
    rerun = json.loads(server.run_cli("rerun", execution_id, "each", 40, "--wait", "--json").stdout)
    assert (rerun["outputs"], rerun["rerunOf"], count_requests()) == (
        {"output": "label 40"},
        first["executionId"],
        1001,
    )
    outputs = json.loads(server.run_cli("retry", execution_id, "--wait").stdout)
    assert (outputs, count_requests()) == ({"labels": [f"label {n}" for n in range(1000)]}, 1012)
    assert read_record(ana, execution_id) == before


def test_rerun_gets_exact_inputs_despite_masking(ana):
    planted = PLANTED_SECRETS[0]
    body = {
        "count": make_shell('printf %s "$ITEM$OUTER"', env={"ITEM": "{{ item }}", "OUTER": "{{ nodes.outer.value }}"})
    }
    nodes = {
        "outer": make_set("{{ inputs.items[0] }}"),
        "each": make_loop(body, "{{ nodes.count.stdout }}", for_each="{{ inputs.items }}"),
    }
    first = run_workflow(ana, make_workflow(nodes, items=[f" {planted.text} "]))

    [iteration] = ana.iterations(first.execution_id, "each").items
    assert planted.secret not in iteration.item + iteration.output + ana.export(first.execution_id)
    assert iteration.marks == ["masked"]
    assert wait_for_execution(ana, ana.rerun(first.execution_id, "each", 0)).outputs == {
        "output": f" {planted.text} " * 2
    }


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_retry_uses_rerun_of_nested_iteration(serve, model, request, database):
    """Each nested loop also counts its own iterations."""
    url = request.getfixturevalue("postgres").create_database() if database == "postgres" else None
    server = serve(format_profile("test", model), store_url=url)
    ana, marker, answers = server.ana, make_unique_text(), iter(range(100))
    model.on(marker, lambda _: say(f"answer {next(answers)}"))
    inner = make_loop({"ask": make_agent(marker + " {{ item }}")}, "{{ nodes.ask.text }}", count=2)
    nodes = {
        "outer": make_loop({"inner": inner}, "{{ nodes.inner.outputs }}", count=3),
        "other": make_loop({"same": make_set("{{ item }}")}, count=2),
        "last": make_set("{{ nodes.outer.outputs[1][0] }}"),
    }
    first = run_workflow(ana, make_workflow(nodes, {"last": "{{ nodes.last.value }}"}))
    execution_id = first.execution_id
    assert [ana.iterations(execution_id, path).total for path in ("outer", "other", "outer.1.inner")] == [3, 2, 2]
    assert {row.node_id for row in ana.trace(execution_id, node="outer.1.inner.0").rows} == {
        "outer.1.inner.0",
        "outer.1.inner.0.ask",
    }

    for _ in range(2):
        wait_for_execution(ana, ana.rerun(execution_id, "outer.1.inner", 0))
    retried = wait_for_execution(ana, ana.retry(execution_id))

    assert (first.outputs, retried.outputs) == ({"last": "answer 2"}, {"last": "answer 7"})
    assert {name: node.reused for name, node in retried.nodes.items()} == {"outer": True, "other": True, "last": False}
    assert ana.execution(execution_id).model_copy(update={"retries": []}) == first
    assert wait_for_execution(ana, ana.retry(execution_id, from_start=True)).outputs == {"last": "answer 10"}
    assert "All is in order" in server.run_cli("verify", *server.store_options).stdout


def test_idempotent_node_reruns_after_its_needs(ana):
    """Its inputs are unchanged."""
    fails_once = make_shell("test -e seen || { touch seen; exit 1; }")
    nodes = {
        "flaky": make_loop({"try": fails_once}, count=1, on_error="continue"),
        "after": make_shell("echo x >> after; wc -l < after", needs=["flaky"], idempotent=True),
        "apart": make_shell("echo x >> apart; wc -l < apart", idempotent=True),
    }
    outputs = {name: f"{{{{ nodes.{name}.stdout | trim }}}}" for name in ("after", "apart")}
    first = run_workflow(ana, make_workflow(nodes, outputs))
    assert wait_for_execution(ana, ana.retry(first.execution_id)).outputs == {"after": "2", "apart": "1"}


def test_strict_error_quotes_no_output(ana):
    execution = run_workflow(
        ana, make_workflow({"ask": make_agent("hi", "strict"), "bad": make_shell("echo quo$((1))ted >&2; exit 1")})
    )
    assert execution.error.code == "shell_failed"
    assert "quo1ted" not in execution.model_dump_json()


def test_strict_policy_rejects_rerun_with_reason(ana, model):
    first = run_workflow(
        ana,
        make_workflow(
            {
                "each": make_loop(
                    {"ask": make_agent("{{ item }}", "strict")}, for_each=[private_item := make_unique_text()]
                )
            }
        ),
    )
    assert private_item not in ana.export(first.execution_id)
    assert private_item in json.dumps(first.nodes["each"].output)
    for resubmit in (lambda: ana.rerun(first.execution_id, "each", 0), lambda: ana.retry(first.execution_id)):
        with pytest.raises(ApiError, match="strict") as raised:
            resubmit()
        assert raised.value.status == 409
    assert wait_for_execution(ana, ana.retry(first.execution_id, from_start=True)).status == "completed"
