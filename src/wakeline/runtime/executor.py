"""Claims executions and runs one attempt of each. Recovery after a crash is the same claim, repeated."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping

from wakeline.core.errors import UnavailableError
from wakeline.core.events import AttemptStarted
from wakeline.core.notifications import Notification, NotificationBus
from wakeline.core.status import ExecutionKind
from wakeline.core.time import SECOND
from wakeline.db.database import Database
from wakeline.redaction.redactor import Redactor
from wakeline.runtime.attempt import Attempt, DrainState, build_terminal_event
from wakeline.runtime.recorder import Recorder
from wakeline.runtime.text_streams import TextStreamRegistry
from wakeline.storage import attempts, checkpoints
from wakeline.storage.attempts import AttemptSupersededError

# Runs an attempt to the end of its execution, including the final write.
AttemptHandler = Callable[[Attempt], Awaitable[None]]


class Executor:
    """Runs attempts under the id `runner_id`, each with the handler for its execution's kind.

    `on_wait` is called with True when an attempt starts to wait for a person, and with False when it resumes.
    """

    def __init__(
        self,
        db: Database,
        bus: NotificationBus,
        redactor: Redactor,
        streams: TextStreamRegistry,
        handlers: Mapping[ExecutionKind, AttemptHandler],
        *,
        runner_id: str,
        user_concurrency: int | None,
        on_wait: Callable[[bool], None],
    ) -> None:
        self.active_attempts: dict[str, Attempt] = {}
        self._db = db
        self._bus = bus
        self._redactor = redactor
        self._streams = streams
        self._handlers = handlers
        self._runner_id = runner_id
        self._user_concurrency = user_concurrency
        self._on_wait = on_wait

    async def execute(self, execution_id: str) -> None:
        """Runs the execution if it can be claimed. If this raises, the caller must deliver the id again."""
        with self._bus.watch(Notification("signaled", execution_id)) as signaled:
            execution = await self._db.write(
                attempts.claim_execution, execution_id, self._runner_id, self._user_concurrency
            )
            if execution is None:
                return
            is_recovery = execution.lease.attempt > 1
            saved_values = await checkpoints.load_checkpoints(self._db, execution_id) if is_recovery else {}
            recorder = Recorder(self._db, self._redactor, self._streams, execution)
            await self._run_attempt(
                Attempt(self._db, self._bus, recorder, execution, saved_values, signaled, DrainState(self._on_wait))
            )
        if execution.queue.exclusive_workspace_path or self._user_concurrency:
            for blocked_id in await self._db.read(attempts.list_startable_ids, self._user_concurrency, execution):
                self._bus.publish(Notification("ready", blocked_id))

    async def drain_attempt(self, execution_id: str, timeout: int) -> None:
        """Returns once the execution is between two steps and starts no other, or after `timeout` milliseconds."""
        if attempt := self.active_attempts.get(execution_id):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(attempt.drain_state.drain(), timeout / SECOND)

    async def _run_attempt(self, attempt: Attempt) -> None:
        execution, recorder = attempt.execution, attempt.recorder
        self.active_attempts[execution.id] = attempt
        recorder.emit(AttemptStarted(execution.lease.attempt, self._runner_id))
        signal_task = asyncio.create_task(attempt.watch_signals())
        try:
            await recorder.load_learned_secrets()
            await self._handlers[execution.kind](attempt)
        except (AttemptSupersededError, UnavailableError):
            raise
        except Exception as error:
            # Another attempt would fail in the same way, and the execution would stay `running` forever.
            outcome = attempt.convert_error(error)
            terminal_event = recorder.redact_event(build_terminal_event(outcome))
            await self._db.write(attempts.fail_execution, execution, outcome, terminal_event)
        finally:
            self.active_attempts.pop(execution.id).drain_state.mark_ended()
            signal_task.cancel()
            recorder.close()
