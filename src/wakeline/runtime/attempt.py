"""One attempt at an execution: its state, and its reaction to cancel, pause and shutdown."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import msgspec

from wakeline.core.errors import ExecutionBlocked, ExecutionFailed, UnavailableError
from wakeline.core.events import ExecutionEnded, Usage
from wakeline.core.notifications import NotificationBus
from wakeline.core.payload import Payload
from wakeline.core.records import Execution, Failure, Outcome
from wakeline.core.status import TerminalStatus
from wakeline.core.time import now_ms
from wakeline.db.database import Database
from wakeline.runtime.recorder import Recorder
from wakeline.storage import attempts, executions
from wakeline.storage.attempts import AttemptSupersededError

log = logging.getLogger(__name__)

_CANCELED = Failure("canceled", "It was canceled before it finished.")


class DrainState:
    """Tracks whether an attempt is in a step or waiting, so that a worker can stop it between steps.

    `on_wait` is called with True when the first wait starts, and with False when the last one ends.
    """

    def __init__(self, on_wait: Callable[[bool], None]) -> None:
        self.is_draining = False
        self._on_wait = on_wait
        self._wait_count = 0
        self._step_count = 0
        self._drained = asyncio.Event()

    @contextlib.contextmanager
    def track_wait(self) -> Iterator[None]:
        """Surrounds a wait for a person, or for the handover to another worker."""
        self._wait_count += 1
        if self._wait_count == 1:
            self._on_wait(True)
        self._check_drained()
        try:
            yield
        finally:
            self._wait_count -= 1
            if not self._wait_count:
                self._on_wait(False)

    @contextlib.contextmanager
    def track_step(self) -> Iterator[None]:
        self._step_count += 1
        try:
            yield
        finally:
            self._step_count -= 1
            self._check_drained()

    async def drain(self) -> None:
        """Blocks further steps. Returns once the attempt has ended, or is waiting with no step in progress."""
        self.is_draining = True
        self._check_drained()
        await self._drained.wait()

    def mark_ended(self) -> None:
        self._drained.set()

    def _check_drained(self) -> None:
        if self.is_draining and self._wait_count and not self._step_count:
            self._drained.set()


class Attempt:
    """The state that all parts of one attempt share.

    `execution` is the record as last read, and `checkpoints` holds what earlier attempts saved, by name. `signaled`
    is set whenever the execution may have received a signal.
    """

    def __init__(
        self,
        db: Database,
        bus: NotificationBus,
        recorder: Recorder,
        execution: Execution,
        checkpoints: dict[str, bytes],
        signaled: asyncio.Event,
        drain_state: DrainState,
    ) -> None:
        self.db = db
        self.bus = bus
        self.recorder = recorder
        self.execution = execution
        self.checkpoints = checkpoints
        self.drain_state = drain_state
        self._usage_totals: dict[str, Usage] = {}
        self._signaled = signaled
        self._is_reloading = False
        self._reloaded = asyncio.Event()
        self._interruption: asyncio.Timeout | None = None

    def add_usage(self, checkpoint_name: str, usage: Usage) -> Usage:
        """Adds `usage` to the total that is saved as `checkpoint_name`, and returns that total over all attempts."""
        totals = self._usage_totals
        if checkpoint_name not in totals:
            totals[checkpoint_name] = msgspec.json.decode(self.checkpoints.get(checkpoint_name, b"{}"), type=Usage)
        if usage != Usage():
            totals[checkpoint_name] += usage
            self.recorder.save_checkpoint(checkpoint_name, totals[checkpoint_name])
        return totals[checkpoint_name]

    async def watch_signals(self) -> None:
        """Reloads `execution` after each signal, and interrupts the work on a cancel or a takeover."""
        while await self._signaled.wait():
            self._signaled.clear()
            self._is_reloading = True
            try:
                execution = await self.db.read(executions.find_execution, self.execution.id)
            except UnavailableError:
                asyncio.get_running_loop().call_later(1, self._signaled.set)
                continue
            if execution is None or execution.lease.attempt != self.execution.lease.attempt:
                self.recorder.fail(AttemptSupersededError(self.execution.id))
                return
            self.execution, self._is_reloading = execution, False
            self._reloaded.set()
            self._reloaded = asyncio.Event()
            if execution.queue.cancel_requested:
                self._interrupt()

    async def wait_for_pending_signals(self) -> None:
        """Waits until `execution` reflects every accepted signal, so that no step starts after a pause."""
        while self._signaled.is_set() or self._is_reloading:
            await self._reloaded.wait()

    async def wait_while_paused(self) -> None:
        while self.execution.queue.pause_requested:
            reloaded = self._reloaded
            await self.recorder.commit_with(attempts.mark_paused)
            await reloaded.wait()

    async def run_cancelable(self, work: Callable[[], Awaitable[Any]]) -> Outcome:
        """Runs `work` and returns its outcome. Raises only if this attempt cannot continue and another must."""
        self.recorder.raise_if_failed()
        if self.execution.queue.cancel_requested:
            return Outcome("canceled", now_ms(), error=_CANCELED)
        # Expiring a timeout cancels only this block, not the task around it.
        interruption = self._interruption = asyncio.timeout(None)
        try:
            with self.recorder.notify_on_failure(self._interrupt):
                async with interruption:
                    output = await work()
            return Outcome("completed", now_ms(), output)
        except Exception as error:
            if not interruption.expired():
                return self.convert_error(error)
        finally:
            self._interruption = None
        # A failed write also interrupts. It raises here, before any open approval request is withdrawn.
        await self.recorder.commit()
        return Outcome("canceled", now_ms(), error=_CANCELED)

    def convert_error(self, error: BaseException) -> Outcome:
        """Returns the outcome for `error`, with a masked message. Re-raises the errors that end only the attempt."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, AttemptSupersededError | UnavailableError):
            raise error
        if not isinstance(error, ExecutionFailed):
            log.error("Execution %s failed with an internal error", self.execution.id, exc_info=error)
            error = ExecutionFailed("internal_error", f"Internal error ({type(error).__name__}); see the server log.")
        status: TerminalStatus = "blocked" if isinstance(error, ExecutionBlocked) else "failed"
        failure = self.recorder.redactor.redact_failure(error.code, error.message, self.execution.policy.redaction)
        return Outcome(status, now_ms(), error=failure)

    def _interrupt(self) -> None:
        if self._interruption and not self._interruption.expired():
            self._interruption.reschedule(0)


def build_terminal_event(outcome: Outcome) -> ExecutionEnded:
    if error := outcome.error:
        return ExecutionEnded(outcome.status, error.code, Payload(error.message))
    return ExecutionEnded(outcome.status)
