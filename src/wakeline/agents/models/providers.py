"""Builds each provider's pydantic-ai model. A builder imports only its own SDK.

The builders run in a thread, so they also preload what the libraries would load on the event loop at the first request.
"""

from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

from pydantic_ai.models import Model, infer_model
from pydantic_ai.profiles.openai import OpenAIModelProfile
from pydantic_ai.providers import Provider, infer_provider_class
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from wakeline.agents.models.backend import Backend
from wakeline.agents.models.cloud import build_bedrock_model, build_vertex_model
from wakeline.agents.models.network import PLACEHOLDER_KEY, ProviderEndpoint
from wakeline.config import Profile
from wakeline.config.providers import PROVIDERS

# pydantic-ai's classes for these use gRPC and a process-wide HTTP client, so they would ignore `base_url` and the
# endpoint's proxy and headers. Both providers also serve Chat Completions.
_COMPATIBLE_PROFILES = {
    "huggingface": OpenAIModelProfile(openai_chat_supports_max_completion_tokens=False),
    "xai": OpenAIModelProfile(),
}
_CHAT_STREAM_PROFILE = OpenAIModelProfile(
    openai_chat_streaming_requires_finish_reason=True,
    # A server that reports usage more than once reports running totals, which must not be added up.
    openai_chat_streaming_repeats_usage_totals=True,
)


def create_backend(profile: Profile, endpoint: ProviderEndpoint, resources: AsyncExitStack) -> Backend:
    """Creates the backend for `profile`, and registers its HTTP clients with `resources`."""
    _load_usage_formats()
    model = _BUILDERS[PROVIDERS[profile.protocol].api](profile, endpoint, resources)
    settings = build_settings(profile, model)
    if profile.protocol == "openai-chat" and not profile.model_settings:
        from wakeline.agents.models.chat_completions import ChatBackend

        return ChatBackend(model, settings)
    return Backend(model, settings)


def build_settings(profile: Profile, model: Model) -> ModelSettings:
    """Returns Wakeline's default settings for the provider, overridden by the keys of `profile`."""
    api = PROVIDERS[profile.protocol].api
    settings: dict[str, Any] = {}
    if api == "responses":
        # By default the provider would store the unredacted prompts.
        settings["openai_store"] = False
    elif api in ("anthropic", "bedrock", "vertex") or profile.protocol == "openrouter":
        # Each step sends the whole turn again, and these providers cache a prompt only on request.
        settings["cache"] = True
        if api == "anthropic" and profile.base_url and not any("cache" in key for key in profile.model_settings):
            # Gateways accept breakpoints on messages, but not all accept the top-level `cache_control`.
            settings["anthropic_cache_messages"] = True
    if profile.max_output_tokens:
        settings["max_tokens"] = profile.max_output_tokens
    if profile.temperature is not None:
        settings["temperature"] = profile.temperature
    if effort := profile.reasoning_effort:
        is_known_to_reason = model.profile.get("supports_thinking") or model.profile.get("thinking_always_enabled")
        if api in ("chat", "responses") and not is_known_to_reason:
            # pydantic-ai would drop `thinking` for a model that it does not know, such as a local one.
            settings["openai_reasoning_effort"] = effort
        else:
            settings["thinking"] = effort != "none" and effort
    return cast(ModelSettings, settings | profile.model_settings)


def _load_usage_formats() -> None:
    empty_response = {"model": "", "usage": {"input_tokens": 0, "output_tokens": 0}}
    RequestUsage.extract(empty_response, provider="anthropic", provider_url="", provider_fallback="anthropic")


def _create_openai_provider(profile: Profile, endpoint: ProviderEndpoint, resources: AsyncExitStack) -> Provider[Any]:
    from openai import AsyncOpenAI
    from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider

    http_client = endpoint.create_client(resources)
    client = AsyncOpenAI(api_key=PLACEHOLDER_KEY, base_url=endpoint.url, http_client=http_client, max_retries=0)
    provider_class: Callable[..., Provider[AsyncOpenAI]] = (
        partial(OpenAICompatibleProvider, profile.provider, profile=_COMPATIBLE_PROFILES[profile.provider])
        if profile.provider in _COMPATIBLE_PROFILES
        else infer_provider_class(profile.provider)
    )
    return provider_class(openai_client=client)


