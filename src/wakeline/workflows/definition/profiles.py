"""Finds the profiles that a workflow may use. Its policy is fixed before it runs, and must satisfy them all."""

import contextlib
import itertools
import math
from collections import defaultdict
from typing import Any

from wakeline.core.errors import ExecutionFailed, InvalidInputError
from wakeline.workflows.definition.model import Workflow
from wakeline.workflows.definition.program import Program
from wakeline.workflows.expressions.fields import CompiledField
from wakeline.workflows.expressions.metering import to_json
from wakeline.workflows.nodes.agent import AgentNode
from wakeline.workflows.nodes.subflow import SubflowNode

# All values that a field or an input can have, or None if they are known only at run time.
PossibleValues = list[Any] | None

_MAX_COMBINATIONS = 64


def find_profiles(program: Program, inputs: dict[str, Any], usable: set[str]) -> set[str]:
    """Returns the profiles' names. A subflow's profile that is known only at run time counts as all of `usable`."""
    analysis, names = _InputAnalysis(program, inputs), set()
    for workflow in program.workflows:
        for path, node in workflow.walk_nodes():
            if not isinstance(node, AgentNode):
                continue
            if workflow is program.main or not node.profile.paths:
                try:
                    names.add(node.resolve_profile(inputs))
                except ExecutionFailed as error:
                    raise InvalidInputError("invalid_inputs", f"Node {path}: {error.message}") from None
            else:
                choices = analysis.find_field_values(workflow, node.profile)
                names |= usable if choices is None else usable.intersection(choices)
    return names


class _InputAnalysis:
    """Follows a subflow's inputs back through its callers, as far as they depend on nothing but inputs."""

    def __init__(self, program: Program, inputs: dict[str, Any]) -> None:
        self._values_by_input: dict[tuple[int, str], PossibleValues] = {
            (id(program.main), key): [value] for key, value in inputs.items()
        }
        self._callers = defaultdict[int, list[tuple[Workflow, SubflowNode]]](list)
        for workflow in program.workflows:
            for _, node in workflow.walk_nodes():
                if isinstance(node, SubflowNode):
                    self._callers[id(program.subflows[node.workflow])].append((workflow, node))

    def find_field_values(self, workflow: Workflow, field: CompiledField) -> PossibleValues:
        if any(path.keys[0] != "inputs" or len(path.keys) < 2 for path in field.paths):
            return None
        names = {path.keys[1] for path in field.paths} & workflow.inputs.keys()
        choices_by_name = {
            name: choices for name in names if (choices := self._find_input_values(workflow, name)) is not None
        }
        if len(choices_by_name) < len(names) or math.prod(map(len, choices_by_name.values())) > _MAX_COMBINATIONS:
            return None
        results = []
        for values in itertools.product(*choices_by_name.values()):
            # The node fails on such values, and so uses no profile.
            with contextlib.suppress(ExecutionFailed):
                results.append(field({"inputs": dict(zip(choices_by_name, values, strict=True))}))
        return results

    def _find_input_values(self, workflow: Workflow, name: str) -> PossibleValues:
        if (key := (id(workflow), name)) not in self._values_by_input:
            self._values_by_input[key] = self._collect_passed_values(workflow, name)
        return self._values_by_input[key]

    def _collect_passed_values(self, workflow: Workflow, name: str) -> PossibleValues:
        # Keyed by JSON, since 1 and True are equal in Python.
        values_by_json: dict[str, Any] = {}
        for caller, node in self._callers[id(workflow)]:
            arguments = node.inputs.source if node.inputs else {}
            if not isinstance(arguments, dict):
                return None
            default = [workflow.inputs[name].get("default")]
            choices = self.find_field_values(caller, CompiledField(arguments[name])) if name in arguments else default
            if choices is None:
                return None
            values_by_json |= {to_json(value): value for value in choices}
            if len(values_by_json) > _MAX_COMBINATIONS:
                return None
        return list(values_by_json.values())
