"""What the retries of turns and of workflows share: their checks, their plan, and the confirmation it may need."""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol, TypeVar, get_args

from wakeline.api_models.lineage import PlannedAction, PlannedStep, RetryPlan
from wakeline.core.errors import ConflictError
from wakeline.core.records import Execution
from wakeline.db.database import Database
from wakeline.storage import executions

UNKNOWN_REASON = "It may already have taken effect."
CHECKPOINTS_MISSING_REASON = "was deleted or has no checkpoints, so its work may be done again"
RESTORED_REASON = "was unfinished in the restored backup, so any of its remaining steps may have taken effect"
_MAX_STEPS_PER_ACTION = 200
_MAX_NAMES_IN_MESSAGE = 10
_MAX_NAMES_IN_DETAILS = 1000


@dataclass(slots=True)
class RetryRisks:
    """What a retry may repeat. `nodes` holds paths, and `executions` maps an execution's id to the reason."""

    nodes: list[str] = field(default_factory=list)
    executions: dict[str, str] = field(default_factory=dict)

    def require_confirmation(self, *, confirmed: bool) -> None:
        """Raises one `ConflictError` that names every risk, since one confirmation covers them all."""
        if confirmed or not (self.nodes or self.executions):
            return
        causes = [f"These nodes may already have taken effect: {_join_names(self.nodes)}."] if self.nodes else []
        for reason in dict.fromkeys(self.executions.values()):
            ids = [id for id in self.executions if self.executions[id] == reason]
            causes.append(f"An earlier execution {reason}: {_join_names(ids)}.")
        raise ConflictError(
            "outcome_unknown",
            f"{' '.join(causes)} Check them, and then repeat this with confirmUnknown (--confirm-unknown).",
            nodes=self.nodes[:_MAX_NAMES_IN_DETAILS],
            executions=list(self.executions)[:_MAX_NAMES_IN_DETAILS],
        )


class RetryPlanBuilder:
    """Counts every step of a `RetryPlan`, and lists up to `_MAX_STEPS_PER_ACTION` for each action."""

    def __init__(self, risks: RetryRisks) -> None:
        self._counts = Counter[PlannedAction]()
        self._steps: dict[PlannedAction, list[PlannedStep]] = {action: [] for action in get_args(PlannedAction)}
        for execution_id, reason in risks.executions.items():
            self.add_step(None, "confirm", f"Execution {execution_id} {reason}.")
        for path in risks.nodes:
            self.add_step(path, "confirm", UNKNOWN_REASON)

    def add_step(self, node: str | None, action: PlannedAction, reason: str) -> None:
        self._counts[action] += 1
        if self._counts[action] <= _MAX_STEPS_PER_ACTION:
            self._steps[action].append(PlannedStep(node=node, action=action, reason=reason))

    def build(self) -> RetryPlan:
        return RetryPlan(
            needs_confirmation=self._counts["confirm"] > 0,
            counts={action: self._counts[action] for action in self._steps},
            steps=[step for steps in self._steps.values() for step in steps],
        )


class _PlannedRetry(Protocol):
    @property
    def risks(self) -> RetryRisks: ...


PlannedRetry = TypeVar("PlannedRetry", bound=_PlannedRetry)


async def find_resend(db: Database, owner: str, trace_id: str | None, fingerprint: str) -> Execution | None:
    """Returns the execution that the same request created, even if its source has since changed or been deleted."""
    return await db.read(executions.find_resent_execution, owner, trace_id, fingerprint) if trace_id else None


async def plan_unless_resent(
    find_existing: Callable[[], Awaitable[Execution | None]],
    plan: Callable[[], Awaitable[PlannedRetry]],
    *,
    confirmed: bool,
) -> PlannedRetry | Execution:
    """Returns the execution of an earlier copy of the request, or else a `plan` whose risks are `confirmed`."""
    if existing := await find_existing():
        return existing
    try:
        retry = await plan()
    except ConflictError:
        # The unfinished retry may be a concurrent copy of this request.
        if existing := await find_existing():
            return existing
        raise
    retry.risks.require_confirmation(confirmed=confirmed)
    return retry


def require_finished(execution: Execution) -> None:
    if execution.finished_at is None:
        raise ConflictError(
            "execution_unfinished",
            f"Execution {execution.id} has status {execution.status}. Wait for it to finish, or cancel it.",
        )


def _join_names(names: list[str]) -> str:
    return ", ".join(names[:_MAX_NAMES_IN_MESSAGE]) + (" and more" if names[_MAX_NAMES_IN_MESSAGE:] else "")