def _build_chat_model(profile: Profile, endpoint: ProviderEndpoint, resources: AsyncExitStack) -> Model:
    from wakeline.agents.models.chat_completions import ChatCompletionsClient

    provider = _create_openai_provider(profile, endpoint, resources)
    completions = ChatCompletionsClient(endpoint)
    resources.push_async_callback(completions.close)
    provider.client.chat = SimpleNamespace(completions=completions)
    model_id = f"openai-chat:{profile.model_name}" if profile.provider in _COMPATIBLE_PROFILES else profile.model
    inferred = infer_model(model_id, lambda _: provider)
    model_class: Callable[..., Model] = type(inferred)
    return model_class(profile.model_name, provider=provider, profile=inferred.profile | _CHAT_STREAM_PROFILE)


def _build_responses_model(profile: Profile, endpoint: ProviderEndpoint, resources: AsyncExitStack) -> Model:
    from wakeline.agents.models.responses import ResponsesClient

    provider = _create_openai_provider(profile, endpoint, resources)
    provider.client.responses = ResponsesClient(provider.client.responses)
    return infer_model(profile.model, lambda _: provider)


def _build_anthropic_model(profile: Profile, endpoint: ProviderEndpoint, resources: AsyncExitStack) -> Model:
    from anthropic import AsyncAnthropic
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    http_client = endpoint.create_client(resources)
    # The SDK's default API version rejects the sampling parameters.
    has_sampling = profile.temperature is not None or profile.model_settings.keys() & {"temperature", "top_p", "top_k"}
    headers = {"anthropic-version": "2023-06-01"} if has_sampling else None
    client = AsyncAnthropic(
        api_key=PLACEHOLDER_KEY, base_url=endpoint.url, http_client=http_client, max_retries=0, default_headers=headers
    )
    _ = client.beta.messages
    return AnthropicModel(profile.model_name, provider=AnthropicProvider(anthropic_client=client))


def _build_google_model(profile: Profile, endpoint: ProviderEndpoint, resources: AsyncExitStack) -> Model:
    from google.genai.types import HttpRetryOptions
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    provider = GoogleProvider(
        api_key=PLACEHOLDER_KEY,
        base_url=endpoint.url,
        http_client=endpoint.create_client(resources),
        retry_options=HttpRetryOptions(attempts=1),
    )
    return GoogleModel(profile.model_name, provider=provider)


def _build_groq_model(profile: Profile, endpoint: ProviderEndpoint, resources: AsyncExitStack) -> Model:
    import httpx
    from groq import AsyncGroq
    from pydantic_ai.models.groq import GroqModel
    from pydantic_ai.providers.groq import GroqProvider

    http_client: Any = endpoint.create_client(resources, path="/chat/completions", library=httpx)
    client = AsyncGroq(api_key=PLACEHOLDER_KEY, base_url=endpoint.url, http_client=http_client, max_retries=0)
    _ = client.chat.completions
    return GroqModel(profile.model_name, provider=GroqProvider(groq_client=client))


def _build_mistral_model(profile: Profile, endpoint: ProviderEndpoint, resources: AsyncExitStack) -> Model:
    from pydantic_ai.models.mistral import MistralModel
    from pydantic_ai.providers.mistral import MistralProvider

    http_client = endpoint.create_client(resources, path="/chat/completions")
    provider = MistralProvider(api_key=PLACEHOLDER_KEY, base_url=endpoint.url, http_client=http_client)
    _ = provider.client.chat
    return MistralModel(profile.model_name, provider=provider)


_BUILDERS: dict[str, Callable[[Profile, ProviderEndpoint, AsyncExitStack], Model]] = {
    "chat": _build_chat_model,
    "responses": _build_responses_model,
    "anthropic": _build_anthropic_model,
    "google": _build_google_model,
    "groq": _build_groq_model,
    "mistral": _build_mistral_model,
    "bedrock": build_bedrock_model,
    "vertex": build_vertex_model,
}
