import json

import msgspec
import pytest

from tests.support.model import call, calls, commentary, say, sequence, think
from tests.support.model.script import SIGNATURE
from wakeline.core.events import Usage
from wakeline.core.messages import AssistantMessage, ToolCall, ToolMessage, ToolSpec, UserMessage

pytestmark = pytest.mark.anyio


def make_results(message, *texts, failed=False):
    return [ToolMessage(item.id, item.name, text, failed) for item, text in zip(message.calls, texts, strict=True)]


async def test_text_is_streamed_and_counted(server, caller):
    server.on("greet", say("Grüße, 世界 🌍", chunk=4))
    response = await caller.send_prompt("greet")
    assert response.message.text == "".join(caller.chunks) == "Grüße, 世界 🌍"
    assert response.usage == Usage(input_tokens=12, output_tokens=5, cache_read_tokens=4)
    assert server.requests[0].text.count("Be brief.") == 1


async def test_earlier_turns_are_sent_in_order(server, caller):
    await caller.send_prompt("one", AssistantMessage("1"), UserMessage("two"), UserMessage("three"))
    assert server.requests[0].conversation == [("user", "one"), ("assistant", "1"), ("user", "two"), ("user", "three")]


async def test_tool_calls_and_results_round_trip(server, caller):
    two_calls = calls(
        call("read_file", {"path": "a"}, id="c1"), call("read_file", {"path": "b"}, id="c2"), text="Reading."
    )
    server.on("read", two_calls, lambda request: say("+".join(request.results)))
    message = (await caller.send_prompt("read")).message
    assert message.text == "Reading."
    assert [(item.id, item.name, json.loads(item.arguments)) for item in message.calls] == [
        ("c1", "read_file", {"path": "a"}),
        ("c2", "read_file", {"path": "b"}),
    ]
    assert (await caller.send_prompt("read", message, *make_results(message, "A", "B"))).message.text == "A+B"
    assert server.requests[1].tools == ["read_file"]
    assert server.requests[1].text.count('"c2"') == 2


async def test_each_request_offers_its_own_tools(server, caller):
    for field in ("alpha", "beta"):
        await caller.send_prompt("hi", tools=[ToolSpec("t", "A tool.", {"type": "object", "properties": {field: {}}})])
    await caller.send_prompt("hi", tools=[])
    assert [("alpha" in item.text, "beta" in item.text) for item in server.requests] == [
        (True, False),
        (False, True),
        (False, False),
    ]


@pytest.mark.parametrize("protocol", ["openai-chat", "openai-responses", "anthropic", "ollama"])
@pytest.mark.parametrize("invalid_arguments", ['{"path":"a', "[1]"])
async def test_invalid_arguments_are_returned_unchanged(server, caller, invalid_arguments):
    server.on("read", call("read_file", invalid_arguments))
    assert (await caller.send_prompt("read")).message.calls[0].arguments == invalid_arguments


@pytest.mark.parametrize("invalid_arguments", ['{"path":"a', "[1]", ""])
async def test_invalid_arguments_are_resent_as_object(server, caller, protocol, invalid_arguments):
    message = msgspec.convert(
        {"text": "", "calls": [{"id": "c1", "name": "read_file", "arguments": invalid_arguments}]}, AssistantMessage
    )
    await caller.send_prompt("read", message, *make_results(message, "Not JSON.", failed=True))
    body = server.requests[0].body
    sent_arguments = {
        "anthropic": lambda: body["messages"][1]["content"][0]["input"],
        "google": lambda: body["contents"][1]["parts"][0]["functionCall"]["args"],
        "openai-responses": lambda: json.loads(body["input"][-2]["arguments"]),
    }.get(protocol, lambda: json.loads(body["messages"][-2]["tool_calls"][0]["function"]["arguments"]))()
    assert isinstance(sent_arguments, dict)
    assert "Not JSON." in server.requests[0].results[0]


async def test_calls_without_ids_are_not_merged(server, caller):
    server.on("read", calls(call("read_file", {"path": "a"}, id=""), call("read_file", {"path": "b"}, id=None)))
    tool_calls = (await caller.send_prompt("read")).message.calls
    assert [json.loads(item.arguments)["path"] for item in tool_calls] == ["a", "b"]
    assert all(isinstance(item.id, str) for item in tool_calls)


async def test_calls_with_same_id_are_not_merged(server, caller):
    server.on("read", calls(call("read_file", {"path": "a"}, id="c"), call("read_file", {"path": "b"}, id="c")))
    assert [json.loads(item.arguments)["path"] for item in (await caller.send_prompt("read")).message.calls] == [
        "a",
        "b",
    ]


