"""Encodes and decodes JSON in chunks, with the same results as msgspec.

msgspec holds the GIL for a whole call, so one call on megabytes blocks the event loop even from another thread.
"""

import _thread
import contextlib
import functools
import gc
import re
from collections.abc import Iterator
from itertools import islice
from operator import length_hint
from typing import Any

import msgspec

# The largest value that may be encoded, hashed or masked on the event loop.
SMALL_BYTES = 65_536
_SMALL_VALUE_COUNT = 1_000

_CHUNK_BYTES = 512 * 1024
_CHUNK_VALUE_COUNT = 50_000
_BATCH_SIZE = 1_000
_SCAN_BYTES = 65_536
_LARGE_LIST_LENGTH = 100_000
# A member that is nested deeper is decoded level by level.
_SCAN_DEPTH = 16

_ENCODERS = {False: msgspec.json.Encoder().encode, True: msgspec.json.Encoder(order="sorted").encode}
_WHITESPACE = re.compile(rb"\s*+")
_LITERAL = re.compile(rb"[^\s,\]}]*+")
# Before Python 3.11.5, a possessive group whose last try fails midway loses its offset, unless it ends in `|(?!)`.
_STRING_BODY = re.compile(rb'(?:[^"\\]++|\\.|(?!))*+')


class SizeLimitExceeded(Exception):
    """Raised by `encode` when the JSON exceeds `max_bytes`."""


class _LargeList(list[Any]):
    """Frees its items in batches in a thread. Freeing a million objects in one call holds the GIL for 100 ms."""

    def __del__(self) -> None:
        items = self[:]
        self.clear()
        # `threading` takes locks that a finalizer may already hold. No thread can start during shutdown.
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(_clear_in_batches, (items,))


def _clear_in_batches(items: list[Any]) -> None:
    while items:
        del items[-_BATCH_SIZE:]


def is_small(value: Any, max_length: int = SMALL_BYTES, max_count: int = _SMALL_VALUE_COUNT) -> bool:
    """Returns whether JSON data has at most `max_count` values and `max_length` characters, in bounded time."""
    level = [value]
    while level:
        if (max_length := max_length - sum(map(length_hint, level))) < 0:
            return False
        # This lists the children of a whole level in one C call, several times faster than a comprehension.
        level = gc.get_referents(*level)
        if (max_count := max_count - len(level)) < 0:
            return False
    return True


def encode(value: Any, *, sort_keys: bool = False, max_bytes: int | None = None) -> bytes:
    """Returns compact JSON. With `max_bytes`, it raises `SizeLimitExceeded` without encoding the rest."""
    if max_bytes is None and is_small(value):
        return _ENCODERS[sort_keys](value)
    chunks, size = [], 0
    for chunk in _encode_chunks(value, sort_keys):
        chunks.append(chunk)
        size += len(chunk)
        if max_bytes is not None and size > max_bytes:
            raise SizeLimitExceeded
    return b"".join(chunks)


def _encode_chunks(value: Any, sort_keys: bool) -> Iterator[bytes]:
    encode_chunk = _ENCODERS[sort_keys]
    if not isinstance(value, dict | list) or is_small(value, _CHUNK_BYTES, _CHUNK_VALUE_COUNT):
        yield encode_chunk(value)
        return
    is_object = isinstance(value, dict)
    members = iter(sorted(value) if is_object and sort_keys else value)
    separator = b"{" if is_object else b"["
    while batch := list(islice(members, _BATCH_SIZE)):
        part = {key: value[key] for key in batch} if is_object else batch
        if is_small(part, _CHUNK_BYTES, _CHUNK_VALUE_COUNT):
            yield separator + encode_chunk(part)[1:-1]
        else:
            for member in batch:
                yield separator + encode_chunk(member) + b":" if is_object else separator
                yield from _encode_chunks(value[member] if is_object else member, sort_keys)
                separator = b","
        separator = b","
    yield b"}" if is_object else b"]"


def decode(data: bytes) -> Any:
    """Raises what `msgspec.json.decode` raises."""
    if len(data) <= _CHUNK_BYTES:
        return msgspec.json.decode(data)
    # This validates the syntax and builds nothing, so the scan below may assume valid JSON.
    msgspec.json.decode(data, type=msgspec.Raw)
    return _decode_value(data, 0)[0]


def _decode_value(data: bytes, offset: int) -> tuple[Any, int]:
    """Returns the value at `offset`, and the offset of the next token."""
    start = _skip(_WHITESPACE, data, offset)
    if data[start] in b"[{":
        value, end = _decode_container(data, start)
    else:
        end = _find_string_end(data, start) if data[start] == ord('"') else _skip(_LITERAL, data, start)
        value = msgspec.json.decode(memoryview(data)[start:end])
    return value, _skip(_WHITESPACE, data, end)


def _decode_container(data: bytes, start: int) -> tuple[Any, int]:
    is_object = data[start] == ord("{")
    brackets = b"{%b}" if is_object else b"[%b]"
    container: Any = {} if is_object else []
    merge = container.update if is_object else container.extend
    offset = _skip(_WHITESPACE, data, start + 1)
    while data[offset] not in b"]}":
        end = _skip(_compile_members_pattern(), data, offset, _SCAN_BYTES)
        if end > offset:
            merge(msgspec.json.decode(brackets % data[offset : end - 1]))
            offset = end
            continue
        # The next member is the last one, or too large for one scan.
        value, offset = _decode_value(data, offset)
        if is_object:
            container[value], offset = _decode_value(data, offset + 1)
        else:
            container.append(value)
        offset += data[offset] == ord(",")
    is_large_list = not is_object and len(container) > _LARGE_LIST_LENGTH
    return _LargeList(container) if is_large_list else container, offset + 1


def _find_string_end(data: bytes, start: int) -> int:
    offset = start + 1
    while data[offset] != ord('"'):
        offset = _skip(_STRING_BODY, data, offset, _SCAN_BYTES)
    return offset + 1


def _skip(pattern: re.Pattern[bytes], data: bytes, offset: int, max_bytes: int | None = None) -> int:
    match = pattern.match(data, offset, offset + max_bytes if max_bytes else len(data))
    assert match is not None, "each pattern matches the empty string"
    return match.end()


@functools.cache
def _compile_members_pattern() -> re.Pattern[bytes]:
    """Returns a pattern for consecutive whole members of an array or an object, each followed by its comma."""
    string, container = b'"%b"' % _STRING_BODY.pattern, b"(?!)"
    for _ in range(_SCAN_DEPTH):
        container = rb'[\[{](?:[^"\[\]{}]++|%b|%b|(?!))*+[\]}]' % (string, container)
    return re.compile(rb'(?:(?:[^"\[\]{},]++|%b|%b|(?!))++,|(?!))*+' % (string, container))
