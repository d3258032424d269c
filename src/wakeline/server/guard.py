"""The checks that precede every route: authentication, origin, query parameters and body limits."""

import difflib
from collections.abc import Callable, Coroutine, Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wakeline.api_models.base import ErrorResponse
from wakeline.auth.authentication import authenticate
from wakeline.auth.authorization import Principal
from wakeline.bootstrap import Services
from wakeline.core import large_json
from wakeline.core.cpu_queue import get_cpu_queue
from wakeline.core.errors import ForbiddenError, InvalidInputError, TooLargeError, UnauthenticatedError
from wakeline.core.limits import MAX_BODY_BYTES, MAX_JSON_DEPTH, MIB, exceeds_json_depth

Handler = Callable[[Request], Coroutine[Any, Any, Response]]

_SECURITY_HEADERS = {"x-content-type-options": "nosniff", "cache-control": "no-store"}


def get_cookie_name(services: Services) -> str:
    """Returns a cookie name that is unique to this server, because browsers share cookies between ports."""
    address = services.public_url
    name = f"wakeline_{services.db.encryptor.compute_mac(f'cookie:{address}'.encode())[:12]}"
    return f"__Host-{name}" if _uses_https(services) else name


def get_cookie_settings(services: Services) -> dict[str, Any]:
    return {"key": get_cookie_name(services), "httponly": True, "samesite": "strict", "secure": _uses_https(services)}


def require_same_origin(connection: HTTPConnection, services: Services) -> None:
    """Raises `ForbiddenError` unless the request comes from this server's origin.

    SameSite cookies are not enough: a browser treats another port or a sibling subdomain as the same site.
    """
    headers, public_url = connection.headers, urlsplit((services.config.server.public_url or "").lower())
    if site := headers.get("sec-fetch-site"):
        is_same_origin = site == "same-origin"
    else:
        scheme, _, host = headers.get("origin", "").lower().partition("://")
        is_same_origin = bool(host) and (
            scheme == public_url.scheme if host == public_url.netloc else host == headers.get("host", "").lower()
        )
    if not is_same_origin:
        raise ForbiddenError(
            "cross_origin",
            "Cross-origin requests cannot sign in or use the session cookie. Send an API key instead. "
            "Behind a proxy, set [server] public_url.",
        )


