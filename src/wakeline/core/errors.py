"""Coded exceptions: `WakelineError` rejects a request, and `ExecutionFailed` ends running work.

A tool's failure is neither. It is returned as the call's result.
"""

from typing import Any


class WakelineError(Exception):
    """Rejects a request with the HTTP `status` and the error `code`. The message names the cause and the fix."""

    status = 500

    def __init__(self, code: str, message: str, **details: Any) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.details = details


class BadRequestError(WakelineError):
    status = 400


class UnauthenticatedError(WakelineError):
    status = 401


class ForbiddenError(WakelineError):
    status = 403


class NotFoundError(WakelineError):
    status = 404


class ConflictError(WakelineError):
    status = 409


class GoneError(WakelineError):
    status = 410


class TooLargeError(WakelineError):
    status = 413


class UnsupportedMediaTypeError(WakelineError):
    status = 415


class InvalidInputError(WakelineError):
    status = 422


class TooManyRequestsError(WakelineError):
    status = 429


class UnavailableError(WakelineError):
    status = 503


class ExecutionFailed(Exception):
    """Ends the running work with the status `failed`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


class ExecutionBlocked(ExecutionFailed):
    """Ends the running work with the status `blocked`: a person must fix the cause before a retry."""
