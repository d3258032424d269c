"""Detects the ambiguous rows of a table: a first row that may be data, and rows that may be totals."""

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

_SAMPLE_ROWS = 20
_MAX_LABEL_CHARS = 40
_TOTAL_WORD = (
    r"((grand |sub-?)?total[es]?|sum|summe|gesamt(summe)?|somme|suma|totaal|overall|итого|всего|合[计計]|总计)"
)
_TOTAL_LABEL = re.compile(rf"\W*{_TOTAL_WORD}(\W+\d+)?\W*", re.IGNORECASE)
_CONTAINS_TOTAL_WORD = re.compile(rf"\b{_TOTAL_WORD}\b", re.IGNORECASE)
# An amount with any separators, and a currency or a percent sign.
_AMOUNT = re.compile(
    r"(?:[A-Z]{3} )?[^\w-]{0,3}(-?)\W?(\d[\d.,' \xa0\u202f]{0,30}?)(?:[.,](\d\d?))?\W{0,3}(?:[A-Z]{3})?"
)


class _CellType(IntEnum):
    """In order of decreasing likeness to a column name."""

    TEXT = 0
    # An id, an address or a path: one word with a digit, `@` or `/`.
    IDENTIFIER = 1
    # Also a date, a time or a phone number: digits and no letters.
    NUMBER = 2


class Row(NamedTuple):
    """The cells of a row, and the line on which it starts."""

    line: int
    cells: list[str]


def may_be_data(rows: Sequence[Row], definition: str) -> bool:
    """Whether neither `definition` nor the types of the cells show that the first row names the columns."""
    first_cells = [cell.strip() for cell in rows[0].cells]
    has_data_cell = False
    for index, cell in enumerate(first_cells):
        cell_type = _classify_cell(cell)
        if cell and cell_type != _CellType.NUMBER and _is_used_as_name(cell, definition):
            return False
        cells_below = (row.cells[index].strip() for row in rows[1 : 1 + _SAMPLE_ROWS])
        types_below = {_classify_cell(below) for below in cells_below if below} or {cell_type}
        if cell and cell_type < min(types_below):
            return False
        has_data_cell |= cell_type != _CellType.TEXT and cell_type in types_below
    # Several columns of plain words are the usual header.
    return has_data_cell or len(first_cells) == 1


def find_total_rows(rows: Sequence[Row]) -> list[Row]:
    """Returns the rows that are labelled as totals, or else a last row that holds a column's sum."""
    totals = [row for row in rows[1:] if _is_labelled_total(row)]
    if len(rows) > 2 and not totals and _is_sum_row(rows[-1], rows[:-1]):
        return [rows[-1]]
    return totals


def _is_used_as_name(name: str, definition: str) -> bool:
    """Matches `item.name`, `item['name']`, and a schema's `name:` or `required: [name]`."""
    escaped = re.escape(name[:200])
    return bool(re.search(rf"""(\w\.|["'\[]|, ){escaped}(?![\w@])|(?<![\w-]){escaped}:""", definition))


def _classify_cell(cell: str) -> _CellType:
    if re.search(r"\d", cell) and not re.search(r"[^\W\d]", cell):
        return _CellType.NUMBER
    return _CellType.IDENTIFIER if " " not in cell and re.search(r"[\d@/]", cell) else _CellType.TEXT


def _is_labelled_total(row: Row) -> bool:
    label = next(cell for cell in row.cells if cell.strip())
    if len(label) > _MAX_LABEL_CHARS or not _TOTAL_LABEL.fullmatch(label):
        return False
    has_amount = any(cell.startswith("=") or _parse_amount(cell) is not None for cell in row.cells)
    return has_amount or any(map(str.isdigit, label))


def _is_sum_row(last: Row, above: Sequence[Row]) -> bool:
    """An item can equal a sum by chance, so the row must also mention a total or lack a cell that all others have."""
    indexes = range(len(last.cells))
    mentions_total = any(_CONTAINS_TOTAL_WORD.search(cell[:_MAX_LABEL_CHARS]) for cell in last.cells)
    lacks_key = any(not last.cells[i].strip() and all(row.cells[i].strip() for row in above) for i in indexes)
    return (mentions_total or lacks_key) and any(
        (total := _parse_amount(last.cells[i])) and total == sum(_parse_amount(row.cells[i]) or 0 for row in above)
        for i in indexes
    )


def _parse_amount(cell: str) -> int | None:
    """Returns hundredths. A final `.` or `,` before one or two digits is the decimal mark, in any locale."""
    if not (match := _AMOUNT.fullmatch(cell)):
        return None
    sign, whole, fraction = match.groups("")
    return int(sign + re.sub(r"\D", "", whole) + fraction.ljust(2, "0"))
