"""Redacts and stores received spans, and closes each trace once no more spans arrive."""

import asyncio
import itertools
import logging
from collections.abc import Iterable, Iterator
from functools import partial

from wakeline.config import Config
from wakeline.core.concurrency import wait_for_event
from wakeline.core.errors import UnavailableError
from wakeline.core.events import ExecutionEnded, RawEvent, RedactedEvent, Span
from wakeline.core.ids import generate_id
from wakeline.core.notifications import NotificationBus
from wakeline.core.payload import Payload
from wakeline.core.records import Execution, Failure, Outcome
from wakeline.core.time import SECOND, now_ms
from wakeline.db.database import Database
from wakeline.ingest.otlp.digest import ReceivedTraceSummary, compute_digest
from wakeline.ingest.otlp.trace_redactor import RedactedSpans, TraceRedactor
from wakeline.projections.events import format_payload, make_payload_preview
from wakeline.redaction.redactor import Redactor
from wakeline.storage import events, spans
from wakeline.storage.spans import SpanCounts, TraceResult, TraceSpans

log = logging.getLogger(__name__)

# Each write blocks all other writes while it runs.
_SPAN_BATCH_SIZE = 100
# The server that received a trace may have stopped by the time the trace is due.
_SCAN_INTERVAL = 5 * SECOND
_LARGE_TRACE_EVENTS = 5_000
_NO_ROOT = Failure("root_span_missing", "Its root span did not arrive within an hour; check that the sender flushes.")
_CANCELED_BY_USER = Failure("canceled", "It was canceled while spans were still expected.")
_CANCELED_BY_SENDER = Failure("canceled", "Its root span has the status canceled.")


class SpanIngestor:
    """Received traces get the policy of the workspace `default`."""

    def __init__(self, config: Config, db: Database, bus: NotificationBus, redactor: Redactor) -> None:
        self._db = db
        self._bus = bus
        self._redactor = redactor
        self._policy = config.build_policy(config.workspaces["default"])
        self._quiet_period = config.otlp.quiet
        self._schedule_changed = asyncio.Event()

    async def ingest_spans(self, owner: str, entries: Iterable[tuple[str, RawEvent]], *, final: bool) -> SpanCounts:
        """Stores pairs of a traceId and a span durably. With `final`, the traces that have a root are closed now."""
        trace_ids, writes = set[str](), list[asyncio.Future[SpanCounts]]()
        remaining, redactor = iter(entries), TraceRedactor(self._db, self._redactor, owner, self._policy)
        # Each batch is redacted while the previous one is being committed.
        while batch := await redactor.redact_batch(itertools.islice(remaining, _SPAN_BATCH_SIZE)):
            if writes:
                await writes[-1]
            build_traces = partial(self._build_traces, owner, redactor, batch)
            writes.append(self._db.write(spans.add_spans, owner, batch.keys(), build_traces, self._quiet_period))
            trace_ids.update(batch)
            await asyncio.sleep(0)
        counts = await asyncio.gather(*writes)
        if final:
            await self._db.write(spans.mark_final, owner, trace_ids)
            await self._close_due_traces(spans.CLOSE_IMMEDIATELY)
        self._schedule_changed.set()
        return SpanCounts(
            sum(count.new_traces for count in counts),
            sum(count.new_spans for count in counts),
            sum(count.rejected_spans for count in counts),
        )

    async def run(self) -> None:
        """Closes traces as they become due, until canceled."""
        with self._bus.subscribe({"signaled": lambda _: self._schedule_changed.set()}):
            while True:
                self._schedule_changed.clear()
                due_at = None
                try:
                    await self._close_due_traces(now_ms())
                    due_at = await self._db.read(spans.find_next_close_time)
                except Exception:
                    log.exception("Closing received traces failed, and will be retried")
                delay = min(due_at - now_ms(), _SCAN_INTERVAL) if due_at else _SCAN_INTERVAL
                await wait_for_event(delay / SECOND, self._schedule_changed)

    def _build_traces(
        self, owner: str, redactor: TraceRedactor, batch: dict[str, RedactedSpans], stored_secrets: dict[str, list[str]]
    ) -> Iterator[TraceSpans]:
        for trace_id, redacted in batch.items():
            redacted = redactor.refresh_trace(redacted, stored_secrets[trace_id])
            first = min(redacted.events, key=lambda event: event.at)
            draft = Execution(
                id=generate_id("cmd"),
                owner=owner,
                trace_id=trace_id,
                kind="otlp",
                workspace="default",
                policy=self._policy,
                fingerprint="",
                created_at=first.at or now_ms(),
                started_at=first.at,
                preview=first.event.name if isinstance(first.event, Span) else None,
            )
            yield TraceSpans(draft, redacted.events, redacted.long_answers, redacted.unsaved_values)

    async def _close_due_traces(self, at: int) -> None:
        while due := await self._db.read(spans.list_due_traces, at):
            await asyncio.gather(*map(self._close_trace, due))

    async def _close_trace(self, execution: Execution) -> None:
        try:
            trace = await events.load_all_events(self._db, execution.id)
            is_small = len(trace) < _LARGE_TRACE_EVENTS
            digest = compute_digest(trace) if is_small else await asyncio.to_thread(compute_digest, trace)
            answer = digest.answer
            if digest.long_answer_span_id:
                answer = await self._db.read(spans.read_long_answer, execution.id, digest.long_answer_span_id)
            await self._db.write(spans.close_trace, execution, self._build_trace_result(execution, digest, answer))
        except UnavailableError:
            raise
        except Exception:
            # A damaged trace would stay first in the queue, and block all others.
            log.exception("Closing the trace of %s failed, and will be retried in an hour", execution.id)
            await self._db.write(spans.schedule_close_retry, execution.id)

    def _build_trace_result(self, execution: Execution, digest: ReceivedTraceSummary, answer: str) -> TraceResult:
        root, at = digest.root, digest.ended_at
        if execution.queue.cancel_requested:
            outcome = Outcome("canceled", at, error=_CANCELED_BY_USER)
        elif root is None and not answer:
            outcome = Outcome("failed", at, error=_NO_ROOT)
        elif root and root.ending == "canceled":
            outcome = Outcome("canceled", at, error=_CANCELED_BY_SENDER)
        elif root and root.error:
            message = self._redactor.mask_text(format_payload(root.error)) or "Its root span failed."
            outcome = Outcome("failed", at, error=Failure("span_failed", message))
        else:
            outcome = Outcome("completed", at, answer)
        terminal_event = ExecutionEnded(outcome.status, implied=True)
        if (error := outcome.error) and error.code != "span_failed":
            terminal_event = ExecutionEnded(outcome.status, error.code, Payload(error.message, len(error.message)))
        return TraceResult(
            outcome,
            RedactedEvent(terminal_event, at),
            digest.summary,
            digest.prompt,
            make_payload_preview(Payload(digest.prompt)) or (root.name if root else execution.preview),
            digest.started_at,
            digest.provider,
            digest.model,
            digest.is_partial,
        )
