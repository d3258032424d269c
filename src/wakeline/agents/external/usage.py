"""Counts a turn's tokens from two sources, and records the larger count.

The program reports tokens with their step, but some only after a response's calls have ended, which a cancellation or a
crash prevents. The relay reads them immediately from the response body, and knows each response's model.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from wakeline.core.events import ModelResponded, Usage
from wakeline.core.token_estimate import estimate_missing_usage

_GENERATED_TEXT = re.compile(
    rb'"(?:delta|text|content|arguments|partial_json|thinking|reasoning|reasoning_content)":\s*"((?:[^"\\]++|\\.)*+)"'
)
# An image or encrypted state costs far fewer tokens than its encoded size suggests.
_BASE64_VALUE = re.compile(rb'(?<=[",])[A-Za-z0-9+/=_-]{4096,}')
_BASE64_VALUE_BYTES = 4096


class ResponseBodyParser:
    """Reads `usage` and `model` from a response body in any relayed protocol: events if `is_streamed`, else JSON.

    `call_arguments` maps the id of each completed tool call to its arguments, for a stream of the Responses API only.
    """

    def __init__(self, *, is_streamed: bool = True) -> None:
        self.usage = Usage()
        self.model: str | None = None
        self.call_arguments: dict[str, str] = {}
        self._is_streamed = is_streamed
        self._line = bytearray()
        self._usage_fields: dict[str, Any] = {}
        self._delta_bytes = 0
        self._largest_snapshot_bytes = 0

    def feed(self, chunk: bytes) -> None:
        *lines, partial_line = chunk.split(b"\n") if self._is_streamed else [chunk]
        for line in lines:
            self._line += line
            self.flush()
        self._line += partial_line

    def flush(self) -> None:
        """Parses the buffered line, or the whole body if it is not streamed."""
        data, self._line = self._line.removeprefix(b"data:"), bytearray()
        text_bytes = sum(map(len, _GENERATED_TEXT.findall(data)))
        if b'delta"' in data or b'"candidates"' in data:
            self._delta_bytes += text_bytes
        else:
            # The Responses API repeats the text of its deltas in several snapshots.
            self._largest_snapshot_bytes = max(self._largest_snapshot_bytes, text_bytes)
        if b'"usage' in data or b'output_item.done"' in data:
            self._parse_event(data)

    def estimate_missing_usage(self, request_body: bytes) -> Usage:
        if self.usage.input_tokens and self.usage.output_tokens:
            return Usage()
        text, value_count = _BASE64_VALUE.subn(b"", request_body)
        request_bytes = len(text) + value_count * _BASE64_VALUE_BYTES
        return estimate_missing_usage(self.usage, request_bytes, max(self._delta_bytes, self._largest_snapshot_bytes))

    def _parse_event(self, data: bytearray) -> None:
        try:
            event = msgspec.json.decode(data)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return
        match event:
            case {"model": str(model)} | {"response": {"model": str(model)}} | {"message": {"model": str(model)}}:
                self.model = model
            case {"item": {"call_id": str(call_id)} as item} if arguments := item.get("arguments") or item.get("input"):
                self.call_arguments[call_id] = str(arguments)
        match event:
            case (
                {"usage": dict(fields)}
                | {"response": {"usage": dict(fields)}}
                | {"message": {"usage": dict(fields)}}
                | {"usageMetadata": dict(fields)}
            ):
                # Anthropic reports the input tokens at the start of a response, and the output tokens at its end.
                self._usage_fields |= {name: value for name, value in fields.items() if value}
                self.usage = _parse_usage(self._usage_fields)


def _parse_usage(fields: dict[str, Any]) -> Usage:
    def sum_fields(*names: str, source: Any = fields) -> int:
        values = [source.get(name) for name in names] if isinstance(source, dict) else []
        return sum(value for value in values if isinstance(value, int) and value > 0)

    if "promptTokenCount" in fields:
        output = sum_fields("candidatesTokenCount", "thoughtsTokenCount")
        return Usage.from_reported_tokens(sum_fields("promptTokenCount"), output, sum_fields("cachedContentTokenCount"))
    if "prompt_tokens" in fields:
        cached = sum_fields("cached_tokens", source=fields.get("prompt_tokens_details"))
        return Usage.from_reported_tokens(sum_fields("prompt_tokens"), sum_fields("completion_tokens"), cached)
    input_tokens, output_tokens = sum_fields("input_tokens"), sum_fields("output_tokens")
    if details := fields.get("input_tokens_details"):
        return Usage.from_reported_tokens(input_tokens, output_tokens, sum_fields("cached_tokens", source=details))
    cache_read, cache_write = sum_fields("cache_read_input_tokens"), sum_fields("cache_creation_input_tokens")
    return Usage.from_reported_tokens(input_tokens + cache_read + cache_write, output_tokens, cache_read, cache_write)


@dataclass(eq=False)
class RelayedResponse:
    """One response. `unrecorded` is reported usage that no event holds yet, and `estimate` is unreported usage."""

    model: str | None = None
    unrecorded: Usage = field(default_factory=Usage)
    estimate: Usage = field(default_factory=Usage)
    call_arguments: dict[str, str] = field(default_factory=dict)


class TurnUsage:
    """Reconciles `reported` and `relayed` usage. The events that it returns have no step yet: `iteration` is 0."""

    def __init__(self) -> None:
        self.reported = Usage()
        self.relayed = Usage()
        self._recorded = Usage()
        self._responses: list[RelayedResponse] = []

    def add_relayed(self, response: RelayedResponse, usage: Usage) -> None:
        """Adds `usage`, which is the increment since the previous call for this `response`."""
        # Tokens that the program has reported ahead of the relay are recorded already.
        response.unrecorded += usage.subtract_tokens(self._recorded.subtract_tokens(self.relayed))
        self.relayed += usage
        if response not in self._responses:
            self._responses.append(response)

    def get_unrecorded(self) -> list[ModelResponded]:
        return [
            ModelResponded(0, 0, usage, model=response.model, estimated=estimated)
            for response in self._responses
            for usage, estimated in ((response.unrecorded, False), (response.estimate, True))
            if any(usage.tokens)
        ]

    def take_unrecorded(self, total: Usage) -> list[ModelResponded]:
        """Marks `total` and all estimates as recorded. Returns the increment, split by response, oldest first."""
        remainder = total.subtract_tokens(self._recorded)
        self._recorded += remainder
        events = []
        for response in self._responses:
            unrecorded = response.unrecorded.subtract_tokens(remainder)
            increment = response.unrecorded.subtract_tokens(unrecorded)
            events.append(ModelResponded(0, 0, increment, model=response.model))
            events.append(ModelResponded(0, 0, response.estimate, model=response.model, estimated=True))
            remainder = remainder.subtract_tokens(increment)
            response.unrecorded, response.estimate = unrecorded, Usage()
        self._responses = [response for response in self._responses if any(response.unrecorded.tokens)]
        return [event for event in (*events, ModelResponded(0, 0, remainder)) if any(event.usage.tokens)]
