import asyncio
import contextlib
import gzip
import json
import socket
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic_ai import Agent
from pydantic_ai.capabilities import Instrumentation
from pydantic_ai.models.instrumented import InstrumentationSettings
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.ingest.otlp.builders import (
    build_json_request,
    build_protobuf_request,
    encode_ids_as_base64,
    generate_trace_id,
    make_chat_attributes,
    make_message,
    make_span,
    post_spans,
)
from tests.support.model import call, say
from tests.support.secrets import PLANTED_SECRETS
from tests.support.server import format_table, make_unique_text, wait_until
from wakeline.client import ApiError
from wakeline.core.policy import Policy
from wakeline.ingest.otlp.convert import convert_spans
from wakeline.ingest.otlp.decode import decode_json_spans
from wakeline.ingest.otlp.digest import compute_digest
from wakeline.redaction.redactor import Redactor

REDACTOR = Redactor([])
PROTOBUF = {"Content-Type": "application/x-protobuf"}


@pytest.fixture
def provider(server, ana, monkeypatch):
    """The official SDK, configured by two environment variables as the docs describe."""
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", f"Authorization=Bearer%20{ana.key}")
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(compression=Compression.Gzip)))
    yield provider
    provider.shutdown()


def test_sdk_spans_form_redacted_tree(server, ana, provider):
    tracer = provider.get_tracer("test")
    with tracer.start_as_current_span("job") as root:
        for planted in PLANTED_SECRETS:
            with contextlib.suppress(ValueError), tracer.start_as_current_span(f"step {planted.text}") as child:
                child.set_attributes({"input.value": planted.text, "note": [planted.text], "ratio": float("nan")})
                raise ValueError(planted.text)
    assert provider.force_flush()

    trace_id = f"{root.get_span_context().trace_id:032x}"
    rows = ana.trace(trace_id).rows
    assert [row.parent_key for row in rows] == [*[rows[-1].key] * len(PLANTED_SECRETS), None]
    assert {row.status for row in rows[:-1]} == {"failure"}
    output = server.run_cli("trace", trace_id).stdout
    assert output.splitlines()[1].endswith(")") and " node      job" in output and " node        step" in output
    stored = server.read_stored_bytes()
    assert [planted.name for planted in PLANTED_SECRETS if planted.secret.encode() in stored] == []


def test_pydantic_ai_agent_yields_answer_usage_and_tools(ana, model, provider):
    prompt = make_unique_text("weather")
    model.on(prompt, call("forecast", {"city": "Oslo"}), say("Bring a coat."))
    agent = Agent(
        OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=model.base_url(), api_key="dummy")),
        capabilities=[Instrumentation(InstrumentationSettings(tracer_provider=provider))],
    )

    @agent.tool_plain
    def forecast(city: str) -> str:
        return f"Sleet in {city}"

    async def consume_events(context, events):
        async for _ in events:
            pass

    asyncio.run(agent.run(prompt, event_stream_handler=consume_events))
    assert provider.force_flush()

    [listed] = ana.executions(search=prompt).items
    result = ana.wait(listed.trace_id)
    assert (result.reply.content, result.provider_trace.model) == ("Bring a coat.", "scripted")
    assert (result.trace_summary.usage.input_tokens, result.trace_summary.tool_calls) == (24, 1)
    assert ana.execution(listed.trace_id).preview == prompt
    [tool] = ana.get_tool_rows(listed.trace_id)
    assert (tool.title, tool.body) == ("forecast: Oslo", "Sleet in Oslo")


