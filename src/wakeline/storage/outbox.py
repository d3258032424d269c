"""Webhook notifications that are still to be posted. Each is written with its event, so a crash loses none."""

from collections.abc import Iterable

from wakeline.core.events import ApprovalRequested, ExecutionEnded, RawEvent
from wakeline.core.ids import generate_id
from wakeline.core.notifications import Notification
from wakeline.core.records import OutboxMessage
from wakeline.core.time import now_ms
from wakeline.db.database import Transaction, WriteScope, write_scope
from wakeline.db.schema import outbox
from wakeline.storage.tables import OUTBOX

MESSAGE_QUEUED = Notification("notable", "")

_SCOPE = WriteScope("outbox", ["outbox"])
_SELECT_NEXT = OUTBOX.select.order_by(outbox.c.due_at, outbox.c.seq).limit(1)


def enqueue_messages(tx: Transaction, execution_id: str, entries: Iterable[tuple[int, RawEvent]]) -> None:
    """Adds a message for each approval request and failure among pairs of a seq and a new event."""
    for seq, entry in entries:
        event = entry.event
        failed = isinstance(event, ExecutionEnded) and (
            event.status in ("failed", "blocked") or event.failed_iterations
        )
        if failed or isinstance(event, ApprovalRequested):
            OUTBOX.insert(tx, OutboxMessage(generate_id("ntf"), execution_id, seq, now_ms()))
            tx.publish_notification(*MESSAGE_QUEUED)


def find_next_message(tx: Transaction) -> OutboxMessage | None:
    """Returns the message with the earliest `due_at`, which may be in the future."""
    return OUTBOX.fetch_first(tx, _SELECT_NEXT)


@write_scope(_SCOPE)
def lease_message(tx: Transaction, message: OutboxMessage, until: int) -> bool:
    """Leases `message` until the time `until`. Returns False if another server has leased or deleted it."""
    return OUTBOX.find_one(tx, id=message.id) == message and bool(OUTBOX.update(tx, message, due_at=until))


@write_scope(_SCOPE)
def reschedule_message(tx: Transaction, message: OutboxMessage, due_at: int) -> None:
    """Counts one failed try."""
    OUTBOX.update(tx, message, tries=message.tries + 1, due_at=due_at)


@write_scope(_SCOPE)
def delete_message(tx: Transaction, message: OutboxMessage) -> None:
    tx.delete_rows(outbox, id=message.id)
