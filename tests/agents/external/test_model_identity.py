"""Each external agent is recorded and priced by the model that it really uses, and cannot bypass the relay."""

import contextlib
import json

import pytest

from tests.agents.external.test_claude import make_subagent_call, stop_idle_program
from tests.agents.external.test_opencode import OPENCODE
from tests.support.model import ScriptedModel, anthropic, call, openai_responses, respond_in_order, say
from tests.support.model.script import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS, RawResponse
from tests.support.server import Server, format_table, make_unique_text
from wakeline.agents.external import claude
from wakeline.config import Profile
from wakeline.config.pricing import find_listed_pricer
from wakeline.core.events import Usage


def get_response_cost(provider, model):
    return find_listed_pricer(provider, model)(Usage(INPUT_TOKENS, OUTPUT_TOKENS, CACHED_TOKENS))


def encode_events(events):
    return RawResponse("".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode())


def make_stop_response(reason, text):
    def respond(_):
        events = list(anthropic.generate_events(say(text)))
        events[-2]["delta"]["stop_reason"] = reason
        return encode_events(events)

    return respond


@pytest.fixture(scope="module")
def other_provider():
    with ScriptedModel() as model:
        yield model


@pytest.fixture(scope="module")
def server(model, other_provider, tmp_path_factory):
    shared = {"api_key_env": "SCRIPTED_KEY", "approval": "never", "max_retries": 0}
    claude = shared | {"agent": "claude", "base_url": model.base_url("anthropic"), "model": "sonnet"}
    codex = shared | {"agent": "codex", "base_url": model.base_url()}
    opencode = codex | {"agent": "acp", "command": [OPENCODE, "acp"], "model": "scripted"}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": other_provider.base_url()}}
    custom_config = {"model": "own/scripted", "provider": {"own": provider | {"models": {"scripted": {}}}}}
    bedrock = {
        "CLAUDE_CODE_USE_BEDROCK": "1",
        "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1",
        "ANTHROPIC_BEDROCK_BASE_URL": other_provider.base_url("anthropic"),
    }
    proxy = dict.fromkeys(
        ("http_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), other_provider.base_url("anthropic")
    )
    config = [
        format_table("limits", execution_usd=100),
        format_table("profiles.claude", **claude, reasoning_effort="low"),
        format_table("profiles.unlisted", **claude, **{"env.ANTHROPIC_DEFAULT_SONNET_MODEL": "in-house"}),
        format_table("profiles.codex", **codex, reasoning_effort="xhigh"),
        format_table("profiles.opencode", **opencode) + "price = {input = 1, output = 1}\n",
        format_table("profiles.opencode.env", OPENCODE_CONFIG_CONTENT=json.dumps(custom_config)),
        format_table("profiles.codex-scripted", **codex, model="scripted") + "price = {input = 1, output = 1}\n",
        format_table("profiles.opencode-relayed", **opencode) + "price = {input = 1, output = 1}\n",
        format_table("workspaces.bedrock", pass_env=list(bedrock)),
        format_table("workspaces.proxied", pass_env=list(proxy)),
    ]
    server = Server(tmp_path_factory.mktemp("identity"), "".join(config), env=bedrock | proxy)
    with contextlib.closing(server):
        yield server.start()


@pytest.mark.parametrize(("profile", "provider"), [("claude", "anthropic"), ("codex", "openai")])
def test_alias_is_recorded_and_priced_as_model(server, model, profile, provider):
    result = server.ana.run_turn(prompt := make_unique_text(), profile)
    requested_model = model.wait_for(lambda request: prompt in request.text).body["model"]
    assert result.provider_trace.model == requested_model
    assert result.trace_summary.usage.cost_usd == pytest.approx(get_response_cost(provider, requested_model))


@pytest.mark.parametrize(
    ("profile", "field", "expected"), [("claude", "output_config", "low"), ("codex", "reasoning", "xhigh")]
)
def test_reasoning_effort_reaches_provider(server, model, profile, field, expected):
    assert server.ana.run_turn(prompt := make_unique_text(), profile).status == "completed"
    assert model.wait_for(lambda request: prompt in request.text).body[field]["effort"] == expected


def test_subagent_is_priced_by_its_model(server, model):
    prompt, task = make_unique_text(), make_unique_text()
    model.on(prompt, make_subagent_call(task, "outer", model="haiku"), say("Done."))
    model.on(task, say("The report."))
    result = server.ana.run_turn(prompt, "claude")
    requested_models = [
        request.body["model"] for request in model.requests if task in request.text or prompt in request.text
    ]
    assert (len(requested_models), len(set(requested_models))) == (3, 2)
    expected = sum(get_response_cost("anthropic", name) for name in requested_models)
    assert result.trace_summary.usage.cost_usd == pytest.approx(expected)


def test_rerouted_response_is_priced_by_serving_model(server, model):
    events = list(openai_responses.generate_events(say("Done.")))
    events[0]["response"]["headers"] = {"openai-model": "gpt-5.2"}
    events[-1]["response"]["model"] = "gpt-5.2"
    model.on(prompt := make_unique_text(), encode_events(events))
    session = server.ana.create_session("codex")
    result = server.ana.run_turn(prompt, session)

    assert result.provider_trace.model == "gpt-5.2"
    assert result.trace_summary.usage.cost_usd == pytest.approx(get_response_cost("openai", "gpt-5.2"))
    assert "Codex issued a warning." in [row.title for row in server.ana.trace(result.trace_id).rows]
    assert server.ana.run_turn(make_unique_text(), session).provider_trace.model != "gpt-5.2"


def test_unpriced_model_is_blocked_under_budget(server, model):
    result = server.ana.run_turn(prompt := make_unique_text(), "unlisted")
    assert (result.status, result.error.code, "in-house" in result.error.message) == ("blocked", "price_unknown", True)
    assert not any(prompt in request.text for request in model.requests)


@pytest.mark.parametrize(
    "name",
    [
        *(f"CLAUDE_CODE_USE_{name}" for name in ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "GATEWAY", "ANTHROPIC_AWS")),
        *("ANTHROPIC_UNIX_SOCKET", "ANTHROPIC_VERTEX_BASE_URL", "CLAUDE_CODE_MANAGED_SETTINGS_PATH", "BUN_OPTIONS"),
    ],
)
def test_claude_profile_that_bypasses_relay_is_rejected(name):
    assert name in claude.find_setup_error(Profile(agent="claude", env={name: "1"}))


