"""The health check for load balancers and monitors."""

import asyncio

from fastapi import APIRouter, Request

from wakeline.api_models.base import ErrorResponse
from wakeline.core.errors import UnavailableError
from wakeline.server.guard import get_services

router = APIRouter(tags=["server"])

_TIMEOUT_SECONDS = 3


@router.get("/healthz", responses={503: {"model": ErrorResponse}}, openapi_extra={"security": []})
async def check_health(request: Request) -> dict[str, str]:
    """Returns 200 if the database responds, and 503 `store_unavailable` otherwise. It needs no API key."""
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            await get_services(request).db.check_connection()
    except (UnavailableError, TimeoutError):
        # The route is unauthenticated, so the driver's message, which contains the database's address, is omitted.
        raise UnavailableError(
            "store_unavailable", "Database unavailable. The server reconnects automatically."
        ) from None
    return {"status": "ok"}
