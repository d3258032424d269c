"""The differences between OpenAI-compatible servers and OpenAI's own."""

import json
from dataclasses import replace

import msgspec
import pytest
from aiohttp import web

from tests.support.model import ScriptedModel, call, respond_in_order, say
from tests.support.model.script import OUTPUT_TOKENS, RawResponse
from wakeline.config.providers import PROVIDERS
from wakeline.core.errors import ExecutionFailed
from wakeline.core.events import Usage
from wakeline.core.messages import AssistantMessage, ToolMessage, UserMessage

pytestmark = pytest.mark.anyio


@pytest.fixture
def protocol():
    return "openai-chat"


def make_stream(*events):
    return RawResponse(
        b": keep-alive\r\n\r\n" + b"".join(b"data:%b\r\n\r\n" % json.dumps(event).encode() for event in events)
    )


def make_text_chunk(content, **fields):
    return {"choices": [{"delta": {"content": content}}], **fields}


def make_finish_chunk(reason):
    return {"choices": [{"finish_reason": reason}]}


@pytest.mark.parametrize("reason", ["stop", "eos"])
async def test_minimal_stream_is_parsed(server, caller, reason):
    server.on("go", make_stream(make_text_chunk("a"), make_text_chunk("b"), make_finish_chunk(reason)))
    response = await caller.send_prompt("go")
    assert (response.message.text, response.usage, caller.chunks) == ("ab", Usage(), ["ab"])


async def test_running_usage_totals_are_not_summed(server, caller):
    def make_usage(output_tokens):
        return {"prompt_tokens": 9, "completion_tokens": output_tokens, "total_tokens": 9 + output_tokens}

    server.on(
        "go",
        make_stream(make_text_chunk("a", usage=make_usage(1)), {**make_finish_chunk("stop"), "usage": make_usage(2)}),
    )
    assert (await caller.send_prompt("go")).usage == Usage(9, 2)


async def test_huge_token_counts_are_clamped(server, caller):
    usage = {"prompt_tokens": 2**63, "completion_tokens": 5, "total_tokens": 2**63 + 5}
    server.on("go", make_stream(make_text_chunk("a"), {**make_finish_chunk("stop"), "usage": usage}))
    assert (await caller.send_prompt("go")).usage == Usage(2**40, 5)


@pytest.mark.parametrize(
    "last_chunk", [make_finish_chunk("abort"), {"error": {"message": "The engine died.", "code": 500}}]
)
async def test_stream_that_fails_midway_is_retried(server, caller, last_chunk):
    server.on("go", respond_in_order(make_stream(make_text_chunk("par"), last_chunk), say("whole")))
    assert (await caller.send_prompt("go")).message.text == "whole"


async def test_byte_order_mark_and_unclosed_body_are_tolerated(server, caller):
    events = [json.dumps(make_text_chunk("First")), json.dumps(make_finish_chunk("stop")), "[DONE]"]
    server.on("go", RawResponse("".join(f"data: {event}\n\n" for event in events).encode("utf-8-sig"), close_delay=600))
    assert ((await caller.send_prompt("go")).message.text, caller.retries) == ("First", [])


async def test_non_stream_body_is_quoted_in_error(server, connect):
    server.on("go", RawResponse(b'{"error": "Unexpected endpoint"}', "application/json"))
    with pytest.raises(ExecutionFailed, match="Unexpected endpoint"):
        await (await connect(max_retries=0)).send_prompt("go")


def make_call_chunk(id, name, arguments, index=0):
    call = {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}
    return {"choices": [{"delta": {"tool_calls": [call]}}]}


@pytest.mark.parametrize(
    "chunks",
    [
        [make_call_chunk("a", "one", "{}"), make_call_chunk("b", "one", "{"), make_call_chunk(None, None, "}")],
        [make_call_chunk("", "one", "{}"), make_call_chunk("", "one", "{}")],
        [
            make_call_chunk("a", "one", "{"),
            make_call_chunk("b", "one", "{", 1),
            make_call_chunk("a", "one", "}"),
            make_call_chunk("b", "one", "}", 1),
        ],
    ],
    ids=["one index", "one index and no ids", "names repeated"],
)
async def test_two_streamed_calls_are_not_merged(server, caller, chunks):
    server.on("go", make_stream(*chunks, make_finish_chunk("tool_calls")))
    assert [(call.name, call.arguments) for call in (await caller.send_prompt("go")).message.calls] == [
        ("one", "{}")
    ] * 2


