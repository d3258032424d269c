"""The list of node types."""

from typing import Annotated, get_args

from pydantic import Field

from wakeline.workflows.nodes.agent import AgentNode
from wakeline.workflows.nodes.approval import ApprovalNode
from wakeline.workflows.nodes.base import Node
from wakeline.workflows.nodes.http import HttpNode
from wakeline.workflows.nodes.loop import LoopNode
from wakeline.workflows.nodes.set import SetNode
from wakeline.workflows.nodes.shell import ShellNode
from wakeline.workflows.nodes.subflow import SubflowNode
from wakeline.workflows.nodes.tool import ToolNode

# A new node type is added here.
_NodeUnion = AgentNode | ShellNode | HttpNode | ToolNode | SetNode | ApprovalNode | LoopNode | SubflowNode

AnyNode = Annotated[_NodeUnion, Field(discriminator="type")]
NODE_CLASSES: dict[str, type[Node]] = {
    get_args(node_class.model_fields["type"].annotation)[0]: node_class for node_class in get_args(_NodeUnion)
}

# Resolves the forward reference to `AnyNode` in a loop's body.
LoopNode.model_rebuild()
