"""Detects when Ollama has truncated a prompt, which its Chat Completions endpoint does without an error.

Ollama drops the fewest oldest messages that make the prompt fit, and reports the token count of what remains.
"""

import re
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from urllib.parse import urlsplit

import httpx2
import msgspec

from wakeline.agents.models.base import ModelRequest
from wakeline.agents.models.network import CONNECT_TIMEOUT_SECONDS, ProviderEndpoint
from wakeline.config import Profile
from wakeline.core.errors import ExecutionFailed
from wakeline.core.events import Usage
from wakeline.core.messages import get_texts

_DEFAULT_CONTEXT_TOKENS = 4_096
# Approximates a tokenizer on prose, code and encoded data alike: a word, or any other single character.
_TOKEN = re.compile(r"[A-Z]?[a-z]{1,7}|\S|\n")
_TEMPLATE_TOKENS_PER_MESSAGE = 8
# Bounds on the ratio of the true token count to the estimate.
_MAX_RATIO, _MIN_RATIO = 1.5, 0.2


class _LoadedModel(msgspec.Struct):
    name: str
    context_length: int = 0


class _LoadedModels(msgspec.Struct):
    models: list[_LoadedModel]


def is_local_ollama(profile: Profile, endpoint: ProviderEndpoint) -> bool:
    """Whether `profile` uses a local Ollama model. Cloud models reject a long prompt and do not truncate it."""
    is_cloud = urlsplit(endpoint.url).hostname == "ollama.com" or profile.model_name.endswith(("-cloud", ":cloud"))
    return profile.protocol == "ollama" and not is_cloud


class TruncationDetector:
    """Compares each response's reported token count with an estimate for the whole request."""

    def __init__(self, profile: Profile, endpoint: ProviderEndpoint, resources: AsyncExitStack) -> None:
        self._profile = profile
        self._status_url = f"{endpoint.url.removesuffix('/v1')}/api/ps"
        self._http_client = endpoint.create_client(resources)
        self._has_queried = False
        self._server_context_tokens: int | None = None

    @property
    def context_tokens(self) -> int | None:
        """The server's context length. It is None before the first response, which loads the model."""
        if self._server_context_tokens or not self._has_queried:
            return self._server_context_tokens
        return self._profile.context_tokens or _DEFAULT_CONTEXT_TOKENS

    async def check_response(self, request: ModelRequest, usage: Usage) -> None:
        """Raises `context_overflow` unless `usage` shows that the model read the whole prompt."""
        await self._update_context_tokens()
        window = self.context_tokens or _DEFAULT_CONTEXT_TOKENS
        fixed_tokens = _estimate_tokens(request.instructions, msgspec.json.encode(request.tools).decode())
        message_tokens = [_estimate_tokens(*get_texts(message)) for message in request.messages]
        if _may_be_truncated(fixed_tokens, message_tokens, usage, window):
            raise ExecutionFailed(
                "context_overflow",
                f"The prompt may exceed Ollama's context length of {window} tokens, beyond which Ollama drops "
                "messages. Raise OLLAMA_CONTEXT_LENGTH on the server, and set context_tokens to the same value.",
            )

    async def _update_context_tokens(self) -> None:
        name = self._profile.model_name.lower()
        # A gateway in front of Ollama may not serve this path.
        with suppress(httpx2.HTTPError, msgspec.DecodeError):
            response = await self._http_client.get(self._status_url, timeout=CONNECT_TIMEOUT_SECONDS)
            for model in msgspec.json.decode(response.content, type=_LoadedModels).models:
                if model.name.lower() in (name, f"{name}:latest") and model.context_length:
                    self._server_context_tokens = model.context_length
        self._has_queried = True


def _estimate_tokens(*texts: str) -> int:
    return _TEMPLATE_TOKENS_PER_MESSAGE + sum(_TOKEN.subn("", text)[1] for text in texts)


def _may_be_truncated(fixed_tokens: int, message_tokens: Sequence[int], usage: Usage, window: int) -> bool:
    reported = usage.input_tokens
    if reported + usage.output_tokens > window:
        # The context was shifted during generation.
        return True
    remaining = fixed_tokens + sum(message_tokens)
    if remaining * _MAX_RATIO > min(window, _DEFAULT_CONTEXT_TOKENS) and reported < remaining * _MIN_RATIO:
        return True
    if remaining * _MAX_RATIO <= window:
        return False
    for tokens in message_tokens[:-1]:
        remaining -= tokens
        # This was the last message dropped if it would not have fit, and those after it account for the count.
        if reported + tokens * _MAX_RATIO > window and reported <= remaining * _MAX_RATIO:
            return True
    # A last message that does not fit alone is truncated to half of the context, or to all of it.
    return remaining * _MAX_RATIO > window and min(abs(reported - window / 2), window - reported) <= window / 100
