"""Sends spans to a collector as OTLP/HTTP protobuf, and retries while the collector is unavailable."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Sequence
from importlib.metadata import version

import httpx2
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span

from wakeline.config import OtlpConfig
from wakeline.core.backoff import compute_backoff
from wakeline.core.errors import InvalidInputError, UnavailableError
from wakeline.core.time import SECOND
from wakeline.export.otlp.spans import encode_attributes

log = logging.getLogger(__name__)

_REQUEST_TIMEOUT_SECONDS = 30
# After this time a request's executions go to the end of the queue, so that they cannot block the others permanently.
_RETRY_TIMEOUT_SECONDS = 3600
_RETRYABLE_STATUSES = (429, 502, 503, 504)
_MAX_RESPONSE_BYTES = 4096


class _RetryableError(Exception):
    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class CollectorClient:
    """The HTTP client for `[otlp] endpoint`. It logs neither the URL nor the headers, which may contain secrets."""

    def __init__(self, settings: OtlpConfig) -> None:
        try:
            url = httpx2.URL(settings.endpoint or "")
        except httpx2.InvalidURL:
            message = "[otlp] endpoint is not a valid URL. Example: http://localhost:4318."
            raise InvalidInputError("invalid_config", message) from None
        self._url = url.copy_with(path="/v1/traces") if url.path == "/" else url
        self._scope = InstrumentationScope(name="wakeline", version=version("wakeline"))
        self._resource = Resource(attributes=encode_attributes({"service.name": "wakeline"}))
        secrets = {header: _read_header_secret(variable) for header, variable in settings.headers_env.items()}
        headers = {**settings.headers, **secrets, "Content-Type": "application/x-protobuf"}
        self._http = httpx2.AsyncClient(headers=headers, timeout=None)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def send_spans(self, spans: Sequence[Span]) -> None:
        """Sends `spans`, and only logs a permanent rejection. Raises `UnavailableError` after an hour of retries."""
        scope_spans = ScopeSpans(scope=self._scope, spans=spans)
        resource_spans = ResourceSpans(resource=self._resource, scope_spans=[scope_spans])
        body = ExportTraceServiceRequest(resource_spans=[resource_spans]).SerializeToString()
        retry_count, deadline = 0, time.monotonic() + _RETRY_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            try:
                return await self._post_request(body, len(spans))
            except _RetryableError as error:
                if not retry_count:
                    log.warning("The OTLP collector is unavailable (%s); retrying.", error)
                await asyncio.sleep(max(error.retry_after, compute_backoff(retry_count) / SECOND))
                retry_count += 1
        message = f"The OTLP collector has not accepted {len(spans)} spans for an hour."
        raise UnavailableError("collector_unavailable", message)

    async def _post_request(self, body: bytes, count: int) -> None:
        try:
            async with (
                asyncio.timeout(_REQUEST_TIMEOUT_SECONDS),
                self._http.stream("POST", self._url, content=body) as response,
            ):
                content = await anext(response.aiter_bytes(_MAX_RESPONSE_BYTES), b"")
        except (httpx2.RequestError, TimeoutError) as error:
            raise _RetryableError(type(error).__name__) from None
        if (status := response.status_code) in _RETRYABLE_STATUSES:
            header = response.headers.get("retry-after", "")
            retry_after = min(float(header), _RETRY_TIMEOUT_SECONDS) if header.isdecimal() else 0
            raise _RetryableError(f"HTTP {status}", retry_after)
        if not response.is_success:
            log.warning("The OTLP collector rejected %d spans with HTTP %d; check [otlp] in the config.", count, status)
            return
        with contextlib.suppress(DecodeError):
            if (partial := ExportTraceServiceResponse.FromString(content).partial_success).rejected_spans:
                log.warning("The OTLP collector rejected %d spans: %r", partial.rejected_spans, partial.error_message)


def _read_header_secret(variable: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not (value and value.isascii() and value.isprintable()):
        message = f"[otlp] headers_env names {variable}. Set that variable to the header's value, in ASCII."
        raise InvalidInputError("invalid_config", message)
    return value
