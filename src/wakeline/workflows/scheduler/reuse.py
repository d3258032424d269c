"""Decides whether a retry reuses, continues or runs a node. The scheduler and the preview both use it."""

from typing import Literal, NamedTuple

from wakeline.core.checkpoints import OUTCOME_UNKNOWN, NodeResult
from wakeline.core.records import Failure
from wakeline.core.turn_progress import TurnProgress
from wakeline.workflows.nodes.base import Node
from wakeline.workflows.scheduler.history import EncodedInputs, History


class ReuseDecision(NamedTuple):
    """What to do with a node, and the `reason` that a retry's plan shows.

    "reuse" comes with the `result`, and "continue" with an agent's `progress`. "confirm" comes with the `failure`
    that ends the node, which makes the next retry ask for confirmation. `is_stale` is set if the node has a result for
    the same inputs, and an upstream node has run since.
    """

    action: Literal["reuse", "confirm", "continue", "run"]
    reason: str
    result: NodeResult | None = None
    failure: Failure | None = None
    progress: TurnProgress | None = None
    is_stale: bool = False


async def decide_reuse(
    history: History, node: Node, path: str, key: str, inputs: EncodedInputs, upstream_origin: str, needs_origin: str
) -> ReuseDecision:
    """Decides for a node that is not a container, and has the history key `key`.

    `upstream_origin` is the newest origin among its `invalidating_dependencies` and those of its enclosing subflows.
    `needs_origin` is the newest among all its `sibling_dependencies`.
    """
    entry = history.find_completed(key, inputs)
    is_stale = entry is not None and node.is_invalidated_by_upstream and entry.result.origin < upstream_origin
    if entry and not is_stale:
        return ReuseDecision("reuse", "It completed with the same inputs.", result=await history.load_result(entry))
    if node.needs_confirmation_to_repeat:
        if previous_path := history.find_unconfirmed_move(key, path):
            # The inputs changed with the item's position, as when they read `index`.
            cause = f"It already completed for this item, as {previous_path}. The item has moved and the inputs differ"
            return _require_confirmation(cause, is_stale)
        # Running it would repeat a side effect, and reusing it could hide that its result is out of date.
        if is_stale and not history.is_repeat_confirmed(key):
            cause = "It already completed with the same inputs. A node that it needs has new results"
            return _require_confirmation(cause, is_stale)
    if progress := history.find_progress(key, inputs.digest, needs_origin):
        return ReuseDecision("continue", "The agent continues from its last completed step.", progress=progress)
    if is_stale:
        return ReuseDecision("run", "It completed, and is repeated after a node that it needs.", is_stale=True)
    return ReuseDecision("run", "Its inputs changed." if history.has_result(key) else "It has not completed.")


def _require_confirmation(cause: str, is_stale: bool) -> ReuseDecision:
    hint = "To repeat it, retry with confirmUnknown; or mark the node idempotent."
    failure = Failure(OUTCOME_UNKNOWN, f"{cause}, so it was not run again. {hint}")
    reason = f"{cause}, so it will fail with {OUTCOME_UNKNOWN}. Repeating it needs confirmation of a further retry."
    return ReuseDecision("confirm", reason, failure=failure, is_stale=is_stale)
