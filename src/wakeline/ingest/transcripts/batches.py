"""Encodes imported turns and packs them into requests that are within the server's limits."""

import json
from collections.abc import Iterable, Iterator

from wakeline.api_models.imports import (
    MIN_TRUNCATED_END_CHARS,
    ImportedCall,
    ImportedStep,
    ImportedTruncatedText,
    ImportedTurn,
)
from wakeline.core.errors import TooLargeError
from wakeline.core.limits import MAX_BODY_BYTES, MAX_JSON_DEPTH, MIB, exceeds_json_depth

_MAX_TURN_BYTES = MAX_BODY_BYTES - 1024
# The successive lengths of a truncated result's head and tail. The server drops a further 4 KiB next to the gap, where
# truncation may have split a secret.
_RETAINED_CHARS = (MIB, 128 * 1024, 40 * 1024, 16 * 1024, MIN_TRUNCATED_END_CHARS)
# The JSON depth of a call's arguments: the request, its turns and the turn, plus four for each step and call.
_TURN_DEPTH, _CALL_DEPTH = 3, 4


def encode_turn(turn: ImportedTurn) -> bytes:
    """Returns `turn` as JSON, after truncating the middle of its longest results if it exceeds one request.

    Modifies `turn` in place. Raises `TooLargeError` if it still does not fit.
    """
    calls = list(_list_calls(turn.steps, _TURN_DEPTH + _CALL_DEPTH))
    for call, depth in calls:
        if exceeds_json_depth(call.arguments, MAX_JSON_DEPTH - depth):
            call.arguments = json.dumps(call.arguments, ensure_ascii=False)
    end_lengths = iter(_RETAINED_CHARS)
    while len(data := turn.model_dump_json().encode()) > _MAX_TURN_BYTES:
        if (end_chars := next(end_lengths, None)) is None:
            raise TooLargeError("turn_too_large", f"turn {turn.id} exceeds 16 MiB even with its tool results truncated")
        for call, _ in calls:
            call.result = _truncate_result(call.result, end_chars)
    return data


def _truncate_result(result: str | ImportedTruncatedText, end_chars: int) -> str | ImportedTruncatedText:
    if isinstance(result, ImportedTruncatedText):
        if max(len(result.head), len(result.tail)) <= end_chars:
            return result
        return ImportedTruncatedText(head=result.head[:end_chars], tail=result.tail[-end_chars:], size=result.size)
    if len(result) > 2 * end_chars:
        return ImportedTruncatedText(head=result[:end_chars], tail=result[-end_chars:], size=len(result.encode()))
    return result


def pack_batches(items: Iterable[bytes], *, max_items: int, max_bytes: int) -> Iterator[list[bytes]]:
    """Yields batches of at most `max_items` items and `max_bytes` bytes. A larger item is a batch of its own."""
    batch: list[bytes] = []
    remaining_bytes = max_bytes
    for item in items:
        if batch and (len(batch) == max_items or len(item) > remaining_bytes):
            yield batch
            batch, remaining_bytes = [], max_bytes
        batch.append(item)
        remaining_bytes -= len(item) + 1
    if batch:
        yield batch


def _list_calls(steps: list[ImportedStep], depth: int) -> Iterator[tuple[ImportedCall, int]]:
    for step in steps:
        for call in step.calls:
            yield call, depth
            yield from _list_calls(call.steps, depth + _CALL_DEPTH)
