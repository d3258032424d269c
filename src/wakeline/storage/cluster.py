"""The state that a cluster's processes share: which workers are alive, and the queues for model permits."""

from collections.abc import Callable, Collection, Iterable

from sqlalchemy import bindparam, func, select, text, tuple_

from wakeline.core.notifications import Notification
from wakeline.core.time import SECOND, now_ms
from wakeline.db.database import Transaction, WriteScope, write_scope
from wakeline.db.schema import runners, tickets

LEASE_DURATION = 6 * SECOND
LEASE_RENEWAL_INTERVAL = LEASE_DURATION // 4
LIVE_RUNNER_IDS = select(runners.c.id).where(runners.c.expires_at > bindparam("now"))

_RUNNERS_KEY = "runners"
_TICKETS_SCOPE = WriteScope("tickets", ["tickets"])

_IS_RUNNER = runners.c.id == bindparam("id")
_SELECT_IF_ALIVE = LIVE_RUNNER_IDS.where(_IS_RUNNER)
_SELECT_RUNNER = select(runners.c.id).where(_IS_RUNNER)
_SELECT_LATEST_EXPIRY = select(func.max(runners.c.expires_at))
_EXTEND_ALL = runners.update().values(expires_at=runners.c.expires_at + bindparam("duration"))
_INSERT_RUNNER = runners.insert()
_DELETE_RUNNER_AND_EXPIRED = runners.delete().where((runners.c.expires_at <= bindparam("now")) | _IS_RUNNER)

_ahead = tickets.alias("ahead")
_IS_AHEAD = tuple_(_ahead.c.number, _ahead.c.id) < tuple_(tickets.c.number, tickets.c.id)
_COUNT_AHEAD = select(
    select(func.count()).where(_ahead.c.profile == tickets.c.profile, _IS_AHEAD).correlate(tickets).scalar_subquery()
).where(tickets.c.id == bindparam("id"))
_INSERT_TICKET = text(
    "INSERT INTO tickets (id, profile, number, runner_id, owner) "
    "SELECT :id, :profile, coalesce(max(number), 0) + 1, :runner_id, :owner FROM ("
    "SELECT number FROM (SELECT number FROM tickets WHERE profile = :profile ORDER BY number LIMIT :limit) AS admitted "
    "UNION ALL SELECT number FROM tickets WHERE profile = :profile AND owner = :owner) AS rounds"
)
_SELECT_ABANDONED = select(tickets.c.id, tickets.c.profile).where(tickets.c.runner_id.not_in(select(runners.c.id)))
_SELECT_OF_RUNNER = select(tickets.c.id, tickets.c.profile).where(tickets.c.runner_id == bindparam("id"))


def is_runner_alive(tx: Transaction, runner_id: str, observer_id: str) -> bool:
    """Returns whether the lease of `runner_id` is valid. `observer_id` is the runner that asks."""
    tx.acquire_locks(_RUNNERS_KEY)
    _extend_leases_after_outage(tx, observer_id)
    return bool(tx.fetch_rows(_SELECT_IF_ALIVE, id=runner_id, now=now_ms()))


@write_scope(WriteScope(_RUNNERS_KEY, [_RUNNERS_KEY], is_urgent=True))
def renew_runner(tx: Transaction, runner_id: str) -> None:
    """Renews the lease of `runner_id`, and deletes the expired leases."""
    _extend_leases_after_outage(tx, runner_id)
    remove_runner(tx, runner_id)
    tx.execute(_INSERT_RUNNER, id=runner_id, expires_at=now_ms() + LEASE_DURATION)


@write_scope(_TICKETS_SCOPE)
def release_abandoned_permits(tx: Transaction, runner_id: str, ticket_ids: Collection[str]) -> None:
    """Releases the tickets of runners whose lease was deleted, and those of `runner_id` not in `ticket_ids`."""
    get_abandoned = tx.fetch_later(_SELECT_ABANDONED)
    leaked = [ticket for ticket in tx.fetch_rows(_SELECT_OF_RUNNER, id=runner_id) if ticket[0] not in ticket_ids]
    for ticket_id, profile in (*leaked, *get_abandoned()):
        release_permit(tx, ticket_id, profile)


def remove_runner(tx: Transaction, runner_id: str) -> None:
    """Deletes the lease of `runner_id`, and all expired leases."""
    tx.execute(_DELETE_RUNNER_AND_EXPIRED, id=runner_id, now=now_ms())


def remove_all_runners(tx: Transaction) -> None:
    tx.delete_rows(runners)


@write_scope(_TICKETS_SCOPE)
def enqueue_ticket(tx: Transaction, ticket_id: str, profile: str, limit: int, owner: str, runner_id: str) -> None:
    """Adds a ticket to the profile's queue, or moves it to the end. The first `limit` tickets are admitted.

    A ticket's number is a round, in which each owner has at most one ticket. A new ticket joins the first round after
    those of the admitted tickets and of the owner's own, so it displaces neither.
    """
    tx.delete_rows(tickets, id=ticket_id)
    tx.execute(_INSERT_TICKET, id=ticket_id, profile=profile, limit=limit, runner_id=runner_id, owner=owner)


def count_tickets_ahead(tx: Transaction, ticket_id: str) -> int | None:
    """Returns None if the ticket was released because its worker was presumed dead."""
    count: int | None = tx.fetch_value(_COUNT_AHEAD, id=ticket_id)
    return count


@write_scope(lambda *_, after_charges=False: _TICKETS_SCOPE._replace(is_barrier=after_charges))
def release_permit(tx: Transaction, ticket_id: str, profile: str, *, after_charges: bool = False) -> None:
    """`after_charges` orders this after the process's earlier writes, so the next budget check sees their usage."""
    tx.delete_rows(tickets, id=ticket_id)
    tx.publish_notification("freed", profile)


@write_scope(lambda lane, _: WriteScope(lane, []))
def publish_notifications(
    tx: Transaction, lane: str, build_notifications: Callable[[], Iterable[Notification]]
) -> None:
    """Builds and publishes notifications in order with the writes of `lane`, which may be an execution's id."""
    tx.notifications.extend(build_notifications())


def _extend_leases_after_outage(tx: Transaction, observer_id: str) -> None:
    """Extends all leases by the time since the last renewal was due.

    If even the live runner `observer_id` has not renewed, the cause was a database outage and not a dead worker.
    """
    if tx.fetch_rows(_SELECT_RUNNER, id=observer_id):
        last_renewal = tx.fetch_value(_SELECT_LATEST_EXPIRY) - LEASE_DURATION
        if (outage_duration := now_ms() - last_renewal - LEASE_RENEWAL_INTERVAL) > 0:
            tx.execute(_EXTEND_ALL, duration=outage_duration)
