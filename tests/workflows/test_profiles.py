"""The profiles that a workflow's policy must satisfy."""

import pytest

from tests.support.server import make_unique_text
from tests.workflows.support import make_agent, make_loop, make_set, make_workflow, run_workflow
from wakeline.core.checkpoints import WorkflowPlan
from wakeline.workflows.definition.profiles import find_profiles
from wakeline.workflows.definition.program import Program

USABLE = {"a", "b", "c", "d"}


def make_subflow(name, **inputs):
    return {"type": "subflow", "workflow": name, "inputs": inputs}


SUBFLOWS = {
    "ask": make_workflow({"ask": make_agent("{{ inputs.text }}", "{{ inputs.p | default('d') }}")}, p="a", text=""),
    "pass_on": make_workflow({"on": make_subflow("ask", p="{{ inputs.q | lower }}")}, q="a"),
}


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ({"one": make_subflow("ask")}, {"a"}),
        ({"one": make_subflow("ask", p="b"), "two": make_subflow("ask", p="{{ inputs.choice }}")}, {"b", "c"}),
        ({"one": make_subflow("pass_on", q="B")}, {"b"}),
        ({"one": make_subflow("ask", p="unusable")}, set()),
        ({"each": make_loop({"one": make_subflow("ask", p="b", text="{{ item }}")}, count=2)}, {"b"}),
        ({"each": make_loop({"one": make_subflow("ask", p="{{ item | default('b') }}")}, count=2)}, USABLE),
        ({"pick": make_set("b"), "one": make_subflow("pass_on", q="{{ nodes.pick.value }}")}, USABLE),
        ({"one": make_subflow("ask") | {"inputs": "{{ inputs }}"}}, USABLE),
    ],
)
def test_subflow_profile_is_predicted_from_inputs(nodes, expected):
    subflows = {name: definition for name, definition in SUBFLOWS.items() if name == "ask" or name in str(nodes)}
    plan = WorkflowPlan(make_workflow(nodes, choice=""), subflows, {"choice": "c"})
    assert find_profiles(Program(plan), plan.inputs, USABLE) == expected


def test_subflow_takes_policy_of_its_profile(ana):
    ana.put_workflow(SUBFLOWS["ask"], workflow_id=(name := make_unique_text()))
    for profile, is_visible in (("test", True), ("strict", False)):
        execution = run_workflow(
            ana, make_workflow({"one": make_subflow(name, p=profile, text=(text := make_unique_text()))})
        )
        assert (execution.status, text in ana.export(execution.execution_id)) == ("completed", is_visible)
