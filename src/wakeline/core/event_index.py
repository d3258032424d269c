"""The values that are derived from an event and stored with it: its pair key, log level and search text.

A change to one of these functions needs a migration that recomputes the stored values.
"""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from wakeline.core import events as e
from wakeline.core.events import Event, LogLevel, RawEvent
from wakeline.core.payload import Payload

# Not shared with the redactor, because the indexed text must not change when the redaction rules do.
_ANSI_CODE = re.compile(r"(?:\x1b|\\u001b)\[[0-9;]{0,40}[mK]")
# These scripts put no spaces between words, so each character is indexed as a word.
_UNSPACED_SCRIPTS = re.compile(
    r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff]"
)
# FTS5 uses an old Unicode version, but it tokenizes ASCII, Latin-1, Cyrillic and typographic punctuation exactly as
# `split_words` does.
_FTS5_COMPATIBLE_BYTES, _PUNCTUATION = bytes([*range(0xC4), 0xD0, 0xD1]), b"\xe2\x80"
_WORD = re.compile(r"[^\W_]+")
_SIDE_EFFECT_NODE_TYPES = ("shell", "http", "tool")


def get_pair_key(raw_event: RawEvent) -> str | None:
    """Returns the key shared by an opening and a closing event, such as a call and its result, or None."""
    match raw_event.event:
        # Spans are by far the most frequent events and each skipped case costs time, so they are matched first.
        case e.Span():
            return None
        case e.ToolCalled(key=key) | e.ToolFinished(key=key):
            return qualify_key(raw_event, key)
        case e.ApprovalRequested(request_id=key) | e.ApprovalResolved(request_id=key):
            return key
        case e.NodeStarted() | e.NodeEnded(started=True) | e.IterationStarted() | e.IterationEnded():
            return raw_event.node
    return None


def qualify_key(raw_event: RawEvent, key: str) -> str:
    """Prefixes the tool call `key` with the event's node path, which makes it unique in the execution."""
    return f"{raw_event.node}/{key}" if raw_event.node else key


def get_log_level(event: Event) -> LogLevel:
    match event:
        case e.Span():
            return "ERROR" if event.error else "DEBUG" if event.role == "other" else "INFO"
        case e.LogMessage():
            return event.level
        case (
            e.ExecutionEnded(status="failed" | "blocked")
            | e.NodeEnded(status="failed" | "blocked")
            | e.IterationEnded(status="failed" | "blocked")
        ):
            return "ERROR"
        case e.ModelResponded() | e.AttemptStarted(attempt=1):
            return "DEBUG"
        case e.IterationStarted() | e.NodeEnded(reused=True):
            return "DEBUG"
        case e.ToolFinished(status="success"):
            return "INFO"
        case (
            e.ToolFinished()
            | e.AttemptStarted()
            | e.ExecutionEnded(status="canceled")
            | e.ApprovalResolved(decision="rejected")
        ):
            return "WARN"
    return "INFO"


def extract_search_text(event: Event) -> str:
    """Returns the searchable text of `event`, which must already be redacted.

    Deleting an event from the index requires the same text, so a change here needs a migration that rebuilds the index.
    """
    payloads: tuple[Payload | None, ...] = ()
    match event:
        case e.Span():
            payloads = (Payload(event.name), event.input, event.output, event.error)
        case e.ExecutionRequested():
            payloads = (event.input,)
        case e.NodeStarted() if event.node_type in _SIDE_EFFECT_NODE_TYPES:
            payloads = (event.input,)
        case e.ModelResponded():
            payloads = (event.text,)
        case e.ToolCalled():
            payloads = (event.arguments,)
        case e.ToolFinished():
            payloads = (event.result,)
        case e.NodeEnded() if event.node_type in _SIDE_EFFECT_NODE_TYPES:
            payloads = (event.output, event.error)
        case e.ExecutionEnded():
            payloads = (event.error,)
    texts = [text for payload in payloads if payload for text in _iterate_texts(payload.value)]
    return normalize_text("\n".join(texts))


def normalize_text(text: str) -> str:
    """Returns `text` in Unicode NFC, without ANSI color codes."""
    return unicodedata.normalize("NFC", _ANSI_CODE.sub("", text) if "\x1b" in text else text)


def _iterate_texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_texts(item)
    elif value is not None:
        yield str(value)


def separate_words(text: str) -> str:
    """Returns `text` in a form that FTS5 tokenizes into the same words as `split_words` does."""
    # Most text needs no change, and checking its bytes is faster than splitting it.
    if text.isascii() or not text.encode().replace(_PUNCTUATION, b"").translate(None, _FTS5_COMPATIBLE_BYTES):
        return text
    return " ".join(split_words(text))


def split_words(text: str) -> list[str]:
    """Returns the distinct words of `text` in lower case, in order of first occurrence."""
    spaced = text if text.isascii() else _UNSPACED_SCRIPTS.sub(r" \g<0> ", text)
    return list(dict.fromkeys(_WORD.findall(spaced.lower())))
