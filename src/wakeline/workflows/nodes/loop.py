"""The `loop` node. The scheduler runs its iterations."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from wakeline.workflows.expressions.fields import CompiledField, Json, Scope
from wakeline.workflows.nodes.base import ConditionField, DataField, Identifier, Node, compile_as

if TYPE_CHECKING:
    from wakeline.workflows.nodes.registry import AnyNode

MAX_CONCURRENCY = 1_000
MAX_LOOP_ITEMS = 100_000


class LoopNode(Node, title="Loop"):
    """Repeats its nodes, by one of for_each, count, while and until. Its output is {outputs, failed}."""

    output_names = ("outputs", "failed")
    is_container = True

    type: Literal["loop"]
    for_each: Annotated[CompiledField, compile_as("data", "array", "string")] | None = None
    count: Annotated[CompiledField, compile_as("data", "integer", "string")] | None = None
    while_: ConditionField = Field(None, alias="while")
    until: ConditionField = None
    max_iterations: int = Field(100, ge=1, le=MAX_LOOP_ITEMS, description="Bounds while and until.")
    concurrency: int = Field(1, ge=1, le=MAX_CONCURRENCY)
    on_error: Literal["fail_fast", "continue"] = "fail_fast"
    nodes: "dict[Identifier, AnyNode]" = Field(min_length=1)
    output: DataField | None = Field(None, description="Of each iteration. Without it, its nodes' outputs by id.")

    @model_validator(mode="after")
    def _validate_mode(self) -> Self:
        if sum(map(bool, (self.for_each, self.count, self.while_, self.until))) != 1:
            raise ValueError("a loop takes exactly one of for_each, count, while and until")
        if self.is_open_ended and self.concurrency > 1:
            raise ValueError("while and until run one iteration at a time; remove concurrency")
        if not self.is_open_ended and "max_iterations" in self.model_fields_set:
            raise ValueError("max_iterations bounds only while and until; to take the first items, slice: items[:10]")
        return self

    @property
    def is_open_ended(self) -> bool:
        return bool(self.while_ or self.until)

    def resolve_inputs(self, scope: Scope) -> Json:
        """Returns `{"items": ...}`, which is None for an open-ended loop."""
        if not (field := self.for_each or self.count):
            return {"items": None}
        value = field.evaluate_as(list if self.for_each else int, scope)
        item_count = len(value) if self.for_each else value
        if not 0 <= item_count <= MAX_LOOP_ITEMS:
            raise field.make_error(f"a loop takes from 0 to {MAX_LOOP_ITEMS:,} items, and this has {item_count:,}")
        return {"items": value if self.for_each else list(range(item_count))}

    def should_start_iteration(self, scope: Scope) -> bool:
        return self.while_ is None or bool(self.while_(scope))

    def is_last_iteration(self, scope: Scope) -> bool:
        return self.until is not None and bool(self.until(scope))

    def resolve_output(self, scope: Scope) -> Any:
        """Returns the output of the iteration whose final scope is `scope`."""
        if self.output:
            return self.output(scope)
        return {name: scope["nodes"][name] for name in self.nodes if name in scope["nodes"]}
