"""Outputs that exceed the limit only in total, values that are processed in a thread, and long node paths."""

import json

import pytest

from tests.support.server import format_table, get_api_error, make_unique_text
from tests.workflows.support import (
    APPROVAL_NODE,
    make_agent,
    make_loop,
    make_set,
    make_shell,
    make_workflow,
    run_workflow,
    wait_for_execution,
)

MEGABYTE = 1_000_000
LARGE_TEXT = "{{ index ~ ' ' * 1000000 }}"


def make_large_text(index):
    return f"{index}{' ' * MEGABYTE}"


def test_loop_total_may_exceed_output_limit(server, ana):
    body = {"text": make_set(LARGE_TEXT), "check": make_set("{{ 1 // (index - 3) }}")}
    nodes = {
        "each": make_loop(body, "{{ nodes.text.value }}", count=20, concurrency=4, on_error="continue"),
        "sizes": make_loop(
            {"size": make_set("{{ item | default('', true) | length }}")},
            "{{ nodes.size.value }}",
            for_each="{{ nodes.each.outputs }}",
        ),
    }
    outputs = {"last": "{{ nodes.each.outputs | last | trim }}", "sizes": "{{ nodes.sizes.outputs }}"}
    execution = run_workflow(ana, make_workflow(nodes, outputs))
    execution_id, texts = (
        execution.execution_id,
        [None if index == 3 else make_large_text(index) for index in range(20)],
    )

    assert execution.outputs == {"last": "19", "sizes": [len(text or "") for text in texts]}
    assert (execution.nodes["each"].output_omitted, execution.nodes["sizes"].output_omitted) == (True, False)
    assert ana.get_output(execution_id, "each") == {"outputs": texts, "failed": [3]}
    assert ana.get_output(execution_id, "each.3.text") == {"value": make_large_text(3)}
    assert json.loads(server.run_cli("output", execution_id, "each.7", user=ana).stdout) == texts[7]
    for path in ("each.3", "each.20", "other"):
        assert get_api_error(ana.get_output, execution_id, path) == (404, "output_not_found")
    assert get_api_error(server.get_user("bob").get_output, execution_id, "each.7") == (404, "execution_not_found")
    assert wait_for_execution(ana, ana.rerun(execution_id, "sizes", 12)).outputs == {"output": len(texts[12])}


def test_while_loop_may_accumulate(ana):
    body = {"grown": make_set("{{ previous | default('', true) ~ ' ' * 4000 }}")}
    nodes = {"each": make_loop(body, "{{ nodes.grown.value }}", **{"while": "index < 100"})}
    execution = run_workflow(ana, make_workflow(nodes, {"size": "{{ nodes.each.outputs | last | length }}"}))
    assert execution.outputs == {"size": 400_000}


def test_outputs_remain_after_oversized_expression(ana):
    nodes = {"each": make_loop({"text": make_set(LARGE_TEXT)}, count=17)}
    execution = run_workflow(ana, make_workflow(nodes, {"all": "{{ nodes.each.outputs }}"}))
    assert execution.error.code == "output_too_large"
    assert ana.get_output(execution.execution_id, "each.16") == {"text": {"value": make_large_text(16)}}


def test_nested_outputs_survive_retry_and_crash(serve, tmp_path):
    server = serve(format_table("workspaces.default", path=tmp_path, members=["ana"], approval="never"))
    ana = server.ana
    inner = make_loop({"read": make_shell("echo >> effects; printf '%3000000s' x")}, "{{ nodes.read.stdout }}", count=6)
    nodes = {"outer": make_loop({"inner": inner}, count=1), "gate": APPROVAL_NODE | {"needs": ["outer"]}}
    definition = make_workflow(nodes, {"text": "{{ nodes.outer.outputs[0].inner.outputs[5] | trim }}"})
    expected = {"outputs": [{"inner": {"outputs": ["x".rjust(3 * MEGABYTE)] * 6, "failed": []}}], "failed": []}

    def decide_approval(accepted, verdict, *, restart=False):
        [request] = ana.wait_for_approvals(accepted.execution_id)
        if restart:
            server.restart()
        ana.decide(accepted.execution_id, request.request_id, verdict)
        return wait_for_execution(ana, accepted)

    rejected = decide_approval(ana.run(definition), "rejected")
    assert ana.plan_retry(rejected.execution_id).steps
    retried = decide_approval(ana.retry(rejected.execution_id), "approved", restart=True)
    assert retried.outputs == {"text": "x"}
    assert (tmp_path / "effects").read_text() == "\n" * 6
    assert ana.get_output(retried.execution_id, "outer") == expected