class SecurityHeadersMiddleware:
    """Disables content sniffing and caching, unless the response sets those headers itself."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await self._app(scope, receive, send_with_headers if scope["type"] == "http" else send)


def _uses_https(services: Services) -> bool:
    return urlsplit(services.config.server.public_url or "").scheme == "https"


def get_services(connection: HTTPConnection) -> Services:
    services: Services = connection.app.state.services
    return services


async def authenticate_connection(connection: HTTPConnection) -> Principal:
    """Returns the caller, by the bearer key or else by the cookie. Neither is accepted in place of the other.

    Raises `UnauthenticatedError`, or `ForbiddenError` for a cross-origin cookie or a write with an execution key.
    """
    services, method = get_services(connection), connection.scope.get("method")
    # OTEL_EXPORTER_OTLP_HEADERS is percent-encoded, and some exporters, such as Claude Code's, send it undecoded.
    scheme, _, token = unquote(connection.headers.get("authorization", "")).partition(" ")
    if scheme.lower() == "bearer":
        principal = await authenticate(services.db, token.strip())
        if principal is None:
            raise UnauthenticatedError(
                "invalid_key", "The API key is unknown or revoked. Create one with `wakeline user rotate`."
            )
        if principal.scoped_execution and method not in ("GET", None):
            raise ForbiddenError(
                "read_only_key", f"An execution's key is read-only. Use a user's key for {method} requests."
            )
        return principal

    cookie = connection.cookies.get(get_cookie_name(services))
    if cookie is None:
        raise UnauthenticatedError("unauthenticated", "Send your API key in the header `Authorization: Bearer KEY`.")
    # A WebSocket (no method) is checked too: unlike a GET response, it is readable from any origin.
    if method != "GET":
        require_same_origin(connection, services)
    principal = await authenticate(services.db, cookie, "browser")
    if principal is None:
        raise UnauthenticatedError("signed_out", "The browser session has ended. Sign in again.")
    # All tabs share one cookie, so each page sends the name of the user that it displays.
    if (page_user := unquote(connection.headers.get("wakeline-user", ""))) not in ("", principal.name):
        raise UnauthenticatedError(
            "user_changed", f"This page is {page_user}'s, but {principal.name} has signed in. Reload it."
        )
    return principal


async def read_body(request: Request, max_bytes: int = MAX_BODY_BYTES) -> bytes:
    """Returns the request body. Raises `TooLargeError` as soon as it exceeds `max_bytes`."""
    body = bytearray()
    content_length = int(request.headers.get("content-length", 0))
    if content_length <= max_bytes:
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_bytes:
                break
    if max(content_length, len(body)) > max_bytes:
        size = f"{max_bytes // MIB} MiB" if max_bytes >= MIB else f"{max_bytes} bytes"
        raise TooLargeError("body_too_large", f"The request body exceeds the limit of {size}. Send smaller requests.")
    return bytes(body)


def parse_strict_json(body: bytes) -> Any:
    """Parses `body`. Rejects excessive nesting, and NaN and lone surrogates, which cannot be stored."""
    try:
        document = large_json.decode(body)
        if not exceeds_json_depth(document):
            return document
    except RecursionError:
        pass
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidInputError("invalid_json", f"The body is not JSON in UTF-8: {error}.") from None
    raise TooLargeError("json_too_deep", f"The JSON body exceeds the maximum nesting depth of {MAX_JSON_DEPTH}.")


async def _parse_body(request: Request, body: bytes) -> Any:
    # A sign-in has no user yet.
    principal: Principal | None = getattr(request.state, "principal", None)
    queue = get_cpu_queue(principal.name if principal else "", "requests")
    return await queue.run_if_large(body, parse_strict_json, body)


class _ParsedRequest(Request):
    """A request whose body has already been read and validated, so that FastAPI does not parse it again."""

    def __init__(self, request: Request, body: bytes, document: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._bytes = body
        self._document = document

    @classmethod
    async def create(cls, request: Request, body: bytes) -> "_ParsedRequest":
        if body and not request.headers.get("content-type", "").lower().startswith("application/json"):
            raise InvalidInputError("invalid_json", "Send the body with the header `Content-Type: application/json`.")
        return cls(request, body, await _parse_body(request, body) if body else None)

    async def body(self) -> bytes:
        return self._bytes

    async def json(self) -> Any:
        return self._document


def _list_query_names(dependant: Dependant) -> Iterator[str]:
    yield from (field.alias for field in dependant.query_params)
    for dependency in dependant.dependencies:
        yield from _list_query_names(dependency)


def _validate_query(request: Request, known_names: set[str]) -> None:
    """Rejects an unknown or repeated parameter, since an ignored filter would give a wrong list."""
    query = request.query_params
    for name in query:
        if name not in known_names:
            similar = difflib.get_close_matches(name[:100], known_names, n=1, cutoff=0.8)
            accepted = ", ".join(sorted(known_names)) or "none"
            hint = f"did you mean {similar[0]}?" if similar else f"this route accepts: {accepted}."
            raise InvalidInputError("invalid_request", f"Unknown query parameter {name[:100]!r}; {hint}")
        if len(query.getlist(name)) > 1:
            raise InvalidInputError("invalid_request", f"Query parameter {name} is repeated; it takes one value.")


class GuardedRoute(APIRoute):
    """A route that authenticates and validates each request before its handler runs, so no handler can omit that."""

    max_body_bytes = MAX_BODY_BYTES

    async def authorize_request(self, request: Request) -> None:
        request.state.principal = await authenticate_connection(request)

    def get_route_handler(self) -> Handler:
        handler = super().get_route_handler()
        handler_reads_body = "requestBody" in (self.openapi_extra or {})
        query_names = set(_list_query_names(self.dependant))

        async def guarded_handler(request: Request) -> Response:
            await self.authorize_request(request)
            _validate_query(request, query_names)
            if self.body_field:
                request = await _ParsedRequest.create(request, await read_body(request, self.max_body_bytes))
            elif request.method != "GET" and not handler_reads_body:
                body = await read_body(request, self.max_body_bytes)
                if body and await _parse_body(request, body):
                    raise InvalidInputError("invalid_request", "This route takes no body fields. Send an empty body.")
            return await handler(request)

        return guarded_handler


def create_guarded_router(prefix: str, tag: str, route_class: type[GuardedRoute] = GuardedRoute) -> APIRouter:
    responses: dict[int | str, dict[str, Any]] = {"4XX": {"model": ErrorResponse}, "5XX": {"model": ErrorResponse}}
    return APIRouter(prefix=prefix, tags=[tag], route_class=route_class, responses=responses)
