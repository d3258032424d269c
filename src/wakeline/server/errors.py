"""Converts every exception to an `ErrorResponse`, or on the OTLP routes to the format that OTLP specifies."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection

from wakeline.api_models.base import ErrorInfo, ErrorResponse
from wakeline.core.errors import WakelineError
from wakeline.redaction.truncation import truncate_text
from wakeline.server.guard import get_services
from wakeline.server.otlp_responses import JSON, OTLP_PATHS, encode_status

_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_MAX_MESSAGE_CHARS = 4000


def register_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(WakelineError)
    async def handle_wakeline_error(request: Request, error: WakelineError) -> Response:
        return _build_error_response(request, error.status, error.code, error.message, error.details)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        return _build_error_response(request, 422, "invalid_request", format_validation_errors(error.errors()))

    @app.exception_handler(HTTPException)
    async def handle_routing_error(request: Request, error: HTTPException) -> Response:
        code = {404: "route_not_found", 405: "method_not_allowed"}.get(error.status_code, "bad_request")
        message = f"{error.detail}; /openapi.json lists the routes."
        return _build_error_response(request, error.status_code, code, message, headers=error.headers)

    @app.exception_handler(ClientDisconnect)
    async def handle_disconnect(request: Request, error: ClientDisconnect) -> Response:
        return _build_error_response(request, 400, "bad_request", "The connection closed before the body ended.")

    @app.exception_handler(Exception)
    async def handle_unexpected_error(request: Request, error: Exception) -> Response:
        return _build_error_response(
            request, 500, "internal_error", "Internal server error. See the server log for the cause."
        )


def build_error_info(connection: HTTPConnection, code: str, message: str, details: dict[str, Any] | None) -> ErrorInfo:
    """Builds an error whose `message` is masked and truncated."""
    message = truncate_text(get_services(connection).redactor.mask_text(message), _MAX_MESSAGE_CHARS)
    return ErrorInfo(code=code, message=message, details=details or None)


def format_validation_errors(errors: Sequence[Mapping[str, Any]]) -> str:
    return " ".join(map(_format_validation_error, errors[:10]))


def _format_validation_error(error: Mapping[str, Any]) -> str:
    """Names the field but not its value, which may be a secret."""
    field = ".".join(map(str, error["loc"][1:])) or error["loc"][0]
    reason = "unknown field; leave it out" if error["type"] == "extra_forbidden" else error["msg"]
    return f"{field}: {reason.removeprefix('Value error, ')}."


def _build_error_response(
    request: Request,
    status: int,
    code: str,
    message: str,
    details: dict[str, Any] | None = None,
    headers: Mapping[str, str] | None = None,
) -> Response:
    error = build_error_info(request, code, message, details)
    if request.scope["path"] in OTLP_PATHS:
        body, media_type = encode_status(error, request)
    else:
        body, media_type = ErrorResponse(error=error).model_dump_json(exclude_none=True), JSON
    return Response(body, status, headers or _HEADERS_BY_STATUS.get(status), media_type)