@pytest.mark.parametrize("id", ["a", ""])
async def test_braces_in_arguments_start_no_call(server, caller, id):
    server.on(
        "go",
        make_stream(
            make_call_chunk(id, "one", '{"code": "{a}'),
            make_call_chunk(id, "one", ' {b}"}'),
            make_finish_chunk("tool_calls"),
        ),
    )
    assert [call.arguments for call in (await caller.send_prompt("go")).message.calls] == ['{"code": "{a} {b}"}']


@pytest.mark.parametrize("chunks", [[], [make_call_chunk("a", None, "{}")]], ids=["no call", "no name"])
async def test_text_before_missing_call_is_not_answer(server, caller, chunks):
    server.on(
        "go",
        respond_in_order(
            make_stream(make_text_chunk("Let me check."), *chunks, make_finish_chunk("tool_calls")), say("whole")
        ),
    )
    assert (await caller.send_prompt("go")).message.text == "whole"


async def test_think_tags_are_excluded_from_answer(server, caller):
    server.on(
        "go",
        make_stream(
            make_text_chunk("<think>"),
            make_text_chunk("Hmm."),
            make_text_chunk("</think>"),
            make_text_chunk("Yes."),
            make_finish_chunk("stop"),
        ),
    )
    assert (await caller.send_prompt("go")).message.text == "".join(caller.chunks) == "Yes."


async def test_multi_megabyte_line_is_read(server, caller):
    server.on("go", say("x" * 5_000_000))
    assert len((await caller.send_prompt("go")).message.text) == 5_000_000


def make_full_chunk(finish_reason=None, **fields):
    choice = {"index": 0, "delta": fields, "finish_reason": finish_reason}
    return {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "scripted", "choices": [choice]}


