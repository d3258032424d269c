"""The `Model` that calls a real provider."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

from pydantic_ai import messages as ai

from wakeline.agents.models.base import ModelRequest, RequestObserver
from wakeline.agents.models.conversion import SurrogateRepairer, to_model_response, to_usage
from wakeline.agents.models.failures import (
    OVERFLOW_HINT,
    REQUEST_ERRORS,
    TransientFailure,
    classify_provider_error,
    quote_provider_text,
)
from wakeline.agents.models.llama_cpp import ContextSizeReader, may_be_llama_cpp
from wakeline.agents.models.network import ProviderEndpoint
from wakeline.agents.models.ollama import TruncationDetector, is_local_ollama
from wakeline.agents.models.providers import create_backend
from wakeline.agents.models.structured_output import get_schema_support, is_enforceable
from wakeline.config import Profile
from wakeline.core.errors import ExecutionFailed
from wakeline.core.messages import ModelResponse, get_texts
from wakeline.core.time import SECOND
from wakeline.core.token_estimate import estimate_missing_usage

# The finish reasons that some OpenAI-compatible servers send instead of "stop".
_NONSTANDARD_STOP_REASONS = ("eos", "eos_token", "end_turn", "stop_sequence")


class ProviderModel:
    """Streams each request to the profile's provider, and retries it until the response is complete."""

    def __init__(self, profile: Profile, key: str | None) -> None:
        endpoint = ProviderEndpoint(profile, key)
        self._profile = profile
        self._resources = resources = AsyncExitStack()
        self._backend = create_backend(profile, endpoint, resources)
        self._ollama = TruncationDetector(profile, endpoint, resources) if is_local_ollama(profile, endpoint) else None
        self._llama_cpp = ContextSizeReader(profile, endpoint, resources) if may_be_llama_cpp(profile) else None
        self.schema_support = get_schema_support(profile, self._backend.model)

    @property
    def context_tokens(self) -> int | None:
        server = self._ollama or self._llama_cpp
        limits = filter(None, (server.context_tokens if server else None, self._profile.context_tokens))
        return min(limits, default=None if self._ollama else self._backend.model.context_window)

    async def generate_response(self, request: ModelRequest, observer: RequestObserver) -> ModelResponse:
        is_supported = self.schema_support == "with_tools" if request.tools else self.schema_support != "none"
        if request.output_schema and not (is_supported and is_enforceable(request.output_schema)):
            request = replace(request, output_schema=None)
        retry_count = 0
        while True:
            try:
                async with observer.admit_request():
                    return await self._send_request(request, observer)
            except TransientFailure as failure:
                delay_ms = failure.compute_retry_delay(retry_count)
                if retry_count == self._profile.max_retries or delay_ms > self._profile.timeout:
                    raise ExecutionFailed(failure.code, failure.message) from None
                observer.record_retry(failure.message, delay_ms)
                await asyncio.sleep(delay_ms / SECOND)
                retry_count += 1
            except ExecutionFailed as failure:
                if not (request.output_schema and failure.code == "provider_error"):
                    raise
                # Each provider supports its own subset of JSON Schema. The caller validates the answer in any case.
                request = replace(request, output_schema=None)

    async def close(self) -> None:
        await self._resources.aclose()

    async def _send_request(self, request: ModelRequest, observer: RequestObserver) -> ModelResponse:
        repairer, stream = SurrogateRepairer(), None
        try:
            async with self._backend.open_stream(request) as stream:
                async for event in stream:
                    if text := repairer.feed(_get_text(event)):
                        observer.stream_text(text)
            response = stream.get()
            if self._ollama and response.finish_reason:
                await self._ollama.check_response(request, to_usage(response))
            if self._llama_cpp and response.finish_reason:
                await self._llama_cpp.update_context_tokens()
            context_tokens = (self._llama_cpp and self._llama_cpp.context_tokens) or self.context_tokens
            _check_finished(response, self._profile.max_output_tokens, context_tokens)
        except (ExecutionFailed, *REQUEST_ERRORS) as error:
            if stream and any((usage := to_usage(stream.get())).tokens):
                observer.record_discarded_usage(usage)
            failure = error if isinstance(error, ExecutionFailed) else classify_provider_error(error, self._profile)
            raise failure from None
        finally:
            # Also after a failure or a cancellation: the provider bills every response that it began.
            if stream:
                _estimate_unreported_usage(stream.get(), request, observer)
        return to_model_response(response)


def _check_finished(response: ai.ModelResponse, max_output_tokens: int | None, context_tokens: int | None) -> None:
    """Raises `ExecutionFailed` unless the model completed `response`."""
    output_tokens = response.usage.output_tokens
    total_tokens = response.usage.input_tokens + output_tokens
    reason = (response.provider_details or {}).get("finish_reason", "no finish reason")
    is_at_output_limit = output_tokens == max_output_tokens
    # llama.cpp's Responses endpoint reports a response that reached either limit as completed.
    match "length" if is_at_output_limit or total_tokens == context_tokens else response.finish_reason:
        case "tool_call" if not response.tool_calls:
            raise TransientFailure("provider_unavailable", "The response ended to call a tool, but contains no call.")
        case "stop" | "tool_call":
            return
        case "length" if reason == "model_context_window_exceeded" or (
            not is_at_output_limit and context_tokens and total_tokens >= context_tokens
        ):
            raise ExecutionFailed("context_overflow", f"The response filled the context window. {OVERFLOW_HINT}")
        case "length":
            message = "The response reached its length limit; raise max_output_tokens, or ask for less."
            raise ExecutionFailed("output_truncated", message)
        case "content_filter":
            message = "The provider's content filter ended the response; reword the request."
            raise ExecutionFailed("content_filtered", message)
    if reason not in _NONSTANDARD_STOP_REASONS:
        raise TransientFailure("provider_unavailable", f"The response ended early, with {quote_provider_text(reason)}.")


def _estimate_unreported_usage(response: ai.ModelResponse, request: ModelRequest, observer: RequestObserver) -> None:
    reported = to_usage(response)
    if reported.input_tokens and reported.output_tokens:
        return
    input_texts = [request.instructions, str(request.tools)]
    input_texts += [text for message in request.messages for text in get_texts(message)]
    output_texts = [
        str(part.args if isinstance(part, ai.ToolCallPart) else getattr(part, "content", "")) for part in response.parts
    ]
    sizes = (sum(len(text.encode(errors="replace")) for text in texts) for texts in (input_texts, output_texts))
    observer.record_estimate(estimate_missing_usage(reported, *sizes), is_complete=bool(response.finish_reason))


def _get_text(event: ai.ModelResponseStreamEvent) -> str:
    if isinstance(event, ai.PartDeltaEvent) and isinstance(event.delta, ai.TextPartDelta):
        return event.delta.content_delta
    if isinstance(event, ai.PartStartEvent) and isinstance(event.part, ai.TextPart):
        return event.part.content
    return ""
