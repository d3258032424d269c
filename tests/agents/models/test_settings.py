"""The profile keys that become request fields, and structured output."""

import pytest
from pydantic import ValidationError

from tests.support.model import fail, respond_in_order, say
from wakeline.config import Profile

pytestmark = pytest.mark.anyio

SCHEMA = {
    "type": "object",
    "properties": {"team": {"type": "string"}, "note": {"type": "string"}},
    "required": ["team"],
}


def get_field(body, path):
    for key in path.split("."):
        body = body.get(key, {})
    return body


async def test_sampling_settings_and_extra_headers_are_sent(server, connect, protocol):
    settings = {"top_p": 0.25, "extra_headers": {"X-Team": "search"}}
    await (await connect(temperature=0, model_settings=settings)).send_prompt("hi")
    [request] = server.requests
    assert request.headers.get("anthropic-version") in (None, "2023-06-01")
    fields = request.body["generationConfig"] if protocol == "google" else request.body
    assert (fields["temperature"], fields.get("top_p") or fields["topP"]) == (0, 0.25)
    assert request.headers["X-Team"] == "search"


@pytest.mark.parametrize(
    ("protocol", "name", "effort", "path", "expected"),
    [
        ("openai-chat", "local", "high", "reasoning_effort", "high"),
        ("openai-chat", "gpt-5.6", "none", "reasoning_effort", "none"),
        ("openai-responses", "gpt-5.6", "low", "reasoning.effort", "low"),
        ("anthropic", "claude-sonnet-5-6", "low", "output_config.effort", "low"),
        ("google", "gemini-3-pro", "low", "generationConfig.thinkingConfig.thinking_level", "LOW"),
        ("openrouter", "anthropic/claude-sonnet-4.5", "low", "reasoning.effort", "low"),
    ],
)
async def test_reasoning_effort_is_sent_in_provider_field(server, connect, protocol, name, effort, path, expected):
    await (await connect(model=f"{protocol}:{name}", reasoning_effort=effort)).send_prompt("hi")
    assert get_field(server.requests[0].body, path) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"agent": "codex", "temperature": 0}, 'temperature applies only to agent = "builtin"'),
        ({"agent": "claude", "context_tokens": 9000}, "context_tokens applies only to"),
        ({"agent": "claude", "model_settings": {"seed": 1}}, "model_settings applies only to"),
        ({"model_settings": {"top_pp": 1}}, "top_pp is not a setting of openai.*top_p"),
        ({"model_settings": {"anthropic_effort": "low"}}, "anthropic_effort is not a setting of openai"),
        ({"model_settings": {"top_p": "high"}}, "top_p is invalid"),
        ({"model_settings": {"extra_body": 1}}, "extra_body is invalid"),
        ({"model_settings": {"max_tokens": 9}}, "use the profile key max_output_tokens"),
        ({"context_tokens": 4000, "max_output_tokens": 4000}, "less than context_tokens"),
        ({"model": "openai-chat:gpt-5.6"}, 'write model = "openai:gpt-5.6"'),
        ({"model": "openai-chat:gpt-5.4", "reasoning_effort": "low"}, 'write model = "openai:gpt-5.4"'),
        ({"model": "openai-chat:gpt-6.1-sol", "reasoning_effort": "none"}, 'write model = "openai:gpt-6.1-sol"'),
    ],
)
def test_invalid_setting_is_rejected_at_load(settings, message):
    with pytest.raises(ValidationError, match=message):
        Profile(**{"model": "openai:gpt-5.6", **settings})


@pytest.mark.parametrize("name", ["openrouter", "cerebras", "zai", "groq", "mistral", "bedrock", "google-cloud"])
def test_common_settings_are_valid_for_each_provider(name):
    settings = {"seed": 1, "top_p": 1, "stop_sequences": ["a"], "cache": "1h", "thinking": True}
    assert Profile(model=f"{name}:scripted", model_settings=settings).model_settings == settings


@pytest.mark.parametrize(
    ("protocol", "name", "path"),
    [
        ("openai-chat", "gpt-4o", "response_format.json_schema.schema"),
        ("openai-responses", "gpt-5.6", "text.format.schema"),
        ("anthropic", "claude-sonnet-5-6", "output_config.format.schema"),
        ("google", "gemini-3-pro", "generationConfig.responseJsonSchema"),
    ],
)
async def test_output_schema_is_sent_with_tools(server, connect, protocol, name, path):
    await (await connect(model=f"{protocol}:{name}")).send_prompt("hi", output_schema=SCHEMA)
    [request] = server.requests
    schema = get_field(request.body, path)
    assert (list(schema["properties"]), schema["required"], request.tools) == (
        ["team", "note"],
        ["team"],
        ["read_file"],
    )


@pytest.mark.parametrize(
    ("protocol", "name"), [("openai-chat", "local"), ("ollama", "qwen3"), ("google", "gemini-2.5-scripted")]
)
async def test_output_schema_is_omitted_if_it_prevents_calls(server, connect, protocol, name):
    caller = await connect(model=f"{protocol}:{name}")
    await caller.send_prompt("hi", output_schema=SCHEMA)
    await caller.send_prompt("hi", output_schema=SCHEMA, tools=[])
    assert ["team" in request.text for request in server.requests] == [False, True]


@pytest.mark.parametrize("protocol", ["anthropic"])
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": SCHEMA},
        {"type": "object"},
        {"type": "object", "properties": {"counts": {"type": "object", "additionalProperties": {"type": "integer"}}}},
        {**SCHEMA, "required": ["undeclared"]},
    ],
)
async def test_unenforceable_schema_is_not_sent(server, connect, schema):
    """The provider would narrow each of these schemas."""
    await (await connect(model="anthropic:claude-sonnet-5-6")).send_prompt("hi", output_schema=schema)
    assert ["output_config" in request.body for request in server.requests] == [False]


@pytest.mark.parametrize("protocol", ["openai-chat"])
async def test_rejected_schema_is_omitted_on_retry(server, caller):
    server.on("hi", respond_in_order(fail(400, "response_format is not supported"), say("{}")))
    assert (await caller.send_prompt("hi", output_schema=SCHEMA, tools=[])).message.text == "{}"
    assert ["response_format" in request.body for request in server.requests] == [True, False]
