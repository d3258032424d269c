"""Builds one turn from the records of a Codex rollout.

Codex records a tool call twice: as the request and the output that the model saw, and as the completed call that ran.
"""

import contextlib
import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from pydantic.alias_generators import to_snake

from wakeline.api_models.imports import ImportedCall, ImportedStep, ImportedTurn, ImportedUsage
from wakeline.core.payload import TruncatedText
from wakeline.core.status import CallStatus
from wakeline.ingest.transcripts.source import Record, format_content, parse_json
from wakeline.ingest.transcripts.turns import add_prompt, build_answer_end, finish_call
from wakeline.redaction.truncation import parse_codex_output

_STATUSES: dict[str, CallStatus] = {
    "completed": "success",
    "declined": "rejected",
    "interrupted": "canceled",
    "in_progress": "unknown",
}
_EXIT_CODE = re.compile(r'(?:^Process exited with code |^Exit code: |"metadata":\s*\{"exit_code":\s*)(-?\d+)', re.M)
_STATUS_PATTERNS: dict[CallStatus, re.Pattern[str]] = {
    "rejected": re.compile(r"[^\n]{0,80}rejected by user"),
    "canceled": re.compile(r"(Wall time: .*\n)?aborted\b"),
    "failure": re.compile(r"\w+ (verification )?failed\b|unsupported (custom tool )?call|failed to parse"),
}


class CompletedCall(NamedTuple):
    """A tool call as Codex ran it. `result` is None if only the output that was sent to the model has it."""

    name: str
    arguments: Any
    status: CallStatus
    result: str | TruncatedText | None = None


def _parse_call_request(item: Record) -> tuple[str, Any]:
    """Returns the tool name and the arguments of a response item that is a call."""
    match item["type"]:
        case "function_call":
            arguments = item.get("arguments")
            with contextlib.suppress(ValueError):
                arguments = parse_json(arguments.encode()) if isinstance(arguments, str) else arguments
            return item["name"], arguments
        case "custom_tool_call":
            return item["name"], {"input": item["input"]}
        case kind:
            return kind.removesuffix("_call"), item.get("action") or item.get("arguments") or {}


def _infer_call_status(output: str) -> CallStatus:
    """Infers a call's status from the wording of `output`, for a call that has no `CompletedCall`."""
    if code := _EXIT_CODE.search(output):
        return "success" if code[1] == "0" else "failure"
    return next((status for status, pattern in _STATUS_PATTERNS.items() if pattern.match(output)), "success")


def parse_completed_call(item: Record) -> CompletedCall | None:
    """Parses a completed item, or the end event that earlier versions wrote. Returns None for any other type."""
    status = _STATUSES.get(str(item.get("status", "completed")), "failure")
    match item["type"]:
        case "CommandExecution" | "exec_command_end":
            status = "failure" if int(item.get("exit_code") or 0) and status == "success" else status
            output = parse_codex_output(item.get("aggregated_output") or "")
            return CompletedCall("shell", {"command": item.get("command")}, status, output or None)
        case "FileChange" | "patch_apply_end":
            status = status if item.get("success", 1) else "failure"
            return CompletedCall("apply_patch", {"changes": item.get("changes")}, status)
        case "McpToolCall" | "mcp_tool_call_end":
            invocation = item.get("invocation", item)
            result: Record = item.get("result") or {}
            error, result = item.get("error") or result.get("Err"), result.get("Ok", result)
            status = "failure" if error or result.get("isError") else status
            text = format_content(error or result.get("content"))
            name = f"{invocation['server']}__{invocation['tool']}"
            return CompletedCall(name, invocation.get("arguments"), status, text or None)
        case "WebSearch" | "web_search_end":
            return CompletedCall("web_search", item.get("action") or {"query": item.get("query")}, status)
        case "ImageView" | "view_image_tool_call":
            return CompletedCall("view_image", {"path": item.get("path")}, status)
        case "CollabAgentToolCall":
            return CompletedCall(to_snake(item["tool"]), {"prompt": item.get("prompt")}, status)
    return None


def list_subagent_threads(item: Record) -> list[str]:
    """Returns the thread ids of the subagents that the call in `item` started or sent input to."""
    match item:
        case {"type": "CollabAgentToolCall", "tool": "spawn_agent" | "send_input", "receiver_thread_ids": [*threads]}:
            return list(map(str, threads))
        case (
            {"type": "SubAgentActivity", "kind": "started" | "interacted", "agent_thread_id": str(thread)}
            | {"type": "collab_agent_spawn_end", "new_thread_id": str(thread)}
            | {"type": "collab_agent_interaction_end", "receiver_thread_id": str(thread)}
        ):
            return [thread]
    return []


