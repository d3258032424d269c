"""The providers that a profile's `model` can name, as pydantic-ai spells them."""

import importlib
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_type_hints

from pydantic import TypeAdapter, ValidationError

Api = Literal["chat", "responses", "anthropic", "google", "groq", "mistral", "bedrock", "vertex"]


class Provider(NamedTuple):
    """`name` is the canonical name, shared by aliases, and `key_variable` the conventional variable for the key.

    `url` is empty if each account has its own. `api` selects the SDK; `chat` and `responses` are OpenAI's two APIs.
    """

    name: str
    key_variable: str | None
    url: str
    api: Api = "responses"


_OPENAI = Provider("openai", "OPENAI_API_KEY", "https://api.openai.com/v1")
_CHAT_API_URLS = {
    "alibaba": "https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
    "cerebras": "https://api.cerebras.ai/v1",
    "crusoe": "https://api.inference.crusoecloud.com/v1",
    "deepseek": "https://api.deepseek.com",
    "fireworks": "https://api.fireworks.ai/inference/v1",
    "moonshotai": "https://api.moonshot.ai/v1",
    "nebius": "https://api.studio.nebius.com/v1",
    "openrouter": "https://openrouter.ai/api/v1",
    "otari": "https://api.otari.ai/api/v1",
    "ovhcloud": "https://oai.endpoints.kepler.ai.cloud.ovh.net/v1",
    "sambanova": "https://api.sambanova.ai/v1",
    "stav": "https://api.stav.ai/v1",
    "together": "https://api.together.xyz/v1",
    "xai": "https://api.x.ai/v1",
    "zai": "https://api.z.ai/api/paas/v4",
}

PROVIDERS = {
    "openai": _OPENAI,
    "openai-chat": _OPENAI._replace(api="chat"),
    "openai-responses": _OPENAI,
    "anthropic": Provider("anthropic", "ANTHROPIC_API_KEY", "https://api.anthropic.com", "anthropic"),
    "google": Provider("google", "GOOGLE_API_KEY", "https://generativelanguage.googleapis.com", "google"),
    "google-cloud": Provider("google-cloud", None, "", "vertex"),
    "bedrock": Provider("bedrock", None, "", "bedrock"),
    "groq": Provider("groq", "GROQ_API_KEY", "https://api.groq.com/openai/v1", "groq"),
    "mistral": Provider("mistral", "MISTRAL_API_KEY", "https://api.mistral.ai/v1", "mistral"),
    "ollama": Provider("ollama", None, "http://localhost:11434/v1", "chat"),
    **{name: Provider(name, f"{name.upper()}_API_KEY", url, "chat") for name, url in _CHAT_API_URLS.items()},
    "heroku": Provider("heroku", "HEROKU_INFERENCE_KEY", "https://us.inference.heroku.com/v1", "chat"),
    "huggingface": Provider("huggingface", "HF_TOKEN", "https://router.huggingface.co/v1", "chat"),
    "meta": Provider("meta", "META_API_KEY", "https://api.meta.ai/v1"),
    "vercel": Provider("vercel", "VERCEL_AI_GATEWAY_API_KEY", "https://ai-gateway.vercel.sh/v1", "chat"),
    **{name: Provider(name, None, "", "chat") for name in ("azure", "litellm", "vllm")},
    "azure-responses": Provider("azure", None, ""),
    "demo": Provider("demo", None, ""),
}


def _format_hint(url: str, key_variable: str, protocol: str = "openai-chat") -> str:
    return f'write {protocol}:NAME, with base_url = "{url}" and api_key_env = "{key_variable}"'


_GATEWAY_HINT = "put a LiteLLM gateway in front, and write litellm:NAME with its base_url"
_BEDROCK_KEY_VARIABLE = "AWS_BEARER_TOKEN_BEDROCK"

