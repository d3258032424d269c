"""The client's connection: authentication, HTTP requests, the WebSocket, retries and errors."""

import json
import os
import ssl
import time
from collections.abc import Iterator
from typing import Any, Self, TypeVar
from urllib.parse import urlencode

import httpx2
from pydantic import BaseModel, TypeAdapter, ValidationError

from wakeline.api_models.base import ErrorResponse
from wakeline.api_models.streaming import ChunkFrame, ErrorFrame, EventFrame, Frame
from wakeline.core.errors import WakelineError
from wakeline.core.limits import MAX_WAIT_SECONDS
from wakeline.core.urls import DEFAULT_URL

M = TypeVar("M", bound=BaseModel)

# Long enough for a server to restart.
_RETRY_TIMEOUT_SECONDS = 30
_RETRY_INTERVAL_SECONDS = 0.25
_RETRYABLE_STATUSES = (0, 429, 502, 503, 504)
_GZIP_MAGIC = b"\x1f\x8b"


class ApiError(WakelineError):
    """An error response, with its HTTP `status`, `code` and `message`.

    If the server did not respond, `status` is 0 and `code` is `unreachable`.
    """

    def __init__(self, status: int, code: str, message: str, **details: Any) -> None:
        super().__init__(code, message, **details)
        self.status = status


class _RetryWindow:
    """Allows retries of an unavailable server for `_RETRY_TIMEOUT_SECONDS` from the first failure."""

    def __init__(self) -> None:
        self._deadline: float | None = None

    def wait_or_raise(self, error: ApiError) -> None:
        self._deadline = self._deadline or time.monotonic() + _RETRY_TIMEOUT_SECONDS
        if error.status not in _RETRYABLE_STATUSES or time.monotonic() > self._deadline:
            raise error
        time.sleep(_RETRY_INTERVAL_SECONDS)

    def reset(self) -> None:
        self._deadline = None


class BaseClient:
    """Sends authenticated requests to one server. `Client` adds a method for each endpoint."""

    def __init__(self, url: str | None = None, api_key: str | None = None, *, owner: str | None = None) -> None:
        self.url = (url or os.environ.get("WAKELINE_URL") or DEFAULT_URL).strip().rstrip("/")
        key = (api_key or os.environ.get("WAKELINE_API_KEY", "")).strip()
        if not (key and key.isascii() and key.isprintable()):
            raise ApiError(401, "unauthenticated", "Set WAKELINE_API_KEY to your key; `wakeline user add` creates one.")
        if not self.url.startswith(("http://", "https://")):
            raise ApiError(0, "unreachable", f"WAKELINE_URL must begin with http:// or https://, like {DEFAULT_URL}.")
        self._owner = owner
        try:
            self._http = httpx2.Client(
                base_url=self.url,
                # Plain HTTP needs no certificates, and loading them would slow the CLI's startup.
                verify=self.url.startswith("https://") or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
                headers={"Authorization": f"Bearer {key}"},
                timeout=httpx2.Timeout(MAX_WAIT_SECONDS + 30, connect=10),
            )
        except httpx2.InvalidURL as error:
            raise ApiError(0, "unreachable", f"WAKELINE_URL is invalid ({error}). Example: {DEFAULT_URL}.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connections. Leaving a `with` block also does."""
        self._http.close()

    def _get(self, model: type[M], path: str, /, **options: Any) -> M:
        return self._request_model(model, "GET", path, **options)

    def _request_model(self, model: type[M], method: str, path: str, body: Any = None, /, **options: Any) -> M:
        response = self._request(method, path, body, **options)
        try:
            return model.model_validate_json(response.content)
        except ValidationError as error:
            raise ApiError(
                response.status_code, "bad_response", f"{self.url} is not a Wakeline server; check WAKELINE_URL."
            ) from error

    def _request(
        self, method: str, path: str, body: Any = None, /, *, retryable: bool = False, **query: Any
    ) -> httpx2.Response:
        """Returns the request's 2xx response. A `retryable` request is repeated while the server is unavailable."""
        params = {name: value for name, value in {**query, "owner": self._owner}.items() if value is not None}
        retry_window = _RetryWindow()
        while True:
            try:
                response = self._http.request(method, path, params=params, **_encode_body(body))
                if response.is_success:
                    return response
                error = _parse_error(response)
            except httpx2.TransportError as cause:
                error = self._build_unreachable_error(cause)
            if not retryable:
                raise error
            retry_window.wait_or_raise(error)

    def _receive_frames(self, execution_id: str, after_seq: int) -> Iterator[EventFrame | ChunkFrame]:
        """Yields an execution's frames up to the terminal one, and resubscribes after a lost connection."""
        from websockets import InvalidStatus, WebSocketException
        from websockets.sync.client import connect

        query = f"?{urlencode({'owner': self._owner})}" if self._owner else ""
        socket_url = f"ws{self.url.removeprefix('http')}/ws/executions{query}"
        headers = {"Authorization": self._http.headers["Authorization"]}
        subscribe = {"type": "SUBSCRIBE", "scope": {"type": "execution", "executionId": execution_id}}
        decode, retry_window = TypeAdapter[Frame](Frame).validate_json, _RetryWindow()
        while True:
            try:
                with connect(socket_url, additional_headers=headers, max_size=None, close_timeout=1) as socket:
                    retry_window.reset()
                    socket.send(json.dumps(subscribe | {"afterSeq": after_seq}))
                    while not isinstance(frame := decode(socket.recv()), ErrorFrame):
                        yield frame
                        if isinstance(frame, EventFrame) and frame.is_terminal:
                            return
                        after_seq = frame.seq or after_seq
                error = ApiError(frame.status, frame.error.code, frame.error.message, **frame.error.details or {})
            except InvalidStatus as rejection:
                status, body = rejection.response.status_code, bytes(rejection.response.body)
                error = _parse_error(httpx2.Response(status, content=body, request=httpx2.Request("GET", socket_url)))
            except (WebSocketException, OSError) as cause:
                error = self._build_unreachable_error(cause)
            retry_window.wait_or_raise(error)

    def _build_unreachable_error(self, cause: Exception) -> ApiError:
        return ApiError(0, "unreachable", f"No response from {self.url} ({cause}); is `wakeline serve` running?")


def _encode_body(body: Any) -> dict[str, Any]:
    """Returns the httpx arguments for `body`. Bytes are JSON that is already encoded, and may be gzipped."""
    if not isinstance(body, bytes):
        return {"json": body}
    encoding = {"Content-Encoding": "gzip"} if body.startswith(_GZIP_MAGIC) else {}
    return {"content": body, "headers": {"Content-Type": "application/json", **encoding}}


def _parse_error(response: httpx2.Response) -> ApiError:
    try:
        error_info = ErrorResponse.model_validate_json(response.content).error
    except ValidationError:
        message = f"{response.url} returned {response.status_code} {response.reason_phrase}; check WAKELINE_URL."
        return ApiError(response.status_code, "bad_response", message)
    return ApiError(response.status_code, error_info.code, error_info.message, **error_info.details or {})
