"""Serves a subscriber: a snapshot to start from, and then every frame after it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from wakeline.api_models.streaming import ExecutionScope, SubscribeMessage, TraceSnapshot
from wakeline.auth.access import AccessControl
from wakeline.auth.authorization import Principal, make_not_found_error
from wakeline.core.errors import GoneError, InvalidInputError, NotFoundError
from wakeline.core.notifications import Notification, NotificationBus
from wakeline.core.records import Execution, Run
from wakeline.core.time import now_ms
from wakeline.db.database import Database
from wakeline.projections.live import SnapshotBuilder
from wakeline.projections.rows import build_rows
from wakeline.runtime.text_streams import TextStreamRegistry
from wakeline.storage import executions, sessions, traces
from wakeline.streaming.feed import EVENT_BATCH_SIZE, EncodedFrame, FeedRegistry, RunFeed, encode_frames

Send = Callable[[str], Awaitable[None]]

# Bounds the search for rows in a trace whose events produce almost none.
_MAX_SNAPSHOT_BATCHES = 50
_NEXT_RUN_POLL_SECONDS = 2


class SubscriptionService:
    """Frames are sent at the rate at which the subscriber's `send` accepts them."""

    def __init__(self, db: Database, bus: NotificationBus, access: AccessControl, streams: TextStreamRegistry) -> None:
        self._db = db
        self._bus = bus
        self._access = access
        self._streams = streams
        self._feeds = FeedRegistry(db, bus, streams)

    async def get_snapshot(self, execution: Execution) -> TraceSnapshot:
        """Returns the latest rows of `execution`, which must come from `AccessControl`."""
        state, cursor = await self._db.read(traces.read_state_and_cursor, execution.id)
        partial_text = ""
        if not state.result:
            await self._streams.wait_until_current()
            partial_text = self._streams.get_partial_text(execution)
        builder, through_seq = SnapshotBuilder(), 0 if state.trace_status == "expired" else cursor
        for _ in range(_MAX_SNAPSHOT_BATCHES):
            if not through_seq or builder.is_full:
                break
            batch, opening_events = await self._db.read(traces.read_tail, execution.id, through_seq, EVENT_BATCH_SIZE)
            builder.add_earlier_rows(build_rows(batch, opening_events).rows)
            through_seq = batch[0].seq - 1 if len(batch) == EVENT_BATCH_SIZE else 0
            await asyncio.sleep(0)
        return builder.build_snapshot(state, cursor, partial_text, has_first_event=not through_seq)

    async def run_subscription(self, principal: Principal, request: SubscribeMessage, send: Send) -> None:
        """Returns when a subscribed execution has ended. A session's subscription runs until canceled."""
        if isinstance(request.scope, ExecutionScope):
            execution = await self._access.get_execution(principal, request.scope.execution_id)
            await self._follow_execution(execution, request.after_seq, send)
        else:
            session = await self._access.get_session(principal, request.scope.session_id)
            await self._follow_session(session.id, request, send)

    async def _follow_execution(self, execution: Execution, after_seq: int, send: Send) -> None:
        if execution.is_trace_expired(now_ms()):
            raise _make_expired_error(execution.id)
        if (run := await self._db.read(sessions.find_run, execution.run_id)) is None:
            raise make_not_found_error("execution")
        subscriber = _Subscriber(self._db, run, execution.id, send, after_seq)
        if result := await self._db.read(executions.find_result, execution.id):
            await subscriber.send_stored(result.seq)
            if after_seq < result.seq and not subscriber.is_done:
                raise GoneError(
                    "trace_missing", f"The end of the trace of {execution.id} is missing. Its result remains."
                )
        else:
            await subscriber.follow_run(self._feeds)

    async def _follow_session(self, session_id: str, request: SubscribeMessage, send: Send) -> None:
        """Follows one run after another, so that the last frame's `runId` and `seq` are a complete cursor."""

        async def list_runs() -> list[Run]:
            runs = await self._db.read(sessions.list_runs, session_id)
            if not await self._db.read(sessions.find_session, session_id):
                raise make_not_found_error("session")
            return runs

        async def find_next_run() -> Run | None:
            return next((run for run in await list_runs() if run.id not in sent_run_ids), None)

        sent_run_ids, after_seq = (
            _get_earlier_run_ids(request, [run.id for run in await list_runs()]),
            request.after_seq,
        )
        while True:
            if run := await self._bus.wait_until(
                Notification("appended", session_id), find_next_run, _NEXT_RUN_POLL_SECONDS
            ):
                await _Subscriber(self._db, run, None, send, after_seq).follow_run(self._feeds)
                sent_run_ids.add(run.id)
                after_seq = 0


def _get_earlier_run_ids(request: SubscribeMessage, run_ids: list[str]) -> set[str]:
    if request.run_id in run_ids:
        return set(run_ids[: run_ids.index(request.run_id)])
    if request.run_id:
        raise NotFoundError(
            "run_not_found", "This session has no such run; take runId from the last frame that you saw."
        )
    if request.after_seq and len(run_ids) > 1:
        raise InvalidInputError(
            "ambiguous_cursor", "This session has several runs; give the runId that afterSeq is in."
        )
    return set()


def _make_expired_error(execution_id: str) -> GoneError:
    return GoneError("trace_expired", f"The trace of {execution_id} has expired. Its result remains.")


@dataclass(slots=True)
class _Subscriber:
    """One subscriber's position in `run`. With `execution_id`, it receives only that execution, until `is_done`."""

    db: Database
    run: Run
    execution_id: str | None
    send: Send
    after_seq: int
    is_done: bool = False

    async def follow_run(self, feeds: FeedRegistry) -> None:
        with feeds.open_feed(self.run) as feed:
            while not self.is_done:
                if self.after_seq < feed.cursor:
                    await self.send_stored(feed.cursor)
                elif feed.has_ended:
                    return
                elif self.after_seq == feed.cursor:
                    await self._send_live(feed)
                else:
                    await feed.wait_for_change()

    async def send_stored(self, through_seq: int) -> None:
        """Sends the frames up to `through_seq` from the event store."""
        while self.after_seq < through_seq and not self.is_done:
            batch = await self._read_batch(through_seq)
            is_full = len(batch.events) == EVENT_BATCH_SIZE
            self.after_seq = min(batch.events[-1].seq, through_seq) if is_full else through_seq
            for _, frame in encode_frames(batch):
                await self._send_frame(frame)
            await asyncio.sleep(0)

    async def _read_batch(self, through_seq: int) -> traces.LiveBatch:
        bounds = self.after_seq, EVENT_BATCH_SIZE, through_seq
        if not self.execution_id:
            return await self.db.read(traces.read_run_batch, self.run.id, *bounds)
        if batch := await self.db.read(traces.read_execution_batch, self.execution_id, *bounds):
            return batch
        raise _make_expired_error(self.execution_id)

    async def _send_live(self, feed: RunFeed) -> None:
        """Returns at the end of the run, or on falling behind the feed's buffer."""
        number = feed.next_number
        for partial_text in feed.build_partial_text_frames():
            await self._send_frame(partial_text)
        while not self.is_done:
            if number < feed.next_number:
                if (frame := feed.find_frame(number)) is None:
                    return
                number, self.after_seq = number + 1, frame.seq or self.after_seq
                await self._send_frame(frame)
            elif feed.has_ended:
                return
            else:
                await feed.wait_for_change()

    async def _send_frame(self, frame: EncodedFrame) -> None:
        if self.execution_id in (None, frame.execution_id):
            await self.send(frame.text)
            self.is_done = frame.is_terminal and self.execution_id is not None
