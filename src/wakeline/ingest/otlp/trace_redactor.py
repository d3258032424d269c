"""Redacts the spans of one OTLP request with the learned secrets of their traces."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from wakeline.core.events import RawEvent, RedactedEvent, Span
from wakeline.core.limits import MAX_MESSAGE_BYTES
from wakeline.core.policy import Policy
from wakeline.db.database import Database
from wakeline.ingest.otlp.digest import capture_long_answer, preserve_prompt_and_answer
from wakeline.redaction.learning import LearnedSecrets, merge_learned_values
from wakeline.redaction.redactor import Redactor
from wakeline.storage import encrypted_values


@dataclass(frozen=True, slots=True)
class RedactedSpans:
    """The spans of one trace in one batch.

    `long_answers` has the answers that exceed `max_payload_bytes`, by span id. `learned_values` were masked in all of
    `events`, and `unsaved_values` are those among them that the database may not have.
    """

    originals: list[RawEvent]
    events: list[RedactedEvent]
    long_answers: dict[str, str]
    learned_values: list[str]
    unsaved_values: list[str]


class TraceRedactor:
    """Serves one request of `owner`."""

    def __init__(self, db: Database, redactor: Redactor, owner: str, policy: Policy) -> None:
        self._db = db
        self._redactor = redactor
        self._owner = owner
        self._policy = policy
        self._answer_policy = replace(policy, max_payload_bytes=MAX_MESSAGE_BYTES)
        # The values that this request has added, by traceId. Their transaction may still be pending.
        self._added_values: dict[str, list[str]] = {}

    async def redact_batch(self, entries: Iterable[tuple[str, RawEvent]]) -> dict[str, RedactedSpans]:
        """Returns the redacted spans of `entries`, by traceId."""
        traces: dict[str, list[RawEvent]] = {}
        for trace_id, entry in entries:
            traces.setdefault(trace_id, []).append(entry)
        if not traces:
            return {}
        stored, batch = await self._db.read(encrypted_values.read_trace_secrets, self._owner, traces), {}
        for trace_id, spans in traces.items():
            added_values = self._added_values.get(trace_id, [])
            batch[trace_id] = redacted = self._redact_trace(spans, [*stored[trace_id], *added_values])
            if redacted.unsaved_values:
                self._added_values[trace_id] = merge_learned_values(added_values, redacted.unsaved_values)
        return batch

    def refresh_trace(self, redacted: RedactedSpans, stored_values: list[str]) -> RedactedSpans:
        """Redacts the spans again if a concurrent request has added to `stored_values` since `redact_batch`."""
        is_current = set(stored_values).issubset(redacted.learned_values)
        return redacted if is_current else self._redact_trace(redacted.originals, stored_values)

    def _redact_trace(self, spans: list[RawEvent], known_values: list[str]) -> RedactedSpans:
        learned = LearnedSecrets(merge_learned_values([], known_values))
        redactor = self._redactor.with_learning(learned)
        events, stale_count = [], 0
        long_answers: dict[str, str] = {}
        for span in spans:
            previous_values = learned.values
            events.append(self._redact_span(redactor, span, long_answers))
            if learned.values is not previous_values:
                stale_count = len(events)
        # A parent span is exported after its children, although its input came first.
        events[:stale_count] = [self._redact_span(redactor, span, long_answers) for span in spans[:stale_count]]
        return RedactedSpans(spans, events, long_answers, learned.values, learned.unsaved_values)

    def _redact_span(self, redactor: Redactor, entry: RawEvent, long_answers: dict[str, str]) -> RedactedEvent:
        """Also adds the span's answer to `long_answers` if the returned event truncates it."""
        redacted = redactor.redact_event(entry, self._policy)
        if not (isinstance(redacted.event, Span) and isinstance(entry.event, Span)):
            return redacted
        capture = partial(redactor.capture_payload, policy=self._policy)
        span = preserve_prompt_and_answer(redacted.event, entry.event, capture)
        if answer := capture_long_answer(span, entry.event, partial(capture, policy=self._answer_policy)):
            long_answers[span.span_id] = answer
        return redacted if span is redacted.event else replace(redacted, event=span)
