"""Gives an agent the earlier turns and archives of its session."""

import contextlib
from collections.abc import Iterator, Sequence

from wakeline.auth.access import AccessControl
from wakeline.auth.authorization import Principal
from wakeline.core.archive import Archive, ArchivedStep
from wakeline.core.errors import NotFoundError, WakelineError
from wakeline.core.ids import NODE_PATH_PATTERN
from wakeline.core.messages import Message
from wakeline.core.records import Execution
from wakeline.db.database import Database
from wakeline.projections.model_context import CompactTurn, PastTurn, build_history, compact_turn, select_recent_turns
from wakeline.storage import archives, sessions

_MAX_CACHED_SESSIONS = 256


class SessionHistory:
    """Reads past turns through a cache, so that a turn does not decrypt all those before it.

    The cache cannot go stale: an ended turn never changes, and its number is never reused. The list of turns is
    always read from the database, so a deleted turn is never returned.
    """

    def __init__(self, db: Database, access: AccessControl) -> None:
        self.db = db
        self.access = access
        self._cache: dict[str, dict[int, CompactTurn]] = {}

    def create_turn_history(self, execution: Execution) -> "SessionTurnHistory":
        return SessionTurnHistory(self, execution)

    async def load_recent_turns(self, session_id: str, before: int, max_chars: int) -> list[CompactTurn]:
        """Returns the turns before the number `before` that fit in `max_chars` characters, newest first."""
        cached = self._cache.pop(session_id, {})

        def select_turns(turns: Iterator[PastTurn | int]) -> list[CompactTurn]:
            compacted = (cached[turn] if isinstance(turn, int) else compact_turn(turn) for turn in turns)
            return select_recent_turns(compacted, max_chars)

        selected = await self.db.read(sessions.scan_past_turns, session_id, before, cached, select_turns)
        self._cache[session_id] = {compact.turn.number: compact for compact in selected if compact.is_complete}
        if len(self._cache) > _MAX_CACHED_SESSIONS:
            del self._cache[next(iter(self._cache))]
        return selected


class SessionTurnHistory:
    """Implements `TurnHistory` for one execution. It reads archives with the permissions of that execution's key."""

    def __init__(self, history: SessionHistory, execution: Execution) -> None:
        self._history = history
        self._execution = execution

    async def load_history(self, max_chars: int, replay_turns: int) -> list[Message]:
        session_id, turn_number = self._execution.session_id, self._execution.turn
        if not session_id or not turn_number or turn_number == 1:
            return []
        turns = await self._history.load_recent_turns(session_id, turn_number, max_chars)
        steps: dict[int, Sequence[ArchivedStep]] = {}
        for compact in turns[:replay_turns]:
            # A turn whose archive has expired, or cannot be read, stays compact.
            with contextlib.suppress(WakelineError):
                steps[compact.turn.number] = (await self._get_archive(compact.turn.archive_ref or "")).steps
        return build_history(turns, steps, max_chars)

    async def load_archive(self, *, ref: str | None, trace_key: str | None) -> Archive:
        return await self._get_archive(ref or await self._resolve_trace_key(trace_key or ""))

    async def _get_archive(self, ref: str) -> Archive:
        return await self._history.access.get_archive(Principal.for_execution_key(self._execution), ref)

    async def _resolve_trace_key(self, trace_key: str) -> str:
        """`trace_key` is SESSION_ID:TURN, or in a workflow EXECUTION_ID:NODE or just NODE."""
        db, execution = self._history.db, self._execution
        parent_id, _, name = trace_key.rpartition(":")
        is_node = execution.kind == "workflow" and parent_id in ("", execution.id) and NODE_PATH_PATTERN.fullmatch(name)
        if is_node and (entries := await db.read(archives.list_entries, execution.id, name)):
            return entries[-1].ref
        if parent_id == execution.session_id and name.isdecimal() and len(name) < 10:
            turn = await db.read(sessions.find_past_turn, parent_id, int(name))
            if turn and turn.archive_ref:
                return turn.archive_ref
        raise NotFoundError("archive_not_found", "This session has no archive under that trace_key.")
