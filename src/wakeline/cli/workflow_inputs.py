"""Parses a workflow's inputs from `--input NAME=VALUE`, `--input NAME=@FILE` and `--inputs FILE`."""

import io
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from wakeline.core.limits import MAX_BODY_BYTES, MIB
from wakeline.workflows.tables.reader import make_input_error

Schema = dict[str, Any]
# Returns the items of a table, from its text and its file's name.
TableReader = Callable[[str, str], list[Any]]


def collect_inputs(
    schemas: dict[str, Schema], pairs: list[str], file: Path | None, read_table: TableReader
) -> dict[str, Any]:
    """Returns the inputs in `file`, overridden by `pairs`. The server validates them against `schemas`."""
    values: dict[str, Any] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        option = f"--input {name}"
        if not equals:
            raise make_input_error(option, "write NAME=VALUE, or NAME=@FILE")
        if name not in schemas:
            raise make_input_error(option, f"no such input; the workflow takes {', '.join(schemas) or 'none'}")
        if name in values:
            raise make_input_error(option, "it is given twice")
        values[name] = _parse_value(name, text, _get_types(schemas[name]), read_table)
    return (_read_inputs_file(schemas, file, read_table) if file else {}) | values


def _get_types(schema: Schema) -> list[str]:
    if "type" in schema:
        return schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    examples = schema.get("enum") or [schema.get("default")]
    return ["string"] if all(isinstance(example, str) for example in examples) else []


def _parse_value(name: str, text: str, types: list[str], read_table: TableReader) -> Any:
    if text.startswith("@@"):
        text = text[1:]
    elif text.startswith("@"):
        path = Path(text[1:]).expanduser()
        return _read_text(path) if "string" in types else _read_data_file(path, read_table)
    if "string" in types:
        return text
    return _parse_json(text, f"--input {name} is not declared as a string, so it is read as JSON")


def _read_inputs_file(schemas: dict[str, Schema], file: Path, read_table: TableReader) -> dict[str, Any]:
    data = _read_data_file(file, read_table)
    if isinstance(data, dict):
        return data
    array_names = [name for name, schema in schemas.items() if "array" in _get_types(schema)]
    if not isinstance(data, list):
        raise make_input_error(file, "it must contain an object of inputs, or a list of items")
    if len(array_names) != 1:
        raise make_input_error(
            file, f"it is a list, and the workflow has {len(array_names)} array inputs; use --input NAME=@{file}"
        )
    return {array_names[0]: data}


def _read_data_file(path: Path, read_table: TableReader) -> Any:
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson", ".csv", ".tsv"):
        raise make_input_error(path, "its name must end in .json, .jsonl, .csv or .tsv")
    if not (text := _read_text(path)).strip():
        raise make_input_error(path, "it is empty")
    match path.suffix.lower():
        case ".json":
            return _parse_json(text, path, 1)
        case ".jsonl" | ".ndjson":
            lines = enumerate(io.StringIO(text, newline=None), 1)
            return [_parse_json(line.rstrip("\n"), path, number) for number, line in lines if line.strip()]
    return read_table(text, str(path))


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BODY_BYTES + 1)
        if len(content) > MAX_BODY_BYTES:
            raise make_input_error(path, f"it is over the limit of {MAX_BODY_BYTES // MIB} MiB; split it")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise make_input_error(path, str(error.strerror)) from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise make_input_error(path, "it is not UTF-8; save it as UTF-8", line) from None
    if "\0" in text:
        line = text.count("\n", 0, text.find("\0")) + 1
        raise make_input_error(path, "it contains a NUL character; save it as UTF-8 text", line)
    return text


def _parse_json(text: str, source: Path | str, line: int | None = None) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise make_input_error(source, f"not valid JSON: {error.msg}", line and line + error.lineno - 1) from None
    except (ValueError, RecursionError) as error:
        raise make_input_error(source, f"not valid JSON: {error}", None if "\n" in text else line) from None


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} is given twice")
        result[key] = value
    return result


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a number that JSON can hold")
    return number


_DECODER = json.JSONDecoder(
    object_pairs_hook=_build_object, parse_float=_parse_finite_float, parse_constant=_parse_finite_float
)
