"""Ollama drops the oldest messages of a prompt that exceeds its context length, and reports no error."""

import json
import random
from dataclasses import replace

import pytest
from aiohttp import web

from tests.support.model import ScriptedModel, say
from wakeline.core.errors import ExecutionFailed
from wakeline.core.messages import AssistantMessage, ToolCall, ToolMessage

pytestmark = pytest.mark.anyio

LINE = "the quick brown foxes jumped over a fence\n"


@pytest.fixture
def protocol():
    return "ollama"


def create_ollama(context_length, *, serves_status=True):
    """Returns a mock Ollama server, whose answer says whether it read the whole prompt."""

    async def get_status(request):
        return web.json_response({"models": [{"name": "scripted:latest", "context_length": context_length}]})

    def respond(request):
        fixed_tokens = len(json.dumps(request.body["tools"])) // 4
        sizes = [len(text) // 4 + 5 for _, text in request.conversation]
        is_whole = fixed_tokens + sum(sizes) <= context_length
        while len(sizes) > 1 and fixed_tokens + sum(sizes) > context_length:
            del sizes[0]
        input_tokens = fixed_tokens + sum(sizes)
        return replace(
            say(str(is_whole)), input_tokens=input_tokens if input_tokens <= context_length else context_length // 2
        )

    return ScriptedModel(respond, routes=[web.get("/api/ps", get_status)] if serves_status else [])


@pytest.fixture
def server(request):
    with create_ollama(request.param[0], serves_status=request.param[1]) as server:
        yield server


@pytest.mark.parametrize(
    ("server", "context_length"),
    [((4096, True), 4096), ((4096, False), 4096), ((16384, True), 16384)],
    indirect=["server"],
)
async def test_response_to_truncated_prompt_is_rejected(caller, context_length):
    rng, outcomes = random.Random(1), set()
    for _ in range(60):
        prompt, *results = (LINE * int(rng.random() ** 3 * context_length / 8 + 1) for _ in range(rng.randint(1, 5)))
        steps = []
        for index, text in enumerate(results):
            steps += (
                AssistantMessage("", (ToolCall(f"c{index}", "read_file", "{}"),)),
                ToolMessage(f"c{index}", "read_file", text),
            )
        try:
            outcomes.add((await caller.send_prompt(prompt, *steps)).message.text)
        except ExecutionFailed as failure:
            outcomes.add(failure.code)
            assert "OLLAMA_CONTEXT_LENGTH" in failure.message
            assert len(prompt + "".join(results)) // 4 > context_length * 0.6
    assert outcomes == {"True", "context_overflow"}
    assert caller.model.context_tokens == context_length
