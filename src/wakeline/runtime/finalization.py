"""Finalizes an agent's turn: commits its outcome, and writes its archive now or as soon as the object store works."""

import asyncio
import logging
import time
from typing import NamedTuple

from msgspec import Struct

from wakeline.core.backoff import compute_backoff
from wakeline.core.concurrency import wait_for_event
from wakeline.core.errors import UnavailableError
from wakeline.core.event_index import get_pair_key
from wakeline.core.events import FileChange, ToolCalled, ToolFinished
from wakeline.core.fault_injection import crash_if_requested
from wakeline.core.ids import ArchiveRef
from wakeline.core.limits import MAX_SEQ
from wakeline.core.payload import Payload
from wakeline.core.policy import Policy
from wakeline.core.records import Outcome, Summary
from wakeline.core.side_effects import SideEffectGuard
from wakeline.core.status import CallStatus
from wakeline.core.time import SECOND
from wakeline.core.turn_progress import CONCLUSION_KEY, get_effect_key
from wakeline.projections.archive import summarize_steps
from wakeline.runtime.context import ExecutionContext
from wakeline.storage import archives, encrypted_values, events
from wakeline.storage.attempts import AttemptSupersededError
from wakeline.storage.store import Store
from wakeline.tools.interruption import Interruption, append_line, get_interruption_key

log = logging.getLogger(__name__)

# A worker can die with pending archives, and no notification reports that.
_PENDING_SCAN_SECONDS = 10
# A slower write may have outlasted the worker's lease. This is far below the lease's duration, for a safety margin.
_SLOW_WRITE_SECONDS = 1


class TurnStart(Struct, frozen=True):
    """A turn's archive covers the events after the seq `after`, under `policy`. An agent node stores this."""

    after: int
    policy: Policy


class TurnConclusion(Struct, frozen=True):
    """The checkpoint that holds a turn's final outcome and the `ref` of its archive."""

    outcome: Outcome
    ref: str
    changes: tuple[FileChange, ...] | None = None


class WrittenArchive(NamedTuple):
    """The caller commits `checksum` to the catalog with its result. It is None if the object is still pending."""

    summary: Summary
    checksum: str | None


class ArchiveWriter:
    """Writes archive objects, and retries in the background those that the object store rejected."""

    def __init__(self, store: Store) -> None:
        self._db = store.db
        self._archives = store.archives
        self._has_pending = asyncio.Event()

    async def write_archive(self, ref: str) -> WrittenArchive:
        """Writes the reserved archive `ref`. Raises `AttemptSupersededError` if it has been deleted."""
        started_at = time.monotonic()
        reservation = await self._db.read(archives.find_archive, ref)
        if reservation is None:
            raise AttemptSupersededError(ref)
        archive = await self._archives.build_archive(*reservation)
        checksum = None
        crash_if_requested("before_archive")
        try:
            checksum = await self._archives.write_archive(archive)
        except OSError as error:
            if not self._has_pending.is_set():
                log.warning("Archives cannot be written, and will be retried: %s", error)
            self._has_pending.set()
        finally:
            if time.monotonic() - started_at > _SLOW_WRITE_SECONDS:
                # Meanwhile another worker may have ended the turn and its owner deleted it, orphaning this object.
                self._db.write_best_effort(archives.delete_if_orphaned, ref)
        crash_if_requested("after_archive")
        return WrittenArchive(summarize_steps(archive.steps), checksum)

    async def run(self) -> None:
        """Writes pending archives until canceled."""
        failure_count = 0
        while True:
            await asyncio.sleep(compute_backoff(failure_count, 100, 5 * SECOND, jitter=False) / SECOND)
            self._has_pending.clear()
            if await self._write_all_pending():
                failure_count = 0
                await wait_for_event(_PENDING_SCAN_SECONDS, self._has_pending)
            else:
                failure_count += 1

    async def _write_all_pending(self) -> bool:
        """Returns whether none is left. An archive that cannot be written does not block the others."""
        is_done, last_error = True, None
        try:
            async for page in archives.iterate_entry_pages(self._db, "pending"):
                for entry in page:
                    try:
                        is_done &= await self._write_pending(entry.ref)
                    except Exception as error:
                        last_error = error
        except UnavailableError as error:
            last_error = error
        if last_error:
            log.warning("Some archives cannot be written yet: %s", last_error)
        return is_done and not last_error

    async def _write_pending(self, ref: str) -> bool:
        # The entry is read again: once an archive is stored its events may expire, and a rebuild would be empty.
        reservation = await self._db.read(archives.find_archive, ref)
        if reservation is None or reservation[1].state != "pending":
            return True
        execution, entry = reservation
        if execution.finished_at is None:
            # Its attempt may be writing it now.
            return False
        checksum = await self._archives.write_archive(await self._archives.build_archive(execution, entry))
        await self._db.write(archives.mark_stored, ref, checksum)
        return True


async def finalize_turn(
    writer: ArchiveWriter,
    context: ExecutionContext,
    start: TurnStart,
    outcome: Outcome,
    changes: tuple[FileChange, ...] | None = None,
) -> tuple[TurnConclusion, WrittenArchive]:
    """Commits the turn's conclusion, unless an earlier attempt did, and then writes its archive."""
    conclusion = context.load_checkpoint(CONCLUSION_KEY, TurnConclusion)
    if conclusion is None:
        if outcome.status != "completed":
            await context.withdraw_approvals()
            await _finish_open_calls(context, start.after)
        conclusion = TurnConclusion(outcome, ArchiveRef.generate().hex, changes)
        context.save_checkpoint(CONCLUSION_KEY, conclusion)
        await context.attempt.recorder.commit_with(
            archives.reserve_archive, conclusion.ref, context.node, start.after, start.policy, outcome
        )
    return conclusion, await writer.write_archive(conclusion.ref)


async def _finish_open_calls(context: ExecutionContext, after_seq: int) -> None:
    """Emits a result for each tool call after `after_seq` that has none."""
    db, execution_id = context.attempt.db, context.attempt.execution.id
    open_calls: dict[str | None, ToolCalled] = {}
    for stored in await events.load_node_events(db, execution_id, context.node, after_seq, MAX_SEQ):
        if isinstance(stored.event, ToolCalled):
            open_calls[get_pair_key(stored)] = stored.event
        elif isinstance(stored.event, ToolFinished):
            open_calls.pop(get_pair_key(stored), None)
    for call in open_calls.values():
        was_started = SideEffectGuard(context, get_effect_key(call.key)).was_started
        status: CallStatus = "unknown" if was_started else "canceled"
        reason = "The server stopped while it ran." if was_started else "The turn ended before the call did."
        # `load_checkpoint` would omit the checkpoints of the current attempt.
        name = context.get_checkpoint_name(get_interruption_key(call.key))
        interruption = (
            await db.read(encrypted_values.read_checkpoint, execution_id, name, Interruption) or Interruption()
        )
        result = Payload(append_line(interruption.output, reason))
        context.emit(ToolFinished(call.key, call.name, status, interruption.duration_ms, result))
