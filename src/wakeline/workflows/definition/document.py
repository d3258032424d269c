"""Parses the YAML or JSON text of a definition into JSON data, and finds the line of each value."""

import functools
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from wakeline.core.limits import MAX_BODY_BYTES, MAX_JSON_DEPTH, MIB
from wakeline.workflows.nodes.registry import NODE_CLASSES

MAX_YAML_CHARS = 2 * MIB
MAX_VALUES = 500_000

Location = tuple[str | int, ...]
LineFinder = Callable[[Location], int | None]

_TOO_DEEP = f"it nests deeper than the limit of {MAX_JSON_DEPTH}"
_SURROGATE = re.compile("[\ud800-\udfff]")
_ZERO_PADDED = re.compile(r"[-+]?0[0-9]+")
_VERBATIM_FIELDS = {
    tuple(name.split(".")) for node_class in NODE_CLASSES.values() for name in node_class.verbatim_fields
}
_NULLS = ("", "~", "null", "Null", "NULL")
_CONSTANTS = {
    **dict.fromkeys(_NULLS),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
# The numbers of YAML 1.2's core schema, in which a date and `no` are text.
_NUMBERS: dict[re.Pattern[str], Callable[[str], Any]] = {
    re.compile(r"[-+]?[0-9]{1,300}"): int,
    re.compile(r"0o[0-7]{1,300}|0x[0-9a-fA-F]{1,300}"): lambda text: int(text, 0),
    re.compile(r"[-+]?(\.[0-9]+|[0-9]++(\.[0-9]*)?)([eE][-+]?[0-9]+)?"): float,
    re.compile(r"[-+]?\.(inf|Inf|INF|nan|NaN|NAN)"): lambda text: math.nan,
}


class DefinitionError(Exception):
    """A problem at `location` in a definition or in inputs. Without `line`, the line is looked up by location."""

    def __init__(self, location: Location, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.location, self.message, self.line = location, message, line


def parse_document(text: str) -> tuple[Any, LineFinder]:
    """Returns the data in `text`, and a function that finds a location's line. Raises `DefinitionError`."""
    text = text.removeprefix("\ufeff")
    with suppress(ValueError, RecursionError):
        # This parses JSON a hundred times faster than the YAML parser does.
        return json.loads(text, object_pairs_hook=_build_unique_dict), _make_lazy_line_finder(text)
    if len(text) > MAX_YAML_CHARS:
        raise DefinitionError(
            (), f"it is not valid JSON, and is over the limit of {MAX_YAML_CHARS // MIB} MiB for YAML"
        )
    reader = _YamlReader(text)
    return reader.read_document(), reader.find_line


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError
    return mapping


def _make_lazy_line_finder(json_text: str) -> LineFinder:
    """Returns a finder that parses `json_text` as YAML on first use, which is only when an error needs a line."""

    @functools.cache
    def read_lines() -> _YamlReader:
        reader = _YamlReader(json_text.replace("\t", " ") if len(json_text) <= MAX_YAML_CHARS else "")
        with suppress(DefinitionError):
            reader.read_document()
        return reader

    return lambda location: read_lines().find_line(location)


def check_json(value: Any, location: Location = ()) -> None:
    """Raises `DefinitionError` if JSON cannot represent `value`, or if it is nested too deeply."""
    if isinstance(value, dict | list):
        if len(location) >= MAX_JSON_DEPTH:
            raise DefinitionError(location[:6], _TOO_DEEP)
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(value, dict) and (not isinstance(key, str) or _SURROGATE.search(key)):
                raise DefinitionError(location, f"the key {key!r} is not text")
            check_json(child, (*location, key))
    elif isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise DefinitionError(location, "the text contains half of a surrogate pair; write the character itself")
    elif not (value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))):
        raise DefinitionError(location, "JSON cannot hold this value; put it in quotes")


