"""Continues an agent's turn in a new try. The agent finds the earlier try's checkpoints, as it does after a crash."""

from wakeline.core import turn_progress as keys
from wakeline.core.checkpoints import USAGE_KEY
from wakeline.core.events import ExecutionRequested, LogMessage, ToolCalled
from wakeline.core.limits import MAX_SEQ
from wakeline.core.turn_progress import TurnProgress
from wakeline.db.database import Database
from wakeline.runtime.context import ExecutionContext
from wakeline.runtime.finalization import TurnConclusion
from wakeline.storage import checkpoints, encrypted_values, events

_SEEDED_KEY = "seeded"
# The runtime's checkpoints describe one try, and are not copied. All others belong to the agent.
_RUNTIME_KEYS = {
    *(keys.CONCLUSION_KEY, keys.CONTINUES_KEY, keys.NODE_TIME_KEY, keys.TURN_TIME_KEY),
    *(keys.TURN_START_KEY, keys.TURN_SUMMARY_KEY, keys.GIT_BASELINE_KEY, USAGE_KEY),
}
# These failures follow from the conversation so far, and would recur if it were continued.
_RECURRING_FAILURES = ("output_invalid", "max_iterations", "loop_detected", "context_overflow", "content_filtered")


async def load_turn_progress(db: Database, execution_id: str) -> TurnProgress:
    """Returns the progress of a session's turn."""
    return TurnProgress(execution_id, None, "", (await checkpoints.list_checkpoints(db, execution_id)).keys())


async def can_continue(db: Database, progress: TurnProgress) -> bool:
    """Returns whether a retry can resume `progress`.

    A turn without side effects starts again instead if it completed, or failed with one of `_RECURRING_FAILURES`.
    """
    if not progress.is_resumable:
        return False
    if progress.has_effects:
        return True
    name = progress.get_checkpoint_name(keys.CONCLUSION_KEY)
    conclusion = await db.read(encrypted_values.read_checkpoint, progress.execution_id, name, TurnConclusion)
    error = conclusion and conclusion.outcome.error
    return conclusion is None or bool(error and error.code not in _RECURRING_FAILURES)


async def copy_turn_checkpoints(context: ExecutionContext, progress: TurnProgress) -> None:
    """Copies the agent's checkpoints of `progress` into `context`, unless an earlier attempt did."""
    if context.load_checkpoint(_SEEDED_KEY, bool):
        return
    db, source_id = context.attempt.db, progress.execution_id
    values = {
        key: await db.read(encrypted_values.read_checkpoint_json, source_id, progress.get_checkpoint_name(key))
        for key in sorted(progress.keys - _RUNTIME_KEYS)
    }
    open_calls: dict[str, ToolCalled] = {}
    for stored in await events.load_node_events(db, source_id, progress.node, 0, MAX_SEQ):
        if isinstance(stored.event, ExecutionRequested):
            open_calls.clear()
        elif isinstance(call := stored.event, ToolCalled) and not progress.has_result(call.key):
            open_calls[call.key] = call
    # Nothing below awaits, so it is all committed together.
    context.seed_checkpoints({key: data for key, data in values.items() if data is not None})
    context.save_checkpoint(_SEEDED_KEY, True)
    source = "the previous try" if source_id == context.attempt.execution.id else source_id
    context.emit(LogMessage("WARN", f"Continuing from the last completed step of {source}"))
    # Their results will be recorded in this try, and its archive pairs each result with a call.
    for call in open_calls.values():
        context.emit(call)
