"""HTTP connections to a profile's provider: its URL, key, proxy and timeouts."""

import urllib.request
from collections.abc import Collection
from contextlib import AsyncExitStack
from functools import cached_property
from types import ModuleType
from typing import Any, cast
from urllib.parse import urlsplit

import aiohttp
import httpx2

from wakeline.config import Profile
from wakeline.config.providers import PROVIDERS

CONNECT_TIMEOUT_SECONDS = 10
# A model may think, or a local one read its prompt, for minutes before the first byte.
READ_TIMEOUT_SECONDS = 600
# `ProviderEndpoint` adds the real key. An SDK that is given no key would read one from the environment.
PLACEHOLDER_KEY = "unused"

_KEY_HEADERS = {"anthropic": "x-api-key", "google": "x-goog-api-key", "google-cloud": "x-goog-api-key"}
_PROTOCOL_HEADERS = {
    "host",
    "content-type",
    "content-length",
    "accept",
    "user-agent",
    "anthropic-version",
    "anthropic-beta",
}


def get_base_url(profile: Profile) -> str:
    return (profile.base_url or PROVIDERS[profile.protocol].url).rstrip("/")


def get_provider_host(profile: Profile) -> str:
    """Returns only the provider's host and port, because the rest of its URL may contain a secret."""
    return urlsplit(get_base_url(profile)).netloc.rpartition("@")[2] or profile.provider


class ProviderEndpoint:
    """The connection settings of one profile's provider."""

    def __init__(self, profile: Profile, key: str | None) -> None:
        header = _KEY_HEADERS.get(profile.provider, "authorization")
        scheme = "Bearer " if header == "authorization" else ""
        self.url = get_base_url(profile)
        self.auth_headers = {header: scheme + key} if key else {}
        self.proxy = find_proxy(self.url)
        self.ssl_context = httpx2.create_ssl_context()
        self.read_timeout_seconds = READ_TIMEOUT_SECONDS
        self._extra_header_names = {name.lower() for name in profile.model_settings.get("extra_headers", ())}

    def create_client(
        self,
        resources: AsyncExitStack,
        *,
        path: str | None = None,
        allowed_headers: Collection[str] = (),
        library: ModuleType = httpx2,
    ) -> httpx2.AsyncClient:
        """Returns an HTTP client for an SDK, which `resources` closes.

        `path` replaces the SDK's own path after the base URL. `allowed_headers` names credentials that the SDK may
        send. `library` is `httpx` for an SDK that requires that package.
        """
        header_names = _PROTOCOL_HEADERS | self._extra_header_names | set(allowed_headers)

        async def prepare_request(request: httpx2.Request) -> None:
            # The SDKs add keys, account ids and arbitrary headers from the environment, which must not be sent.
            headers = {name: value for name, value in request.headers.items() if name in header_names}
            request.headers = library.Headers(headers | self.auth_headers)
            if path:
                request.url = library.URL(self.url + path)

        client: httpx2.AsyncClient = library.AsyncClient(
            transport=_ReconnectingTransport(library, self),
            trust_env=False,
            timeout=library.Timeout(self.read_timeout_seconds, connect=CONNECT_TIMEOUT_SECONDS),
            event_hooks={"request": [prepare_request]},
        )
        resources.push_async_callback(client.aclose)
        return client


class _ReconnectingTransport(httpx2.AsyncBaseTransport):
    """Resends a request once, on a new connection, if the server closed the connection without a response.

    A server may close an idle connection just as it is reused. llama.cpp's does so after most streams.
    """

    def __init__(self, library: ModuleType, endpoint: ProviderEndpoint) -> None:
        def create_transport(idle_connections: int) -> httpx2.AsyncBaseTransport:
            # The profile's max_concurrent is the only limit on connections.
            limits = library.Limits(max_connections=None, max_keepalive_connections=idle_connections)
            transport = library.AsyncHTTPTransport(verify=endpoint.ssl_context, proxy=endpoint.proxy, limits=limits)
            return cast(httpx2.AsyncBaseTransport, transport)

        self._pooled_client, self._unpooled_client = create_transport(64), create_transport(0)
        self._disconnect_errors = (library.RemoteProtocolError, library.ReadError, library.WriteError)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            return await self._pooled_client.handle_async_request(request)
        except self._disconnect_errors:
            return await self._unpooled_client.handle_async_request(request)

    async def aclose(self) -> None:
        await self._pooled_client.aclose()
        await self._unpooled_client.aclose()


def find_proxy(url: str) -> str | None:
    address = urlsplit(url)
    if address.hostname in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(address.netloc):
        return None
    return urllib.request.getproxies().get(address.scheme)


class ReconnectingSession:
    """An aiohttp client that resends a request once if the server closed the connection without a response."""

    # The sessions are created at first use, because they need the running loop.
    @cached_property
    def _pooled_client(self) -> aiohttp.ClientSession:
        return _create_session(force_close=False)

    @cached_property
    def _unpooled_client(self) -> aiohttp.ClientSession:
        return _create_session(force_close=True)

    async def send_request(
        self, endpoint: ProviderEndpoint, method: str, path: str, **options: Any
    ) -> aiohttp.ClientResponse:
        """Passes `options` to aiohttp's `request`. The caller must add the credential to `headers`."""
        timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_SECONDS, sock_read=endpoint.read_timeout_seconds)
        options |= {"proxy": endpoint.proxy, "ssl": endpoint.ssl_context, "allow_redirects": False, "timeout": timeout}
        try:
            return await self._pooled_client.request(method, endpoint.url + path, **options)
        except aiohttp.ClientConnectorError:
            raise
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError):
            # The server closed an idle connection just as it was reused. Other pooled ones may be stale too.
            return await self._unpooled_client.request(method, endpoint.url + path, **options)

    async def close(self) -> None:
        await self._pooled_client.close()
        await self._unpooled_client.close()


def _create_session(*, force_close: bool) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, force_close=force_close)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
