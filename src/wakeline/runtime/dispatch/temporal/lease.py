"""A worker's lease in the database, and its tickets in the cluster's queues for model permits."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Literal

from wakeline.core.backoff import retry_on_outage
from wakeline.core.ids import generate_id
from wakeline.core.notifications import Notification, NotificationBus
from wakeline.core.time import SECOND
from wakeline.db.database import Database
from wakeline.storage import cluster

RENEWAL_SECONDS = cluster.LEASE_RENEWAL_INTERVAL / SECOND
_TicketState = Literal["admitted", "dropped"]


class WorkerLease:
    """The cluster's `ConcurrencyLimiter`: requests are admitted round-robin by owner, whichever worker asks.

    `is_valid` is set until the last renewal expires.
    """

    def __init__(self, db: Database, bus: NotificationBus, *, has_monthly_budget: bool) -> None:
        self.runner_id = generate_id("rnr")
        self.is_valid = asyncio.Event()
        self._expiry_timer: asyncio.TimerHandle | None = None
        self._db = db
        self._bus = bus
        self._has_monthly_budget = has_monthly_budget
        self._ticket_ids: set[str] = set()
        self._polling_locks = defaultdict[tuple[str, str], asyncio.Lock](asyncio.Lock)

    async def renew(self) -> None:
        await self._db.write(cluster.renew_runner, self.runner_id)
        self._db.write_best_effort(cluster.release_abandoned_permits, self.runner_id, frozenset(self._ticket_ids))
        if self._expiry_timer:
            self._expiry_timer.cancel()
        self._expiry_timer = asyncio.get_running_loop().call_later(cluster.LEASE_DURATION / SECOND, self.is_valid.clear)
        self.is_valid.set()

    async def acquire_permit(self, profile: str, limit: int, owner: str) -> Callable[[], None]:
        self._ticket_ids.add(ticket_id := generate_id("tkt"))

        def release() -> None:
            self._ticket_ids.remove(ticket_id)
            self._db.write_best_effort(
                cluster.release_permit, ticket_id, profile, after_charges=self._has_monthly_budget
            )

        enqueue = partial(self._db.write, cluster.enqueue_ticket, ticket_id, profile, limit, owner, self.runner_id)
        try:
            await retry_on_outage(enqueue)
            while await self._wait_for_admission(ticket_id, profile, limit, owner) == "dropped":
                await retry_on_outage(enqueue)
        except BaseException:
            release()
            raise
        return release

    async def _wait_for_admission(self, ticket_id: str, profile: str, limit: int, owner: str) -> _TicketState:
        async def read_state() -> _TicketState | None:
            ahead_count = await retry_on_outage(lambda: self._db.read(cluster.count_tickets_ahead, ticket_id))
            return "dropped" if ahead_count is None else "admitted" if ahead_count < limit else None

        # The owner's later tickets cannot be admitted sooner, so they need not poll. No `await` may come between
        # the enqueue and this lock, or a later ticket could hold it while an admitted one waits.
        async with self._polling_locks[profile, owner]:
            while not (
                state := await self._bus.wait_until(Notification("freed", profile), read_state, RENEWAL_SECONDS)
            ):
                pass
        return state
