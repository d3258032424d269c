import copy
from collections import ChainMap

import pytest

from wakeline.core.errors import ExecutionFailed
from wakeline.workflows.expressions.fields import CompiledField

DATA = {"items": [1, 2], "keys": "k", "empty": {}, "null": None, "rows": [{"n": 1, "tag": "é"}, {"n": 2}]}
DATA["codes"] = {"404": "gone"}
SCOPE = {"inputs": DATA, "nodes": ChainMap({"a-b": {"value": 3}}), "item": "{{ 7*7 }} $(touch x)", "index": 0}
LARGE = {"inputs": {"text": "x" * 1_000_000, "list": list(range(100_000))}}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ inputs.items }}\n", [1, 2]),
        ("{{ inputs.items + [3] }}", [1, 2, 3]),
        ("{{ inputs.items[-1] * 2 * -inputs.items[0] + 1 }}", -3),
        ("{{ 2 * inputs.items | length ** 2 }}", 8),
        ("{{ 1.5e+1 }}", 15),
        ("{{ inputs.items[1:] }}", [2]),
        ("{{ inputs['ke' ~ 'ys'] }}", "k"),
        ("{{ nodes['a-b'].value > 2 and not index }}", True),
        ("{{ inputs.null }}", None),
        ("{{ inputs.null | default(1) }}", None),
        ("{{ nodes.skipped.text | default('none') }}", "none"),
        ("{{ nodes.skipped is not defined }}", True),
        ("{{ inputs.empty.get is defined or inputs.empty['ke' ~ 'ys'] is defined }}", False),
        ("{{ 'tag' in inputs.rows[1] }}", False),
        ("{{ 'items' in inputs.empty or inputs.empty is not mapping }}", False),
        ("{{ [] | first | default(1) + inputs.rows[index].n + inputs.items[index] * 2 }}", 4),
        ("{{ inputs.rows | map(attribute='tag') | map('default', '') }}", ["é", ""]),
        ("{{ 2 in inputs.items }}", True),
        ("{{ 1 < index + 2 <= 2 and not 3 > 2 > 2 and 4 not in inputs.items }}", True),
        ("{{ {'a': 1 + 1 >= 2, 'b': inputs.items[0 + 1:] + [2 is not in [1] == true]} }}", {"a": True, "b": [2, True]}),
        ("{{ ['n/a' == 5, '9' == '09', '2020-01-02' > '2020-01-01', '007' < '010'] }}", [False, False, True, True]),
        ("{{ ['INV-' + '4411', '-' * 2, '0' or 'none'] }}", ["INV-4411", "--", "0"]),
        ("{{ ['b', 'A', 'C'] | sort + ['9', '10'] | map('int') | sort(true) }}", ["A", "b", "C", 10, 9]),
        ("{{ [[1, 'b'], [1, 'a'], [0, 'c']] | sort(attribute='0, 1') | map('last') | join }}", "cab"),
        ("{{ [] | max | default(0) + inputs.rows | selectattr('n', '>', 1) | length }}", 1),
        ("{{ 1 if inputs.empty else 2 }}", 2),
        ("{{ inputs.rows[1] == {'n': 2} }}", True),
        ("{{ inputs.items is sequence and inputs.empty is mapping }}", True),
        ("{{ {'a': {'b': inputs.items}}}}", {"a": {"b": [1, 2]}}),
        ("{{ inputs.rows | map(attribute='n') | sum }}", 3),
        ("{{ inputs.rows | selectattr('tag', 'defined') }}", [{"n": 1, "tag": "é"}]),
        ("{{ inputs.rows | sort(attribute='n', reverse=true) | first }}", {"n": 2}),
        ("{{ inputs.rows | groupby('n') | map('first') }}", [1, 2]),
        ("{{ inputs.rows[1] | items }}", [["n", 2]]),
        ("{{ inputs.items | zip(['a', 'b']) }}", [[1, "a"], [2, "b"]]),
        ("{{ range(3) | batch(2) }}", [[0, 1], [2]]),
        ("{{ ('{\"a\": [1]}' | fromjson).a }}", [1]),
        ("{{ inputs.rows[0] | tojson }}", '{"n": 1, "tag": "é"}'),
        ("{{ item }}", "{{ 7*7 }} $(touch x)"),
        ("<{{ item | trim }}>", "<{{ 7*7 }} $(touch x)>"),
        ("{{ inputs.rows[0] }} {{ inputs.null }}", '{"n": 1, "tag": "é"} null'),
        ("{{ [true, 'a'] }}!", '[true, "a"]!'),
        ("{{ 'x' ~ [none] ~ true ~ 2 * 3 }}", "x[null]true6"),
        ("{{ [none, 'a', [1]] | join('-') }}", "null-a-[1]"),
        ("{% for r in inputs.rows if r.n > 0 %}{{ loop.index }}{{ r.tag | default('-') }}{% endfor %}", "1é2-"),
        ("{% for k, v in inputs.rows[1] | items %}{{ k }}={{ v }}{% endfor %}\n", "n=2\n"),
        ("{% if index %}a{% elif item %} b {%- else %}c{% endif %}", " b"),
        ("{% raw %}{{ x }}{% endraw %} {# kept #} {{ '}}' }}", "{{ x }} {# kept #} }}"),
        ({"a": ["{{ index }}", 1]}, {"a": [0, 1]}),
        ("{{ {inputs.keys: 1} }}", {"k": 1}),
        ("{{ inputs.rows | map(attribute='tag') | select('defined') | map('upper') }}", ["É"]),
        ("{{ inputs.rows | selectattr('n', 'eq', inputs.empty[item] | default(2)) }}", [{"n": 2}]),
        ("{{ inputs.codes[404] }}", "gone"),
        ("{{ [inputs.codes[400 + 4] | default(0), 404 in inputs.codes, {1: 'a'}['1']] }}", ["gone", True, "a"]),
        (
            "{{ [true | trim, 12 | replace(1, false), inputs.null | default('a', true) | upper] }}",
            ["true", "false2", "A"],
        ),
        ("{{ '%s %s %.1f' | format(true, [none], 2) ~ '%(a)s' | format({'a': false}) }}", "true [null] 2.0false"),
        ("{{ ['aB3', 'Ab3', 'aB3', 1, true, [1], [1]] | unique }}", ["aB3", "Ab3", 1, True, [1]]),
        ("{{ [['aB'], ['Ab']] | unique(attribute='0', case_sensitive=false) }}", [["aB"]]),
        ("{{ ['b', 'a', 'A', 'a'] | zip(range(4)) | groupby('0') | map('first') }}", ["a", "A", "b"]),
        ("{{ [['a'], ['A']] | groupby('0', case_sensitive=false) }}", [["a", [["a"], ["A"]]]]),
    ],
)
def test_expression_evaluates_to_expected_value(source, expected):
    before = copy.deepcopy(DATA)
    value = CompiledField(source)(SCOPE)
    assert (value, type(value)) == (expected, type(expected))
    assert before == DATA