def test_openinference_usage_and_times(ana):
    """Usage repeated by a wrapper counts once, and the times are those of the spans."""
    trace_id, tokens = generate_trace_id(), {"llm.token_count.prompt": 10, "llm.token_count.completion": 2}
    chain = {"openinference.span.kind": "CHAIN", "input.value": "Why?", "output.value": '{"answer": "Because."}'}
    llm = {
        "openinference.span.kind": "LLM",
        "llm.model_name": "m",
        "llm.output_messages.0.message.role": "assistant",
        "llm.output_messages.0.message.content": "Because.",
    }
    post_spans(
        ana,
        make_span(trace_id, 1, None, "chain", chain | tokens),
        make_span(trace_id, 2, 1, "llm", llm | tokens),
        final=True,
    )

    execution = ana.execution(trace_id)
    assert (execution.status, execution.outputs, execution.preview) == ("completed", {"text": "Because."}, "Why?")
    assert (execution.trace_summary.usage.input_tokens, execution.created_at.year, execution.duration_ms) == (
        10,
        2023,
        1250,
    )
    assert execution.retention.trace_expires_at > datetime.now(UTC) + timedelta(days=29)
    assert [(row.kind, row.body) for row in ana.trace(trace_id).rows][1:] == [("assistant", "Because.")]


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_trace_lifecycle(serve, request, database):
    """A trace is readable immediately, survives a restart, and ends after the quiet period."""
    store_url = request.getfixturevalue("postgres").create_database() if database == "postgres" else None
    server = serve(format_table("otlp", quiet="300ms"), store_url=store_url)
    ana, trace_id, rootless = server.ana, generate_trace_id(), generate_trace_id()
    post_spans(ana, make_span(trace_id, 3, 2, "grandchild \0"), make_span(trace_id, 2, 1), make_span(rootless, 2, 1))
    assert len(ana.trace(trace_id).rows) == 2
    post_spans(ana, make_span(trace_id, 2, 1), make_span(trace_id, 4, 1), make_span(trace_id, 4, 1))
    server.restart()
    assert (len(ana.trace(trace_id).rows), ana.execution(trace_id).status) == (3, "running")

    post_spans(ana, make_span(trace_id, 1, status={"code": 2, "message": "it broke"}))
    result = ana.wait(trace_id)
    assert (result.status, result.error.message) == ("failed", "it broke")
    post_spans(ana, make_span(trace_id, 5, 1), make_span(trace_id, 1))
    assert [row.marks == ["late"] for row in ana.trace(trace_id).rows] == [False] * 4 + [True]
    assert ana.result(trace_id) == result

    assert ana.execution(rootless).status == "running"
    server.run_sql("UPDATE execution_queue SET closes_at = 1 WHERE closes_at IS NOT NULL")
    post_spans(ana, make_span(trace_id, 1))
    assert ana.wait(rootless).error.code == "root_span_missing"
    assert "All is in order" in server.run_cli("verify", *server.store_options).stdout


def test_spans_join_only_owners_otlp_traces(server, ana):
    trace_id, ben = generate_trace_id(), server.get_user("ben")
    ana.wait(ana.send(ana.create_session("test"), "hello", trace_id=trace_id).trace_id)
    before = ana.trace(trace_id)

    assert (
        post_spans(ana, make_span(trace_id, 1), make_span("not an id", 1)).json()["partialSuccess"]["rejectedSpans"]
        == "2"
    )
    assert post_spans(ben, make_span(trace_id, 2, 1)).json() == {}
    assert (ana.trace(trace_id), len(ben.trace(trace_id).rows)) == (before, 1)
    with pytest.raises(ApiError, match="cannot pause"):
        ben.pause(trace_id)
    assert ben.cancel(trace_id).status == "canceled"
    with pytest.raises(ApiError, match="cannot run it again"):
        ben.retry(trace_id)


def test_malformed_span_is_rejected_individually(ana):
    trace_id = generate_trace_id()
    keyless = make_span(trace_id, 1) | {"attributes": [{"value": {"stringValue": "JSON leaves an empty key out"}}]}
    reply = post_spans(ana, keyless, make_span(trace_id, 2, 1, startTimeUnixNano="noon"), None)
    assert (reply.json()["partialSuccess"]["rejectedSpans"], len(ana.trace(trace_id).rows)) == ("2", 1)


def test_corrupt_trace_does_not_block_others(serve):
    server, damaged, intact = serve(), generate_trace_id(), generate_trace_id()
    post_spans(server.ana, make_span(damaged, 2, 1))
    server.run_sql("UPDATE events SET body = 'damaged'")
    post_spans(server.ana, make_span(damaged, 1), make_span(intact, 1), final=True)
    assert server.ana.execution(intact).status == "completed"


def test_gemini_model_message_is_not_prompt(ana):
    trace_id, messages = (
        generate_trace_id(),
        [{"role": "user", "content": "Why?"}, {"role": "model", "content": "Let me look."}],
    )
    post_spans(ana, make_span(trace_id, 1, attributes={"gen_ai.input.messages": json.dumps(messages)}), final=True)
    assert ana.execution(trace_id).preview == "Why?"


