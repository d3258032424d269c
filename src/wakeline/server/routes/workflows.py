"""Routes for stored workflows and workflow executions."""

from typing import Annotated, Any

from fastapi import Path, Query, Response
from fastapi.responses import StreamingResponse

from wakeline.api_models.base import Page
from wakeline.api_models.executions import AcceptedExecution
from wakeline.api_models.lineage import RetryPlan
from wakeline.api_models.requests import (
    DefinitionRequest,
    ReadTableRequest,
    RerunRequest,
    SaveWorkflowRequest,
    SubmitWorkflowRequest,
)
from wakeline.api_models.workflows import (
    IterationPage,
    IterationStatus,
    StoredWorkflow,
    TableItems,
    WorkflowInfo,
    WorkflowOutline,
    WorkflowSubmission,
)
from wakeline.core.cpu_queue import get_cpu_queue
from wakeline.core.ids import NODE_PATH_PATTERN
from wakeline.projections.executions import build_accepted_response
from wakeline.server.guard import create_guarded_router
from wakeline.server.parameters import CurrentCaller, Limit, Offset, TargetExecution
from wakeline.workflows.tables.reader import read_table

router = create_guarded_router("", "workflows")

LoopPath = Annotated[
    str, Path(pattern=f"^{NODE_PATH_PATTERN.pattern}$", description="A loop's path, such as outer.3.inner.")
]
OutputPath = Annotated[
    str, Path(pattern=f"^{NODE_PATH_PATTERN.pattern}$", description="Such as each, each.3 or each.3.fetch.")
]


@router.post("/executions", status_code=202)
async def submit_workflow(caller: CurrentCaller, request: SubmitWorkflowRequest) -> AcceptedExecution:
    """Starts a workflow and responds once the execution is stored. An invalid definition is a 422, and nothing runs."""
    return build_accepted_response(
        await caller.services.workflows.submissions.submit_workflow(caller.principal, request)
    )


@router.get("/executions/{id}/submission", response_model=WorkflowSubmission)
async def get_submission(caller: CurrentCaller, execution: TargetExecution) -> Response:
    """Returns the definition and the inputs, exactly as they were submitted."""
    return Response(
        await caller.services.workflows.queries.encode_submission(caller.principal, execution),
        media_type="application/json",
    )


@router.get("/executions/{id}/outputs/{path}")
async def get_output(caller: CurrentCaller, execution: TargetExecution, path: OutputPath) -> Response:
    """Returns the exact output of a completed node or iteration, with no size limit."""
    return StreamingResponse(
        await caller.services.workflows.queries.open_output(execution, path), media_type="application/json"
    )


@router.get("/executions/{id}/retry-plan")
async def get_retry_plan(
    caller: CurrentCaller, execution: TargetExecution, from_start: Annotated[bool, Query(alias="fromStart")] = False
) -> RetryPlan:
    """Returns what a retry of the turn or workflow would reuse, run and need confirmed. It starts nothing."""
    service = caller.services.workflows.submissions if execution.kind == "workflow" else caller.services.turns
    return await service.preview_retry(caller.principal, execution, from_start=from_start)


@router.get("/executions/{id}/containers/{cid}/iterations")
async def list_iterations(
    caller: CurrentCaller,
    execution: TargetExecution,
    cid: LoopPath,
    status: IterationStatus | None = None,
    offset: Offset = 0,
    limit: Limit = 100,
) -> IterationPage:
    """Lists a loop's started iterations, in order."""
    return await caller.services.workflows.queries.list_iterations(
        caller.principal, execution, cid, status, offset, limit
    )


@router.post("/executions/{id}/containers/{cid}/iterations/{index}/rerun", status_code=202)
async def rerun_iteration(
    caller: CurrentCaller,
    execution: TargetExecution,
    cid: LoopPath,
    index: Annotated[int, Path(ge=0, lt=2**31)],
    request: RerunRequest | None = None,
) -> AcceptedExecution:
    """Runs one iteration with its exact original inputs, as a new execution."""
    service = caller.services.workflows.submissions
    rerun = await service.submit_rerun(caller.principal, execution, f"{cid}.{index}", request or RerunRequest())
    return build_accepted_response(rerun)


@router.get("/workflows")
async def list_workflows(caller: CurrentCaller, offset: Offset = 0, limit: Limit = 100) -> Page[WorkflowInfo]:
    """Lists the caller's stored workflows."""
    return await caller.services.workflows.library.list_workflows(caller.principal, offset, limit)


@router.put("/workflows")
async def put_workflow_by_name(caller: CurrentCaller, request: SaveWorkflowRequest) -> StoredWorkflow:
    """Stores a workflow, using its name as its id."""
    return await caller.services.workflows.library.save_workflow(
        caller.principal, None, request.definition, request.expected_version
    )


@router.put("/workflows/{workflow_id}")
async def put_workflow(caller: CurrentCaller, workflow_id: str, request: SaveWorkflowRequest) -> StoredWorkflow:
    """Stores a new version, unless the definition is unchanged.

    409 `version_conflict` if `expectedVersion` is stale.
    """
    return await caller.services.workflows.library.save_workflow(
        caller.principal, workflow_id, request.definition, request.expected_version
    )


@router.get("/workflows/{workflow_id}")
async def get_workflow(
    caller: CurrentCaller, workflow_id: str, version: Annotated[int | None, Query(ge=1, lt=2**31)] = None
) -> StoredWorkflow:
    """Returns the newest version of a stored workflow, or the one in `version`."""
    library = caller.services.workflows.library
    return await library.describe_version(
        caller.principal, await library.get_workflow(caller.principal, workflow_id, version)
    )


@router.delete("/workflows/{workflow_id}", status_code=204)
async def delete_workflow(caller: CurrentCaller, workflow_id: str) -> None:
    """Deletes every version. Executions keep the versions that they were submitted with."""
    await caller.services.workflows.library.delete_workflow(caller.principal, workflow_id)


@router.post("/v1/workflow-check")
async def check_workflow(caller: CurrentCaller, request: DefinitionRequest) -> WorkflowOutline:
    """Validates a definition and returns its outline. A 422 lists node, line and message in `details.problems`."""
    return await caller.services.workflows.library.check_definition(caller.principal, request.definition)


@router.post("/v1/workflow-table")
async def read_workflow_table(caller: CurrentCaller, request: ReadTableRequest) -> TableItems:
    """Parses a table as `wakeline run` does, and stores nothing. A 422 names the missing option in `details.option`."""
    return await get_cpu_queue(caller.principal.name, "requests").run(
        read_table,
        request.text,
        request.file_name,
        request.definition,
        header=request.header,
        total_rows=request.total_rows,
    )


@router.get("/v1/workflow-schema")
async def get_workflow_schema(caller: CurrentCaller) -> dict[str, Any]:
    """Returns the JSON Schema of a workflow definition."""
    return caller.services.workflows.library.get_schema()
