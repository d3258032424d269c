"""The Chat Completions protocol: an HTTP client, a stream parser, and a faster backend for `openai-chat`.

`tests/agents/models/test_differential.py` checks that the backend sends the same requests as pydantic-ai.
"""

import asyncio
import codecs
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import Any, Self

import aiohttp
import httpx2
import msgspec
from openai import APIError, APIStatusError, NotGiven, Omit
from openai.types.chat import ChatCompletionChunk
from pydantic import ValidationError
from pydantic_ai import messages as ai
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.settings import ModelSettings

from wakeline.agents.models.backend import Backend, ResponseStream
from wakeline.agents.models.base import ModelRequest
from wakeline.agents.models.conversion import to_history, to_parameters
from wakeline.agents.models.network import ProviderEndpoint, ReconnectingSession
from wakeline.core.messages import AssistantMessage, Message, ToolSpec, UserMessage, get_texts

_CACHED_TOOL_SETS = 32
_CACHED_TEXT_HASHES = 50_000
# pydantic-ai may rewrite any other call id.
_PLAIN_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
# The key of `extra_body` that holds an index into `messages`, and encoded messages to insert there.
_ENCODED_HISTORY_KEY = "earlier_messages"
_DRAIN_TIMEOUT_SECONDS = 0.1
_MAX_BODY_PREFIX_BYTES = 16_384


class _PreparedModel(OpenAIChatModel):
    """Takes settings and parameters that are already prepared."""

    def prepare_request(
        self, model_settings: ModelSettings | None, model_request_parameters: ModelRequestParameters
    ) -> tuple[ModelSettings | None, ModelRequestParameters]:
        return model_settings, model_request_parameters


class ChatBackend(Backend):
    """Caches the prepared tool definitions, and encodes earlier turns without pydantic-ai where that is safe."""

    def __init__(self, model: Model, settings: ModelSettings) -> None:
        super().__init__(model, settings)
        assert model.provider
        self._prepared_model = _PreparedModel(model.model_name, provider=model.provider, profile=model.profile)
        self._get_prepared_request = lru_cache(_CACHED_TOOL_SETS)(self._prepare_request)
        # Hashes, so that no prompt outlives its session here.
        self._plain_text_hashes: set[int] = set()

    def open_stream(self, request: ModelRequest) -> ResponseStream:
        instructions, messages = request.instructions, request.messages
        if (
            request.output_schema
            or not all(map(_needs_no_conversion, messages))
            or self._needs_escaping(instructions, messages)
        ):
            return super().open_stream(request)
        encoded_history = list(_encode_leading_text(messages[:-1]))
        settings, parameters = self._get_prepared_request(msgspec.json.encode(request.tools))
        return self._prepared_model.request_stream(
            to_history(instructions, messages[len(encoded_history) :], self.model.system),
            {**(settings or {}), "extra_body": {_ENCODED_HISTORY_KEY: (1 if instructions else 0, encoded_history)}},
            parameters,
        )

    def _prepare_request(self, encoded_tools: bytes) -> tuple[ModelSettings | None, ModelRequestParameters]:
        parameters = to_parameters(msgspec.json.decode(encoded_tools, type=list[ToolSpec]))
        return self.model.prepare_request(self._settings, parameters)

    def _needs_escaping(self, instructions: str, messages: Sequence[Message]) -> bool:
        """Whether pydantic-ai would escape text that an open model reads as a special token: `<|im_end|>`, `[INST]`.

        All new texts are checked in one call, which costs far less than one call for each message.
        """
        texts = [instructions, *[text for message in messages for text in get_texts(message)]]
        new_texts = [
            text
            for text in texts
            if hash(text) not in self._plain_text_hashes and ("<" in text or "[" in text or "]" in text)
        ]
        if not new_texts:
            return False
        combined: list[ai.ModelMessage] = [ai.ModelRequest.user_text_prompt("\n".join(new_texts))]
        if self.model.prepare_messages(combined) != combined:
            return True
        if len(self._plain_text_hashes) > _CACHED_TEXT_HASHES:
            self._plain_text_hashes.clear()
        self._plain_text_hashes.update(map(hash, new_texts))
        return False


