"""Runs a workflow's graph. After a crash it starts again from the top, and skips the nodes that have ended."""

import asyncio
import itertools
from collections import ChainMap
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from wakeline.core.backoff import compute_backoff
from wakeline.core.checkpoints import (
    ITERATION_TYPE,
    UNKNOWN_OUTCOME_FAILURE,
    IterationSnapshot,
    NodeResult,
    NodeStart,
    OutputParts,
)
from wakeline.core.concurrency import yield_to_other_tasks
from wakeline.core.context import WorkflowContext
from wakeline.core.errors import ExecutionFailed
from wakeline.core.events import IterationStarted, LogMessage, NodeStarted
from wakeline.core.payload import Payload
from wakeline.core.records import Failure
from wakeline.core.time import SECOND, format_duration, now_ms
from wakeline.workflows.definition.program import Program
from wakeline.workflows.expressions.fields import Json, evaluate_fields
from wakeline.workflows.host import WorkflowHost
from wakeline.workflows.nodes.base import Node
from wakeline.workflows.nodes.execution import NodeTry, OpenNode, SharedResources, apply_timeout
from wakeline.workflows.nodes.loop import MAX_CONCURRENCY, LoopNode
from wakeline.workflows.nodes.subflow import SubflowNode
from wakeline.workflows.nodes.values import PreparedValue, build_payload, prepare_input, prepare_output
from wakeline.workflows.scheduler.history import History, build_index_slot, encode_inputs
from wakeline.workflows.scheduler.journal import NON_RETRYABLE_CODES, Journal, mark_outcome_unknown
from wakeline.workflows.scheduler.reuse import decide_reuse

# Tasks that are created together also take their first step together, which blocks all other requests.
_BRANCH_BATCH_SIZE = 100
_NOT_STARTED = NodeResult("skipped")


@dataclass(slots=True)
class _Frame:
    """The environment of a graph. `prefix` starts its nodes' paths, and `key_prefix` their keys in the history.

    `upstream_origin` is the newest origin that the enclosing subflows needed. `round` identifies its containers' tries.
    """

    prefix: str
    key_prefix: str
    scope: Json
    context: WorkflowContext
    upstream_origin: str = ""
    round: str = ""


@dataclass(slots=True)
class _GraphState:
    """The progress of one graph. `pending_counts` holds, for each node, the number of its needs that have not ended."""

    nodes: Mapping[str, Node]
    frame: _Frame
    branches: asyncio.TaskGroup
    dependents: Mapping[str, list[str]]
    pending_counts: dict[str, int]
    outputs: Json
    results: dict[str, NodeResult] = field(default_factory=dict)

    def add_result(self, name: str, result: NodeResult) -> list[str]:
        """Records that the node `name` ended, and returns the nodes that this makes ready."""
        self.results[name] = result
        if result.status == "completed":
            self.outputs[name] = result.output
        for dependent in self.dependents[name]:
            self.pending_counts[dependent] -= 1
        return [dependent for dependent in self.dependents[name] if not self.pending_counts[dependent]]


@dataclass(slots=True)
class _LoopWorkerPool:
    """The workers that share a loop's items. The loop's concurrency allows `missing_workers` more of them."""

    items: Iterator[tuple[int, Any]]
    slots: Mapping[int, str]
    workers: asyncio.TaskGroup
    missing_workers: int
    is_stopped: bool = False
    results: dict[int, NodeResult] = field(default_factory=dict)


