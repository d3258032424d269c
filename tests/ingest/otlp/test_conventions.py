"""Span formats that the recorded senders do not produce."""

import json

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.ingest.otlp.builders import (
    build_json_request,
    generate_trace_id,
    make_chat_attributes,
    make_message,
    make_span,
    post_spans,
)
from wakeline.core.events import StoredEvent
from wakeline.ingest.otlp.conventions import CONVENTIONS
from wakeline.ingest.otlp.convert import convert_log_records, convert_spans
from wakeline.ingest.otlp.decode import RawLogRecord, RawSpan, decode_json_spans
from wakeline.ingest.otlp.digest import compute_digest
from wakeline.projections.rows import build_rows

TRACE_ID = "ab" * 16
CALL, RESULT = {"type": "tool_call", "name": "look"}, {"type": "tool_call_response", "response": "x"}
FLATTENED = "llm.output_messages.0.message."


def compute_span_digest(attributes, events=()):
    span_events = [
        {"name": name, "attributes": make_span("", 1, attributes=fields)["attributes"]} for name, fields in events
    ]
    attributes = {
        key: value if isinstance(value, str | int) else json.dumps(value) for key, value in attributes.items()
    }
    raw_events, _ = convert_spans(
        decode_json_spans(build_json_request([make_span(TRACE_ID, 1, attributes=attributes, events=span_events)]))
    )
    return compute_digest(raw_event for _, raw_event in raw_events)


SPAN_FORMATS = {
    "numbered OpenLLMetry messages": {
        "llm.request.type": "chat",
        "gen_ai.prompt.0.role": "user",
        "gen_ai.prompt.0.content": "Why?",
        "gen_ai.completion.0.role": "assistant",
        "gen_ai.completion.0.content": "So.",
    },
    "an OpenLLMetry decorator": {
        "traceloop.span.kind": "workflow",
        "traceloop.entity.input": {"args": ["Why?"], "kwargs": {}},
        "traceloop.entity.output": '"So."',
    },
    "Google ADK 1": {
        "gen_ai.request.model": "m",
        "gcp.vertex.agent.llm_request": {"contents": [{"role": "user", "parts": [{"text": "Why?"}]}]},
        "gcp.vertex.agent.llm_response": {
            "content": {"role": "model", "parts": [{"text": "Hmm.", "thought": True}, {"text": "So."}]}
        },
    },
    "OpenInference reasoning": {
        "openinference.span.kind": "LLM",
        "input.value": "Why?",
        f"{FLATTENED}role": "assistant",
        f"{FLATTENED}contents.0.message_content.type": "reasoning",
        f"{FLATTENED}contents.0.message_content.text": "Hmm.",
        f"{FLATTENED}contents.1.message_content.text": "So.",
    },
    "LangChain's plain messages": {
        "input.value": {"messages": [["user", "Why?"]]},
        "output.value": {"messages": [{"type": "human", "content": "Why?"}, {"type": "ai", "content": "So."}]},
    },
    "text before and after a call": {
        "input.value": "Why?",
        "output.value": [make_message("assistant", "Let me look.", CALL, RESULT, {"type": "text", "content": "So."})],
    },
}


@pytest.mark.parametrize("span_format", SPAN_FORMATS)
def test_span_format_yields_prompt_and_answer(span_format):
    digest = compute_span_digest(SPAN_FORMATS[span_format])
    assert (digest.prompt, digest.answer) == ("Why?", "So.")


@pytest.mark.parametrize(
    "events",
    [
        [
            ("gen_ai.content.prompt", {"gen_ai.prompt": "Why?"}),
            ("gen_ai.content.completion", {"gen_ai.completion": "So."}),
        ],
        [("gen_ai.client.inference.operation.details", make_chat_attributes("So."))],
        [
            ("gen_ai.user.message", {"gen_ai.event.content": '{"content": "Why?"}'}),
            ("gen_ai.choice", {"gen_ai.event.content": '{"message": {"content": "So."}}'}),
        ],
    ],
)
def test_span_events_yield_prompt_and_answer(events):
    digest = compute_span_digest({"gen_ai.operation.name": "chat"}, events)
    assert (digest.prompt, digest.answer) == ("Why?", "So.")


@pytest.mark.parametrize(
    "output",
    [
        {
            "messages": [
                {"type": "ai", "data": {"type": "ai", "content": "Let me look.", "tool_calls": [{"name": "a"}]}}
            ]
        },
        {"messages": [{"type": "ai", "content": "Let me look."}, {"type": "tool", "content": "x"}]},
        [make_message("assistant", "Let me look.", CALL, RESULT)],
        {"content": {"role": "model", "parts": [{"text": "Let me look."}, {"function_call": {"name": "a"}}]}},
        [{"role": "assistant", "content": [{"text": "Let me look."}, {"toolUse": {"name": "a"}}]}],
    ],
)
def test_text_accompanying_call_is_not_answer(output):
    assert compute_span_digest({"output.value": output}).answer == ""


