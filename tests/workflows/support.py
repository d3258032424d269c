"""Builds workflow definitions, and runs them."""

import pytest

from tests.support.server import wait_until
from wakeline.core.errors import ExecutionFailed

APPROVAL_NODE = {"type": "approval", "message": "Continue?"}


def make_workflow(nodes, outputs=None, **inputs):
    """Declares each of `inputs` with its value as the default."""
    declared = {name: {"default": value} for name, value in inputs.items()}
    return {"name": "test", "inputs": declared, "nodes": nodes, "outputs": outputs or {}}


def make_set(expression, **fields):
    return {"type": "set", "value": expression, **fields}


def make_shell(run, **fields):
    return {"type": "shell", "run": run, **fields}


def make_agent(prompt, profile="test", **fields):
    return {"type": "agent", "profile": profile, "prompt": prompt, **fields}


def make_loop(nodes, output=None, **fields):
    return {"type": "loop", "nodes": nodes, **({"output": output} if output else {}), **fields}


def wait_for_execution(user, accepted):
    return wait_until(
        lambda: (execution := user.execution(accepted.execution_id, wait=30)).terminal_evidence and execution, 150
    )


def run_workflow(user, definition, **options):
    return wait_for_execution(user, user.run(definition, **options))


def get_statuses(execution):
    return {name: node.status for name, node in execution.nodes.items()}


def decide_and_wait(user, accepted, verdict):
    """Decides the execution's only open approval, and returns the finished execution."""
    [request] = user.wait_for_approvals(accepted.execution_id)
    user.decide(accepted.execution_id, request.request_id, verdict)
    return wait_for_execution(user, accepted)


def get_failure(harness, coroutine):
    """Returns the code and the message of the failure that `coroutine` raises."""
    with pytest.raises(ExecutionFailed) as raised:
        harness.run(coroutine)
    return f"{raised.value.code}: {raised.value.message}"
