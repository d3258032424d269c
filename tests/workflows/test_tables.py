import pytest

from wakeline.core.errors import InvalidInputError
from wakeline.workflows.tables.reader import read_table

WHOLE_ITEM = "value: '{{ item }}'"


@pytest.mark.parametrize(
    "text",
    [
        "id,amount\na,10\nb,20\nTotal,30",
        "id;amount\na;10,50\nb;20\nSumme:;30,50 €",
        'id,amount\na,"1,000.25"\nb,20\n,"1,020.25"',
        "id,amount\na,10\nb,20\nTOTAL,=SUM(B2:B3)",
        "id,amount\na,10\nb,20\nTotal (2 rows),30",
        "id,amount\na,10 EUR\nb,20 EUR\nTotal,30 EUR",
        "id,name,amount\na,Ana,10\nb,Bo,20\n2,January total,30",
        "id,amount\na,10\nb,20\nTotal: 30,",
    ],
)
def test_total_row_is_ambiguous(text):
    with pytest.raises(InvalidInputError, match=r"line 4: the row .* looks like a total") as raised:
        read_table(text, "a.csv", WHOLE_ITEM)
    assert raised.value.details == {"option": "totalRows"}
    assert [item["id"] for item in read_table(text, "a.csv", WHOLE_ITEM, total_rows="skip").items] == ["a", "b"]
    assert len(read_table(text, "a.csv", WHOLE_ITEM, total_rows="keep").items) == 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a@example.com\nb@example.com", ["a@example.com", "b@example.com"]),
        ("Lyon\nNice", ["Lyon", "Nice"]),
        ("INV-1", ["INV-1"]),
        ("Le Mans\nNice", ["Le Mans", "Nice"]),
        ("a1@example.com\nb@example.com", ["a1@example.com", "b@example.com"]),
        ("How do I pay?\nOrder 12 is late", ["How do I pay?", "Order 12 is late"]),
        ("1,Le Mans\n2,Nice", [["1", "Le Mans"], ["2", "Nice"]]),
        ("1,Lyon\n2,Nice", [["1", "Lyon"], ["2", "Nice"]]),
    ],
)
def test_missing_header_is_ambiguous(text, expected):
    with pytest.raises(InvalidInputError, match=r"line 1: the row .* may be data"):
        read_table(text, "a.csv", WHOLE_ITEM)
    assert read_table(text, "a.csv", WHOLE_ITEM, header=False).items == expected
    assert len(read_table(text, "a.csv", WHOLE_ITEM, header=True).items) == len(expected) - 1


@pytest.mark.parametrize(
    ("text", "definition", "row_count"),
    [
        ("email\na@example.com", WHOLE_ITEM, 1),
        ("city\nLyon\nNice", "value: '{{ item.city }}'", 2),
        ("city\nLyon", "items: {required: [city]}", 1),
        ("city,q1\nLyon,2", WHOLE_ITEM, 1),
        ("address1,city\n12 Main Street,Lyon", WHOLE_ITEM, 1),
        ("note,amount\nRent,10\nTotal loss of cargo,20", WHOLE_ITEM, 2),
        ("city,country\nLyon,France", WHOLE_ITEM, 1),
        ("id,count\n1,1\n2,2\n3,3", WHOLE_ITEM, 3),
        ("company,city\nAcme,Lyon\nTotal,Paris", WHOLE_ITEM, 2),
    ],
)
def test_ordinary_table_needs_no_option(text, definition, row_count):
    assert len(read_table(text, "a.csv", definition).items) == row_count


def test_index_in_definition_is_not_column_name():
    with pytest.raises(InvalidInputError, match="may be data"):
        read_table("1,Lyon\n2,Nice", "a.csv", "value: '{{ item[1] }}'")


def test_run_describes_table(server, tmp_path):
    (workflow := tmp_path / "flow.yaml").write_text("inputs: {rows: {type: array}}\nnodes: {a: {type: set, value: 1}}")
    (table := tmp_path / "rows.csv").write_text("id,amount\na,10\nb,20\nTotal,30")
    assert "line 4" in server.run_cli("run", workflow, "--inputs", table, status=1).stderr
    output = server.run_cli("run", workflow, "--inputs", table, "--total-rows", "skip").stderr
    assert 'Rows: 2. Columns: id, amount. Last row: {"id": "b", "amount": "20"}' in output
