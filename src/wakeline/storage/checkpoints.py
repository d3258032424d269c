"""Reads checkpoints for a new attempt or a retry, and a workflow's plan, node states and outputs.

A loop's output that exceeds the size limit is not stored whole. Its checkpoint lists its `parts` instead, and the
output is assembled from their checkpoints. So is that of an iteration whose loop has no `output` field.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict

from wakeline.core.checkpoints import (
    RESULT_KEY,
    SECRET_INPUTS_KEY,
    START_KEY,
    USAGE_KEY,
    EncodedNodeResult,
    EncodedNodeStart,
    EncodedWorkflowPlan,
    NodeRecord,
    NodeResult,
    NodeStart,
    WorkflowPlan,
    build_checkpoint_name,
    build_checkpoint_suffix,
    get_parent_path,
    parse_checkpoint_name,
)
from wakeline.core.concurrency import TimeSlice, iterate_cooperatively, split_into_batches
from wakeline.core.cpu_queue import CpuQueue
from wakeline.core.errors import GoneError
from wakeline.core.events import Usage
from wakeline.core.limits import LARGE_VALUE_BYTES, MIB
from wakeline.core.records import Execution
from wakeline.db.database import Database, Transaction
from wakeline.storage import encrypted_values, iterations
from wakeline.storage.lineage import make_deleted_error

T = TypeVar("T")

_NODE_TYPES_WITH_USAGE = ("agent", "loop", "subflow")
_NODE_BATCH_SIZE = 250
_COPY_BATCH_SIZE, _COPY_BATCH_BYTES = 100, MIB

_decode_plan = msgspec.json.Decoder(EncodedWorkflowPlan).decode
_decode_nodes = msgspec.json.Decoder(dict[str, NodeRecord]).decode
_decode_result = msgspec.json.Decoder(EncodedNodeResult).decode


async def list_checkpoints(
    db: Database, execution_id: str, prefix: str = "", suffix: str = ""
) -> dict[str, bytes | None]:
    """Returns the JSON of each checkpoint whose name has `prefix` and `suffix`. A large one maps to None."""
    values: dict[str, bytes | None] = {}
    time_slice = TimeSlice()
    read_page = encrypted_values.read_checkpoint_page
    while page := await db.read(read_page, execution_id, next(reversed(values), ""), prefix, suffix):
        values |= page
        await time_slice.yield_if_expired()
    return {name: data for name, data in values.items() if name.startswith(prefix)} if prefix else values


async def load_checkpoints(db: Database, execution_id: str, suffix: str = "") -> dict[str, bytes]:
    """Returns the JSON of the checkpoints with `suffix` that a new attempt may need.

    Large checkpoints inside a completed container are omitted: no attempt enters it, and they may not fit in memory.
    """
    listed = await list_checkpoints(db, execution_id, suffix=suffix)
    values = {name: data for name, data in listed.items() if data is not None}
    is_completed: dict[str, bool] = {}

    def is_in_completed_node(path: str) -> bool:
        if path not in is_completed:
            result = values.get(build_checkpoint_name(path, RESULT_KEY))
            is_completed[path] = bool(result and _decode_result(result).status == "completed")
        return is_completed[path] or ("." in path and is_in_completed_node(get_parent_path(path)))

    # Outermost first, so that a container's result is loaded before its parts are considered.
    large_paths = {name: parse_checkpoint_name(name).path or "" for name in listed if name not in values}
    async for name, path in iterate_cooperatively(sorted(large_paths.items(), key=lambda item: item[1].count("."))):
        if is_in_completed_node(get_parent_path(path)) and name != build_checkpoint_name(path, SECRET_INPUTS_KEY):
            # With a start and no result, the node would look unfinished.
            values.pop(build_checkpoint_name(path, START_KEY), None)
        elif data := await encrypted_values.load_checkpoint_json(db, execution_id, name):
            values[name] = data
    return values


async def load_secret_inputs(db: Database, execution_id: str) -> list[dict[str, Any]]:
    """Returns the inputs of those subflows of the execution that were given a secret."""
    values = await load_checkpoints(db, execution_id, build_checkpoint_suffix(SECRET_INPUTS_KEY))
    return [msgspec.json.decode(data) for data in values.values()]


async def encode_plan(queue: CpuQueue, plan: WorkflowPlan) -> msgspec.Raw:
    fields = asdict(plan) | {"only": plan.only and asdict(plan.only), "profiles": msgspec.to_builtins(plan.profiles)}
    return msgspec.Raw(await queue.encode(fields))


async def load_plan(db: Database, queue: CpuQueue, execution_id: str) -> WorkflowPlan:
    return msgspec.convert(await queue.decode(await _load_plan_json(db, execution_id)), WorkflowPlan)


async def load_encoded_plan(db: Database, queue: CpuQueue, execution_id: str) -> EncodedWorkflowPlan:
    data = await _load_plan_json(db, execution_id)
    return await queue.run_if_large(data, _decode_plan, data)


async def load_node_start(db: Database, queue: CpuQueue, execution_id: str, path: str) -> NodeStart | None:
    data = await encrypted_values.load_checkpoint_json(db, execution_id, build_checkpoint_name(path, START_KEY))
    return msgspec.convert(await queue.decode(data), NodeStart) if data else None


def read_iteration_key(tx: Transaction, execution_id: str, path: str) -> str | None:
    """Returns the history key of the iteration at `path`, or None unless it and its outer iterations have a slot."""
    segments = path.split(".")
    key_segments = list(segments)
    for depth, segment in enumerate(segments):
        if segment.isdecimal():
            name = build_checkpoint_name(".".join(segments[: depth + 1]), START_KEY)
            iteration = encrypted_values.read_checkpoint(tx, execution_id, name, EncodedNodeStart)
            if not (iteration and iteration.slot):
                return None
            key_segments[depth] = iteration.slot
    return ".".join(key_segments)


async def load_node_states(db: Database, queue: CpuQueue, execution: Execution) -> dict[str, NodeRecord]:
    """Returns the states of a workflow's top-level nodes by id, or nothing for another kind of execution.

    While the workflow runs they are read from its checkpoints in batches, so some may be slightly newer than others.
    """
    if execution.kind != "workflow":
        return {}
    data = await encrypted_values.load_content_json(db, execution.id, "nodes") or b"{}"
    nodes = await queue.run_if_large(data, _decode_nodes, data)
    if execution.finished_at is None:
        prefix = _get_path_prefix(execution)
        async for batch in iterate_cooperatively(split_into_batches(list(nodes.items()), _NODE_BATCH_SIZE)):
            names = [build_checkpoint_name(prefix + id, key) for id, _ in batch for key in (START_KEY, RESULT_KEY)]
            is_large = await db.read(encrypted_values.get_checkpoints_size, execution.id, names) > LARGE_VALUE_BYTES
            nodes |= await (db.read_large if is_large else db.read)(_read_node_states, execution, dict(batch))
    return nodes


def retain_node_states(tx: Transaction, execution: Execution) -> None:
    """Copies the final states of the top-level nodes to the execution's contents, which outlast its checkpoints."""
    nodes = _decode_nodes(encrypted_values.read_content_json(tx, execution.id, "nodes") or b"{}")
    encrypted_values.save_content(tx, execution.id, "nodes", _read_node_states(tx, execution, nodes))


