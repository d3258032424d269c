"""Rewrites an MCP tool's input schema to the subset of JSON Schema that model servers have in common.

One unsupported schema fails the whole request. The result accepts at least the arguments that the original accepts,
and the MCP server still validates each call, so a constraint that is removed is only stated in the description.
"""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import msgspec

Schema = dict[str, Any]

_MAX_DEPTH = 32
# llama.cpp compiles a numeric bound digit by digit, from a 64-bit integer.
_MAX_BOUND = 2**31
# Anthropic requires top-level property names to match [a-zA-Z0-9_.-]{1,64}.
_INVALID_NAME_CHARACTER = re.compile(r"[^a-zA-Z0-9_.-]")
_MAX_NAME_CHARS = 64
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_COMBINATORS = ("allOf", "anyOf", "oneOf")


class UnsupportedSchemaError(ValueError):
    """The schema cannot be adapted. The message is the reason."""


@dataclass(frozen=True, slots=True)
class AdaptedSchema:
    """`original_names` maps each renamed top-level property to the name that the MCP server expects."""

    schema: Schema
    original_names: dict[str, str]


def adapt_schema(schema: Schema) -> AdaptedSchema:
    """Returns an object schema with no top-level combinator, or raises `UnsupportedSchemaError`."""
    adapter = _Adapter(schema)
    merged = adapter.merge_object(adapter.adapt_root(), 0)
    for subschema in adapter.subschemas:
        _describe_undeclared_required(subschema)
    names = {name: _INVALID_NAME_CHARACTER.sub("_", name)[:_MAX_NAME_CHARS] or "_" for name in merged["properties"]}
    if len(set(names.values())) < len(names):
        raise UnsupportedSchemaError("two of its argument names differ only in characters that providers reject")
    merged["properties"] = {names[name]: value for name, value in merged["properties"].items()}
    merged["required"] = [names[name] for name in merged["required"] if name in names]
    if adapter.definitions:
        merged["$defs"] = adapter.definitions
    return AdaptedSchema(merged, {new: original for original, new in names.items() if new != original})


