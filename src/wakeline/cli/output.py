"""All terminal output. Control characters from users, models and tools are escaped here."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any, TypeVar

import typer

from wakeline.core.errors import WakelineError

T = TypeVar("T")

# Terminal control characters, and bidirectional overrides, which could disguise one command as another.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Replaces control characters with `\\uXXXX` escapes, which keep a JSON document valid."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r\n", "\n"))


def escape_unprintable(text: str) -> str:
    """Escapes every invisible character, for text on which the user bases a decision."""
    return "".join(char if char.isprintable() or char in "\n\t" else json.dumps(char)[1:-1] for char in text)


def print_text(
    text: str = "", *, stderr: bool = False, color: str | None = None, dim: bool = False, end: str = "\n"
) -> None:
    """Prints `text` with control characters escaped. Set `stderr` for anything but the requested data."""
    typer.secho(escape_controls(text) + end, err=stderr, nl=False, fg=color, dim=dim or None)


def print_warning(text: str) -> None:
    print_text(text, stderr=True, color="yellow")


def print_hint(text: str) -> None:
    print_text(text, stderr=True, dim=True)


def print_result(value: T, text_output: str | Callable[[T], object], *, as_json: bool) -> None:
    """Prints `value` as JSON if `as_json`. Otherwise prints `text_output`, or calls it with `value`."""
    if as_json:
        print_text(json.dumps(value, default=_to_json_value, ensure_ascii=False, indent=2))
    elif isinstance(text_output, str):
        print_text(text_output)
    else:
        text_output(value)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.cells import cell_len

    lines = [
        [" ".join(escape_controls("" if cell is None else str(cell)).split()) for cell in row]
        for row in (headers, *rows)
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for index, line in enumerate(lines):
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        print_text("  ".join(padded).rstrip(), dim=not index)


def print_fields(values: dict[str, object], *, stderr: bool = False) -> None:
    """Prints one aligned `name  value` line for each value that is not None."""
    width = max(map(len, values))
    for name, value in values.items():
        if value is not None:
            print_text(f"{name:{width}}  ", stderr=stderr, dim=True, end="")
            print_text(str(value), stderr=stderr)


def print_error(error: WakelineError, *, as_json: bool) -> None:
    if as_json:
        details = {"details": error.details} if error.details else {}
        print_text(json.dumps({"error": {"code": error.code, "message": error.message, **details}}))
    print_text(f"{error.message} ({error.code})", stderr=True, color="red")


def print_next_offset(offset: int | None) -> None:
    if offset is not None:
        print_hint(f"There are more results. Continue with --offset {offset}.")


def format_local_time(time: datetime) -> str:
    return time.astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def _to_json_value(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    import msgspec

    return msgspec.to_builtins(value)
