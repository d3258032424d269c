"""Routes of the run registry: runs, their executions, which these routes call commands, and their events."""

from typing import Annotated

from fastapi import Query, Response

from wakeline.api_models.base import SeqPage
from wakeline.api_models.executions import CommandInfo, RunInfo, TurnResult
from wakeline.api_models.traces import TraceEvent
from wakeline.core.limits import TRACE_PAGE_SIZE
from wakeline.projections.sessions import build_run_info
from wakeline.server.guard import create_guarded_router
from wakeline.server.parameters import AfterSeq, CurrentCaller, EventLimit, Limit, TargetRun, WaitSeconds
from wakeline.server.routes.turns import build_result_response

router = create_guarded_router("/api/v1/runs/{run_id}", "registry")


@router.get("")
async def get_run(run: TargetRun) -> RunInfo:
    """Returns the run's status, command count and last event `seq`."""
    return build_run_info(run)


@router.get("/commands")
async def list_commands(
    caller: CurrentCaller, run: TargetRun, after_seq: AfterSeq = 0, limit: Limit = 100
) -> SeqPage[CommandInfo]:
    """Lists the run's commands in order."""
    return await caller.services.runs.list_commands(run, after_seq, limit)


@router.get("/commands/{command_id}")
async def get_command(caller: CurrentCaller, run: TargetRun, command_id: str) -> CommandInfo:
    """Returns one command of the run, with its payload and status."""
    [command] = await caller.services.runs.build_commands([await caller.services.runs.get_execution(run, command_id)])
    return command


@router.get("/commands/{command_id}/result", response_model=TurnResult, responses={202: {"model": TurnResult}})
async def get_command_result(
    caller: CurrentCaller, response: Response, run: TargetRun, command_id: str, wait: WaitSeconds = 0
) -> TurnResult | Response:
    """Returns the command's result: 202 while it is unfinished, and 200 once it has ended."""
    return await build_result_response(
        caller, response, await caller.services.runs.get_execution(run, command_id), wait
    )


@router.get("/events")
async def list_events(
    caller: CurrentCaller,
    run: TargetRun,
    command_id: Annotated[str | None, Query(alias="commandId")] = None,
    after_seq: AfterSeq = 0,
    limit: EventLimit = TRACE_PAGE_SIZE,
) -> SeqPage[TraceEvent]:
    """Lists the run's events in commit order. `commandId` restricts them to one command."""
    return await caller.services.runs.list_events(run, command_id, after_seq, limit)


@router.post("/cancel")
async def cancel_run(caller: CurrentCaller, run: TargetRun) -> RunInfo:
    """Cancels the run's unfinished commands. The session's next turn opens a new run on the same thread."""
    await caller.services.control.cancel_run(caller.principal, run)
    return build_run_info(await caller.services.access.get_run(caller.principal, run.id))
