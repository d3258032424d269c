"""Reads ATIF trajectories of any version 1.x. Each user message that the agent responds to starts a turn."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from wakeline.api_models.imports import (
    ATIF_EXTRA_KEY,
    ImportedCall,
    ImportedEnd,
    ImportedStep,
    ImportedTurn,
    ImportedUsage,
)
from wakeline.ingest.transcripts.source import MAX_SUBAGENT_DEPTH, Record, SourceFile, format_content
from wakeline.ingest.transcripts.turns import add_prompt, build_answer_end, finish_call

CONTINUATION_KEY = "continued_trajectory_ref"

# The tools that some agents call to end their turn.
_FINISH_TOOLS = {"finish", "submit", "final_answer", "mark_task_complete", "task_complete", "attempt_completion"}
# How Terminus 2 marked a compaction before ATIF had `context_management`.
_COMPACTION_MESSAGE = "Performed context summarization"


def is_trajectory(record: Record) -> bool:
    return str(record.get("schema_version")).startswith("ATIF-v1")


def get_continuation_path(path: Path, document: Record) -> Path | None:
    """Returns the file in which `document`, read from `path`, is continued. It may not exist."""
    reference = document.get(CONTINUATION_KEY)
    return path.parent / reference if reference and isinstance(reference, str) else None


def read_turns(source: SourceFile, records: Iterable[Record]) -> Iterator[ImportedTurn]:
    modified_at = datetime.fromtimestamp(source.path.stat().st_mtime, UTC)
    for document in records:
        with source.skip_if_malformed("a trajectory"):
            yield from _TrajectoryReader(source, document, modified_at, depth=0).read_turns()


class _TrajectoryReader:
    """Reads one document and its continuations.

    Timestamps are optional. A step without one gets the previous one, or else the document's first, or else
    `default_time`.
    """

    def __init__(self, source: SourceFile, document: Record, default_time: Any, depth: int) -> None:
        self._source, self._document, self._depth = source, document, depth
        timestamps = (step["timestamp"] for step in document["steps"] if "timestamp" in _drop_nulls(step))
        self._time = next(timestamps, default_time)
        self._subagents_by_id: dict[str | None, Record] = {}
        self._turns: list[ImportedTurn] = []
        # Whether the last turn holds only a prompt that was copied from another trajectory.
        self._is_copied_prompt = False
        # Whether the context was replaced since the last step of the agent or the user.
        self._was_compacted = False

    def read_turns(self) -> list[ImportedTurn]:
        self._read_steps(is_continuation=False)
        visited = {self._source.path.resolve()}
        while path := get_continuation_path(self._source.path, self._document):
            self._was_compacted = True
            if not self._open_continuation(path, visited):
                break
            self._read_steps(is_continuation=True)
        turns = self._turns
        if turns and self._was_compacted and (path or len(visited) > 1):
            # The run continued, so the message before the split is not its answer.
            turns[-1].end = None
        elif turns and (extra := _get_wakeline_extra(self._document)):
            with self._source.skip_if_malformed("an end"):
                _restore_end(turns[-1], extra, self._document["steps"])
        return turns[:-1] if self._is_copied_prompt else turns

    def _open_continuation(self, path: Path, visited: set[Path]) -> bool:
        """Makes the trajectory at `path` the current document. Returns False, with a reason recorded, if it cannot."""
        source = self._source.open_reference(path, "a continuation whose file is missing")
        if source is None:
            return False
        document = {} if path.resolve() in visited else next(source.read_records(), {})
        if not (is_trajectory(document) and isinstance(document.get("steps"), list)):
            self._source.record_skip("a continuation that is not a further ATIF trajectory")
            return False
        visited.add(path.resolve())
        self._source, self._document = source, document
        return True

    def _read_steps(self, *, is_continuation: bool) -> None:
        subagents = self._document.get("subagent_trajectories") or ()
        self._subagents_by_id = {subagent["trajectory_id"]: subagent for subagent in subagents}
        for number, record in enumerate(self._document["steps"], 1):
            with self._source.skip_if_malformed("a step"):
                step = _drop_nulls(record)
                if not (is_continuation and step.get("is_copied_context")):
                    self._read_step(number, step)

    def _read_step(self, number: int, step: Record) -> None:
        self._time = step.get("timestamp", self._time)
        if step["source"] == "user":
            self._read_user_step(number, step)
        elif step["source"] == "system":
            self._was_compacted = self._was_compacted or _is_compaction(step)
        elif step["source"] != "agent":
            self._source.record_unknown_type(step["source"])
        elif not step.get("is_copied_context"):
            self._turns = self._turns or [self._create_turn(number, step)]
            self._is_copied_prompt = self._was_compacted = False
            self._read_agent_step(self._turns[-1], step)

    def _read_user_step(self, number: int, step: Record) -> None:
        turns, text = self._turns, format_content(step["message"])
        if self._was_compacted and turns and turns[-1].steps and turns[-1].end is None:
            # After a compaction in the middle of a turn, the harness sends its summary in the user's role.
            turns[-1].steps[-1].observations.append(text)
            return
        # Copied context is another trajectory's work. Only its last prompt applies to this one.
        if self._is_copied_prompt:
            turns.pop()
        if self._is_copied_prompt or not turns or turns[-1].steps:
            turns.append(self._create_turn(number, step))
        add_prompt(turns[-1], text)
        self._is_copied_prompt, self._was_compacted = bool(step.get("is_copied_context")), False

    def _create_turn(self, number: int, step: Record) -> ImportedTurn:
        document = self._document
        ids = [document.get("session_id"), document.get("trajectory_id")]
        agent = document.get("agent") or {}
        # Producers reuse or omit ids. If turns share all of these values too, the server stores each that differs.
        identity = [ids, agent.get("name"), agent.get("model_name"), number, step.get("timestamp"), step.get("message")]
        return ImportedTurn(
            source="atif",
            id=hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest(),
            conversation_id=ids[0] or ids[1],
            model=agent.get("model_name"),
            started_at=self._time,
            finished_at=self._time,
        )

    def _read_agent_step(self, turn: ImportedTurn, record: Record) -> None:
        text, usage = format_content(record.get("message")), _parse_usage(record.get("metrics") or {})
        step = ImportedStep(at=self._time, text=text, usage=usage)
        step.calls.extend(self._build_call(call) for call in record.get("tool_calls", ()))
        turn.steps.append(step)
        turn.model, turn.finished_at = record.get("model_name", turn.model), step.at
        is_final = not step.calls or step.calls[-1].name in _FINISH_TOOLS
        finish_message = _drop_nulls(step.calls[-1].arguments).get("message") if step.calls else None
        turn.end = build_answer_end(step.text or format_content(finish_message)) if is_final else None
        for result in record.get("observation", {}).get("results", ()):
            self._read_result(step, _drop_nulls(result))

    def _build_call(self, record: Record) -> ImportedCall:
        extra = _get_wakeline_extra(record)
        return ImportedCall(
            id=record["tool_call_id"],
            name=record["function_name"],
            arguments=record["arguments"]["value"] if extra.get("wrapped") else record.get("arguments") or {},
            started_at=extra.get("started_at", self._time),
        )

    def _read_result(self, step: ImportedStep, result: Record) -> None:
        """Adds `result` to the call that it names, or to the first call without a result if it names none."""
        text, call_id = format_content(result.get("content")), result.get("source_call_id")
        extra = _get_wakeline_extra(result)
        call = next((call for call in step.calls if call.finished_at is None and call_id in (None, call.id)), None)
        if call:
            failed = (result.get("extra") or {}).get("is_error")
            status = extra.get("status", "failure" if failed else "success")
            finish_call(call, extra.get("finished_at", call.started_at), status, text)
        elif text:
            step.observations.append(text)
        for reference in result.get("subagent_trajectory_ref", ()):
            embedded = self._subagents_by_id.pop(reference.get("trajectory_id"), None)
            if call and embedded and self._depth < MAX_SUBAGENT_DEPTH:
                turns = _TrajectoryReader(self._source, embedded, self._time, self._depth + 1).read_turns()
                call.steps.extend(subagent_step for turn in turns for subagent_step in turn.steps)
            else:
                self._source.record_skip("a subagent that is not embedded under a call")


def _drop_nulls(record: Any) -> Record:
    """Returns `record` without null values, which producers write for omitted fields."""
    return {name: value for name, value in record.items() if value is not None} if isinstance(record, dict) else {}


def _is_compaction(step: Record) -> bool:
    message = format_content(step.get("message"))
    return "context_management" in step.get("extra", ()) or message.startswith(_COMPACTION_MESSAGE)


def _get_wakeline_extra(record: Record) -> Record:
    return _drop_nulls((record.get("extra") or {}).get(ATIF_EXTRA_KEY))


def _parse_usage(metrics: Record) -> ImportedUsage:
    return ImportedUsage(
        input_tokens=metrics.get("prompt_tokens") or 0,
        output_tokens=metrics.get("completion_tokens") or 0,
        cache_read_tokens=metrics.get("cached_tokens") or 0,
        cache_write_tokens=(metrics.get("extra") or {}).get("cache_creation_input_tokens") or 0,
    )


def _restore_end(turn: ImportedTurn, extra: Record, steps: list[Record]) -> None:
    """Sets the end of `turn` from the `extra` fields that Wakeline's own export writes."""
    turn.provider, turn.finished_at = extra.get("provider"), extra["finished_at"]
    if (status := extra.get("status")) == "completed":
        answer = "".join(step["message"] for step in steps if _get_wakeline_extra(step).get("answer"))
        turn.end = build_answer_end(answer)
    else:
        turn.end = status and ImportedEnd(status=status, error_code=extra["error_code"], text=extra["error"])
