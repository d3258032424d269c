"""Decides where the retry of a session's turn starts, and what it may repeat."""

from dataclasses import dataclass

from wakeline.api_models.lineage import RetryPlan
from wakeline.core.records import Execution, ExecutionResult
from wakeline.core.time import now_ms
from wakeline.core.turn_progress import TurnProgress
from wakeline.db.database import Database
from wakeline.executions.retries import CHECKPOINTS_MISSING_REASON, RESTORED_REASON, RetryPlanBuilder, RetryRisks
from wakeline.runtime.continuation import can_continue, load_turn_progress
from wakeline.storage.lineage import Lineage, read_lineage, require_idle

_UNKNOWN_REASON = "started a tool call that a retry cannot skip, so the agent may already have done some or all of this"
_READ_ONLY_TOOLS = {"read_file", "list_files", "search_files", "get_execution_trace"}


@dataclass(frozen=True, slots=True)
class TurnRetry:
    """A planned retry of `parent`. `source` is the member of `lineage` whose steps it continues, if any."""

    parent: Execution
    lineage: Lineage
    risks: RetryRisks
    source: Execution | None

    def build_plan(self) -> RetryPlan:
        builder = RetryPlanBuilder(self.risks)
        if self.source:
            builder.add_step(None, "continue", f"It continues from the last completed step of {self.source.trace_id}.")
        else:
            builder.add_step(None, "run", "The message is sent again as a new turn.")
        return builder.build()


async def plan_turn_retry(db: Database, parent: Execution, *, from_start: bool) -> TurnRetry:
    """Retrying a completed turn asks for a new answer, so it starts from the message as `from_start` does."""
    lineage = await db.read(read_lineage, parent)
    require_idle(lineage.members, None)
    starts_from_beginning = from_start or parent.status == "completed"
    risks, source, cutoff_id = RetryRisks(), None, ""
    retried_ids = {member.retry_of for member in lineage.members if member.id <= parent.id}
    # Each retry copied the steps before it, so only the newest member that has any matters.
    for member in reversed(lineage.members):
        result, is_completed = lineage.results[member.id], member.status == "completed"
        # A completed member that was already retried is discarded, since that retry requested a new answer.
        is_discarded = starts_from_beginning or (is_completed and member.id in retried_ids)
        progress = TurnProgress(member.id, None, "", frozenset())
        if not member.is_trace_expired(now_ms()):
            progress = await load_turn_progress(db, member.id)
        if member.restored_at and not is_completed:
            risks.executions[member.id] = RESTORED_REASON
        elif _has_unknown_call(result, progress) and not (is_discarded and is_completed):
            risks.executions[member.id] = _UNKNOWN_REASON
        elif _has_side_effect_call(result) and not (is_discarded or progress.has_steps):
            risks.executions[member.id] = CHECKPOINTS_MISSING_REASON
        if not is_discarded and await can_continue(db, progress):
            source = member
        if progress.has_steps or member.id in risks.executions or is_completed:
            cutoff_id = member.id
            break
    if not starts_from_beginning:
        risks.executions |= {
            deleted_id: CHECKPOINTS_MISSING_REASON for deleted_id in lineage.deleted if deleted_id > cutoff_id
        }
    return TurnRetry(parent, lineage, risks, source)


def _has_unknown_call(result: ExecutionResult, progress: TurnProgress) -> bool:
    if progress.has_unknown_effect or (result.error and result.error.code == "outcome_unknown"):
        return True
    return result.error is not None and "unknown" in result.summary.statuses


def _has_side_effect_call(result: ExecutionResult) -> bool:
    summary = result.summary
    return summary.tool_calls > summary.statuses.get("rejected", 0) and not set(summary.tool_names) <= _READ_ONLY_TOOLS