def retain_output_parts(tx: Transaction, execution: Execution, paths: list[str]) -> list[str]:
    """Copies one batch of the result checkpoints at `paths` to the execution's contents.

    Returns the paths that are left to copy, which include the parts of those that were copied.
    """
    remaining, copied_bytes = list(paths), 0
    for _ in range(_COPY_BATCH_SIZE):
        if not remaining or copied_bytes >= _COPY_BATCH_BYTES:
            break
        path = remaining.pop()
        name = build_checkpoint_name(path, RESULT_KEY)
        if data := encrypted_values.read_checkpoint_json(tx, execution.id, name):
            encrypted_values.retain_checkpoint(tx, execution.id, name, data)
            copied_bytes += len(data)
            if parts := _decode_result(data).parts:
                remaining += (f"{path}.{part}" for part in parts.list_names())
    return remaining


@dataclass(frozen=True, slots=True)
class OutputReader:
    """Reads the exact outputs of nodes and iterations. Without `has_checkpoints`, it reads only the retained parts."""

    db: Database
    execution_id: str
    has_checkpoints: bool = True

    async def find_result(self, path: str) -> EncodedNodeResult | None:
        load = (
            encrypted_values.load_checkpoint_json if self.has_checkpoints else encrypted_values.load_retained_checkpoint
        )
        data = await load(self.db, self.execution_id, build_checkpoint_name(path, RESULT_KEY))
        return _decode_result(data) if data else None

    async def stream_output(self, path: str, result: EncodedNodeResult) -> AsyncIterator[bytes]:
        """Yields the JSON of the output of `result`, which is the checkpoint at `path`, one part at a time."""
        if (parts := result.parts) is None:
            yield bytes(result.output)
            return
        yield b"{" if parts.node_ids else b'{"outputs":['
        async for index, name in iterate_cooperatively(enumerate(parts.list_names())):
            yield (b"," if index else b"") + (msgspec.json.encode(name) + b":" if parts.node_ids else b"")
            if (part := await self.find_result(f"{path}.{name}")) is None:
                raise GoneError("checkpoints_gone", f"The output of {path}.{name} was deleted or has expired.")
            async for chunk in self.stream_output(f"{path}.{name}", part):
                yield chunk
        yield b"}" if parts.node_ids else b'],"failed":%b}' % msgspec.json.encode(parts.failed)

    async def decode_result(self, queue: CpuQueue, path: str, result: EncodedNodeResult) -> NodeResult:
        """Returns `result` with its whole output."""
        chunks = [chunk async for chunk in self.stream_output(path, result)]
        data = await queue.run_if_large(chunks, b"".join, chunks)
        return NodeResult(**asdict(result) | {"output": await queue.decode(data)})


