"""The display text of a single event, and the matching of a search query against it."""

import re
from typing import Any

import msgspec

from wakeline.api_models.traces import ContentMark
from wakeline.core import events as e
from wakeline.core.errors import InvalidInputError
from wakeline.core.event_index import extract_search_text, normalize_text, split_words
from wakeline.core.events import Event
from wakeline.core.grants import GrantScope, describe_scope
from wakeline.core.payload import Payload

_MARKS: tuple[ContentMark, ...] = ("masked", "cut", "withheld")
_PREVIEW_CHARS = 120
_TITLE_ARGUMENT_CHARS = 120
_TERM = re.compile(r'"([^"]+)"|(\S+)')
_MAX_QUERY_WORDS = 32
_SNIPPET_LEADING_CHARS, _SNIPPET_CHARS = 60, 200


def format_payload(payload: Payload | None) -> str:
    """Returns a string value unchanged, other data as indented JSON, and a withheld payload as its size."""
    if payload is None:
        return ""
    if payload.withheld:
        return f"({payload.size:,} bytes, not recorded)"
    if isinstance(payload.value, str):
        return payload.value
    return msgspec.json.format(msgspec.json.encode(payload.value)).decode()


def format_compact(value: Any) -> str:
    """Returns a string unchanged, and other data as JSON without whitespace, for a model's context."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def format_one_line(text: str, max_chars: int) -> str:
    """Collapses the whitespace in `text`, and truncates it to `max_chars` with an ellipsis."""
    line = " ".join(text[: 8 * max_chars].split())
    return line if len(line) <= max_chars else f"{line[: max_chars - 1]}…"


def make_payload_preview(payload: Payload) -> str | None:
    return None if payload.withheld else make_preview(format_payload(payload))


def make_preview(redacted_prompt: str) -> str:
    """Returns an execution's preview. It is stored, so a change here affects only new executions."""
    return format_one_line(redacted_prompt, _PREVIEW_CHARS).replace("\0", " ")


def list_marks(*payloads: Payload | None) -> list[ContentMark]:
    """Returns the marks that apply to at least one of `payloads`."""
    inexact = [payload for payload in payloads if payload and not payload.is_exact]
    return [mark for mark in _MARKS if any(getattr(payload, mark) for payload in inexact)] if inexact else []


def format_call_title(tool: str, arguments: Payload) -> str:
    """Returns `tool` and its most descriptive argument: `command`, `path`, or else the first string."""
    values = arguments.value if isinstance(arguments.value, dict) else {}
    candidates = (values.get("command"), values.get("path"), *values.values())
    argument = next((value for value in candidates if isinstance(value, str)), "")
    return f"{tool}: {format_one_line(argument, _TITLE_ARGUMENT_CHARS)}" if argument else tool


def describe_decision(event: e.ApprovalResolved) -> str:
    decider = f" by {event.decided_by}" if event.decided_by else ""
    return f"{event.decision.capitalize()}{decider}{' for the session' if event.scope == 'session' else ''}"


def describe_compaction(event: e.ContextCompacted) -> str:
    if not event.tokens_before:
        return "Context compacted by the agent's program"
    counts = {"messages truncated": event.truncated_messages, "steps summarized": event.summarized_steps}
    details = "".join(f"; {label}: {count}" for label, count in counts.items() if count)
    return f"Context compacted from about {event.tokens_before:,} to {event.tokens_after:,} tokens{details}"


def describe_grant_use(event: e.GrantUsed) -> str:
    return f"Covered by {event.granted_by}'s grant {event.grant_id}: {format_call_title(event.tool, event.arguments)}"


def describe_created_grant(event: e.ApprovalResolved, tool: str) -> str:
    """Returns a suffix for the approval's title, which is empty if it created no grant."""
    if not event.grant_kind:
        return ""
    return f" (grant {event.grant_id} covers {describe_scope(tool, GrantScope(event.grant_kind))})"


def describe_signal(event: e.ExecutionSignaled) -> str:
    return f"{event.by} asked to {event.signal}"


def describe_end(event: e.ExecutionEnded) -> str:
    has_distinct_code = event.error_code not in (None, event.status)
    title = event.status.capitalize() + (f": {event.error_code}" if has_distinct_code else "")
    return f"{title} (failed iterations: {event.failed_iterations:,})" if event.failed_iterations else title


class SearchQuery:
    """A parsed search query, which matches an event that contains all of its terms.

    The index selects the events that contain all `words`, and `find_snippet` checks each one for the exact terms.
    """

    def __init__(self, text: str) -> None:
        self.words = split_words(text := normalize_text(text))[:_MAX_QUERY_WORDS]
        if not self.words:
            raise InvalidInputError("invalid_query", "The search query must contain a letter or a digit.")
        terms = [(quoted or bare.rstrip(",.;:?!")).split() for quoted, bare in _TERM.findall(text)]
        self._terms = [re.compile(r"\s+".join(map(re.escape, term)), re.IGNORECASE) for term in terms if term]

    def find_snippet(self, event: Event) -> str | None:
        """Returns the text around the first term's match, or None if `event` lacks a term."""
        text = extract_search_text(event)
        offsets = [match.start() for term in self._terms if (match := term.search(text))]
        if len(offsets) < len(self._terms):
            return None
        start = max(offsets[0] - _SNIPPET_LEADING_CHARS, 0)
        return ("…" if start else "") + format_one_line(text[start:], _SNIPPET_CHARS)


def ends_text_stream(event: Event) -> bool:
    """Returns whether `event` ends the streamed model response of its node.

    Signals, approvals and grants can occur while a response streams. Any other event follows its end.
    """
    return not isinstance(event, e.ExecutionSignaled | e.ApprovalRequested | e.ApprovalResolved | e.GrantUsed)
