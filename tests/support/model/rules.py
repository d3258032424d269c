"""Request rules that several providers document. The scripted model answers a violation with HTTP 400."""

import re


class InvalidRequest(Exception):
    pass


def require(condition, message):
    if not condition:
        raise InvalidRequest(message)


def validate_tools(tools, *, name_pattern=r"[a-zA-Z0-9_-]{1,64}", max_count=None):
    """`tools` holds (name, input schema) pairs. A built-in tool of the provider has no schema."""
    tool_names = [name for name, _ in tools]
    require(max_count is None or len(tools) <= max_count, f"tools: array too long; the maximum is {max_count}")
    require(len(set(tool_names)) == len(tool_names), "tools: tool names must be unique")
    for index, (name, schema) in enumerate(tools):
        require(re.fullmatch(name_pattern, name), f"tools.{index}.name: must match {name_pattern}")
        if schema:
            require(str(schema.get("type")).lower() == "object", f"tools.{index}: the schema must have type object")
            combinators = schema.keys() & {"oneOf", "anyOf", "allOf"}
            require(not combinators, f"tools.{index}: the schema must not have {combinators} at the top level")


def validate_results(call_ids, result_ids):
    """The results that follow a response must answer each of its calls exactly once."""
    require(
        sorted(call_ids) == sorted(result_ids), f"the calls {call_ids} must be followed by their results: {result_ids}"
    )


def validate_output_schema(schema, *, is_closed, requires_all=False):
    """`is_closed` demands `additionalProperties: false` on each object, and `requires_all` no optional property."""
    require(schema.get("type") == "object", "the output schema must have type object")
    pending = [schema]
    while pending:
        node = pending.pop()
        properties = node.get("properties", {})
        if node.get("type") == "object":
            require(not is_closed or node.get("additionalProperties") is False, "additionalProperties must be false")
            require(
                not requires_all or set(node.get("required", ())) == set(properties), "required must list every key"
            )
        pending += [*properties.values(), *node.get("anyOf", ()), *node.get("$defs", {}).values()]
        pending += [node["items"]] if "items" in node else []
