"""Posts approval requests and failures to the `[notify]` webhook, at least once each."""

import asyncio
import html
import logging

import httpx2

from wakeline.core.backoff import compute_backoff
from wakeline.core.concurrency import wait_for_event
from wakeline.core.events import ApprovalRequested, Event, ExecutionEnded
from wakeline.core.notifications import NotificationBus
from wakeline.core.records import Execution, OutboxMessage
from wakeline.core.time import MINUTE, SECOND, now_ms
from wakeline.db.database import Database
from wakeline.executions.redactors import load_outbound_masker
from wakeline.projections.events import format_call_title, format_one_line, format_payload
from wakeline.redaction.redactor import Redactor
from wakeline.storage import approvals, events, executions, outbox

log = logging.getLogger(__name__)

_TIMEOUT = 8 * SECOND
_ERROR_DELAY_SECONDS = 5
# These tries last about a day.
_MAX_TRIES, _MAX_BACKOFF = 150, 10 * MINUTE


class WebhookNotifier:
    """Posts the outbox to `webhook_url`, with links to the web UI at `public_url`."""

    def __init__(
        self, db: Database, bus: NotificationBus, redactor: Redactor, webhook_url: str, public_url: str
    ) -> None:
        self._db = db
        self._bus = bus
        self._redactor = redactor
        self._webhook_url = webhook_url
        self._public_url = public_url.rstrip("/")

    async def run(self) -> None:
        """Runs until canceled. Any number of servers may run it at the same time."""
        async with httpx2.AsyncClient(timeout=None) as http:
            with self._bus.watch(outbox.MESSAGE_QUEUED) as queued:
                while True:
                    queued.clear()
                    try:
                        message = await self._db.read(outbox.find_next_message)
                        if message and message.due_at <= now_ms():
                            if await self._db.write(outbox.lease_message, message, until=now_ms() + 2 * _TIMEOUT):
                                await self._deliver_message(http, message)
                            continue
                        delay_seconds = (message.due_at - now_ms()) / SECOND if message else None
                    except Exception:
                        log.exception("Sending notifications failed, and will be retried")
                        delay_seconds = _ERROR_DELAY_SECONDS
                    await wait_for_event(delay_seconds, queued)

    async def _deliver_message(self, http: httpx2.AsyncClient, message: OutboxMessage) -> None:
        text = await self._build_text(message)
        if text is not None and (failure := await self._post_text(http, message.execution_id, text)):
            log.warning(
                "The webhook rejected a notification (%s), at try %d of %d", failure, message.tries + 1, _MAX_TRIES
            )
            if message.tries + 1 < _MAX_TRIES:
                due_at = now_ms() + compute_backoff(message.tries, SECOND, _MAX_BACKOFF, jitter=False)
                await self._db.write(outbox.reschedule_message, message, due_at)
                return
        await self._db.write(outbox.delete_message, message)

    async def _post_text(self, http: httpx2.AsyncClient, execution_id: str, text: str) -> str | None:
        """Returns the cause of a failure, or None."""
        link = f"{self._public_url}/app/executions/{execution_id}"
        body = {"text": f"{text}\n{link}", "url": link, "executionId": execution_id}
        try:
            # The client's own timeout applies to each read, so a slowly arriving response would never reach it.
            async with asyncio.timeout(_TIMEOUT / SECOND):
                response = await http.post(self._webhook_url, json=body)
        except (httpx2.HTTPError, TimeoutError) as error:
            # The error's text may quote the URL, which is a secret.
            return type(error).__name__
        return None if response.is_success else f"status {response.status_code}"

    async def _build_text(self, message: OutboxMessage) -> str | None:
        """Returns None if the trace has expired or been deleted."""
        execution = await self._db.read(executions.find_execution, message.execution_id)
        stored = await self._db.read(events.list_events_by_seq, message.execution_id, [message.seq])
        if execution is None or not stored or execution.is_trace_expired(now_ms()):
            return None
        mask_event = await load_outbound_masker(self._db, self._redactor, execution)
        description = await self._describe_event(execution, mask_event(stored[0]).event)
        return f"{_quote_text(execution.owner)}'s {execution.kind} {_quote_text(execution.trace_id)} {description}"

    async def _describe_event(self, execution: Execution, event: Event) -> str:
        match event:
            case ApprovalRequested():
                call = _quote_text(format_call_title(event.tool, event.arguments))
                request = await self._db.read(approvals.find_approval, event.request_id)
                if request and not request.decision:
                    return f"needs approval for {call}"
                return f"asked for approval for {call}, and no longer waits for it"
            case ExecutionEnded(error_code=str(code)):
                return f"ended as {event.status}: {_quote_text(f'{code}: {format_payload(event.error)}')}"
        return f"ended with {execution.workflow.failed_iterations} failed iterations"


def _quote_text(text: str) -> str:
    """Formats `text` as code and escapes Slack's three control characters, so it makes no mention, link or markup."""
    return f"`{html.escape(format_one_line(text, 300), quote=False).replace('`', 'ˋ')}`"  # noqa: RUF001
