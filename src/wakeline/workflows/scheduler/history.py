"""The history of a lineage: the result of each node in the executions that a retry or a rerun builds on.

Entries are indexed by key. A key is a path in which each index is replaced by a slot: the digest of the iteration's
item, and a number that distinguishes equal items. A key therefore stays the same when an item moves in its list.
"""

import hashlib
import itertools
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from wakeline.core import large_json
from wakeline.core.checkpoints import IterationSnapshot, NodeResult
from wakeline.core.concurrency import iterate_cooperatively
from wakeline.core.cpu_queue import CpuQueue
from wakeline.core.turn_progress import TurnProgress

_SLOT = re.compile(r"[0-9a-f]{24}-\d+")


def compute_digest(*parts: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(parts), digest_size=12).hexdigest()


class EncodedInputs(NamedTuple):
    """A node's resolved inputs as JSON, with their digest."""

    json: bytes
    digest: str


def encode_inputs(inputs: Any) -> EncodedInputs:
    data = large_json.encode(inputs)
    return EncodedInputs(data, compute_digest(msgspec.Raw(data)))


def compute_item_digest(item: Any) -> str:
    """Returns a digest of `item` that does not depend on the order of an object's keys."""
    return hashlib.blake2b(large_json.encode(item, sort_keys=True), digest_size=12).hexdigest()


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """A node's result in one execution. With `is_large`, `result` lacks its output, which is loaded on reuse.

    `legacy_basis` is the other argument of a `NodeResult.fingerprint`, which only checkpoints of schema 0001 have.
    """

    execution_id: str
    path: str
    result: NodeResult
    is_large: bool = False
    legacy_basis: str = ""
    progress: TurnProgress | None = None

    def has_inputs(self, inputs: EncodedInputs) -> bool:
        if self.result.fingerprint:
            return self.result.fingerprint == compute_digest(self.legacy_basis, msgspec.Raw(inputs.json))
        return self.result.input_digest == inputs.digest


@dataclass(slots=True)
class _LoopSlots:
    """The slots that one loop has used. A slot is an item's identity, which is independent of its index.

    `by_position` maps an index and an item's digest to a slot's number, oldest first. `completed` maps an item's
    digest to the numbers of its slots that completed.
    """

    by_position: dict[tuple[int, str], int] = field(default_factory=dict)
    completed: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))


