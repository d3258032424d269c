"""Sends the export queue to `[otlp] endpoint`, at least once. No turn waits for it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from wakeline.config import Config
from wakeline.core.concurrency import run_in_background, wait_for_event
from wakeline.core.errors import NotFoundError, UnavailableError
from wakeline.core.limits import MIB
from wakeline.core.notifications import NotificationBus
from wakeline.core.time import SECOND
from wakeline.db.database import Database
from wakeline.executions.redactors import load_outbound_masker
from wakeline.export.otlp.collector import CollectorClient
from wakeline.export.otlp.spans import SpanBuilder
from wakeline.redaction.redactor import Redactor
from wakeline.storage import events, executions, export_queue

log = logging.getLogger(__name__)

_MAX_LEASED_EXECUTIONS = 200
_LEASE_DURATION = 30 * SECOND
_BATCH_SPANS = 512
_BATCH_BYTES = MIB
# Executions that end within this time of a request share the next.
_LINGER_SECONDS = 0.2
# No notification announces that another process's lease has expired.
_POLL_SECONDS = 5


@contextlib.asynccontextmanager
async def run_exporter(config: Config, db: Database, bus: NotificationBus, redactor: Redactor) -> AsyncIterator[None]:
    """Exports in the background for the duration of the block."""
    async with contextlib.aclosing(CollectorClient(config.otlp)) as collector:
        if not config.is_clustered:
            await db.write(export_queue.release_leases)
        async with run_in_background(_Exporter(db, bus, redactor, collector).run()):
            yield


class _Exporter:
    def __init__(self, db: Database, bus: NotificationBus, redactor: Redactor, collector: CollectorClient) -> None:
        self._db = db
        self._bus = bus
        self._redactor = redactor
        self._collector = collector

    async def run(self) -> None:
        with self._bus.watch(export_queue.QUEUED) as queued:
            while True:
                queued.clear()
                try:
                    await self._export_due_executions()
                except UnavailableError as error:
                    log.warning("The OTLP export will be retried: %s", error.message)
                except Exception:
                    log.exception("The OTLP export failed, and will be retried.")
                await wait_for_event(_POLL_SECONDS, queued)

    async def _export_due_executions(self) -> None:
        while await self._db.read(export_queue.list_due_ids, 1):
            execution_ids = await self._db.write(
                export_queue.lease_due_executions, _MAX_LEASED_EXECUTIONS, _LEASE_DURATION
            )
            renewal = asyncio.create_task(self._renew_lease(execution_ids))
            try:
                await self._send_executions(execution_ids)
            except asyncio.CancelledError:
                # The process is stopping, so another need not wait for the lease to expire.
                await self._db.write(export_queue.postpone_executions, execution_ids, 0)
                raise
            finally:
                renewal.cancel()
            await self._db.write(export_queue.remove_executions, execution_ids)
            if len(execution_ids) < _MAX_LEASED_EXECUTIONS:
                await asyncio.sleep(_LINGER_SECONDS)

    async def _renew_lease(self, execution_ids: list[str]) -> None:
        while True:
            await asyncio.sleep(_LEASE_DURATION / SECOND / 3)
            # If the lease expires, another process sends the same spans again, with the same ids.
            with contextlib.suppress(UnavailableError):
                await self._db.write(export_queue.postpone_executions, execution_ids, _LEASE_DURATION)

    async def _send_executions(self, execution_ids: list[str]) -> None:
        batch: list[Span] = []
        batch_bytes = 0
        for execution_id in execution_ids:
            async for span in self._read_spans(execution_id):
                batch.append(span)
                batch_bytes += span.ByteSize()
                if len(batch) == _BATCH_SPANS or batch_bytes >= _BATCH_BYTES:
                    await self._collector.send_spans(batch)
                    batch, batch_bytes = [], 0
            # A read of SQLite never yields, and a long queue must not block the turns.
            await asyncio.sleep(0)
        if batch:
            await self._collector.send_spans(batch)

    async def _read_spans(self, execution_id: str) -> AsyncIterator[Span]:
        """Yields nothing for an execution that was deleted or has expired."""
        try:
            state = await self._db.read(executions.read_state, execution_id)
            if state.trace_status != "complete":
                return
            spans = SpanBuilder(state.execution, self._redactor.mask_text)
            mask_event = await load_outbound_masker(self._db, self._redactor, state.execution)
            async for page in events.iterate_batches(self._db, events.list_events, execution_id):
                for stored in page:
                    for span in spans.add_event(mask_event(stored)):
                        yield span
        except NotFoundError:
            return
        except UnavailableError:
            raise
        except Exception:  # One damaged execution must not block the export of all later ones.
            log.exception("The export of %s failed.", execution_id)