def _needs_no_conversion(message: Message) -> bool:
    if type(message) is not AssistantMessage:
        return True
    if message.parts or message.provider_state:
        return False
    return not message.calls or all(_PLAIN_CALL_ID.fullmatch(call.id) for call in message.calls)


def _encode_leading_text(messages: Sequence[Message]) -> Iterator[dict[str, str]]:
    """Encodes the leading messages that contain only text, as earlier turns do."""
    for message in messages:
        if type(message) is UserMessage:
            yield {"role": "user", "content": message.text}
        elif type(message) is AssistantMessage and message.text and not message.calls:
            yield {"role": "assistant", "content": message.text}
        else:
            return


class ChatCompletionsClient:
    """Replaces the OpenAI SDK's `chat.completions.create(stream=True)` with an implementation over aiohttp.

    The SDK validates every message on every request, which costs more than all the rest of a turn. pydantic-ai still
    builds the request, interprets the chunks and classifies the errors.
    """

    def __init__(self, endpoint: ProviderEndpoint) -> None:
        self._endpoint = endpoint
        self._session = ReconnectingSession()

    async def create(
        self, *, extra_body: dict[str, Any] | None, extra_headers: dict[str, str], **fields: Any
    ) -> "_ChunkStream":
        body = {name: value for name, value in fields.items() if type(value) not in (Omit, NotGiven)}
        body.update(extra_body or {})
        index, earlier_messages = body.pop(_ENCODED_HISTORY_KEY, (0, ()))
        body["messages"][index:index] = earlier_messages
        headers = {"content-type": "application/json", **self._endpoint.auth_headers, **extra_headers}
        try:
            response = await self._session.send_request(
                self._endpoint, "POST", "/chat/completions", data=msgspec.json.encode(body), headers=headers
            )
            if response.status != 200:
                raise _to_status_error(response, await response.read())
        except aiohttp.ClientError as error:
            raise _to_transport_error(error) from error
        return _ChunkStream(response)

    async def close(self) -> None:
        await self._session.close()


class _ChunkStream:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self._chunks = self._read_chunks()

    def __aiter__(self) -> AsyncIterator[ChatCompletionChunk]:
        return self._chunks

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._response.release()
        await self._chunks.aclose()

    async def _read_chunks(self) -> AsyncGenerator[ChatCompletionChunk]:
        body, parser = self._response.content, _ChunkParser()
        try:
            async for data_chunk in body.iter_any():
                for fields in parser.feed(data_chunk):
                    yield self._build_chunk(fields)
                if parser.is_done:
                    break
        except aiohttp.ClientError as error:
            raise _to_transport_error(error) from error
        parser.check_stream_received()
        if not body.at_eof():
            # The connection can be used again only if the body is read to its end, which not every server sends.
            with suppress(TimeoutError, aiohttp.ClientError):
                async with asyncio.timeout(_DRAIN_TIMEOUT_SECONDS):
                    await body.read()

    def _build_chunk(self, fields: dict[str, Any]) -> ChatCompletionChunk:
        if error := fields.get("error"):
            raise APIError(str(error), _to_httpx_request(self._response), body=error)
        try:
            return ChatCompletionChunk.model_validate(fields)
        except ValidationError:
            # Compatible servers omit fields and use nonstandard values. `construct` accepts those, but is slower.
            return ChatCompletionChunk.construct(**fields)


def _to_httpx_request(response: aiohttp.ClientResponse) -> httpx2.Request:
    return httpx2.Request("POST", str(response.url))


def _to_transport_error(error: Exception) -> httpx2.TransportError:
    return httpx2.NetworkError(str(error) or type(error).__name__)


def _to_status_error(response: aiohttp.ClientResponse, content: bytes) -> APIStatusError:
    body: Any = content.decode(errors="replace")
    with suppress(ValueError, KeyError, TypeError):
        body = json.loads(body)
        body = body["error"]
    httpx_response = httpx2.Response(
        response.status, headers=list(response.raw_headers), request=_to_httpx_request(response)
    )
    return APIStatusError(f"HTTP {response.status}", response=httpx_response, body=body)


