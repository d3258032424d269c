"""Decodes an OTLP export request, in protobuf or in JSON, to plain spans or log records."""

import base64
import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.message import DecodeError
from msgspec import Struct
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from wakeline.core.errors import BadRequestError

Json = dict[str, Any]

_STATUS_CODE_ERROR = 2
_SHAPE_ERRORS = (AttributeError, KeyError, TypeError, ValueError, OverflowError)
_HEX = re.compile(r"[0-9a-fA-F]{16}([0-9a-fA-F]{16})?")
_IDS = re.compile(r"(?!0{32})[0-9a-f]{32}/(?!0{16})[0-9a-f]{16}/([0-9a-f]{16})?")
# The last second of the year 9999.
_MAX_TIME = 253_402_300_799 * 10**9
_HAS_IS_REMOTE_FLAG, _IS_REMOTE_FLAG = 0x100, 0x200
_RECEIVING_KINDS = (2, 5, "SPAN_KIND_SERVER", "SPAN_KIND_CONSUMER")


class RawSpan(Struct):
    """A span as it was sent.

    Ids are in lower-case hex, and times in nanoseconds. `error` is the status message if the span failed.
    """

    trace_id: str
    span_id: str
    parent_id: str
    has_remote_parent: bool
    name: str
    start: int
    end: int
    error: str | None
    attributes: Json
    events: list[Json]
    resource: Json

    @property
    def is_valid(self) -> bool:
        has_valid_times = 0 <= self.start < _MAX_TIME and 0 <= self.end < _MAX_TIME
        return has_valid_times and bool(_IDS.fullmatch(f"{self.trace_id}/{self.span_id}/{self.parent_id}"))


class RawLogRecord(Struct):
    """A log record as it was sent by the span `span_id`. Ids and times are as in `RawSpan`."""

    trace_id: str
    span_id: str
    event_name: str
    time: int
    body: Any
    attributes: Json

    @property
    def name(self) -> str:
        return str(self.attributes.get("event.name") or self.event_name)

    @property
    def is_valid(self) -> bool:
        return 0 <= self.time < _MAX_TIME and bool(_IDS.fullmatch(f"{self.trace_id}/{self.span_id}/"))


@contextlib.contextmanager
def _reject_invalid_body(description: str) -> Iterator[None]:
    try:
        yield
    except (DecodeError, *_SHAPE_ERRORS) as error:
        raise BadRequestError("invalid_otlp", f"The body is not an OTLP export of {description}: {error!r}.") from None


def _is_parent_remote(flags: int, kind: object) -> bool:
    """Reads the span's `flags`. Older SDKs set none, so a server or consumer `kind` then means a remote parent."""
    return bool(flags & _IS_REMOTE_FLAG) if flags & _HAS_IS_REMOTE_FLAG else kind in _RECEIVING_KINDS


def decode_protobuf_spans(body: bytes) -> list[RawSpan]:
    with _reject_invalid_body("traces in protobuf"):
        request = ExportTraceServiceRequest.FromString(body)
    return [
        RawSpan(
            span.trace_id.hex(),
            span.span_id.hex(),
            span.parent_span_id.hex(),
            _is_parent_remote(span.flags, span.kind),
            span.name,
            span.start_time_unix_nano,
            span.end_time_unix_nano,
            span.status.message if span.status.code == _STATUS_CODE_ERROR else None,
            _decode_attributes(span.attributes),
            [{"name": event.name, **_decode_attributes(event.attributes)} for event in span.events],
            resource,
        )
        for source in request.resource_spans
        for resource in [_decode_attributes(source.resource.attributes)]
        for scope in source.scope_spans
        for span in scope.spans
    ]


def decode_protobuf_log_records(body: bytes) -> list[RawLogRecord]:
    with _reject_invalid_body("logs in protobuf"):
        request = ExportLogsServiceRequest.FromString(body)
    return [
        RawLogRecord(
            record.trace_id.hex(),
            record.span_id.hex(),
            record.event_name,
            record.time_unix_nano or record.observed_time_unix_nano,
            _decode_value(record.body),
            _decode_attributes(record.attributes),
        )
        for source in request.resource_logs
        for scope in source.scope_logs
        for record in scope.log_records
    ]


