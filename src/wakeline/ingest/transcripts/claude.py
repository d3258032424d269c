"""Reads Claude Code transcripts and those of their subagents.

No row marks the end of a turn, so it is inferred from the turn's last response.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from wakeline.api_models.imports import ImportedCall, ImportedEnd, ImportedStep, ImportedTurn
from wakeline.ingest.transcripts import claude_rows as rows
from wakeline.ingest.transcripts.claude_subagents import SubagentIndex
from wakeline.ingest.transcripts.source import Record, SourceFile, format_content
from wakeline.ingest.transcripts.turns import (
    INTERRUPTED,
    add_prompt,
    build_answer_end,
    build_provider_error_end,
    build_turn_id,
    find_parent_call,
    finish_call,
)
from wakeline.redaction.truncation import parse_claude_output

_IGNORED_ROW_TYPES = {
    *("system", "summary", "progress", "attachment", "queue-operation", "call-started", "tools-used", "last-prompt"),
    *("api-request", "api-request-route", "api-request-shape", "api-request-blob", "cost-state", "atis-latch"),
    *("mode", "permission-mode", "file-history-snapshot", "custom-title", "ai-title", "tag", "agent-name", "pr-link"),
}
_AGENT_RESULT_KEYS = ("agentId", "runId", "status", "name")
_CALL_BLOCK_TYPES = ("tool_use", "server_tool_use", "mcp_tool_use")


def is_transcript(record: Record) -> bool:
    return record.get("type") in ("user", "assistant") and "message" in record and "uuid" in record


def is_subagent_file(first_record: Record) -> bool:
    return bool(first_record.get("isSidechain") or first_record.get("agentId"))


def read_turns(source: SourceFile, records: Iterable[Record]) -> list[ImportedTurn]:
    return _TranscriptReader(source, SubagentIndex(source), set(), depth=0).read_turns(records)


@dataclass
class _TurnState:
    """A turn that is being read.

    `answer_prefix` is the start of an answer that was truncated and then continued. `previous_end` is how the turn had
    ended when a background task resumed it. Only a new answer replaces that end, and nothing does if `is_end_final`.
    """

    turn: ImportedTurn
    is_command: bool = False
    previous_end: ImportedEnd | None = None
    is_end_final: bool = False
    answer_prefix: str = ""
    is_truncated: bool = False
    steps_by_id: dict[str, ImportedStep] = field(default_factory=dict)

    def set_end(self, end: ImportedEnd | None) -> None:
        is_new_answer = end is not None and end.status == "completed" and not self.is_end_final
        self.turn.end = end if is_new_answer else self.previous_end or end


class _TranscriptReader:
    """Reads one file. A session shares `seen_rows` with its subagents, since a forked one repeats its parent's rows."""

    def __init__(self, source: SourceFile, subagents: SubagentIndex, seen_rows: set[str], depth: int) -> None:
        self._source, self._subagents, self._seen_rows, self._depth = source, subagents, seen_rows, depth
        self._states: list[_TurnState] = []
        self._state_by_row: dict[str | None, _TurnState] = {}
        self._calls: dict[str, tuple[_TurnState, ImportedCall]] = {}
        self._agent_results: dict[str, Record] = {}
        # By agent name, the id of the latest call that started it or sent it a message.
        self._call_by_agent_name: dict[str, str] = {}
        self._latest_state: _TurnState | None = None

    def read_turns(self, records: Iterable[Record]) -> list[ImportedTurn]:
        for row in records:
            with self._source.skip_if_malformed():
                self._read_row(row)
        self._attach_subagents()
        # A command such as /model never reaches the model.
        return [state.turn for state in self._states if state.turn.steps or state.turn.end or not state.is_command]

    def _attach_subagents(self) -> None:
        calls_by_agent: dict[str, list[ImportedCall]] = {}
        calls_with_background_agents = []
        for call_id, (_, call) in self._calls.items():
            result = self._agent_results.get(call_id, {})
            if subagent := self._subagents.pop_subagent(call_id, result):
                # A resumed subagent has one file, which belongs under the call that started it.
                calls_by_agent.setdefault(subagent, [call])
            if agents := self._subagents.list_background_agents(result):
                calls_with_background_agents.append(call)
            for agent in agents:
                calls_by_agent.setdefault(agent, []).append(call)
        for agent, calls in calls_by_agent.items():
            if child := self._source.open_subagent(self._subagents.get_path(agent), self._depth + 1):
                transcript = _TranscriptReader(child, self._subagents, self._seen_rows, self._depth + 1)
                for turn in transcript.read_turns(child.read_records()):
                    find_parent_call(calls, turn).steps.extend(turn.steps)
        for call in calls_with_background_agents:
            # In time order, a later import of agents that ran concurrently extends an earlier one.
            call.steps.sort(key=lambda step: step.at)

    def _read_row(self, row: Record) -> None:
        kind, uuid = row["type"], row.get("uuid")
        if uuid in self._seen_rows:
            return
        # The file branches where a conversation was rewound, so a row's position does not identify its turn.
        state = self._state_by_row.get(row.get("parentUuid")) or self._latest_state
        if kind not in ("user", "assistant"):
            if kind not in _IGNORED_ROW_TYPES:
                self._source.record_unknown_type(kind)
            elif state and (queued_prompt := rows.get_queued_prompt(row)):
                add_prompt(state.turn, queued_prompt)
        elif row.get("isSidechain") and not self._depth:
            self._source.record_skip("a subagent's row that names no call")
            return
        else:
            state = self._read_user_row(row, state) if kind == "user" else self._read_assistant_row(row, state)
        if uuid:
            self._seen_rows.add(uuid)
        if uuid and state:
            self._latest_state = self._state_by_row[uuid] = state

    def _read_user_row(self, row: Record, state: _TurnState | None) -> _TurnState | None:
        blocks = rows.list_blocks(row)
        if results := [block for block in blocks if block["type"] == "tool_result"]:
            for result in results:
                state = self._read_result(row, result) or state
            return state
        text = format_content(blocks)
        if rows.is_interruption(row, text):
            if state and not state.turn.end:
                state.turn.end, state.turn.finished_at = INTERRUPTED, row["timestamp"]
        elif rows.is_resumption(row, text):
            if state and state.turn.steps:
                state.is_truncated = True
                state.set_end(None)
        elif rows.is_notification(row, text):
            return self._resume_turn(rows.extract_tag_text("tool-use-id", text), state)
        elif rows.is_agent_message(row, text) and (call_id := self._find_request(text)) is not None:
            return self._resume_turn(call_id, state)
        elif prompt := rows.get_prompt(row):
            return self._start_turn(row, prompt)
        return state

    def _find_request(self, message: str) -> str | None:
        """Returns the id of the call that an agent's `message` replies to, or "" for a notification about the team.

        None means that the message is itself a request, as a lead's is in the transcript of a teammate.
        """
        senders = rows.list_senders(message)
        call_ids = [self._call_by_agent_name[sender] for sender in senders if sender in self._call_by_agent_name]
        return call_ids[-1] if call_ids else "" if "system" in senders else None

    def _resume_turn(self, call_id: str, state: _TurnState | None) -> _TurnState | None:
        """Returns the turn that receives the reply to a background task's notification.

        That is the turn that made the call `call_id`. The reply never becomes the answer of another turn.
        """
        if state is None or state.turn.end is None:
            return state
        resumed = self._calls[call_id][0] if call_id in self._calls else state
        resumed.previous_end, resumed.is_end_final = resumed.turn.end, call_id not in self._calls
        return resumed

    def _read_result(self, row: Record, result: Record) -> _TurnState | None:
        call_id, details = result["tool_use_id"], row.get("toolUseResult")
        if call_id not in self._calls:
            self._source.record_skip("a result whose call is missing")
            return None
        state, call = self._calls[call_id]
        output = parse_claude_output(format_content(result.get("content")), details)
        finish_call(call, row["timestamp"], rows.get_call_status(row, result), output)
        state.turn.finished_at = row["timestamp"]
        details = details if isinstance(details, dict) else {}
        self._agent_results[call_id] = {key: details[key] for key in _AGENT_RESULT_KEYS if key in details}
        agent_name = rows.get_target_agent_name(call, details)
        if agent_name and (call.name != "SendMessage" or agent_name in self._call_by_agent_name):
            self._call_by_agent_name[agent_name] = call_id
        return state

    def _read_assistant_row(self, row: Record, state: _TurnState | None) -> _TurnState | None:
        message, blocks = row["message"], rows.list_blocks(row)
        if message.get("model") == "<synthetic>" and not row.get("isApiErrorMessage"):
            return state
        state = state or self._start_turn(row, "")
        state.turn.finished_at = row["timestamp"]
        if row.get("isApiErrorMessage"):
            state.set_end(build_provider_error_end(format_content(blocks)))
            return state

        step = self._get_or_create_step(row, state)
        state.turn.model = message.get("model")
        # Each block has a row, and each row repeats the usage so far.
        step.usage = rows.parse_usage(message.get("usage") or {})
        for block in blocks:
            if block["type"] == "text":
                step.text += block["text"]
            elif block["type"] in _CALL_BLOCK_TYPES:
                call = ImportedCall(
                    id=block["id"], name=block["name"], arguments=block["input"], started_at=row["timestamp"]
                )
                step.calls.append(call)
                self._calls[call.id] = state, call
            elif "tool_use_id" in block:
                self._read_result(row, block)
        stop_reason = message.get("stop_reason")
        state.is_truncated = bool(row.get("isAbortedMidStream")) or stop_reason == "max_tokens"
        has_open_call = any(call.finished_at is None for call in step.calls)
        awaits_result = has_open_call or stop_reason in ("tool_use", "pause_turn")
        has_ended = not (state.is_truncated or awaits_result) and bool(stop_reason or step.text)
        state.set_end(build_answer_end(state.answer_prefix + step.text) if has_ended else None)
        return state

    def _get_or_create_step(self, row: Record, state: _TurnState) -> ImportedStep:
        step_id, steps = row["message"].get("id") or row["uuid"], state.turn.steps
        if step_id not in state.steps_by_id:
            continues_answer = state.is_truncated and not steps[-1].calls
            state.answer_prefix = state.answer_prefix + steps[-1].text if continues_answer else ""
            state.steps_by_id[step_id] = ImportedStep(at=row["timestamp"])
            steps.append(state.steps_by_id[step_id])
        return state.steps_by_id[step_id]

    def _start_turn(self, row: Record, prompt: str) -> _TurnState:
        at, session, command = row["timestamp"], row.get("sessionId"), rows.parse_slash_command(prompt)
        turn = ImportedTurn(
            source="claude",
            id=build_turn_id(session, row["uuid"]),
            conversation_id=session,
            provider="anthropic",
            prompt=command or prompt,
            started_at=at,
            finished_at=at,
        )
        self._states.append(_TurnState(turn, is_command=command is not None))
        return self._states[-1]
