"""Describes Wakeline's public interfaces as JSON, and lists the names that users' programs depend on."""

import inspect
import typing

import typer

from wakeline.cli.main import app
from wakeline.client import Client
from wakeline.config import Config


def describe_interfaces(http):
    """`http` is an admin's client for a running server."""
    list_tools = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    mcp = http.post("/mcp", json=list_tools, headers={"Accept": "application/json, text/event-stream"})
    return {
        "openapi": http.get("/openapi.json").raise_for_status().json(),
        "workflow": http.get("/v1/workflow-schema").raise_for_status().json(),
        "config": Config.model_json_schema(),
        "mcp": mcp.raise_for_status().json()["result"]["tools"],
        "cli": sorted(list_command_names(typer.main.get_command(app), "wakeline")),
        "client": sorted(list_client_names()),
        "metrics": sorted(list_metric_names(http.get("/metrics").raise_for_status().text)),
    }


def list_names(interface, description):
    """Returns the set of names in `description`, which is `describe_interfaces(…)[interface]`."""
    match interface:
        case "openapi":
            return set(list_route_names(description))
        case "workflow" | "config":
            return set(list_schema_names(description, description, interface))
        case "mcp":
            schemas = {tool["name"]: tool["inputSchema"] for tool in description}
            return {name for tool, schema in schemas.items() for name in list_schema_names(schema, schema, tool)}
        case _:
            return set(description)


def list_schema_names(schema, document, path, ancestor_refs=()):
    """Yields the path of each property and enum value. Names of definitions are internal, and are left out."""
    if not isinstance(schema, dict):
        return
    yield path
    if (ref := schema.get("$ref")) and ref not in ancestor_refs:
        target = document
        for key in ref.split("/")[1:]:
            target = target[key]
        yield from list_schema_names(target, document, path, (*ancestor_refs, ref))
    for value in [schema["const"]] if "const" in schema else schema.get("enum", ()):
        yield f"{path}={value}"
    children = [(f"{path}.{name}", child) for name, child in schema.get("properties", {}).items()]
    children += [(f"{path}.*", child) for child in schema.get("patternProperties", {}).values()]
    children += [(f"{path}.*", schema.get("additionalProperties")), (f"{path}[]", schema.get("items"))]
    children += [(path, child) for keyword in ("anyOf", "oneOf", "allOf") for child in schema.get(keyword, ())]
    children += [(path, schema.get(keyword)) for keyword in ("then", "else")]
    for child_path, child in children:
        yield from list_schema_names(child, document, child_path, ancestor_refs)


def list_route_names(document):
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield (route := f"{method.upper()} {path}")
            for parameter in operation.get("parameters", ()):
                yield from list_schema_names(parameter["schema"], document, f"{route} ?{parameter['name']}")
            for label, body in {"request": operation.get("requestBody", {}), **operation["responses"]}.items():
                for content in body.get("content", {}).values():
                    yield from list_schema_names(content.get("schema"), document, f"{route} {label}")
    for name in ("ClientMessage", "Frame"):
        yield from list_schema_names(document["components"]["schemas"][name], document, f"WebSocket {name}")


def list_command_names(command, path):
    yield path
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    yield from (f"{path} <argument {index}>" for index in range(len(arguments)))
    for option in (parameter for parameter in command.params if parameter not in arguments):
        for flag in (*option.opts, *option.secondary_opts):
            yield f"{path} {flag}"
            choices = typing.get_args(option.type_descriptor.annotation)
            yield from (f"{path} {flag}={choice}" for choice in choices if isinstance(choice, str))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_command_names(subcommand, f"{path} {name}")


def list_client_names():
    for name, method in inspect.getmembers(Client, inspect.isfunction):
        if name.startswith("_") and not name.startswith("__"):
            continue
        yield f"Client.{name}"
        for index, parameter in enumerate(list(inspect.signature(method).parameters.values())[1:]):
            yield f"Client.{name}({parameter.name})"
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield f"Client.{name}({parameter.name} at index {index})"
            if parameter.default is not parameter.empty:
                yield f"Client.{name}({parameter.name} is optional)"


def list_metric_names(exposition):
    """Yields each metric with its type. Labels are left out, since they appear only once a metric has samples."""
    for line in exposition.splitlines():
        if line.startswith("# TYPE wakeline_"):
            yield line.removeprefix("# TYPE ")
