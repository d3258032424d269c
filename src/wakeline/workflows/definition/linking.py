"""Checks each name that a definition uses, and computes the dependencies of each node."""

import functools
import graphlib
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress

from wakeline.workflows.definition.document import DefinitionError, LineFinder, Location
from wakeline.workflows.definition.model import Workflow
from wakeline.workflows.expressions.fields import CompiledField
from wakeline.workflows.hints import describe_unknown_name
from wakeline.workflows.nodes.base import Node
from wakeline.workflows.nodes.loop import LoopNode

MAX_PROBLEMS = 20

_TOP_LEVEL_VARIABLES = ("inputs", "nodes")
_OUT_OF_SCOPE_MESSAGES = {
    "item": "item is known only in the body of a for_each or count loop",
    "index": "index is known only in a loop's body",
    "previous": "previous is known only in a while or until loop",
    "secrets": "secrets work only in a shell node's env and an http node's headers",
    "nodes": "a profile is chosen before anything runs, so it may depend only on inputs",
    "null": "write none for null",
}
# The fields of a loop that are evaluated for each iteration.
_ITERATION_FIELDS = ("while", "until", "output")

_Names = tuple[str, ...]
_Nodes = Mapping[str, Node]


class _Needs(dict[str, bool]):
    """Maps each node to wait for to whether it is required: listed in `needs`, or read without a default."""

    def merge(self, other: Mapping[str, bool]) -> None:
        for name, is_required in other.items():
            self[name] = is_required or self.get(name, False)


class _TooManyProblems(Exception):
    """Stops the linker after `MAX_PROBLEMS`."""


