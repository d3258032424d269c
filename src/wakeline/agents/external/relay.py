"""A loopback proxy between programs and their providers, so that no program ever holds a provider's key.

A program's commands can read its environment. It contains only a relay token, which is valid only for model requests
and only while a turn is running.
"""

import re
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol

import aiohttp
import msgspec
from aiohttp import web

from wakeline.agents.external.usage import RelayedResponse, ResponseBodyParser
from wakeline.agents.models.network import ProviderEndpoint, ReconnectingSession, get_provider_host
from wakeline.config import Profile
from wakeline.config.pricing import find_listed_pricer
from wakeline.core.errors import ExecutionBlocked
from wakeline.core.events import Usage
from wakeline.core.limits import MIB
from wakeline.redaction.scanner import MASK

_MODEL_REQUEST_PATH = re.compile(
    r"(/v1(beta)?)?/(responses(/compact)?|chat/completions|messages(/count_tokens)?|models(/\w[\w.-]*(:\w+)?)?)"
)
_GENERATION_PATH = re.compile(r".*(/responses(/compact)?|/chat/completions|/messages|:\w*[gG]enerateContent)")
_CREDENTIAL_HEADERS = ("authorization", "x-api-key", "x-goog-api-key")
_HOP_BY_HOP_HEADERS = {
    "host",
    "connection",
    "keep-alive",
    "transfer-encoding",
    "content-length",
    "content-encoding",
    "upgrade",
}
_DROPPED_HEADERS = {*_HOP_BY_HOP_HEADERS, *_CREDENTIAL_HEADERS, "accept-encoding"}


class UsageCallback(Protocol):
    """Receives the `usage` of `response` since the previous call. `is_final` is set when the body has ended."""

    def __call__(self, response: RelayedResponse, usage: Usage, *, is_final: bool) -> None: ...


@dataclass(frozen=True)
class Upstream:
    """The provider of one profile. With `estimates_usage`, tokens that it does not report are estimated."""

    profile: Profile
    endpoint: ProviderEndpoint
    key: str | None
    estimates_usage: bool = False


@dataclass(frozen=True)
class RelayRoute:
    """Where one turn's requests go. `admit_request` surrounds each one, and rejects it with `ExecutionBlocked`."""

    upstream: Upstream
    admit_request: Callable[[], AbstractAsyncContextManager[None]]
    report_usage: UsageCallback


class _ModelRequest(msgspec.Struct):
    model: str | None = None


def generate_relay_token() -> str:
    """Returns a token in the format of Wakeline's API keys, which every redaction mode masks."""
    return f"wlr_{secrets.token_urlsafe(32)}"


class ModelRelay:
    """Serves `url`, and forwards each request that has an active token with the provider's real key."""

    def __init__(self) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._routes_by_token: dict[str, RelayRoute] = {}
        self._runner = web.ServerRunner(web.Server(self._handle_request, handler_cancellation=True, access_log=None))
        self._session = ReconnectingSession()

    async def start(self) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener).start()

    async def close(self) -> None:
        await self._session.close()
        await self._runner.cleanup()

    def replace_relay_address(self, profile: Profile, text: str) -> str:
        """Replaces the relay's address in a program's error `text` with the provider's, which the user knows."""
        address = re.escape(self.url.removeprefix("http://"))
        return re.sub(rf"(http://)?{address}\b(/[\w/-]*)?", lambda _: get_provider_host(profile), text)

    @contextmanager
    def activate_token(self, token: str, route: RelayRoute) -> Iterator[None]:
        """Accepts requests with `token` until the block ends."""
        self._routes_by_token[token] = route
        try:
            yield
        finally:
            del self._routes_by_token[token]

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        tokens = {name: request.headers.get(name, "").removeprefix("Bearer ") for name in _CREDENTIAL_HEADERS}
        header = next((name for name, token in tokens.items() if token in self._routes_by_token), None)
        if header is None:
            return _build_error_response(401, "This token works only while its turn is running.")
        if request.method not in ("GET", "POST") or not _MODEL_REQUEST_PATH.fullmatch(request.path):
            return _build_error_response(404, "Wakeline relays only requests for a model's responses.")
        route = self._routes_by_token[tokens[header]]
        upstream = route.upstream
        headers = {name: value for name, value in request.headers.items() if name.lower() not in _DROPPED_HEADERS}
        if upstream.key:
            headers[header] = f"Bearer {upstream.key}" if header == "authorization" else upstream.key
        body = await request.clone(client_max_size=256 * MIB).read()
        options = {"params": request.query, "data": body or None, "headers": headers}
        async with AsyncExitStack() as admission:
            try:
                await admission.enter_async_context(route.admit_request())
                response = await self._session.send_request(upstream.endpoint, request.method, request.path, **options)
            except ExecutionBlocked as rejection:
                return _build_error_response(400, rejection.message)
            except (aiohttp.ClientError, TimeoutError) as error:
                host = get_provider_host(upstream.profile)
                return _build_error_response(502, f"The provider at {host} cannot be reached ({type(error).__name__}).")
            async with response:
                meter = _ResponseMeter(request.path, body, response, route)
                return await _forward_response(request, response, upstream.key, meter)