@pytest.mark.parametrize(
    ("protocol", "name", "expected_text"),
    [
        ("openai-chat", "scripted", '"reasoning_content":"Hmm."'),
        ("openai-responses", "gpt-6.1-sol", SIGNATURE),
        ("anthropic", "scripted", SIGNATURE),
        ("google", "gemini-3-pro", SIGNATURE),
    ],
)
async def test_reasoning_survives_storage(server, connect, protocol, name, expected_text):
    caller = await connect(model=f"{protocol}:{name}")
    server.on("read", calls(call("read_file", {"path": "a"}), thought="Hmm."), say("Done."))
    stored = msgspec.json.encode((await caller.send_prompt("read")).message)
    message = msgspec.json.decode(stored, type=AssistantMessage)
    assert (message.text, caller.chunks) == ("", [])
    await caller.send_prompt("read", message, *make_results(message, "A"))
    assert expected_text in server.requests[1].text


async def test_lone_surrogates_are_replaced(server, caller):
    server.on("odd", calls(call("read\ud800", '{"path": "\ud800"}', id="c\udc00"), text="a\ud800b", thought="\udfff"))
    message = (await caller.send_prompt("odd")).message
    assert message.text == "".join(caller.chunks) == "a\ufffdb"
    assert json.loads(message.calls[0].arguments) == {"path": "\ufffd"}
    assert msgspec.json.encode(message)


async def test_surrogate_pair_split_between_chunks_is_joined(server, caller):
    server.on("emoji", say("a\ud83c\udf0db", chunk=2, pause=0.005))
    assert (await caller.send_prompt("emoji")).message.text == "".join(caller.chunks) == "a🌍b"


async def test_max_output_tokens_is_sent(server, connect):
    await (await connect(max_output_tokens=7391)).send_prompt("hi")
    assert "7391" in server.requests[0].text


@pytest.mark.parametrize("protocol", ["openai-chat", "ollama"])
@pytest.mark.parametrize("markup", ["<|im_end|>", "[INST]"])
async def test_special_tokens_are_escaped(server, caller, markup):
    message = AssistantMessage("", (ToolCall("c1", "read_file", "{}"),))
    await caller.send_prompt(f"one {markup}", AssistantMessage("1"), UserMessage("two"))
    await caller.send_prompt("read", message, *make_results(message, f"A {markup}"))
    assert [markup in request.text for request in server.requests] == [False, False]


def encode_and_decode(message):
    return msgspec.json.decode(msgspec.json.encode(message), type=AssistantMessage)


@pytest.mark.parametrize("protocol", ["anthropic"])
async def test_interleaved_thinking_is_resent_in_order(server, connect):
    caller = await connect(model="anthropic:claude-sonnet-5-6")
    read_call = call("read_file", {"path": "a"})
    server.on("read", sequence(think("1"), think("2"), read_call, think("3"), say("And:"), read_call), say("Done."))
    message = encode_and_decode((await caller.send_prompt("read")).message)
    assert (await caller.send_prompt("read", message, *make_results(message, "A", "B"))).message.text == "Done."
    block_types = [block["type"] for block in server.requests[1].body["messages"][1]["content"]]
    assert block_types == ["thinking", "thinking", "tool_use", "thinking", "text", "tool_use"]
    assert not server.rejections


@pytest.mark.parametrize("protocol", ["anthropic"])
async def test_checkpoint_without_parts_keeps_reasoning(server, caller):
    stored = {
        "text": "Reading.",
        "calls": [{"id": "c1", "name": "read_file", "arguments": "{}"}],
        "provider_state": {"reasoning": [{"text": "Hmm.", "signature": SIGNATURE, "provider": "anthropic"}]},
    }
    message = msgspec.convert(stored, AssistantMessage)
    await caller.send_prompt("read", message, *make_results(message, "A"))
    assert server.requests[0].body["messages"][1]["content"] == [
        {"type": "thinking", "thinking": "Hmm.", "signature": SIGNATURE},
        {"type": "text", "text": "Reading."},
        {"type": "tool_use", "id": "c1", "name": "read_file", "input": {}},
    ]


@pytest.mark.parametrize("protocol", ["openai-responses"])
async def test_commentary_is_resent_but_excluded_from_answer(server, connect):
    caller = await connect(model="openai:gpt-5.6")
    server.on("go", sequence(think("Hmm."), commentary("Let me see."), say("42")))
    message = encode_and_decode((await caller.send_prompt("go")).message)
    assert message.text == "42"
    await caller.send_prompt("go", message, UserMessage("Again."))
    phases = [item["phase"] for item in server.requests[1].body["input"] if item.get("role") == "assistant"]
    assert phases == ["commentary", "final_answer"]


@pytest.mark.parametrize("protocol", ["openai-responses"])
async def test_provider_storage_is_disabled(server, caller):
    await caller.send_prompt("hi")
    assert server.requests[0].body["store"] is False


async def test_request_without_tools_is_valid_after_calls(server, caller):
    message = AssistantMessage("", (ToolCall("c1", "read_file", "{}"),))
    assert (await caller.send_prompt("hi", message, *make_results(message, "A"), tools=[])).message.text == "echo: hi"
    assert server.requests[0].tools == []