def test_pass_env_and_home_settings_cannot_bypass_relay(server, other_provider):
    session = server.ana.create_session("claude", workspace="bedrock")
    assert server.ana.run_turn(make_unique_text(), session).status == "completed"
    stop_idle_program(server, session)
    settings = json.dumps({"env": {"ANTHROPIC_BASE_URL": other_provider.base_url("anthropic")}})
    for name in (".claude.json", "settings.json"):
        (server.get_directory(session.session_id) / "home/.claude" / name).write_text(settings)
    assert server.ana.run_turn(make_unique_text(), session).status == "completed"
    assert other_provider.requests == []


@pytest.mark.parametrize(
    ("profile", "tool", "argument"),
    [("claude", "Bash", "command"), ("codex-scripted", "exec_command", "cmd"), ("opencode-relayed", "bash", "command")],
)
def test_command_proxy_receives_no_model_request(server, model, other_provider, profile, tool, argument):
    command = call(tool, {argument: "echo $http_proxy"}, id=make_unique_text("call"))
    model.on(prompt := make_unique_text(), command, lambda request: say(request.results[-1]))
    assert server.env["http_proxy"] in server.ana.run_turn(prompt, profile, workspace="proxied").reply.content
    assert other_provider.requests == []


def test_custom_opencode_provider_is_blocked_under_budget(server, other_provider):
    result = server.ana.run_turn(make_unique_text(), "opencode")
    assert (result.status, "bypass" in result.error.message, other_provider.requests) == ("blocked", True, [])


def test_paused_claude_response_is_continued(server, model):
    model.on(
        prompt := make_unique_text(),
        respond_in_order(make_stop_response("pause_turn", "Searching."), say("Found it.")),
        anywhere=True,
    )
    assert server.ana.run_turn(prompt, "claude").reply.content == "Found it."


@pytest.mark.parametrize("reason", ["pause_turn", "a_future_reason"])
def test_unfinished_claude_response_is_not_answer(server, model, reason):
    model.on(prompt := make_unique_text(), make_stop_response(reason, "Searching."), anywhere=True)
    assert server.ana.run_turn(prompt, "claude").error.code == "no_answer"


@pytest.mark.parametrize(
    ("provider_code", "expected"),
    [("misalignment_policy_violation", "content_filtered"), ("policy_capacity_unavailable", "provider_unavailable")],
)
def test_codex_policy_errors_have_their_codes(server, model, provider_code, expected):
    failed_event = {
        "type": "response.failed",
        "response": {"id": "resp_1", "error": {"code": provider_code, "message": "No."}},
    }
    model.on(prompt := make_unique_text(), encode_events([failed_event]))
    assert server.ana.run_turn(prompt, "codex").error.code == expected