class _Adapter:
    """Copies the target of each local `$ref` to `definitions` once, so the result is linear in the input."""

    def __init__(self, root: Schema) -> None:
        self.definitions: dict[str, Schema] = {}
        self.subschemas: list[Schema] = []
        self._root = root
        self._pending_definitions: list[tuple[str, Any]] = []
        self._definition_names: dict[str, str] = {}
        self._merged_definitions: dict[str, Schema] = {}

    def adapt_root(self) -> Schema:
        adapted = self._adapt_subschema(self._root, 0)
        while self._pending_definitions:
            name, target = self._pending_definitions.pop()
            self.definitions[name] = self._adapt_subschema(target, 0)
        return adapted

    def _adapt_subschema(self, schema: Any, depth: int) -> Schema:
        _check_depth(depth)
        if not isinstance(schema, dict):
            return {}
        adapted: Schema = {}
        constraints: Schema = {}
        for keyword, value in schema.items():
            if (portable := self._adapt_keyword(keyword, value, depth + 1)) is not None:
                adapted |= portable
            elif not keyword.startswith("$") and keyword != "definitions":
                constraints[keyword] = value
        if "patternProperties" in constraints:
            adapted["additionalProperties"] = True
        if "prefixItems" in constraints:
            adapted["items"] = {}
        if adapted.get("type") == "array" or (isinstance(adapted.get("type"), list) and "array" in adapted["type"]):
            # OpenAI rejects an array schema that has no `items`.
            adapted.setdefault("items", {})
        if constraints:
            _append_description(adapted, f"Constraints: {msgspec.json.encode(constraints).decode()}")
        self.subschemas.append(adapted)
        return adapted

    def merge_object(self, schema: Schema, depth: int) -> Schema:
        """Flattens the `$ref` and the combinators of an adapted schema into one object schema."""
        _check_depth(depth)
        parts = [self.merge_object(part, depth + 1) for part in schema.get("allOf", ())]
        if reference := schema.get("$ref"):
            name = reference.rpartition("/")[2]
            if name not in self._merged_definitions:
                self._merged_definitions[name] = self.merge_object(self.definitions[name], depth + 1)
            parts.append(self._merged_definitions[name])
        alternatives = [self.merge_object(part, depth + 1) for part in schema.get("anyOf", ())]
        required = [name for part in (schema, *parts) for name in part.get("required", ())]
        merged: Schema = {key: schema[key] for key in ("description", "additionalProperties") if key in schema}
        if alternatives:
            required += sorted(set.intersection(*(set(part["required"]) for part in alternatives)))
            choices = msgspec.json.encode([part["required"] for part in alternatives]).decode()
            _append_description(merged, f"Pass all arguments of one of these sets: {choices}")
        properties = _merge_properties([schema, *parts, *alternatives])
        return {"type": "object", **merged, "properties": properties, "required": list(dict.fromkeys(required))}

    def _adapt_keyword(self, keyword: str, value: Any, depth: int) -> Schema | None:
        """Returns None if the keyword, or its value, is not portable."""
        match keyword, value:
            case "properties", dict():
                return {keyword: {name: self._adapt_subschema(child, depth) for name, child in value.items()}}
            case "items" | "additionalProperties", dict():
                return {keyword: self._adapt_subschema(value, depth)}
            case _, [_, *_] if keyword in _COMBINATORS:
                return {keyword.replace("oneOf", "anyOf"): [self._adapt_subschema(child, depth) for child in value]}
            case "$ref", str():
                return self._adapt_reference(value)
            case "required", list():
                return {keyword: list(dict.fromkeys(name for name in value if isinstance(name, str)))}
        return {keyword: value} if _is_portable(keyword, value) else None

    def _adapt_reference(self, reference: str) -> Schema:
        """A remote or dangling reference becomes a schema that accepts any value."""
        if reference not in self._definition_names:
            if (target := _resolve_pointer(self._root, reference)) is None:
                return {}
            name = self._definition_names[reference] = f"d{len(self._definition_names)}"
            self._pending_definitions.append((name, target))
        return {"$ref": f"#/$defs/{self._definition_names[reference]}"}


def _is_portable(keyword: str, value: Any) -> bool:
    match keyword, value:
        case "type", str() | [_, *_]:
            return all(name in _TYPES for name in ([value] if isinstance(value, str) else value))
        case "minimum" | "maximum", int() | float():
            return abs(value) < _MAX_BOUND
        case ("description" | "title" | "format", str()) | ("additionalProperties", bool()) | ("enum", [_, *_]):
            return True
    return keyword in ("const", "default")


def _merge_properties(schemas: list[Schema]) -> Schema:
    """A property that has different definitions accepts any of them."""
    variants: dict[str, dict[bytes, Schema]] = {}
    for schema in schemas:
        for name, definition in schema.get("properties", {}).items():
            variants.setdefault(name, {})[msgspec.json.encode(definition)] = definition
    unique = {name: list(definitions.values()) for name, definitions in variants.items()}
    return {name: {"anyOf": definitions} if definitions[1:] else definitions[0] for name, definitions in unique.items()}


def _resolve_pointer(root: Schema, reference: str) -> Any:
    prefix, *tokens = unquote(reference).split("/")
    target: Any = root
    try:
        for token in tokens:
            target = target[int(token) if isinstance(target, list) else token.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target if prefix == "#" else None


def _describe_undeclared_required(schema: Schema) -> None:
    """Gemini rejects a schema whose `required` has a name that its own `properties` lacks."""
    declared = schema.get("properties", {})
    if undeclared := [name for name in schema.get("required", ()) if name not in declared]:
        schema["required"] = [name for name in schema["required"] if name in declared]
        _append_description(schema, f"Required properties: {msgspec.json.encode(undeclared).decode()}")


def _append_description(schema: Schema, text: str) -> None:
    schema["description"] = f"{schema.get('description', '')} {text}".lstrip()


def _check_depth(depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise UnsupportedSchemaError(f"its input schema is nested more than {_MAX_DEPTH} levels deep")
