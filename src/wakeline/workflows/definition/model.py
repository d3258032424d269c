"""The model of a whole workflow. With the node types, it generates the published schema."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from wakeline.workflows.expressions.fields import Json, Scope
from wakeline.workflows.json_schemas import find_violation
from wakeline.workflows.nodes.base import DataField, Identifier, JsonSchema, Name, Node, require_pattern
from wakeline.workflows.nodes.loop import LoopNode
from wakeline.workflows.nodes.registry import AnyNode

_OutputName = Annotated[
    str, require_pattern(r"(?s)(?!.*\{[{%]).*", "a fixed name, and an output's name is not evaluated")
]


def _validate_default(schema: Json) -> Json:
    if schema.get("default") is not None and (violation := find_violation(schema, schema["default"])):
        raise ValueError(f"its default does not fit it: {violation}")
    return schema


class Workflow(BaseModel):
    """A Wakeline workflow."""

    model_config = ConfigDict(extra="forbid", strict=True)

    name: Name = "workflow"
    description: str | None = None
    inputs: dict[Identifier, Annotated[JsonSchema, AfterValidator(_validate_default)]] = Field(
        default_factory=dict, description="A JSON Schema for each. One with no default is required."
    )
    nodes: dict[Identifier, AnyNode] = Field(min_length=1)
    outputs: dict[_OutputName, DataField] = Field(default_factory=dict)

    @cached_property
    def secrets(self) -> set[str]:
        """The names of the secrets that its expressions read. The linker fills it."""
        return set()

    def resolve_outputs(self, scope: Scope) -> Json:
        return {name: field(scope) for name, field in self.outputs.items()}

    def walk_nodes(self) -> Iterator[tuple[str, Node]]:
        """Yields each node, also those in loops, with a path that has no indexes, such as `each.judge`."""
        return _walk_nodes(self.nodes, "")


def _walk_nodes(nodes: Mapping[str, Node], prefix: str) -> Iterator[tuple[str, Node]]:
    for name, node in nodes.items():
        yield prefix + name, node
        if isinstance(node, LoopNode):
            yield from _walk_nodes(node.nodes, f"{prefix}{name}.")
