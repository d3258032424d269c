"""Carries notifications between the processes of a cluster with PostgreSQL's NOTIFY. Each topic is a channel."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Iterable
from typing import cast

from wakeline.core.notifications import Notification, Topic
from wakeline.db.database import Transaction

log = logging.getLogger(__name__)

# The process that commits these acts on them, so they are not sent to others.
_LOCAL_TOPICS: set[Topic] = {"ready", "withdrawn"}
_PROCESS_ID = secrets.token_hex(8)
_NOTIFY = "SELECT pg_notify(topic, payload) FROM unnest(%(topics)s::text[], %(payloads)s::text[]) AS t (topic, payload)"
# PostgreSQL would fail the whole transaction for a longer payload.
_MAX_PAYLOAD_BYTES = 7999
_HEALTH_CHECK_SECONDS = 5
_RECONNECT_SECONDS = 0.5


def send_notifications(tx: Transaction, notifications: Iterable[Notification], sender: str = _PROCESS_ID) -> None:
    """Sends `notifications` to every process but `sender` if `tx` commits. They arrive in commit order."""
    messages = (
        (topic, f"{sender} {subject}") for topic, subject in dict.fromkeys(notifications) if topic not in _LOCAL_TOPICS
    )
    if rows := [(topic, payload) for topic, payload in messages if len(payload.encode()) <= _MAX_PAYLOAD_BYTES]:
        tx.cursor.execute(_NOTIFY, {"topics": [row[0] for row in rows], "payloads": [row[1] for row in rows]})


def send_stream_text(tx: Transaction) -> None:
    """A hook for before the commit: a stream's text must be sent by the time its ending event can be read."""
    send_notifications(tx, (notification for notification in tx.notifications if notification.topic == "text"))


def send_hints(tx: Transaction) -> None:
    """A hook for after the commit. NOTIFY's database-wide lock must not be held during the commit's disk sync."""
    send_notifications(tx, (notification for notification in tx.notifications if notification.topic != "text"))


async def listen_for_notifications(
    url: str, topics: Iterable[Topic], on_notification: Callable[[Notification], None], on_connect: Callable[[], None]
) -> None:
    """Passes the notifications of other processes to `on_notification`, until canceled.

    `on_connect` is called for each new connection. Notifications may have been missed before that call.
    """
    import psycopg

    while True:
        try:
            async with await psycopg.AsyncConnection.connect(url, autocommit=True, connect_timeout=5) as connection:
                await connection.execute("".join(f"LISTEN {topic};" for topic in topics))
                on_connect()
                while True:
                    async for message in connection.notifies(timeout=_HEALTH_CHECK_SECONDS):
                        sender, _, subject = message.payload.partition(" ")
                        if sender != _PROCESS_ID:
                            on_notification(Notification(cast(Topic, message.channel), subject))
                    # A half-open connection is indistinguishable from an idle one.
                    await asyncio.wait_for(connection.execute("SELECT 1"), _HEALTH_CHECK_SECONDS)
        except (psycopg.OperationalError, TimeoutError):
            await asyncio.sleep(_RECONNECT_SECONDS)
        except Exception as error:
            # Nothing else would detect that this process has stopped receiving notifications.
            log.error("The notification listener failed, and is reconnecting: %r", error)
            await asyncio.sleep(_RECONNECT_SECONDS)
