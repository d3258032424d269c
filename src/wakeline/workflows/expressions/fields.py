"""Compiles the fields of a definition that may contain `{{ expressions }}`, and evaluates them in a scope."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from wakeline.core import large_json
from wakeline.core.cpu_queue import CpuQueue
from wakeline.core.errors import ExecutionFailed
from wakeline.workflows.expressions import comparisons, engine
from wakeline.workflows.expressions.compiler import CompiledTemplate, Tag, split_template
from wakeline.workflows.expressions.metering import (
    INLINE_BUDGET_BYTES,
    Budget,
    ExpressionError,
    ValuePath,
    inline_budget,
    quote_url_value,
    to_text,
)
from wakeline.workflows.hints import describe_type

T = TypeVar("T")
Json = dict[str, Any]
Scope = Mapping[str, Any]
FieldForm = Literal["data", "text", "url", "condition"]
_Evaluate = Callable[[Scope, Budget], Any]


class _NeedsThread(Exception):
    """Raised when an evaluation on the event loop fails or exceeds the inline budget."""


async def evaluate_fields(queue: CpuQueue, function: Callable[[Any], T], scope: Scope) -> T:
    """Calls `function`, which evaluates fields and has no side effects, without blocking the event loop.

    Most calls fit in the inline budget. Any other is abandoned and repeated in `queue`, with the full budget.
    """
    token = inline_budget.set(Budget(INLINE_BUDGET_BYTES))
    try:
        return function(scope)
    except _NeedsThread:
        pass
    finally:
        inline_budget.reset(token)
    return await queue.run(function, scope)


class CompiledField:
    """A field that is compiled once, and is called with a scope to evaluate it.

    `form` selects the result: JSON data, text, a URL with percent-encoded values, or a condition. `paths` lists the
    values that it reads. `describe_location` returns its name and line for error messages.
    """

    __slots__ = ("_evaluate", "_form", "_is_small", "describe_location", "paths", "source")

    def __init__(self, source: Any, form: FieldForm = "data") -> None:
        self.source = source
        self.paths: list[ValuePath] = []
        self.describe_location: Callable[[], str] = lambda: "an expression"
        self._form = form
        self._is_small = large_json.is_small(source)
        if form == "condition" and isinstance(source, str):
            source = source if source.lstrip().startswith("{{") else f"{{{{ {source} }}}}"
            # Text around an expression would make the condition always true.
            if not _find_only_tag(list(split_template(source))):
                example = "`nodes.check.value > 3 and inputs.strict`"
                raise ExpressionError(f"a condition is one expression, such as {example}")
        self._evaluate = self._compile_value(source)

    def __call__(self, scope: Scope) -> Any:
        budget = inline_budget.get()
        if budget and not self._is_small:
            raise _NeedsThread
        try:
            value = self._evaluate(scope, budget or Budget())
            if self._form == "condition":
                return comparisons.check_condition(value)
            return to_text(value) if self._form in ("text", "url") else value
        except ValueError as error:
            raise self.make_error(str(error)) from None

    def evaluate_as(self, expected_type: type, scope: Scope) -> Any:
        """Evaluates it, and raises `expression_error` unless the value has `expected_type`."""
        value = self(scope)
        # In JSON Schema, 2.0 is an integer.
        if expected_type is int and isinstance(value, float) and value.is_integer():
            return int(value)
        if isinstance(value, bool) or not isinstance(value, expected_type):
            expected = "a whole number" if expected_type is int else describe_type(expected_type())
            raise self.make_error(f"it must be {expected}, and is {describe_type(value)}")
        return value

    def make_error(self, cause: str) -> Exception:
        if inline_budget.get():
            # The cause may be the inline budget, and `describe_location` may parse the whole definition.
            return _NeedsThread()
        return ExecutionFailed("expression_error", f"In {self.describe_location()}: {cause}.")

    def _compile_value(self, source: Any, *, is_nested: bool = False) -> _Evaluate:
        if isinstance(source, dict):
            if any(map(_is_template, source)):
                raise ExpressionError('a key is not evaluated; make the object one expression: "{{ {inputs.key: 1} }}"')
            fields = {key: self._compile_value(child, is_nested=True) for key, child in source.items()}
            return lambda scope, budget: {key: field(scope, budget) for key, field in fields.items()}
        if isinstance(source, list):
            items = [self._compile_value(child, is_nested=True) for child in source]
            return lambda scope, budget: [item(scope, budget) for item in items]
        if not isinstance(source, str) or not _is_template(source):
            return lambda scope, budget: source
        parts = list(split_template(source))
        # A block scalar ends in a newline, which must not turn a list into text.
        tag = _find_only_tag(parts) if self._form != "text" else None
        if tag and (path := tag.path):
            self.paths.append(path)
            if is_nested:
                return lambda scope, budget: budget.charge_value(path.read(scope))
            return lambda scope, budget: path.read(scope)
        segments = [part if isinstance(part, str) else not (part.left or part.right) and part.path for part in parts]
        if not tag and all(segments):
            return self._compile_interpolation([segment for segment in segments if segment])
        template = CompiledTemplate([tag] if tag else parts, is_text=not tag, is_url=self._form == "url")
        self.paths += template.free_paths
        code, paths = template.code, template.paths
        return lambda scope, budget: engine.run_code(code, paths, scope, budget, is_text=not tag)

    def _compile_interpolation(self, parts: list[str | ValuePath]) -> _Evaluate:
        """Compiles text whose tags only read paths. Most text is of this kind, and needs no engine."""
        self.paths += [part for part in parts if isinstance(part, ValuePath)]
        # A value at the start of a URL is its base, and is not percent-encoded.
        convert = quote_url_value if self._form == "url" else to_text
        return lambda scope, budget: "".join(
            part if isinstance(part, str) else budget.charge_value((convert if index else to_text)(part.read(scope)))
            for index, part in enumerate(parts)
        )


def _is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def _find_only_tag(parts: list[str | Tag]) -> Tag | None:
    match [part for part in parts if part != "\n"]:
        case [Tag(kind="{") as tag]:
            return tag
    return None
