import pytest

from wakeline.cli import workflow_inputs
from wakeline.core.errors import InvalidInputError
from wakeline.workflows.definition.inputs import validate_inputs
from wakeline.workflows.definition.loading import load_workflow
from wakeline.workflows.tables.reader import read_table

WORKFLOW = load_workflow("""
inputs:
  rows: {type: array, uniqueItems: true, items: {$ref: "#/$defs/row"}, $defs: {row: {required: [id]}}}
  code: {type: string, pattern: "^(a+)+$", default: null}
  limit: {type: integer, default: 5}
nodes: {a: {type: set, value: 1}}
""")
ROWS = [{"id": "007", "note": 'a, "b"\nc'}]


def gather_inputs(*arguments):
    return workflow_inputs.collect_inputs(*arguments, lambda text, name: read_table(text, name, "item.id").items)


def test_defaults_are_filled_in():
    assert validate_inputs(WORKFLOW, {"rows": ROWS}) == {"rows": ROWS, "code": None, "limit": 5}


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({}, "rows is required"),
        ({"rows": [], "limt": 1}, "did you mean limit"),
        ({"rows": [], "limit": "5"}, "limit: '5' is not of type 'integer'"),
        ({"rows": [{"id": 1}, {}]}, r"rows: at \[1\], 'id' is a required"),
        ({"rows": ROWS * 2}, "same item twice"),
        ({"rows": [], "code": "a" * 100 + "!"}, "does not match"),
        ({"rows": [float("nan")]}, "JSON cannot hold"),
        ({"rows": ["\ud800"]}, "surrogate"),
    ],
)
def test_invalid_inputs_are_rejected(inputs, cause):
    with pytest.raises(InvalidInputError, match=cause):
        validate_inputs(WORKFLOW, inputs)


def test_argument_is_typed_and_overrides_file(tmp_path):
    (file := tmp_path / "all.json").write_text('{"rows": [], "limit": 1}')
    assert gather_inputs(WORKFLOW.inputs, ["code=007", "limit=7"], file) == {"rows": [], "code": "007", "limit": 7}
    assert gather_inputs(WORKFLOW.inputs, [f"code=@{file}"], None) == {"code": file.read_text()}
    assert gather_inputs(WORKFLOW.inputs, ["code=@@a=b"], None) == {"code": "@a=b"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'id,note\n007,"a, ""b""\nc"\n'),
        ("A.CSV", '\ufeff\r\nid; note;\r\n007;"a, ""b""\nc";\r\n;;\r\n'),
        ("a.csv", 'sep=,\nid, note\n007, "a, ""b""\nc"\n'),
        ("a.csv", 'sep=:\r\nid:note\n007:"a, ""b""\nc"\n'),
        ("a.tsv", 'id\tnote\n007\t"a, ""b""\nc"'),
        ("a.json", '[{"id": "007", "note": "a, \\"b\\"\\nc"}]'),
        ("a.jsonl", '\r\n{"id": "007", "note": "a, \\"b\\"\\nc"}\r\n'),
    ],
)
def test_file_formats_give_same_rows(tmp_path, name, text):
    (file := tmp_path / name).write_bytes(text.encode())
    assert gather_inputs(WORKFLOW.inputs, [f"rows=@{file}"], None) == {"rows": ROWS}
    assert gather_inputs(WORKFLOW.inputs, [], file) == {"rows": ROWS}


@pytest.mark.parametrize(
    "text", ["sep=;\nItem;Price, EUR\nTea;1,50", 'Item;"Price, EUR"\nTea;1,50', "Item;Price, EUR\nTea;1,50\nBun;2"]
)
def test_comma_in_column_name_is_not_delimiter(tmp_path, text):
    (file := tmp_path / "a.csv").write_text(text)
    assert gather_inputs(WORKFLOW.inputs, [], file)["rows"][0] == {"Item": "Tea", "Price, EUR": "1,50"}


def test_quote_in_column_name_hides_no_delimiter(tmp_path):
    (file := tmp_path / "a.csv").write_text('\t\n5" pipes;id\n2;"a"')
    assert gather_inputs(WORKFLOW.inputs, [], file) == {"rows": [{'5" pipes': "2", "id": "a"}]}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"id,note\n1,a\n2,b,c\n", "line 3: this row has 3 cells"),
        ("a.csv", b'id,note\n1,"a\n2,b\n', "line 2: not valid CSV"),
        ("a.csv", b"Item;Price, EUR\nTea;1,50\n", "separated by ',' or by ';'; .* sep=;"),
        ("a.csv", b"Item;Price, net, EUR\nTea, green;1,50\n", "separated by"),
        ("a.csv", b"sep=;\nid;note\n1\n", "line 3: this row has 1 cells"),
        ("a.csv", b"id,id\n1,2\n", "line 1: the first row must name"),
        ("a.csv", b"Tickets,\nid,note\n", "line 2: .* does not name"),
        ("a.csv", b"id\n\xe9\n", "line 2: it is not UTF-8"),
        ("a.jsonl", b"{}\n\n{\n", "line 3: not valid JSON"),
        ("a.json", b"[1,\nNaN]", "NaN is not a number"),
        ("a.jsonl", b"\n", "it is empty"),
        ("a.xlsx", b"", "must end in"),
    ],
)
def test_invalid_file_reports_line(tmp_path, name, content, cause):
    (file := tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidInputError, match=f"{name}.*{cause}"):
        gather_inputs(WORKFLOW.inputs, [], file)


def test_long_value_is_not_partially_quoted():
    """The redactor would not recognize half a secret."""
    with pytest.raises(InvalidInputError, match="limit: a long value breaks type: 'integer'") as raised:
        validate_inputs(WORKFLOW, {"rows": ROWS, "limit": [f"ghp_{'Zq7' * 15}"] * 9})
    assert "Zq7" not in raised.value.message
