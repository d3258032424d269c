"""The `get_execution_trace` tool, with which a model reads the payloads that its history omits."""

from collections.abc import Awaitable
from typing import Annotated

import msgspec
from msgspec import Meta

from wakeline.core.archive import Archive
from wakeline.core.context import TurnHistory
from wakeline.core.errors import GoneError, WakelineError
from wakeline.core.limits import MAX_PROJECTION_CHARS
from wakeline.projections.archive_modes import render_archive
from wakeline.tools.base import ToolArguments, ToolError, ToolSignature

# `MAX_PROJECTION_CHARS` limits the whole response, including the fields around the projection.
MAX_CONTENT_CHARS = MAX_PROJECTION_CHARS - 64


class TraceArguments(ToolArguments, frozen=True):
    """One of `archive_ref` and `trace_key` is required."""

    archive_ref: str | None = None
    trace_key: str | None = None
    mode: Annotated[str, Meta(description="summary, tool_calls (adds arguments) or detail (adds results)")] = "summary"
    from_step: Annotated[int, Meta(description="The next_step of a truncated answer")] = 1


GET_EXECUTION_TRACE = ToolSignature(
    "get_execution_trace",
    "Read what an earlier turn did, by the archive_ref or the trace_key in its execution_record. "
    "In a workflow, an earlier node's id is its trace_key.",
    TraceArguments,
)


async def get_execution_trace(memory: TurnHistory, arguments: TraceArguments) -> str:
    if not (arguments.archive_ref or arguments.trace_key):
        raise ToolError("Bad arguments: give archive_ref or trace_key.")

    async def load_projection() -> str:
        archive = await memory.load_archive(ref=arguments.archive_ref, trace_key=arguments.trace_key)
        return render_projection(archive, arguments)

    return await build_trace_response(load_projection())


def render_projection(archive: Archive, arguments: TraceArguments) -> str:
    return render_archive(archive, arguments.mode, arguments.from_step, MAX_CONTENT_CHARS)


async def build_trace_response(projection: Awaitable[str]) -> str:
    """Returns the tool's JSON response: `projection`, of at most `MAX_CONTENT_CHARS`, or why it is unavailable."""
    content, reason = None, None
    try:
        content = msgspec.Raw(await projection)
    except WakelineError as error:
        reason = "expired" if isinstance(error, GoneError) else "not_available"
    return msgspec.json.encode({"found": reason is None, "content": content, "unavailable_reason": reason}).decode()