def test_model_messages_override_object_dump():
    dump = json.dumps({"data": {"agent": {"messages": ["ChatMessage(_role=<ChatRole.USER: 'user'>)"]}}})
    root = make_span(
        TRACE_ID, 1, attributes={"openinference.span.kind": "CHAIN", "input.value": dump, "output.value": dump}
    )
    raw_events, _ = convert_spans(
        decode_json_spans(build_json_request([root, make_span(TRACE_ID, 2, 1, attributes=make_chat_attributes("So."))]))
    )
    digest = compute_digest(raw_event for _, raw_event in raw_events)
    assert (digest.prompt, digest.answer) == ("Why?", "So.")


def test_structured_result_is_answer():
    assert json.loads(compute_span_digest({"output.value": {"city": "Lyon", "type": "ai"}}).answer)["city"] == "Lyon"


@pytest.mark.parametrize(("reported_input", "expected_input"), [(130, 130), (20, 130)])
def test_input_tokens_include_cached_tokens(reported_input, expected_input):
    counts = {"input_tokens": reported_input, "cache_read_input_tokens": 80, "cache_write.input_tokens": 30}
    digest = compute_span_digest({f"gen_ai.usage.{name}": count for name, count in counts.items()})
    assert digest.summary.usage.tokens == (expected_input, 0, 80, 30)


def test_cli_collapses_spans_without_content(server, ana):
    trace_id = generate_trace_id()
    http_spans = [
        make_span(trace_id, 2, 1, "POST /inner"),
        make_span(trace_id, 4, 1, "GET /broken", status={"code": 2}),
    ]
    post_spans(
        ana,
        make_span(trace_id, 1, name="POST /ask"),
        *http_spans,
        make_span(trace_id, 3, 2, "chat", make_chat_attributes("So.")),
        final=True,
    )
    output = server.run_cli("trace", trace_id).stdout
    assert "POST /inner" not in output and "Omitted spans with no model or tool content: 1." in output
    assert all(text in output for text in ("node      POST /ask", "assistant   chat", "GET /broken"))
    assert "assistant     chat" in server.run_cli("trace", trace_id, "--full").stdout


WORDS = st.sampled_from(
    """role content parts type messages data kwargs args text user assistant ai tool message inputs output name TOOL LLM
    execute_tool gen_ai.choice gen_ai.user.message tool.output codex.tool_result codex.agent_response codex.user_prompt
    claude_code.tool claude_code.interaction claude_code.llm_request claude_code.assistant_response response prompt
    user_prompt duration_ms success event.name gen_ai.prompt.0.role llm.input_messages.0.message.role""".split()  # noqa: SIM905
)
MAPPED_NAMES = [name for convention in CONVENTIONS for names in convention.attributes.values() for name in names]
ROLE_NAMES = [convention.role_attribute for convention in CONVENTIONS if convention.role_attribute]
NAMES = WORDS | st.sampled_from(MAPPED_NAMES + ROLE_NAMES)
VALUES = st.recursive(
    st.none() | st.integers(-5, 2**62) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=10,
)
ATTRIBUTES = st.dictionaries(NAMES, VALUES | VALUES.map(json.dumps), max_size=6)
IDS = st.integers(1, 4).map("{:016x}".format)
TIMES = st.integers(0, 5).map(lambda second: second * 10**9)
EVENTS = st.lists(st.builds(lambda name, fields: {"name": name, **fields}, WORDS, ATTRIBUTES), max_size=2)
SPANS = st.builds(
    RawSpan,
    st.just(TRACE_ID),
    IDS,
    IDS | st.just(""),
    st.booleans(),
    WORDS,
    TIMES,
    TIMES,
    st.none(),
    ATTRIBUTES,
    EVENTS,
    st.just({}),
)
RECORDS = st.builds(RawLogRecord, st.just(TRACE_ID), IDS, WORDS, TIMES, VALUES, ATTRIBUTES)


@seed(7)
@settings(max_examples=200, deadline=None, database=None)
@given(st.lists(SPANS, min_size=1, max_size=4, unique_by=lambda span: span.span_id), st.lists(RECORDS, max_size=3))
def test_arbitrary_input_yields_rows_and_digest(spans, records):
    converted = [*convert_spans(spans)[0], *convert_log_records(records)[0]]
    raw_events = {raw_event.event.span_id: raw_event for _, raw_event in converted}.values()
    stored_events = [
        StoredEvent(raw_event.event, raw_event.at, seq=seq, execution_id="cmd_1")
        for seq, raw_event in enumerate(raw_events)
    ]
    assert len(build_rows(stored_events).rows) == len(raw_events) >= len(spans)
    digest = compute_digest(raw_events)
    assert isinstance(digest.prompt, str) and isinstance(digest.answer, str)