class _YamlReader:
    """Builds the data from the parser's events, so that it can stop as soon as a limit is exceeded."""

    def __init__(self, text: str) -> None:
        self._events: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        self._lines: dict[Location, int] = {}
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._location: Location = ()
        self._value_count = self._char_count = 0

    def find_line(self, location: Location) -> int | None:
        prefixes = (location[:length] for length in range(len(location), -1, -1))
        return next((self._lines[prefix] for prefix in prefixes if prefix in self._lines), None)

    def read_document(self) -> Any:
        try:
            starts = (event for event in self._events if isinstance(event, events.DocumentStartEvent))
            values = [self._read_value(next(self._events), ()) for _ in starts]
        except (YAMLError, AssertionError, ValueError, OverflowError) as error:
            mark = getattr(error, "problem_mark", None)
            cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
            raise DefinitionError(
                self._location[:2], f"not valid YAML or JSON: {cause}", mark.line + 1 if mark else None
            ) from None
        documents = [document for document in values if document is not None]
        if len(documents) != 1:
            raise DefinitionError((), "it contains several YAML documents; keep one" if documents else "it is empty")
        return documents[0]

    def _read_value(self, event: Any, location: Location) -> Any:
        self._location = location
        self._lines.setdefault(location, line := event.start_mark.line + 1)
        if len(location) > MAX_JSON_DEPTH:
            raise DefinitionError(location[:6], _TOO_DEEP, line)
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise DefinitionError(location, f"the alias *{event.anchor} names no anchor that ends before it", line)
            value, value_count, char_count = self._anchors[event.anchor]
            self._value_count, self._char_count = self._value_count + value_count, self._char_count + char_count
            if self._value_count > MAX_VALUES or self._char_count > MAX_BODY_BYTES:
                raise DefinitionError(
                    location, f"its aliases expand past the limit of {MAX_VALUES:,} values or 16 MiB", line
                )
            return value
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise DefinitionError(location, f"the tag {event.tag} is not supported; put the value in quotes", line)
        value_count, char_count = self._value_count, self._char_count
        self._value_count += 1
        if isinstance(event, events.ScalarEvent):
            self._char_count += len(event.value)
            value = event.value if event.style or event.tag else _parse_plain_scalar(event.value, location, line)
        elif isinstance(event, events.SequenceStartEvent):
            value = [
                self._read_value(child, (*location, index)) for index, child in enumerate(self._iterate_children())
            ]
        else:
            value = self._read_mapping(location)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._value_count - value_count, self._char_count - char_count)
        return value

    def _iterate_children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            yield event

    def _read_mapping(self, location: Location) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key in self._iterate_children():
            line = key.start_mark.line + 1
            if not isinstance(key, events.ScalarEvent):
                raise DefinitionError(location, 'a value that begins with {{ needs quotes: "{{ ... }}"', line)
            if key.value in mapping:
                raise DefinitionError((*location, key.value), f"the key {key.value!r} is given twice", line)
            self._char_count += len(key.value)
            self._lines[*location, key.value] = line
            mapping[key.value] = self._read_value(next(self._events), (*location, key.value))
        merged = mapping.pop("<<", [])
        for source in merged if isinstance(merged, list) else [merged]:
            if not isinstance(source, dict):
                raise DefinitionError(
                    (*location, "<<"), "<< takes a mapping, or a list of them", self._lines[*location, "<<"]
                )
            mapping = source | mapping
        return mapping


def _parse_plain_scalar(text: str, location: Location, line: int) -> Any:
    """Converts an unquoted scalar by YAML 1.2's core schema, except in a node's `verbatim_fields`."""
    field = location
    while len(field) > 2 and field[0] == "nodes":
        field = field[2:]
    is_verbatim = (*field[:-1], "*") in _VERBATIM_FIELDS or (field in _VERBATIM_FIELDS and text not in _NULLS)
    if is_verbatim and field != location:
        return text
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if _ZERO_PADDED.fullmatch(text):
        raise DefinitionError(
            location, f"{text[:100]} would lose its zeros as a number; put it in quotes, or drop them", line
        )
    return next((convert(text) for pattern, convert in _NUMBERS.items() if pattern.fullmatch(text)), text)
