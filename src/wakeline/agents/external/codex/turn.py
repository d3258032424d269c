"""Translates Codex's notifications for one turn into calls of the `TurnReporter`."""

import math

from pydantic.alias_generators import to_snake

from wakeline.agents.external.codex.connection import Message
from wakeline.agents.external.reporter import TurnReporter
from wakeline.core.events import Usage
from wakeline.core.payload import TruncatedText
from wakeline.core.records import Decision
from wakeline.core.status import CallStatus
from wakeline.redaction.truncation import parse_codex_output

_CODEX_MASK = "[REDACTED_SECRET]"
_USAGE_KEYS = ("inputTokens", "outputTokens", "cachedInputTokens", "cacheWriteInputTokens")
# Newer models report their subagent tools only as activity items.
_ACTIVITY_TOOLS = {"started": "spawn_agent", "interacted": "message_agent", "interrupted": "interrupt_agent"}
_STATUSES: dict[str, CallStatus] = {"completed": "success", "declined": "rejected", "interrupted": "canceled"}


class CodexTurn:
    """One turn. Each subagent has its own thread and turns, and `active_subagents` holds the unfinished threads."""

    def __init__(self, thread_id: str, turn_id: str, reporter: TurnReporter) -> None:
        self.id = turn_id
        self.is_prompt_echoed = False
        self.answer = ""
        self.completion: Message = {}
        self.active_subagents: set[str] = set()
        self._thread_id = thread_id
        self._reporter = reporter
        # Call ids are unique only within a thread, so a subagent's get a prefix.
        self._call_id_prefixes = {turn_id: ""}
        self._parents: dict[str, str] = {}
        self._open_calls: dict[str, tuple[str, Message]] = {}
        # The number of further responses that may end before `answer` counts as a progress message and is cleared.
        self._answer_ttl_responses = 0.0

    def handle_notification(self, method: str, params: Message) -> None:
        turn = params.get("turn") or {"id": params.get("turnId")}
        if method == "turn/started" and turn["rootTurnId"] == self.id and params["threadId"] != self._thread_id:
            self._call_id_prefixes[turn["id"]] = f"{len(self._call_id_prefixes)}/"
            self.active_subagents.add(params["threadId"])
        self._log_warning(method, params)
        if turn["id"] not in self._call_id_prefixes:
            return
        is_root_turn = turn["id"] == self.id
        match method:
            case "item/agentMessage/delta" if is_root_turn:
                self._reporter.stream_text(params["delta"])
            case "item/started":
                self._start_item(params, params["item"])
            case "item/completed":
                self._complete_item(params, params["item"])
            case "thread/tokenUsage/updated":
                self._reporter.record_reported_usage(
                    Usage.from_reported_tokens(*(params["tokenUsage"]["last"][key] for key in _USAGE_KEYS))
                )
                self._answer_ttl_responses -= is_root_turn
                if self._answer_ttl_responses < 0:
                    self.answer = ""
            case "error" if params["willRetry"]:
                detail = params["error"]["additionalDetails"] or params["error"]["message"]
                self._reporter.log_message("WARN", "Codex is retrying a request.", detail)
            case "turn/completed" if is_root_turn:
                self.completion = turn
            case "turn/completed":
                self.active_subagents.discard(params["threadId"])

    async def record_reroute(self, params: Message) -> None:
        detail = f"{params['fromModel']} to {params['toModel']}"
        self._reporter.log_message("WARN", "The provider rerouted the request to another model.", detail)
        await self._reporter.record_model(params["toModel"])

    async def authorize_call(self, request: Message) -> Decision:
        if request["turnId"] not in self._call_id_prefixes:
            return Decision("rejected")
        call_id = self._call_id_prefixes[request["turnId"]] + request["itemId"]
        if "command" in request:
            return await self._reporter.authorize_call(call_id, *_parse_shell_call(request), "command")
        if call_id in self._open_calls and (call := _parse_call(self._open_calls[call_id][1])):
            # The approval request for an edit does not include the changes.
            return await self._reporter.authorize_call(call_id, *call, "write")
        return Decision("rejected")

    def list_threads_with_open_calls(self) -> set[str]:
        return {thread_id for thread_id, _ in self._open_calls.values()}

    def cancel_open_calls(self) -> None:
        for call_id in self._open_calls:
            self._reporter.record_result(call_id, "canceled", "The call was still running when the turn ended.")
        if self.active_subagents:
            message = "Codex ended its turn before its subagents had finished, so they were stopped."
            self._reporter.log_message("WARN", message)

    def _log_warning(self, method: str, params: Message) -> None:
        """Logs a warning, which has no turn id. Those that repeat at every start or turn are INFO, and get no row."""
        match method:
            case "warning" | "guardianWarning":
                is_metadata_warning = params["message"].startswith("Model metadata for")
                self._reporter.log_message(
                    "INFO" if is_metadata_warning else "WARN", "Codex issued a warning.", params["message"]
                )
            case "configWarning" | "deprecationNotice":
                detail = "\n".join(filter(None, [params["summary"], params["details"]]))
                self._reporter.log_message("INFO", "Codex issued a warning about its configuration.", detail)

    def _start_item(self, params: Message, item: Message) -> None:
        if call := _parse_call(item):
            call_id, thread_id = self._call_id_prefixes[params["turnId"]] + item["id"], params["threadId"]
            self._open_calls[call_id] = thread_id, item
            name, arguments = call
            if _CODEX_MASK in arguments.get("command", ""):
                # Codex masks the command but not its output. The redactor learns the secret from the original.
                arguments["modelArguments"] = self._reporter.get_model_arguments(item["id"])
            self._reporter.record_call(call_id, name, arguments, parent=self._parents.get(thread_id))
            self._parents.update(dict.fromkeys(_list_assigned_threads(item), call_id))
            if thread_id == self._thread_id:
                self.answer = ""

    def _complete_item(self, params: Message, item: Message) -> None:
        call_id, thread_id = self._call_id_prefixes[params["turnId"]] + item["id"], params["threadId"]
        if item["type"] == "userMessage":
            self.is_prompt_echoed = True
        elif item["type"] == "contextCompaction":
            self._reporter.record_compaction()
        elif item["type"] == "agentMessage":
            self._reporter.record_message(item["text"], parent=self._parents.get(thread_id))
            if thread_id == self._thread_id and item["phase"] != "commentary" and not item["delivery"]:
                self.answer = item["text"]
                # Where the provider marks no phase, a message is progress if another response follows its own.
                self._answer_ttl_responses = math.inf if item["phase"] else 1
        elif _parse_call(item):
            self._open_calls.pop(call_id, None)
            status, result = _parse_call_result(item)
            is_canceled = self.completion and status == "failure"
            self._reporter.record_result(call_id, "canceled" if is_canceled else status, result)
            subagents = _list_assigned_threads(item)
            self._parents.update(dict.fromkeys(subagents, call_id))
            if item.get("tool") == "spawnAgent" or item.get("kind") == "started":
                self.active_subagents.update(subagents)


