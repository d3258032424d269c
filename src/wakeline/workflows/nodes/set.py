"""The `set` node."""

from typing import Literal

from wakeline.workflows.expressions.fields import Json, Scope
from wakeline.workflows.nodes.base import DataField, Node
from wakeline.workflows.nodes.execution import NodeTry
from wakeline.workflows.nodes.values import PreparedValue


class SetNode(Node, title="Set"):
    """Gives a value a name. Its output is {value}."""

    output_names = ("value",)
    is_pure = True

    type: Literal["set"]
    value: DataField

    def resolve_inputs(self, scope: Scope) -> Json:
        return {"value": self.value(scope)}

    async def execute(self, node_try: NodeTry) -> PreparedValue:
        return await node_try.prepare_output(node_try.inputs)
