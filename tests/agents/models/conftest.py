import contextlib
from contextlib import AsyncExitStack

import pytest

from tests.support.model import ScriptedModel
from wakeline.agents.models import ModelRequest, open_model
from wakeline.config import Profile
from wakeline.core.messages import ToolSpec, UserMessage

READ_FILE = ToolSpec(
    "read_file", "Reads a file.", {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
)


class ModelCaller:
    """Calls a model as the agent loop does, and acts as the `RequestObserver`."""

    def __init__(self, model):
        self.model = model
        self.chunks = []
        self.retries = []
        self.discarded_usages = []

    def stream_text(self, chunk):
        self.chunks.append(chunk)

    def admit_request(self):
        return contextlib.nullcontext()

    def record_estimate(self, usage, *, is_complete):
        pass

    def record_discarded_usage(self, usage):
        self.discarded_usages.append(usage)

    def record_retry(self, reason, delay_ms):
        self.chunks.clear()
        self.retries.append((reason, delay_ms))

    async def send_prompt(self, prompt, *later_messages, tools=(READ_FILE,), output_schema=None):
        request = ModelRequest("Be brief.", [UserMessage(prompt), *later_messages], tools, output_schema)
        return await self.model.generate_response(request, self)


@pytest.fixture(params=["openai-chat", "openai-responses", "anthropic", "google", "ollama", "groq"])
def protocol(request):
    return request.param


@pytest.fixture
def server():
    with ScriptedModel() as server:
        yield server


@pytest.fixture
async def connect(server, protocol):
    async with AsyncExitStack() as stack:

        async def connect(**settings):
            defaults = {"model": f"{protocol}:scripted", "base_url": server.base_url(protocol), "max_retries": 1}
            model = await open_model(Profile(**defaults | settings))
            stack.push_async_callback(model.close)
            return ModelCaller(model)

        yield connect


@pytest.fixture
async def caller(connect):
    return await connect()