def _decode_attributes(attributes: Iterable[KeyValue]) -> Json:
    return {pair.key: pair.value.string_value or _decode_value(pair.value) for pair in attributes}


def _decode_value(value: AnyValue) -> Any:
    match kind := value.WhichOneof("value"):
        case "array_value":
            return [_decode_value(item) for item in value.array_value.values]
        case "kvlist_value":
            return _decode_attributes(value.kvlist_value.values)
        case "bytes_value":
            return base64.b64encode(value.bytes_value).decode()
    return kind and getattr(value, kind)


def decode_json_spans(document: Any) -> list[RawSpan]:
    """Also accepts the saved forms of a trace: an array of documents, Tempo's field names, and ids in base64."""
    with _reject_invalid_body("traces in JSON"):
        requests = document if isinstance(document, list) else [document]
        return [span for request in requests for span in _decode_json_traces(request)]


def decode_json_log_records(document: Any) -> list[RawLogRecord]:
    with _reject_invalid_body("logs in JSON"):
        requests = document if isinstance(document, list) else [document]
        return [record for request in requests for record in _decode_json_logs(request)]


def _decode_json_logs(document: Json) -> Iterator[RawLogRecord]:
    for source in (document and document["resourceLogs"]) or ():
        for scope in source.get("scopeLogs") or ():
            for record in scope.get("logRecords") or ():
                yield RawLogRecord(
                    _decode_json_id(record.get("traceId")),
                    _decode_json_id(record.get("spanId")),
                    str(record.get("eventName") or ""),
                    int(record.get("timeUnixNano") or 0) or int(record.get("observedTimeUnixNano") or 0),
                    _decode_json_value(record.get("body")),
                    _decode_json_attributes(record),
                )


def _decode_json_traces(document: Json) -> Iterator[RawSpan]:
    if document and not document.keys() & {"resourceSpans", "batches"}:
        raise KeyError("resourceSpans")
    for source in document.get("resourceSpans") or document.get("batches") or ():
        resource = _decode_json_attributes(source.get("resource"))
        for scope in source.get("scopeSpans") or source.get("instrumentationLibrarySpans") or ():
            yield from (_decode_json_span(span, resource) for span in scope.get("spans") or ())


def _decode_json_span(span: Json, resource: Json) -> RawSpan:
    """A span that cannot be decoded is returned without ids, so that only it is rejected."""
    try:
        status = span.get("status") or {}
        has_failed = status.get("code") in (_STATUS_CODE_ERROR, "STATUS_CODE_ERROR")
        return RawSpan(
            _decode_json_id(span.get("traceId")),
            _decode_json_id(span.get("spanId")),
            _decode_json_id(span.get("parentSpanId")),
            _is_parent_remote(int(span.get("flags") or 0), span.get("kind")),
            str(span.get("name") or ""),
            int(span.get("startTimeUnixNano") or 0),
            int(span.get("endTimeUnixNano") or 0),
            str(status.get("message") or "") if has_failed else None,
            _decode_json_attributes(span),
            [{"name": event.get("name"), **_decode_json_attributes(event)} for event in span.get("events") or ()],
            resource,
        )
    except _SHAPE_ERRORS:
        return RawSpan("", "", "", False, "", 0, 0, None, {}, [], {})


def _decode_json_id(text: str | None) -> str:
    """Returns a hex or base64 id in hex. Any other text is returned unchanged, and then fails validation."""
    if not text or _HEX.fullmatch(text):
        return (text or "").lower()
    try:
        return base64.b64decode(text, validate=True).hex()
    except ValueError:
        return text


def _decode_json_attributes(parent: Json | None, field: str = "attributes") -> Json:
    return {str(pair.get("key", "")): _decode_json_value(pair.get("value")) for pair in (parent or {}).get(field) or ()}


def _decode_json_value(value: Json | None) -> Any:
    for kind, content in (value or {}).items():
        if content is None:
            continue
        if kind == "arrayValue":
            return [_decode_json_value(item) for item in content.get("values") or ()]
        if kind == "kvlistValue":
            return _decode_json_attributes(content, "values")
        return int(content) if kind == "intValue" else content
    return None
