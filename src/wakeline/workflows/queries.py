"""Reads what only a workflow's execution has: its submission, outputs and iterations."""

from collections.abc import AsyncIterator

from wakeline.api_models.workflows import IterationPage, IterationStatus, WorkflowSubmission
from wakeline.auth.authorization import Principal
from wakeline.core import large_json
from wakeline.core.checkpoints import WorkflowPlan
from wakeline.core.cpu_queue import get_cpu_queue
from wakeline.core.errors import GoneError, NotFoundError
from wakeline.core.records import Execution
from wakeline.core.time import now_ms
from wakeline.db.database import Database
from wakeline.projections.nodes import build_iteration
from wakeline.storage import checkpoints, traces
from wakeline.workflows.definition.program import Program, build_outline, parse_workflow


class WorkflowQueries:
    """An `execution` argument must come from `AccessControl`, which has authorized and audited the read."""

    def __init__(self, db: Database) -> None:
        self._db = db

    async def encode_submission(self, principal: Principal, execution: Execution) -> bytes:
        """Returns the JSON of a `WorkflowSubmission`. The stored inputs are inserted without being decoded."""
        if execution.kind != "workflow":
            raise NotFoundError(
                "workflow_not_found", f"Execution {execution.id} has kind {execution.kind}, not workflow."
            )
        queue = get_cpu_queue(principal.name, "requests")
        plan = await checkpoints.load_encoded_plan(self._db, queue, execution.id)
        outline = await queue.run(lambda: build_outline(parse_workflow(plan.definition)))
        submission = WorkflowSubmission(**dict(outline), definition=plan.definition, given={})
        return await queue.run(lambda: large_json.encode(submission.model_dump(mode="json") | {"given": plan.inputs}))

    async def open_output(self, execution: Execution, path: str) -> AsyncIterator[bytes]:
        """Returns the chunks of the exact JSON output of the node or iteration at `path`."""
        has_checkpoints = execution.finished_at is None or (
            execution.keeps_checkpoints and not execution.is_trace_expired(now_ms())
        )
        reader = checkpoints.OutputReader(self._db, execution.id, has_checkpoints)
        result = await reader.find_result(path) if execution.kind == "workflow" else None
        if result and result.status == "completed":
            return reader.stream_output(path, result)
        if result or has_checkpoints or execution.kind != "workflow":
            state = f"has status {result.status}" if result else "does not exist or has not ended"
            raise NotFoundError(
                "output_not_found", f"The node or iteration {path} {state}. A path is like each.3.fetch."
            )
        raise GoneError(
            "checkpoints_gone",
            "The execution's checkpoints have expired, or ended with it under strict redaction. "
            "The outputs of its top-level nodes are still in its `nodes`.",
        )

    async def list_iterations(
        self,
        principal: Principal,
        execution: Execution,
        loop_path: str,
        status: IterationStatus | None,
        offset: int,
        limit: int,
    ) -> IterationPage:
        page = await self._db.read(traces.read_iteration_page, execution.id, loop_path, status, offset, limit)
        if not page.total and not await self._has_loop(principal, execution, loop_path):
            raise NotFoundError(
                "container_not_found", f"This execution has no loop {loop_path}. An inner one is like outer.3.inner."
            )
        items = [build_iteration(*item) for item in page.items]
        return IterationPage(items=items, total=page.total, trace_status=page.trace_status)

    async def _has_loop(self, principal: Principal, execution: Execution, path: str) -> bool:
        if execution.kind != "workflow":
            return False
        queue = get_cpu_queue(principal.name, "requests")
        plan = await checkpoints.load_encoded_plan(self._db, queue, execution.id)
        return (await queue.run(Program, WorkflowPlan(plan.definition, plan.subflows, {}))).find_loop(path) is not None
