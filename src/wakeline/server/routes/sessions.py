"""Routes for sessions, their messages and grants, and the current user."""

from typing import Annotated

from fastapi import Query

from wakeline.api_models.base import Page
from wakeline.api_models.requests import CreateSessionRequest
from wakeline.api_models.sessions import CurrentUser, GrantInfo, MessagePage, SessionInfo, SessionResponse
from wakeline.projections.sessions import build_session_info
from wakeline.server.guard import create_guarded_router
from wakeline.server.parameters import CurrentCaller, Limit, Offset, TargetSession

router = create_guarded_router("/v1", "sessions")


@router.post("/agent/sessions", status_code=201)
async def create_session(caller: CurrentCaller, request: CreateSessionRequest) -> SessionResponse:
    """Creates a session with a profile and a workspace."""
    session = await caller.services.sessions.create_session(caller.principal, request)
    return SessionResponse(session=build_session_info(session))


@router.get("/agent/sessions")
async def list_sessions(caller: CurrentCaller, offset: Offset = 0, limit: Limit = 100) -> Page[SessionInfo]:
    """Lists sessions, most recently used first."""
    return await caller.services.sessions.list_sessions(caller.principal, offset, limit)


@router.get("/agent/sessions/{session_id}")
async def get_session(caller: CurrentCaller, session: TargetSession) -> SessionResponse:
    """Returns the session."""
    return SessionResponse(session=(await caller.services.sessions.build_session_infos([session]))[0])


@router.get("/agent/sessions/{session_id}/messages")
async def list_messages(
    caller: CurrentCaller,
    session: TargetSession,
    after_turn: Annotated[int, Query(alias="afterTurn", ge=0, lt=2**31)] = 0,
    limit: Limit = 1000,
) -> MessagePage:
    """Lists each turn's exact prompt and, if it completed, its reply. `limit` counts turns."""
    return await caller.services.sessions.list_messages(session, after_turn, limit)


@router.delete("/agent/sessions/{session_id}", status_code=204)
async def delete_session(caller: CurrentCaller, session: TargetSession) -> None:
    """Deletes the session's records, archives and private directory. 409 while a turn is unfinished or pinned."""
    await caller.services.sessions.delete_session(caller.principal, session)


@router.get("/agent/sessions/{session_id}/grants")
async def list_grants(
    caller: CurrentCaller, session: TargetSession, offset: Offset = 0, limit: Limit = 100
) -> Page[GrantInfo]:
    """Lists the grants, which approve calls for the rest of the session, oldest first."""
    return await caller.services.sessions.list_grants(session, offset, limit)


@router.delete("/agent/sessions/{session_id}/grants/{grant_id}", status_code=204)
async def revoke_grant(caller: CurrentCaller, session: TargetSession, grant_id: str) -> None:
    """Revokes a grant, so that later calls need approval again. A call that is already running continues."""
    await caller.services.sessions.revoke_grant(caller.principal, session, grant_id)


@router.get("/me")
async def get_me(caller: CurrentCaller) -> CurrentUser:
    """Returns the caller, and the profiles and workspaces that they may use."""
    return caller.services.sessions.get_current_user(caller.principal)