class _ResponseMeter:
    """Passes the tokens and tool calls of one response to the route's `report_usage` as its body arrives."""

    def __init__(self, path: str, request_body: bytes, response: aiohttp.ClientResponse, route: RelayRoute) -> None:
        self._request_body = request_body
        self._provider = route.upstream.profile.provider
        self._report_usage = route.report_usage
        self._should_estimate = route.upstream.estimates_usage and response.ok and _GENERATION_PATH.fullmatch(path)
        self._parser = ResponseBodyParser(is_streamed=response.content_type != "application/json")
        self._rerouted_model = response.headers.get("openai-model")
        self._response = RelayedResponse(_get_requested_model(request_body))
        self._reported_usage = Usage()

    def feed(self, chunk: bytes) -> None:
        self._parser.feed(chunk)
        if self._parser.usage != self._reported_usage or self._parser.call_arguments != self._response.call_arguments:
            self._report_increment(is_final=False)

    def close(self) -> None:
        self._parser.flush()
        if self._should_estimate:
            self._response.estimate = self._parser.estimate_missing_usage(self._request_body)
        self._report_increment(is_final=True)

    def _report_increment(self, *, is_final: bool) -> None:
        # A gateway or a local server may answer under an internal name, which has no price.
        if (model := self._rerouted_model or self._parser.model) and find_listed_pricer(self._provider, model):
            self._response.model = model
        self._response.call_arguments.update(self._parser.call_arguments)
        increment, self._reported_usage = self._parser.usage.subtract_tokens(self._reported_usage), self._parser.usage
        self._report_usage(self._response, increment, is_final=is_final)


def _get_requested_model(body: bytes) -> str | None:
    try:
        return msgspec.json.decode(body, type=_ModelRequest).model
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


async def _forward_response(
    request: web.BaseRequest, upstream: aiohttp.ClientResponse, key: str | None, meter: _ResponseMeter
) -> web.StreamResponse:
    headers = {name: value for name, value in upstream.headers.items() if name.lower() not in _HOP_BY_HOP_HEADERS}
    response = web.StreamResponse(status=upstream.status, headers=headers)
    try:
        await response.prepare(request)
        if upstream.ok or not key:
            async for chunk in upstream.content.iter_any():
                meter.feed(chunk)
                await response.write(chunk)
        else:
            # An error body may quote the key, and the program would write that to its transcript.
            await response.write((await upstream.read()).replace(key.encode(), MASK.encode()))
    except (aiohttp.ClientError, ConnectionError, TimeoutError):
        # Aborts the connection, so that the program does not take the truncated stream for a complete one.
        if request.transport:
            request.transport.abort()
    finally:
        meter.close()
    return response


def _build_error_response(status: int, message: str) -> web.Response:
    return web.json_response({"type": "error", "error": {"type": "api_error", "message": message}}, status=status)
