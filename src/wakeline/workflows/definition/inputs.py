"""Validates a workflow's inputs against their declarations."""

from typing import Any

from wakeline.core.errors import InvalidInputError
from wakeline.workflows.definition.document import DefinitionError, check_json
from wakeline.workflows.definition.model import Workflow
from wakeline.workflows.hints import describe_unknown_name
from wakeline.workflows.json_schemas import find_violation


def validate_inputs(workflow: Workflow, values: dict[str, Any]) -> dict[str, Any]:
    """Returns `values` with the defaults filled in. Raises `InvalidInputError` for the first invalid input."""
    try:
        check_json(values)
    except DefinitionError as problem:
        raise _make_error(f"{'.'.join(map(str, problem.location))}: {problem.message}") from None
    for name in values:
        if name not in workflow.inputs:
            raise _make_error(describe_unknown_name("input", name, workflow.inputs))
    inputs = {}
    for name, schema in workflow.inputs.items():
        if name not in values and "default" not in schema:
            raise _make_error(f"{name} is required, and is missing")
        inputs[name] = value = values[name] if name in values else schema["default"]
        # A default was checked with the definition. It may be null, which makes an input optional.
        if value is not schema.get("default", ...) and (cause := find_violation(schema, value)):
            raise _make_error(f"{name}: {cause}")
    return inputs


def _make_error(cause: str) -> InvalidInputError:
    return InvalidInputError("invalid_inputs", f"The inputs are not valid: {cause}")