def _parse_call(item: Message) -> tuple[str, Message] | None:
    """Returns the tool name and the arguments, or None if `item` is not a tool call."""
    match item["type"]:
        case "commandExecution":
            return _parse_shell_call(item)
        case "fileChange":
            return "apply_patch", {"changes": item["changes"]}
        case "imageView":
            return "view_image", {"path": item["path"]}
        case "collabAgentToolCall":
            return to_snake(item["tool"]), {"prompt": item["prompt"]} if item["prompt"] else {}
        case "subAgentActivity" if item["kind"] in _ACTIVITY_TOOLS:
            return _ACTIVITY_TOOLS[item["kind"]], {"agent": item["agentPath"]}
    return None


def _parse_shell_call(source: Message) -> tuple[str, Message]:
    return "shell", {"command": source["command"], "cwd": source["cwd"]}


def _parse_call_result(item: Message) -> tuple[CallStatus, str | TruncatedText]:
    status = _STATUSES.get(item.get("status", "completed"), "failure")
    match item["type"]:
        case "commandExecution":
            output, exit_code = parse_codex_output(item["aggregatedOutput"] or ""), item["exitCode"]
            return status, output + ("\n" if output else "") + f"Exit code {exit_code}." if exit_code else output
        case "collabAgentToolCall":
            return status, "\n".join(state["message"] or state["status"] for state in item["agentsStates"].values())
    return status, ""


def _list_assigned_threads(item: Message) -> list[str]:
    """Returns the thread ids of the subagents to which the call `item` assigned work."""
    if item.get("kind") in ("started", "interacted"):
        return [item["agentThreadId"]]
    return list(item["receiverThreadIds"]) if item.get("tool") in ("spawnAgent", "sendInput") else []
