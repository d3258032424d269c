"""The OTLP/HTTP endpoints."""

import asyncio
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from typing import Any

from fastapi import Request, Response

from wakeline.core.errors import (
    BadRequestError,
    InvalidInputError,
    TooLargeError,
    TooManyRequestsError,
    UnsupportedMediaTypeError,
)
from wakeline.core.events import RawEvent
from wakeline.core.limits import MAX_GUNZIPPED_BYTES
from wakeline.server.guard import create_guarded_router, get_services, parse_strict_json, read_body
from wakeline.server.otlp_responses import JSON, PROTOBUF, Signal, encode_export_response, get_media_type

router = create_guarded_router("/v1", "traces")

_MAX_REQUESTS = 48
_MAX_REQUESTS_PER_USER = 32
_BODY_SCHEMA: dict[str, Any] = {
    "content": {PROTOBUF: {"schema": {"type": "string", "format": "binary"}}, JSON: {"schema": {"type": "object"}}}
}
_ERROR_SCHEMA = {"content": {PROTOBUF: _BODY_SCHEMA["content"][PROTOBUF]}}
_OPENAPI = {"requestBody": _BODY_SCHEMA, "responses": {"4XX": _ERROR_SCHEMA, "5XX": _ERROR_SCHEMA}}


class _AdmissionLimiter:
    """Bounds memory use by limiting the requests that wait, and processing only two concurrently."""

    def __init__(self) -> None:
        self.processing = asyncio.Semaphore(2)
        self._users: list[str] = []

    @contextlib.contextmanager
    def admit(self, user: str) -> Iterator[None]:
        """Holds a slot for `user`, or raises a 429. The per-user limit stops slow uploads from taking every slot."""
        if len(self._users) >= _MAX_REQUESTS or self._users.count(user) >= _MAX_REQUESTS_PER_USER:
            raise TooManyRequestsError("overloaded", "Too many OTLP requests are waiting. Retry shortly.")
        self._users.append(user)
        try:
            yield
        finally:
            self._users.remove(user)


_limiter = _AdmissionLimiter()


@router.post("/traces", openapi_extra=_OPENAPI, responses={200: _BODY_SCHEMA})
async def receive_traces(request: Request, final: bool = False) -> Response:
    """Stores OTLP spans and responds once they are durable. With `final`, traces that have a root end immediately."""
    return await _receive_export(request, "traces", final=final)


@router.post("/logs", openapi_extra=_OPENAPI, responses={200: _BODY_SCHEMA})
async def receive_logs(request: Request) -> Response:
    """Adds the OTLP log records that hold an agent's messages or tool calls to their traces, and discards the rest."""
    return await _receive_export(request, "logs", final=False)


async def _receive_export(request: Request, signal: Signal, *, final: bool) -> Response:
    media_type, encoding = get_media_type(request), request.headers.get("content-encoding", "identity").lower()
    if media_type not in (PROTOBUF, JSON) or encoding not in ("identity", "gzip"):
        raise UnsupportedMediaTypeError(
            "unsupported_media_type",
            f"Content-Type must be {PROTOBUF} or {JSON}, and Content-Encoding identity or gzip.",
        )
    ingestor, owner = get_services(request).span_ingestor, request.state.principal.name
    with _limiter.admit(owner):
        body = await read_body(request)
        async with _limiter.processing:
            entries, invalid_count = await asyncio.to_thread(_decode_export, body, signal, media_type, encoding)
            counts = await ingestor.ingest_spans(owner, entries, final=final)
    headers = {"Wakeline-New-Traces": str(counts.new_traces), "Wakeline-New-Spans": str(counts.new_spans)}
    content = encode_export_response(signal, invalid_count + counts.rejected_spans, media_type)
    return Response(content, headers=headers, media_type=media_type)


def _decode_export(
    body: bytes, signal: Signal, media_type: str, encoding: str
) -> tuple[Iterator[tuple[str, RawEvent]], int]:
    # Only a server that receives exports pays for importing protobuf.
    from wakeline.ingest.otlp import decode
    from wakeline.ingest.otlp.convert import convert_log_records, convert_spans

    body = _gunzip(body) if encoding == "gzip" else body
    if media_type == PROTOBUF:
        if signal == "traces":
            return convert_spans(decode.decode_protobuf_spans(body))
        return convert_log_records(decode.decode_protobuf_log_records(body))
    try:
        document = parse_strict_json(body)
    except InvalidInputError as error:
        # OTLP requires the status 400 for data that cannot be decoded.
        raise BadRequestError(error.code, error.message) from None
    if signal == "traces":
        return convert_spans(decode.decode_json_spans(document))
    return convert_log_records(decode.decode_json_log_records(document))


def _gunzip(body: bytes) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(body)) as stream:
            data = stream.read(MAX_GUNZIPPED_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise BadRequestError("invalid_gzip", f"The body is not valid gzip: {error}.") from None
    if len(data) > MAX_GUNZIPPED_BYTES:
        raise TooLargeError("body_too_large", "The decompressed body exceeds 64 MiB. Send smaller batches.")
    return data
