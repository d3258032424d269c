"""Builds OTLP export requests without an SDK, and posts them."""

import base64
import json
import secrets

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

START_NS = 1_700_000_000 * 10**9


def generate_trace_id():
    return secrets.token_hex(16)


def make_span(trace_id, number, parent=None, name="step", attributes=None, **extra):
    """Spans are numbered from 1, and each starts a second after the one before."""
    pairs = [
        {"key": key, "value": {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}}
        for key, value in (attributes or {}).items()
    ]
    return {
        "traceId": trace_id,
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": name,
        "startTimeUnixNano": str(START_NS + number * 10**9),
        "endTimeUnixNano": str(START_NS + number * 10**9 + 250 * 10**6),
        "attributes": pairs,
        **extra,
    }


def build_json_request(spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(spans)}]}]}


def encode_ids_as_base64(spans):
    ids = ("traceId", "spanId", "parentSpanId")
    return [span | {key: base64.b64encode(bytes.fromhex(span[key])).decode() for key in ids} for span in spans]


def build_protobuf_request(spans):
    return ParseDict(build_json_request(encode_ids_as_base64(spans)), ExportTraceServiceRequest()).SerializeToString()


def post_spans(user, *spans, **query):
    response = user.http.post("/v1/traces", json=build_json_request(spans), params=query)
    assert response.status_code == 200, response.text
    return response


def make_log_record(trace_id, span_number, name, attributes=None, *, second=0, body=None):
    """Returns a record that the span with `span_number` emitted, `second` seconds after START."""
    fields = make_span(trace_id, span_number, attributes=attributes)
    return {
        **{key: fields[key] for key in ("traceId", "spanId", "attributes")},
        "eventName": name,
        "timeUnixNano": str(START_NS + int(second * 1000) * 10**6),
        "body": {"stringValue": body},
    }


def post_logs(user, *records):
    response = user.http.post("/v1/logs", json={"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]})
    assert response.status_code == 200, response.text
    return response


def make_message(role, text, *extra_parts):
    return {"role": role, "parts": [{"type": "text", "content": text}, *extra_parts]}


def make_chat_attributes(answer, *extra_parts, history=(), model="main"):
    """Returns the attributes of a model request that asks "Why?" after `history`, and gets `answer`."""
    return {
        "gen_ai.request.model": model,
        "gen_ai.input.messages": json.dumps([*history, make_message("user", "Why?")]),
        "gen_ai.output.messages": json.dumps([make_message("assistant", answer, *extra_parts)]),
    }
