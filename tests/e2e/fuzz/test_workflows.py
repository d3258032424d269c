"""Definitions and expressions."""

import json
from pathlib import Path

import msgspec
from hypothesis import example, given
from hypothesis import strategies as st

from tests.e2e.fuzz.checks import assert_readable, check_accepted
from tests.e2e.fuzz.mutation import (
    build_fuzz_settings,
    draw_mutation,
    draw_splice,
    edge_texts,
    edge_values,
    iterate_slots,
)
from tests.support.server import PROVIDER_KEY
from tests.workflows.support import make_loop, make_set, make_workflow
from wakeline.core.errors import ExecutionFailed, InvalidInputError
from wakeline.workflows.definition.document import parse_document
from wakeline.workflows.definition.loading import load_workflow
from wakeline.workflows.expressions.fields import CompiledField
from wakeline.workflows.expressions.metering import ExpressionError

TEXTS = [path.read_text() for path in sorted((Path(__file__).parents[3] / "examples").glob("*.yaml"))]
INPUTS = {"text": "a é", "n": 3, "rows": [{"n": 1, "tag": "x"}, {"n": 2.5}], "null": None, "big": 2**63, "empty": []}
INERT = make_workflow(
    {
        "first": make_set({"said": "{{ inputs.text }}", "key": PROVIDER_KEY}, timeout="5s"),
        "each": make_loop(
            {"a": make_set("{{ item.n }}")}, "{{ nodes.a.value }}", for_each="{{ inputs.rows }}", concurrency=2
        ),
        "again": make_loop({"b": make_set("{{ index }}")}, until="index > 0", max_iterations=3, on_error="continue"),
        "last": make_set("{{ nodes.each.outputs }}", needs=["first"], **{"if": "inputs.n > 1"}),
    },
    {"all": "{{ nodes.last.value }}"},
    **INPUTS,
)

FILTERS = """abs attr batch bool capitalize chain count default dictsort escape first float format fromjson
groupby indent int items join last length lines list lower map max min pprint reject rejectattr replace reverse round
safe select selectattr slice sort split string sum title tojson trim unique upper urlencode zip"""
TESTS = "defined none odd even number string mapping divisibleby(0) startingwith('a') in([1]) sameas(1)"
OPERATORS = "+ - * / // % ** ~ == < in and or"
atoms = st.sampled_from(
    [
        *(f"inputs.{name}" for name in INPUTS),
        *("inputs", "nothing", "0", "-1", "2", "1e308", "0.0", "99999999999", str(2**63), str(2**127 - 1), "none"),
        *(
            "true",
            "''",
            "'n'",
            "'%9999999999s'",
            "'\\ud800'",
            "'\\u0000'",
            "'[1e999]'",
            "[]",
            "{}",
            "range",
            "range(3)",
        ),
    ]
)


def _compound(inner):
    def form(template, *words):
        return st.builds(template.format, inner, inner, inner, *(st.sampled_from(item.split()) for item in words))

    shapes = "{0}[{1}] {0}[{1}:{2}] {0}[::{1}] [{0},{1}] ({0},{1}) {{{0}:{1}}} (-{0}) range({0},{1},{2}) dict(a={0})"
    return st.one_of(
        form("({0} | {3})", FILTERS),
        form("({0} | {3}({1}))", FILTERS),
        form("({0} | {3}({1}, {2}))", FILTERS),
        form("({0} {3} {1})", OPERATORS),
        form("({0} is {3})", TESTS),
        form("({0} if {1} else {2})"),
        st.sampled_from(shapes.split()).flatmap(form),
    )


expressions = st.recursive(atoms, _compound, max_leaves=6)
_TAGS = [
    "{{{{ {0} }}}}",
    "a{{{{ {0} }}}}",
    "{{% for x in {0} %}}{{{{ x }}}}{{{{ loop }}}}{{% endfor %}}",
    "{{% if {0} %}}a{{% endif %}}",
]
templates = st.builds(str.format, st.sampled_from(_TAGS), expressions)
yaml_fragments = edge_texts | st.sampled_from(
    [
        *("&a ", "*a", "<<: ", "? ", "- ", ": ", "\t", "\r", "\x85", "---\n", "%YAML 1.1\n---\n", "|", ">9", "#", '"'),
        *(f": !!{tag} " for tag in ("int", "float", "bool", "binary", "set", "timestamp", "omap", "null", "x")),
        *(
            f"\nx: {text}\n"
            for text in ("0x", "0o8", "1_", "._", ".inf", "2020-13-45", "=", '"\\U99999999"', "{[a]: 1}")
        ),
        *("{{", "}}", "{%", "%}", "{#", "[", "(", "|"),
    ]
)


def replace_surrogates(text):
    """Replaces unpaired surrogates, which no request can contain."""
    return text.encode(errors="replace").decode()


documents = st.sampled_from([INERT, *(parse_document(text)[0] for text in TEXTS)]).flatmap(
    lambda sample: draw_mutation(sample, edge_values | templates)
)
texts = st.sampled_from(TEXTS).flatmap(lambda text: draw_splice(text, yaml_fragments)).map(replace_surrogates)


@build_fuzz_settings(150)
@example('name: "\\U99999999"')
@given(documents | documents.map(json.dumps) | texts)
def test_definition_loads_or_reports_cause(definition):
    try:
        assert load_workflow(definition).nodes
    except InvalidInputError as error:
        assert error.code == "invalid_definition" and all(item["message"] for item in error.details["problems"])
        assert error.message.encode()


@build_fuzz_settings(300)
@given(
    templates | templates.flatmap(lambda text: draw_splice(text, yaml_fragments)).map(replace_surrogates),
    st.sampled_from(["data", "text", "url", "condition"]),
)
def test_expression_returns_json_or_reports_cause(source, form):
    try:
        result = CompiledField(source, form)({"inputs": INPUTS})
    except (ExpressionError, ExecutionFailed) as error:
        assert str(error).encode()
    else:
        assert msgspec.json.decode(msgspec.json.encode(result)) == result


def is_inert(definition):
    """Nothing that is run here may start a command or reach a host."""
    types = [container[key] for container, key in iterate_slots(definition) if key == "type"]
    return not any(kind in ("shell", "http", "tool", "agent", "subflow") for kind in types)


@build_fuzz_settings(25)
@given(definition=draw_mutation(INERT, edge_values | templates, max_mutations=2).filter(is_inert))
def test_accepted_workflow_ends_and_is_readable(target, definition):
    body, headers = json.dumps({"definition": definition}), {"Content-Type": "application/json"}
    stored = target.ana.http.put("/workflows/fuzzed", content=body, headers=headers)
    assert not check_accepted(stored) or check_accepted(target.ana.http.get("/workflows"))
    if check_accepted(response := target.ana.http.post("/executions", content=body, headers=headers)):
        ended = target.ana.execution(response.json()["executionId"], wait=60)
        assert ended.status == "completed" or ended.error.code != "internal_error"
        assert_readable(target.ana, ended.execution_id)
