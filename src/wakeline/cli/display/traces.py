"""Prints traces as a tree of rows, and logs."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from wakeline.cli.display.executions import format_ids
from wakeline.cli.output import format_local_time, print_text
from wakeline.core.time import format_duration

if TYPE_CHECKING:
    from wakeline.api_models.streaming import ChunkFrame, EventFrame
    from wakeline.api_models.traces import LogPage, TracePage, TraceRow

_TONE_COLORS = {"active": "cyan", "success": "green", "warning": "yellow", "danger": "red"}
_LEVEL_COLORS = {"WARN": "yellow", "ERROR": "red"}
_MAX_INDENT_DEPTH = 20
_BRIEF_LINES = 6
_BRIEF_CHARS = 200


def print_trace(trace: TracePage, *, web: bool, full: bool) -> None:
    print_text(format_ids(trace), dim=True)
    if trace.trace_status in ("expired", "missing"):
        print_text(
            f"The trace is {trace.trace_status}. `wakeline result` and `wakeline inspect` still work.", color="yellow"
        )
    tree = list(_walk_tree(trace.rows))
    visible_rows = tree if full else _collapse_tree(tree)
    for depth, row in visible_rows:
        print_row(row, untruncated=web or full, depth=depth)
    if collapsed_count := len(tree) - len(visible_rows):
        print_text(f"Omitted spans with no model or tool content: {collapsed_count}. --full shows them.", dim=True)
    if full:
        print_text()
        for event in trace.events:
            payload = json.dumps(event.payload, ensure_ascii=False)
            label = f"{event.type} (late)" if event.late else event.type
            print_text(f"{event.seq:>4} {format_local_time(event.created_at)} {label} {payload}")
    elif trace.noise_event_count:
        print_text(f"Omitted noise events: {trace.noise_event_count}. --full shows every event.", dim=True)


def print_frame(frame: EventFrame | ChunkFrame, *, web: bool, full: bool) -> None:
    """Prints the rows of a stored event, and with `full` also a noise event. Streamed text is not printed."""
    if frame.type == "NODE_STREAM_CHUNK":
        return
    for row in frame.rows:
        print_row(row, untruncated=web or full)
    if full and frame.noise:
        print_text(f"{frame.seq:>4} {frame.event_type}", dim=True)


def print_row(
    row: TraceRow, *, depth: int = 0, untruncated: bool = False, include_body: bool = True, stderr: bool = False
) -> None:
    """Prints a row's title and body. `untruncated` adds its input, and prints the body in full."""
    duration = None if row.duration_ms is None else format_duration(row.duration_ms)
    notes = ", ".join(filter(None, [None if row.kind == "node" else row.node_id, row.status, duration, *row.marks]))
    indent = "  " * min(depth, _MAX_INDENT_DEPTH)
    print_text(f"{row.seq:>4} {row.kind:<9} {indent}", stderr=stderr, dim=True, end="")
    print_text(" ".join(row.title.split()), stderr=stderr, color=_TONE_COLORS.get(row.tone), end="")
    print_text(f"  ({notes})" if notes else "", stderr=stderr, dim=True)
    for text in filter(None, [row.input if untruncated else None, row.body if include_body else None]):
        visible_text = text.rstrip() if untruncated else _truncate_body(text)
        print_text(textwrap.indent(visible_text, " " * 15 + indent, lambda _: True), stderr=stderr)


def print_logs(page: LogPage) -> None:
    if page.trace_status in ("expired", "missing"):
        print_text(f"The trace is {page.trace_status}, so it has no logs.", color="yellow")
    for line in page.items:
        node, color = f"[{line.node_id}] " if line.node_id else "", _LEVEL_COLORS.get(line.level)
        print_text(f"{format_local_time(line.time)} {line.level:<5} {node}{line.message}", color=color)


def _truncate_body(text: str) -> str:
    lines = text.rstrip().split("\n")
    visible_lines = [line if len(line) <= _BRIEF_CHARS else f"{line[:_BRIEF_CHARS]}…" for line in lines[:_BRIEF_LINES]]
    if omitted_count := len(lines) - len(visible_lines):
        visible_lines.append(f"… {omitted_count} more line{'s' * (omitted_count > 1)}")
    return "\n".join(visible_lines)


def _walk_tree(rows: Sequence[TraceRow]) -> Iterator[tuple[int, TraceRow]]:
    """Yields each row with its depth, depth first. A row with a missing parent, or in a cycle, is a root."""
    # A retried node reuses its key, so a row's parent is the nearest earlier row with that key, or else the next one.
    row_ids_by_key = {row.key: row.row_id for row in reversed(rows) if row.key}
    children: dict[str | None, list[TraceRow]] = {}
    for row in rows:
        children.setdefault(row_ids_by_key.get(row.parent_key or ""), []).append(row)
        if row.key:
            row_ids_by_key[row.key] = row.row_id
    visited: set[str] = set()
    for root in (*_sort_siblings(children.pop(None, [])), *rows):
        stack = [(0, root)]
        while stack:
            depth, row = stack.pop()
            if row.row_id not in visited:
                visited.add(row.row_id)
                yield depth, row
                stack += [(depth + 1, child) for child in reversed(_sort_siblings(children.pop(row.row_id, [])))]


def _collapse_tree(tree: Sequence[tuple[int, TraceRow]]) -> list[tuple[int, TraceRow]]:
    """Omits the collapsible rows and moves their children up, unless the trace has no model or tool row at all."""
    if not any(row.kind in ("assistant", "tool") for _, row in tree):
        return list(tree)
    visible_rows: list[tuple[int, TraceRow]] = []
    ancestor_depths: list[int] = []
    for depth, row in tree:
        while ancestor_depths and ancestor_depths[-1] >= depth:
            ancestor_depths.pop()
        if not row.collapsible:
            visible_rows.append((len(ancestor_depths), row))
            ancestor_depths.append(depth)
    return visible_rows


def _sort_siblings(rows: list[TraceRow]) -> list[TraceRow]:
    """Sorts spans by start time, because they arrive in any order, and puts the other rows after them."""
    return sorted(
        rows, key=lambda row: (0, row.started_at.timestamp()) if row.row_id.startswith("span-") else (1, row.seq)
    )
