"""Generates docs/workflow.schema.json, and the marked blocks of the pages in docs/reference, from the source.

A block starts with `<!-- generated: NAME [ARGUMENT] -->` and ends with `<!-- end generated -->`. With `--check`, no
file is written, and the exit code is 1 if a file is stale.
"""

import ast
import inspect
import itertools
import json
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from wakeline.cli.main import app
from wakeline.client import Client
from wakeline.config import Config
from wakeline.config.values import Duration, SizeInBytes
from wakeline.core.limits import MIB
from wakeline.core.time import format_duration
from wakeline.server.app import create_app
from wakeline.workflows.definition.loading import get_json_schema

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "docs" / "reference"
WORKFLOW_SCHEMA_FILE = REFERENCE_DIRECTORY.parent / "workflow.schema.json"
BLOCK_PATTERN = re.compile(r"(<!-- generated: ([\w -]+) -->\n).*?(<!-- end generated -->)", re.DOTALL)
SHARED_OPTIONS = ("--json", "--owner", "--limit", "--offset", "--data-dir", "--config")

JsonSchema = dict[str, Any]


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(" ".join(cell.split()) for cell in row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def format_fields(schema: JsonSchema, excluded: Iterable[str] = ()) -> str:
    """Lists the properties of `schema` as code spans, with `?` after each optional one."""
    names = [name for name in schema.get("properties", ()) if name not in set(excluded)]
    return ", ".join(f"`{name}`" if name in schema.get("required", ()) else f"`{name}?`" for name in names)


def require_description(description: str | None, subject: str) -> str:
    if not description:
        raise SystemExit(f"{subject} has no description; add a docstring or help text.")
    return inspect.cleandoc(description)


def get_attribute_docstrings(model: type[BaseModel]) -> dict[str, str]:
    """Maps each field of `model` to the string literal that follows its declaration."""
    [definition] = ast.parse(inspect.getsource(model)).body
    return {
        field.target.id: following.value.value
        for field, following in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def format_default(field: FieldInfo) -> str:
    """Formats the default of a config key as it is written in the config, or returns "" if it is unset or empty."""
    default = field.default
    if default in (None, "", (), {}):
        return ""
    if Duration.__metadata__[0] in field.metadata:
        return f"`{format_duration(default)}`"
    if SizeInBytes.__metadata__[0] in field.metadata:
        return f"`{default / (1024 * MIB):g}GiB`"
    return f"`{str(default).lower() if isinstance(default, bool) else default}`"


def generate_config(table_name: str) -> Iterator[str]:
    annotation = Config.model_fields[table_name].annotation
    # A table of named tables, such as `profiles`, is annotated as dict[str, Model].
    model = (get_args(annotation) or [annotation])[-1]
    docstrings = get_attribute_docstrings(model)
    rows = [
        (f"`{key}`", format_default(field), require_description(docstrings.get(key), f"Config key {table_name}.{key}"))
        for key, field in model.model_fields.items()
    ]
    yield format_table(["Key", "Default", "Meaning"], rows)


def list_subcommands(group: Any, prefix: str = "wakeline") -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from list_subcommands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def format_parameter(parameter: Any) -> str:
    """Formats an argument or option as it is typed, such as `ID` or `--limit N`."""
    value_name = parameter.metavar or parameter.opts[0].lstrip("-").replace("-", "_").upper()
    if parameter.param_type_name == "argument":
        return value_name + ("..." if parameter.nargs == -1 and not value_name.endswith("...") else "")
    names = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return names if parameter.is_flag else f"{names} {value_name.replace('|', ' or ')}"


def describe_parameter(parameter: Any, command_name: str) -> tuple[str, str]:
    sentences = [require_description(parameter.help, f"{parameter.opts[0]} of `{command_name}`")]
    if get_origin(annotation := parameter.type_descriptor.annotation) is Literal:
        sentences.append(f"One of {', '.join(f'`{choice}`' for choice in get_args(annotation))}.")
    if parameter.default and not callable(parameter.default):
        sentences.append(f"Default: `{parameter.default}`.")
    return f"`{format_parameter(parameter)}`", " ".join(sentences)


def generate_cli() -> Iterator[str]:
    subcommands = sorted(list_subcommands(typer.main.get_command(app)), key=lambda item: item[0])
    shared_rows = {}
    sections = []
    for name, command in subcommands:
        usage, rows = [name], []
        for parameter in command.params:
            row = describe_parameter(parameter, name)
            if parameter.opts[0] not in SHARED_OPTIONS or shared_rows.setdefault(parameter.opts[0], row) != row:
                rows.append(row)
            text = format_parameter(parameter) if parameter.param_type_name == "argument" else parameter.opts[0]
            usage.append(text if parameter.required else f"[{text}]")
        sections += [f"### {name}", f"`{' '.join(usage)}`", require_description(command.help, f"`{name}`")]
        sections += [format_table(["Parameter", "Meaning"], rows)] if rows else []
    yield "## Shared options"
    yield "A subcommand lists one of these options again only if its meaning or default differs."
    yield format_table(["Option", "Meaning"], [shared_rows[option] for option in SHARED_OPTIONS])
    yield "## Subcommands"
    yield from sections


def generate_http_routes() -> Iterator[str]:
    document = create_app().openapi()
    rows_by_tag = defaultdict(list)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            cells = [require_description(operation.get("description"), route)]
            query_parameters = [
                f"`{parameter['name']}`" if parameter["required"] else f"`{parameter['name']}?`"
                for parameter in operation.get("parameters", ())
                if parameter["in"] == "query"
            ]
            if query_parameters:
                cells.append(f"Query: {', '.join(query_parameters)}")
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            # An optional body is a union of its model and null.
            if reference := body.get("anyOf", [body])[0].get("$ref"):
                cells.append(f"Body: {format_fields(document['components']['schemas'][reference.rpartition('/')[2]])}")
            rows_by_tag[operation.get("tags", ["Other"])[0]].append((f"`{route}`", "<br>".join(cells)))
    for tag, rows in rows_by_tag.items():
        yield f"## {tag[0].upper()}{tag[1:]}"
        yield format_table(["Route", "Description"], rows)


def format_signature(method: Callable[..., Any], name: str) -> str:
    """Formats the signature of `method` as written in the source, without `self`."""
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(method))).body
    del definition.args.args[0]
    return_type = "" if name == "Client" else f" -> {ast.unparse(definition.returns)}"
    return f"`{name}({ast.unparse(definition.args).replace('=', ' = ')}){return_type}`"