class Scheduler:
    """Runs one attempt of a workflow. `history` holds the results of the executions that it builds on."""

    def __init__(self, program: Program, host: WorkflowHost, journal: Journal, history: History) -> None:
        self._program = program
        self._host = host
        self._queue = host.cpu_queue
        self._journal = journal
        self._history = history
        self._shared = SharedResources(program.secrets)
        # Every loop has one worker, so none waits for another. All further workers come out of this count.
        self._available_worker_count = MAX_CONCURRENCY - 1

    async def run(self, context: WorkflowContext, inputs: Json) -> msgspec.Raw:
        """Returns the JSON of the workflow's outputs. Raises the failure of its first failed node."""
        workflow = self._program.main
        frame = _Frame("", "", self._program.build_scope(inputs), context)
        result = await self._run_graph(workflow.nodes, frame, partial(self._evaluate_output, workflow.resolve_outputs))
        outputs: PreparedValue = _require_output(result)
        return outputs.json

    async def rerun_iteration(self, context: WorkflowContext, snapshot: IterationSnapshot) -> msgspec.Raw:
        """Runs one iteration alone, and returns the JSON of `{"output": ...}`. Raises its failure."""
        loop_path, _, index = snapshot.path.rpartition(".")
        loop_key, _, slot = self._history.get_iteration_key(snapshot).rpartition(".")
        loop, scope = self._program.restore_iteration(snapshot)
        frame = _Frame(f"{loop_path}.", f"{loop_key}.", scope, context)
        variables: Json = {name: scope[name] for name in ("item", "previous") if name in scope}
        result = await self._run_iteration(loop, frame, int(index), slot, variables)
        return msgspec.Raw(await self._queue.encode({"output": _require_output(result)}))

    async def _evaluate_output(self, resolve_output: Callable[[Json], Any], scope: Json) -> PreparedValue:
        return await prepare_output(self._host, await evaluate_fields(self._queue, resolve_output, scope))

    async def _run_graph(
        self, nodes: Mapping[str, Node], outer: _Frame, build_output: Callable[[Json], Awaitable[PreparedValue]]
    ) -> NodeResult:
        """Runs each node once all its needs have ended. A failure stops only the nodes that depend on it."""
        outputs: Json = {}
        scope = outer.scope | {"nodes": ChainMap(outputs, outer.scope["nodes"])}
        frame = _Frame(outer.prefix, outer.key_prefix, scope, outer.context, outer.upstream_origin, outer.round)
        pending_counts = {name: len(node.sibling_dependencies) for name, node in nodes.items()}
        async with asyncio.TaskGroup() as branches:
            graph = _GraphState(nodes, frame, branches, self._program.get_dependents(nodes), pending_counts, outputs)
            await self._run_branch(graph, [name for name, count in pending_counts.items() if not count])
        children = [(frame.prefix + name, graph.results[name]) for name in nodes]
        return await self._combine_results(children, lambda: build_output(scope))

    async def _run_branch(self, graph: _GraphState, ready: list[str]) -> None:
        """Continues with the first of the `ready` nodes, and starts a new branch for each of the others."""
        while ready:
            for number, other_name in enumerate(ready[1:], 1):
                graph.branches.create_task(self._run_branch(graph, [other_name]))
                if number % _BRANCH_BATCH_SIZE == 0:
                    await yield_to_other_tasks()
            name, node = ready[0], graph.nodes[ready[0]]
            needs = {need: graph.results[need] for need in node.sibling_dependencies}
            ready = graph.add_result(name, await self._run_node(name, node, graph.frame, needs))

    async def _combine_results(
        self,
        children: list[tuple[str, NodeResult]],
        build_output: Callable[[], Awaitable[PreparedValue]],
        *,
        allow_failures: bool = False,
    ) -> NodeResult:
        """Returns the result of a container from the paths and results of its `children`."""
        origin = max((result.origin for _, result in children), default="")
        completed = [result for _, result in children if result.status == "completed"]
        is_reused = bool(completed) and all(result.reused for result in completed)
        for status in ("blocked",) if allow_failures else ("blocked", "failed"):
            for path, result in children:
                if result.status == status:
                    return NodeResult(result.status, error=result.error, origin=origin, cause=result.cause or path)
        try:
            return NodeResult("completed", await build_output(), origin=origin, reused=is_reused)
        except ExecutionFailed as error:
            return self._convert_error(error)

    def _convert_error(self, error: Exception) -> NodeResult:
        outcome = self._host.convert_error(error)
        return NodeResult(outcome.status, error=outcome.error)

    async def _run_node(self, name: str, node: Node, frame: _Frame, needs: Mapping[str, NodeResult]) -> NodeResult:
        """Returns the node's result from the journal, or else produces and records it."""
        path, key = frame.prefix + name, frame.key_prefix + name
        context = frame.context.for_node(path)
        await self._queue.wait_for_time_slice()
        if recorded := self._journal.find_final_result(path, frame.round):
            return await self._journal.decode_result(path, recorded)
        await context.wait_if_paused()
        try:
            result = await self._produce_result(path, key, node, frame, context, needs)
        except Exception as error:
            result = self._convert_error(error)
        origin = max([result.origin, *(need.origin for need in needs.values())])
        result = self._journal.record_end(path, context, node.type, replace(result, origin=origin, round=frame.round))
        if result.status == "completed" and not result.reused and (failures := self._history.list_failures(key)):
            self._journal.record_fixed_failures(context, [(entry.execution_id, entry.path) for entry in failures])
        if node.has_side_effect and not result.reused:
            # Until this is durable, a crash would turn a known outcome into an unknown one.
            await context.commit()
        return result

    async def _produce_result(
        self, path: str, key: str, node: Node, frame: _Frame, context: WorkflowContext, needs: Mapping[str, NodeResult]
    ) -> NodeResult:
        """Skips the node, reuses an earlier result, or records its start and runs its tries."""
        if any(need.error for need in needs.values()):
            return NodeResult("skipped", error=Failure("need_failed", "A node that it needs did not complete."))
        scope, queue = frame.scope, self._queue
        if not (await evaluate_fields(queue, node.should_run, scope) if node.condition else node.should_run(scope)):
            return NodeResult("skipped")

        inputs = await evaluate_fields(queue, node.resolve_inputs, scope)
        upstream_origin = max([frame.upstream_origin, *(needs[name].origin for name in node.invalidating_dependencies)])
        progress = None
        if isinstance(node, LoopNode):
            total = None if inputs["items"] is None else len(inputs["items"])
            start = NodeStart(node.type, now_ms(), frame.round, total=total)
            event = NodeStarted(node.type, total=total)
        elif isinstance(node, SubflowNode):
            inputs = await queue.run(self._program.validate_subflow_inputs, node.workflow, inputs["inputs"])
            await self._host.register_input_secrets(context, inputs)
            prepared = await prepare_input(self._host, inputs)
            start = replace(NodeStart(node.type, now_ms(), frame.round), given=prepared.json)
            event = NodeStarted(node.type, prepared.payload)
        else:
            encoded = await queue.run_if_large(inputs, encode_inputs, inputs)
            needs_origin = max((need.origin for need in needs.values()), default="")
            decision = await decide_reuse(self._history, node, path, key, encoded, upstream_origin, needs_origin)
            if decision.result:
                reused = replace(decision.result, output=await prepare_output(self._host, decision.result.output))
                return replace(reused, reused=True, duration_ms=0, fingerprint="", input_digest=encoded.digest)
            if decision.failure:
                return NodeResult("failed", error=decision.failure)
            progress = decision.progress
            # The inputs of a pure node are recorded as its output.
            payload = None if node.is_pure else await build_payload(self._host, inputs, encoded.json)
            start = NodeStart(node.type, now_ms(), frame.round, input_digest=encoded.digest)
            event = NodeStarted(node.type, payload)
        open_node = self._journal.record_start(path, context, start, event)
        open_node.is_idempotent = node.idempotent

        async def run_try(try_context: WorkflowContext, round: str) -> NodeResult:
            inner = _Frame(f"{path}.", f"{key}.", scope, try_context, upstream_origin, round)
            if isinstance(node, LoopNode):
                return await self._run_loop(node, inner, inputs["items"], open_node.start.number > node.retries)
            if isinstance(node, SubflowNode):
                return await self._run_subflow(node, inner, inputs)
            # This check comes first, since any other failure would hide the unknown outcome and lead to a repeat.
            if not node.is_pure and open_node.effect_guard.was_started:
                raise UNKNOWN_OUTCOME_FAILURE.to_exception("failed")
            node_try = NodeTry(self._host, self._shared, open_node, try_context, scope, inputs, node.timeout, progress)
            # A pure node changes nothing but its output, so it makes no other node's result stale.
            origin = "" if node.is_pure else self._host.execution_id
            return NodeResult("completed", await node.execute(node_try), origin=origin)

        return await self._run_tries(node, open_node, run_try)

    async def _run_tries(
        self, node: Node, open_node: OpenNode, run_try: Callable[[WorkflowContext, str], Awaitable[NodeResult]]
    ) -> NodeResult:
        # Any other node applies its timeout itself, once it has stopped waiting for capacity.
        timeout = node.timeout if node.is_container else None
        while True:
            try:
                async with apply_timeout(open_node.try_context, timeout) as context:
                    result = await run_try(context, open_node.round if node.retries else open_node.start.round)
            except Exception as error:
                outcome = self._host.convert_error(error)
                await self._journal.abort_open_nodes(open_node, outcome)
                result = NodeResult(outcome.status, error=outcome.error)
            if result.error and self._journal.has_unknown_outcome(open_node):
                return mark_outcome_unknown(result)
            try_number, failure = open_node.start.number, _get_retryable_failure(result)
            if failure is None or try_number > node.retries:
                return result
            self._journal.record_next_try(open_node)
            delay = compute_backoff(try_number - 1)
            title = f"Try {try_number + 1} of {node.retries + 1} begins in {format_duration(delay)}"
            open_node.context.emit(LogMessage("WARN", title, Payload(failure.message)))
            await asyncio.sleep(delay / SECOND)

    async def _run_subflow(self, node: SubflowNode, frame: _Frame, inputs: Json) -> NodeResult:
        workflow = self._program.subflows[node.workflow]
        frame.scope = self._program.build_scope(inputs)
        build_output = partial(self._evaluate_output, lambda scope: {"outputs": workflow.resolve_outputs(scope)})
        return await self._run_graph(workflow.nodes, frame, build_output)

    async def _run_loop(self, loop: LoopNode, frame: _Frame, items: list[Any] | None, is_last_try: bool) -> NodeResult:
        if items is None:
            results = await self._run_open_ended_loop(loop, frame, is_last_try)
        else:
            results = await self._run_items(loop, frame, items)

        async def build_output() -> PreparedValue:
            failed = [index for index, result in enumerate(results) if result.status != "completed"]
            output = {"outputs": [result.output for result in results], "failed": failed}
            return await prepare_output(self._host, output, OutputParts(len(results), tuple(failed)))

        children = [(f"{frame.prefix}{index}", result) for index, result in enumerate(results)]
        combined = await self._combine_results(children, build_output, allow_failures=loop.on_error == "continue")
        # `continue` accepts a failure only when no try is left to fix it.
        if combined.status == "completed" and not is_last_try:
            retryable = [(path, result) for path, result in children if _get_retryable_failure(result)]
            if retryable:
                return await self._combine_results(retryable, build_output)
        return combined

    async def _run_items(self, loop: LoopNode, frame: _Frame, items: list[Any]) -> list[NodeResult]:
        slots = await self._history.assign_item_slots(self._queue, frame.key_prefix.removesuffix("."), items)
        async with asyncio.TaskGroup() as workers:
            pool = _LoopWorkerPool(enumerate(items), slots, workers, min(loop.concurrency, len(items)) - 1)
            workers.create_task(self._run_worker(loop, frame, pool))
        return [pool.results.get(index, _NOT_STARTED) for index in range(len(items))]

    async def _run_worker(self, loop: LoopNode, frame: _Frame, pool: _LoopWorkerPool) -> None:
        for index, item in pool.items:
            while pool.missing_workers and self._available_worker_count:
                pool.missing_workers -= 1
                self._available_worker_count -= 1
                pool.workers.create_task(self._run_worker(loop, frame, pool)).add_done_callback(self._release_worker)
            # An iteration that was running before a crash still runs to its end, as it would have.
            if not pool.is_stopped or self._journal.is_open(f"{frame.prefix}{index}"):
                pool.results[index] = await self._run_iteration(loop, frame, index, pool.slots[index], {"item": item})
                pool.is_stopped |= _should_stop_loop(loop, pool.results[index])

    def _release_worker(self, _: object) -> None:
        self._available_worker_count += 1

    async def _run_open_ended_loop(self, loop: LoopNode, frame: _Frame, is_last_try: bool) -> list[NodeResult]:
        results: list[NodeResult] = []
        variables: Json = {"previous": None}
        for index in itertools.count():
            scope = frame.scope | variables | {"index": index}
            if not await evaluate_fields(self._queue, loop.should_start_iteration, scope):
                break
            if index == loop.max_iterations:
                message = f"The loop did not end after {index} iterations; raise max_iterations."
                raise ExecutionFailed("max_iterations", message)
            path, next_path = f"{frame.prefix}{index}", f"{frame.prefix}{index + 1}"
            # A later try repeats no failure that the next iteration has read, or their outputs would be inconsistent.
            has_successor = self._journal.is_open(next_path) or self._journal.find_last_result(next_path)
            if has_successor and (recorded := self._journal.find_last_result(path)):
                result = await self._journal.decode_result(path, recorded)
            else:
                result = await self._run_iteration(loop, frame, index, build_index_slot(index), variables)
            results.append(result)
            will_retry = not is_last_try and not has_successor and _get_retryable_failure(result)
            if result.last or will_retry or _should_stop_loop(loop, result):
                break
            variables = {"previous": result.output}
        return results

    async def _run_iteration(self, loop: LoopNode, outer: _Frame, index: int, slot: str, variables: Json) -> NodeResult:
        """Returns the iteration's result from the journal, or else runs it. `variables` holds `item` or `previous`."""
        path = f"{outer.prefix}{index}"
        context = outer.context.for_node(path)
        await self._queue.wait_for_time_slice()
        if recorded := self._journal.find_final_result(path, outer.round):
            return await self._journal.decode_result(path, recorded)
        await context.wait_if_paused()
        if "item" in variables:
            item = await prepare_input(self._host, variables["item"])
            encoded, payload = {"item": item.json}, item.payload
        else:
            previous_json = await self._queue.encode(variables["previous"])
            encoded, payload = {"previous": msgspec.Raw(previous_json)}, Payload(index)
        start = NodeStart(ITERATION_TYPE, now_ms(), outer.round, given=encoded, slot=slot)
        self._journal.record_start(path, context, start, IterationStarted(payload))
        # There is no upstream origin: an iteration depends on earlier nodes only through its item and its inputs.
        scope = outer.scope | variables | {"index": index}
        frame = _Frame(f"{path}.", f"{outer.key_prefix}{slot}.", scope, context, "", outer.round)
        is_last = False

        async def build_output(final_scope: Json) -> PreparedValue:
            nonlocal is_last
            is_last, output = await evaluate_fields(
                self._queue, lambda scope: (loop.is_last_iteration(scope), loop.resolve_output(scope)), final_scope
            )
            parts = None if loop.output else OutputParts(node_ids=tuple(output))
            return await prepare_output(self._host, output, parts)

        result = await self._run_graph(loop.nodes, frame, build_output)
        return self._journal.record_end(path, context, ITERATION_TYPE, replace(result, round=outer.round, last=is_last))


def _should_stop_loop(loop: LoopNode, result: NodeResult) -> bool:
    # Whatever blocks one iteration would block them all.
    return result.status == "blocked" or (result.status != "completed" and loop.on_error == "fail_fast")


def _get_retryable_failure(result: NodeResult) -> Failure | None:
    failure = result.failure
    return failure if failure and result.status == "failed" and failure.code not in NON_RETRYABLE_CODES else None


def _require_output(result: NodeResult) -> Any:
    if failure := result.failure:
        raise failure.to_exception(result.status)
    return result.output