class History:
    """The entries of a lineage, which must be added oldest first. `load_large` loads a large entry's output."""

    def __init__(self, load_large: Callable[[HistoryEntry], Awaitable[NodeResult]]) -> None:
        self._load_large = load_large
        self._entries: dict[str, list[HistoryEntry]] = {}
        self._loops: dict[str, _LoopSlots] = {}
        self._iteration_keys: dict[str, dict[str, str]] = {}

    def add_entry(self, key: str, entry: HistoryEntry) -> None:
        self._entries.setdefault(key, []).append(entry)

    def add_iteration(self, execution_id: str, path: str, key: str, *, completed: bool) -> None:
        self._iteration_keys.setdefault(path, {})[execution_id] = key
        loop_key, _, slot = key.rpartition(".")
        item_digest, _, number = slot.rpartition("-")
        loop, position = self._loops.setdefault(loop_key, _LoopSlots()), (int(path.rpartition(".")[2]), item_digest)
        loop.by_position.pop(position, None)
        loop.by_position[position] = int(number)
        if completed:
            loop.completed[item_digest].add(int(number))

    def get_iteration_key(self, snapshot: IterationSnapshot, execution_id: str = "") -> str:
        """Returns `snapshot.key`, or else its path's key in `execution_id` or in the newest execution that has one."""
        keys = self._iteration_keys.get(snapshot.path, {})
        return snapshot.key or keys.get(execution_id) or next(reversed(keys.values()), snapshot.path)

    async def assign_item_slots(self, queue: CpuQueue, loop_key: str, items: list[Any]) -> dict[int, str]:
        digests = await queue.run_if_large(items, lambda: dict(enumerate(map(compute_item_digest, items))))
        return await self.assign_slots(loop_key, digests)

    async def assign_slots(self, loop_key: str, item_digests: Mapping[int, str]) -> dict[int, str]:
        """Returns each index's slot. An item that has not moved keeps its slot, since its inputs may read `index`."""
        loop = self._loops.get(loop_key) or _LoopSlots()
        slots: dict[int, str] = {}
        used_slots: set[str] = set()
        async for (index, item_digest), number in iterate_cooperatively(reversed(loop.by_position.items())):
            if item_digests.get(index) == item_digest and (slot := _format_slot(item_digest, number)) not in used_slots:
                slots[index] = slot
                used_slots.add(slot)
        candidates: dict[str, Iterator[int]] = {}
        async for index, item_digest in iterate_cooperatively(item_digests.items()):
            while index not in slots:
                if item_digest not in candidates:
                    completed = sorted(loop.completed.get(item_digest, ()))
                    candidates[item_digest] = itertools.chain(completed, itertools.count())
                if (slot := _format_slot(item_digest, next(candidates[item_digest]))) not in used_slots:
                    slots[index] = slot
                    used_slots.add(slot)
        return slots

    def find_completed(self, key: str, inputs: EncodedInputs) -> HistoryEntry | None:
        """Returns the completed entry with the newest origin among those for the same `inputs`."""
        entries = reversed(self._entries.get(key, ()))
        matches = (entry for entry in entries if entry.result.status == "completed" and entry.has_inputs(inputs))
        return max(matches, key=lambda entry: entry.result.origin, default=None)

    async def load_result(self, entry: HistoryEntry) -> NodeResult:
        return await self._load_large(entry) if entry.is_large else entry.result

    def find_unconfirmed_move(self, key: str, path: str) -> str | None:
        """Returns the other path at which the node last completed, if its item has moved to `path` since.

        Returns None once that node had `outcome_unknown` for any moved item: the user confirmed the retry for all.
        """
        previous_path = self._find_previous_path(key, path)
        return previous_path if previous_path and _SLOT.sub("", key) not in self._confirmed_moves else None

    @cached_property
    def _confirmed_moves(self) -> set[str]:
        unknown = self.list_unknown_outcomes("").items()
        return {_SLOT.sub("", key) for key, entry in unknown if self._find_previous_path(key, entry.path)}

    def _find_previous_path(self, key: str, path: str) -> str | None:
        completed = (entry.path for entry in reversed(self._entries.get(key, ())) if entry.result.status == "completed")
        previous_path = next(completed, path)
        return previous_path if previous_path != path else None

    def is_repeat_confirmed(self, key: str) -> bool:
        """Whether the node had an unknown outcome since it last completed. Any later retry of it was confirmed."""
        return any(entry.result.has_unknown_outcome for entry in self.list_failures(key))

    def find_progress(self, key: str, input_digest: str, needs_origin: str) -> TurnProgress | None:
        """Returns the newest unfinished turn of an agent node that had the same prompt."""
        for entry in self.list_failures(key):
            # A failure of schema 0001 has no digest. Its prompt is unchanged unless one of its needs ran after it.
            digest = entry.result.input_digest
            if entry.progress and (digest == input_digest if digest else entry.execution_id >= needs_origin):
                return entry.progress
        return None

    def list_failures(self, key: str) -> list[HistoryEntry]:
        """Returns the entries since the node last completed, newest first."""
        entries = reversed(self._entries.get(key, ()))
        return list(itertools.takewhile(lambda entry: entry.result.status != "completed", entries))

    def has_result(self, key: str) -> bool:
        return any(entry.result.status == "completed" for entry in self._entries.get(key, ()))

    def list_unknown_outcomes(self, key_prefix: str) -> dict[str, HistoryEntry]:
        """Returns, by key, the nodes whose newest entry is a side effect with an unknown outcome."""
        newest = ((key, entries[-1]) for key, entries in self._entries.items() if key.startswith(key_prefix))
        return {key: entry for key, entry in newest if entry.result.has_unknown_outcome}


def build_index_slot(index: int) -> str:
    """Returns the slot of an iteration of a `while` or `until` loop, which has no item."""
    return _format_slot(compute_item_digest(index), 0)


def _format_slot(item_digest: str, number: int) -> str:
    return f"{item_digest}-{number}"