@dataclass(slots=True)
class _StreamedCall:
    """A tool call that is assembled from deltas. `index` is the index that pydantic-ai receives."""

    index: int
    id: str | None
    name: str | None = None
    arguments: list[str] = field(default_factory=list)

    def is_new_call(self, id: str | None, arguments: str) -> bool:
        """Whether a delta with a function name, `id` and `arguments` starts another call."""
        if id and self.id:
            return id != self.id
        if not arguments.lstrip().startswith("{"):
            return False
        try:
            json.loads("".join(self.arguments))
        except ValueError:
            return False
        return True


class _ChunkParser:
    """Parses a response body into chunks, and normalizes nonstandard ones. `is_done` is set by `[DONE]`."""

    def __init__(self) -> None:
        self.is_done = False
        self._line_buffer = bytearray()
        # The start of the body, for an error message. It becomes None at the first event.
        self._body_prefix: bytes | None = b""
        self._calls: dict[int, _StreamedCall] = {}
        self._call_count = 0

    def feed(self, data_chunk: bytes) -> Iterator[dict[str, Any]]:
        if self._body_prefix is not None:
            self._body_prefix = (self._body_prefix + data_chunk)[:_MAX_BODY_PREFIX_BYTES]
        self._line_buffer += data_chunk
        if b"\n" in data_chunk:
            *lines, self._line_buffer = self._line_buffer.split(b"\n")
            yield from map(self._normalize_chunk, _merge_text_chunks(self._parse_events(lines)))

    def check_stream_received(self) -> None:
        if self._body_prefix:
            raise ValueError(f"Expected an event stream, but received: {self._body_prefix.decode(errors='replace')}")

    def _parse_events(self, lines: Iterable[bytearray]) -> Iterator[dict[str, Any]]:
        for line in lines:
            name, _, data = line.removeprefix(codecs.BOM_UTF8).partition(b":")
            if name == b"data" and (data := data.strip()):
                self._body_prefix, self.is_done = None, data == b"[DONE]"
                if self.is_done:
                    return
                yield json.loads(data.decode(errors="replace"))

    def _normalize_chunk(self, fields: dict[str, Any]) -> dict[str, Any]:
        for choice in fields.get("choices") or ():
            # pydantic-ai would overlook a finish reason that comes with no delta.
            delta = choice["delta"] = choice.get("delta") or {}
            if isinstance(parts := delta.get("content"), list):
                # Mistral's reasoning models send a list of parts. The thinking parts are not part of the answer.
                delta["content"] = "".join(part["text"] for part in parts if part.get("type") == "text")
            for delta_call in delta.get("tool_calls") or ():
                if delta_call.get("index") is not None:
                    self._assign_call_index(delta_call)
        if groq := fields.get("x_groq"):
            fields["usage"] = fields.get("usage") or groq.get("usage")
        return fields

    def _assign_call_index(self, delta_call: dict[str, Any]) -> None:
        """Fixes the deltas of servers that give every call the index 0, or repeat a call's name in every delta."""
        function = delta_call.get("function") or {}
        id, name, arguments = delta_call.get("id"), function.get("name"), str(function.get("arguments") or "")
        call = self._calls.get(delta_call["index"])
        if not call or (name and call.is_new_call(id, arguments)):
            call = self._calls[delta_call["index"]] = _StreamedCall(self._call_count, id)
            self._call_count += 1
        if name and name == call.name:
            function["name"] = None
        call.name = call.name or name
        call.arguments.append(arguments)
        delta_call["index"] = call.index


def _merge_text_chunks(events: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Merges consecutive text-only `events`, so that an overloaded server catches up with its streams."""
    for is_only_text, group in groupby(events, _is_only_text):
        if is_only_text:
            text_events = list(group)
            text = "".join(event["choices"][0]["delta"]["content"] for event in text_events)
            text_events[-1]["choices"][0]["delta"]["content"] = text
            yield text_events[-1]
        else:
            yield from group


def _is_only_text(event: dict[str, Any]) -> bool:
    match event:
        case {"choices": [{"delta": {"content": str(), **others}} as choice]}:
            return not (any(others.values()) or choice.get("finish_reason") or event.get("error"))
    return False
