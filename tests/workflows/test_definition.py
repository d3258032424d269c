import json
import re
from pathlib import Path

import jsonschema
import pytest

from wakeline.core.errors import ExecutionFailed, InvalidInputError, TooLargeError
from wakeline.workflows.definition.document import parse_document
from wakeline.workflows.definition.loading import get_json_schema, load_workflow
from wakeline.workflows.nodes.registry import NODE_CLASSES

ROOT = Path(__file__).parents[2]
SET = "{type: set, value: 1}"


def get_load_error(definition):
    with pytest.raises(InvalidInputError) as raised:
        load_workflow(definition)
    assert raised.value.code == "invalid_definition"
    return raised.value


def make_chain(length):
    nodes = {f"n{index}": {"type": "set", "value": f"{{{{ nodes.n{index - 1}.value }}}}"} for index in range(length)}
    return {"nodes": nodes | {"n0": {"type": "set", "value": 0}}}


def test_published_schema_is_current():
    """It also accepts the examples and the definitions in the docs."""
    assert json.loads((ROOT / "docs" / "workflow.schema.json").read_text()) == get_json_schema()
    texts = [path.read_text() for path in (ROOT / "examples").glob("*.yaml")]
    texts += re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "reference" / "workflows.md").read_text(), re.DOTALL)
    assert len(texts) >= 4
    for text in texts:
        jsonschema.validate(parse_document(text)[0], get_json_schema())
        assert load_workflow(text).nodes


@pytest.mark.parametrize("node_class", NODE_CLASSES.values())
def test_node_description_lists_its_outputs(node_class):
    description = get_json_schema()["$defs"][node_class.__name__]["description"]
    assert description.endswith(f"Its output is {{{', '.join(node_class.output_names)}}}.")


def test_loop_inherits_outer_needs_of_its_body():
    workflow = load_workflow("""
        nodes:
          a: {type: set, value: 1}
          b: {type: set, value: 2}
          each:
            type: loop
            count: 2
            nodes:
              first: {type: shell, run: env, env: {A: "{{ nodes.a }}", KEY: "k {{ secrets.KEY }}"}, timeout: 2s}
              again:
                type: loop
                until: nodes.last.value > item
                nodes:
                  last: {type: set, needs: [b], if: nodes.first.stdout, value: "{{ previous }}"}
    """)
    assert {path: node.sibling_dependencies for path, node in workflow.walk_nodes()} == {
        "a": (),
        "b": (),
        "each": ("a", "b"),
        "each.first": (),
        "each.again": ("first",),
        "each.again.last": (),
    }
    loop = workflow.nodes["each"]
    scope = {"nodes": {"a": {"value": 1}, "first": {"stdout": ""}}, "secrets": {"KEY": "x"}}
    assert (workflow.secrets, loop.nodes["first"].timeout) == ({"KEY"}, 2000)
    assert loop.resolve_inputs(scope) == {"items": [0, 1]}
    assert loop.nodes["first"].resolve_inputs(scope) == {
        "run": "env",
        "env": {"A": '{"value": 1}', "KEY": "k x"},
        "stdin": None,
    }
    assert loop.resolve_output(scope) == {"first": {"stdout": ""}}
    assert not loop.nodes["again"].nodes["last"].should_run(scope)


def test_count_accepts_integral_float():
    loop = load_workflow("""
        inputs: {n: {type: integer}}
        nodes: {each: {type: loop, count: "{{ inputs.n }}", nodes: {a: {type: set, value: 1}}}}
    """).nodes["each"]
    assert loop.resolve_inputs({"inputs": {"n": 2.0}}) == {"items": [0, 1]}


def test_yaml_is_version_1_2():
    workflow = load_workflow("""
        nodes:
          a: &base {type: set, retries: 2, value: [no, 2024-01-02, 12:30, 1e3, ~, "1", {1: true}]}
          b: {<<: *base, retries: 3}
    """)
    assert workflow.nodes["b"].retries == 3
    assert workflow.nodes["b"].resolve_inputs({}) == {
        "value": ["no", "2024-01-02", "12:30", 1000, None, "1", {"1": True}]
    }


