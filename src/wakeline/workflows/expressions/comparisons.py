"""Comparisons and arithmetic that reject ambiguous operands.

A table's cells and a command's output are text. In Jinja, "9" is greater than 100, and "9" + "1" is "91". These
functions raise `ValueError` if the result depends on whether such text is meant as a number.
"""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from wakeline.core.cpu_queue import sort_in_batches
from wakeline.workflows.hints import describe_type

COMPARISON_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda item, container: item in container,
    "not in": lambda item, container: item not in container,
}

_NUMERAL = re.compile(r"\s*+[-+]?(\d++\.?\d*+|\.\d++)\s*+")
_JOINED_NUMERALS = re.compile(r"[-+.\s]*+\d[-+.\s\d]*+")
_FALSE_WORDS = ("false", "no", "0")
_CONVERSION_HINT = "make the text a number with `| int` or `| float`"


def compare_values(symbol: str, left: Any, right: Any) -> bool:
    if symbol in ("==", "!="):
        _reject_ambiguous_equality(left, right)
    elif symbol not in ("in", "not in"):
        require_orderable([left, right])
    elif isinstance(right, list) and left not in right:
        for item in right:
            _reject_ambiguous_equality(left, item)
    return COMPARISON_OPERATORS[symbol](left, right)


def require_orderable(values: Sequence[Any]) -> None:
    """Raises unless `values` have one type, and numeric text sorts the same as text and as numbers."""
    type_names = sorted({describe_type(value) for value in values})
    if len(type_names) > 1:
        hint = f"; {_CONVERSION_HINT}" if "text" in type_names else ""
        raise ValueError(f"{type_names[0]} and {type_names[1]} cannot be ordered{hint}")
    if type_names == ["text"] and all(map(_NUMERAL.fullmatch, values)):
        numbers = [float(text) for text in sort_in_batches(list(values))]
        if any(map(operator.gt, numbers, numbers[1:])):
            raise ValueError(f"these texts hold numbers, which sort differently as text; {_CONVERSION_HINT}")


def check_sum(result: Any) -> Any:
    """Returns the `result` of `+`, unless it is concatenated numeric text."""
    if isinstance(result, str) and _JOINED_NUMERALS.fullmatch(result):
        raise ValueError(f"+ joins texts, and these hold numbers; {_CONVERSION_HINT}, or join them with ~")
    return result


def check_factor(value: Any) -> Any:
    """Returns `value`, an operand of `*`, unless it is numeric text."""
    if isinstance(value, str) and _NUMERAL.fullmatch(value):
        raise ValueError(f"* repeats text, and this holds a number; {_CONVERSION_HINT}")
    return value


def check_condition(value: Any) -> Any:
    """Returns `value`, which is about to be used as a boolean, unless it is truthy text such as "false"."""
    if isinstance(value, str) and (word := value.strip().lower()) in _FALSE_WORDS:
        raise ValueError(f'the text "{word}" would count as true; compare it, as in `x | trim != "{word}"`')
    return value


def _reject_ambiguous_equality(left: Any, right: Any) -> None:
    """Raises if one operand is text that spells a value of the other's type. Text such as "n/a" is just unequal."""
    text, other = (left, right) if isinstance(left, str) else (right, left)
    if not isinstance(text, str):
        return
    if isinstance(other, bool):
        if text.strip().lower() in ("true", "false"):
            raise ValueError('text is never equal to true or false; compare it with text, as in `x == "true"`')
    elif isinstance(other, int | float) and _NUMERAL.fullmatch(text):
        raise ValueError(f"text is never equal to a number; {_CONVERSION_HINT}, or put the number in quotes")
