"""Reads Codex rollouts, in the format with completed items and in the earlier one with a separate type per event."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from wakeline.api_models.imports import ImportedCall, ImportedTurn
from wakeline.ingest.transcripts.codex_turn import TurnBuilder, list_subagent_threads, parse_completed_call
from wakeline.ingest.transcripts.source import (
    Record,
    SourceFile,
    format_content,
    is_superseded,
    strip_compression_suffix,
)
from wakeline.ingest.transcripts.turns import INTERRUPTED, build_provider_error_end, build_turn_id, find_parent_call

_UUID_CHARS = 36
_CALL_TYPES = ("function_call", "custom_tool_call", "local_shell_call", "web_search_call", "tool_search_call")
_OUTPUT_TYPES = ("function_call_output", "custom_tool_call_output", "tool_search_output")
# Settings, injected context, reasoning, and duplicates of other records.
_IGNORED_TYPES = {
    *("world_state", "compacted", "inter_agent_communication_metadata", "thread_settings_applied", "ghost_snapshot"),
    *("additional_tools", "reasoning", "compaction", "agent_reasoning", "agent_reasoning_raw_content", "turn_diff"),
    *("context_compacted", "thread_name_updated", "thread_rolled_back", "item_started", "plan_update"),
    *("Reasoning", "ContextCompaction", "SubAgentActivity", "HookPrompt"),
}


def is_rollout(record: Record) -> bool:
    return record.get("type") in ("session_meta", "event_msg", "response_item") and "payload" in record


def is_subagent_file(first_record: Record) -> bool:
    match first_record["payload"]:
        case {"source": {"subagent": {"thread_spawn": _}}}:
            return True
    return False


def read_turns(source: SourceFile, records: Iterable[Record]) -> list[ImportedTurn]:
    return _RolloutReader(source).read_turns(records, ancestors=(), known_ids=set())


class _DuplicateFilter:
    """Detects lines that were written twice.

    A fork writes its history with one timestamp, so equal records with the current timestamp count as duplicates only
    if they are adjacent.
    """

    def __init__(self) -> None:
        self._earlier_hashes: set[int] = set()
        self._timestamp: Any = None
        self._current_hashes: list[int] = []

    def is_new(self, record: Record) -> bool:
        if record.get("timestamp") != self._timestamp:
            self._earlier_hashes.update(self._current_hashes)
            self._timestamp, self._current_hashes = record.get("timestamp"), []
        digest = hash(repr(record))
        self._current_hashes.append(digest)
        return digest not in self._earlier_hashes and self._current_hashes[-2:-1] != [digest]


class _RolloutReader:
    def __init__(self, source: SourceFile) -> None:
        self._source = source
        self._metadata: Record = {}
        self._model: str | None = None
        self._builders: dict[str, TurnBuilder] = {}
        self._turn_counts_by_time: Counter[str] = Counter()
        self._current_builder: TurnBuilder | None = None
        self._has_turn_markers = self._has_usage_records = False
        self._total_usage: Any = None
        self._duplicates = _DuplicateFilter()
        self._calls_by_thread: defaultdict[str, list[ImportedCall]] = defaultdict(list)

    def read_turns(
        self, records: Iterable[Record], ancestors: tuple[str, ...], known_ids: set[str]
    ) -> list[ImportedTurn]:
        """Returns the turns that are not in `known_ids`, and adds them to it. A subagent may copy its parent's turns.

        `ancestors` holds the thread ids of the enclosing agents.
        """
        for record in records:
            with self._source.skip_if_malformed():
                if self._duplicates.is_new(record):
                    self._read_record(record)
        new_builders = [builder for turn_id, builder in self._builders.items() if turn_id not in known_ids]
        known_ids |= set(self._builders)
        for builder in new_builders:
            if not self._has_turn_markers and builder.answer and not builder.turn.end:
                builder.complete_turn(None)
        ancestors = (*ancestors, str(self._metadata.get("id")))
        new_call_ids = {id(call) for builder in new_builders for step in builder.turn.steps for call in step.calls}
        for thread, thread_calls in self._calls_by_thread.items():
            if thread not in ancestors and (calls := [call for call in thread_calls if id(call) in new_call_ids]):
                self._attach_subagent(thread, calls, ancestors, known_ids)
        return [builder.turn for builder in new_builders if builder.turn.prompt or builder.turn.steps]

    def _attach_subagent(
        self, thread: str, calls: list[ImportedCall], ancestors: tuple[str, ...], known_ids: set[str]
    ) -> None:
        if child := self._source.open_subagent(self._find_rollouts().get(thread[-_UUID_CHARS:]), len(ancestors)):
            for turn in _RolloutReader(child).read_turns(child.read_records(), ancestors, known_ids):
                find_parent_call(calls, turn).steps.extend(turn.steps)

    def _find_rollouts(self) -> dict[str, Path]:
        """Returns the rollout files by thread id. A subagent's file is in the directory of the day when it started."""
        path, cache = self._source.path.absolute(), self._source.import_state.rollout_paths
        root = next((parent for parent in path.parents[:4] if parent.name == "sessions"), None)
        if (directory := root or path.parent) not in cache:
            files = directory.glob("**/rollout-*.jsonl*" if root else "rollout-*.jsonl*")
            cache[directory] = {
                uncompressed.stem[-_UUID_CHARS:]: file
                for file in files
                if (uncompressed := strip_compression_suffix(file)).suffix == ".jsonl" and not is_superseded(file)
            }
        return cache[directory]

    def _read_record(self, record: Record) -> None:
        kind, payload = record["type"], record.get("payload", {})
        match kind, payload:
            case "session_meta", {"id": str()}:
                self._metadata = self._metadata or payload
            case "turn_context", dict():
                self._model = payload.get("model")
                if self._current_builder and not self._current_builder.turn.end:
                    self._current_builder.turn.model = self._model
            case "token_usage_record", _:
                self._has_usage_records = True
                self._get_or_start_turn(record).add_usage(payload["usage"])
            case "response_item", _:
                self._read_response_item(record, payload)
            case "event_msg", _:
                self._read_event(record, payload)
            case _:
                self._skip_type(kind)

    def _read_response_item(self, record: Record, item: Record) -> None:
        kind = item["type"]
        if kind in _CALL_TYPES:
            self._get_or_start_turn(record).add_call(item)
        elif kind in _OUTPUT_TYPES:
            self._get_or_start_turn(record).add_call_output(item)
        elif kind == "message" and item["role"] == "assistant":
            self._get_or_start_turn(record).add_agent_message(_join_parts(item["content"]), item.get("phase"), kind)
        elif kind not in ("message", "agent_message"):
            # User messages in the model's input contain injected context. The prompt has a separate event.
            self._skip_type(kind)

    def _read_event(self, record: Record, event: Record) -> None:
        item = event["item"] if event["type"] == "item_completed" else event
        match kind := item["type"]:
            case "task_started" | "turn_started":
                self._has_turn_markers = True
                self._start_turn(record)
            case "user_message" | "UserMessage":
                if not self._has_turn_markers and "turn_id" not in event:
                    self._start_turn(record)
                text = format_content(item.get("message") or item.get("content"))
                self._get_or_start_turn(record).add_user_message(text, kind)
            case "agent_message" | "AgentMessage":
                text = _join_parts(item.get("message") or item.get("content"))
                self._get_or_start_turn(record).add_agent_message(text, item.get("phase"), kind)
            case "token_count":
                # This event is repeated, unchanged, with every update of the rate limits.
                if (info := item.get("info")) and not self._has_usage_records:
                    previous_total, self._total_usage = self._total_usage, info["total_token_usage"]
                    if previous_total != self._total_usage:
                        self._get_or_start_turn(record).add_usage(info["last_token_usage"])
            case "task_complete" | "turn_complete" if error := item.get("error"):
                self._get_or_start_turn(record).turn.end = build_provider_error_end(error["message"])
            case "task_complete" | "turn_complete":
                self._get_or_start_turn(record).complete_turn(item.get("last_agent_message"))
            case "turn_aborted":
                self._get_or_start_turn(record).turn.end = INTERRUPTED
            case _:
                self._read_completed_call(record, item)

    def _read_completed_call(self, record: Record, item: Record) -> None:
        call_id = item.get("call_id") or item.get("id") or ""
        completed, threads = parse_completed_call(item), list_subagent_threads(item)
        if completed and completed.name == "web_search":
            self._get_or_start_turn(record).add_web_search(call_id, completed.arguments, item["type"])
        elif completed:
            started_at = record["payload"].get("started_at_ms")
            self._get_or_start_turn(record).add_completed_call(call_id, completed, started_at)
        elif not (item["type"].endswith("_begin") or item["type"].startswith("collab_")):
            self._skip_type(item["type"])
        for thread in threads:
            self._calls_by_thread[thread].append(self._get_or_start_turn(record).calls[call_id])

    def _start_turn(self, record: Record) -> TurnBuilder:
        at, conversation = record["timestamp"], self._metadata.get("id")
        # Turns without an id may also share a timestamp, as in the history that a fork writes.
        fallback_id = f"{at}/{self._turn_counts_by_time[at]}"
        turn_id = build_turn_id(conversation, record["payload"].get("turn_id") or fallback_id)
        self._turn_counts_by_time[at] += 1
        if turn_id not in self._builders:
            fields: Record = {"conversation_id": conversation, "provider": self._metadata.get("model_provider")}
            turn = ImportedTurn(source="codex", id=turn_id, model=self._model, started_at=at, finished_at=at, **fields)
            self._builders[turn_id] = TurnBuilder(turn)
        self._current_builder = self._builders[turn_id]
        return self._current_builder

    def _get_or_start_turn(self, record: Record) -> TurnBuilder:
        """Returns the turn that `record` names (a late item follows the next turn's start), or else the current one."""
        conversation, turn_id = self._metadata.get("id"), record["payload"].get("turn_id")
        builder = self._builders.get(build_turn_id(conversation, turn_id)) if turn_id else self._current_builder
        builder = builder or self._start_turn(record)
        builder.turn.finished_at = record["timestamp"]
        return builder

    def _skip_type(self, kind: str) -> None:
        if kind not in _IGNORED_TYPES:
            self._source.record_unknown_type(kind)


def _join_parts(content: Any) -> str:
    return "".join(format_content([part]) for part in content) if isinstance(content, list) else format_content(content)
