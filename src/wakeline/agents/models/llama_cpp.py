"""Reads the context size of a llama.cpp server, whose Responses endpoint does not report that a response filled it."""

from contextlib import AsyncExitStack, suppress

import httpx2
import msgspec

from wakeline.agents.models.network import CONNECT_TIMEOUT_SECONDS, ProviderEndpoint
from wakeline.config import Profile


class _GenerationSettings(msgspec.Struct):
    n_ctx: int


class _Properties(msgspec.Struct):
    default_generation_settings: _GenerationSettings


def may_be_llama_cpp(profile: Profile) -> bool:
    """Whether `profile` may use the Responses endpoint of a llama.cpp server."""
    return profile.protocol in ("openai", "openai-responses") and profile.base_url is not None


class ContextSizeReader:
    """Reads `context_tokens` from the server's `/props` endpoint."""

    def __init__(self, profile: Profile, endpoint: ProviderEndpoint, resources: AsyncExitStack) -> None:
        self.context_tokens: int | None = None
        self._url = f"{endpoint.url.removesuffix('/v1')}/props"
        self._query = {"model": profile.model_name}
        self._http_client = endpoint.create_client(resources)
        self._is_other_server = False

    async def update_context_tokens(self) -> None:
        """Queries the server, unless its reply to the first query showed that it is not llama.cpp."""
        if self._is_other_server:
            return
        with suppress(httpx2.HTTPError, msgspec.DecodeError):
            response = await self._http_client.get(self._url, params=self._query, timeout=CONNECT_TIMEOUT_SECONDS)
            properties = msgspec.json.decode(response.content, type=_Properties)
            self.context_tokens = properties.default_generation_settings.n_ctx
        self._is_other_server = not self.context_tokens
