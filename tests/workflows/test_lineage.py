"""Retries and reruns, when what they build on is deleted or expires."""

import json

import pytest

from tests.support.server import format_profile, format_table, make_unique_text, wait_until
from tests.workflows.support import (
    APPROVAL_NODE,
    decide_and_wait,
    make_agent,
    make_loop,
    make_set,
    make_shell,
    make_workflow,
    run_workflow,
    wait_for_execution,
)
from wakeline.core.errors import WakelineError


def make_flaky_workflow(successful_attempt):
    counter_node = make_shell(f"echo >> tries; [ $(wc -l < tries) -ge {successful_attempt} ] && wc -l < tries")
    loop = make_loop({"try": counter_node}, "{{ nodes.try.stdout | trim | int }}", count=1)
    return make_workflow({"each": loop}, {"tries": "{{ nodes.each.outputs }}"})


@pytest.mark.parametrize("middle_rerun", ["retained", "deleted"])
def test_retry_uses_rerun_of_rerun(ana, middle_rerun):
    first = run_workflow(ana, make_flaky_workflow(3))
    second = wait_for_execution(ana, ana.rerun(first.execution_id, "each", 0))
    assert wait_for_execution(ana, ana.rerun(second.execution_id, "each", 0)).outputs == {"output": 3}
    if middle_rerun == "deleted":
        ana.delete(second.execution_id)

    assert wait_for_execution(
        ana, ana.retry(first.execution_id, confirm_unknown=middle_rerun == "deleted")
    ).outputs == {"tries": [3]}


def test_retry_uses_newest_result_and_confirms_deletion(ana):
    first = run_workflow(ana, make_flaky_workflow(1))
    second = wait_for_execution(ana, ana.retry(first.execution_id, from_start=True))
    assert wait_for_execution(ana, ana.rerun(second.execution_id, "each", 0)).outputs == {"output": 3}
    ana.delete(second.execution_id)

    with pytest.raises(WakelineError, match=f"done again: {second.execution_id}"):
        ana.retry(first.execution_id)
    assert wait_for_execution(ana, ana.retry(first.execution_id, confirm_unknown=True)).outputs == {"tries": [3]}


def test_retry_after_expired_rerun_needs_confirmation(serve):
    """A resend of the confirmed request still returns its execution."""
    ana, trace_id = serve(format_table("workspaces.default", keep_completed="1ms")).ana, make_unique_text()
    first = run_workflow(ana, make_flaky_workflow(2))
    rerun = wait_for_execution(ana, ana.rerun(first.execution_id, "each", 0))
    wait_until(lambda: ana.trace(rerun.execution_id).trace_status == "expired")

    with pytest.raises(WakelineError, match=f"done again: {rerun.execution_id}"):
        ana.retry(first.execution_id)
    path = f"/executions/{first.execution_id}/retry"
    sent = ana.http.post(path, json={"traceId": trace_id, "confirmUnknown": True}).json()
    assert wait_until(lambda: ana.execution(trace_id).outputs) == {"tries": [3]}
    assert ana.http.post(path, json={"traceId": trace_id}).json()["executionId"] == sent["executionId"]


@pytest.mark.parametrize("verdict", ["approved", "rejected"])
def test_deleted_source_matters_only_after_incomplete_retry(ana, verdict):
    first = decide_and_wait(ana, ana.run(make_workflow({"one": make_set(1), "gate": APPROVAL_NODE})), "rejected")
    second = decide_and_wait(ana, ana.retry(first.execution_id), verdict)
    ana.delete(first.execution_id)

    if verdict == "approved":
        assert wait_for_execution(ana, ana.retry(second.execution_id)).status == "completed"
    else:
        with pytest.raises(WakelineError, match="may be done again"):
            ana.retry(second.execution_id)


def test_retry_export_includes_or_explains_reused_archives(ana):
    first = run_workflow(ana, make_workflow({"ask": make_agent("Hello")}))
    retry, ref = wait_for_execution(ana, ana.retry(first.execution_id)), first.nodes["ask"].output["archive_ref"]
    assert [archive["archive_ref"] for archive in json.loads(ana.export(retry.execution_id))["archives"]] == [ref]

    ana.delete(first.execution_id)
    assert json.loads(ana.export(retry.execution_id))["unavailableArchives"] == {ref: "archive_not_found"}


def test_retry_keeps_strict_policy_of_turn(serve, model):
    server = serve(format_profile("test", model, redaction="strict"))
    first = server.ana.run_turn(prompt := make_unique_text("private"))
    server.configure(format_profile("test", model))
    ana = server.restart().ana

    assert ana.wait(ana.retry(first.trace_id).trace_id).reply.content == f"echo: {prompt}"
    assert prompt.encode() not in server.read_stored_bytes()
