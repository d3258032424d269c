"""Routes that list, read and control executions. `{id}` is an `executionId` or a `traceId`."""

from datetime import datetime
from typing import Annotated, Literal

from fastapi import Depends, Query, Response
from pydantic import BeforeValidator
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.datastructures import QueryParams
from starlette.routing import Match
from starlette.types import Scope

from wakeline.api_models.base import Page
from wakeline.api_models.executions import AcceptedExecution, ExecutionDetail, ExecutionInfo
from wakeline.api_models.requests import DecisionRequest, Identifier, RetryRequest
from wakeline.api_models.traces import LogPage, TracePage
from wakeline.core.events import LogLevel
from wakeline.core.limits import TRACE_PAGE_SIZE
from wakeline.core.records import Execution
from wakeline.core.status import ExecutionKind, ExecutionStatus
from wakeline.core.time import to_timestamp
from wakeline.export.atif import render_atif
from wakeline.projections.archive_modes import render_archive
from wakeline.projections.executions import build_accepted_response
from wakeline.projections.export import render_json, render_markdown
from wakeline.server.chunked_responses import create_chunked_response, create_trace_response
from wakeline.server.guard import GuardedRoute, create_guarded_router
from wakeline.server.parameters import (
    AfterSeq,
    Caller,
    CurrentCaller,
    EventLimit,
    IncludeEvents,
    Limit,
    NodePath,
    Offset,
    TargetExecution,
    WaitSeconds,
)
from wakeline.storage.listing import ExecutionFilters


class _ListRoute(GuardedRoute):
    """Does not match a request with `wait`, which is for an execution whose `traceId` is `active` or `history`."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, child_scope = super().matches(scope)
        if match is Match.FULL and "wait" in QueryParams(scope["query_string"]):
            return Match.NONE, {}
        return match, child_scope


list_router = create_guarded_router("/executions", "executions", _ListRoute)
router = create_guarded_router("/executions", "executions")
# Its route matches any subpath, so it is included last: an execution's `traceId` may be `archives`.
archive_router = create_guarded_router("/executions", "executions")


class _MultilinePathConvertor(PathConvertor):
    """Like Starlette's `path`, but matches line breaks, so that a ref with one is not an unknown route."""

    regex = "(?s:.*)"


register_url_convertor("multiline_path", _MultilinePathConvertor())


async def _parse_filters(
    status: ExecutionStatus | None = None,
    session_id: Annotated[Identifier | None, Query(alias="sessionId")] = None,
    workflow_id: Annotated[Identifier | None, Query(alias="workflowId")] = None,
    kind: ExecutionKind | None = None,
    has_failed_iterations: Annotated[bool | None, Query(alias="hasFailedIterations")] = None,
    q: Annotated[str | None, Query(max_length=1000, description="Text to find in the redacted trace.")] = None,
    since: datetime | None = None,
    until: datetime | None = None,
) -> ExecutionFilters:
    start, end = (None if value is None else to_timestamp(value) for value in (since, until))
    return ExecutionFilters(
        session_id=session_id,
        workflow_id=workflow_id,
        status=status,
        kind=kind,
        has_failed_iterations=has_failed_iterations,
        q=q,
        since=start,
        until=end,
    )


QueryFilters = Annotated[ExecutionFilters, Depends(_parse_filters)]


async def _build_detail_response(caller: Caller, execution: Execution, approval_limit: int | None = None) -> Response:
    body = await caller.services.executions.encode_detail(caller.principal, execution, approval_limit)
    return Response(body, media_type="application/json")


@router.get("")
async def list_executions(
    caller: CurrentCaller, filters: QueryFilters, offset: Offset = 0, limit: Limit = 50
) -> Page[ExecutionInfo]:
    """Lists executions, newest first. `since` and `until` bound the time at which each was accepted."""
    return await caller.services.executions.list_executions(caller.principal, filters, offset, limit)


@list_router.get("/active")
async def list_active(
    caller: CurrentCaller, filters: QueryFilters, offset: Offset = 0, limit: Limit = 50
) -> Page[ExecutionInfo]:
    """Lists unfinished executions, newest first."""
    return await caller.services.executions.list_executions(
        caller.principal, filters._replace(finished=False), offset, limit
    )


@list_router.get("/history")
async def list_history(
    caller: CurrentCaller, filters: QueryFilters, offset: Offset = 0, limit: Limit = 50
) -> Page[ExecutionInfo]:
    """Lists finished executions, newest first."""
    return await caller.services.executions.list_executions(
        caller.principal, filters._replace(finished=True), offset, limit
    )


@archive_router.get("/archives/{ref:multiline_path}")
async def get_archive(caller: CurrentCaller, ref: str, mode: str = "summary", from_step: Offset = 1) -> Response:
    """Returns an archive's projection, of at most 24,000 characters. `mode` is `summary`, `tool_calls` or `detail`."""
    return Response(
        render_archive(await caller.services.access.get_archive(caller.principal, ref), mode, from_step),
        media_type="application/json",
    )


