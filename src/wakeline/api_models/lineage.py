"""The retries and reruns of an execution, and the plan of a retry."""

from typing import Literal

from wakeline.api_models.base import ResponseModel, UtcDateTime
from wakeline.core.status import ExecutionStatus

PlannedAction = Literal["confirm", "run", "continue", "undetermined", "reuse"]


class RetryInfo(ResponseModel):
    """A later retry or rerun in the same lineage. `rerun_iteration` is null for a retry of the whole execution.

    `fixed` holds the paths of up to 100 nodes that failed in the listing execution and completed in this one.
    """

    execution_id: str
    trace_id: str
    status: ExecutionStatus
    rerun_iteration: str | None
    created_at: UtcDateTime
    fixed: list[str]
    fixed_count: int


class PlannedStep(ResponseModel):
    """One step of a retry plan. `node` is a path, or null for a turn or a whole execution.

    An `undetermined` node depends on a node that runs first; it is reused if that leaves its inputs unchanged.
    """

    node: str | None
    action: PlannedAction
    reason: str


class RetryPlan(ResponseModel):
    """What a retry would do. `counts` covers every step, and `steps` holds up to 200 of each action."""

    needs_confirmation: bool
    counts: dict[PlannedAction, int]
    steps: list[PlannedStep]
