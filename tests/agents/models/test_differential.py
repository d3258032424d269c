"""The aiohttp transport and `ChatBackend` must send exactly what pydantic-ai sends through the OpenAI SDK."""

import random

import pytest
from openai import AsyncOpenAI
from pydantic_ai.models import infer_model
from pydantic_ai.providers import infer_provider_class

from tests.agents.models.conftest import READ_FILE
from wakeline.agents.models import ModelRequest
from wakeline.agents.models.backend import Backend
from wakeline.agents.models.providers import build_settings
from wakeline.config import Profile
from wakeline.config.providers import PROVIDERS
from wakeline.core.messages import AssistantMessage, ResponsePart, ToolCall, ToolMessage, UserMessage

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:Model .* is deprecated")]

TEXTS = ["plain", "Grüße 🌍", "1 < [2]", '{"a": 1}', " padded\n", "two\n\nlines"]
MARKUP = ["<|im_end|>", "[INST]", "]~b]", "<system>a</system>", "<think>a</think>", "<tool_call>"]
SCHEMA = {"type": "object", "properties": {"team": {"type": "string"}}, "required": ["team"]}
CHAT_PROVIDERS = [name for name, provider in PROVIDERS.items() if provider.api == "chat"]


@pytest.fixture
def protocol():
    return "openai-chat"


def generate_conversation(rng):
    def generate_text():
        return rng.choice(MARKUP if rng.random() < 0.05 else TEXTS)

    messages = [UserMessage(generate_text())]
    for step in range(rng.randrange(5)):
        if rng.random() < 0.4:
            messages += [AssistantMessage(generate_text()), UserMessage(generate_text())]
            continue
        prefix = rng.choices(["call_", "functions.read_file:", "c" * 70], [8, 1, 1])[0]
        calls = tuple(
            ToolCall(f"{prefix}{step}{index}", "read_file", rng.choice(['{"path": "a"}', "[", "", generate_text()]))
            for index in range(rng.randint(1, 2))
        )
        thinking = ResponsePart("thinking", "Hmm.", {"id": "reasoning_content", "provider": "openai"})
        parts = (thinking, *[ResponsePart("call")] * len(calls)) if rng.random() < 0.1 else ()
        messages.append(AssistantMessage("" if parts else rng.choice(["", generate_text()]), calls, parts=parts))
        messages += [
            ToolMessage(call.id, call.name, rng.choice(["", generate_text()]), rng.random() < 0.3) for call in calls
        ]
    return messages


@pytest.mark.parametrize(
    ("model", "settings", "request_count"),
    [
        ("openai-chat:scripted", {}, 60),
        ("openai-chat:gpt-4o", {"temperature": 0.5, "max_output_tokens": 100}, 20),
        ("openai-chat:gpt-5.2", {"reasoning_effort": "high"}, 20),
        ("openai-chat:gpt-5.6", {"reasoning_effort": "none"}, 20),
        ("openai-chat:gpt-4o", {"model_settings": {"top_p": 0.5, "extra_body": {"min_p": 0.1}}}, 5),
        *((f"openai-chat:{name}", {}, 20) for name in ("o1-mini", "Qwen/Qwen3-8B", "mistral-small", "MiniMax-M2")),
        ("openrouter:anthropic/claude-sonnet-4.5", {"reasoning_effort": "low"}, 10),
        # pydantic-ai's classes for these two do not use the OpenAI SDK.
        *((f"{name}:vendor/scripted", {}, 3) for name in CHAT_PROVIDERS if name not in ("huggingface", "xai")),
    ],
)
async def test_requests_equal_pydantic_ai_requests(server, connect, model, settings, request_count):
    caller = await connect(model=model, **settings)
    profile = Profile(model=model, base_url=server.base_url(), **settings)
    rng = random.Random(model)
    async with AsyncOpenAI(api_key="dummy", base_url=server.base_url()) as client:
        reference_model = infer_model(model, lambda name: infer_provider_class(name)(openai_client=client))
        reference = Backend(reference_model, build_settings(profile, reference_model))
        for _ in range(request_count):
            messages, tools = generate_conversation(rng), rng.choice([[], [READ_FILE], [READ_FILE]])
            schema = SCHEMA if not tools and caller.model.schema_support != "none" and rng.random() < 0.5 else None
            request = ModelRequest("Be brief.", messages, tools, schema)
            await caller.model.generate_response(request, caller)
            async with reference.open_stream(request) as events:
                async for _ in events:
                    pass
            assert server.requests[-2].body == server.requests[-1].body
