"""Cancels, pauses, approves, pins and deletes executions."""

from collections.abc import Awaitable, Callable
from typing import Literal

from wakeline.api_models.requests import DecisionRequest
from wakeline.auth.authorization import Principal, Resource, authorize
from wakeline.core.errors import ConflictError
from wakeline.core.events import ExecutionSignaled
from wakeline.core.records import Decision, Execution, Run
from wakeline.db.database import Database
from wakeline.executions.queries import ExecutionQueries
from wakeline.executions.redactors import load_redactor
from wakeline.redaction.redactor import Redactor
from wakeline.storage import approvals, executions, retention

# A cancel is durable immediately. Its response waits up to this long, to report the terminal status.
_CANCEL_WAIT_SECONDS = 10


class ExecutionControl:
    """Each method needs the `control` permission. `collect_garbage` removes the bytes of deleted records."""

    def __init__(
        self,
        db: Database,
        queries: ExecutionQueries,
        redactor: Redactor,
        collect_garbage: Callable[[], Awaitable[None]],
    ) -> None:
        self._db = db
        self._queries = queries
        self._redactor = redactor
        self._collect_garbage = collect_garbage

    async def send_signal(
        self, principal: Principal, execution: Execution, signal: Literal["cancel", "pause", "resume"]
    ) -> None:
        authorize(principal, "control", Resource.from_execution(execution))
        event = ExecutionSignaled(signal, principal.name)
        execution = await self._db.write(executions.signal_execution, execution.id, event)
        if signal == "cancel":
            await self._queries.wait_for_end(execution, _CANCEL_WAIT_SECONDS)

    async def cancel_run(self, principal: Principal, run: Run) -> None:
        authorize(principal, "control", Resource.from_run(run))
        for execution in await self._db.write(executions.cancel_run, run, principal.name):
            await self._queries.wait_for_end(execution, _CANCEL_WAIT_SECONDS)

    async def decide_approval(self, principal: Principal, execution: Execution, request: DecisionRequest) -> None:
        authorize(principal, "control", Resource.from_execution(execution))
        decision = Decision(request.decision, principal.name, request.scope, request.reason)
        redacted_reason = None
        if request.reason:
            redactor = await load_redactor(self._db, self._redactor, execution)
            redacted_reason = redactor.capture_payload(request.reason, execution.policy)
        await self._db.write(approvals.decide_approval, execution.id, request.request_id, decision, redacted_reason)

    async def set_pinned(self, principal: Principal, execution: Execution, *, pinned: bool) -> None:
        authorize(principal, "control", Resource.from_execution(execution))
        await self._db.write(retention.set_pinned, execution.id, principal.name, pinned=pinned)

    async def delete_execution(self, principal: Principal, execution: Execution, requested_id: str) -> None:
        """`requested_id` is the id or the traceId by which the caller named `execution`."""
        authorize(principal, "control", Resource.from_execution(execution))
        if requested_id != execution.id and execution.owner != principal.target_owner:
            # Otherwise an admin's repeated DELETE of their own traceId would match another user's execution.
            raise ConflictError(
                "ambiguous_trace",
                f"The traceId {requested_id} belongs to {execution.owner}. To delete it, pass ?owner= (--owner).",
                owners=[execution.owner],
            )
        if execution.kind == "workflow":
            # Its inputs and retained outputs may have many megabytes.
            self._db.expect_large_write()
        await self._db.write(retention.delete_execution, execution.id, principal.name)
        await self._collect_garbage()
