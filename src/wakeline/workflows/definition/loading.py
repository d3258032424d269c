"""Turns the source of a definition into a `Workflow`, or into an error that names the node, line and cause."""

import functools
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from wakeline.core.errors import InvalidInputError, TooLargeError
from wakeline.workflows.definition.document import DefinitionError, LineFinder, Location, check_json, parse_document
from wakeline.workflows.definition.linking import MAX_PROBLEMS, Linker
from wakeline.workflows.definition.model import Workflow
from wakeline.workflows.hints import describe_unknown_name
from wakeline.workflows.nodes.registry import NODE_CLASSES

MAX_NODES = 10_000

_MAX_PROBLEMS_IN_MESSAGE = 5
_MESSAGE_BY_ERROR_TYPE = {
    "missing": "is required",
    "union_tag_not_found": "it needs a type",
    "too_short": "must not be empty",
    "list_type": "must be a list, such as [a, b]",
    **dict.fromkeys(("dict_type", "model_type", "model_attributes_type"), "must be a mapping of names to values"),
}


def load_workflow(definition: str | dict[str, Any]) -> Workflow:
    """Parses, validates and links `definition`. Raises `invalid_definition` or `too_many_nodes`."""
    # A definition that is not text has no line numbers.
    find_line: LineFinder = dict[Location, int]().get
    try:
        document, find_line = parse_document(definition) if isinstance(definition, str) else (definition, find_line)
        if _count_nodes(document) > MAX_NODES:
            raise TooLargeError(
                "too_many_nodes", f"A definition may have {MAX_NODES:,} nodes at most; use a loop or subflows."
            )
        check_json(document)
        workflow = Workflow.model_validate(document)
        problems = Linker(workflow, find_line).link_workflow()
    except DefinitionError as problem:
        problems = [problem]
    except ValidationError as error:
        problems = [_convert_error(details) for details in error.errors(include_input=False)[:MAX_PROBLEMS]]
    if problems:
        raise _make_error(problems, find_line)
    return workflow


@functools.cache
def get_json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Workflow.model_json_schema()}


def _count_nodes(document: Any) -> int:
    containers = [document]
    for container in containers:
        nodes = container.get("nodes") if isinstance(container, dict) else None
        if isinstance(nodes, dict) and len(containers) <= MAX_NODES + 1:
            containers += nodes.values()
    return len(containers) - 1


def _convert_error(details: ErrorDetails) -> DefinitionError:
    location: Location = ()
    remaining, node_type = details["loc"], None
    # After each node's id pydantic puts its type, which is not part of the document.
    while len(remaining) > 2 and remaining[0] == "nodes":
        location, node_type, remaining = (*location, *remaining[:2]), remaining[2], remaining[3:]
    location += tuple(part for part in remaining if part != "[key]")
    if details["type"] == "extra_forbidden":
        model = NODE_CLASSES[str(node_type)] if node_type else Workflow
        fields = [field.alias or name for name, field in model.model_fields.items()]
        return DefinitionError(location, describe_unknown_name("field", str(location[-1]), fields))
    if details["type"] == "union_tag_invalid":
        return DefinitionError((*location, "type"), describe_unknown_name("type", details["ctx"]["tag"], NODE_CLASSES))
    message = details["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return DefinitionError(location, _MESSAGE_BY_ERROR_TYPE.get(details["type"], message))


def _make_error(problems: list[DefinitionError], find_line: LineFinder) -> InvalidInputError:
    details, sentences = [], []
    for problem in problems:
        ids, field = [], problem.location
        while len(field) > 1 and field[0] == "nodes":
            ids.append(str(field[1]))
            field = field[2:]
        node, line = ".".join(ids) or None, problem.line or find_line(problem.location)
        message = f"{'.'.join(map(str, field))}: {problem.message}" if field else problem.message
        details.append({"node": node, "line": line, "message": message})
        position = ", ".join(part for part in (node and f"node {node}", line and f"line {line}") if part)
        sentences.append(f"{position}: {message}" if position else message)
    if len(sentences) > _MAX_PROBLEMS_IN_MESSAGE:
        sentences[_MAX_PROBLEMS_IN_MESSAGE:] = ["and more"]
    listing = f" {sentences[0]}" if len(sentences) == 1 else "".join(f"\n  {sentence}" for sentence in sentences)
    return InvalidInputError("invalid_definition", f"The definition is not valid:{listing}", problems=details)
