"""The client of an `http` node: checks each address, follows redirects, and decodes the response."""

import asyncio
import gzip
import io
import re
import socket
import zlib
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
from yarl import URL

from wakeline.config import Workspace
from wakeline.core import large_json
from wakeline.core.cpu_queue import CpuQueue
from wakeline.core.errors import ExecutionFailed
from wakeline.core.limits import MAX_JSON_DEPTH, MAX_NODE_OUTPUT_BYTES, exceeds_json_depth
from wakeline.workflows.nodes.values import collect_chunks, make_too_large_error

MAX_REDIRECTS = 10

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=600)
_CONTROL_CHAR = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_STRAY_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_FRAMING_HEADERS = ("content-length", "transfer-encoding")
_MAX_QUOTED_CHARS = 2_000
# A gateway sends these when it has no response, so the server behind it may have processed the request.
_GATEWAY_ERRORS = (502, 504)
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Older Pythons report parts of the first as global. The second is Azure's host agent, which only looks public.
_SPECIAL_NETWORKS = tuple(map(ip_network, ("192.0.0.0/24", "168.63.129.16/32", "2001::/23", "2002::/16")))

BeforeSend = Callable[[], Awaitable[None]] | None


class RequestRejected(ExecutionFailed):
    """Raised when the server responded that it did not process the request."""


async def send_request(
    inputs: dict[str, Any], workspace: Workspace, before_send: BeforeSend = None, queue: CpuQueue | None = None
) -> dict[str, Any]:
    """Returns the node's output. Raises `http_failed`, `http_forbidden` or `output_too_large`.

    `before_send` is awaited once a connection is open, before any byte of a request is sent.
    """
    queue = queue or CpuQueue()
    method, headers, url = inputs["method"], inputs["headers"], _parse_url(inputs["url"].strip())
    body = None if inputs["json"] is None else await queue.encode(inputs["json"])
    for name, value in headers.items():
        if name.lower() in _FRAMING_HEADERS or _CONTROL_CHAR.search(value):
            raise ExecutionFailed("http_failed", f"The header {name} contains a control character, or may not be set.")
    for _ in range(MAX_REDIRECTS + 1):
        response, content = await _send_once(method, url, headers, body, workspace, before_send)
        if not _is_redirect(response):
            # After a 303 the original request has been processed, whatever the response to the GET.
            is_rejection = method == inputs["method"] and response.status not in _GATEWAY_ERRORS
            return await _build_output(response, content, RequestRejected if is_rejection else ExecutionFailed, queue)
        next_url = _parse_url(response.headers["Location"], url)
        if response.status in (301, 302) and method == "POST":
            # Some servers answer 302 after they have processed the request.
            raise (RequestRejected if response.status == 301 else ExecutionFailed)(
                "http_failed",
                f"{_format_host(url)} answered the POST with status {response.status}, a redirect to "
                f"{next_url.with_user(None).with_query(None)}. A GET there would drop the body; set url to it.",
            )
        if (next_url.scheme, next_url.host, next_url.port) != (url.scheme, url.host, url.port):
            headers = {}
        if response.status == 303 and method != "HEAD":
            method, body = "GET", None
        url = next_url
    raise ExecutionFailed("http_failed", f"{_format_host(url)} redirected more than {MAX_REDIRECTS} times.")


def _parse_url(text: str, base: URL | None = None) -> URL:
    with suppress(ValueError):
        url = base.join(_parse_preserving_escapes(text)) if base else _parse_preserving_escapes(text)
        if url.scheme in ("http", "https") and url.host and not _CONTROL_CHAR.search(text):
            return url
    raise ExecutionFailed(
        "http_forbidden", f"The {'redirect' if base else 'url'} is not a valid http:// or https:// address."
    )


def _parse_preserving_escapes(text: str) -> URL:
    """Normalizes only the host. yarl would also rewrite escapes in the path and query, which breaks signatures."""
    normalized, original = urlsplit(str(URL(text))), urlsplit(text)
    path, query = _escape_invalid_chars(original.path), _escape_invalid_chars(original.query)
    return URL.build(scheme=normalized.scheme, authority=normalized.netloc, path=path, query_string=query, encoded=True)


def _escape_invalid_chars(part: str) -> str:
    """Percent-encodes only the characters that are invalid in a URL."""
    return quote(_STRAY_PERCENT.sub("%25", part), safe="%/?:@!$&'()*+,;=", errors="surrogateescape")


def _format_host(url: URL) -> str:
    """Returns only the host and port, because the other parts of a URL may contain a secret."""
    return f"{url.host_subcomponent}:{url.port}"


def _is_redirect(response: aiohttp.ClientResponse) -> bool:
    return response.status in (301, 302, 303, 307, 308) and "Location" in response.headers