TITLE_REQUEST = make_chat_attributes("A title", model="small") | {"gen_ai.input.messages": "Make a title."}
EMBEDDING = {"openinference.span.kind": "EMBEDDING", "llm.model_name": "e", "input.value": "x", "output.value": "[1]"}
PARTIAL_RESPONSE = make_chat_attributes("Let me look.")
HISTORY = [make_message("user", "Earlier."), make_message("assistant", "word " * 20_000)]
LONG_STATE = json.dumps({"messages": [*HISTORY, make_message("assistant", "So.")]})
LONG_ANSWER = "word " * 20_000
CHAIN = {"openinference.span.kind": "CHAIN"}
# Each case is the expected answer, and then (parent, attributes) for spans 2 and up. The root is span 1.
ANSWER_CASES = {
    "a model in a tool": ("So.", (1, make_chat_attributes("So.")), (1, {"tool.name": "title"}), (3, TITLE_REQUEST)),
    "a model in a guardrail": (
        "So.",
        (1, {"openinference.span.kind": "GUARDRAIL"}),
        (2, TITLE_REQUEST),
        (1, make_chat_attributes("So.")),
    ),
    "embeddings": ("So.", (1, EMBEDDING), (1, make_chat_attributes("So.")), (1, EMBEDDING)),
    "an earlier chain": (
        "So.",
        (1, {"openinference.span.kind": "CHAIN", "output.value": "No."}),
        (1, make_chat_attributes("So.")),
    ),
    "a long history": ("So.", (1, make_chat_attributes("", history=HISTORY) | {"gen_ai.output.messages": LONG_STATE})),
    "the last failed": ("", (1, PARTIAL_RESPONSE), (1, make_chat_attributes("Beca") | {"failed": 1})),
    "the last has no output": ("", (1, PARTIAL_RESPONSE), (1, {"gen_ai.request.model": "main"})),
    "a tool call": ("", (1, make_chat_attributes("Let me look.", {"type": "tool_call", "name": "look"}))),
    "out of tokens": ("", (1, make_chat_attributes("Beca") | {"gen_ai.response.finish_reasons": "length"})),
    "over max_payload_bytes": (
        LONG_ANSWER,
        (1, make_chat_attributes("x" + LONG_ANSWER)),
        (1, make_chat_attributes(LONG_ANSWER)),
    ),
    "plain text over max_payload_bytes": (
        LONG_ANSWER,
        (1, PARTIAL_RESPONSE),
        (1, CHAIN | {"output.value": LONG_ANSWER}),
    ),
    "a long tool call": ("", (1, make_chat_attributes(LONG_ANSWER, {"type": "tool_call", "name": "look"}))),
    "over 1 MiB": ("", (1, PARTIAL_RESPONSE), (1, make_chat_attributes(LONG_ANSWER * 11))),
    "truncated by the sender": (
        "",
        (1, PARTIAL_RESPONSE | {"gen_ai.output.messages": PARTIAL_RESPONSE["gen_ai.output.messages"][:-9]}),
    ),
}


@pytest.mark.parametrize("case", ANSWER_CASES)
def test_root_without_output_gets_final_answer(ana, case):
    """The answer is empty if no span holds a final one."""
    trace_id, (answer, *inner) = generate_trace_id(), ANSWER_CASES[case]
    spans = [
        make_span(trace_id, number, parent, attributes=attributes, status={"code": 2 * attributes.get("failed", 0)})
        for number, (parent, attributes) in enumerate(inner, 2)
    ]
    post_spans(ana, make_span(trace_id, 1), *spans, final=True)
    result = ana.result(trace_id)
    assert (ana.execution(trace_id).preview, result.reply.content, result.provider_trace.model) == (
        "Why?",
        answer,
        "main",
    )


def test_long_answer_is_masked_and_encrypted(server, ana):
    marker, trace_id = make_unique_text("marker"), generate_trace_id()
    answer = f"{LONG_ANSWER}{marker} password=Falcon6677 is Falcon6677 {LONG_ANSWER}"
    post_spans(ana, make_span(trace_id, 2, 1, attributes=make_chat_attributes(answer)))
    assert marker.encode() not in server.read_stored_bytes()
    post_spans(ana, make_span(trace_id, 1), final=True)
    post_spans(ana, make_span(trace_id, 3, 1, attributes=make_chat_attributes(answer)))
    result = ana.result(trace_id)
    assert result.reply.content == answer.replace("Falcon6677", "[REDACTED]")
    assert server.run_sql(f"SELECT name FROM checkpoints WHERE command_id = '{result.execution_id}'") == []


def test_text_from_long_history_is_masked(server, ana):
    planted = PLANTED_SECRETS[0]
    messages = json.dumps([*HISTORY, make_message("user", planted.text), make_message("assistant", planted.text)])
    post_spans(
        ana,
        make_span(trace_id := generate_trace_id(), 1, attributes={"input.value": messages, "output.value": messages}),
        final=True,
    )
    assert "[REDACTED]" in ana.result(trace_id).reply.content
    assert planted.secret not in ana.trace(trace_id).model_dump_json()


@pytest.mark.parametrize("status", ["canceled", "completed"])
def test_wakeline_status_attribute_is_authoritative(ana, status):
    trace_id = generate_trace_id()
    post_spans(
        ana,
        make_span(trace_id, 1, attributes={"wakeline.status": status}),
        make_span(trace_id, 2, 1, attributes=PARTIAL_RESPONSE),
        final=True,
    )
    result = ana.result(trace_id)
    assert result.status == status
    assert not (result.reply and result.reply.content)


def test_markdown_export_includes_span_attributes(ana):
    post_spans(ana, make_span(trace_id := generate_trace_id(), 1, attributes={"order.id": "INV-4411"}), final=True)
    assert '"order.id": "INV-4411"' in ana.export(trace_id, format="markdown")


