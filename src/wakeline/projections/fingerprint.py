"""Decides by content whether one version of an imported turn extends another. Producers reuse ids, so ids cannot."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from wakeline.api_models.imports import (
    MIN_TRUNCATED_END_CHARS,
    ImportedStep,
    ImportedTruncatedText,
    ImportedTurn,
    ImportedUsage,
)
from wakeline.core.concurrency import iterate_cooperatively
from wakeline.core.time import to_timestamp

# For each source format, the kind of fact whose value may change while the turn continues.
_REVISABLE_FACT_KINDS = {"codex": "result", "claude": "usage"}

_Fact = tuple[str, tuple[int, ...], Any]


class TurnFingerprint(Struct, frozen=True):
    """Hashes of the content of an imported turn. It is stored, so its field names must not change.

    `facts` is a set, because a subagent inserts steps in the middle of a turn. `revisable` is the XOR of the hashes of
    the facts that may still change, `end` is the hash of the turn's end, and `last_at` is its latest timestamp.
    """

    facts: frozenset[int]
    revisable: int
    end: int | None
    last_at: int

    def is_superset_of(self, other: "TurnFingerprint") -> bool:
        """Returns whether this version contains everything in `other`.

        An ended turn can still grow, because a background subagent can outlast the answer.
        """
        if self.facts != other.facts:
            return self.facts > other.facts
        if self.end != other.end:
            return other.end is None
        return self.revisable == other.revisable or self.last_at >= other.last_at


def is_prompt_extension(prompt: str, other: str) -> bool:
    """Returns whether `prompt` is `other`, optionally followed by messages that the user added during the turn."""
    return not other or f"{prompt}\n\n".startswith(f"{other}\n\n")


async def compute_fingerprint(turn: ImportedTurn) -> TurnFingerprint:
    facts, revisable, end = set(), 0, turn.end
    async for fact in iterate_cooperatively(_list_facts(turn.steps, ())):
        if fact[0] == _REVISABLE_FACT_KINDS.get(turn.source):
            revisable ^= _compute_hash(fact)
        else:
            facts.add(_compute_hash(fact))
    if end and end.status == "completed" and end.text not in "".join(step.text for step in turn.steps):
        # No step contains this answer, so a version with a different answer must not replace it.
        facts.add(_compute_hash(end.text))
    last_at = to_timestamp(max(turn.started_at, turn.finished_at))
    return TurnFingerprint(frozenset(facts), revisable, _compute_hash(dict(end)) if end else None, last_at)


def _list_facts(steps: list[ImportedStep], parent_path: tuple[int, ...]) -> Iterator[_Fact]:
    """Yields (kind, index path, value) for each part of `steps`, including the steps of subagents."""
    for index, step in enumerate(steps):
        path = (*parent_path, index)
        yield "step", path, None
        if step.text:
            yield "text", path, step.text
        if step.usage != ImportedUsage():
            yield "usage", path, dict(step.usage)
        for number, observation in enumerate(step.observations):
            yield "observation", (*path, number), observation
        for number, call in enumerate(step.calls):
            yield "call", (*path, number), (call.id, call.name, call.arguments)
            if call.result or call.status != "unknown":
                yield "finished", (*path, number), None
                yield "result", (*path, number), (call.status, _get_result_ends(call.result))
            yield from _list_facts(call.steps, (*path, number))


def _get_result_ends(result: str | ImportedTruncatedText) -> tuple[str, str, int]:
    """Returns the head, tail and size of `result`, which do not depend on how much of its middle was truncated."""
    if isinstance(result, str):
        return result[:MIN_TRUNCATED_END_CHARS], result[-MIN_TRUNCATED_END_CHARS:], len(result.encode())
    return result.head[:MIN_TRUNCATED_END_CHARS], result.tail[-MIN_TRUNCATED_END_CHARS:], result.size


def _compute_hash(value: Any) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).digest())