async def _send_once(
    method: str, url: URL, headers: dict[str, str], body: bytes | None, workspace: Workspace, before_send: BeforeSend
) -> tuple[aiohttp.ClientResponse, bytearray]:
    forbidden_addresses: list[str] = []
    allowed_addresses: list[str] = []

    def open_socket(candidate: aiohttp.AddrInfoType) -> socket.socket:
        """Checks the exact address of the connection, so that a second DNS response cannot change it."""
        family, socket_type, protocol, _, (address, port, *_) = candidate
        if not is_connection_allowed(url.raw_host or "", address, port, workspace.http_allow):
            forbidden_addresses.append(address)
            raise PermissionError
        allowed_addresses.append(address)
        return socket.socket(family, socket_type, protocol)

    async def send_without_retry(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Keeps aiohttp from resending a PUT or DELETE when the server disconnects."""
        try:
            return await send(request)
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
            raise aiohttp.ClientError(str(error)) from None

    tracing = aiohttp.TraceConfig()
    if before_send:
        tracing.on_connection_create_end.append(lambda *_: before_send())
    connector = aiohttp.TCPConnector(socket_factory=open_socket)
    payload = None if body is None else aiohttp.BytesPayload(body, content_type="application/json")
    try:
        async with (
            aiohttp.ClientSession(
                connector=connector,
                timeout=_TIMEOUT,
                middlewares=[send_without_retry],
                trace_configs=[tracing],
                headers={"Accept-Encoding": "gzip, deflate"},
                auto_decompress=False,
            ) as session,
            session.request(method, url, headers=headers, data=payload, allow_redirects=False) as response,
        ):
            if _is_redirect(response):
                return response, bytearray()
            return response, await collect_chunks(response.content.iter_any(), "The response", bytearray())
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        host = _format_host(url)
        if forbidden_addresses and not allowed_addresses:
            hint = f'To let workflows reach it, add "{host}" to the workspace\'s http_allow.'
            message = f"{forbidden_addresses[0]} is not a public address. {hint}"
            raise ExecutionFailed("http_forbidden", message) from None
        cause = error.message if isinstance(error, aiohttp.ClientResponseError) else str(error)
        raise ExecutionFailed("http_failed", f"The request to {host} failed: {cause or 'timed out'}") from None


async def _build_output(
    response: aiohttp.ClientResponse, content: bytes | bytearray, status_error: type[ExecutionFailed], queue: CpuQueue
) -> dict[str, Any]:
    summary = f"{_format_host(response.url)} answered with status {response.status}"
    try:
        if content and (encoding := response.headers.get("Content-Encoding")):
            content = await asyncio.to_thread(_decompress_body, content, encoding.lower())
        text = _decode_text(content, response.charset) if content else ""
        if response.status >= 400:
            # A longer body is omitted, since the redactor would not recognize a truncated secret.
            quoted_body = text if text and len(text) <= _MAX_QUOTED_CHARS else ""
            raise status_error("http_failed", f"{summary}. {quoted_body}".strip())
        data = await queue.run_if_large(text, _decode_json, text, response.content_type)
    except ValueError as error:
        raise ExecutionFailed("http_failed", f"{summary}, but its body {error}.") from None
    headers: dict[str, str] = {}
    for raw_name, raw_value in response.raw_headers:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode(errors="replace")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return {"status": response.status, "headers": headers, "body": text, "json": data}


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if address in _NAT64:
        return _is_public(IPv4Address(address.packed[-4:]))
    # This excludes mapped, site-local and all other forms that can reach a private network.
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    is_special = address.is_multicast or any(address in network for network in _SPECIAL_NETWORKS)
    return address.is_global and not is_special


def is_connection_allowed(host: str, address: str, port: int, allowed: Iterable[str]) -> bool:
    """Whether `address`, to which `host` resolved, is public, or an entry of `allowed` names either of them."""
    target = ip_address(address)
    entries = (urlsplit(f"//{entry}") for entry in allowed)
    names = (host.lower(), target.compressed, target.exploded)
    return _is_public(target) or any(entry.hostname in names and entry.port in (None, port) for entry in entries)


def _decompress_body(content: bytes | bytearray, encoding: str) -> bytes | bytearray:
    """Raises `ValueError` for a bad body. aiohttp's own decompression accepts truncated gzip as complete."""
    if encoding in ("br", "zstd"):
        raise ValueError(f"is compressed with {encoding}; remove Accept-Encoding from the headers")
    if encoding not in ("gzip", "x-gzip", "deflate"):
        return content
    try:
        if encoding == "deflate":
            data = _inflate_body(content, MAX_NODE_OUTPUT_BYTES + 1)
        else:
            data = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_NODE_OUTPUT_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise ValueError(f"is {encoding} that is truncated or corrupt") from None
    if len(data) > MAX_NODE_OUTPUT_BYTES:
        raise make_too_large_error("The response")
    return data


def _inflate_body(content: bytes | bytearray, limit: int) -> bytes:
    # Some servers omit zlib's header, whose first byte identifies the method.
    stream = zlib.decompressobj(zlib.MAX_WBITS if content[0] & 0xF == zlib.DEFLATED else -zlib.MAX_WBITS)
    data = stream.decompress(content, limit)
    if len(data) < limit and not stream.eof:
        raise EOFError
    return data


def _decode_text(content: bytes | bytearray, charset: str | None) -> str | None:
    try:
        return content.decode(charset or "utf-8")
    except (ValueError, LookupError):
        return None


def _decode_json(text: str | None, media_type: str) -> Any:
    """Returns None for empty or invalid `text`. Raises `ValueError` if it is invalid and `media_type` says JSON."""
    try:
        if text is None:
            raise ValueError("it is not text in the charset that it names, or else in UTF-8")
        data = large_json.decode(text.removeprefix("\ufeff").strip().encode() or b"null")
        if exceeds_json_depth(data):
            raise ValueError(f"it nests deeper than {MAX_JSON_DEPTH} levels")
    except (ValueError, RecursionError) as error:
        if media_type.endswith(("/json", "+json")):
            raise ValueError(f"claims to be JSON, and cannot be read as such: {error}") from None
        return None
    return data
