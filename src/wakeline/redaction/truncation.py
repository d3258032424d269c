"""Truncates large text to its head and tail, and recognizes output that an external agent has already truncated.

Nothing here masks secrets.
"""

import re
from typing import Any

from wakeline.core.payload import TruncatedText

_MAX_MARKER_CHARS = 64
_CODEX_END_BYTES = 512 * 1024
_CODEX_MARKER = re.compile(r"\n\.\.\. (\d{1,12}) bytes omitted \.\.\.\n")
_CLAUDE_END_CHARS = 5000
_CLAUDE_MARKER = re.compile(r"\n\n\.\.\. \[(\d{1,11}) characters truncated\] \.\.\.\n\n")
_CLAUDE_PREVIEW = re.compile(
    r"<persisted-output>\nOutput too large \((\d{1,4}(?:\.\d)?)([KM])B\)[^\n]*\n\n"
    r"Preview [^\n]*\n(.*?)(?:\n\.\.\.)?\n</persisted-output>",
    re.S,
)


def get_byte_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def truncate_text(content: str | TruncatedText, max_chars: int) -> str:
    """Returns `content` if it fits in `max_chars`, or else its head, a marker with its byte size, and its tail."""
    if isinstance(content, str):
        if len(content) <= max_chars:
            return content
        content = TruncatedText(content, content, get_byte_size(content))
    marker = f"\n[… cut from {content.size} bytes …]\n"
    if max_chars < len(marker):
        return "…" if max_chars > 0 else ""
    head_length, tail_length = _split_capacity(max_chars - len(marker), len(content.head), len(content.tail))
    return content.head[:head_length] + marker + content.tail[len(content.tail) - tail_length :]


def join_head_and_tail(head: bytes, tail: bytes, size: int, max_bytes: int) -> str:
    """Returns at most `max_bytes` of UTF-8 from the two ends of `size` bytes, around a count of the omitted bytes."""
    marker = "\n[… {} bytes left out …]\n".format
    head_length, tail_length = _split_capacity(max_bytes - get_byte_size(marker(size)), len(head), len(tail))
    start = head[:head_length].decode(errors="ignore")
    end = tail[len(tail) - tail_length :].decode(errors="ignore")
    return start + marker(max(size - get_byte_size(start) - get_byte_size(end), 0)) + end


def _split_capacity(capacity: int, head_size: int, tail_size: int) -> tuple[int, int]:
    """Returns the lengths of head and tail: half of `capacity` each, plus what the other end does not need."""
    head_length = min(head_size, max(capacity - capacity // 2, capacity - tail_size))
    return head_length, min(tail_size, capacity - head_length)


class HeadTailBuffer:
    """Consumes a stream of any size, and keeps only `bytes_per_end` bytes of each end."""

    def __init__(self, bytes_per_end: int = 65536) -> None:
        self._bytes_per_end = bytes_per_end
        self._head = bytearray()
        self._tail = bytearray()
        self._size = 0

    def append(self, data: bytes) -> None:
        self._size += len(data)
        capacity = self._bytes_per_end - len(self._head)
        self._head += data[:capacity]
        self._tail += data[max(capacity, len(data) - self._bytes_per_end) :]
        del self._tail[: max(len(self._tail) - self._bytes_per_end, 0)]

    def get_content(self) -> str | TruncatedText:
        if self._size <= 2 * self._bytes_per_end:
            return (self._head + self._tail).decode(errors="replace")
        return TruncatedText(self._head.decode(errors="replace"), self._tail.decode(errors="replace"), self._size)


def parse_codex_output(text: str) -> str | TruncatedText:
    """Returns a command's output `text`, as `TruncatedText` if Codex truncated it."""
    if parts := _split_at_marker(_CODEX_MARKER, text, _CODEX_END_BYTES):
        head, tail, omitted = parts
        return TruncatedText(head, tail, 2 * _CODEX_END_BYTES + omitted)
    return text


def parse_claude_output(text: str, details: Any) -> str | TruncatedText:
    """Returns a tool's output, as `TruncatedText` if Claude Code truncated it.

    `text` is what the model received. `details` is the tool's structured result, if it has one.
    """
    match details:
        case {"persistedOutputSize": int(size), "stdout": str(head)}:
            return TruncatedText(head, "", size, has_short_ends=True)
    if preview := _CLAUDE_PREVIEW.match(text):
        size = round(float(preview[1]) * 1024 ** " KM".index(preview[2]))
        return TruncatedText(preview[3], "", size, has_short_ends=True)
    if parts := _split_at_marker(_CLAUDE_MARKER, text, _CLAUDE_END_CHARS):
        head, tail, omitted = parts
        return TruncatedText(head, tail, get_byte_size(head + tail) + omitted, has_short_ends=True)
    return text


def _split_at_marker(marker: re.Pattern[str], text: str, end_length: int) -> tuple[str, str, int] | None:
    """Returns the head, the tail and the omitted count, if `marker` lies between two ends of `end_length`.

    A marker at another offset is ignored, since a command may print the same text.
    """
    if match := marker.search(text, max(len(text) - end_length - _MAX_MARKER_CHARS, end_length // 4)):
        head, tail = text[: match.start()], text[match.end() :]
        if all(len(end) <= end_length <= get_byte_size(end) for end in (head, tail)):
            return head, tail, int(match[1])
    return None
