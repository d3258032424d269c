"""The interface between the built-in agent and a model."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

from wakeline.core.events import Usage
from wakeline.core.messages import JsonSchema, Message, ModelResponse, ToolSpec

# Whether the provider can enforce a JSON Schema on the answer, and whether the same request may offer tools.
SchemaSupport = Literal["none", "without_tools", "with_tools"]


@dataclass(frozen=True, slots=True)
class ModelRequest:
    """One request. `output_schema` is sent only if the provider can enforce it, so the caller must validate too."""

    instructions: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    output_schema: JsonSchema | None = None


class RequestObserver(Protocol):
    """Receives the progress of a request and of its retries."""

    def admit_request(self) -> AbstractAsyncContextManager[None]:
        """Surrounds each try of the request. It may delay the try, or reject it by raising."""

    def stream_text(self, chunk: str) -> None:
        """Receives the next `chunk` of the response's text."""

    def record_discarded_usage(self, usage: Usage) -> None:
        """Receives the billed `usage` of a response that cannot be used."""

    def record_estimate(self, usage: Usage, *, is_complete: bool) -> None:
        """Receives the estimated `usage` that the provider did not report for a complete or interrupted response."""

    def record_retry(self, reason: str, delay_ms: int) -> None:
        """Announces a retry, which discards the text so far. `reason` may quote the provider."""


class Model(Protocol):
    """A language model that streams its responses."""

    @property
    def context_tokens(self) -> int | None:
        """The size of the context window, or None if it is not known."""

    @property
    def schema_support(self) -> SchemaSupport: ...

    async def generate_response(self, request: ModelRequest, observer: RequestObserver) -> ModelResponse:
        """Returns a complete response, or raises `ExecutionFailed` or `ExecutionBlocked`."""

    async def close(self) -> None: ...