class TurnBuilder:
    """Accumulates one turn. The caller sets `turn.finished_at` to each record's time before it adds the record."""

    def __init__(self, turn: ImportedTurn) -> None:
        self.turn = turn
        self.calls: dict[str, ImportedCall] = {}
        self._completed_calls: dict[str, CompletedCall] = {}
        self._report_counts: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._needs_new_step = True
        self._final_text = self._unphased_text = ""

    @property
    def answer(self) -> str:
        """The final message. Commentary, and text that a tool call followed, are not answers."""
        return self._final_text or self._unphased_text

    def add_user_message(self, text: str, record_type: str) -> None:
        if self._is_first_report("user", text, record_type):
            add_prompt(self.turn, text)

    def add_agent_message(self, text: str, phase: str | None, record_type: str) -> None:
        if not text or not self._is_first_report("agent", text, record_type):
            return
        self._needs_new_step = self._needs_new_step or bool(self.turn.steps[-1].text or self.turn.steps[-1].calls)
        self._get_or_create_step().text = text
        if phase == "final_answer":
            self._final_text = text
        elif phase is None:
            self._unphased_text = text

    def add_usage(self, tokens: Record) -> None:
        usage = ImportedUsage(
            input_tokens=tokens.get("input_tokens") or 0,
            output_tokens=tokens.get("output_tokens") or 0,
            cache_read_tokens=tokens.get("cached_input_tokens") or 0,
            cache_write_tokens=tokens.get("cache_write_input_tokens") or 0,
        )
        # The usage record may follow the results of its response's calls.
        self._needs_new_step = not self.turn.steps or self.turn.steps[-1].usage != ImportedUsage()
        self._get_or_create_step().usage = usage
        self._needs_new_step = True

    def add_call(self, item: Record) -> None:
        name, arguments = _parse_call_request(item)
        call_id = item.get("call_id") or item.get("id") or ""
        self._unphased_text = ""
        if item["type"] == "web_search_call":
            self.add_web_search(call_id, arguments, item["type"])
        else:
            self._completed_calls.pop(call_id, None)
            self._append_call(self._get_or_create_step(), call_id, name, arguments)

    def add_web_search(self, call_id: str, action: Any, record_type: str) -> None:
        """Adds a search. The provider runs it, so it has no output, and one of its two records may have no id."""
        if self._is_first_report("search", format_content(action), record_type):
            call = self._append_call(self._get_or_create_step(), call_id, "web_search", action)
            finish_call(call, self.turn.finished_at, "success", "")

    def add_call_output(self, item: Record) -> None:
        call, completed = self.calls[item["call_id"]], self._completed_calls.get(item["call_id"])
        output = format_content(item.get("output", item.get("tools")))
        status = completed.status if completed else _infer_call_status(output)
        finish_call(call, self.turn.finished_at, status, (completed and completed.result) or output)
        self._needs_new_step = True

    def add_completed_call(self, call_id: str, completed: CompletedCall, started_at: Any) -> None:
        """Finishes the call `call_id`. If the model requested no such call, a script that it wrote made the call."""
        if (call := self.calls.get(call_id)) is None:
            step = self.turn.steps[-1] if self.turn.steps else self._get_or_create_step()
            call = self._append_call(step, call_id, completed.name, completed.arguments)
            call.started_at, self._unphased_text = started_at or call.started_at, ""
        self._completed_calls[call_id] = completed
        finish_call(call, self.turn.finished_at, completed.status, completed.result or call.result)

    def complete_turn(self, last_message: str | None) -> None:
        if last_message and not any(step.text for step in self.turn.steps):
            self.add_agent_message(last_message, None, "task_complete")
        self.turn.end = build_answer_end(self.answer)

    def _is_first_report(self, kind: str, text: str, record_type: str) -> bool:
        """Returns False if a record of another type has already reported `text`.

        Up to three record types report the same item. A real repetition is reported again by the same type.
        """
        counts = self._report_counts[kind, text]
        previous_max = max(counts.values(), default=0)
        counts[record_type] += 1
        return counts[record_type] > previous_max

    def _get_or_create_step(self) -> ImportedStep:
        if self._needs_new_step:
            self.turn.steps.append(ImportedStep(at=self.turn.finished_at))
            self._needs_new_step = False
        return self.turn.steps[-1]

    def _append_call(self, step: ImportedStep, call_id: str, name: str, arguments: Any) -> ImportedCall:
        call = ImportedCall(id=call_id, name=name, arguments=arguments, started_at=self.turn.finished_at)
        self.calls[call_id] = call
        step.calls.append(call)
        return call