def test_verbatim_fields_keep_their_text():
    nodes = load_workflow("""
        nodes:
          run: {type: shell, run: cat, env: {PYTHON: 3.10, MODE: 0644, DEBUG: True, EMPTY: }, stdin: 1e3}
          get: {type: http, url: "http://host", headers: {Version: 2.0}, json: {env: {price: 3.10}}}
    """).nodes
    env = {"PYTHON": "3.10", "MODE": "0644", "DEBUG": "True", "EMPTY": ""}
    assert nodes["run"].resolve_inputs({}) == {"run": "cat", "env": env, "stdin": "1e3"}
    request = nodes["get"].resolve_inputs({})
    assert (request["headers"], request["json"]) == ({"Version": "2.0"}, {"env": {"price": 3.1}})


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("{type: sett}", "did you mean set"),
        ("{type: set, value: [02134]}", "would lose its zeros"),
        ("{value: 1}", "needs a type"),
        ("{type: set}", "value: is required"),
        ("{type: set, value: 1, retry: 2}", "did you mean retries"),
        ("{type: set, value: 1, value: 2}", "given twice"),
        ("{type: set, value: .nan}", "JSON cannot hold"),
        ("{type: set, value: !!binary aGk=}", "not supported"),
        ("{type: set, value: {{ inputs.name }}}", "needs quotes"),
        ("{type: set, value: ]}", "not valid YAML"),
        ("{type: set, value: &a [*a]}", "names no anchor"),
        ("{type: set, value: 1, timeout: 30}", "not a duration"),
        ("{type: set, value: 1, needs: [frist]}", "did you mean first"),
        ("{type: set, value: 1, needs: [it]}", "it → it"),
        ("{type: set, value: '{{ inputs.nmae }}'}", "did you mean name"),
        ("{type: set, value: '{{ first.value }}'}", "did you mean nodes.first"),
        ("{type: set, value: '{{ nodes.first.text }}'}", "choose from value"),
        ("{type: set, value: '{{ nodes[inputs.name] }}'}", "name one node"),
        ("{type: set, value: '{{ item }}'}", "only in the body"),
        ("{type: set, value: '{{ secrets.KEY }}'}", "secrets work only"),
        ("{type: set, value: 1, if: '{{ 1 }} == 2'}", "one expression"),
        ("{type: set, value: 1, if: }", "if: is empty"),
        ("{type: set, value: [{'{{ inputs.name }}': 1}]}", "make the object one expression"),
        ("{type: shell, run: 'cat {{ inputs.name }}'}", "never templated"),
        ("{type: shell, run: env, env: {A: '{{ secrets }}'}}", "name one secret"),
        ("{type: shell, run: env, env: {A=B: 1}}", "environment variable"),
        ("{type: agent, prompt: hi, profile: '{{ nodes.first.value }}'}", "only on inputs"),
        ("{type: agent, prompt: hi, profile: p, output_schema: {type: text}}", "not a JSON Schema"),
        ("{type: agent, prompt: hi, profile: p, output_schema: {requierd: [a]}}", "did you mean required"),
        ("{type: agent, prompt: hi, profile: p, output_schema: {$ref: 'http://127.0.0.1:9/s'}}", "into this schema"),
        ("{type: agent, prompt: hi, profile: p, output_schema: {pattern: '('}}", "regular expression"),
        ("{type: subflow, workflow: '{{ inputs.name }}'}", "cannot be an expression"),
        (f"{{type: loop, nodes: {{a: {SET}}}}}", "exactly one of"),
        (f"{{type: loop, for_each: inputs.name, nodes: {{a: {SET}}}}}", "in braces"),
        (f"{{type: loop, while: nodes.a.value, nodes: {{a: {SET}}}}}", "only inside its loop"),
        (f"{{type: loop, count: 1, nodes: {{first: {SET}}}}}", "same id"),
        (f"{{type: loop, count: 1, nodes: {{a.b: {SET}}}}}", "is not a name"),
        ("{type: loop, count: 1, nodes: {a: {type: set, vlaue: 1}}}", "did you mean value"),
        pytest.param("{type: set, value: " + "[" * 10_000 + "}", "limit of 64", id="deep"),
    ],
)
def test_invalid_node_reports_line_and_cause(node, cause):
    error = get_load_error(f"inputs: {{name: {{type: string}}}}\nnodes:\n  first: {SET}\n  it: {node}\n")
    problem = error.details["problems"][0]
    assert (problem["node"].partition(".")[0], problem["line"]) == ("it", 4)
    assert cause in error.message
    assert "line 4" in error.message


@pytest.mark.parametrize("text", ["", "[]", "words", "nodes: {}", "a: 1\n---\nb: 2", "\0", "%YAML 9.9\n---\na: 1"])
def test_invalid_document_is_rejected(text):
    assert get_load_error(text).details["problems"][0]["node"] is None


def test_alias_bomb_is_rejected():
    levels = "".join(f"l{index + 1}: &l{index + 1} [{f'*l{index}, ' * 9}]\n" for index in range(20))
    assert "aliases expand" in get_load_error(f"l0: &l0 x\n{levels}").message


def test_json_errors_report_lines():
    text = json.dumps({"nodes": {"a": {"type": "set", "value": "😀 {{ nodes.b }}"}}}, indent="\t")
    assert get_load_error(text).details["problems"][0]["line"] == 5


def test_node_limit_and_long_cycle():
    assert load_workflow(make_chain(10_000)).nodes["n9999"].sibling_dependencies == ("n9998",)
    with pytest.raises(TooLargeError, match="10,000 nodes"):
        load_workflow(make_chain(10_001))
    cycle = make_chain(2_000)
    cycle["nodes"]["n0"]["needs"] = ["n1999"]
    assert "a cycle" in get_load_error(cycle).message


@pytest.mark.parametrize(("items", "cause"), [("abc", "must be a list, and is text"), ([0] * 100_001, "100,000")])
def test_runtime_error_names_field_and_line(items, cause):
    text = "inputs: {x: {}}\nnodes:\n  each:\n    type: loop\n    for_each: '{{ inputs.x }}'\n"
    loop = load_workflow(f"{text}    nodes: {{a: {SET}}}").nodes["each"]
    with pytest.raises(ExecutionFailed, match=f"for_each, line 5: .*{cause}"):
        loop.resolve_inputs({"inputs": {"x": items}})
