"""Usage reports, pending approvals, the audit log and workspace diffs."""

from typing import Literal

from wakeline.api_models.base import ResponseModel, UtcDateTime
from wakeline.api_models.executions import FileChangeInfo, OpenApproval
from wakeline.api_models.traces import ContentMark
from wakeline.core.status import TraceStatus

UsageGrouping = Literal["user", "profile", "day"]


class UsageRow(ResponseModel):
    """The usage of one user, profile or day.

    `cost_usd` is null unless every response had a price. `priced_usd` is the cost of those that had one.
    """

    key: str
    executions: int
    failures: int
    duration_ms: int
    mean_duration_ms: int | None
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    priced_usd: float
    unpriced_responses: int


class UsageReport(ResponseModel):
    """Usage, grouped by `by`."""

    by: UsageGrouping
    items: list[UsageRow]


class PendingApproval(OpenApproval):
    """An open approval request, with the execution that it belongs to."""

    execution_id: str
    trace_id: str
    owner: str
    preview: str | None


class AuditEntryInfo(ResponseModel):
    """An audit log entry. `owner` is the user who owns `target`."""

    time: UtcDateTime
    actor: str
    action: str
    owner: str | None
    target: str


class WorkspaceDiff(ResponseModel):
    """The changes that a turn made. `changes` is null if they were not tracked.

    `patch` is redacted, and expires with the trace. `unlisted` counts the changed files beyond the limit of `changes`.
    """

    changes: list[FileChangeInfo] | None
    unlisted: int
    patch: str | None
    marks: list[ContentMark]
    trace_status: TraceStatus