def generate_python_client() -> Iterator[str]:
    yield "## Client"
    yield format_signature(Client.__init__, "Client")
    yield require_description(Client.__doc__, "Client")
    for name, method in (member for base in Client.__mro__ for member in vars(base).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            yield f"### {name}"
            yield format_signature(method, name)
            yield require_description(method.__doc__, f"Client.{name}")


def generate_node_types() -> Iterator[str]:
    definitions = get_json_schema()["$defs"].values()
    schemas = [schema for schema in definitions if "const" in schema.get("properties", {}).get("type", {})]
    shared_fields = set.intersection(*(set(schema["properties"]) for schema in schemas))
    rows = []
    for schema in schemas:
        node_type = schema["properties"]["type"]["const"]
        description = require_description(schema.get("description"), f"Node type {node_type}")
        rows.append((f"[`{node_type}`](#{node_type})", format_fields(schema, shared_fields), description))
    yield format_table(["`type`", "Fields", "Description"], rows)


GENERATORS: dict[str, Callable[..., Iterator[str]]] = {
    "cli": generate_cli,
    "config": generate_config,
    "http-routes": generate_http_routes,
    "node-types": generate_node_types,
    "python-client": generate_python_client,
}


def generate_block(match: re.Match[str]) -> str:
    name, *arguments = match[2].split()
    return "\n".join([match[1], *(f"{paragraph}\n" for paragraph in GENERATORS[name](*arguments)), match[3]])


def main() -> None:
    texts = {path: BLOCK_PATTERN.sub(generate_block, path.read_text()) for path in REFERENCE_DIRECTORY.glob("*.md")}
    texts[WORKFLOW_SCHEMA_FILE] = json.dumps(get_json_schema(), indent=2) + "\n"
    stale_paths = sorted(path for path, text in texts.items() if path.read_text() != text)
    if stale_paths and "--check" in sys.argv:
        raise SystemExit(f"Stale files in docs: {', '.join(path.name for path in stale_paths)}. Run scripts/docs.")
    for path in stale_paths:
        path.write_text(texts[path])


if __name__ == "__main__":
    main()