@router.get("/{id}", response_model=ExecutionDetail)
async def get_execution(caller: CurrentCaller, execution: TargetExecution, wait: WaitSeconds = 0) -> Response:
    """Returns the execution, with its open approval requests and a workflow's outputs and top-level nodes."""
    await caller.services.executions.wait_for_end(execution, wait)
    return await _build_detail_response(caller, execution)


@router.get("/{id}/trace", response_model=TracePage)
async def get_execution_trace(
    caller: CurrentCaller,
    execution: TargetExecution,
    after_seq: AfterSeq = 0,
    limit: EventLimit = TRACE_PAGE_SIZE,
    node: NodePath = None,
    events: IncludeEvents = True,
) -> TracePage | Response:
    """Returns one page of the trace. `node` restricts it to one workflow node or iteration, such as `each.3`."""
    return create_trace_response(
        await caller.services.executions.get_trace(execution, after_seq, limit, node, rows_only=not events)
    )


@router.get("/{id}/logs")
async def get_logs(
    caller: CurrentCaller,
    execution: TargetExecution,
    level: Annotated[LogLevel, BeforeValidator(str.upper), Query(description="The lowest level to list.")] = "DEBUG",
    offset: Offset = 0,
    limit: EventLimit = TRACE_PAGE_SIZE,
) -> LogPage:
    """Returns one page of the execution's log lines."""
    return await caller.services.executions.get_logs(execution, level, offset, limit)


@router.get("/{id}/export", responses={200: {"content": {"text/markdown": {}}}})
async def export_execution(
    caller: CurrentCaller, execution: TargetExecution, format: Literal["json", "markdown", "atif"] = "json"
) -> Response:
    """Downloads the whole trace and every archive, with no size limit."""
    export_data = await caller.services.executions.load_export(caller.principal, execution)
    suffix = {"json": "json", "markdown": "md", "atif": "atif.json"}[format]
    headers = {"Content-Disposition": f'attachment; filename="{execution.id}.{suffix}"'}
    if format == "atif":
        return Response(await render_atif(export_data), headers=headers, media_type="application/json")
    render, media_type = (render_json, "application/json") if format == "json" else (render_markdown, "text/markdown")
    return create_chunked_response(render(export_data), media_type, headers)


@router.post("/{id}/cancel", response_model=ExecutionDetail)
async def cancel_execution(caller: CurrentCaller, execution: TargetExecution) -> Response:
    """Cancels the execution and terminates its process tree. It is idempotent."""
    await caller.services.control.send_signal(caller.principal, execution, "cancel")
    return await _build_detail_response(caller, execution)


@router.post("/{id}/pause", response_model=ExecutionDetail)
async def pause_execution(caller: CurrentCaller, execution: TargetExecution) -> Response:
    """Pauses the execution before its next step."""
    await caller.services.control.send_signal(caller.principal, execution, "pause")
    return await _build_detail_response(caller, execution)


@router.post("/{id}/resume", response_model=ExecutionDetail)
async def resume_execution(caller: CurrentCaller, execution: TargetExecution) -> Response:
    """Resumes a paused execution."""
    await caller.services.control.send_signal(caller.principal, execution, "resume")
    return await _build_detail_response(caller, execution)


@router.post("/{id}/approve", response_model=ExecutionDetail)
async def decide_approval(caller: CurrentCaller, execution: TargetExecution, request: DecisionRequest) -> Response:
    """Approves or rejects an open approval request.

    The response's `approvals` lists only the 10 oldest open requests, so the cost does not grow with their number.
    """
    await caller.services.control.decide_approval(caller.principal, execution, request)
    return await _build_detail_response(caller, execution, approval_limit=10)


@router.post("/{id}/retry", status_code=202)
async def retry_execution(
    caller: CurrentCaller, execution: TargetExecution, request: RetryRequest | None = None
) -> AcceptedExecution:
    """Starts a retry as a new execution. The original keeps its result."""
    service = caller.services.workflows.submissions if execution.kind == "workflow" else caller.services.turns
    return build_accepted_response(await service.submit_retry(caller.principal, execution, request or RetryRequest()))


@router.post("/{id}/pin", response_model=ExecutionDetail)
async def pin_execution(caller: CurrentCaller, execution: TargetExecution) -> Response:
    """Suspends the expiry of the execution's trace and archives."""
    await caller.services.control.set_pinned(caller.principal, execution, pinned=True)
    return await _build_detail_response(caller, execution)


@router.delete("/{id}/pin", response_model=ExecutionDetail)
async def unpin_execution(caller: CurrentCaller, execution: TargetExecution) -> Response:
    """Lets the execution's trace and archives expire again, after 24 hours at the earliest."""
    await caller.services.control.set_pinned(caller.principal, execution, pinned=False)
    return await _build_detail_response(caller, execution)


@router.delete("/{id}", status_code=204)
async def delete_execution(caller: CurrentCaller, execution: TargetExecution, id: str) -> None:
    """Deletes the execution with its result, trace and archives."""
    await caller.services.control.delete_execution(caller.principal, execution, id)
