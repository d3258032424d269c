"""Records the start and end of each node and iteration, as an event for the trace and a checkpoint for recovery."""

import asyncio
from collections.abc import Iterable

from msgspec.structs import replace

from wakeline.core.checkpoints import (
    CONFIRMATION_HINT,
    FIXED_FAILURES_KEY,
    ITERATION_TYPE,
    OUTCOME_UNKNOWN,
    RESULT_KEY,
    START_KEY,
    UNKNOWN_OUTCOME_FAILURE,
    EncodedNodeResult,
    EncodedNodeStart,
    NodeResult,
    NodeStart,
    get_parent_path,
)
from wakeline.core.context import WorkflowContext
from wakeline.core.events import IterationEnded, IterationStarted, NodeEnded, NodeStarted
from wakeline.core.payload import Payload
from wakeline.core.records import Failure, Outcome
from wakeline.core.time import now_ms
from wakeline.workflows.host import WorkflowHost
from wakeline.workflows.nodes.base import Node
from wakeline.workflows.nodes.execution import APPROVAL_REJECTED, OpenNode
from wakeline.workflows.nodes.registry import NODE_CLASSES
from wakeline.workflows.nodes.values import PreparedValue

# `retries` does not apply to these failures. Repeating the node requires a user's explicit retry.
NON_RETRYABLE_CODES = (OUTCOME_UNKNOWN, APPROVAL_REJECTED)

_UNKNOWN_PATHS_KEY = "unknown"
# After a side effect, these mean that its output was unusable. They keep their code, which says what to fix.
_OUTPUT_FAILURE_CODES = ("output_too_large", "output_too_deep", "shell_failed")


def mark_outcome_unknown(result: NodeResult) -> NodeResult:
    """Returns `result` with an unknown outcome, for a side effect that started and then failed with `result.error`."""
    cause = result.error
    if cause is None or cause.code == OUTCOME_UNKNOWN:
        return result
    if cause.code in _OUTPUT_FAILURE_CODES:
        return replace(result, may_have_effect=True)
    message = f"It was started and may have taken effect. {CONFIRMATION_HINT}"
    message += f" It ended with {cause.code}: {cause.message}"
    status = "canceled" if result.status == "canceled" else "failed"
    return replace(result, status=status, error=Failure(OUTCOME_UNKNOWN, message))


