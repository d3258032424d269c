"""Records what a program does in one turn, with the same events and approvals as the built-in agent."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from wakeline.agents.base import Turn
from wakeline.agents.external.usage import RelayedResponse, TurnUsage
from wakeline.agents.permissions import authorize_call
from wakeline.core.context import AgentContext
from wakeline.core.events import (
    AgentReady,
    ContextCompacted,
    LogLevel,
    LogMessage,
    ModelResponded,
    ToolCalled,
    ToolFinished,
    Usage,
)
from wakeline.core.payload import Payload, TruncatedText
from wakeline.core.records import Decision
from wakeline.core.side_effects import SideEffectGuard
from wakeline.core.status import CallStatus
from wakeline.core.time import Stopwatch
from wakeline.core.turn_progress import get_effect_key
from wakeline.tools.base import ToolEffect
from wakeline.tools.interruption import Interruption, get_interruption_key

TURN_ENDED = Decision("rejected", reason="The turn has ended.")


@dataclass
class _RecordedCall:
    key: str
    name: str
    parent: str | None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    is_approved: bool = False
    # The call is waiting for approval or was rejected, so it has had no effect.
    is_blocked: bool = False


class TurnReporter:
    """Records one turn. Anything that is reported after `close` is still recorded under that turn, as late.

    A `call_id` is the program's id for a call. `parent` is the id of the call that started the acting subagent.
    """

    def __init__(self, turn: Turn, context: AgentContext, replace_relay_address: Callable[[str], str]) -> None:
        self.is_program_retired = False
        self._replace_relay_address = replace_relay_address
        self._turn = turn
        self._context = context
        self._iteration = 0
        # The iteration of the unfinished step of the agent (key None) and of each subagent (by parent call id).
        self._open_steps: dict[str | None, int] = {}
        # The agent's step was opened by a usage report, and its message has not arrived yet.
        self._is_message_pending = False
        self._response_stopwatch = Stopwatch()
        self._calls: dict[str, _RecordedCall] = {}
        self._open_calls: dict[str, _RecordedCall] = {}
        self._call_arguments: dict[str, str] = {}
        self.usage = TurnUsage()
        self._model: str | None = None
        self._is_streaming = False
        self._call_count = 0
        self._request_count = 0
        self._denied_statuses: dict[str, CallStatus] = {}
        self._approval_tasks: set[asyncio.Task[Decision]] = set()
        self.is_closed = False

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    async def record_model(self, model: str) -> None:
        """Records a change to `model`. Raises `ExecutionBlocked` if a budget needs its price and none is known."""
        if model != self._model and not self.is_closed:
            self._model, profile = model, self._turn.profile
            is_sandboxed = self._turn.workspace.config.is_sandboxed
            self._context.emit(AgentReady(profile.agent, profile.provider, model, is_sandboxed))
            self._context.save_checkpoint("model", model)
            await self._context.record_model(model)

    def start_response_timer(self) -> None:
        """Restarts the timer, so that the duration of the first response excludes the program's startup."""
        self._response_stopwatch = Stopwatch()

    def stream_text(self, chunk: str) -> None:
        if not self.is_closed:
            self._is_streaming = True
            self._context.stream_text(chunk)

    def record_message(self, text: str, *, parent: str | None = None) -> None:
        """Records one complete message of the model, whether or not it turns out to be the answer."""
        self._end_step(parent)
        self._is_streaming = self._is_streaming and parent is not None
        self._record_response([], Payload(text) if text else None, parent)

    def record_reported_usage(self, usage: Usage, *, precedes_message: bool = False) -> None:
        """Adds `usage` that the program reported. With `precedes_message`, it belongs to the next message."""
        if precedes_message:
            self._open_step_before_message()
        self.usage.reported += usage
        self._record_usage(self.usage.reported)

    def record_relayed_usage(self, response: RelayedResponse, usage: Usage, *, is_final: bool) -> None:
        """Adds `usage` that the relay read from `response`."""
        self.usage.add_relayed(response, usage)
        self._call_arguments.update(response.call_arguments)
        # With no open call, the program may still report this step itself. An event would also end the text stream.
        if self.is_closed or (is_final and self._open_calls and not self._is_streaming):
            self._record_usage(self.usage.relayed)

    def get_model_arguments(self, call_id: str) -> str | None:
        """Returns the arguments as the model sent them. For a call that a script made, they are the latest call's."""
        return self._call_arguments.get(call_id) or next(reversed(self._call_arguments.values()), None)

    def record_call(self, call_id: str, name: str, arguments: Any, *, parent: str | None = None) -> None:
        if not any(call.parent == parent for call in self._open_calls.values()):
            self._record_response(self.usage.take_unrecorded(self.usage.relayed), None, parent)
        iteration = self._get_or_open_step(parent)
        self._call_count += 1
        self._is_streaming = False
        key = f"{iteration}.{self._call_count}"
        self._calls[call_id] = self._open_calls[call_id] = _RecordedCall(key, name, parent)
        self._context.emit(ToolCalled(key, iteration, call_id, name, Payload(arguments), self._get_call_key(parent)))
        self._record_usage(self.usage.relayed)
        # A program may run a call without asking for approval.
        SideEffectGuard(self._context, get_effect_key(key)).set_started(True)

    def record_result(self, call_id: str, status: CallStatus, result: str | TruncatedText) -> None:
        """Records the end of a call. If its approval was denied, that overrides the program's `status`."""
        if call_id not in self._calls:
            self.record_call(call_id, "unknown", None)
        call = self._calls[call_id]
        self._open_calls.pop(call_id, None)
        self._end_step(call.parent)
        self._response_stopwatch = Stopwatch()
        # Some models give a later call the same id.
        status = self._denied_statuses.pop(call_id, status)
        self._context.emit(ToolFinished(call.key, call.name, status, call.stopwatch.elapsed_ms, Payload(result)))

    def record_program_exit(self) -> None:
        """Gives the running calls the status `unknown`, because the program has exited."""
        for call_id in [call_id for call_id, call in self._open_calls.items() if not call.is_blocked]:
            self.record_result(call_id, "unknown", "The agent's program exited while it ran.")

    def record_abandoned_call(self, call_id: str, output: str) -> None:
        """Closes a call for which the program reported no result before it ended its turn."""
        status: CallStatus = "canceled" if self._calls[call_id].is_blocked else "unknown"
        self.record_result(call_id, status, f"{output}\nThe agent ended its turn without finishing this call.".lstrip())

    def retire_program(self) -> None:
        """Prevents the process from being reused for a later turn."""
        self.is_program_retired = True

    def record_compaction(self) -> None:
        """Records that the program compacted its context. Programs do not report the token counts."""
        self._context.emit(ContextCompacted(self._iteration + 1, 0, 0))

    def log_message(self, level: LogLevel, message: str, detail: str | None = None) -> None:
        """Emits a log event. `message` must be Wakeline's own text; text from the program goes in `detail`."""
        self._context.emit(LogMessage(level, message, Payload(self._replace_relay_address(detail)) if detail else None))

    async def save_thread_id(self, native_id: str) -> None:
        """Stores `native_id`. Call it once the program could resume the thread even after being killed."""
        if not self.is_closed:
            await self._turn.thread.save_native_id(native_id)

    async def authorize_call(self, call_id: str, tool: str, arguments: Any, effect: ToolEffect) -> Decision:
        """Returns the decision on a call, and waits for a user if required. `arguments` must be exact and complete."""
        if self.is_closed:
            return TURN_ENDED
        self._set_call_blocked(call_id, is_blocked=True)
        task = asyncio.create_task(self._wait_for_decision(call_id, tool, arguments, effect))
        self._approval_tasks.add(task)
        await asyncio.wait([task])
        decision = TURN_ENDED if task.cancelled() else task.result()
        if decision.verdict == "rejected":
            # If the turn ended during the wait, no user rejected the call.
            self._denied_statuses[call_id] = "canceled" if task.cancelled() else "rejected"
        elif call_id in self._calls:
            # The call's duration excludes the wait for approval.
            self._calls[call_id].stopwatch, self._calls[call_id].is_approved = Stopwatch(), True
        return decision

    async def close(self) -> None:
        self.is_closed = True
        if self._is_streaming:
            # A model event would end the text stream as complete, and release what may be the start of a secret.
            self.log_message("INFO", "The response was interrupted.")
        self._record_usage(self.usage.relayed)
        for call in self._open_calls.values():
            if not call.is_blocked:
                self._context.save_checkpoint(get_interruption_key(call.key), Interruption(call.stopwatch.elapsed_ms))
        for task in self._approval_tasks:
            task.cancel()
        await asyncio.gather(*self._approval_tasks, return_exceptions=True)

    async def _wait_for_decision(self, call_id: str, tool: str, arguments: Any, effect: ToolEffect) -> Decision:
        context, workspace = self._context, self._turn.workspace.config
        if not workspace.is_sandboxed and effect in ("command", "write"):
            # Only the sandbox keeps a program's own file tools inside the workspace.
            effect = "unsandboxed"
        self._request_count += 1
        decision = await authorize_call(self._turn, context, str(self._request_count), tool, arguments, effect)
        await context.wait_if_paused()
        self._set_call_blocked(call_id, is_blocked=decision.verdict == "rejected")
        await context.commit()
        return decision

    def _set_call_blocked(self, call_id: str, *, is_blocked: bool) -> None:
        if (call := self._open_calls.get(call_id)) and not call.is_approved:
            call.is_blocked = is_blocked
            SideEffectGuard(self._context, get_effect_key(call.key)).set_started(not is_blocked)

    def _record_response(self, usage_events: list[ModelResponded], text: Payload | None, parent: str | None) -> None:
        self._is_message_pending = self._is_message_pending and parent is not None
        duration_ms, self._response_stopwatch = self._response_stopwatch.elapsed_ms, Stopwatch()
        first_event, *later_events = usage_events or [ModelResponded(0, 0, Usage())]
        iteration = self._get_or_open_step(parent)
        first_event = replace(first_event, duration_ms=duration_ms, text=text, parent=self._get_call_key(parent))
        for event in (first_event, *later_events):
            self._context.emit(replace(event, iteration=iteration))

    def _record_usage(self, total: Usage) -> None:
        for event in self.usage.take_unrecorded(total):
            if not self._iteration:
                self._open_step_before_message()
            self._context.emit(replace(event, iteration=self._iteration))

    def _end_step(self, parent: str | None) -> None:
        if parent or not self._is_message_pending:
            self._open_steps.pop(parent, None)

    def _open_step_before_message(self) -> None:
        self._end_step(None)
        self._get_or_open_step(None)
        self._is_message_pending = True

    def _get_or_open_step(self, parent: str | None) -> int:
        if parent not in self._open_steps:
            self._open_steps[parent] = self._iteration = self._iteration + 1
        return self._open_steps[parent]

    def _get_call_key(self, call_id: str | None) -> str | None:
        return self._calls[call_id].key if call_id in self._calls else None
