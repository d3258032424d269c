"""Runs the examples of docs/contributing/extending.md against the interfaces that they implement."""

import asyncio
from types import SimpleNamespace
from typing import get_args
from unittest.mock import create_autospec

from tests.e2e.docs.pages import list_blocks
from wakeline.core.events import SpanRole
from wakeline.ingest.otlp.conventions.base import Field
from wakeline.tools.base import TypedTool
from wakeline.workflows.nodes.execution import NodeTry


def load_example(anchor):
    [block] = [block for block in list_blocks("python") if block.section == f"docs/contributing/extending.md#{anchor}"]
    namespace = {"__name__": __name__}
    exec(block.text, namespace)
    return SimpleNamespace(**namespace)


def test_node_example_returns_declared_outputs():
    node_class = load_example("add-a-node-type").DelayNode
    node = node_class.model_validate({"type": "delay", "duration": "1ms", "message": "Hi, {{ inputs.name }}"})
    node_try = create_autospec(NodeTry, instance=True)
    node_try.inputs = node.resolve_inputs({"inputs": {"name": "Ana"}})
    asyncio.run(node.execute(node_try))
    node_try.prepare_output.assert_awaited_once_with(dict.fromkeys(node.output_names, "Hi, Ana"))


def test_tool_example_returns_results_and_errors():
    example = load_example("add-a-tool")
    tool = TypedTool(example.GET_TIME, "read", example.get_time, None)
    assert asyncio.run(tool.run({})).content.endswith("+00:00")
    assert asyncio.run(tool.run({"time_zone": "Mars/Olympus"})).failed


def test_convention_example_uses_known_names():
    convention = load_example("add-a-trace-convention").CONVENTION
    assert set(convention.attributes) <= set(get_args(Field))
    assert set(convention.roles.values()) <= set(get_args(SpanRole))
