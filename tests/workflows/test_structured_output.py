"""An agent node's `output_schema`."""

import pytest

from tests.support.model import respond_in_order, say
from tests.support.server import make_unique_text
from tests.workflows.support import make_agent, make_workflow, run_workflow
from wakeline.workflows.nodes.agent import parse_answer

SCHEMA = {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}}


def test_schema_is_enforced_without_tools_and_in_corrections(ana, model):
    """The model cannot call tools under a schema."""
    prompts = {"with_tools": make_unique_text(), "without_tools": make_unique_text()}
    model.on(prompts["with_tools"], respond_in_order(say("One."), say('{"n": 1}')), anywhere=True)
    model.on(prompts["without_tools"], say('{"n": 2}'))
    nodes = {
        "with_tools": make_agent(prompts["with_tools"], output_schema=SCHEMA),
        "without_tools": make_agent(prompts["without_tools"], output_schema=SCHEMA, tools=[]),
    }
    result = run_workflow(ana, make_workflow(nodes))

    assert [result.nodes[name].output["json"] for name in nodes] == [{"n": 1}, {"n": 2}]
    requests = {
        name: [
            (bool(request.tools), "response_format" in request.body)
            for request in model.requests
            if prompt in request.text
        ]
        for name, prompt in prompts.items()
    }
    assert requests == {"with_tools": [(True, False), (False, True)], "without_tools": [(False, True)]}


@pytest.mark.parametrize("text", ['{"a": "```"}', 'Here:\n```json\n{"a": "```"}\n```\nDone.'])
def test_answer_may_be_fenced(text):
    assert parse_answer(text, {"required": ["a"]}) == {"a": "```"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [("yes", "not JSON"), ("{}", "'a' is a required"), ("```\n1\n```\n```\n2\n```", "several code blocks")],
)
def test_invalid_answer_reports_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_answer(text, {"required": ["a"]})


def test_multiple_of_uses_decimal_arithmetic():
    cents = {"items": {"multipleOf": 0.01}}
    assert parse_answer('[19.99, 0.07, -4.35, 3, 1e300, "n/a"]', cents)[0] == 19.99
    with pytest.raises(ValueError, match="is not a multiple"):
        parse_answer("[19.995]", cents)
