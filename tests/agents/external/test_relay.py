import contextlib

import httpx2
import pytest

from tests.support.model import ScriptedModel
from wakeline.agents.external.relay import ModelRelay, RelayRoute, Upstream, generate_relay_token
from wakeline.agents.models.network import ProviderEndpoint
from wakeline.config import Profile

pytestmark = pytest.mark.anyio


async def test_stale_provider_connection_is_reopened():
    with ScriptedModel() as model:
        model.closes_reused_connections = True
        profile = Profile(model="openai-chat:scripted", base_url=model.base_url())
        upstream, token = Upstream(profile, ProviderEndpoint(profile, None), None), generate_relay_token()
        body = {"model": "scripted", "stream": True, "messages": [{"role": "user", "content": "hi"}]}
        relay = ModelRelay()
        await relay.start()
        client = httpx2.AsyncClient(base_url=relay.url, headers={"authorization": token}, trust_env=False)
        async with contextlib.aclosing(client):
            with relay.activate_token(token, RelayRoute(upstream, contextlib.nullcontext, lambda *_, is_final: None)):
                statuses = [(await client.post("/chat/completions", json=body)).status_code for _ in range(3)]
        await relay.close()
    assert (statuses, len(model.requests)) == ([200] * 3, 3)
