"""Predicts what a retry would reuse and run. It visits the graph as the scheduler does, and runs nothing."""

import graphlib
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from wakeline.api_models.lineage import PlannedAction
from wakeline.core.checkpoints import WorkflowPlan
from wakeline.core.concurrency import TimeSlice
from wakeline.core.cpu_queue import CpuQueue
from wakeline.core.errors import ExecutionFailed
from wakeline.workflows.definition.program import Program
from wakeline.workflows.expressions.fields import Json, evaluate_fields
from wakeline.workflows.nodes.base import Node
from wakeline.workflows.nodes.loop import LoopNode
from wakeline.workflows.nodes.subflow import SubflowNode
from wakeline.workflows.scheduler.history import History, build_index_slot, encode_inputs
from wakeline.workflows.scheduler.reuse import decide_reuse

Report = Callable[[str, str, PlannedAction, str], None]

# The output of a node that has yet to run.
_PENDING: Any = object()
# The output of a node that will fail, or that will be skipped because a node that it needs fails.
_FAILED: Any = object()
# The origin of a pending result. It sorts after every execution id.
_RETRY_ORIGIN = "~"


class _Undetermined(Exception):
    """Raised when an expression reads a pending output."""


class _Outputs(dict[str, Any]):
    """Reports each read of a pending output. An exception would not pass through the expression engine."""

    def __init__(self, on_pending: Callable[[], None]) -> None:
        self._on_pending = on_pending

    def __getitem__(self, name: str) -> Any:
        if (output := super().__getitem__(name)) is _PENDING:
            self._on_pending()
            raise KeyError(name)
        return output


@dataclass(frozen=True, slots=True)
class _Frame:
    path: str
    key: str
    scope: Json
    upstream_origin: str = ""


