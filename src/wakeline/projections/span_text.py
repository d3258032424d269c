"""Extracts the user's and the assistant's text from a span's input or output, in the formats that frameworks use."""

import re
from typing import Any, Literal

from wakeline.core.payload import Payload
from wakeline.projections.events import format_payload

MessageRole = Literal["user", "assistant"]
Message = dict[str, Any]

_ROLES = {"user": ("user", "human"), "assistant": ("assistant", "model", "ai", "AIMessageChunk")}
_LANGCHAIN_TYPES = ("human", "ai", "AIMessageChunk", "system", "tool")
_TEXT_KEYS = {
    "user": ("messages", "contents", "input", "question", "query", "prompt", "task"),
    "assistant": ("messages", "answer", "output", "result", "content"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_CALL_PARTS = ("tool_call", "tool-call", "tool_use", "toolUse", "function_call", "functionCall")
_RESULT_PARTS = ("tool_call_response", "tool-result")
_INCOMPLETE_FINISH = re.compile(r"tool.call|tool_use|function_call|length|max_tokens|content.filter|error", re.I)
# Complete JSON was decoded on receipt, so text that starts like this was truncated, here or by the sender.
_TRUNCATED_JSON = re.compile(r'[\[{]\s*[\[{"]')
_PYTHON_REPR = re.compile(r"<[\w.]+ object|[A-Z]\w+\((\w+=|\))")
_FLATTENED_TEXT_KEY = re.compile(r"contents\.(\d{1,6})\.message_content\.text")


def extract_text(value: Any, role: MessageRole) -> str:
    """Returns the last text with `role` if `value` holds messages, and otherwise the value's own text."""
    if value is None or (isinstance(value, str) and _TRUNCATED_JSON.match(value)):
        return ""
    content = _select_content(value, role)
    if messages := _list_messages(content):
        role_messages = (message for message in reversed(messages) if message["role"] in _ROLES[role])
        return next(filter(None, (_join_text(_list_parts(message)) for message in role_messages)), "")
    return content if isinstance(content, str) else format_payload(Payload(value))


def extract_answer(value: Any) -> str:
    """Returns the final answer in a span's output `value`, or "" if there is none.

    In a list of messages, it is the last message's text after its tool results, provided that no call follows them.
    """
    messages = _list_messages(_select_content(value, "assistant"))
    if not messages:
        return extract_text(value, "assistant")
    message = messages[-1]
    parts = _list_parts(message)
    start = max((index + 1 for index, part in enumerate(parts) if part.get("type") in _RESULT_PARTS), default=0)
    is_final = (
        message["role"] in _ROLES["assistant"]
        and not is_incomplete_finish(message.get("finish_reason"))
        and not any(field for key, field in message.items() if key.startswith(("tool_calls", "function_call")))
        and not any(map(_is_call, parts[start:]))
    )
    return _join_text(parts[start:]) if is_final else ""


def has_structured_text(value: Any, role: MessageRole) -> bool:
    """Returns whether `value` is structured data from which `extract_text` selects a text."""
    content = _select_content(value, role)
    return not isinstance(value, str) and bool(isinstance(content, str) or _list_messages(content))


def is_object_dump(value: Any, role: MessageRole) -> bool:
    """Returns whether `value` holds the repr() of a framework's objects instead of text or messages."""
    content = _select_content(value, role)
    return not _list_messages(content) and _contains_repr(content, max_depth=4)


def is_incomplete_finish(finish_reason: Any) -> bool:
    return bool(finish_reason and _INCOMPLETE_FINISH.search(str(finish_reason)))


def _contains_repr(value: Any, max_depth: int) -> bool:
    if isinstance(value, dict | list) and max_depth:
        items = value.values() if isinstance(value, dict) else value
        return any(_contains_repr(item, max_depth - 1) for item in items)
    return isinstance(value, str) and bool(_PYTHON_REPR.match(value))


def _select_content(value: Any, role: MessageRole) -> Any:
    if not isinstance(value, dict):
        return value
    if _normalize_message(value):
        return [value]
    content = next((value[key] for key in _TEXT_KEYS[role] if value.get(key)), value)
    return [content] if _normalize_message(content) else content


def _list_messages(value: Any) -> list[Message]:
    return list(filter(None, map(_normalize_message, value))) if isinstance(value, list) else []


def _normalize_message(item: Any) -> Message | None:
    """Returns a message with a `role`, or None. LangChain has a `type` instead, and several serializations."""
    match item:
        case {"role": _}:
            return dict(item)
        case {"data": {"type": role} as fields} | {"kwargs": {"type": role} as fields} | ({"type": role} as fields):
            return {**fields, "role": role} if role in _LANGCHAIN_TYPES and "content" in fields else None
        case ["user" | "human" as role, str(text)]:
            return {"role": role, "content": text}
    return None


def _list_parts(message: Message) -> list[dict[str, Any]]:
    content = message.get("content") or message.get("parts")
    if isinstance(content, list):
        return [part if isinstance(part, dict) else {"text": part} for part in content]
    if content:
        return [{"text": content}]
    matches = sorted(filter(None, map(_FLATTENED_TEXT_KEY.fullmatch, message)), key=lambda match: int(match[1]))
    return [
        {"type": message.get(f"contents.{match[1]}.message_content.type", "text"), "text": message[match[0]]}
        for match in matches
    ]


def _is_call(part: dict[str, Any]) -> bool:
    """Returns whether `part` is a tool call. Gemini's and Bedrock's parts have no `type`, but a key that names it."""
    return part.get("type") in _CALL_PARTS or any(map(part.get, _CALL_PARTS))


def _join_text(parts: list[dict[str, Any]]) -> str:
    visible_parts = (part for part in parts if part.get("type", "text") in _TEXT_PARTS and not part.get("thought"))
    return "".join(text for part in visible_parts if isinstance(text := part.get("content") or part.get("text"), str))