def test_response_uses_request_encoding(ana):
    trace_id = generate_trace_id()
    saved = [
        {"batches": [{"instrumentationLibrarySpans": [{"spans": encode_ids_as_base64([make_span(trace_id, 1)])}]}]}
    ]
    assert ana.http.post("/v1/traces", json=saved).headers["content-type"] == "application/json"
    reply = ana.http.post(
        "/v1/traces",
        content=build_protobuf_request([make_span(trace_id, 2, 1), make_span("00" * 16, 1)]),
        headers=PROTOBUF,
    )
    assert reply.headers["content-type"] == "application/x-protobuf"
    assert ExportTraceServiceResponse.FromString(reply.content).partial_success.rejected_spans == 1
    assert len(ana.trace(trace_id).rows) == 2


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (gzip.compress(b"\0" * 2**20) * 4000, PROTOBUF | {"Content-Encoding": "gzip"}, 413),
        (b"not gzip", PROTOBUF | {"Content-Encoding": "gzip"}, 400),
        (b"\xff\xff", PROTOBUF, 400),
        (b'{"resourceSpans": 5}', {"Content-Type": "application/json"}, 400),
        (b"", {"Content-Type": "text/plain"}, 415),
    ],
    ids=["a gzip bomb", "bad gzip", "bad protobuf", "bad JSON", "another type"],
)
def test_invalid_body_is_rejected(ana, body, headers, status):
    assert ana.http.post("/v1/traces", content=body, headers=headers).status_code == status


def test_expired_trace_rejects_spans_before_collection(server, ana):
    post_spans(ana, make_span(trace_id := generate_trace_id(), 1), final=True)
    server.run_sql(
        f"UPDATE execution_retention SET trace_expires_at = 1 "
        f"WHERE execution_id IN (SELECT id FROM commands WHERE trace_id = '{trace_id}')"
    )
    assert post_spans(ana, make_span(trace_id, 2, 1)).headers["wakeline-new-spans"] == "0"


def test_overload_returns_retry_after(server, ana):
    head = f"POST /v1/traces HTTP/1.1\r\nAuthorization: Bearer {ana.key}\r\nContent-Type: application/json\r\n"
    with contextlib.ExitStack() as connections:
        # More than the limit, since a probe may occupy a slot just when one of these is rejected.
        for _ in range(64):
            sender = connections.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            sender.sendall(f"{head}Content-Length: 9\r\n\r\n".encode())
        rejected = wait_until(lambda: (reply := ana.http.post("/v1/traces", json={})).status_code == 429 and reply)
        assert server.admin.http.post("/v1/traces", json={}).status_code == 200
    assert rejected.headers["retry-after"] == "1"
    wait_until(lambda: ana.http.post("/v1/traces", json={}).status_code == 200)


JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "user", "text", "[1]", "\0"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "parts", "type", "messages", "values", "key"]), inner)
    ),
    max_leaves=8,
)
ATTRIBUTE_NAMES = [
    "gen_ai.input.messages",
    "output.value",
    "gen_ai.prompt.0.role",
    "gen_ai.usage.input_tokens",
    "llm.model_name",
]
VALUES = st.builds(
    lambda kind, value: {kind: value}, st.sampled_from(["intValue", "arrayValue", "kvlistValue", "x"]), JSON
)


@seed(7)
@settings(max_examples=150, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 3),
            st.dictionaries(
                st.sampled_from(ATTRIBUTE_NAMES), VALUES | JSON.map(lambda value: {"stringValue": json.dumps(value)})
            ),
        ),
        min_size=1,
        max_size=3,
    )
)
def test_arbitrary_spans_yield_digest_or_rejection(shapes):
    spans = [
        make_span("ab" * 16, number, parent)
        | {"attributes": [{"key": key, "value": value} for key, value in pairs.items()]}
        for number, (parent, pairs) in enumerate(shapes, 1)
    ]
    entries, rejected_count = convert_spans(decode_json_spans(build_json_request(spans)))
    if rejected_count:
        return
    policy = Policy("standard", "balanced", 64, 1, 1, 1)
    digest = compute_digest(REDACTOR.redact_event(entry, policy) for _, entry in entries)
    assert isinstance(digest.prompt, str)
    assert digest.ended_at - digest.started_at == 1000 * (len(spans) - 1) + 250


def test_file_without_root_leaves_trace_running(ana):
    post_spans(ana, make_span(trace_id := generate_trace_id(), 2, 1, attributes=PARTIAL_RESPONSE), final=True)
    assert ana.execution(trace_id).status == "running"
    post_spans(ana, make_span(trace_id, 1, attributes={"output.value": "It is 42."}), final=True)
    assert ana.result(trace_id).reply.content == "It is 42."