@pytest.mark.parametrize(
    "expression",
    [
        "inputs.nope",
        "[inputs.nope]",
        "{'a': [item.name]}",
        "inputs.items[5]",
        "inputs.empty.keys",
        "inputs.items.append",
        "inputs.__class__",
        "(inputs.items).append",
        "(inputs.empty)._data",
        "nodes.maps",
        "inputs.rows | map(attribute='tag') | list",
        "[inputs.empty[item]]",
        "[] | first",
        "[[] | first]",
        "[(item | trim).name]",
        "{'a': ('x' | split(','))[3]}",
        "inputs.empty['it' ~ 'ems']",
        "[1] | join(inputs.nope)",
        "[] | first | tojson",
        "['a'] | map(attribute='x')",
        "[[] | first()]",
        "inputs.rows | selectattr('tag', 'defined') | rejectattr('N', 'eq', 1) | map(attribute='n') | sum",
        "inputs.rows | selectattr('N', 'eq', 1) | map(attribute='n') | first | default(0)",
        "inputs.rows | map(attribute='N') | first | default(0)",
        "inputs.rows | map(attribute='N') | length + inputs.empty[item] | default(0)",
        "inputs.rows | selectattr(inputs.keys, 'in', [1])",
        "inputs.rows | groupby('N') | default([])",
        "inputs.rows | unique(attribute='N') | default([])",
        "[inputs.rows] | map('selectattr', 'N') | default([])",
        "[{'n': 1}] | rejectattr('N')",
    ],
)
@pytest.mark.parametrize("template", ["{{ %s }}", "text {{ %s }}"])
def test_undefined_value_always_fails(template, expression):
    with pytest.raises(ExecutionFailed, match="undefined") as raised:
        CompiledField(template % expression)(SCOPE)
    assert raised.value.code == "expression_error"


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**10 }}",
        "{{ range(10**10) }}",
        "{{ [inputs.text] * 100000 }}",
        "{{ (100000 * [inputs.text]) | join }}",
        "{{ inputs.list | join(inputs.text) }}",
        "{{ inputs.text | replace('x', inputs.text) }}",
        "{{ inputs.list | tojson(indent=10**9) }}",
        "{{ inputs.list | map('round', -9) | map('default', [inputs.text], true) }}",
        "{{ inputs.list | map('string') | map('zip', [inputs.text]) }}",
        "{{ ({'in': [inputs.text]}).in * 100000 }}",
        "{{ ('a' * 10**7) | list }}",
        "{{ 'nan' | float }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in inputs.list %}{{ inputs.text }}{% endfor %}",
        "{% for s in [inputs.text] %}" + "{% for s in [s ~ s] %}" * 40 + "{% endfor %}" * 41,
        "{% for s in [inputs.list] %}" + "{% for s in [[s, s]] %}" * 40 + "{{ s }}" + "{% endfor %}" * 41,
        "{% for s in [[inputs.text]] %}" + "{% for s in [s + s] %}" * 40 + "{{ s }}" + "{% endfor %}" * 41,
        "{{ inputs.text }}" * 1_000,
        ["{{ inputs.list }}"] * 1_000,
    ],
    ids=lambda source: str(source)[:60],
)
def test_excessive_work_fails(source):
    with pytest.raises(ExecutionFailed) as raised:
        CompiledField(source)(LARGE)
    assert raised.value.code == "expression_error"


