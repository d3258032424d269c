"""Shares a worker's slots between users while the cluster has a backlog.

Temporal delivers executions in order of arrival. If another waiting user was served less recently than the owner of
the delivered execution, the worker starts that user's execution instead, and returns the delivery to Temporal.
"""

import asyncio
import itertools

from wakeline.core.records import Execution
from wakeline.core.time import SECOND, now_ms
from wakeline.db.database import Database
from wakeline.storage import attempts, executions

# An execution that was accepted more recently is probably being delivered already, and is not in the backlog.
BACKLOG_AGE = SECOND // 2


class FairBacklog:
    """One worker's cached view of the queued executions, by owner."""

    def __init__(self, db: Database, user_concurrency: int | None) -> None:
        self._db = db
        self._user_concurrency = user_concurrency
        self._execution_ids: dict[str, list[str]] = {}
        self._refreshed_at = 0
        self._sequence = itertools.count(1)
        self._last_start: dict[str, int] = {}
        self._lock = asyncio.Lock()

    async def choose_execution(self, delivered_id: str) -> str:
        """Returns the id to start: the oldest of the waiting owner whom this worker served least recently."""
        async with self._lock:
            if now_ms() - self._refreshed_at >= BACKLOG_AGE:
                self._execution_ids = await self._db.read(
                    attempts.list_backlog, self._user_concurrency, now_ms() - BACKLOG_AGE
                )
                self._refreshed_at = now_ms()
            if not self._execution_ids or not (delivered := await self._get_if_queued(delivered_id)):
                return delivered_id
            chosen = await self._find_higher_priority_execution(delivered.owner) or delivered
            self._last_start[chosen.owner] = next(self._sequence)
            return chosen.id

    async def _find_higher_priority_execution(self, delivered_owner: str) -> Execution | None:
        for owner in sorted(self._execution_ids, key=self._get_last_start):
            if self._get_last_start(owner) >= self._get_last_start(delivered_owner):
                break
            while self._execution_ids[owner]:
                if execution := await self._get_if_queued(self._execution_ids[owner].pop(0)):
                    return execution
        return None

    def _get_last_start(self, owner: str) -> int:
        return self._last_start.get(owner, 0)

    async def _get_if_queued(self, execution_id: str) -> Execution | None:
        execution = await self._db.read(executions.find_execution, execution_id)
        return execution if execution and execution.status == "accepted" else None
