"""Tests the OTLP export against a collector that decodes it with the official protobuf classes."""

import contextlib
import json
import threading
import uuid
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tests.support.model import call, fail, say
from tests.support.server import PROVIDER_KEY, Server, format_profile, format_table, make_unique_text, wait_until
from tests.workflows.support import make_agent, make_loop, make_set, make_workflow, run_workflow

TOKEN = "plain-words-for-the-collector"


class Collector(ThreadingHTTPServer):
    """Responds with each of `error_statuses` in order, and then with 200. A status of None drops the connection."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.bodies, self.batches, self.request_headers, self.error_statuses = [], [], [], []
        self.can_respond = threading.Event()
        self.can_respond.set()

    def wait_for_trace(self, execution):
        """Waits for the root span of `execution`, and returns all spans of its trace."""

        def list_spans():
            return [span for batch in self.batches for span in batch]

        def list_roots():
            return [
                span
                for span in list_spans()
                if get_attributes(span).get("wakeline.execution_id") == execution.execution_id
            ]

        [root] = wait_until(list_roots)
        return [span for span in list_spans() if span.trace_id == root.trace_id]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        collector, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        collector.bodies.append(body)
        collector.request_headers.append(
            (self.path, *map(self.headers.get, ("Content-Type", "Authorization", "X-Team")))
        )
        collector.can_respond.wait()
        status = collector.error_statuses.pop(0) if collector.error_statuses else 200
        if status == 200:
            [resource] = ExportTraceServiceRequest.FromString(body).resource_spans
            collector.batches.append(list(resource.scope_spans[0].spans))
        if status:
            self.send_response(status)
            self.end_headers()

    def log_message(self, *_):
        pass


def get_attributes(span):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}


def count_edges(spans):
    """Counts each (parent's name, name). The root's parent is None."""
    names = {b"": None, **{span.span_id: span.name for span in spans}}
    assert len(names) == len(spans) + 1
    return Counter((names[span.parent_span_id], span.name) for span in spans)


def get_message_text(span, key):
    [message] = json.loads(get_attributes(span)[key])
    return message["parts"][0]["content"]


@pytest.fixture(scope="module")
def collector():
    with Collector() as instance:
        threading.Thread(target=instance.serve_forever, daemon=True).start()
        yield instance
        instance.shutdown()


@pytest.fixture(scope="module")
def server(model, collector, tmp_path_factory):
    config = [
        format_profile("test", model, max_retries=0),
        format_profile("strict", model, redaction="strict"),
        format_profile("diagnostic", model, redaction="diagnostic", retention="ephemeral"),
        format_table("otlp", endpoint=f"http://127.0.0.1:{collector.server_port}", quiet="1ms"),
        format_table("otlp.headers", **{"X-Team": "support"}),
        format_table("otlp.headers_env", Authorization="COLLECTOR_AUTH"),
    ]
    instance = Server(tmp_path_factory.mktemp("server"), "".join(config), env={"COLLECTOR_AUTH": f"Bearer {TOKEN}"})
    with contextlib.closing(instance):
        yield instance.start()


def test_diagnostic_content_is_masked_in_export(ana, collector):
    result = ana.run_turn(prompt := "password=plumwalrus4411x", "diagnostic")
    assert prompt in ana.export(result.trace_id)
    assert get_message_text(collector.wait_for_trace(result)[-1], "gen_ai.input.messages") == "password=[REDACTED]"


def test_turn_exports_nested_redacted_genai_spans(server, ana, model, collector):
    word = make_unique_text()
    prompt = f"{word} {PROVIDER_KEY} {TOKEN}"
    write = call("write_file", {"path": "a.txt", "content": prompt}, id="call-1")
    model.on(prompt, write, call("read_file", {"path": "missing.txt"}), say(f"done {TOKEN}"))
    result = ana.run_turn(prompt)
    spans = collector.wait_for_trace(result)
    root_name = "invoke_agent test"
    assert count_edges(spans) == {
        (None, root_name): 1,
        (root_name, "chat scripted"): 3,
        (root_name, "execute_tool write_file"): 1,
        (root_name, "execute_tool read_file"): 1,
    }
    _, write_span, _, read_span, _, root = spans
    assert get_message_text(root, "gen_ai.input.messages") == f"{word} [REDACTED] [REDACTED]"
    assert get_message_text(root, "gen_ai.output.messages") == "done [REDACTED]"
    assert get_attributes(root)["wakeline.trace_id"] == result.trace_id
    assert get_attributes(write_span)["gen_ai.tool.call.id"] == "call-1"
    assert json.loads(get_attributes(write_span)["gen_ai.tool.call.arguments"])["path"] == "a.txt"
    assert (write_span.status.code, read_span.status.code) == (Status.STATUS_CODE_OK, Status.STATUS_CODE_ERROR)
    tokens = sum(get_attributes(span).get("gen_ai.usage.input_tokens", 0) for span in spans)
    assert tokens == result.trace_summary.usage.input_tokens == 36
    for span in spans:
        assert root.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano
    assert collector.request_headers[-1] == ("/v1/traces", "application/x-protobuf", f"Bearer {TOKEN}", "support")
    for secret in (TOKEN, PROVIDER_KEY):
        assert secret.encode() not in b"".join(collector.bodies) + server.log.encode()


def test_failure_status_and_strict_mode(ana, model, collector):
    """A failed turn has an error status, and strict redaction sends no content."""
    model.on(prompt := make_unique_text(), fail(500))
    [root] = collector.wait_for_trace(ana.run_turn(prompt))
    assert (root.status.code, get_attributes(root)["error.type"]) == (Status.STATUS_CODE_ERROR, "provider_unavailable")

    model.on(prompt := make_unique_text(), call("write_file", {"path": prompt, "content": prompt}), say(prompt))
    assert len(collector.wait_for_trace(ana.run_turn(prompt, "strict"))) == 4
    assert prompt.encode() not in b"".join(collector.bodies)


def test_large_workflow_is_sent_in_batches(ana, collector):
    nodes = {
        "each": make_loop({"a": make_set("{{ index }}")}, count=600),
        "ask": make_agent("hello"),
        "no": make_set(1, **{"if": False}),
    }
    spans = collector.wait_for_trace(run_workflow(ana, make_workflow(nodes)))
    root_name = "invoke_workflow test"
    expected = [(None, root_name), (root_name, "loop each"), (root_name, "set no"), (root_name, "invoke_agent ask")]
    expected += [("invoke_agent ask", "chat scripted")]
    for path in (f"each.{index}" for index in range(600)):
        expected += [("loop each", f"iteration {path}"), (f"iteration {path}", f"set {path}.a")]
    assert count_edges(spans) == Counter(expected)
    assert (
        get_message_text(next(span for span in spans if span.name == "invoke_agent ask"), "gen_ai.input.messages")
        == "hello"
    )
    assert max(map(len, collector.batches)) == 512


def test_collector_outage_does_not_block_turns(server, ana, collector):
    """The spans are sent after the collector recovers."""
    collector.can_respond.clear()
    collector.error_statuses += [None, 503]
    before = len(collector.bodies)
    results = [ana.run_turn("first")]
    wait_until(lambda: len(collector.bodies) > before)
    results += [ana.run_turn("more") for _ in range(3)]
    deleted = ana.run_turn("deleted while it waits")
    ana.delete(deleted.execution_id)
    assert [result.status for result in results] == ["completed"] * 4
    collector.can_respond.set()
    assert [len(collector.wait_for_trace(result)) for result in results] == [2] * 4
    assert len(set(collector.bodies[before : before + 3])) == 1

    collector.error_statuses.append(401)
    ana.run_turn("permanently rejected")
    wait_until(lambda: "rejected 2 spans with HTTP 401" in server.log)
    assert len(collector.wait_for_trace(ana.run_turn("after that"))) == 2
    assert b"deleted while" not in b"".join(collector.bodies) and "Traceback" not in server.log


@pytest.mark.parametrize("stop", ["stop", pytest.param("kill", marks=pytest.mark.standalone)])
def test_queued_exports_survive_restart(serve, model, collector, stop):
    server = serve(
        format_profile("test", model), format_table("otlp", endpoint=f"http://127.0.0.1:{collector.server_port}")
    )
    collector.error_statuses += [503] * 1000
    request_count = len(collector.bodies)
    results = [server.ana.run_turn(f"queued {index}") for index in range(5)]
    wait_until(lambda: len(collector.bodies) > request_count)
    getattr(server, stop)()
    collector.error_statuses.clear()
    server.start()
    assert [len(collector.wait_for_trace(result)) for result in results] == [2] * 5
    wait_until(lambda: not server.run_sql("SELECT 1 FROM export_queue"))


def test_ingested_trace_is_not_exported(ana, collector):
    span = {"traceId": uuid.uuid4().hex, "spanId": "01" * 8, "name": make_unique_text("foreign")}
    ana.http.post("/v1/traces", json={"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}).raise_for_status()
    assert ana.execution(span["traceId"], wait=30).status == "completed"
    collector.wait_for_trace(ana.run_turn("later in the queue"))
    assert span["name"].encode() not in b"".join(collector.bodies)
    assert span["traceId"].encode() not in b"".join(collector.bodies)