class RetryPreview:
    """Calls `report` with the path, the key, the action and the reason of each node that a retry would visit."""

    def __init__(self, program: Program, history: History, report: Report, queue: CpuQueue) -> None:
        self._queue = queue
        self._program = program
        self._history = history
        self._report = report
        self._time_slice = TimeSlice()
        self._has_read_pending = False

    async def visit_plan(self, plan: WorkflowPlan) -> None:
        if snapshot := plan.only:
            loop, scope = self._program.restore_iteration(snapshot)
            frame = _Frame(f"{snapshot.path}.", f"{self._history.get_iteration_key(snapshot)}.", scope)
            await self._visit_graph(loop.nodes, frame)
        else:
            await self._visit_graph(self._program.main.nodes, _Frame("", "", self._program.build_scope(plan.inputs)))

    async def _visit_graph(self, nodes: Mapping[str, Node], outer: _Frame) -> tuple[Json | None, str]:
        """Returns the scope with the nodes' outputs, or None if a node will fail; and their newest origin."""
        outputs, origins, failed_names = _Outputs(self._record_pending_read), dict[str, str](), set[str]()
        scope = outer.scope | {"nodes": ChainMap(outputs, outer.scope["nodes"])}
        sorter = graphlib.TopologicalSorter({name: node.sibling_dependencies for name, node in nodes.items()})
        for name in sorter.static_order():
            await self._time_slice.yield_if_expired()
            node = nodes[name]
            needs_origin = max((origins[need] for need in node.sibling_dependencies), default="")
            upstream_origin = max([outer.upstream_origin, *(origins[need] for need in node.invalidating_dependencies)])
            frame = _Frame(outer.path + name, outer.key + name, scope, upstream_origin)
            origin = ""
            try:
                if not failed_names.isdisjoint(node.sibling_dependencies):
                    failed_names.add(name)
                elif await self._evaluate(node.should_run, scope):
                    output, origin = await self._visit_node(node, frame, needs_origin)
                    if output is _FAILED:
                        failed_names.add(name)
                    else:
                        outputs[name] = output
            except _Undetermined:
                self._report(frame.path, frame.key, "undetermined", _describe_undetermined(node))
                outputs[name], origin = _PENDING, _RETRY_ORIGIN
            except ExecutionFailed as error:
                self._report(frame.path, frame.key, "run", f"It will fail with {error.code}.")
                failed_names.add(name)
            origins[name] = max(origin, needs_origin)
        return None if failed_names else scope, max(origins.values())

    async def _visit_node(self, node: Node, frame: _Frame, needs_origin: str) -> tuple[Any, str]:
        """Returns the node's predicted output and its origin."""
        inputs = await self._evaluate(node.resolve_inputs, frame.scope)
        if isinstance(node, LoopNode):
            return await self._visit_loop(node, frame, inputs["items"])
        if isinstance(node, SubflowNode):
            workflow = self._program.subflows[node.workflow]
            scope = self._program.build_scope(
                await self._queue.run(self._program.validate_subflow_inputs, node.workflow, inputs["inputs"])
            )
            inner = replace(frame, path=f"{frame.path}.", key=f"{frame.key}.", scope=scope)
            final_scope, origin = await self._visit_graph(workflow.nodes, inner)
            outputs = await self._predict_output(workflow.resolve_outputs, final_scope)
            return outputs if outputs is _PENDING or outputs is _FAILED else {"outputs": outputs}, origin
        encoded = await self._queue.run_if_large(inputs, encode_inputs, inputs)
        path, key, upstream_origin = frame.path, frame.key, frame.upstream_origin
        decision = await decide_reuse(self._history, node, path, key, encoded, upstream_origin, needs_origin)
        if decision.is_stale and upstream_origin == _RETRY_ORIGIN:
            # Whether a pending node completes, and so makes this result stale, is not known yet.
            consequence = "repeating it needs confirmation" if decision.failure else "it runs again"
            reason = f"It completed. If a node that it needs gets new results, {consequence}."
            self._report(path, key, "undetermined", reason)
            return _PENDING, _RETRY_ORIGIN
        if decision.failure:
            # The plan's "confirm" means that this retry needs `confirmUnknown`, but only the next one will.
            self._report(path, key, "run", decision.reason)
            return _FAILED, ""
        self._report(path, key, decision.action, decision.reason)
        if decision.result:
            return decision.result.output, decision.result.origin
        return (inputs, "") if node.is_pure else (_PENDING, _RETRY_ORIGIN)

    async def _visit_loop(self, node: LoopNode, frame: _Frame, items: list[Any] | None) -> tuple[Any, str]:
        outputs: list[Any] = []
        newest_origin = ""
        is_fail_fast = node.on_error == "fail_fast"

        async def visit_iteration(index: int, slot: str, variables: Json) -> Json | None:
            nonlocal newest_origin
            inner = _Frame(f"{frame.path}.{index}.", f"{frame.key}.{slot}.", frame.scope | variables | {"index": index})
            scope, origin = await self._visit_graph(node.nodes, inner)
            output = await self._predict_output(node.resolve_output, scope)
            # A pending node may fail, and the iteration's output is then null whatever it reads.
            outputs.append(_PENDING if origin == _RETRY_ORIGIN and output is not _FAILED else output)
            newest_origin = max(newest_origin, origin)
            return scope

        if items is not None:
            slots = await self._history.assign_item_slots(self._queue, frame.key, items)
            for index, item in enumerate(items):
                await visit_iteration(index, slots[index], {"item": item})
                # With concurrency, later iterations may start before this one fails.
                if outputs[-1] is _FAILED and is_fail_fast and node.concurrency == 1:
                    break
        else:
            variables: Json = {"previous": None}
            for index in range(node.max_iterations):
                if not await self._evaluate(node.should_start_iteration, frame.scope | variables | {"index": index}):
                    break
                scope = await visit_iteration(index, build_index_slot(index), variables)
                if outputs[-1] is _PENDING:
                    raise _Undetermined
                if scope is None or outputs[-1] is _FAILED:
                    is_last, variables = is_fail_fast, {"previous": None}
                else:
                    is_last, variables = await self._evaluate(node.is_last_iteration, scope), {"previous": outputs[-1]}
                if is_last:
                    break
            else:
                next_scope = frame.scope | variables | {"index": node.max_iterations}
                if await self._evaluate(node.should_start_iteration, next_scope):
                    raise ExecutionFailed("max_iterations", f"It has not ended after {node.max_iterations} iterations.")
        failed = [index for index, output in enumerate(outputs) if output is _FAILED]
        if failed and is_fail_fast:
            return _FAILED, newest_origin
        if any(output is _PENDING for output in outputs):
            return _PENDING, newest_origin
        outputs = [None if output is _FAILED else output for output in outputs]
        return {"outputs": outputs, "failed": failed}, newest_origin

    async def _evaluate(self, expression: Callable[[Json], Any], scope: Json) -> Any:
        """Raises `_Undetermined` if `expression` reads a pending output."""
        self._has_read_pending = False
        try:
            value = await evaluate_fields(self._queue, expression, scope)
        except (ExecutionFailed, KeyError):
            if self._has_read_pending:
                raise _Undetermined from None
            raise
        if self._has_read_pending:
            raise _Undetermined
        return value

    async def _predict_output(self, expression: Callable[[Json], Any], scope: Json | None) -> Any:
        """Returns the output of an iteration or a subflow. `scope` is the result of `_visit_graph`."""
        try:
            return _FAILED if scope is None else await self._evaluate(expression, scope)
        except _Undetermined:
            return _PENDING
        except ExecutionFailed:
            return _FAILED

    def _record_pending_read(self) -> None:
        self._has_read_pending = True


def _describe_undetermined(node: Node) -> str:
    if isinstance(node, LoopNode):
        return "Its iterations depend on a node that runs first. Those with unchanged items and inputs are reused."
    return "Its inputs depend on a node that runs first. A result for the same inputs may be reused."
