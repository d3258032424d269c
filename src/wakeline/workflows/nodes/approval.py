"""The `approval` node."""

from typing import Literal

from wakeline.workflows.expressions.fields import Json, Scope
from wakeline.workflows.nodes.base import Node, StringField
from wakeline.workflows.nodes.execution import NodeTry
from wakeline.workflows.nodes.values import PreparedValue


class ApprovalNode(Node, title="Approval"):
    """Waits for a person, and fails if they reject it. Its output is {approved_by}."""

    output_names = ("approved_by",)

    type: Literal["approval"]
    message: StringField

    @property
    def is_repeatable(self) -> bool:
        return True

    def resolve_inputs(self, scope: Scope) -> Json:
        return {"message": self.message(scope)}

    async def execute(self, node_try: NodeTry) -> PreparedValue:
        approved_by = await node_try.request_approval("approval", node_try.inputs, self.timeout)
        return await node_try.prepare_output({"approved_by": approved_by})
