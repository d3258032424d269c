"""Assembles one turn's messages and tool calls from an ACP agent's updates, for the `TurnReporter`."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from wakeline.agents.external.acp.transport import Json, to_text
from wakeline.agents.external.acp.updates import AcpCall, Subagent, render_block
from wakeline.agents.external.reporter import TurnReporter
from wakeline.agents.models.conversion import SurrogateRepairer
from wakeline.core.errors import ExecutionFailed
from wakeline.core.events import LogLevel, Usage
from wakeline.core.payload import TruncatedText
from wakeline.core.records import Decision
from wakeline.core.status import CallStatus
from wakeline.tools.base import ToolEffect

# The call or the message that an update continues.
UpdateSubject = tuple[str, str]

_EFFECTS: dict[str | None, ToolEffect] = {
    **dict.fromkeys(("read", "search", "think"), "read"),
    **dict.fromkeys(("edit", "delete", "move"), "write"),
    "execute": "command",
}
# How long recording a call is delayed for arguments or output that arrive after its status.
_TRAILING_UPDATE_SECONDS = 0.5
_NOTICE_LEVELS: dict[str, LogLevel] = {"warning": "WARN", "error": "ERROR"}


@dataclass
class _StreamedMessage:
    id: str | None = None
    chunks: list[str] = field(default_factory=list)
    repairer: SurrogateRepairer = field(default_factory=SurrogateRepairer)


class AcpTurn:
    """One turn. Each subagent has its own session, and `parents` maps that to the id of the call that started it.

    `has_text_without_id` means that late text of this turn would be indistinguishable from the next turn's.
    """

    def __init__(self, session_id: str, reporter: TurnReporter, subagents: dict[str, Subagent]) -> None:
        self.session_id = session_id
        self.reporter = reporter
        self.has_text_without_id = False
        self._subagents = subagents
        # The child sessions that have a synthetic `subagent` call, because none of the agent's calls refers to them.
        self._delegations: set[str] = set()
        self._delegation_count = 0
        self.parents: dict[str, str] = {}
        self.calls: dict[str, AcpCall] = {}
        self.abandoned_call_ids: set[str] = set()
        self.message_ids: set[str] = set()
        # The hash of each finished call's output.
        self._output_hashes: dict[str, int] = {}
        self._trailing_call: tuple[AcpCall, asyncio.TimerHandle] | None = None
        self.failure: asyncio.Future[ExecutionFailed] = asyncio.get_running_loop().create_future()
        self._messages: defaultdict[str, _StreamedMessage] = defaultdict(_StreamedMessage)

    def set_failure(self, failure: ExecutionFailed) -> None:
        if not self.failure.done():
            self.failure.set_result(failure)

    def qualify_call_id(self, session_id: str, call_id: str) -> str:
        """Returns an id that is unique in the turn. The agent's `call_id` is unique only within its session."""
        return call_id if session_id == self.session_id else f"{session_id}/{call_id}"

    def get_subject(self, session_id: str, update: Json) -> UpdateSubject | None:
        match update:
            case {"sessionUpdate": "tool_call_update", "toolCallId": str(subject_id)}:
                return "call", self.qualify_call_id(session_id, subject_id)
            case {"messageId": str(subject_id)}:
                return "message", subject_id
        return None

    def has_subject(self, subject: UpdateSubject) -> bool:
        kind, subject_id = subject
        if kind == "message":
            return subject_id in self.message_ids
        return subject_id in self.calls or subject_id in self._output_hashes

    def list_subjects(self) -> set[UpdateSubject]:
        calls = {("call", call_id) for call_id in (*self.calls, *self._output_hashes)}
        return calls | {("message", message_id) for message_id in self.message_ids}

    def apply_update(self, session_id: str, update: Json) -> None:
        match update:
            case {"sessionUpdate": "agent_message_chunk", "content": dict(block)}:
                self.flush_trailing_call()
                self._append_chunk(session_id, update.get("messageId"), render_block(block), is_text="text" in block)
            case {"sessionUpdate": "subagent_update", "sessionId": str(child_id)}:
                if child_id not in (session_id, self.session_id):
                    self._update_subagent(session_id, child_id, update)
            case {"sessionUpdate": "notice", "title": str(title)}:
                detail = "\n".join(filter(None, [title, to_text(update.get("description") or "")]))
                level = _NOTICE_LEVELS.get(str(update.get("severity")), "INFO")
                self.reporter.log_message(level, "Notice from the agent.", detail)
            case {"sessionUpdate": "compaction_update", "status": "completed"}:
                self.reporter.record_compaction()
            case {"sessionUpdate": "compaction_update", "status": "failed"}:
                detail = to_text(update.get("error") or "")
                self.reporter.log_message("WARN", "The agent could not compact its context.", detail)
            case {"sessionUpdate": "tool_call" | "tool_call_update", "toolCallId": str()}:
                self._apply_call_update(session_id, update)
            case {"sessionUpdate": "token_usage", "usage": dict(usage)}:
                self.reporter.record_reported_usage(parse_usage(usage))

    async def authorize_call(self, session_id: str, request: Json) -> Decision:
        # A finished call is recorded first, even if the new call reuses its id.
        if self._trailing_call and self._trailing_call[0].is_finished:
            self.flush_trailing_call()
        call = self._merge_call(session_id, request)
        self._record_call(call)
        effect = _EFFECTS.get(call.fields.get("kind"), "external")
        arguments = call.arguments
        if effect == "external" and call.is_unnamed and call.fields.get("rawInput"):
            # Only the title distinguishes two such tools, for the user and for a session grant.
            arguments = {"title": call.fields.get("title"), "input": arguments}
        return await self.reporter.authorize_call(call.id, call.name, arguments, effect)

    def flush_trailing_call(self) -> None:
        """Records the current state of the call that is waiting for a trailing update."""
        if self._trailing_call:
            (call, timer), self._trailing_call = self._trailing_call, None
            timer.cancel()
            self._record_call(call)
            if call.is_finished:
                self._close_call(call)
                self.reporter.record_result(call.id, *self.get_call_result(call))

    def abandon_open_calls(self) -> None:
        """Closes the calls and subagents that are still open when the agent ends its turn."""
        for call in list(self.calls.values()):
            self._record_call(call)
            self._close_call(call)
            self.abandoned_call_ids.add(call.id)
            self.reporter.record_abandoned_call(call.id, call.output)
        for child_id, subagent in self._subagents.items():
            if subagent.state and not subagent.is_idle:
                # The subagent would otherwise continue during the next turn.
                self.reporter.retire_program()
                message = "The agent ended its turn before a subagent had finished, so it is stopped."
                self.reporter.log_message("WARN", message)
                if child_id in self._delegations:
                    self._delegations.remove(child_id)
                    self.reporter.record_abandoned_call(self.parents[child_id], self._end_message(child_id))
        for child_id in list(self._delegations):
            self._end_delegation(child_id)

    def finish_answer(self) -> str:
        """Records and returns the text after the last call. Earlier text is progress, even if no text follows."""
        return self._end_message(self.session_id)

    def get_call_result(self, call: AcpCall) -> tuple[CallStatus, str | TruncatedText]:
        return "success" if call.fields["status"] == "completed" else "failure", call.output

    def _append_chunk(self, session_id: str, message_id: str | None, text: str, *, is_text: bool) -> None:
        self._find_parent(session_id)
        if message_id != self._messages[session_id].id:
            self._end_message(session_id)
        message = self._messages[session_id]
        message.id = message_id
        message.chunks.append(text := message.repairer.feed(text))
        if message_id:
            self.message_ids.add(message_id)
        if session_id == self.session_id:
            self.has_text_without_id |= not message_id
            if is_text:
                self.reporter.stream_text(text)

    def _update_subagent(self, session_id: str, child_id: str, update: Json) -> None:
        self.flush_trailing_call()
        if child_id not in self._subagents:
            self._end_message(session_id)
        subagent = self._subagents.setdefault(child_id, Subagent(session_id))
        was_idle = subagent.is_idle
        subagent.fields |= update
        if subagent.is_idle and not was_idle:
            self._find_parent(child_id)
            if child_id in self._delegations:
                self._end_delegation(child_id)

    def _find_parent(self, session_id: str) -> str | None:
        """Returns the id of the call that the session's rows are nested under, and opens a synthetic one if needed."""
        if session_id not in self.parents and (subagent := self._subagents.get(session_id)):
            self._delegation_count += 1
            self.parents[session_id] = call_id = f"{session_id}/subagent-{self._delegation_count}"
            self._delegations.add(session_id)
            parent = self._find_parent(subagent.parent_session_id)
            self.reporter.record_call(call_id, "subagent", subagent.arguments, parent=parent)
        elif call := self.calls.get(self.parents.get(session_id, "")):
            self._record_call(call)
        return self.parents.get(session_id)

    def _end_delegation(self, child_id: str) -> None:
        """Closes the synthetic call of `child_id`. Further work for the same subagent gets a new call."""
        outcome = self._subagents[child_id].get_outcome(self._end_message(child_id))
        self._delegations.remove(child_id)
        self.reporter.record_result(self.parents.pop(child_id), *outcome)

    def _end_message(self, session_id: str) -> str:
        if text := "".join(self._messages.pop(session_id, _StreamedMessage()).chunks):
            self.reporter.record_message(text, parent=self.parents.get(session_id))
        return text

    def _merge_call(self, session_id: str, update: Json) -> AcpCall:
        call_id = self.qualify_call_id(session_id, update["toolCallId"])
        if call_id not in self.calls:
            self._end_message(session_id)
            self._output_hashes.pop(call_id, None)
            self.calls[call_id] = AcpCall(call_id, session_id)
        self.calls[call_id].merge_update(update)
        return self.calls[call_id]

    def _apply_call_update(self, session_id: str, update: Json) -> None:
        call_id = self.qualify_call_id(session_id, update["toolCallId"])
        is_update = update["sessionUpdate"] == "tool_call_update"
        if not (is_update and self._trailing_call and self._trailing_call[0].id == call_id):
            self.flush_trailing_call()
        # Some models reuse a call id, so only a `tool_call_update` can refer to the finished call.
        if is_update and call_id in self._output_hashes:
            self._log_late_output(AcpCall(call_id, session_id), update)
        else:
            self._advance_call(self._merge_call(session_id, update))

    def _advance_call(self, call: AcpCall) -> None:
        for block in call.fields.get("content", ()):
            match block:
                case {"type": "session", "sessionId": str(child_id)} if child_id not in self._delegations:
                    self.parents[child_id] = call.id
        # While a call is pending, the model may still be writing its arguments.
        if call.fields.get("status", "pending") == "pending":
            return
        if not self._trailing_call:
            timer = asyncio.get_running_loop().call_later(_TRAILING_UPDATE_SECONDS, self.flush_trailing_call)
            self._trailing_call = call, timer
        if call.fields.get("rawInput"):
            self._record_call(call)
        if call.is_recorded and (call.output or not call.is_finished):
            self.flush_trailing_call()

    def _record_call(self, call: AcpCall) -> None:
        if not call.is_recorded:
            call.is_recorded, call.recorded_input = True, call.fields.get("rawInput")
            self.reporter.record_call(call.id, call.name, call.arguments, parent=self._find_parent(call.session_id))

    def _close_call(self, call: AcpCall) -> None:
        del self.calls[call.id]
        self._output_hashes[call.id] = hash(call.output)
        for child_id in [child_id for child_id in self._messages if self.parents.get(child_id) == call.id]:
            self._end_message(child_id)
        if (raw_input := call.fields.get("rawInput")) and raw_input != call.recorded_input:
            level: LogLevel = "INFO" if call.recorded_input else "WARN"
            detail = f"{call.id}: {to_text(raw_input)}"
            self.reporter.log_message(level, "The agent sent arguments for a call that had started.", detail)

    def _log_late_output(self, call: AcpCall, update: Json) -> None:
        """Logs new output of a finished call, which can have only one result."""
        call.merge_update(update)
        if (output := call.output) and hash(output) != self._output_hashes[call.id]:
            level: LogLevel = "WARN" if self._output_hashes[call.id] == hash("") else "INFO"
            self._output_hashes[call.id] = hash(output)
            self.reporter.log_message(level, "The agent sent output for a call that had ended.", f"{call.id}: {output}")


def parse_usage(usage: Json) -> Usage:
    names = ("inputTokens", "outputTokens", "cachedReadTokens", "cachedWriteTokens")
    return Usage.from_reported_tokens(*(usage.get(name) or 0 for name in names))