# The alternative for each provider that needs a per-account URL, a sign-in or its own protocol.
UNSUPPORTED_PROVIDER_HINTS = {
    "bedrock-mantle": _format_hint(
        "https://bedrock-mantle.REGION.api.aws/openai/v1", _BEDROCK_KEY_VARIABLE, "openai-responses"
    ),
    "cloudflare": _format_hint("https://api.cloudflare.com/client/v4/accounts/ACCOUNT/ai/v1", "CLOUDFLARE_API_TOKEN"),
    "cohere": _format_hint("https://api.cohere.ai/compatibility/v1", "CO_API_KEY"),
    "snowflake": _format_hint("https://ACCOUNT.snowflakecomputing.com/api/v2/cortex/v1", "SNOWFLAKE_TOKEN"),
    "google-vertex": "write google-cloud:NAME",
    **dict.fromkeys(("google-gla", "google-interactions"), "write google:NAME"),
    "github": "GitHub Models has been retired, so choose another provider",
    "github-copilot": _GATEWAY_HINT,
    "claude-agent": 'write agent = "claude", and the model\'s name alone',
    **dict.fromkeys(("openai-codex", "openai-chatgpt"), 'write openai:NAME or agent = "codex", with an API key'),
}
# The recognized prefixes of an ACP agent's `vendor/name` model. Any other may be part of a gateway's model name.
ACP_VENDORS = ("openai", "anthropic", "google", "ollama")

# The pydantic-ai classes, under `pydantic_ai.models`, that declare the keys of `model_settings`: by provider or by API.
_SETTINGS_CLASSES = {
    "chat": ["openai.OpenAIChatModelSettings"],
    "responses": ["openai.OpenAIResponsesModelSettings"],
    "anthropic": ["anthropic.AnthropicModelSettings"],
    "google": ["google.GoogleModelSettings"],
    "groq": ["groq.GroqModelSettings"],
    "mistral": ["mistral.MistralModelSettings"],
    "bedrock": ["bedrock.BedrockModelSettings"],
    "vertex": ["google.GoogleModelSettings", "anthropic.AnthropicModelSettings"],
    "cerebras": ["openai.OpenAIChatModelSettings", "cerebras.CerebrasModelSettings"],
    "openrouter": ["openai.OpenAIChatModelSettings", "openrouter.OpenRouterModelSettings"],
    "zai": ["openai.OpenAIChatModelSettings", "zai.ZaiModelSettings"],
}
# Settings that Wakeline controls, and the profile key to use instead.
_RESERVED_SETTINGS = {
    "max_tokens": "max_output_tokens",
    "max_retries": "max_retries",
    "tool_choice": "tools",
    **dict.fromkeys(("timeout", "request_timeout", "first_event_timeout"), "timeout"),
}


def validate_model_settings(protocol: str, settings: Mapping[str, Any]) -> None:
    """Raises `ValueError` for a key that pydantic-ai would silently ignore, or a common key of the wrong type.

    It imports the provider's SDK, which takes about a second.
    """
    from pydantic_ai.settings import ModelSettings

    known_keys: set[str] = set()
    for path in _SETTINGS_CLASSES.get(protocol) or _SETTINGS_CLASSES[PROVIDERS[protocol].api]:
        module_name, class_name = path.split(".")
        try:
            module = importlib.import_module(f"pydantic_ai.models.{module_name}")
        except ImportError:
            raise ValueError(f"{protocol} requires an extra: pip install 'wakeline[{protocol}]'") from None
        known_keys |= getattr(module, class_name).__annotations__.keys()
    common_types = get_type_hints(ModelSettings)
    for key, value in settings.items():
        if key in _RESERVED_SETTINGS:
            raise ValueError(f"model_settings.{key} is not allowed; use the profile key {_RESERVED_SETTINGS[key]}")
        if key not in known_keys:
            raise ValueError(
                f"model_settings.{key} is not a setting of {protocol}; put other request fields in extra_body, or use "
                f"one of {', '.join(sorted(known_keys - _RESERVED_SETTINGS.keys()))}"
            )
        try:
            TypeAdapter(dict if key == "extra_body" else common_types.get(key, Any)).validate_python(value, strict=True)
        except ValidationError as error:
            raise ValueError(f"model_settings.{key} is invalid: {error.errors()[0]['msg']}") from None


def requires_responses_api(model_name: str, reasoning_effort: str | None) -> bool:
    """Whether OpenAI's Chat Completions API rejects tools for this model at this `reasoning_effort`."""
    # The name is checked first, because the import takes about a second.
    if not re.match(r"gpt-(5\.[4-9]|[6-9])", model_name):
        return False
    from pydantic_ai.providers.openai import OpenAIProvider

    model_profile = OpenAIProvider.model_profile(model_name) or {}
    if reasoning_effort is None:
        is_reasoning = model_profile.get("thinking_enabled_by_default")
    else:
        is_reasoning = reasoning_effort != "none" or model_profile.get("thinking_always_enabled")
    return bool(is_reasoning and model_profile.get("openai_chat_function_tools_require_reasoning_off"))
