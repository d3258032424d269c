"""Reports across executions: usage, pending approvals and the audit log. Only an admin gets other users' entries."""

from wakeline.api_models.base import Page
from wakeline.api_models.reports import AuditEntryInfo, PendingApproval, UsageGrouping, UsageReport
from wakeline.auth.access import AccessControl
from wakeline.auth.authorization import Principal, get_owner_filter
from wakeline.core.audit import AuditAction
from wakeline.core.errors import ForbiddenError
from wakeline.core.time import to_datetime
from wakeline.db.database import Database
from wakeline.projections.executions import build_open_approval
from wakeline.storage import approvals, audit, reports, users


class ReportService:
    """Each method raises `ForbiddenError` for an execution key."""

    def __init__(self, db: Database, access: AccessControl) -> None:
        self._db = db
        self._access = access

    async def get_usage(self, principal: Principal, by: UsageGrouping, first_day: str, last_day: str) -> UsageReport:
        rows = await self._db.read(reports.list_usage, by, _get_report_owner(principal), first_day, last_day)
        return UsageReport(by=by, items=rows)

    async def get_metrics(self, principal: Principal) -> reports.Metrics:
        if not principal.is_admin:
            raise ForbiddenError("admins_only", f"Metrics need an admin's key, and {principal.name} is not an admin.")
        return await self._db.read(reports.read_metrics)

    async def list_pending_approvals(self, principal: Principal, offset: int, limit: int) -> Page[PendingApproval]:
        owner = _get_report_owner(principal) or principal.name
        items = [
            PendingApproval(
                **dict(build_open_approval(approval)),
                execution_id=execution.id,
                trace_id=execution.trace_id,
                owner=execution.owner,
                preview=execution.preview,
            )
            for approval, execution in await self._db.read(approvals.list_pending_approvals, owner, offset, limit + 1)
        ]
        await self._access.audit_reads(principal, (item.owner for item in items), "approvals")
        return Page[PendingApproval].from_lookahead(items, offset, limit)

    async def list_audit_entries(
        self,
        principal: Principal,
        since: int,
        until: int,
        actor: str | None,
        action: AuditAction | None,
        offset: int,
        limit: int,
    ) -> Page[AuditEntryInfo]:
        owner = _get_report_owner(principal)
        if not principal.is_admin:
            # Earlier entries with this name belong to a user who was erased.
            since = max(since, (await self._db.read(users.get_user, principal.name)).created_at)
        entries = await self._db.read(
            audit.list_entries, since, until, offset, limit + 1, owner=owner, actor=actor, action=action
        )
        items = [
            AuditEntryInfo(
                time=to_datetime(entry.at),
                actor=entry.actor,
                action=entry.action,
                owner=entry.owner,
                target=entry.target,
            )
            for entry in entries
        ]
        return Page[AuditEntryInfo].from_lookahead(items, offset, limit)


def _get_report_owner(principal: Principal) -> str | None:
    if principal.scoped_execution:
        raise ForbiddenError("read_only_key", "An execution's key reads only its own session's records.")
    return get_owner_filter(principal)
