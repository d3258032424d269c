"""Runs the code that `compiler` generates in MiniJinja, with custom filters and tests, and guards for operands."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any
from urllib.parse import urlencode

import minijinja
import msgspec

from wakeline.core import large_json
from wakeline.core.concurrency import split_into_batches
from wakeline.core.cpu_queue import sort_in_batches
from wakeline.workflows.expressions import comparisons
from wakeline.workflows.expressions.metering import (
    INLINE_FUEL,
    MAX_FUEL,
    READ_COST_BYTES,
    UNDEFINED_MESSAGE,
    UNDEFINED_SENTINEL,
    Budget,
    ExpressionError,
    ListView,
    PathResolver,
    ValuePath,
    View,
    bind_local,
    current_budget,
    inline_budget,
    quote_url_value,
    to_json,
    to_text,
    unwrap_text,
    unwrap_value,
    wrap_value,
)
from wakeline.workflows.hints import describe_type

# What the inline budget is charged for one expression's compilation and fuel.
_INLINE_RUN_COST = 4096
_NULL_HINT = "`| default(VALUE, true)` replaces a null, and `| reject('none')` drops those in a list"
# Provides MiniJinja's built-in `format`, which the main engine replaces.
_FORMATTER = minijinja.Environment(undefined_behavior="strict", fuel=MAX_FUEL, pycompat=False, debug=False)


def _require_items(value: Any, consumer: str) -> Any:
    """Rejects null, which MiniJinja would treat as an empty list. The error names `consumer`."""
    if value is None:
        raise ExpressionError(f"{consumer} needs items, and got null; {_NULL_HINT}")
    current_budget.get().charge(8 * len(value) if isinstance(value, list | tuple) else 0)
    return value


def _require_text(value: Any, consumer: str) -> str:
    """Accepts text, numbers and booleans. MiniJinja would convert any value to text, in Python's notation."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return unwrap_text(value)
    hint = _NULL_HINT if value is None else "use `| tojson` first, or `| map(...)` for each item"
    raise ExpressionError(f"{consumer} needs text, and got {describe_type(unwrap_value(value))}; {hint}")


def _to_format_argument(value: Any) -> Any:
    return value if type(value) in (int, float) else unwrap_text(value)


def _apply_format(template: Any, *values: Any, **keywords: Any) -> Any:
    text = _require_text(template, "format")
    if "%(" in text.replace("%%", "") and isinstance(fields := unwrap_value(values[0] if values else keywords), dict):
        arguments = [{name: _to_format_argument(value) for name, value in fields.items()}]
    else:
        arguments = [_to_format_argument(value) for value in values]
    return wrap_value(_FORMATTER.eval_expr("text | format(*arguments)", text=text, arguments=arguments))


def _apply_replace(value: Any, old: Any, new: Any, count: int = -1) -> str:
    text, old, new = (_require_text(part, "replace") for part in (value, old, new))
    current_budget.get().charge(text.count(old) * len(new))
    return text.replace(old, new, count)


def _require_list(value: Any, consumer: str) -> list[Any]:
    if not isinstance(items := unwrap_value(value), list):
        raise ExpressionError(f"{consumer} needs a list, and got {describe_type(items)}")
    return items


def _apply_join(value: Any, separator: Any = "") -> str:
    items, separator_text = _require_list(value, "join"), unwrap_text(separator)
    current_budget.get().charge(len(items) * len(separator_text))
    return separator_text.join(map(to_text, items))


def _apply_batch(value: Any, size: int) -> Any:
    items = _require_list(value, "batch")
    if not isinstance(size, int) or size < 1:
        raise ExpressionError("batch needs a size of 1 or more")
    return wrap_value(list(split_into_batches(items, size)))


def _apply_tojson(value: Any, indent: int = 0) -> Any:
    if not 0 <= indent <= 4:
        raise ExpressionError("tojson takes an indent from 0 to 4")
    return wrap_value(to_json(unwrap_value(value), indent))


def _apply_urlencode(value: Any) -> str:
    data = unwrap_value(value)
    if isinstance(data, dict):
        return urlencode({key: to_text(child) for key, child in data.items()})
    return quote_url_value(data)


def _require_defined(value: Any) -> Any:
    if value is UNDEFINED_SENTINEL:
        raise ExpressionError(UNDEFINED_MESSAGE)
    return value


def _require_factor(value: Any) -> Any:
    if not isinstance(value, int | float | str):
        raise ExpressionError("* takes numbers, or text and a number")
    return comparisons.check_factor(value)


