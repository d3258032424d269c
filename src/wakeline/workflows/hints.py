"""Phrases that the error messages of definitions, expressions and inputs share."""

import difflib
from collections.abc import Iterable
from itertools import islice
from typing import Any

_MAX_COMPARED_NAMES = 2_000
_MAX_LISTED_NAMES = 12
_TYPE_DESCRIPTIONS = {
    str: "text",
    bool: "true or false",
    int: "a number",
    float: "a number",
    list: "a list",
    type(None): "null",
}


def describe_unknown_name(category: str, name: str, known_names: Iterable[str]) -> str:
    """Returns a message about the unknown `name`, with the closest known name or a short list of them."""
    names = list(islice(known_names, _MAX_COMPARED_NAMES))
    if matches := difflib.get_close_matches(name[:100], names, n=1):
        return f"unknown {category} {name[:100]!r}; did you mean {matches[0]}?"
    choices = f"; choose from {', '.join(names)}" if 0 < len(names) <= _MAX_LISTED_NAMES else ""
    return f"unknown {category} {name[:100]!r}{choices}"


def describe_type(value: Any) -> str:
    return _TYPE_DESCRIPTIONS.get(list if isinstance(value, list) else type(value), "an object")
