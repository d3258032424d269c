"""`get_execution_trace` for MCP clients: the built-in tool's result, or rows if the execution has no archive."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from wakeline.api_models.traces import TracePage, TraceRow
from wakeline.core.archive import Archive
from wakeline.core.errors import GoneError, NotFoundError
from wakeline.core.ids import EXECUTION_ID_PREFIX
from wakeline.core.limits import MAX_SEQ
from wakeline.core.records import Execution
from wakeline.redaction.truncation import truncate_text
from wakeline.server.parameters import Caller
from wakeline.storage import listing
from wakeline.storage.listing import ExecutionFilters
from wakeline.tools.base import ToolError, ToolSignature
from wakeline.tools.builtin.trace import MAX_CONTENT_CHARS, TraceArguments, build_trace_response, render_projection

_EVENT_BATCH_SIZE = 200
_SUMMARY_FIELDS = {"row_id", "kind", "title", "status", "started_at", "duration_ms", "node_id", "archive_ref", "marks"}
_FIELDS_BY_MODE = {
    "tool_calls": _SUMMARY_FIELDS | {"input"},
    "detail": _SUMMARY_FIELDS | {"input", "body", "key", "parent_key"},
}


class ExecutionTraceArguments(TraceArguments, frozen=True):
    """The built-in tool's arguments, plus `execution_id`."""

    execution_id: Annotated[str, Meta(description="An execution_id or a trace_id")] | None = None


GET_TRACE = ToolSignature(
    "get_execution_trace",
    "Read what an execution did, by archive_ref, by trace_key (SESSION_ID:TURN, or EXECUTION_ID:NODE in a workflow) "
    "or by execution_id. An ended agent turn gives steps; any other execution gives rows.",
    ExecutionTraceArguments,
)


async def get_trace(caller: Caller, arguments: ExecutionTraceArguments) -> str:
    if not (arguments.archive_ref or arguments.trace_key or arguments.execution_id):
        raise ToolError("Bad arguments: give archive_ref, trace_key or execution_id.")
    return await build_trace_response(_read_trace(caller, arguments))


async def _read_trace(caller: Caller, arguments: ExecutionTraceArguments) -> str:
    services, principal = caller
    if arguments.archive_ref:
        return render_projection(await services.access.get_archive(principal, arguments.archive_ref), arguments)
    if arguments.trace_key:
        return render_projection(await _load_archive_by_key(caller, arguments.trace_key), arguments)
    execution = await services.access.get_execution(principal, arguments.execution_id or "")
    if ref := (await services.executions.get_inspection(execution)).archive_ref:
        return render_projection(await services.access.get_archive(principal, ref), arguments)
    return await _read_rows(caller, execution, arguments)


async def _load_archive_by_key(caller: Caller, key: str) -> Archive:
    """Checks that the caller may read the session or workflow of `key`, and resolves `key` as its agent would."""
    services, principal = caller
    execution, parent_id = principal.scoped_execution, key.rpartition(":")[0]
    if not execution and parent_id.startswith(EXECUTION_ID_PREFIX):
        execution = await services.access.authorize_execution(principal, parent_id)
    elif not execution:
        session = await services.access.authorize_session(principal, parent_id, "read")
        if not (
            turns := await services.db.read(listing.list_executions, ExecutionFilters(session_id=session.id), 0, 1)
        ):
            raise NotFoundError("archive_not_found", f"Session {session.id} has no turns.")
        execution = turns[0]
    archive = await services.history.create_turn_history(execution).load_archive(ref=None, trace_key=key)
    await services.access.audit_reads(principal, [execution.owner], archive.ref)
    return archive


async def _read_rows(caller: Caller, execution: Execution, arguments: TraceArguments) -> str:
    """Returns a page of rows. Reads fewer events until they fit, and truncates only if one event is too large."""
    after_seq, limit, max_chars = min(max(arguments.from_step - 1, 0), MAX_SEQ), _EVENT_BATCH_SIZE, MAX_CONTENT_CHARS
    while True:
        trace = await caller.services.executions.get_trace(execution, after_seq, limit)
        if trace.trace_status == "expired":
            raise GoneError("trace_expired", f"The trace of execution {execution.id} has expired.")
        if len(text := _encode_page(trace, arguments.mode, max_chars)) <= MAX_CONTENT_CHARS:
            return text
        if limit > 1:
            limit = max(len(trace.events) * MAX_CONTENT_CHARS // len(text), 1)
        else:
            max_chars = max_chars * 3 // 4


def _encode_page(trace: TracePage, mode: str, max_chars: int) -> str:
    rows = [_build_row(row, _FIELDS_BY_MODE.get(mode, _SUMMARY_FIELDS), max_chars) for row in trace.rows]
    page = {
        "execution_id": trace.execution_id,
        "trace_id": trace.trace_id,
        "mode": mode if mode in _FIELDS_BY_MODE else "summary",
        "status": trace.status,
        "trace_status": trace.trace_status,
        "truncated": trace.next_after_seq is not None,
        "next_step": trace.next_after_seq and trace.next_after_seq + 1,
        "rows": rows,
    }
    return msgspec.json.encode(page).decode()


def _build_row(row: TraceRow, fields: set[str], max_chars: int) -> dict[str, Any]:
    values = row.model_dump(mode="json", by_alias=False, include=fields)
    present = {name: value for name, value in values.items() if value or value == 0}
    truncated = {
        name: truncate_text(text, max_chars)
        for name, text in present.items()
        if isinstance(text, str) and len(text) > max_chars
    }
    return present | truncated | {"marks": sorted({*row.marks, "cut"})} if truncated else present
