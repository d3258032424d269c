"""The route that imports turns from transcripts."""

from fastapi import Request

from wakeline.api_models.imports import ImportRequest, ImportResponse
from wakeline.server.guard import create_guarded_router, get_services

router = create_guarded_router("/v1/imports", "imports")


@router.post("")
async def import_turns(request: Request, body: ImportRequest) -> ImportResponse:
    """Stores each turn atomically as an execution of the caller. Resending adds only what is new."""
    items = await get_services(request).turn_importer.import_turns(request.state.principal.name, body.turns)
    return ImportResponse(items=items)
