"""Routes for usage, pending approvals, the audit log, workspace diffs and metrics."""

import sys
from datetime import date, datetime
from typing import Annotated

from fastapi import Query, Response

from wakeline.api_models.base import Page
from wakeline.api_models.reports import AuditEntryInfo, PendingApproval, UsageGrouping, UsageReport, WorkspaceDiff
from wakeline.api_models.requests import Identifier
from wakeline.core.audit import AuditAction
from wakeline.core.time import to_timestamp
from wakeline.server.guard import create_guarded_router
from wakeline.server.parameters import CurrentCaller, Limit, Offset, TargetExecution

router = create_guarded_router("", "team")

Day = Annotated[date, Query(description="A day in UTC, inclusive.")]


@router.get("/usage")
async def get_usage(
    caller: CurrentCaller, by: UsageGrouping = "day", since: Day = date.min, until: Day = date.max
) -> UsageReport:
    """Returns execution counts, tokens and cost, grouped by user, profile or day."""
    return await caller.services.reports.get_usage(caller.principal, by, since.isoformat(), until.isoformat())


@router.get("/approvals")
async def list_approvals(caller: CurrentCaller, offset: Offset = 0, limit: Limit = 100) -> Page[PendingApproval]:
    """Lists the approval requests that wait for the caller, oldest first."""
    return await caller.services.reports.list_pending_approvals(caller.principal, offset, limit)


@router.get("/audit")
async def list_audit(
    caller: CurrentCaller,
    since: datetime | None = None,
    until: datetime | None = None,
    actor: Identifier | None = None,
    action: AuditAction | None = None,
    offset: Offset = 0,
    limit: Limit = 100,
) -> Page[AuditEntryInfo]:
    """Lists audit entries from `since` to before `until`, newest first. A user gets those about their own records."""
    start, end = to_timestamp(since) if since else 0, to_timestamp(until) if until else sys.maxsize
    return await caller.services.reports.list_audit_entries(caller.principal, start, end, actor, action, offset, limit)


@router.get("/executions/{id}/diff")
async def get_diff(caller: CurrentCaller, execution: TargetExecution) -> WorkspaceDiff:
    """Returns the changes that a turn made in a git workspace."""
    return await caller.services.executions.get_workspace_diff(execution)


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(caller: CurrentCaller) -> Response:
    """Returns metrics in Prometheus's text format. 403 `admins_only` without an admin's key."""
    metrics = await caller.services.reports.get_metrics(caller.principal)
    from wakeline.server.metrics import MEDIA_TYPE, render_metrics

    return Response(render_metrics(metrics), media_type=MEDIA_TYPE)