def _compare_pair(symbol: str, left: Any, right: Any) -> bool:
    if not symbol.endswith("in"):
        return comparisons.compare_values(symbol, unwrap_value(left), unwrap_value(right))
    # A membership test must not copy a large container.
    current_budget.get().charge(READ_COST_BYTES * len(right) if isinstance(right, ListView) else READ_COST_BYTES)
    container = right._data if isinstance(right, View) else unwrap_value(right)
    item = unwrap_text(left) if isinstance(container, dict) else unwrap_value(left)
    return comparisons.compare_values(symbol, item, container)


def _compare_operands(*chain: Any) -> bool:
    """Evaluates operands that alternate with comparison operators, as in `1 < x <= 5`."""
    return all(map(_compare_pair, chain[1::2], chain[::2], chain[2::2]))


def _require_orderable(value: Any, consumer: str) -> Any:
    comparisons.require_orderable(_require_list(value, consumer))
    return value


def _read_column(items: Iterable[Any], attribute: Any) -> list[Any]:
    """Returns each item's value at the dotted key `attribute`. Raises if an item lacks it."""
    path = ValuePath(tuple(int(key) if key.isdecimal() else key for key in unwrap_text(attribute).split(".") if key))
    return [path.read(item._data if isinstance(item, View) else item) for item in items]


def _require_attribute(value: Any, consumer: str, attribute: Any) -> Any:
    _read_column(_require_items(value, consumer), attribute)
    return value


def _fold_case(column: list[Any], case_sensitive: bool) -> list[Any]:
    return column if case_sensitive else [key.lower() if isinstance(key, str) else key for key in column]


def _apply_sort(value: Any, reverse: bool = False, case_sensitive: bool = False, attribute: str = "") -> Any:
    items, columns = _require_list(value, "sort"), []
    for name in attribute.split(","):
        comparisons.require_orderable(column := _read_column(items, name.strip()))
        columns.append(_fold_case(column, case_sensitive))
    rows = sort_in_batches(list(zip(*columns, items, strict=True)), key=lambda row: row[:-1], reverse=reverse)
    return wrap_value([row[-1] for row in rows])


def _group_items(items: list[Any], attribute: Any, case_sensitive: bool) -> list[list[Any]]:
    """Returns a `[key, items]` pair for each value of `attribute`, in order of first appearance."""
    groups: dict[Any, list[Any]] = {}
    keys = _read_column(items, attribute)
    for key, folded, item in zip(keys, _fold_case(keys, case_sensitive), items, strict=True):
        group_key = folded if type(folded) in (str, int, float) else msgspec.json.encode(folded, order="sorted")
        groups.setdefault(group_key, [key, []])[1].append(item)
    return list(groups.values())


def _apply_unique(value: Any, case_sensitive: bool = True, attribute: Any = "") -> Any:
    groups = _group_items(_require_list(value, "unique"), attribute, case_sensitive)
    return wrap_value([items[0] for _, items in groups])


def _apply_groupby(value: Any, attribute: Any, case_sensitive: bool = True) -> Any:
    def get_sort_key(group: list[Any]) -> tuple[str, Any]:
        key = group[0]
        return describe_type(key), key if isinstance(key, int | float) else to_text(key).lower()

    groups = _group_items(_require_list(value, "groupby"), attribute, case_sensitive)
    return wrap_value(sort_in_batches(groups, key=get_sort_key))


def _apply_zip(*lists: Any) -> Any:
    return wrap_value([list(row) for row in zip(*(_require_list(value, "zip") for value in lists), strict=False)])


def _convert_number(number_type: type[int | float], value: Any) -> int | float:
    """Unlike MiniJinja's `int` and `float`, it accepts the newline that ends a command's output."""
    data = unwrap_value(value)
    try:
        return number_type(float(data) if isinstance(data, str) and "." in data else data)
    except (ValueError, TypeError, OverflowError):
        raise ExpressionError(f"{number_type.__name__} needs a finite number, and got {describe_type(data)}") from None


