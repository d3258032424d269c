"""Encodes and sends large responses in chunks, yielding to other requests in between."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json

from wakeline.api_models.traces import TracePage
from wakeline.core.concurrency import iterate_cooperatively, split_into_batches
from wakeline.core.limits import TRACE_PAGE_SIZE

_CHUNK_BYTES = 256 * 1024
_BATCH_SIZE = 50


def create_chunked_response(
    fragments: Iterable[bytes], media_type: str, headers: Mapping[str, str] | None = None
) -> Response:
    return StreamingResponse(_join_into_chunks(fragments), headers=headers, media_type=media_type)


def create_trace_response(trace: TracePage) -> TracePage | Response:
    """Returns `trace` for FastAPI to encode, or a chunked response if it exceeds the default page size."""
    if max(len(trace.events), len(trace.rows)) <= TRACE_PAGE_SIZE:
        return trace
    return create_chunked_response(_encode_trace(trace), "application/json")


def _encode_trace(trace: TracePage) -> Iterator[bytes]:
    yield trace.model_dump_json(exclude={"events", "rows"}).encode().removesuffix(b"}")
    for name in ("events", "rows"):
        yield b',"%b":[' % name.encode()
        for index, batch in enumerate(split_into_batches(getattr(trace, name), _BATCH_SIZE)):
            yield b"," * bool(index)
            yield to_json(batch)[1:-1]
        yield b"]"
    yield b"}"


async def _join_into_chunks(fragments: Iterable[bytes]) -> AsyncIterator[bytes]:
    chunk = bytearray()
    async for fragment in iterate_cooperatively(fragments):
        chunk += fragment
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)
