"""Reads a CSV or TSV table as the items of a list input. An ambiguity is an error that names the line."""

import csv
import io
import re
from collections.abc import Iterator
from typing import Any

from wakeline.api_models.workflows import TableItems, TotalRows
from wakeline.core.errors import InvalidInputError
from wakeline.core.limits import MAX_BODY_BYTES
from wakeline.workflows.tables.row_detection import Row, find_total_rows, may_be_data

_DELIMITERS = ",;\t|"
# A quote that follows a letter or digit, as in 5" pipe, opens nothing.
# Before Python 3.11.5, a possessive group whose last try fails midway loses its position, unless it ends in `|(?!)`.
_QUOTED = r'(?<!\w)"(?:[^"]++|""|(?!))*+"'
_FIRST_ROW = re.compile(rf"(?:[^\S\r\n]*+[\r\n]|(?!))*+((?:{_QUOTED}|[^\r\n]|(?!))++)")
# Excel's way to declare the delimiter.
_SEP_DIRECTIVE = re.compile(r'("?)sep=([^"\r\n])\1\2* *(?=[\r\n])', re.IGNORECASE)


def read_table(
    text: str, file_name: str, definition: str, *, header: bool | None = None, total_rows: TotalRows | None = None
) -> TableItems:
    """Returns one item for each data row: an object, or without a header a string (one column) or a list of them.

    `definition` is the workflow's text, which shows that the first row is a header if it uses one of its names.
    `header` and `total_rows` are the user's answers to an ambiguous first row and to rows that look like totals.
    """
    rows = _split_table(text, file_name)
    if header is None and may_be_data(rows, definition):
        cause = f"{_quote_row(rows[0])} may be data, not column names; pass --header or --no-header"
        raise make_input_error(file_name, cause, rows[0].line, option="header")
    data_rows = rows if header is False else rows[1:]
    if total_rows != "keep" and (totals := find_total_rows(data_rows)):
        if total_rows is None:
            cause = f"{_quote_row(totals[0])} looks like a total; pass --total-rows skip or --total-rows keep"
            raise make_input_error(file_name, cause, totals[0].line, option="totalRows")
        total_lines = {row.line for row in totals}
        data_rows = [row for row in data_rows if row.line not in total_lines]
    if header is False:
        items: list[Any] = [row.cells[0] if len(row.cells) == 1 else row.cells for row in data_rows]
        return TableItems(columns=[], items=items)
    return _build_objects(rows[0], data_rows, file_name)


def make_input_error(source: object, cause: str, line: int | None = None, **details: str) -> InvalidInputError:
    return InvalidInputError("invalid_inputs", f"{source}{f', line {line}' if line else ''}: {cause}.", **details)


def _quote_row(row: Row) -> str:
    return f"the row {', '.join(row.cells)[:80]!r}"


def _build_objects(header: Row, rows: list[Row], file_name: str) -> TableItems:
    names = [name.strip() for name in header.cells]
    columns = [name for name in names if name]
    if len(set(columns)) < len(columns):
        raise make_input_error(file_name, "the first row must name the columns, with unique names", header.line)
    items = []
    for line, cells in rows:
        if cells == header.cells:
            raise make_input_error(file_name, "this row repeats the names of the columns; remove it", line)
        named_cells = list(zip(names, cells, strict=True))
        if any(cell for name, cell in named_cells if not name):
            raise make_input_error(file_name, "this row has a value in a column that the first row does not name", line)
        items.append({name: cell for name, cell in named_cells if name})
    return TableItems(columns=columns, items=items)


def _split_table(text: str, file_name: str) -> list[Row]:
    if directive := _SEP_DIRECTIVE.match(text):
        # The line is kept as an empty line, so that the others keep their numbers.
        return _split_rows(text[directive.end() :], file_name, directive[2])
    if file_name.lower().endswith(".tsv"):
        return _split_rows(text, file_name, "\t")
    # Spreadsheets in much of the world write semicolons. Of the candidates in the first row, one must fit every row.
    first_row = _strip_quoted_cells(text)
    candidates = sorted(filter(first_row.count, _DELIMITERS), key=first_row.count, reverse=True) or [","]
    tables, errors = {}, []
    for delimiter in candidates:
        try:
            tables[delimiter] = _split_rows(text, file_name, delimiter)
        except InvalidInputError as error:
            errors.append(error)
    if not tables:
        raise errors[0]
    if len(tables) > 1:
        hint = "say which in a new first line, such as sep=; or put quotes around each name"
        raise make_input_error(
            file_name, f"its columns may be separated by {' or by '.join(map(repr, tables))}; {hint}"
        )
    return tables.popitem()[1]


def _strip_quoted_cells(text: str) -> str:
    """Returns the first row without its quoted cells, which may span lines."""
    first_row = _FIRST_ROW.match(text)
    return re.sub(_QUOTED, "", first_row[1]) if first_row else ""


def _split_rows(text: str, file_name: str, delimiter: str) -> list[Row]:
    """Returns at least one row, all as wide as the first."""
    rows = list(_parse_csv(text, file_name, delimiter))
    if not rows:
        raise make_input_error(file_name, "it has no rows")
    width = len(rows[0].cells)
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            hint = "the first row must name every column, and a cell that holds the delimiter needs quotes"
            raise make_input_error(
                file_name, f"this row has {len(cells)} cells, and the first has {width}; {hint}", line
            )
        del cells[width:]
    return rows


def _parse_csv(text: str, file_name: str, delimiter: str) -> Iterator[Row]:
    """Yields the rows that are not blank."""
    first_row = _strip_quoted_cells(text)
    csv.field_size_limit(MAX_BODY_BYTES)
    has_space_after_delimiter = 0 < first_row.count(f"{delimiter} ") == first_row.count(delimiter)
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=has_space_after_delimiter, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        cause = f"not valid CSV: {error}; a quote inside a quoted cell is written twice"
        raise make_input_error(file_name, cause, line) from None
