"""Generates agent traces as OTLP requests with OpenInference attributes, which all three servers support.

The text is seeded: prose from Python's reference manual, and standard library source for tool results.
"""

import random
import sysconfig
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span, Status

from wakeline.export.otlp.spans import encode_attributes

TEXT_CHARS = 1_000
SPANS_PER_REQUEST = 500
_STEP_NANOSECONDS = 20_000_000


class Traffic(NamedTuple):
    bodies: list[bytes]
    trace_ids: list[str]
    spans_per_trace: int


class TrafficGenerator:
    def __init__(self) -> None:
        self._random = random.Random(0)
        self._prose = " ".join(" ".join(topics.values()).split())
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        self._source = "".join(module.read_text(encoding="utf-8") for module in modules)

    def generate_traffic(self, traces: int, spans_per_trace: int) -> Traffic:
        ids = [self._random.randbytes(16) for _ in range(traces)]
        spans = [span for trace_id in ids for span in self._generate_trace(trace_id, spans_per_trace)]
        offsets = range(0, len(spans), SPANS_PER_REQUEST)
        batches = (ScopeSpans(spans=spans[offset : offset + SPANS_PER_REQUEST]) for offset in offsets)
        requests = (ExportTraceServiceRequest(resource_spans=[ResourceSpans(scope_spans=[batch])]) for batch in batches)
        return Traffic([request.SerializeToString() for request in requests], [id.hex() for id in ids], spans_per_trace)

    def generate_prose(self) -> str:
        return self._sample_text(self._prose)

    def _generate_trace(self, trace_id: bytes, length: int) -> list[Span]:
        """Returns alternating model and tool spans, followed by their root span, which ends last."""
        start = time.time_ns() - length * _STEP_NANOSECONDS
        root = self._generate_span(trace_id, "support_agent", "AGENT", self._prose, start, length)
        spans = []
        for step in range(length - 1):
            offset = start + step * _STEP_NANOSECONDS
            if step % 2:
                span = self._generate_span(trace_id, "read_file", "TOOL", self._source, offset)
                span.attributes.extend(encode_attributes({"tool.name": "read_file"}))
            else:
                span = self._generate_span(trace_id, "chat", "LLM", self._prose, offset)
                usage = {f"llm.token_count.{part}": self._random.randint(200, 300) for part in ("prompt", "completion")}
                span.attributes.extend(encode_attributes({"llm.model_name": "bench", **usage}))
            span.parent_span_id = root.span_id
            spans.append(span)
        return [*spans, root]

    def _generate_span(self, trace_id: bytes, name: str, kind: str, outputs: str, start: int, steps: int = 1) -> Span:
        texts = {"input.value": self._sample_text(self._prose), "output.value": self._sample_text(outputs)}
        return Span(
            trace_id=trace_id,
            span_id=self._random.randbytes(8),
            name=name,
            start_time_unix_nano=start,
            end_time_unix_nano=start + steps * _STEP_NANOSECONDS,
            attributes=encode_attributes({"openinference.span.kind": kind, **texts}),
            status=Status(code=Status.STATUS_CODE_OK),
        )

    def _sample_text(self, corpus: str) -> str:
        offset = self._random.randrange(len(corpus) - TEXT_CHARS)
        return f"Ticket INV-{self._random.randrange(10**6)}: {corpus[offset : offset + TEXT_CHARS]}"[:TEXT_CHARS]
