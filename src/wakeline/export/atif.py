"""Renders the redacted events of one turn as an ATIF trajectory."""

from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from wakeline.api_models.imports import ATIF_EXTRA_KEY, OBSERVATION_MESSAGE, UNFINISHED_TURN_CODE
from wakeline.core import events as e
from wakeline.core.concurrency import iterate_cooperatively
from wakeline.core.errors import ConflictError, GoneError
from wakeline.core.events import StoredEvent, Usage
from wakeline.core.time import format_rfc3339, to_datetime
from wakeline.projections.events import format_payload
from wakeline.projections.export import ExecutionExport

Record = dict[str, Any]

_SCHEMA_VERSION = "ATIF-v1.7"


async def render_atif(export: ExecutionExport) -> bytes:
    """Returns the trajectory's JSON. Raises `ConflictError` if it is not a turn, or `GoneError` if it has no events."""
    inspection = export.inspection
    if inspection.kind not in ("turn", "import"):
        message = f"{inspection.execution_id} has kind {inspection.kind}, but ATIF needs a turn. Export it as json."
        raise ConflictError("not_a_turn", message)
    if not export.events:
        message = f"The trace of {inspection.execution_id} is {inspection.trace_status}. Export the rest as json."
        raise GoneError(f"trace_{inspection.trace_status}", message)
    agent = {"name": "wakeline", "version": version("wakeline"), "model_name": inspection.model}
    events = [stored_event for stored_event in export.events if not stored_event.late]
    builder = _TrajectoryBuilder(export.answer_seqs)
    async for stored_event in iterate_cooperatively(events):
        builder.add_event(stored_event)
    shared_fields = {"session_id": inspection.conversation_id, "agent": agent}
    document = builder.build_trajectory(None, shared_fields, inspection.trace_id)
    totals = _dump_token_counts(builder.total_usage)
    document["final_metrics"] = {f"total_{name}": count for name, count in totals.items()}
    finished_at = format_rfc3339(inspection.finished_at or to_datetime(events[-1].at))
    document |= _build_extra(provider=inspection.provider, finished_at=finished_at, **_dump_end(events[-1].event))
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


class _TrajectoryBuilder:
    """Collects the steps of the main agent (parent None), and of each subagent by the key of its parent call."""

    def __init__(self, answer_seqs: Sequence[int]) -> None:
        self.total_usage = Usage()
        self._steps: defaultdict[str | None, dict[int, Record]] = defaultdict(dict)
        self._usage: defaultdict[int, Usage] = defaultdict(Usage)
        self._parents: dict[int, str | None] = {}
        self._results: dict[str, Record] = {}
        self._call_keys_by_parent: defaultdict[str | None, list[str]] = defaultdict(list)
        self._latest_step: Record = {}
        self._answer_seqs = answer_seqs

    def add_event(self, stored_event: StoredEvent) -> None:
        self._update_steps(stored_event.event, format_rfc3339(to_datetime(stored_event.at)))
        if stored_event.seq in self._answer_seqs:
            self._latest_step |= _build_extra(answer=True)

    def build_trajectory(self, parent: str | None, shared_fields: Record, trajectory_id: str) -> Record:
        steps = [{"step_id": number, **step} for number, step in enumerate(self._steps[parent].values(), 1)]
        document = {"schema_version": _SCHEMA_VERSION, "trajectory_id": trajectory_id, **shared_fields, "steps": steps}
        for key in filter(self._steps.__contains__, self._call_keys_by_parent[parent]):
            child_id = f"{trajectory_id}/{key}"
            self._results[key]["subagent_trajectory_ref"] = [{"trajectory_id": child_id}]
            document.setdefault("subagent_trajectories", []).append(self.build_trajectory(key, shared_fields, child_id))
        return document

    def _update_steps(self, event: e.Event, at: str) -> None:
        match event:
            case e.ExecutionRequested():
                self._steps[None][-1] = {"timestamp": at, "source": "user", "message": format_payload(event.input)}
            case e.ModelResponded():
                step = self._get_or_create_step(event, at)
                usage = self._usage[event.iteration] = self._usage[event.iteration] + event.usage
                self.total_usage += event.usage
                extra = {"cache_creation_input_tokens": usage.cache_write_tokens}
                step["message"] = format_payload(event.text) or step["message"]
                step["metrics"] = {**_dump_token_counts(usage), "extra": extra}
            case e.ToolCalled():
                step = self._get_or_create_step(event, at)
                result = {"source_call_id": event.call_id, **_build_extra(status="unknown")}
                step.setdefault("tool_calls", []).append(_dump_call(event, at))
                _add_observation(step, result)
                self._results[event.key] = result
                self._call_keys_by_parent[event.parent].append(event.key)
            case e.ToolFinished() if event.key in self._results:
                extra = _build_extra(status=event.status, finished_at=at)
                self._results[event.key].update(content=format_payload(event.result), **extra)
            case e.LogMessage() if event.message == OBSERVATION_MESSAGE:
                _add_observation(self._latest_step, {"content": format_payload(event.detail)})

    def _get_or_create_step(self, event: e.ModelResponded | e.ToolCalled, at: str) -> Record:
        empty_step = {"timestamp": at, "source": "agent", "message": ""}
        # An external agent reports usage without a parent, so a step belongs to the parent of its first event.
        parent = self._parents.setdefault(event.iteration, event.parent)
        self._latest_step = self._steps[parent].setdefault(event.iteration, empty_step)
        return self._latest_step


def _dump_call(event: e.ToolCalled, at: str) -> Record:
    """Wraps truncated, withheld or malformed arguments as `{"value": ...}`, since ATIF requires an object."""
    payload = event.arguments
    wrapped = not isinstance(payload.value, dict)
    arguments = {"value": format_payload(payload) if payload.withheld else payload.value} if wrapped else payload.value
    extra = _build_extra(started_at=at, wrapped=wrapped)
    return {"tool_call_id": event.call_id, "function_name": event.name, "arguments": arguments, **extra}


def _add_observation(step: Record, result: Record) -> None:
    step.setdefault("observation", {"results": []})["results"].append(result)


def _dump_end(event: e.Event) -> Record:
    if isinstance(event, e.ExecutionEnded) and event.error_code != UNFINISHED_TURN_CODE:
        return {"status": event.status, "error_code": event.error_code, "error": format_payload(event.error)}
    return {}


def _dump_token_counts(usage: Usage) -> dict[str, int]:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "cached_tokens": usage.cache_read_tokens,
    }


def _build_extra(**fields: Any) -> Record:
    return {"extra": {ATIF_EXTRA_KEY: fields}}