class Linker:
    """Sets the needs of each node in `workflow`, and collects the names of its secrets.

    In its methods, `visible` holds the nodes that an expression may read, and `variables` the other names in scope.
    """

    def __init__(self, workflow: Workflow, find_line: LineFinder) -> None:
        self._workflow = workflow
        self._find_line = find_line
        self._problems: list[DefinitionError] = []

    def link_workflow(self) -> list[DefinitionError]:
        """Returns the problems that it found, which are at most `MAX_PROBLEMS`."""
        nodes = self._workflow.nodes
        with suppress(_TooManyProblems):
            self._link_graph(nodes, ("nodes",), nodes, _TOP_LEVEL_VARIABLES)
            for name, field in self._workflow.outputs.items():
                self._link_field(field, (), ("outputs", name), nodes, _TOP_LEVEL_VARIABLES)
        return self._problems

    def _add_problem(self, location: Location, message: str) -> None:
        self._problems.append(DefinitionError(location, message))
        if len(self._problems) == MAX_PROBLEMS:
            raise _TooManyProblems

    def _link_graph(self, nodes: _Nodes, location: Location, visible: _Nodes, variables: _Names) -> _Needs:
        """Returns the needs of `nodes` that are outside their graph."""
        outer_needs = _Needs()
        sibling_dependencies: dict[str, _Names] = {}
        is_sorted = True
        for name, node in nodes.items():
            needs = self._link_node(node, (*location, name), visible, variables)
            outer_needs.merge({need: is_required for need, is_required in needs.items() if need not in nodes})
            siblings = tuple(need for need in needs if need in nodes)
            is_sorted = is_sorted and all(need in sibling_dependencies for need in siblings)
            node.sibling_dependencies = sibling_dependencies[name] = siblings
            node.required_dependencies = tuple(need for need, is_required in needs.items() if is_required)
        if not is_sorted:
            self._check_for_cycles(sibling_dependencies, location)
        return outer_needs

    def _check_for_cycles(self, sibling_dependencies: dict[str, _Names], location: Location) -> None:
        try:
            graphlib.TopologicalSorter(sibling_dependencies).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            names = cycle if len(cycle) <= 10 else [*cycle[:5], "…", *cycle[-3:]]
            self._add_problem((*location, cycle[0]), f"a cycle, in which each waits for the next: {' → '.join(names)}")

    def _link_node(self, node: Node, location: Location, visible: _Nodes, variables: _Names) -> _Needs:
        needs = _Needs(dict.fromkeys(node.needs, True))
        for need in needs:
            if need not in visible:
                self._add_problem((*location, "needs"), self._describe_unknown_node(need, visible))
        for keys, field in node.iterate_fields():
            if keys[0] in node.secret_fields:
                needs.merge(self._link_field(field, location, keys, visible, (*variables, "secrets")))
            elif keys[0] in node.input_only_fields:
                needs.merge(self._link_field(field, location, keys, visible, ("inputs",)))
            elif not (isinstance(node, LoopNode) and keys[0] in _ITERATION_FIELDS):
                needs.merge(self._link_field(field, location, keys, visible, variables))
        if isinstance(node, LoopNode):
            needs.merge(self._link_loop_body(node, location, visible, variables))
        return needs

    def _link_loop_body(self, loop: LoopNode, location: Location, visible: _Nodes, variables: _Names) -> _Needs:
        for name in loop.nodes:
            if name in visible:
                self._add_problem((*location, "nodes", name), "a node outside this loop has the same id; rename one")
        variables = (*variables, "index", "previous" if loop.is_open_ended else "item")
        inner = ChainMap(loop.nodes, visible)  # type: ignore[arg-type]
        needs = self._link_graph(loop.nodes, (*location, "nodes"), inner, variables)
        for keys, field in loop.iterate_fields():
            if keys[0] in _ITERATION_FIELDS:
                field_visible = visible if keys[0] == "while" else inner
                needs.merge(self._link_field(field, location, keys, field_visible, variables))
        return _Needs({need: is_required for need, is_required in needs.items() if need not in loop.nodes})

    def _link_field(
        self, field: CompiledField, node_location: Location, keys: _Names, visible: _Nodes, variables: _Names
    ) -> _Needs:
        field.describe_location = functools.partial(_describe_location, self._find_line, node_location, keys)
        needs = _Needs()
        for path in field.paths:
            if problem := self._find_path_problem(path.keys, visible, variables):
                self._add_problem((*node_location, *keys), problem)
            elif path.keys[0] == "nodes":
                needs.merge({path.keys[1]: not path.optional})
            elif path.keys[0] == "secrets":
                self._workflow.secrets.add(path.keys[1])
        return needs

    def _find_path_problem(self, path: Location, visible: _Nodes, variables: _Names) -> str | None:
        root, *keys = map(str, path)
        if root not in variables:
            if root in visible or root in self._workflow.inputs:
                return f"unknown name {root!r}; did you mean {'nodes' if root in visible else 'inputs'}.{root}?"
            return _OUT_OF_SCOPE_MESSAGES.get(root) or describe_unknown_name("name", root, variables)
        if root == "inputs" and keys and keys[0] not in self._workflow.inputs:
            return describe_unknown_name("input", keys[0], self._workflow.inputs)
        if root == "secrets" and (len(keys) != 1 or not keys[0].isidentifier()):
            return "name one secret, as secrets.NAME"
        if root != "nodes":
            return None
        if not keys:
            return "name one node, as nodes.ID, so that it is known what to wait for"
        if keys[0] not in visible:
            return self._describe_unknown_node(keys[0], visible)
        output_names = visible[keys[0]].output_names
        if keys[1:] and keys[1] not in output_names:
            return describe_unknown_name(f"output of {keys[0]}", keys[1], output_names)
        return None

    def _describe_unknown_node(self, name: str, visible: _Nodes) -> str:
        for path, _ in self._workflow.walk_nodes():
            if path.endswith(f".{name}"):
                return f"the node {path} is known only inside its loop; use the loop's outputs, or `previous` in while"
        if dashed_name := next((other for other in visible if other.startswith(f"{name}-")), None):
            return f'unknown node {name!r}; an id with a dash is written nodes["{dashed_name}"]'
        return describe_unknown_name("node", name, visible)


def _describe_location(find_line: LineFinder, node_location: Location, keys: _Names) -> str:
    line = find_line((*node_location, *keys))
    return ".".join(keys) + (f", line {line}" if line else "")
