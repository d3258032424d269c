"""Converts decoded spans and log records to events, using the registered conventions.

Span attributes that no convention maps are kept. Log records that no convention reads are discarded.
"""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from wakeline.core.events import RawEvent, Span, SpanEnding, SpanRole, Usage
from wakeline.core.payload import Payload
from wakeline.ingest.otlp.conventions import CONVENTIONS
from wakeline.ingest.otlp.conventions.base import Field, LogContent, parse_count, parse_json_text, parse_json_value
from wakeline.ingest.otlp.decode import Json, RawLogRecord, RawSpan
from wakeline.projections.span_text import is_incomplete_finish

_NAMES_BY_PRECEDENCE = [
    (name, field) for convention in CONVENTIONS for field, names in convention.attributes.items() for name in names
]
# Inverted, so that the cost of a span does not grow with the number of conventions.
_FIELDS = {name: (precedence, field, name) for precedence, (name, field) in enumerate(_NAMES_BY_PRECEDENCE)}
_ROLE_TABLES: list[tuple[str, Mapping[str, SpanRole]]] = [
    (convention.role_attribute, convention.roles) for convention in CONVENTIONS if convention.role_attribute
]
_TOKEN_FIELDS: tuple[Field, ...] = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
_WAKELINE_ENDINGS: dict[str, SpanEnding] = {"completed": "completed", "canceled": "canceled"}
_NO_USAGE = Usage()
_MAX_RESOURCE_ATTRIBUTES = 32
_MAX_RESOURCE_CHARS = 256
_LOG_RECORD_READERS = [convention.read_log_record for convention in CONVENTIONS if convention.read_log_record]
# Attributes that distinguish log records with the same span, name and time.
_DISCRIMINATORS = ("event.sequence", "call_id")


def convert_spans(spans: list[RawSpan]) -> tuple[Iterator[tuple[str, RawEvent]], int]:
    """Returns the events with their trace ids, and the number of spans that were rejected as malformed."""
    valid_spans = [span for span in spans if span.is_valid]
    rejected_count = len(spans) - len(valid_spans)
    for convention in CONVENTIONS:
        if convention.preprocess:
            valid_spans = convention.preprocess(valid_spans)
    return ((span.trace_id, _convert_span(span)) for span in valid_spans), rejected_count


