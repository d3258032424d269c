"""A submitted workflow together with its subflows, parsed and linked."""

import functools
from collections.abc import Awaitable, Callable, Iterator, Mapping

from wakeline.api_models.workflows import GraphNode, WorkflowOutline
from wakeline.core import large_json
from wakeline.core.checkpoints import (
    DefinitionSource,
    IterationSnapshot,
    NodeResult,
    NodeStart,
    WorkflowPlan,
    get_parent_path,
)
from wakeline.core.errors import ExecutionFailed, InvalidInputError
from wakeline.workflows.definition.inputs import validate_inputs
from wakeline.workflows.definition.loading import load_workflow
from wakeline.workflows.definition.model import Workflow
from wakeline.workflows.expressions.fields import Json
from wakeline.workflows.nodes.base import Node
from wakeline.workflows.nodes.loop import LoopNode
from wakeline.workflows.nodes.subflow import SubflowNode


def parse_workflow(definition: DefinitionSource) -> Workflow:
    """Like `load_workflow`, with a cache, since a definition is parsed when it is submitted and again when it runs."""
    return _parse_encoded(large_json.encode(definition))


@functools.lru_cache(maxsize=16)
def _parse_encoded(encoded: bytes) -> Workflow:
    return load_workflow(large_json.decode(encoded))


def build_outline(workflow: Workflow) -> WorkflowOutline:
    graph = _build_graph(workflow.nodes)
    return WorkflowOutline(name=workflow.name, description=workflow.description, inputs=workflow.inputs, graph=graph)


def _build_graph(nodes: Mapping[str, Node]) -> list[GraphNode]:
    return [
        GraphNode(
            id=name,
            type=node.type,
            needs=list(node.sibling_dependencies),
            nodes=_build_graph(node.nodes if isinstance(node, LoopNode) else {}),
        )
        for name, node in nodes.items()
    ]


class Program:
    """The workflows of `plan`. `secrets` holds the names of the secrets that any of them reads."""

    def __init__(self, plan: WorkflowPlan) -> None:
        self.main = parse_workflow(plan.definition)
        self.subflows = {name: parse_workflow(definition) for name, definition in plan.subflows.items()}
        self.workflows = (self.main, *self.subflows.values())
        self.secrets = {name for workflow in self.workflows for name in workflow.secrets}
        self.secret_placeholders = {name: f"{{{{ secrets.{name} }}}}" for name in self.secrets}
        self._plan = plan
        self._dependents: dict[int, dict[str, list[str]]] = {}

    def build_scope(self, inputs: Json) -> Json:
        return {"inputs": inputs, "nodes": {}, "secrets": self.secret_placeholders}

    def validate_subflow_inputs(self, subflow: str, inputs: Json) -> Json:
        try:
            return validate_inputs(self.subflows[subflow], inputs)
        except InvalidInputError as error:
            raise ExecutionFailed(error.code, error.message) from None

    def get_dependents(self, nodes: Mapping[str, Node]) -> dict[str, list[str]]:
        """Returns, for each of a graph's `nodes`, the siblings that wait for it."""
        if id(nodes) not in self._dependents:
            dependents = self._dependents[id(nodes)] = {name: [] for name in nodes}
            for name, node in nodes.items():
                for need in node.sibling_dependencies:
                    dependents[need].append(name)
        return self._dependents[id(nodes)]

    def walk_path(self, path: str) -> Iterator[tuple[str, Node]]:
        """Yields the path and the node of each segment of `path` except indexes. Stops at the first invalid segment."""
        nodes: Mapping[str, Node] = self.main.nodes
        segments, expects_index = path.split("."), False
        for depth, name in enumerate(segments, 1):
            if expects_index and name.isdecimal():
                expects_index = False
                continue
            if expects_index or (node := nodes.get(name)) is None:
                return
            yield ".".join(segments[:depth]), node
            expects_index = isinstance(node, LoopNode)
            if isinstance(node, SubflowNode):
                nodes = self.subflows[node.workflow].nodes
            else:
                nodes = node.nodes if isinstance(node, LoopNode) else {}

    def find_loop(self, path: str) -> LoopNode | None:
        node = dict(self.walk_path(path)).get(path)
        return node if isinstance(node, LoopNode) else None

    def restore_iteration(self, snapshot: IterationSnapshot) -> tuple[LoopNode, Json]:
        """Returns the loop and the scope in which the iteration of `snapshot` runs."""
        loop = self.find_loop(get_parent_path(snapshot.path))
        assert loop is not None
        return loop, snapshot.scope | {"secrets": self.secret_placeholders}

    async def build_snapshot(
        self,
        path: str,
        load_start: Callable[[str], Awaitable[NodeStart | None]],
        load_result: Callable[[str], Awaitable[NodeResult | None]],
    ) -> IterationSnapshot | None:
        """Rebuilds the scope of the iteration at `path` from its checkpoints. Returns None if it never started."""
        base = self._plan.only
        scope = base.scope if base else {"inputs": self._plan.inputs, "nodes": {}}
        for node_path, node in self.walk_path(path):
            if base and len(node_path) < len(base.path):
                continue
            prefix = node_path[: node_path.rfind(".") + 1]
            results = {name: await load_result(prefix + name) for name in node.sibling_dependencies}
            outputs = {
                name: result.output for name, result in results.items() if result and result.status == "completed"
            }
            index = path.removeprefix(f"{node_path}.").partition(".")[0]
            start = await load_start(node_path if isinstance(node, SubflowNode) else f"{node_path}.{index}")
            if start is None:
                return None
            if isinstance(node, SubflowNode):
                scope = {"inputs": start.given, "nodes": {}}
            else:
                scope = scope | start.given | {"index": int(index), "nodes": scope["nodes"] | outputs}
        key = base.key if base and base.path == path else ""
        return IterationSnapshot(path, scope, key) if await load_start(path) else None
