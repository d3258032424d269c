"""Adapts the OpenAI SDK's Responses client to llama.cpp's server."""

from collections.abc import AsyncIterator
from typing import Any, Self

from openai import AsyncStream
from openai.resources.responses import AsyncResponses
from openai.types.responses import ResponseFunctionToolCall, ResponseStreamEvent


class ResponsesClient:
    """Wraps `responses.create(stream=True)`, and adds a field to the request that llama.cpp requires."""

    def __init__(self, resource: AsyncResponses) -> None:
        self._resource = resource

    async def create(self, *, input: list[dict[str, Any]], **fields: Any) -> "ResponseEventStream":
        # `type` is optional for OpenAI, but llama.cpp rejects an assistant message without it.
        items: Any = [{"type": "message", **item} if item.get("role") == "assistant" else item for item in input]
        return ResponseEventStream(await self._resource.create(input=items, **fields))


class ResponseEventStream:
    """Wraps a response stream, and adds a field to its tool calls that llama.cpp omits."""

    def __init__(self, stream: AsyncStream[ResponseStreamEvent]) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[ResponseStreamEvent]:
        async for event in self._stream:
            item = getattr(event, "item", None)
            if isinstance(item, ResponseFunctionToolCall) and item.id is None:
                # llama.cpp's argument deltas refer to the `call_id`. Without an `id`, pydantic-ai discards them.
                item.id = item.call_id
            yield event

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._stream.close()