class Journal:
    """Tracks the open nodes of one attempt, and records their starts and results.

    `started_paths` and `paths_with_fixed_failures` are the nodes for which an earlier attempt saved `START_KEY` and
    `FIXED_FAILURES_KEY`. `unknown_paths` lists the nodes whose side effect has an unknown outcome. `fixed_paths` maps
    the id of each earlier execution to its failures that this one fixed. `split_paths` lists the outputs with `parts`.
    """

    def __init__(
        self,
        context: WorkflowContext,
        host: WorkflowHost,
        started_paths: Iterable[str],
        paths_with_fixed_failures: Iterable[str],
    ) -> None:
        self.unknown_paths = context.load_checkpoint(_UNKNOWN_PATHS_KEY, list[str]) or []
        self.fixed_paths: dict[str, list[str]] = {}
        for path in paths_with_fixed_failures:
            self._add_fixed_failures(
                context.for_node(path).load_checkpoint(FIXED_FAILURES_KEY, list[tuple[str, str]]) or []
            )
        self.split_paths: list[str] = []
        self._root = context
        self._host = host
        self._open_nodes: dict[str, OpenNode] = {}
        # Only the results inside a container with retries, since no other node is visited twice in one attempt.
        self._results_by_parent: dict[str, dict[str, NodeResult]] = {}
        for path in started_paths:
            node_context = context.for_node(path)
            start = node_context.load_checkpoint(START_KEY, EncodedNodeStart)
            result = node_context.load_checkpoint(RESULT_KEY, EncodedNodeResult)
            if start and not (result and result.round == start.round):
                self._open_nodes[path] = OpenNode(path, node_context, start)
            elif result and result.parts:
                self.split_paths.append(path)

    def find_last_result(self, path: str) -> NodeResult | None:
        """Returns the newest result of `path`. That of an earlier attempt must be passed to `decode_result`."""
        result = self._results_by_parent.get(get_parent_path(path), {}).get(path)
        return result or self._root.for_node(path).load_checkpoint(RESULT_KEY, EncodedNodeResult)

    async def decode_result(self, path: str, result: NodeResult) -> NodeResult:
        return await self._host.decode_result(path, result) if isinstance(result, EncodedNodeResult) else result

    def find_final_result(self, path: str, round: str) -> NodeResult | None:
        """Like `find_last_result`, but returns None for a failure of an earlier round that `round` may repeat."""
        result = self.find_last_result(path)
        if result is None or result.error is None or result.round == round:
            return result
        return result if result.error.code in NON_RETRYABLE_CODES or result.has_unknown_outcome else None

    def is_open(self, path: str) -> bool:
        return path in self._open_nodes

    def has_unknown_outcome(self, open_node: OpenNode) -> bool:
        """Whether the current try started a side effect and has no result for it."""
        ref = open_node.archive_ref
        return open_node.awaits_result or bool(
            ref and not open_node.is_idempotent and self._host.turns.has_unknown_call(ref)
        )

    def record_fixed_failures(self, context: WorkflowContext, failures: list[tuple[str, str]]) -> None:
        """Records that a node fixed `failures`, each an execution's id and the node's path in that execution."""
        context.save_checkpoint(FIXED_FAILURES_KEY, failures)
        self._add_fixed_failures(failures)

    def _add_fixed_failures(self, failures: list[tuple[str, str]]) -> None:
        for execution_id, path in failures:
            self.fixed_paths.setdefault(execution_id, []).append(path)

    def record_start(
        self, path: str, context: WorkflowContext, start: NodeStart, event: NodeStarted | IterationStarted
    ) -> OpenNode:
        """Opens `path`. If an earlier attempt left it open, continues that start and records nothing."""
        if existing := self._open_nodes.get(path):
            start = replace(existing.start, input_digest=start.input_digest)
        else:
            context.emit(event)
            # A pure node that is interrupted leaves nothing to recover.
            if not _get_node_class(start).is_pure:
                context.save_checkpoint(START_KEY, start)
        open_node = self._open_nodes[path] = OpenNode(path, context, start)
        return open_node

    def record_next_try(self, open_node: OpenNode) -> None:
        open_node.start = replace(open_node.start, number=open_node.start.number + 1)
        open_node.context.save_checkpoint(START_KEY, open_node.start)

    def record_end(self, path: str, context: WorkflowContext, type: str, result: NodeResult) -> NodeResult:
        """Records `result`, whose output is a `PreparedValue` if it completed. Returns it with the plain output."""
        if open_node := self._open_nodes.pop(path, None):
            result = replace(
                result,
                duration_ms=now_ms() - open_node.start.at,
                archive_ref=open_node.archive_ref or result.archive_ref,
                input_digest=open_node.start.input_digest,
            )
        prepared: PreparedValue | None = result.output
        output = prepared.payload if prepared else None
        code, error = (failure.code, Payload(failure.message)) if (failure := result.failure) else (None, None)
        status, duration_ms, is_reused = result.status, result.duration_ms, result.reused
        if type == ITERATION_TYPE:
            assert status != "skipped"
            context.emit(IterationEnded(status, duration_ms, output, code, error, is_reused))
        else:
            ref, has_started = result.archive_ref, open_node is not None
            context.emit(NodeEnded(type, status, duration_ms, output, code, error, is_reused, ref, started=has_started))
        checkpoint = replace(result, output=prepared.json, parts=prepared.parts) if prepared else result
        context.save_checkpoint(RESULT_KEY, checkpoint)
        if prepared:
            result = replace(result, output=prepared.value)
            if prepared.parts:
                self.split_paths.append(path)
        if result.round:
            self._results_by_parent.setdefault(get_parent_path(path), {})[path] = result
        if result.status == "completed":
            # No later try visits its nodes again.
            self._results_by_parent.pop(path, None)
        if result.has_unknown_outcome and not result.cause:
            self.unknown_paths.append(path)
            self._root.save_checkpoint(_UNKNOWN_PATHS_KEY, self.unknown_paths)
        return result

    async def abort_open_nodes(self, parent: OpenNode | None, outcome: Outcome) -> None:
        """Ends the open nodes in `parent`, or in the whole execution, after `outcome` stopped their work."""
        descendants = self._list_open_descendants(parent)
        stopped = [parent, *descendants] if parent else descendants
        if stopped:
            await self._host.withdraw_approvals(parent.context if parent else self._root)
        agents = [open_node for open_node in stopped if _get_node_class(open_node.start).runs_turn]
        refs = await asyncio.gather(*(self._host.turns.abort_turn(agent.try_context, outcome) for agent in agents))
        for open_node, ref in zip(agents, refs, strict=True):
            open_node.archive_ref = ref or open_node.archive_ref
        for open_node in descendants:
            result = NodeResult(outcome.status, error=outcome.error, round=open_node.start.round)
            if open_node.effect_guard.was_started:
                result = replace(result, status="failed", error=UNKNOWN_OUTCOME_FAILURE)
            elif self.has_unknown_outcome(open_node):
                result = mark_outcome_unknown(result)
            self.record_end(open_node.path, open_node.context, open_node.start.type, result)

    def _list_open_descendants(self, parent: OpenNode | None) -> list[OpenNode]:
        """Returns them innermost first."""
        if parent and not _get_node_class(parent.start).is_container:
            return []
        prefix = f"{parent.path}." if parent else ""
        descendants = [open_node for path, open_node in self._open_nodes.items() if path.startswith(prefix)]
        return sorted(descendants, key=lambda open_node: -open_node.path.count("."))


def _get_node_class(start: NodeStart) -> type[Node]:
    """Returns the class for `start.type`. An iteration has no class, so it gets the defaults of `Node`."""
    return NODE_CLASSES.get(start.type, Node)
