"""Decides when a provider's structured output can enforce an `output_schema`."""

from typing import Any

from pydantic_ai.models import Model

from wakeline.agents.models.base import SchemaSupport
from wakeline.config import Profile
from wakeline.core.messages import JsonSchema

_SUPPORTED_KEYWORDS = frozenset(
    {
        *("$schema", "title", "description", "default", "examples", "type", "enum", "const", "anyOf", "$ref", "$defs"),
        *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
        *("minLength", "maxLength", "pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    }
)


def get_schema_support(profile: Profile, model: Model) -> SchemaSupport:
    """Returns whether `model` can enforce an output schema, and whether it can call tools in the same request.

    Most servers of open models constrain the whole response to the schema, which prevents tool calls.
    """
    if not model.profile.get("supports_json_schema_output"):
        return "none"
    is_openai_model = profile.provider in ("openai", "azure") and model.context_window is not None
    if is_openai_model or "claude-" in profile.model_name or model.profile.get("google_supports_tool_combination"):
        return "with_tools"
    return "without_tools"


def is_enforceable(schema: JsonSchema) -> bool:
    """Whether `schema` has an object at its root and declares every property, as providers may require."""
    return schema.get("type") == "object" and _is_fully_declared(schema)


def _is_fully_declared(schema: Any) -> bool:
    if not isinstance(schema, dict) or not schema.keys() <= _SUPPORTED_KEYWORDS:
        return False
    if not schema.keys() & {"type", "enum", "const", "anyOf", "$ref"}:
        return False
    properties, types = schema.get("properties", {}), schema.get("type", ())
    if "object" in types and not (properties and properties.keys() >= set(schema.get("required", ()))):
        return False
    if schema.get("additionalProperties", False) is not False:
        return False
    children = [*properties.values(), *schema.get("anyOf", ()), *schema.get("$defs", {}).values()]
    if "array" in types:
        children.append(schema.get("items"))
    return all(map(_is_fully_declared, children))