def test_omitted_outputs_outlast_checkpoints(ana):
    inner = make_loop({"text": make_set(LARGE_TEXT)}, "{{ nodes.text.value }}", count=17)
    nodes = {"outer": make_loop({"inner": inner}, count=1), "policy": make_agent("unused", "strict", **{"if": False})}
    execution_id = run_workflow(ana, make_workflow(nodes)).execution_id
    texts = [make_large_text(index) for index in range(17)]
    assert ana.get_output(execution_id, "outer") == {
        "outputs": [{"inner": {"outputs": texts, "failed": []}}],
        "failed": [],
    }
    assert get_api_error(ana.get_output, execution_id, "outer.0.inner.0.text") == (410, "checkpoints_gone")


def test_secret_in_large_output_is_masked(ana):
    """It stays masked in later nodes."""
    secret = make_unique_text("Falcon6677")
    text = "{{ 'PASSWORD=' ~ inputs.word[::-1] ~ '\\nagain ' ~ inputs.word[::-1] ~ ' filler' * 20000 }}"
    nodes = {"large": make_set(text), "small": make_set("echo {{ inputs.word[::-1] }}", needs=["large"])}
    execution = run_workflow(ana, make_workflow(nodes, word=secret[::-1]))
    assert execution.nodes["small"].output == {"value": f"echo {secret}"}
    trace = ana.trace(execution.execution_id).model_dump_json()
    assert "filler" in trace
    assert secret not in trace


def test_large_input_is_evaluated_and_returned_exactly(ana):
    rows = [{"id": index} for index in range(2_000)]
    numbers = list(range(110_000))
    nodes = {"match": make_set("{{ inputs.rows | selectattr('id', 'eq', 1999) | first }}")}
    definition = make_workflow(
        nodes, {"row": "{{ nodes.match.value }}", "all": "{{ inputs.numbers }}"}, rows=[], numbers=[]
    )
    execution = run_workflow(ana, definition, inputs={"rows": rows, "numbers": numbers})
    assert execution.outputs == {"row": rows[-1], "all": numbers}
    submission = ana.http.get(f"/executions/{execution.execution_id}/submission").json()
    assert submission["given"] == {"rows": rows, "numbers": numbers}


@pytest.mark.standalone
def test_long_node_paths_on_postgres(serve, postgres):
    server = serve(store_url=postgres.create_database())
    ana = server.ana
    # Distinct characters, since PostgreSQL compresses an index entry.
    ids = [
        "".join(chr(0x4E00 + (100 * depth + offset) * 7919 % 20_000) for offset in range(100)) for depth in range(10)
    ]
    nodes = {"first": make_set(1), "gate": APPROVAL_NODE}
    for node_id in reversed(ids):
        nodes = {node_id: make_loop(nodes, count=1)}
    innermost = ".0.".join(ids)
    accepted = ana.run(make_workflow(nodes))
    [request] = ana.wait_for_approvals(accepted.execution_id)
    server.restart()
    ana.decide(accepted.execution_id, request.request_id, "rejected")
    assert wait_for_execution(ana, accepted).error.code == "approval_rejected"
    assert [iteration.status for iteration in ana.iterations(accepted.execution_id, innermost).items] == ["failed"]

    retry = ana.retry(accepted.execution_id)
    ana.decide(retry.execution_id, ana.wait_for_approvals(retry.execution_id)[0].request_id, "approved")
    assert wait_for_execution(ana, retry).status == "completed"
    assert ana.get_output(retry.execution_id, f"{innermost}.0.first") == {"value": 1}