@pytest.mark.parametrize(
    "expression",
    [
        *("inputs.few > 100", "100 <= inputs.few", "inputs.few > inputs.many", "inputs.few is gt 100"),
        *("inputs.few == 9", "9 != inputs.few", "inputs.few in [9]", "9 not in [inputs.few]"),
        *("inputs.few + inputs.many", "inputs.few * 2", "[inputs.few, inputs.many] | max"),
        *("[inputs.few, inputs.many] | sort", "[inputs] | selectattr('few', 'gt', 100)", "none < 5"),
        *("inputs.flag == false", "not inputs.flag", "inputs.flag and true", "inputs.flag | bool", "inputs.flag"),
        "1 if inputs.flag else 2",
    ],
)
def test_text_is_never_coerced_to_number_or_boolean(expression):
    with pytest.raises(ExecutionFailed, match=r"`\| int`|compare it|cannot be ordered") as raised:
        CompiledField(expression, "condition")({"inputs": {"few": "9", "many": "5000\n", "flag": "false"}})
    assert raised.value.code == "expression_error"


@pytest.mark.parametrize(
    "call",
    [
        *("trim", "upper", "lower", "title", "capitalize", "escape", "indent(2)", "replace('a', 'b')", "fromjson"),
        *("sum", "list", "select", "reject", "map('int')", "selectattr('a', 'defined')", "rejectattr('a')"),
        *("unique", "groupby('a')", "zip([1])", "max"),
    ],
)
def test_filters_reject_null(call):
    name, _, arguments = call.removesuffix(")").partition("(")
    mapped = [] if name == "map" else [f"[inputs.null] | map('{name}', {arguments})"]
    for expression in (f"inputs.null | {call}", *mapped):
        with pytest.raises(ExecutionFailed, match=f"{name} needs .*, and got null"):
            CompiledField("{{ " + expression + " }}")(SCOPE)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for x in inputs.null %}{% endfor %}", "got null"),
        ("{{ inputs.null[:2] }}", "got null"),
        ("{{ [1] | zip(none) }}", "got null"),
        ("{{ 'a' | replace('a', none) }}", "got null"),
        ("{{ none is startingwith('N') }}", "got null"),
        ("{{ [true] | upper }}", "got a list"),
        ("{{ inputs.empty | trim }}", "got an object"),
        ("{{ inputs.items[index | string] | default(0) }}", "index is a number"),
    ],
)
def test_wrong_type_is_rejected(source, cause):
    with pytest.raises(ExecutionFailed, match=cause):
        CompiledField(source)(SCOPE)


