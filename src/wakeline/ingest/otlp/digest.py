"""Derives the prompt, answer, model and usage of a received trace from its spans, even if parents are missing."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from wakeline.core.events import RawEvent, Span, Usage
from wakeline.core.payload import Payload
from wakeline.core.records import Summary
from wakeline.core.status import CallStatus
from wakeline.projections.archive import list_tool_names
from wakeline.projections.events import format_payload
from wakeline.projections.span_text import extract_answer, extract_text, has_structured_text, is_object_dump


class SpanTree:
    """The spans of one trace, with their log records merged in, sorted `by_start` and `by_end`.

    `root` is the first span with no parent, or else the last to end of those whose parent is in another service.
    A span whose parent is missing becomes a child of `root`, or a top-level span if there is no root. `is_partial`
    means that no span without a parent has arrived, and a parent in the sender's own process is still missing.
    `output_record_ids` maps the id of a model request to that of the log record from which it took its output.
    """

    def __init__(self, events: Iterable[RawEvent]) -> None:
        timed = [(raw.at, raw.event) for raw in events if isinstance(raw.event, Span)]
        timed.sort(key=lambda pair: pair[0])
        self.started_at = timed[0][0]
        self.ended_at = max(start + span.duration_ms for start, span in timed)
        timed, self.output_record_ids = _merge_log_records(timed)
        self.by_start = [span for _, span in timed]
        self.by_end = [span for _, span in sorted(timed, key=lambda pair: (pair[0] + pair[1].duration_ms, pair[0]))]

        span_ids = {span.span_id for span in self.by_start}
        orphans = [span for span in self.by_end if span.parent_id and span.parent_id not in span_ids]
        parentless_root = next((span for span in self.by_start if span.parent_id is None), None)
        self.root = parentless_root or next((span for span in reversed(orphans) if span.has_remote_parent), None)
        self.is_partial = parentless_root is None and not all(span.has_remote_parent for span in orphans)

        self.parent_ids = {span.span_id: span.parent_id for span in self.by_start}
        for span in orphans:
            # Without a true root, the spans that serve remote calls are siblings.
            is_top_level = parentless_root is None and span.has_remote_parent
            self.parent_ids[span.span_id] = None if self.root is None or is_top_level else self.root.span_id

    def find_ancestor_ids(self, spans: Iterable[Span]) -> set[str]:
        ancestor_ids: set[str] = set()
        for span in spans:
            parent_id = self.parent_ids[span.span_id]
            while parent_id and parent_id not in ancestor_ids:
                ancestor_ids.add(parent_id)
                parent_id = self.parent_ids[parent_id]
        return ancestor_ids

    def find_last_children(self, spans: Iterable[Span]) -> dict[str | None, Span]:
        """Maps each parent id to the child whose subtree holds the last of `spans` to end. None is the top level."""
        span_ids = {span.span_id for span in spans}
        spans_by_id: dict[str | None, Span] = {span.span_id: span for span in self.by_end}
        last_children: dict[str | None, Span] = {}
        for span in reversed(self.by_end):
            child = span if span.span_id in span_ids else None
            while child and (parent_id := self.parent_ids[child.span_id]) not in last_children:
                last_children[parent_id] = child
                child = spans_by_id.get(parent_id)
        return last_children

    def find_descendant_ids(self, spans: Iterable[Span]) -> set[str]:
        children: dict[str | None, list[str]] = {}
        for span_id, parent_id in self.parent_ids.items():
            children.setdefault(parent_id, []).append(span_id)
        descendant_ids: set[str] = set()
        pending_ids = [span.span_id for span in spans]
        while pending_ids:
            child_ids = children.pop(pending_ids.pop(), [])
            descendant_ids.update(child_ids)
            pending_ids += child_ids
        return descendant_ids


def _merge_log_records(timed: list[tuple[int, Span]]) -> tuple[list[tuple[int, Span]], dict[str, str]]:
    """Moves the messages of each log record to the model request that they belong to, whose status then applies.

    That is the span that emitted the record, or else the last model request that this span started before it. Also
    returns `output_record_ids`.
    """
    records = [(time, span) for time, span in timed if span.is_log_record and span.role == "model" and not span.ending]
    if not records:
        return timed, {}
    output_record_ids: dict[str, str] = {}
    spans = {span.span_id: (start, span) for start, span in timed}
    requests_by_parent: dict[str | None, list[tuple[int, str]]] = {}
    for start, span in timed:
        if span.role == "model" and not span.is_log_record:
            requests_by_parent.setdefault(span.parent_id, []).append((start, span.span_id))
    for time, record in records:
        request_id = record.parent_id or ""
        if request_id not in spans or spans[request_id][1].role != "model":
            requests = requests_by_parent.get(request_id, [])
            if not (count := bisect.bisect_left(requests, time, key=lambda pair: pair[0])):
                continue
            request_id = requests[count - 1][1]
        if request_id in spans and not spans[request_id][1].is_log_record:
            start, request = spans[request_id]
            spans[request_id] = start, _add_content(request, record)
            del spans[record.span_id]
            if record.output:
                output_record_ids[request_id] = record.span_id
    return list(spans.values()), output_record_ids


def _add_content(request: Span, record: Span) -> Span:
    if record.prompt or (record.input and extract_text(record.input.value, "user")):
        request = replace(request, input=record.input, prompt=record.prompt)
    return replace(request, output=record.output, answer=record.answer) if record.output else request


class ReceivedTraceSummary(Struct, frozen=True):
    """The values that summarize a received trace. See `SpanTree` for `root` and `is_partial`.

    If the events truncate the answer, `answer` is empty and `long_answer_span_id` names the span that sent it.
    """

    root: Span | None
    is_partial: bool
    prompt: str
    answer: str
    long_answer_span_id: str | None
    provider: str | None
    model: str | None
    summary: Summary
    started_at: int
    ended_at: int


def compute_digest(events: Iterable[RawEvent]) -> ReceivedTraceSummary:
    tree = SpanTree(events)
    tools = [span for span in tree.by_start if span.role == "tool"]
    statuses = Counter[CallStatus]("success" if span.error is None else "failure" for span in tools)
    # A span that wraps others often repeats their model and tokens, so only the innermost count.
    no_usage = Usage()
    billed_spans = _select_innermost(tree, [span for span in tree.by_start if span.usage != no_usage])
    usage = sum((span.usage for span in billed_spans), no_usage)
    model_spans = [span for span in tree.by_end if span.role == "model" and not span.is_log_record]
    requests = _select_innermost(tree, model_spans)

    auxiliary_ids = tree.find_descendant_ids(span for span in tree.by_start if span.role in ("tool", "aside"))
    conversation_spans = [
        span for span in tree.by_start if _is_conversation_span(tree, span) and span.span_id not in auxiliary_ids
    ]
    # An object's repr() is used as the prompt or answer only if no model span has messages.
    skip_dumps = any(span.role == "model" for span in conversation_spans)
    model_sources = [*reversed(requests), *conversation_spans]
    model_sources.sort(key=lambda span: span.span_id in auxiliary_ids)
    answer, long_answer_span_id = "", None
    if span := _find_answer_span(tree, conversation_spans, skip_dumps=skip_dumps):
        output = span.answer or span.output
        if output and output.cut:
            long_answer_span_id = tree.output_record_ids.get(span.span_id, span.span_id)
        elif output:
            answer = format_payload(output) if span.answer else extract_answer(output.value)
    return ReceivedTraceSummary(
        root=tree.root,
        is_partial=tree.is_partial,
        prompt=_find_prompt(tree, conversation_spans, skip_dumps=skip_dumps),
        answer=answer,
        long_answer_span_id=long_answer_span_id,
        provider=next((span.provider for span in model_sources if span.provider), None),
        model=next((span.model for span in model_sources if span.model), None),
        summary=Summary(len(requests), list_tool_names(span.name for span in tools), dict(statuses), usage),
        started_at=tree.started_at,
        ended_at=tree.ended_at,
    )


def preserve_prompt_and_answer(stored: Span, original: Span, capture: Callable[[str], Payload]) -> Span:
    """Returns `stored` with the prompt and answer of `original`, redacted by `capture`, where it truncates them.

    Truncated messages cannot be parsed, so the two texts are stored beside them.
    """
    if stored.input and stored.input.cut and original.input and has_structured_text(original.input.value, "user"):
        prompt = extract_text(original.input.value, "user")
        stored = replace(stored, prompt=capture(prompt)) if prompt else stored
    is_output_truncated = stored.output and stored.output.cut
    if is_output_truncated and original.output and has_structured_text(original.output.value, "assistant"):
        answer = extract_answer(original.output.value)
        stored = replace(stored, answer=capture(answer)) if answer else stored
    return stored


def capture_long_answer(stored: Span, original: Span, capture: Callable[[Any], Payload]) -> str:
    """Returns the answer that `stored` truncates, redacted by `capture`, or "" if `capture` would truncate it too."""
    truncated = stored.answer or stored.output
    if not (truncated and truncated.cut and original.output) or stored.role in ("tool", "aside"):
        return ""
    value = original.output.value
    if has_structured_text(value, "assistant"):
        answer = capture(extract_answer(value))
        return "" if answer.cut else format_payload(answer)
    # Other data is redacted before it is rendered, since some secrets are recognized by its structure.
    output = capture(value)
    return "" if output.cut else extract_answer(output.value)


def _select_innermost(tree: SpanTree, spans: list[Span]) -> list[Span]:
    wrapper_ids = tree.find_ancestor_ids(spans)
    return [span for span in spans if span.span_id not in wrapper_ids]


def _is_conversation_span(tree: SpanTree, span: Span) -> bool:
    return span.role in ("agent", "model") or (span.role == "other" and (span.parent_id is None or span is tree.root))


def _find_prompt(tree: SpanTree, spans: list[Span], *, skip_dumps: bool) -> str:
    """Returns the first prompt, or "" if it was lost to truncation: a later prompt never replaces it."""
    for span in sorted(spans, key=lambda span: (tree.parent_ids[span.span_id] is not None, span.role != "agent")):
        if span.prompt:
            return format_payload(span.prompt)
        if span.input is None or (skip_dumps and span.role != "model" and is_object_dump(span.input.value, "user")):
            continue
        if (text := extract_text(span.input.value, "user")) or span.input.cut:
            return text
    return ""


def _find_answer_span(tree: SpanTree, spans: list[Span], *, skip_dumps: bool) -> Span | None:
    """Descends through the spans that ended last until one has an output. Earlier outputs are partial text."""
    # Codex marks the log record of its final answer, and emits it before the response's span starts.
    if final_records := [span for span in spans if span.is_log_record and span.ending == "completed"]:
        return final_records[-1]
    output_ids = {span.span_id for span in spans if _has_output(span, skip_dumps=skip_dumps)}
    # An agent span that reports nothing and contains no model request cannot hide the answer of one that does.
    candidates = [
        span for span in spans if span.role == "model" or span.span_id in output_ids or span.error or span.ending
    ]
    last_children = tree.find_last_children(candidates)
    span = last_children.get(None)
    while span and not span.error and span.ending in (None, "completed"):
        if span.span_id in output_ids:
            return span
        # A span that reports how it ended would have reported its answer too.
        span = None if span.ending else last_children.get(span.span_id)
    return None


def _has_output(span: Span, *, skip_dumps: bool) -> bool:
    output = span.answer or span.output
    if output is None or not output.value:
        return False
    return not (skip_dumps and span.role != "model" and is_object_dump(output.value, "assistant"))
