"""The type of a convention, and the helpers that several conventions share."""

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from wakeline.core.events import SpanEnding, SpanRole
from wakeline.ingest.otlp.decode import Json, RawLogRecord, RawSpan

Field = Literal[
    "input",
    "output",
    "tool_name",
    "model",
    "provider",
    "finish_reason",
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
]

_NUMBERED_SUFFIX = re.compile(r"(\d{1,6})\.(?:message\.)?(.+)")


@dataclass
class LogContent:
    """The content that one log record adds to its trace. `input` and `output` are JSON data.

    With `is_history`, `input` is a list of messages that continues that of the span's previous record.
    """

    name: str
    role: SpanRole
    input: Any = None
    output: Any = None
    error: str | None = None
    duration_ms: int = 0
    ending: SpanEnding | None = None
    is_history: bool = False


@dataclass(frozen=True)
class Convention:
    """Maps the attributes and log records of one family of senders to Wakeline's span fields.

    `attributes` lists the attribute names of each field, in order of precedence. `roles` maps the lower-case values of
    `role_attribute`. `preprocess` receives the spans of one request, may rewrite them in place, and returns those to
    store. `read_log_record` returns None for a record that is not this convention's, or that has no content.
    """

    attributes: Mapping[Field, tuple[str, ...]] = field(default_factory=dict)
    role_attribute: str | None = None
    roles: Mapping[str, SpanRole] = field(default_factory=dict)
    preprocess: Callable[[list[RawSpan]], list[RawSpan]] | None = None
    read_log_record: Callable[[RawLogRecord], LogContent | None] | None = None


def parse_json_text(value: Any) -> Any:
    """Decodes a JSON object or array that was sent as text, since data is masked and searched better than its text."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return msgspec.json.decode(value)
    return value


def parse_json_value(value: Any) -> Any:
    """Like `parse_json_text`, but also decodes a JSON string, which is how senders encode a tool's text result."""
    if isinstance(value, str) and value.startswith('"'):
        with contextlib.suppress(ValueError):
            return msgspec.json.decode(value)
    return parse_json_text(value)


def parse_count(value: Any) -> int:
    """Returns `value` as an integer, or 0 if it is not one."""
    try:
        return int(value or 0)
    except (TypeError, ValueError, OverflowError):
        return 0


def gather_numbered_messages(attributes: Json, prefixes: tuple[str, ...]) -> None:
    """Replaces attributes such as `PREFIX0.role` with one list of messages, under the name PREFIX."""
    messages: dict[str, dict[int, Json]] = {}
    for name in [name for name in attributes if name.startswith(prefixes)]:
        prefix = next(filter(name.startswith, prefixes))
        if match := _NUMBERED_SUFFIX.fullmatch(name, len(prefix)):
            messages.setdefault(prefix, {}).setdefault(int(match[1]), {})[match[2]] = attributes.pop(name)
    for prefix, by_index in messages.items():
        attributes[prefix] = [by_index[index] for index in sorted(by_index)]


def unwrap_tool_message(value: Any) -> Any:
    """Returns the content of a serialized LangChain ToolMessage that succeeded, and any other value unchanged."""
    fields = isinstance(value, dict) and (value.get("data") or value.get("kwargs"))
    if isinstance(fields, dict) and fields.get("type") == "tool" and fields.get("status") != "error":
        return value if fields.get("artifact") else fields.get("content")
    return value