async def _load_plan_json(db: Database, execution_id: str) -> bytes:
    if (data := await encrypted_values.load_content_json(db, execution_id, "input")) is None:
        raise make_deleted_error(execution_id)
    return data


def _get_path_prefix(execution: Execution) -> str:
    return f"{execution.workflow.rerun_iteration}." if execution.workflow.rerun_iteration else ""


def _read_node_states(tx: Transaction, execution: Execution, nodes: dict[str, NodeRecord]) -> dict[str, NodeRecord]:
    prefix = _get_path_prefix(execution)

    def read_by_node(key: str, value_type: type[T], node_ids: list[str]) -> dict[str, T]:
        ids_by_name = {build_checkpoint_name(prefix + id, key): id for id in node_ids}
        values = encrypted_values.read_checkpoints(tx, execution.id, ids_by_name, value_type) if node_ids else {}
        return {ids_by_name[name]: value for name, value in values.items()}

    results = read_by_node(RESULT_KEY, EncodedNodeResult, list(nodes))
    open_or_loop_ids = [id for id, node in nodes.items() if id not in results or node.type == "loop"]
    starts = read_by_node(START_KEY, EncodedNodeStart, open_or_loop_ids)
    usage = read_by_node(USAGE_KEY, Usage, [id for id, node in nodes.items() if node.type in _NODE_TYPES_WITH_USAGE])
    return {
        id: NodeRecord(
            node.type,
            starts.get(id),
            results.get(id),
            iterations.count_by_status(tx, execution.id, prefix + id) if node.type == "loop" else {},
            usage.get(id),
        )
        for id, node in nodes.items()
    }
