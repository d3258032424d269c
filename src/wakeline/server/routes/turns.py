"""Routes that send, read and cancel turns by `traceId`."""

from fastapi import Response

from wakeline.api_models.executions import AcceptedExecution, ExecutionInspection, TurnResult
from wakeline.api_models.requests import CancelTurnRequest, SendTurnRequest
from wakeline.api_models.traces import TracePage
from wakeline.core.limits import TRACE_PAGE_SIZE
from wakeline.core.records import Execution
from wakeline.projections.executions import build_accepted_response
from wakeline.server.chunked_responses import create_trace_response
from wakeline.server.guard import create_guarded_router
from wakeline.server.parameters import AfterSeq, CurrentCaller, EventLimit, IncludeEvents, NodePath, WaitSeconds

router = create_guarded_router("/v1/agent/chat", "turns")


@router.post("", status_code=202)
async def send_turn(caller: CurrentCaller, request: SendTurnRequest) -> AcceptedExecution:
    """Adds a turn to a session and responds once it is stored. Resending with the same `traceId` is idempotent."""
    return build_accepted_response(await caller.services.turns.submit_turn(caller.principal, request))


@router.get("/result/{trace_id}", response_model=TurnResult, responses={202: {"model": TurnResult}})
async def get_result(
    caller: CurrentCaller, response: Response, trace_id: str, wait: WaitSeconds = 0
) -> TurnResult | Response:
    """Returns the turn's result: 202 while it is unfinished, and 200 once it has ended."""
    return await build_result_response(
        caller, response, await caller.services.access.get_execution(caller.principal, trace_id, "trace"), wait
    )


@router.get("/trace/{trace_id}", response_model=TracePage)
async def get_trace(
    caller: CurrentCaller,
    trace_id: str,
    after_seq: AfterSeq = 0,
    limit: EventLimit = TRACE_PAGE_SIZE,
    node: NodePath = None,
    events: IncludeEvents = True,
) -> TracePage | Response:
    """Returns one page of the turn's events, and the rows built from them."""
    execution = await caller.services.access.get_execution(caller.principal, trace_id, "trace")
    return create_trace_response(
        await caller.services.executions.get_trace(execution, after_seq, limit, node, rows_only=not events)
    )


@router.get("/inspect/{trace_id}")
async def inspect_turn(caller: CurrentCaller, trace_id: str) -> ExecutionInspection:
    """Returns the turn's ids, attempts, terminal evidence, retention and archive state."""
    return await caller.services.executions.get_inspection(
        await caller.services.access.get_execution(caller.principal, trace_id, "trace")
    )


@router.post("/cancel")
async def cancel_turn(caller: CurrentCaller, request: CancelTurnRequest) -> TurnResult:
    """Cancels the turn. It is idempotent, and a turn that has already ended keeps its result."""
    execution = await caller.services.access.get_execution(caller.principal, request.trace_id, "trace")
    await caller.services.control.send_signal(caller.principal, execution, "cancel")
    return await caller.services.executions.get_result(execution)


async def build_result_response(
    caller: CurrentCaller, response: Response, execution: Execution, wait: float
) -> TurnResult | Response:
    """Waits up to `wait` seconds, and returns the result with status 200 if it is final or else 202."""
    await caller.services.executions.wait_for_end(execution, wait)
    if execution.kind == "workflow":
        body, has_ended = await caller.services.executions.encode_workflow_result(caller.principal, execution)
        return Response(body, 200 if has_ended else 202, media_type="application/json")
    result = await caller.services.executions.get_result(execution)
    response.status_code = 200 if result.terminal_evidence else 202
    return result