def test_number_filters_accept_only_numbers_and_whitespace():
    assert CompiledField("{{ [inputs.n | int, inputs.n | float] }}")({"inputs": {"n": " 4.5\n"}}) == [4, 4.5]
    for expression in ("' ' | float", "'4 2' | int", "'1.0e999' | int", "[1] | int", "none | float"):
        with pytest.raises(ExecutionFailed, match="needs a finite number") as raised:
            CompiledField("{{ " + expression + " }}")({})
        assert raised.value.code == "expression_error"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ 1 + }}", "syntax error"),
        ("{{ 1 < }}", "syntax error"),
        ("{{ 1 not 2 }}", "syntax error"),
        ("{{ item", "not closed"),
        ("{{ item) + (1 }}", "not closed"),
        ("{% if item %}", "syntax error"),
        ("{{ item | lenght }}", "did you mean length"),
        ("{{ item is definde }}", "did you mean defined"),
        ("{{ inputs.items.append(3) }}", "no methods"),
        ("{{ [1 if item] }}", "needs an `else`"),
        ("{{ item | map('map', 'd', 1) }}", "another filter"),
        ("{{ range(*item) }}", "unpacked"),
        ("{{ debug() }}", "unknown function"),
        ("{% set a = 1 %}", "set node"),
        ("{{ secrets.A | upper }}", "stands alone"),
        ("{% if secrets.A %}{% endif %}", "stands alone"),
        pytest.param("{{ " + "1+" * 100_000 + "1 }}", "over the limit", id="long chain"),
        pytest.param("{% if 0 %}" + "{% elif 0 %}" * 1_000 + "{% endif %}", "over the limit", id="long elif"),
    ],
)
def test_unsupported_syntax_fails_at_compilation(source, cause):
    with pytest.raises(ValueError, match=cause):
        CompiledField(source)


def test_large_data_is_shared_and_processed():
    assert CompiledField("{{ inputs.list }}")(LARGE) is LARGE["inputs"]["list"]
    assert CompiledField("{{ inputs.list | select('odd') | list | length }}")(LARGE) == 50_000
    assert CompiledField("{% for n in inputs.list[:10000] %}{{ n }},{% endfor %}")(LARGE).endswith(",9999,")


@pytest.mark.parametrize("tail", ["", "{{ '' | safe }}"])
def test_url_values_are_percent_encoded(tail):
    url = CompiledField("{{ inputs.base }}/a/{{ item }}?q={{ item }}" + tail, "url")
    inputs = {"base": "http://host/v1"}
    assert url({"inputs": inputs, "item": "x/y&z#"}) == "http://host/v1/a/x%2Fy%26z%23?q=x%2Fy%26z%23"
    with pytest.raises(ExecutionFailed, match="change the path"):
        url({"inputs": inputs, "item": ".."})
