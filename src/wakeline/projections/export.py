"""Renders an execution's redacted record as one JSON or Markdown document, which is readable without the server."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from wakeline.api_models.executions import ExecutionInspection
from wakeline.core.archive import Archive
from wakeline.core.events import ModelResponded, StoredEvent
from wakeline.core.payload import Payload
from wakeline.core.time import format_duration, format_rfc3339
from wakeline.projections.archive_modes import dump_full_archive
from wakeline.projections.events import format_payload
from wakeline.projections.executions import build_trace_event
from wakeline.projections.rows import EventPairs

EXPORT_FORMAT = "wakeline.export.v1"


class ExecutionExport(Struct, frozen=True):
    """The data of an export. `unavailable_archives` maps the ref of each unreadable archive to an error code."""

    inspection: ExecutionInspection
    events: Sequence[StoredEvent]
    pairs: EventPairs
    archives: Sequence[Archive]
    unavailable_archives: dict[str, str]
    answer_seqs: Sequence[int]


def find_answer_seqs(events: Sequence[StoredEvent], answer: object) -> list[int]:
    """Returns the seqs of the model responses that make up a turn's `answer`.

    They are the last consecutive responses whose texts concatenate to `answer`, or else the last response alone.
    """
    responses = [
        (stored.seq, format_payload(stored.event.text))
        for stored in events
        if isinstance(stored.event, ModelResponded) and stored.event.text and not (stored.event.parent or stored.late)
    ]
    if not isinstance(answer, str):
        return []
    for last in reversed(range(len(responses))):
        first, unmatched_chars = last + 1, len(answer)
        while first and unmatched_chars and answer.endswith(responses[first - 1][1], 0, unmatched_chars):
            first, unmatched_chars = first - 1, unmatched_chars - len(responses[first - 1][1])
        if not unmatched_chars:
            return [seq for seq, _ in responses[first : last + 1]]
    return [seq for seq, _ in responses[-1:]]


def render_json(export: ExecutionExport) -> Iterator[bytes]:
    """Yields the JSON document lazily, in small chunks."""
    # An open approval's arguments are not redacted, and an error message is stored under every redaction mode, so
    # neither is exported.
    execution = export.inspection.model_dump(mode="json", exclude={"approvals": True, "error": {"message"}})
    arrays: dict[str, Iterable[object]] = {
        "rows": (row.model_dump(mode="json") for rows in export.pairs for row in rows),
        "events": (build_trace_event(stored_event).model_dump(mode="json") for stored_event in export.events),
        "archives": map(dump_full_archive, export.archives),
    }
    yield b'{\n  "format": %b,' % _encode_indented(EXPORT_FORMAT, 1)
    yield b'\n  "execution": %b,' % _encode_indented(execution, 1)
    for name, items in arrays.items():
        yield b'\n  "%b": [' % name.encode()
        for index, item in enumerate(items):
            yield b"%b\n    %b" % (b"," if index else b"", _encode_indented(item, 2))
        yield b"\n  ],"
    yield b'\n  "unavailableArchives": %b\n}\n' % _encode_indented(export.unavailable_archives, 1)


def render_markdown(export: ExecutionExport) -> Iterator[bytes]:
    for index, block in enumerate(_build_markdown_blocks(export)):
        yield b"%b%b\n" % (b"\n" if index else b"", block.encode())


def _encode_indented(value: object, depth: int) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)).replace(b"\n", b"\n" + b"  " * depth)


def _build_markdown_blocks(export: ExecutionExport) -> Iterator[str]:
    inspection = export.inspection
    properties: dict[str, Any] = {
        "Status": inspection.status,
        "Error": inspection.error and inspection.error.code,
        "Owner": inspection.owner,
        "Model": " ".join(filter(None, [inspection.provider, inspection.model])),
        "Accepted": format_rfc3339(inspection.created_at),
        "Finished": inspection.finished_at and format_rfc3339(inspection.finished_at),
        "Execution": inspection.execution_id,
        "Run": inspection.run_id,
        "Session": inspection.session_id,
        "Conversation": inspection.conversation_id,
        "Thread": inspection.thread_id,
        "Policy": f"{inspection.policy.redaction}, {inspection.policy.retention}, version {inspection.policy.version}",
        "Trace": inspection.trace_status,
    }
    yield f"# Execution {_format_code_span(inspection.trace_id)}"
    yield "\n".join(f"- {name}: {_format_code_span(value)}" for name, value in properties.items() if value)

    yield "## Trace"
    if not export.events:
        yield f"The trace is {inspection.trace_status}."
    for row in (row for rows in export.pairs for row in rows):
        duration = None if row.duration_ms is None else format_duration(row.duration_ms)
        yield f"### {row.kind.capitalize()} {_format_code_span(row.title)}"
        node = row.node_id and _format_code_span(row.node_id)
        yield " · ".join(filter(None, [format_rfc3339(row.started_at), node, row.status, duration, *row.marks]))
        attributes = format_payload(Payload(row.attributes)) if row.attributes else None
        yield from (_format_code_block(text) for text in (row.input, row.body, attributes) if text)

    for archive in export.archives:
        yield f"## Archive {_format_code_span(archive.ref)}"
        yield _format_code_block(msgspec.json.format(msgspec.json.encode(dump_full_archive(archive))).decode())
    for ref, code in export.unavailable_archives.items():
        yield f"## Archive {_format_code_span(ref)}\n\nThe archive cannot be read: {_format_code_span(code)}."


def _make_delimiter(text: str, min_length: int) -> str:
    """Returns more backticks than `text` has in a row, so that `text` cannot close its code span and become markup."""
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])


def _format_code_span(text: str) -> str:
    line = " ".join(text.split())
    delimiter = _make_delimiter(line, 1)
    return f"{delimiter} {line} {delimiter}" if "`" in line else f"`{line}`"


def _format_code_block(text: str) -> str:
    delimiter = _make_delimiter(text, 3)
    return f"{delimiter}\n{text}\n{delimiter}"
