import asyncio
import socket
import threading

import pytest

from tests.support.model import block_until, call, end_early, fail, respond_in_order, say
from tests.support.model.script import RawResponse
from wakeline.agents.models import failures, network
from wakeline.core.backoff import compute_backoff
from wakeline.core.errors import ExecutionBlocked, ExecutionFailed

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def shorten_backoff(monkeypatch):
    monkeypatch.setattr(failures, "compute_backoff", lambda retry_count: compute_backoff(retry_count) // 60)


async def get_failure(caller):
    with pytest.raises(ExecutionFailed) as exc_info:
        await caller.send_prompt("go")
    return exc_info.value


async def test_retry_after_is_honored(server, caller):
    server.on("go", respond_in_order(fail(429, "Slow down.", {"Retry-After": "1"}), say("ok")))
    assert (await caller.send_prompt("go")).message.text == "ok"
    [(reason, delay_ms)] = caller.retries
    assert "Slow down." in reason
    assert 1000 <= delay_ms <= 1200


async def test_retry_after_beyond_timeout_fails_immediately(server, caller):
    server.on("go", fail(429, headers={"Retry-After": "86400"}))
    assert (await get_failure(caller)).code == "rate_limited"
    assert caller.retries == []


@pytest.mark.parametrize(
    "first_step", [fail(500), fail(503), end_early("par"), end_early("par", reset=True), end_early("")], ids=repr
)
async def test_transient_failure_is_retried(server, caller, first_step):
    server.on("go", respond_in_order(first_step, say("whole")))
    assert (await caller.send_prompt("go")).message.text == "whole"
    assert (caller.chunks, len(caller.retries)) == (["whole"], 1)


async def test_partial_text_is_streamed_but_not_returned(server, connect):
    caller = await connect(max_retries=0)
    server.on("go", end_early("par"))
    assert (await get_failure(caller)).code == "provider_unavailable"
    assert caller.chunks == ["par"]


@pytest.mark.parametrize(
    ("step", "code"),
    [(fail(429), "rate_limited"), (fail(500), "provider_unavailable"), (end_early("par"), "provider_unavailable")],
)
async def test_retries_are_exhausted(server, connect, step, code):
    caller = await connect(max_retries=3)
    server.on("go", step)
    failure = await get_failure(caller)
    assert (type(failure), failure.code, len(server.requests)) == (ExecutionFailed, code, 4)
    assert caller.retries[0][1] < caller.retries[2][1]


@pytest.mark.parametrize("stalled_step", [block_until(threading.Event(), say("never")), say("slow", chunk=1, pause=60)])
async def test_stalled_stream_times_out(server, connect, monkeypatch, stalled_step):
    monkeypatch.setattr(network, "READ_TIMEOUT_SECONDS", 0.05)
    caller = await connect()
    server.on("go", stalled_step)
    assert (await get_failure(caller)).code == "provider_unavailable"
    assert len(caller.retries) == 1


async def test_connection_refused(connect):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        caller = await connect(base_url=f"http://{address}")
        failure = await get_failure(caller)
    assert (failure.code, len(caller.retries)) == ("provider_unavailable", 1)
    assert address in failure.message


@pytest.mark.parametrize(
    ("step", "error_type", "code"),
    [
        (fail(401), ExecutionBlocked, "credential_rejected"),
        (fail(403), ExecutionBlocked, "credential_rejected"),
        (fail(404), ExecutionBlocked, "model_not_found"),
        (fail(402), ExecutionBlocked, "quota_exhausted"),
        (fail(400), ExecutionFailed, "provider_error"),
        (say("par", finish="length"), ExecutionFailed, "output_truncated"),
        (say("par", finish="filter"), ExecutionFailed, "content_filtered"),
    ],
)
async def test_permanent_failure_is_not_retried(server, caller, step, error_type, code):
    server.on("go", step)
    failure = await get_failure(caller)
    assert (type(failure), failure.code, len(server.requests)) == (error_type, code, 1)


@pytest.mark.parametrize(
    ("protocol", "step", "code"),
    [
        ("openai-chat", fail(429, "You exceeded your current quota", code="insufficient_quota"), "quota_exhausted"),
        ("openai-chat", fail(400, "Too long.", code="context_length_exceeded"), "context_overflow"),
        ("openai-chat", fail(400, "This model's maximum context length is 4096 tokens."), "context_overflow"),
        ("openai-chat", fail(400, "the request exceeds the available context size"), "context_overflow"),
        ("openai-responses", fail(400, "Too long.", code="context_length_exceeded"), "context_overflow"),
        ("anthropic", fail(400, "prompt is too long: 250000 tokens > 200000 maximum"), "context_overflow"),
        ("anthropic", fail(400, "Your credit balance is too low to access the Anthropic API."), "quota_exhausted"),
        ("google", fail(400, "API key not valid. Please pass a valid API key."), "credential_rejected"),
        (
            "google",
            fail(400, "The input token count (2000000) exceeds the maximum number of tokens allowed (1048576)."),
            "context_overflow",
        ),
    ],
)
async def test_provider_specific_errors_are_classified(server, caller, step, code):
    server.on("go", step)
    assert (await get_failure(caller)).code == code


OVERFLOW_MESSAGES = {
    "xAI": "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
    "Together": "The input (265330 tokens) is longer than the model's context length (262144 tokens).",
    "Together, older": "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8193.",
    "Groq": "Please reduce the length of the messages or completion.",
    "LiteLLM": "litellm.ContextWindowExceededError: litellm.BadRequestError: the request is too large",
    "LiteLLM to Anthropic": "prompt is too long: 213462 tokens > 200000 maximum",
    "LiteLLM to Bedrock": "Input is too long for requested model.",
    "LiteLLM to Gemini": "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
    "OpenAI": "Your input exceeds the context window of this model.",
    "llama.cpp": "request (5010 tokens) exceeds the available context size (4096 tokens), try increasing it",
    "llama.cpp, unsplittable": "input (5010 tokens) is larger than the max context size (4096 tokens). skipping",
    "LM Studio": "The number of tokens to keep from the initial prompt is greater than the context length.",
    "OpenAI, Chat Completions": "Input tokens exceed the configured limit of 272000 tokens.",
    "llama.cpp, shared cache": "Context size has been exceeded.",
    "LM Studio, older": "However, the model is loaded with context length of only 4096 tokens, which is not enough.",
    "MiniMax": "invalid params, context window exceeds limit",
    "Moonshot": "Invalid request: Your request exceeded model token limit: 262144",
    "Alibaba": "Range of input length should be [1, 129024]",
    "Z.ai": "Prompt exceeds max length",
}


@pytest.mark.parametrize("protocol", ["openai-chat"])
async def test_context_overflow_messages_are_recognized(server, caller):
    codes = {}
    for provider, message in OVERFLOW_MESSAGES.items():
        server.on("go", fail(400, message))
        codes[provider] = (await get_failure(caller)).code
    assert codes == dict.fromkeys(OVERFLOW_MESSAGES, "context_overflow")


@pytest.mark.parametrize("protocol", ["anthropic"])
async def test_window_exceeded_finish_reason_is_overflow(server, caller):
    server.on("go", say("par", finish="model_context_window_exceeded"))
    assert (await get_failure(caller)).code == "context_overflow"


async def test_stale_connection_reopens_without_retry(server, connect):
    caller = await connect(max_retries=0)
    server.closes_reused_connections = True
    for _ in range(3):
        responses = await asyncio.gather(*(caller.send_prompt("go") for _ in range(3)))
        assert [response.message.text for response in responses] == ["echo: go"] * 3
    assert len(server.requests) == 9


async def test_provider_message_is_truncated_at_word_boundary(server, caller):
    server.on("go", fail(400, "Bad \ud800 field. " + "secret-word " * 10_000))
    message = (await get_failure(caller)).message
    assert "field." in message
    assert message.endswith("secret-word …")
    assert len(message.encode()) < 2_200


@pytest.mark.parametrize("protocol", ["google"])
async def test_malformed_gemini_call_is_retried(server, caller):
    server.on("go", respond_in_order(call("read_file", '{"path":"a'), call("read_file", {"path": "a"})))
    assert len((await caller.send_prompt("go")).message.calls) == 1
    assert "MALFORMED_FUNCTION_CALL" in caller.retries[0][0]


@pytest.mark.parametrize(
    "step",
    [
        RawResponse(b"<html>Sign in</html>", "text/html"),
        RawResponse(b'data: {"choices": [{"del\n\n'),
        RawResponse(b"data: [1]\n\n"),
        RawResponse(b'data: {"choices": ["a"], "type": "content_block_delta", "candidates": 1}\n\n'),
        RawResponse(b""),
    ],
    ids=lambda step: step.body.decode(),
)
async def test_malformed_response_has_error_code(server, caller, step):
    server.on("go", step)
    assert (await get_failure(caller)).code == "provider_unavailable"
