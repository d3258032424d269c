"""Builds the history of a lineage from the checkpoints of its executions."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import msgspec
from msgspec.structs import replace

from wakeline.core.checkpoints import (
    EFFECT_KEY,
    ITERATION_TYPE,
    RESULT_KEY,
    START_KEY,
    UNKNOWN_OUTCOME_FAILURE,
    EncodedNodeResult,
    EncodedNodeStart,
    IterationSnapshot,
    NodeResult,
    NodeStart,
    get_parent_path,
    group_keys_by_try,
    parse_checkpoint_name,
    parse_round,
)
from wakeline.core.concurrency import iterate_cooperatively
from wakeline.core.cpu_queue import CpuQueue
from wakeline.core.errors import ExecutionFailed
from wakeline.core.turn_progress import TurnProgress
from wakeline.db.database import Database
from wakeline.storage import checkpoints, encrypted_values, executions
from wakeline.storage.checkpoints import OutputReader
from wakeline.workflows.definition.program import Program
from wakeline.workflows.scheduler.history import History, HistoryEntry, compute_digest, compute_item_digest

_CONTAINER_TYPES = ("loop", "subflow", ITERATION_TYPE)
_INTERRUPTION_CODES = ("canceled", "timeout")
_decode_start = msgspec.json.Decoder(EncodedNodeStart).decode
_decode_result = msgspec.json.Decoder(NodeResult).decode
_decode_encoded_result = msgspec.json.Decoder(EncodedNodeResult).decode


async def load_history(
    db: Database, queue: CpuQueue, program: Program, source_ids: Iterable[str], rerun_snapshot: IterationSnapshot | None
) -> History:
    """`source_ids` are oldest first. Raises `ExecutionFailed` if one of them was deleted or has expired.

    With `rerun_snapshot`, entries outside that iteration may be omitted.
    """
    history = History(partial(_load_result, db, queue))
    for source_id in source_ids:
        await _SourceLoader(db, queue, program, source_id).add_to_history(history, rerun_snapshot)
    return history


def find_latest_progress(execution_id: str, path: str, keys_by_round: dict[str, set[str]]) -> TurnProgress | None:
    for round in sorted(keys_by_round, key=parse_round, reverse=True):
        if (progress := TurnProgress(execution_id, path, round, keys_by_round[round])).has_steps:
            return progress
    return None


class _SourceLoader:
    """Reads one execution. Schema 0001 stored neither slots nor input digests, so their equivalents are derived."""

    def __init__(self, db: Database, queue: CpuQueue, program: Program, execution_id: str) -> None:
        self._db = db
        self._queue = queue
        self._program = program
        self._execution_id = execution_id
        self._starts: dict[str, NodeStart] = {}
        self._results: dict[str, NodeResult] = {}
        self._item_digests: defaultdict[str, dict[int, str]] = defaultdict(dict)
        self._large_paths: set[str] = set()
        self._keys = {"": ""}

    async def add_to_history(self, history: History, iteration: IterationSnapshot | None) -> None:
        prefix = ""
        # An item rarely moves, and the rest of a large batch then need not be read.
        if iteration and iteration.key == await self._db.read(
            checkpoints.read_iteration_key, self._execution_id, iteration.path
        ):
            prefix, self._keys[iteration.path] = f"{iteration.path}.", iteration.key
        stored = await checkpoints.list_checkpoints(self._db, self._execution_id, prefix=prefix)
        execution = await self._db.read(executions.find_execution, self._execution_id)
        if execution is None or execution.retention.is_trace_deleted:
            raise _make_gone_error(self._execution_id)
        await self._read_checkpoints(stored)
        if execution.workflow.rerun_iteration and (
            snapshot := (await checkpoints.load_plan(self._db, self._queue, self._execution_id)).only
        ):
            self._keys[snapshot.path] = history.get_iteration_key(snapshot, execution.workflow.rerun_of or "")
        keys_by_path = group_keys_by_try(stored)
        derived_slots: dict[str, dict[int, str]] = {}
        # A container's key is a prefix of its parts' keys, so outer paths come first.
        async for path in iterate_cooperatively(sorted(self._starts | self._results, key=lambda path: path.count("."))):
            start, result = self._starts.get(path), self._results.get(path)
            parent, _, name = path.rpartition(".")
            if path not in self._keys:
                if start and start.type == ITERATION_TYPE:
                    if not start.slot and parent not in derived_slots:
                        derived_slots[parent] = await history.assign_slots(
                            self._keys[parent], self._item_digests[parent]
                        )
                    name = start.slot or derived_slots[parent][int(name)]
                self._keys[path] = f"{self._keys[parent]}.{name}" if parent else name
            if start and start.type == ITERATION_TYPE:
                history.add_iteration(
                    self._execution_id, path, self._keys[path], completed=bool(result and not result.error)
                )
            elif not (start and start.type in _CONTAINER_TYPES) and not (result and result.status == "skipped"):
                history.add_entry(self._keys[path], self._make_entry(path, keys_by_path.get(path, {})))

    async def _read_checkpoints(self, stored: dict[str, bytes | None]) -> None:
        """Items and large outputs are not retained, since a batch of them might not fit in memory."""
        async for name, small_data in iterate_cooperatively(stored.items()):
            path, key, round = parse_checkpoint_name(name)
            if not path or round or key not in (START_KEY, RESULT_KEY):
                continue
            data = small_data or await _read_checkpoint(self._db, self._execution_id, name)
            if key == START_KEY:
                start = _decode_start(data)
                if start.type == ITERATION_TYPE and not start.slot:
                    loop_path, _, index = path.rpartition(".")
                    item = await self._queue.decode(bytes(start.given.get("item", index.encode())))
                    item_digest = await self._queue.run_if_large(item, compute_item_digest, item)
                    self._item_digests[loop_path][int(index)] = item_digest
                self._starts[path] = replace(start, given={})
            elif small_data:
                self._results[path] = _decode_result(data)
            else:
                self._results[path] = replace(_decode_encoded_result(data), output=None)
                self._large_paths.add(path)

    def _make_entry(self, path: str, keys_by_round: dict[str, set[str]]) -> HistoryEntry:
        start, result = self._starts.get(path), self._results.get(path)
        if result and result.status == "completed":
            legacy_basis = self._compute_legacy_basis(path) if result.fingerprint else ""
            return HistoryEntry(self._execution_id, path, result, path in self._large_paths, legacy_basis)
        # An internal error can end an execution and leave nodes open.
        is_open = result is None or (start is not None and result.round != start.round)
        if result is None or is_open:
            result = NodeResult("failed", input_digest=start.input_digest if start else "")
        progress = find_latest_progress(self._execution_id, path, keys_by_round)
        if is_open or not result.input_digest:
            was_interrupted = result.error is None or result.error.code in _INTERRUPTION_CODES
            has_effect = any(EFFECT_KEY in keys for keys in keys_by_round.values())
            if (was_interrupted and has_effect) or (progress and progress.has_unknown_effect):
                result = replace(result, error=UNKNOWN_OUTCOME_FAILURE)
        return HistoryEntry(
            self._execution_id, path, result, progress=progress if progress and progress.is_resumable else None
        )

    def _compute_legacy_basis(self, path: str) -> str:
        """Returns the digest of the origins of all that the node and its containers needed."""
        parent = get_parent_path(path)
        if parent and self._starts[parent].type == ITERATION_TYPE:
            outer_basis = self._starts[parent].basis
        else:
            outer_basis = parent and self._compute_legacy_basis(parent)
        node = dict(self._program.walk_path(path))[path]
        prefix = parent and f"{parent}."
        return compute_digest(outer_basis, [self._results[prefix + need].origin for need in node.sibling_dependencies])


async def _load_result(db: Database, queue: CpuQueue, entry: HistoryEntry) -> NodeResult:
    reader = OutputReader(db, entry.execution_id)
    if result := await reader.find_result(entry.path):
        return await reader.decode_result(queue, entry.path, result)
    raise _make_gone_error(entry.execution_id)


async def _read_checkpoint(db: Database, execution_id: str, name: str) -> bytes:
    if data := await encrypted_values.load_checkpoint_json(db, execution_id, name):
        return data
    raise _make_gone_error(execution_id)


def _make_gone_error(execution_id: str) -> ExecutionFailed:
    return ExecutionFailed("retry_source_gone", f"Execution {execution_id} was deleted or has expired. Retry again.")
