"""The tools of `/mcp`. Each reads with the caller's permissions and returns at most `MAX_PROJECTION_CHARS`."""

from datetime import datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from wakeline.api_models.executions import ExecutionInfo
from wakeline.core.ids import ID_PATTERN, format_trace_key
from wakeline.core.limits import MAX_PROJECTION_CHARS, MAX_SEQ
from wakeline.core.status import ExecutionKind, ExecutionStatus
from wakeline.core.time import to_timestamp
from wakeline.server.mcp.trace_tool import GET_TRACE, get_trace
from wakeline.server.parameters import Caller
from wakeline.storage.listing import ExecutionFilters
from wakeline.tools.base import Tool, ToolArguments, ToolSignature, TypedTool

_Id = Annotated[str, Meta(pattern=f"^{ID_PATTERN.pattern}$")]
_ITEM_FIELDS = {
    *("execution_id", "trace_id", "kind", "owner", "status", "waiting_for", "session_id", "model"),
    *("workflow_id", "workflow_name", "failed_iterations", "preview", "snippet", "created_at", "duration_ms"),
}


class ListArguments(ToolArguments, frozen=True, kw_only=True):
    """The arguments of `list_executions`."""

    status: ExecutionStatus | None = None
    kind: ExecutionKind | None = None
    session_id: _Id | None = None
    workflow_id: _Id | None = None
    has_failed_iterations: bool | None = None
    since: Annotated[datetime, Meta(description="An RFC 3339 time, such as 2027-01-31T00:00:00Z")] | None = None
    until: datetime | None = None
    offset: Annotated[int, Meta(ge=0, le=MAX_SEQ, description="The next_offset of the previous page")] = 0
    limit: Annotated[int, Meta(ge=1, le=100)] = 20


class SearchArguments(ListArguments, frozen=True):
    """The arguments of `search_executions`."""

    query: Annotated[str, Meta(min_length=1, max_length=1000, description="The words to find")]


_LIST_EXECUTIONS = ToolSignature(
    "list_executions", "List turns, workflow runs and other traces, newest first.", ListArguments
)
_SEARCH_EXECUTIONS = ToolSignature(
    "search_executions",
    "Find executions by words in their redacted prompts, answers, tool arguments and tool results.",
    SearchArguments,
)


def create_tools(caller: Caller) -> list[Tool]:
    return [
        TypedTool(GET_TRACE, "read", get_trace, caller),
        TypedTool(_LIST_EXECUTIONS, "read", _list_executions, caller),
        TypedTool(_SEARCH_EXECUTIONS, "read", _list_executions, caller),
    ]


async def _list_executions(caller: Caller, arguments: ListArguments) -> str:
    filters = ExecutionFilters(
        session_id=arguments.session_id,
        workflow_id=arguments.workflow_id,
        status=arguments.status,
        kind=arguments.kind,
        has_failed_iterations=arguments.has_failed_iterations,
        since=to_timestamp(arguments.since) if arguments.since else None,
        until=to_timestamp(arguments.until) if arguments.until else None,
    )
    if isinstance(arguments, SearchArguments):
        filters = filters._replace(q=arguments.query)
    page = await caller.services.executions.list_executions(
        caller.principal, filters, arguments.offset, arguments.limit
    )
    items, next_offset = [_build_item(info) for info in page.items], page.next_offset
    while (
        len(text := msgspec.json.encode({"items": items, "next_offset": next_offset}).decode()) > MAX_PROJECTION_CHARS
    ):
        items.pop()
        next_offset = arguments.offset + len(items)
    return text


def _build_item(info: ExecutionInfo) -> dict[str, Any]:
    item = info.model_dump(mode="json", by_alias=False, include=_ITEM_FIELDS, exclude_none=True)
    return item | {"trace_key": format_trace_key(info.session_id, info.turn)} if info.session_id and info.turn else item