REASONING_DETAIL = {"type": "reasoning.text", "text": "Hmm.", "signature": "c2ln", "format": "anthropic-claude-v1"}
MISTRAL_THINKING = {"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]}


@pytest.mark.parametrize(
    ("model", "field", "value"),
    [
        ("openrouter:anthropic/claude-sonnet-4.5", "reasoning_details", [REASONING_DETAIL | {"index": 0}]),
        ("deepseek:deepseek-reasoner", "reasoning_content", "Hmm."),
        ("mistral:magistral-medium-latest", "content", [MISTRAL_THINKING]),
    ],
)
async def test_reasoning_is_returned_in_provider_field(server, connect, model, field, value):
    function = {"name": "read_file", "arguments": "{}"}
    call_chunk = make_full_chunk(
        "tool_calls", tool_calls=[{"index": 0, "id": "a1b2c3d4e", "type": "function", "function": function}]
    )
    server.on("go", make_stream(make_full_chunk(**{field: value}), call_chunk), say("Done."))
    caller = await connect(model=model)
    message = msgspec.json.decode(msgspec.json.encode((await caller.send_prompt("go")).message), type=AssistantMessage)
    assert (message.text, caller.chunks) == ("", [])

    await caller.send_prompt("go", message, ToolMessage("a1b2c3d4e", "read_file", "A"))
    sent_value = server.requests[1].body["messages"][2][field]
    assert sent_value == value if isinstance(value, str) else sent_value[0].items() >= value[0].items()


async def test_openrouter_request_enables_prompt_cache(server, connect):
    await (await connect(model="openrouter:anthropic/claude-sonnet-4.5")).send_prompt("go")
    assert "cache_control" in server.requests[0].body["messages"][-1]["content"][-1]


@pytest.mark.parametrize("is_in_stream", [False, True])
@pytest.mark.parametrize(
    ("status", "metadata", "code", "cause"),
    [
        (400, {"raw": '{"error": {"message": "tools.0 is invalid"}}'}, "provider_error", "tools.0 is invalid"),
        (400, {"raw": '{"error": {"message": "prompt is too long"}}'}, "context_overflow", "prompt is too long"),
        (403, {"reasons": ["harassment"], "flagged_input": "text"}, "content_filtered", "harassment"),
    ],
)
async def test_openrouter_error_metadata_gives_cause(server, connect, is_in_stream, status, metadata, code, cause):
    body = {"error": {"code": status, "message": "Provider returned error", "metadata": metadata}}
    rejection = RawResponse(json.dumps(body).encode(), "application/json", status=status)
    server.on("go", make_stream(make_full_chunk(content="a"), body) if is_in_stream else rejection)
    with pytest.raises(ExecutionFailed, match=cause) as exc_info:
        await (await connect(model="openrouter:vendor/scripted")).send_prompt("go")
    assert exc_info.value.code == code


async def test_llama_cpp_responses_endpoint(server, connect):
    """Its events have no indexes, and its function calls no item id. It requires `type` on an assistant message."""
    response_fields = {"id": "resp_1", "object": "response"}
    item = {"type": "function_call", "call_id": "fc_1", "name": "read_file"}
    completed_item = {**item, "arguments": '{"path": "a"}'}
    usage = {"input_tokens": 9, "output_tokens": 5, "total_tokens": 14}
    events = [
        {"type": "response.created", "response": {**response_fields, "status": "in_progress"}},
        {
            "type": "response.output_item.added",
            "item": {"type": "message", "id": "m", "role": "assistant", "content": []},
        },
        {"type": "response.output_text.delta", "item_id": "m", "delta": "Reading."},
        {"type": "response.output_text.done", "item_id": "m", "text": "Reading."},
        {"type": "response.output_item.added", "item": {**item, "arguments": ""}},
        {"type": "response.function_call_arguments.delta", "item_id": "fc_1", "delta": completed_item["arguments"]},
        {"type": "response.output_item.done", "item": completed_item},
        {
            "type": "response.completed",
            "response": {**response_fields, "status": "completed", "output": [completed_item], "usage": usage},
        },
    ]
    server.on("go", make_stream(*events))
    response = await (await connect(model="openai:local")).send_prompt("one", AssistantMessage("1"), UserMessage("go"))
    assert (response.message.text, response.usage) == ("Reading.", Usage(9, 5))
    assert [(tool_call.id, tool_call.arguments) for tool_call in response.message.calls] == [("fc_1", '{"path": "a"}')]
    assert {"type": "message", "role": "assistant", "content": "1"} in server.requests[0].body["input"]

    with pytest.raises(ExecutionFailed, match="max_output_tokens"):
        await (await connect(model="openai:local", max_output_tokens=5)).send_prompt("go")


@pytest.mark.parametrize(
    ("name", "usage_fields"),
    [
        ("groq", {"x_groq": {"usage": {"prompt_tokens": 9, "completion_tokens": 5, "total_tokens": 14}}}),
        ("mistral", {"usage": {"prompt_tokens": 9, "completion_tokens": 5, "total_tokens": 14}}),
        (
            "xai",
            {
                "usage": {
                    "prompt_tokens": 9,
                    "completion_tokens": 2,
                    "total_tokens": 14,
                    "completion_tokens_details": {"reasoning_tokens": 3},
                }
            },
        ),
    ],
)
async def test_provider_specific_usage_is_parsed(server, connect, name, usage_fields):
    server.on("go", make_stream(make_full_chunk(content="a"), make_full_chunk("stop") | usage_fields))
    assert (await (await connect(model=f"{name}:scripted")).send_prompt("go")).usage == Usage(9, 5)


@pytest.mark.parametrize(
    "name",
    [
        "azure-responses",
        "meta",
        "groq",
        "mistral",
        *(name for name, provider in PROVIDERS.items() if provider.api == "chat"),
    ],
)
async def test_each_compatible_provider_completes_tool_call(server, connect, name):
    server.on("read", call("read_file", {"path": "a"}), lambda request: say(request.results[0]))
    caller = await connect(model=f"{name}:vendor/{name}")
    message = (await caller.send_prompt("read")).message
    [tool_call] = message.calls
    response = await caller.send_prompt(
        "read", message, ToolMessage(tool_call.id, tool_call.name, "its text", failed=False)
    )
    assert (response.message.text, server.requests[0].body["model"]) == ("its text", f"vendor/{name}")


@pytest.mark.parametrize(("serves_properties", "context_tokens"), [(True, None), (True, 2000), (False, 4096)])
async def test_response_that_fills_context_is_overflow(connect, serves_properties, context_tokens):
    """The server reports the response as completed."""

    async def get_properties(request):
        return web.json_response({"default_generation_settings": {"n_ctx": 4096}})

    with ScriptedModel(routes=[web.get("/props", get_properties)] if serves_properties else []) as server:
        server.on("fits", replace(say("whole"), input_tokens=4000))
        server.on("fills", replace(say("par"), input_tokens=4096 - OUTPUT_TOKENS))
        caller = await connect(model="openai:local", base_url=server.base_url(), context_tokens=context_tokens)
        with pytest.raises(ExecutionFailed) as exc_info:
            await caller.send_prompt("fills")
        assert exc_info.value.code == "context_overflow"
        assert (await caller.send_prompt("fits")).message.text == "whole"
        assert caller.model.context_tokens == (context_tokens or 4096)
