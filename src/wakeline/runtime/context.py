"""The implementation of the interfaces in `wakeline.core.context`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import msgspec

from wakeline.core.backoff import retry_on_outage
from wakeline.core.checkpoints import build_checkpoint_name
from wakeline.core.errors import ExecutionFailed
from wakeline.core.events import ApprovalRequested, Event, ModelResponded
from wakeline.core.grants import GrantScope
from wakeline.core.notifications import Notification
from wakeline.core.payload import Payload
from wakeline.core.records import Approval, Decision
from wakeline.core.time import SECOND, format_duration, now_ms
from wakeline.core.turn_progress import NODE_TIME_KEY
from wakeline.runtime.attempt import Attempt
from wakeline.runtime.limits import UsageTracker
from wakeline.storage import approvals, attempts

T = TypeVar("T")

# How many times per timeout the elapsed working time is saved. A restart loses the time since the last save.
_TIME_SAVE_COUNT = 100
_MIN_TIME_SAVE_INTERVAL = SECOND // 4


class Deadline:
    """A timeout that is suspended while any work under it waits."""

    def __init__(self, timeout: asyncio.Timeout) -> None:
        self._timeout = timeout
        self._suspension_count = 0
        self._remaining_seconds = 0.0

    @property
    def remaining_ms(self) -> int:
        due = self._timeout.when()
        return round(SECOND * (self._remaining_seconds if due is None else due - asyncio.get_running_loop().time()))

    @contextlib.contextmanager
    def suspend(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        if (due := self._timeout.when()) is not None and not self._timeout.expired():
            self._remaining_seconds = due - loop.time()
            self._timeout.reschedule(None)
        self._suspension_count += 1
        try:
            yield
        finally:
            self._suspension_count -= 1
            if not self._suspension_count and not self._timeout.expired():
                self._timeout.reschedule(loop.time() + self._remaining_seconds)


@dataclass(frozen=True, slots=True)
class ExecutionContext:
    """An attempt, narrowed to one try of a workflow node or to the whole execution.

    `node` is the node's path. It is added to events, and with `round` it is the namespace of checkpoint keys.
    """

    attempt: Attempt
    node: str | None = None
    round: str = ""
    deadlines: tuple[Deadline, ...] = ()
    # How many of `deadlines` belong to the containers around the node.
    inherited_deadline_count: int = 0
    # Set for the duration of an agent's turn.
    usage_tracker: UsageTracker | None = None
    # Awaited by every `commit`. A session's turn uses it to take the git baseline.
    before_side_effect: Callable[[], Awaitable[None]] | None = None
    on_approval_wait: Callable[[], None] | None = None
    # Collects the key of each checkpoint that is saved.
    saved_keys: set[str] | None = None

    def for_node(self, node: str, round: str = "") -> "ExecutionContext":
        return ExecutionContext(self.attempt, node, round, self.deadlines, len(self.deadlines))

    # EventSink

    def emit(self, event: Event) -> None:
        if self.usage_tracker and isinstance(event, ModelResponded):
            event = self.usage_tracker.charge_response(event)
        self.attempt.recorder.emit(event, self.node)

    def stream_text(self, chunk: str) -> None:
        self.attempt.recorder.stream_text(chunk, self.node)

    # CheckpointStore

    def get_checkpoint_name(self, key: str) -> str:
        return build_checkpoint_name(self.node, key, self.round)

    def save_checkpoint(self, key: str, value: object) -> None:
        self.attempt.recorder.save_checkpoint(self.get_checkpoint_name(key), value)
        if self.saved_keys is not None:
            self.saved_keys.add(key)

    def seed_checkpoints(self, encoded_values: dict[str, bytes]) -> None:
        """Saves checkpoints, and lets `load_checkpoint` return them as if an earlier attempt had saved them."""
        for key, data in encoded_values.items():
            self.attempt.checkpoints[self.get_checkpoint_name(key)] = data
            self.save_checkpoint(key, msgspec.Raw(data))

    def load_checkpoint(self, key: str, kind: type[T]) -> T | None:
        data = self.attempt.checkpoints.get(self.get_checkpoint_name(key))
        return None if data is None else msgspec.json.decode(data, type=kind)

    async def commit(self) -> None:
        if self.before_side_effect:
            await self.before_side_effect()
        await self.attempt.recorder.commit()

    # ModelLimits

    @property
    def owner(self) -> str:
        return self.attempt.execution.owner

    @property
    def has_budget(self) -> bool:
        return self._tracker.has_budget

    async def check_budget(self) -> None:
        await self._tracker.check_budget()

    def admit_model_request(
        self, get_unrecorded_responses: Callable[[], list[ModelResponded]] = list
    ) -> contextlib.AbstractAsyncContextManager[None]:
        return self._tracker.admit_request(self.suspend_timeout(), get_unrecorded_responses)

    async def record_model(self, model: str) -> None:
        await self._tracker.record_model(model)

    def suspend_timeout(self) -> contextlib.AbstractContextManager[None]:
        """Suspends only the turn's own deadlines. The wait still counts for a loop around the turn."""
        return _suspend_deadlines(self.deadlines[self.inherited_deadline_count :])

    @property
    def _tracker(self) -> UsageTracker:
        assert self.usage_tracker, "only an agent's turn makes model requests"
        return self.usage_tracker

    # StepControl

    async def wait_if_paused(self) -> None:
        if self.attempt.recorder.is_backlogged:
            await self.attempt.recorder.commit()
        await self.attempt.wait_for_pending_signals()
        if self.attempt.execution.queue.pause_requested:
            with self._track_wait():
                await self.attempt.wait_while_paused()

    @contextlib.asynccontextmanager
    async def enter_step(self) -> AsyncIterator[None]:
        await self.wait_if_paused()
        if self.attempt.drain_state.is_draining:
            with self._track_wait():
                await asyncio.Future()  # Blocks until the dispatcher cancels this attempt.
        with self.attempt.drain_state.track_step():
            yield

    async def request_approval(
        self, key: str, tool: str, arguments: Any, *, timeout: int, grant_scope: GrantScope | None = None
    ) -> Decision:
        recorder, execution_id, name = self.attempt.recorder, self.attempt.execution.id, self.get_checkpoint_name(key)
        draft = approvals.build_request(execution_id, name, self.node, tool, arguments, timeout, grant_scope)
        event = recorder.redact_event(ApprovalRequested(draft.id, tool, Payload(arguments)), self.node)
        with self._track_wait():
            request = await recorder.commit_with(approvals.request_approval, draft, event)
            return request if isinstance(request, Decision) else await self._wait_for_decision(request)

    async def withdraw_approvals(self) -> None:
        """Rejects the requests that this node's work left open when it was stopped."""
        await self.attempt.recorder.commit_with(
            approvals.withdraw_approvals, "The work ended before anyone decided.", node=self.node
        )

    async def _wait_for_decision(self, request: Approval) -> Decision:
        async def read_decision() -> Decision | None:
            approval = await retry_on_outage(lambda: self.attempt.db.read(approvals.find_approval, request.id))
            return approval.decision if approval else None

        if self.on_approval_wait:
            self.on_approval_wait()
        seconds = (request.expires_at - now_ms()) / SECOND
        if decision := await self.attempt.bus.wait_until(Notification("decided", request.id), read_decision, seconds):
            return decision
        reason = f"Nobody decided within {format_duration(request.expires_at - request.requested_at)}."
        await self.attempt.recorder.commit_with(approvals.withdraw_approvals, reason, request_id=request.id)
        # A person may have decided just before the withdrawal.
        return await read_decision() or Decision("rejected", reason=reason)

    @contextlib.contextmanager
    def _track_wait(self) -> Iterator[None]:
        with self.attempt.drain_state.track_wait(), _suspend_deadlines(self.deadlines):
            yield

    # Timeouts

    @contextlib.asynccontextmanager
    async def limit_working_time(self, working_time: int, key: str = NODE_TIME_KEY) -> AsyncIterator[Self]:
        """Saves the time used under `key`, so that a new attempt gets only the remainder of `working_time`."""
        used_time = self.load_checkpoint(key, int) or 0
        timeout = asyncio.timeout((working_time - used_time) / SECOND)
        deadline = Deadline(timeout)
        save_task = asyncio.create_task(self._save_time_periodically(key, deadline, working_time, used_time))
        try:
            async with timeout:
                yield replace(self, deadlines=(*self.deadlines, deadline))
        except TimeoutError:
            if not timeout.expired():
                raise
            subject = f"Node {self.node}" if self.node else "The turn"
            raise ExecutionFailed(
                "timeout",
                f"{subject} exceeded its {format_duration(working_time)} of working time. Increase `timeout`.",
            ) from None
        finally:
            save_task.cancel()

    async def _save_time_periodically(self, key: str, deadline: Deadline, working_time: int, saved_time: int) -> None:
        """Runs on a timer, so it adds no cost to a step and also counts a long one.

        It bypasses the recorder, which would end the attempt if an outage rejected this write.
        """
        execution = self.attempt.execution
        while True:
            await asyncio.sleep(max(working_time / _TIME_SAVE_COUNT, _MIN_TIME_SAVE_INTERVAL) / SECOND)
            if (used_time := working_time - deadline.remaining_ms) != saved_time:
                saved_time = used_time
                values = {self.get_checkpoint_name(key): msgspec.json.encode(used_time)}
                self.attempt.db.write_best_effort(attempts.save_checkpoints_if_current, execution, values)


@contextlib.contextmanager
def _suspend_deadlines(deadlines: tuple[Deadline, ...]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for deadline in deadlines:
            stack.enter_context(deadline.suspend())
        yield
