"""The dependencies and query parameters that several routes share."""

from dataclasses import replace
from typing import Annotated, NamedTuple

from fastapi import Depends, Query, Request

from wakeline.api_models.requests import Identifier
from wakeline.auth.authorization import Principal
from wakeline.bootstrap import Services
from wakeline.core import limits
from wakeline.core.ids import NODE_PATH_PATTERN
from wakeline.core.records import Execution, Run, Session
from wakeline.server.guard import get_services

# The largest integer that JavaScript represents exactly.
_MAX_INTEGER = 2**53


class Caller(NamedTuple):
    """The authenticated principal of a request, and the services that handle it."""

    services: Services
    principal: Principal


async def _get_caller(
    request: Request,
    owner: Annotated[
        Identifier | None, Query(description="For admins: the user whose records the request names.")
    ] = None,
) -> Caller:
    principal = request.state.principal
    return Caller(get_services(request), replace(principal, requested_owner=owner) if owner else principal)


CurrentCaller = Annotated[Caller, Depends(_get_caller)]


async def _get_execution(caller: CurrentCaller, id: str) -> Execution:
    return await caller.services.access.get_execution(caller.principal, id)


async def _get_session(caller: CurrentCaller, session_id: str) -> Session:
    return await caller.services.access.get_session(caller.principal, session_id)


async def _get_run(caller: CurrentCaller, run_id: str) -> Run:
    return await caller.services.access.get_run(caller.principal, run_id)


# The record that the path names, which the caller may read.
TargetExecution = Annotated[Execution, Depends(_get_execution)]
TargetSession = Annotated[Session, Depends(_get_session)]
TargetRun = Annotated[Run, Depends(_get_run)]

Offset = Annotated[int, Query(ge=0, le=_MAX_INTEGER)]
AfterSeq = Annotated[int, Query(alias="afterSeq", ge=0, le=_MAX_INTEGER)]
Limit = Annotated[int, Query(ge=1, le=1000)]
EventLimit = Annotated[int, Query(ge=1, le=limits.MAX_TRACE_PAGE_SIZE)]
NodePath = Annotated[str | None, Query(pattern=f"^{NODE_PATH_PATTERN.pattern}$")]
IncludeEvents = Annotated[bool, Query(description="False omits the events, which are about half of the bytes.")]
WaitSeconds = Annotated[float, Query(ge=0, le=limits.MAX_WAIT_SECONDS, description="Seconds to wait for the end.")]
