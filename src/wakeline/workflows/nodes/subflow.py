"""The `subflow` node. The scheduler runs its graph."""

from typing import Annotated, Literal

from wakeline.workflows.expressions.fields import Json, Scope
from wakeline.workflows.nodes.base import Name, Node, ObjectField, require_pattern


class SubflowNode(Node, title="Subflow"):
    """Runs a stored workflow. Its output is {outputs}."""

    output_names = ("outputs",)
    is_container = True

    type: Literal["subflow"]
    workflow: Annotated[Name, require_pattern(r"[^{}]+", "a stored workflow's id, which cannot be an expression")]
    inputs: ObjectField | None = None

    def resolve_inputs(self, scope: Scope) -> Json:
        return {"inputs": self.inputs.evaluate_as(dict, scope) if self.inputs else {}}