_CUSTOM_FILTERS: dict[str, Any] = {
    "batch": _apply_batch,
    "bool": lambda value: bool(comparisons.check_condition(value)),
    "float": lambda value: _convert_number(float, value),
    "format": _apply_format,
    "fromjson": lambda text: wrap_value(large_json.decode(_require_text(text, "fromjson").encode())),
    "groupby": _apply_groupby,
    "int": lambda value: _convert_number(int, value),
    "join": _apply_join,
    "replace": _apply_replace,
    "safe": unwrap_text,
    "sort": _apply_sort,
    "string": unwrap_text,
    "tojson": _apply_tojson,
    "unique": _apply_unique,
    "urlencode": _apply_urlencode,
    "zip": _apply_zip,
}
_TEXT_FILTERS = ("capitalize", "escape", "indent", "lines", "lower", "split", "title", "trim", "upper")
# The built-in filters that would silently accept a wrong value, each with the guard that precedes it.
GUARD_BY_FILTER = {
    **dict.fromkeys(_TEXT_FILTERS, "_text"),
    **dict.fromkeys(("list", "map", "reject", "select", "sum"), "_items"),
    **dict.fromkeys(("rejectattr", "selectattr"), "_attribute"),
    **dict.fromkeys(("max", "min"), "_orderable"),
}
FILTER_NAMES = (
    *_CUSTOM_FILTERS,
    *GUARD_BY_FILTER,
    *("abs", "count", "d", "default", "dictsort", "first", "items", "last", "length", "reverse", "round"),
)
TEST_NAMES = (
    *("boolean", "defined", "divisibleby", "endingwith", "eq", "even", "false", "float", "ge", "gt", "in", "integer"),
    *("le", "lower", "lt", "mapping", "ne", "none", "number", "odd", "sequence", "startingwith", "string", "true"),
    *("undefined", "upper"),
)

_TEST_ALIASES = {
    "==": ("eq", "equalto"),
    "!=": ("ne",),
    "<": ("lt", "lessthan"),
    "<=": ("le",),
    ">": ("gt", "greaterthan"),
    ">=": ("ge",),
    "in": (),
}

_CUSTOM_TESTS: dict[str, Any] = {
    **{name: partial(_compare_pair, symbol) for symbol, names in _TEST_ALIASES.items() for name in (symbol, *names)},
    "startingwith": lambda text, start: _require_text(text, "startingwith").startswith(
        _require_text(start, "startingwith")
    ),
    "endingwith": lambda text, end: _require_text(text, "endingwith").endswith(_require_text(end, "endingwith")),
}
_GUARD_FILTERS: dict[str, Any] = {
    "_sum": comparisons.check_sum,
    "_defined": _require_defined,
    "_orderable": _require_orderable,
    "_factor": _require_factor,
    "_condition": comparisons.check_condition,
    "_charged": lambda value: wrap_value(unwrap_value(value)),
    "_format_argument": _to_format_argument,
    "_items": _require_items,
    "_text": _require_text,
    "_attribute": _require_attribute,
    "_url_quoted": lambda value: quote_url_value(unwrap_value(value)),
}


def _create_engine(fuel: int) -> minijinja.Environment:
    engine = minijinja.Environment(
        undefined_behavior="strict",
        fuel=fuel,
        pycompat=False,
        debug=False,
        keep_trailing_newline=True,
        globals={"_nothing": UNDEFINED_SENTINEL, "_local": bind_local, "_compare": _compare_operands},
        tests=_CUSTOM_TESTS,
        filters=_CUSTOM_FILTERS | _GUARD_FILTERS,
    )
    for name in ("attr", "chain", "pprint", "slice"):
        engine.remove_filter(name)
    return engine


_ENGINE, _INLINE_ENGINE = _create_engine(MAX_FUEL), _create_engine(INLINE_FUEL)


def check_syntax(template: str) -> None:
    try:
        _ENGINE.add_template("checked", template)
    except minijinja.TemplateError as error:
        raise ExpressionError(_describe_error(error)) from None


def run_code(code: str, paths: Sequence[ValuePath], scope: Any, budget: Budget, *, is_text: bool) -> Any:
    """Evaluates `code`, a template if `is_text` and otherwise an expression. Raises `ExpressionError`."""
    engine = _ENGINE
    if budget is inline_budget.get():
        engine = _INLINE_ENGINE
        budget.charge(_INLINE_RUN_COST + len(code))
    token = current_budget.set(budget)
    try:
        resolver = PathResolver(paths, scope)
        value = unwrap_value(engine.render_str(code, _=resolver) if is_text else engine.eval_expr(code, _=resolver))
    except (minijinja.TemplateError, ValueError, TypeError, RecursionError) as error:
        cause = _describe_error(error)
        if cause == UNDEFINED_MESSAGE:
            cause = budget.missing_key_message or cause
        raise ExpressionError(budget.error or cause) from None
    finally:
        current_budget.reset(token)
    if budget.error:
        raise ExpressionError(budget.error)
    return value


def _describe_error(error: Exception) -> str:
    if not isinstance(error, minijinja.TemplateError):
        return str(error)
    if error.kind == "OutOfFuel":
        return "it takes more steps or memory than an expression may; do this work in a shell node"
    return UNDEFINED_MESSAGE if error.kind == "UndefinedError" else error.message.rpartition(" (in ")[0][:300]
