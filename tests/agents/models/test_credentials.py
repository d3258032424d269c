import subprocess
import sys

import pytest

from wakeline.agents.models import open_model
from wakeline.config import Profile
from wakeline.core.errors import ExecutionBlocked

pytestmark = pytest.mark.anyio

AMBIENT_VARIABLES = [
    "OPENAI_API_KEY",
    "OPENAI_ADMIN_KEY",
    "OPENAI_ORG_ID",
    "OPENAI_PROJECT_ID",
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "GOOGLE_API_KEY",
    "GEMINI_API_KEY",
    "OLLAMA_API_KEY",
]


@pytest.fixture(autouse=True)
def set_ambient_variables(monkeypatch, server):
    for name in AMBIENT_VARIABLES:
        monkeypatch.setenv(name, "ambient")
    for name in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, "Authorization: Bearer ambient\nX-Api-Key: ambient\nX-Gateway-Key: ambient")
    for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "OLLAMA_BASE_URL"):
        monkeypatch.setenv(name, f"{server.base_url()}/ambient")


async def test_keyless_server_receives_no_ambient_credentials(server, connect):
    await (await connect()).send_prompt("hi")
    assert "ambient" not in str(server.requests[0].headers)


async def test_only_named_key_is_sent(server, connect, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", " dummy-key\n")
    await (await connect(api_key_env="TEAM_KEY")).send_prompt("hi")
    headers = server.requests[0].headers
    assert {"dummy-key", "Bearer dummy-key"} & set(headers.values())
    assert "ambient" not in str(headers)


@pytest.mark.parametrize(("value", "code"), [(" ", "missing_credential"), ("“dummy”", "credential_rejected")])
async def test_unusable_key_blocks_and_names_variable(monkeypatch, value, code):
    monkeypatch.setenv("ANTHROPIC_API_KEY", value)
    with pytest.raises(ExecutionBlocked, match="ANTHROPIC_API_KEY") as exc_info:
        await open_model(Profile(model="anthropic:scripted"))
    assert exc_info.value.code == code


def test_package_import_loads_no_sdk():
    code = "import sys, wakeline.agents.models; print(*sys.modules)"
    module_names = subprocess.run(
        [sys.executable, "-c", code], env={}, capture_output=True, text=True, check=True
    ).stdout
    assert not {"pydantic_ai", "openai", "anthropic", "google.genai", "aiohttp"} & set(module_names.split())
