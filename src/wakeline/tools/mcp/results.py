"""Converts the result of an MCP call to text for a model, or to data for a workflow."""

from typing import Any

import msgspec
from mcp import types

from wakeline.redaction.logs import strip_pydantic_inputs


def format_result(result: types.CallToolResult) -> str:
    """Returns the content blocks as text, followed by `structuredContent` as JSON unless the blocks repeat it."""
    texts = [_format_block(block) for block in result.content]
    if result.structured_content is not None and not _repeats_structured_content(result, texts):
        texts.append(msgspec.json.encode(result.structured_content).decode())
    text = "\n".join(filter(None, texts))
    # A Python server reports invalid arguments with pydantic's message, which quotes truncated values.
    return strip_pydantic_inputs(text) if result.is_error else text


def extract_data(result: types.CallToolResult) -> Any:
    """Returns `structuredContent`, or else the text, or else the content blocks."""
    if result.structured_content is not None:
        return result.structured_content
    if all(isinstance(block, types.TextContent) for block in result.content):
        return "\n".join(map(_format_block, result.content))
    return _dump_blocks(result)


def _repeats_structured_content(result: types.CallToolResult, texts: list[str]) -> bool:
    """SDKs send one value in both forms, and wrap it in an object with one key if it is not an object."""
    structured = result.structured_content
    values = [_decode_json(text) for text in texts]
    if structured in values:
        return True
    if not (texts and isinstance(structured, dict) and len(structured) == 1):
        return False
    [wrapped] = structured.values()
    return wrapped in (*texts, *values, texts, values, _dump_blocks(result))


def _decode_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text


def _dump_blocks(result: types.CallToolResult) -> list[dict[str, Any]]:
    return [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in result.content]


def _format_block(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return f"[A link to {block.uri}]"
        case types.EmbeddedResource():
            return f"[Binary content of {block.resource.uri}, not shown]"
        case _:
            return f"[{block.mime_type} content, not shown]"