def _convert_span(raw: RawSpan) -> RawEvent:
    attributes = raw.attributes
    fields = _extract_fields(attributes)
    role, model, provider = _get_role(attributes, fields), fields.get("model"), fields.get("provider")
    parent_id = raw.parent_id if raw.parent_id.strip("0") else None
    has_remote_parent = parent_id is not None and raw.has_remote_parent
    if raw.events:
        attributes["events"] = raw.events
    if raw.resource and (parent_id is None or has_remote_parent):
        attributes["resource"] = _summarize_resource(raw.resource)
    span = Span(
        span_id=raw.span_id,
        parent_id=parent_id,
        has_remote_parent=has_remote_parent,
        role=role,
        name=str(fields.get("tool_name", raw.name)) if role == "tool" else raw.name,
        duration_ms=max(raw.end - raw.start, 0) // 10**6,
        provider=str(provider) if provider else None,
        model=str(model) if model else None,
        usage=_get_usage(fields),
        input=_build_payload(fields.get("input"), role),
        output=_build_payload(fields.get("output"), role),
        error=None if raw.error is None else Payload(raw.error),
        attributes=Payload(attributes) if attributes else None,
        ending=_get_ending(attributes, fields),
    )
    return RawEvent(span, raw.start // 10**6)


def _extract_fields(attributes: Json) -> dict[Field, Any]:
    """Returns each field's value. The attributes that give `input` and `output` are removed from `attributes`."""
    fields: dict[Field, Any] = {}
    for _, field, name in sorted([_FIELDS[name] for name in attributes if name in _FIELDS]):
        if field not in fields and attributes[name] not in (None, ""):
            fields[field] = attributes.pop(name) if field in ("input", "output") else attributes[name]
    return fields


def _get_role(attributes: Json, fields: dict[Field, Any]) -> SpanRole:
    for name, roles in _ROLE_TABLES:
        if name in attributes and (role := roles.get(str(attributes[name]).lower())):
            return role
    return "tool" if "tool_name" in fields else "model" if "model" in fields else "other"


def _get_usage(fields: dict[Field, Any]) -> Usage:
    if fields.keys().isdisjoint(_TOKEN_FIELDS):
        return _NO_USAGE
    input_tokens, output_tokens, cache_read, cache_write = (parse_count(fields.get(name)) for name in _TOKEN_FIELDS)
    # Senders that copy Anthropic's counts leave the cached tokens out of the input.
    if cache_read + cache_write > input_tokens:
        input_tokens += cache_read + cache_write
    return Usage.from_reported_tokens(input_tokens, output_tokens, cache_read, cache_write)


def _build_payload(value: Any, role: SpanRole) -> Payload | None:
    if value is None:
        return None
    # Only a tool's value is decoded as a JSON string: quotation marks around a model's text are part of it.
    return Payload(parse_json_value(value) if role == "tool" else parse_json_text(value))


def _get_ending(attributes: Json, fields: dict[Field, Any]) -> SpanEnding | None:
    """Returns how the span ended. OpenTelemetry has no canceled status, so Wakeline exports `wakeline.status`."""
    if "wakeline.status" in attributes:
        return _WAKELINE_ENDINGS.get(str(attributes["wakeline.status"]))
    return "unfinished" if is_incomplete_finish(fields.get("finish_reason")) else None


def _summarize_resource(resource: Json) -> Json:
    """Returns the small values of `resource`. A request sends it once, but each root span stores a copy."""
    return {
        name: value
        for name, value in itertools.islice(resource.items(), _MAX_RESOURCE_ATTRIBUTES)
        if isinstance(value, str | int | float) and len(name) + len(str(value)) <= _MAX_RESOURCE_CHARS
    }


def convert_log_records(records: list[RawLogRecord]) -> tuple[Iterator[tuple[str, RawEvent]], int]:
    """Returns the events with their trace ids, and the number of records that have content but belong to no span.

    The messages of one model request, which are sent as one record each, become one event with the response.
    """
    groups: list[tuple[RawLogRecord, LogContent]] = []
    open_histories: dict[tuple[str, str], LogContent] = {}
    rejected_count = 0
    for record in records:
        content = next(filter(None, (read(record) for read in _LOG_RECORD_READERS)), None)
        if content is None:
            continue
        key = record.trace_id, record.span_id
        if not record.is_valid:
            rejected_count += 1
        elif key in open_histories and content.is_history:
            open_histories[key].input += content.input
        elif key in open_histories and content.name == open_histories[key].name and content.input is None:
            open_histories.pop(key).output = content.output
        else:
            groups.append((record, content))
            if content.is_history:
                open_histories[key] = content
    return ((record.trace_id, _convert_log_record(record, content)) for record, content in groups), rejected_count


def _convert_log_record(record: RawLogRecord, content: LogContent) -> RawEvent:
    # A record has no id. One that is sent again must count once, and its content must not be derivable from the id.
    discriminators = [record.attributes.get(key) for key in _DISCRIMINATORS]
    identity = f"{record.span_id}/{record.time}/{record.name}/{discriminators}"
    end_ms = record.time // 10**6
    duration_ms = min(max(content.duration_ms, 0), end_ms)
    span = Span(
        span_id=hashlib.blake2b(identity.encode(), digest_size=8).hexdigest(),
        parent_id=record.span_id,
        is_log_record=True,
        role=content.role,
        name=content.name,
        duration_ms=duration_ms,
        input=None if content.input is None else Payload(content.input),
        output=None if content.output is None else Payload(content.output),
        error=None if content.error is None else Payload(content.error),
        ending=content.ending,
    )
    return RawEvent(span, end_ms - duration_ms)
