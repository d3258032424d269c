"""Exposes JSON data to MiniJinja through views that charge each read to a budget.

MiniJinja's fuel limits loops, but does not count the work done on many references to one large value.
"""

import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec

from wakeline.core import large_json
from wakeline.core.limits import MIB
from wakeline.workflows.hints import describe_type

# MiniJinja's instruction limit.
MAX_FUEL = 2_000_000
BUDGET_BYTES = 64 * MIB
# What an evaluation on the event loop may use before it is repeated in a thread.
INLINE_FUEL = 10_000
INLINE_BUDGET_BYTES = 128 * 1024
READ_COST_BYTES = 48
# Replaces an undefined value, which MiniJinja would otherwise turn into null.
UNDEFINED_SENTINEL = object()
UNDEFINED_MESSAGE = "a value is undefined; give it a `| default(...)`, or an `else`"


class ExpressionError(ValueError):
    """Raised when an expression cannot be compiled or evaluated. Its message is the cause, without a location."""


class ValuePath(NamedTuple):
    """A variable and the constant keys after it. It is `optional` if `default` or `is defined` follows it."""

    keys: tuple[Any, ...]
    optional: bool = False

    def read(self, scope: Any) -> Any:
        """Returns the value in `scope`. Raises `ExpressionError` if it is undefined."""
        value = scope
        for depth, key in enumerate(self.keys):
            try:
                if not isinstance(key, str):
                    key = str(key) if isinstance(value, dict) else key
                elif isinstance(value, str):
                    raise TypeError
                value = value[key]
            except (LookupError, TypeError):
                raise ExpressionError(self._describe_undefined(depth, value)) from None
        return value

    def _describe_undefined(self, depth: int, parent: Any) -> str:
        name = ".".join(map(str, self.keys[: depth + 1]))
        if depth == 1 and self.keys[0] == "nodes":
            return f"{name} is undefined, because that node did not complete; give it a `| default(...)`"
        if isinstance(parent, dict) and self.keys[0] != "secrets":
            return f"{name} is undefined; the keys there are {', '.join(list(parent)[:12])[:300] or 'none'}"
        return f"{name} is undefined; its parent is {describe_type(parent)}"


class Budget:
    """The bytes that one field may still read and create. `missing_key_message` describes the last failed lookup."""

    __slots__ = ("error", "missing_key_message", "remaining")

    def __init__(self, size: int = BUDGET_BYTES) -> None:
        self.remaining = size
        self.error: str | None = None
        self.missing_key_message: str | None = None

    def charge(self, size: int) -> None:
        self.remaining -= size
        if self.remaining < 0:
            # It is also stored, since MiniJinja treats an error in an iterator as the end of the iteration.
            self.error = f"it handles more than the limit of {BUDGET_BYTES // MIB} MiB; do this work in a shell node"
            raise ExpressionError(self.error)

    def charge_value(self, value: Any) -> Any:
        self.charge(len(value) if isinstance(value, str) else len(_encode_json(value)))
        return value


current_budget: ContextVar[Budget] = ContextVar("budget")
# Set during an evaluation on the event loop, whose fields all share it.
inline_budget: ContextVar[Budget | None] = ContextVar("inline_budget", default=None)


def _encode_json(value: Any) -> bytes:
    if large_json.is_small(value):
        return msgspec.json.encode(value)
    if budget := inline_budget.get():
        budget.charge(BUDGET_BYTES)
    return large_json.encode(value)


def to_text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def quote_url_value(value: Any) -> str:
    if value in (".", ".."):
        raise ExpressionError(f"{value!r} cannot be put into a URL, where it would change the path")
    return quote(to_text(value), safe=":")


def to_json(value: Any, indent: int = 0) -> str:
    return msgspec.json.format(_encode_json(value), indent=indent).decode()


class View:
    """A metered list or object. It has no public attributes, since an expression could read them."""

    __slots__ = ("_data",)

    def __init__(self, data: Any) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Any]:
        return map(wrap_value, self._data)

    def __getitem__(self, key: Any) -> Any:
        try:
            return wrap_value(self._data[key])
        except (LookupError, TypeError):
            budget = current_budget.get()
            budget.missing_key_message = f"{str(key)[:100]!r} is undefined in {describe_type(self._data)} that it reads"
            raise KeyError(key) from None

    def __repr__(self) -> str:
        return unwrap_text(self)


class ObjectView(View):
    """A metered object. MiniJinja recognizes a mapping by `items`, and tries that attribute if the key is missing."""

    _lacks_items = False

    def __getitem__(self, key: Any) -> Any:
        # JSON keys are text, so `{404: gone}` has the key "404".
        key = key if isinstance(key, str) else unwrap_text(key)
        self._lacks_items = key == "items" and key not in self._data
        return super().__getitem__(key)

    @property
    def items(self) -> Any:
        if self._lacks_items:
            self._lacks_items = False
            raise AttributeError
        return lambda: [(key, wrap_value(value)) for key, value in self._data.items()]


@Sequence.register
class ListView(View):
    """A metered list."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key.strip().isdecimal():
            current_budget.get().error = "a list's index is a number; make the text a number with `| int`"
        return super().__getitem__(key)


class PathResolver:
    """Resolves the paths of a compiled template: `_.p2` is the value at its third path."""

    __slots__ = ("_paths", "_scope")

    def __init__(self, paths: Sequence[ValuePath], scope: Any) -> None:
        self._paths, self._scope = paths, scope

    def __getitem__(self, key: str) -> Any:
        current_budget.get().missing_key_message = None
        path = self._paths[int(key[1:])]
        try:
            value = path.read(self._scope)
        except ExpressionError:
            if path.optional:
                raise KeyError(key) from None
            raise
        return wrap_value(value)


def wrap_value(value: Any) -> Any:
    """Returns JSON data in the form that MiniJinja may read, and charges for it."""
    current_budget.get().charge(READ_COST_BYTES + len(value) if isinstance(value, str) else READ_COST_BYTES)
    if isinstance(value, dict):
        return ObjectView(value)
    return ListView(value) if isinstance(value, list) else value


def unwrap_value(value: Any) -> Any:
    """Converts a value from MiniJinja to JSON data, and charges for it."""
    if isinstance(value, View):
        return current_budget.get().charge_value(value._data)
    current_budget.get().charge(len(value) if isinstance(value, str) else 8)
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return str(value) if isinstance(value, str) else value
    if isinstance(value, dict):
        return {to_text(unwrap_value(key)): unwrap_value(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [unwrap_value(child) for child in value]
    raise ExpressionError(
        UNDEFINED_MESSAGE if value is UNDEFINED_SENTINEL else "it makes a value that JSON cannot hold"
    )


def bind_local(resolver: PathResolver, name: str, value: Any) -> PathResolver:
    """Returns a resolver for the paths that start at the `for` variable `name`.

    Each use is charged, or nested loops could double a value at no cost.
    """
    return PathResolver(resolver._paths, {name: value._data if isinstance(value, View) else unwrap_value(value)})


def unwrap_text(value: Any) -> str:
    return to_text(unwrap_value(value))
