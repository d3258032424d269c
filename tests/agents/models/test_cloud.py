"""Bedrock and Vertex AI, with dummy credentials. No test may reach a metadata server or any other host."""

import json
import os
import socket

import pytest
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.model import ScriptedModel, call, calls, end_early, fail, respond_in_order, say
from tests.support.model.script import SIGNATURE
from wakeline.config import Profile
from wakeline.core.errors import ExecutionBlocked, ExecutionFailed
from wakeline.core.events import Usage
from wakeline.core.messages import ToolMessage

pytestmark = pytest.mark.anyio

BEDROCK_MODEL = "bedrock:us.anthropic.claude-sonnet-4-5-20250929-v1:0"


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("AWS_", "BOTO_", "GOOGLE_", "GCE_", "CLOUDSDK_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    # With this set, google-auth reads that file or fails, and never tries the metadata server.
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "google.json"))
    resolve = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **kwargs):
        assert host in ("127.0.0.1", b"127.0.0.1"), f"An SDK tried to reach {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)


@pytest.fixture
def server():
    async def issue_token(request):
        return web.json_response({"access_token": "dummy-token", "expires_in": 3600})

    with ScriptedModel(routes=[web.post("/token", issue_token)]) as server:
        yield server


@pytest.fixture
def protocol():
    return "bedrock"


@pytest.fixture
def credentials(monkeypatch, tmp_path, server):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "ambient")
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {
        "type": "service_account",
        "project_id": "dummy-project",
        "client_email": "dummy@example.com",
        "private_key": key.decode(),
        "token_uri": f"{server.base_url('google-cloud')}/token",
    }
    (tmp_path / "google.json").write_text(json.dumps(account))


@pytest.mark.parametrize(
    ("model", "authorization"),
    [
        (BEDROCK_MODEL, "AWS4-HMAC-SHA256 Credential=dummy-id/"),
        ("google-cloud:gemini-3.8-flash", "Bearer dummy-token"),
        ("google-cloud:claude-sonnet-4-5", "Bearer dummy-token"),
    ],
)
async def test_tool_call_and_reasoning_round_trip(server, connect, credentials, model, authorization):
    server.on("read", calls(call("read_file", {"path": "a"}), thought="Hmm."), lambda request: say(request.results[0]))
    caller = await connect(model=model)
    message = (await caller.send_prompt("read")).message
    response = await caller.send_prompt("read", message, ToolMessage(message.calls[0].id, "read_file", "its text"))

    assert (response.message.text, response.usage) == ("its text", Usage(12, 5, 4))
    assert SIGNATURE in server.requests[1].text
    assert server.requests[1].headers["Authorization"].startswith(authorization)
    assert caller.model.context_tokens >= 200_000
    assert Profile(model=model).get_pricer()(response.usage) > 0


@pytest.mark.parametrize(
    ("model", "header", "expected"),
    [(BEDROCK_MODEL, "Authorization", "Bearer dummy"), ("google-cloud:gemini-3-pro", "x-goog-api-key", "dummy")],
)
async def test_api_key_replaces_cloud_credentials(server, connect, monkeypatch, model, header, expected):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    monkeypatch.setenv("TEAM_KEY", "dummy")
    await (await connect(model=model, api_key_env="TEAM_KEY")).send_prompt("hi")
    assert server.requests[0].headers[header] == expected


@pytest.mark.parametrize(
    ("model", "region", "message"),
    [
        (BEDROCK_MODEL, "", "set AWS_REGION"),
        (BEDROCK_MODEL, "eu-west-1", "No AWS credentials"),
        ("google-cloud:gemini-3-pro", "", "google.json was not found"),
    ],
)
async def test_missing_configuration_blocks_and_is_named(connect, monkeypatch, model, region, message):
    monkeypatch.setenv("AWS_REGION", region)
    with pytest.raises(ExecutionBlocked, match=message):
        await connect(model=model)


async def test_bedrock_failures_are_classified(server, connect, credentials):
    caller = await connect(model=BEDROCK_MODEL, max_retries=0)
    for step, code in [
        (fail(400, "Input is too long for requested model."), "context_overflow"),
        (say("par", finish="model_context_window_exceeded"), "context_overflow"),
        (say("par", finish="length"), "output_truncated"),
        (fail(403), "credential_rejected"),
        (fail(429), "rate_limited"),
        (fail(503), "provider_unavailable"),
        (end_early("par"), "provider_unavailable"),
        (end_early("par", reset=True), "provider_unavailable"),
    ]:
        server.requests.clear()
        server.on("go", respond_in_order(step, say("never")))
        with pytest.raises(ExecutionFailed) as exc_info:
            await caller.send_prompt("go")
        assert (exc_info.value.code, len(server.requests)) == (code, 1)
