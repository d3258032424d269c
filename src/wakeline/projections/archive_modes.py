"""Renders an archive as JSON of bounded length, in `summary`, `tool_calls` or `detail` mode."""

from typing import Any

import msgspec

from wakeline.core.archive import Archive, ArchivedCall, ArchivedStep
from wakeline.core.limits import MAX_PROJECTION_CHARS
from wakeline.core.payload import Payload
from wakeline.core.time import format_rfc3339, to_datetime
from wakeline.projections.archive import summarize_steps
from wakeline.projections.events import format_compact, list_marks
from wakeline.redaction.truncation import truncate_text

Json = dict[str, Any]

# With these limits, the header and one step fit even if JSON escapes every character as \uXXXX.
_MAX_PROMPT_CHARS = 600
_MAX_NODE_PATH_CHARS = 200
_MIN_PAYLOAD_CHARS = 60
_MIN_CALL_CHARS = 80


def render_archive(
    archive: Archive, mode: str | None, from_step: int = 1, max_chars: int = MAX_PROJECTION_CHARS
) -> str:
    """Returns JSON text of at most `max_chars` characters, with the steps that fit from `from_step` (1-based).

    An unknown `mode` means `summary`. `next_step` in the result names the first step that was omitted.
    """
    mode = mode if mode in ("tool_calls", "detail") else "summary"
    body = _dump_header(archive, mode)
    if mode == "summary":
        return format_compact(body)
    if mode == "detail" and from_step <= 1:
        body |= _dump_payload("prompt", archive.prompt, _MAX_PROMPT_CHARS)

    steps: list[Json] = []
    remaining_chars = max_chars - len(format_compact(body | {"steps": [], "next_step": 10**9}))
    for step in archive.steps[max(from_step, 1) - 1 :]:
        # These limits truncate only what could not fit anyway, and avoid encoding a huge step.
        fields = _dump_step(step, mode, max_chars, max_chars // _MIN_CALL_CHARS)
        if len(format_compact(fields)) >= remaining_chars:
            body["truncated"] = True
            if steps:
                body["next_step"] = step.sequence
                break
            fields = _truncate_step(step, mode, remaining_chars)
        steps.append(fields)
        remaining_chars -= len(format_compact(fields)) + 1
    return format_compact(body | {"steps": steps})


def dump_full_archive(archive: Archive) -> Json:
    """Returns the `detail` mode without a length limit, for an export."""
    steps = [_dump_step(step, "detail") for step in archive.steps]
    return _dump_header(archive, "detail") | _dump_payload("prompt", archive.prompt, None) | {"steps": steps}


def _dump_header(archive: Archive, mode: str) -> Json:
    summary = summarize_steps(archive.steps)
    return {
        "archive_ref": archive.ref,
        "mode": mode,
        "policy": msgspec.structs.asdict(archive.policy) | {"expires_at": _format_time(archive.policy.expires_at)},
        "trace_id": archive.trace_id,
        "node_id": archive.node and truncate_text(archive.node, _MAX_NODE_PATH_CHARS),
        "terminal_status": archive.terminal_status,
        "error_code": archive.error_code,
        "step_count": summary.steps,
        "tool_call_count": summary.tool_calls,
        "tool_names": summary.tool_names,
        "statuses": summary.statuses,
        "usage": msgspec.structs.asdict(summary.usage),
        "truncated": False,
        "next_step": None,
    }


def _truncate_step(step: ArchivedStep, mode: str, remaining_chars: int) -> Json:
    """Fits `step` in `remaining_chars` by truncating its payloads, and only then by omitting calls."""
    payload_chars, max_calls = remaining_chars, min(len(step.tool_calls), remaining_chars // _MIN_CALL_CHARS)
    while True:
        fields = _dump_step(step, mode, payload_chars, max_calls)
        if len(format_compact(fields)) < remaining_chars or (not max_calls and payload_chars <= _MIN_PAYLOAD_CHARS):
            return fields
        if payload_chars > _MIN_PAYLOAD_CHARS:
            payload_chars = max(payload_chars * 3 // 4, _MIN_PAYLOAD_CHARS)
        else:
            max_calls = max_calls * 7 // 8


def _dump_step(step: ArchivedStep, mode: str, payload_chars: int | None = None, max_calls: int | None = None) -> Json:
    fields: Json = {
        "sequence": step.sequence,
        "iteration": step.iteration,
        "timestamp": _format_time(step.timestamp),
        "action": "tool_calls" if step.tool_calls else "respond",
        "tool_calls": [_dump_call(call, mode, payload_chars) for call in step.tool_calls[:max_calls]],
        "replay_blocked": step.replay_blocked,
    }
    if omitted_count := len(step.tool_calls) - len(fields["tool_calls"]):
        fields["omitted_calls"] = omitted_count
    return fields | _dump_payload("text", step.text, payload_chars) if mode == "detail" else fields


def _dump_call(call: ArchivedCall, mode: str, payload_chars: int | None) -> Json:
    fields: Json = {
        "call_id": truncate_text(call.call_id, payload_chars) if payload_chars else call.call_id,
        "tool_name": truncate_text(call.tool_name, payload_chars) if payload_chars else call.tool_name,
        "status": call.status,
        "duration_ms": call.duration_ms,
        **_dump_payload("arguments", call.arguments, payload_chars),
    }
    if mode == "detail":
        fields |= _dump_payload("result", call.result, payload_chars)
        if call.further_results:
            fields["further_results"] = [
                _dump_payload("result", result, payload_chars) for result in call.further_results
            ]
    return fields


def _dump_payload(name: str, payload: Payload | None, payload_chars: int | None) -> Json:
    """Returns the field `name`, and the original size and the marks if its value is not exact."""
    if payload is None:
        return {name: None}
    if payload_chars is not None and len(text := format_compact(payload.value)) > payload_chars:
        payload = msgspec.structs.replace(payload, value=truncate_text(text, payload_chars), cut=True)
    if payload.is_exact:
        return {name: payload.value}
    return {name: payload.value, f"{name}_bytes": payload.size, f"{name}_marks": list_marks(payload)}


def _format_time(timestamp: int) -> str:
    return format_rfc3339(to_datetime(timestamp))
