"""Builds the API responses that describe an execution, its result and its retries."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from wakeline.api_models import executions as api
from wakeline.api_models.base import ErrorInfo
from wakeline.api_models.lineage import RetryInfo
from wakeline.api_models.sessions import GrantScopeInfo
from wakeline.api_models.traces import AgentRun, RetentionInfo, TerminalEvidence, TraceEvent, UsageInfo
from wakeline.core.events import StoredEvent, Usage
from wakeline.core.ids import format_trace_key
from wakeline.core.records import Approval, CatalogEntry, Execution, ExecutionResult, FixedNodes, Summary
from wakeline.core.status import TraceStatus
from wakeline.core.time import to_datetime

Fields = dict[str, Any]

_NO_FIXED_NODES = FixedNodes(0, ())


class StoredExecutionState(Struct, frozen=True):
    """The stored state of one execution, read in a single transaction at time `read_at`."""

    read_at: int
    execution: Execution
    result: ExecutionResult | None
    archive: CatalogEntry | None
    approvals: list[Approval]
    stored_event_count: int
    retries: Sequence[RetryInfo] = ()

    @property
    def trace_status(self) -> TraceStatus:
        if self.execution.is_trace_expired(self.read_at):
            return "expired"
        if self.stored_event_count < self.execution.lease.event_count:
            return "missing"
        return "complete" if self.result else "live"


def build_accepted_response(execution: Execution) -> api.AcceptedExecution:
    return api.AcceptedExecution(
        kind=execution.kind,
        status=execution.status,
        trace_id=execution.trace_id,
        execution_id=execution.id,
        retry_of=execution.retry_of,
        rerun_of=execution.workflow.rerun_of,
        result_url=f"/v1/agent/chat/result/{execution.trace_id}",
        trace_url=f"/v1/agent/chat/trace/{execution.trace_id}",
        agent_run=_build_agent_run(execution),
    )


def build_turn_result(state: StoredExecutionState, output: Any, recent_events: Sequence[StoredEvent]) -> api.TurnResult:
    """Builds the result response. `output` is a turn's answer or a workflow's outputs."""
    execution = state.execution
    answer, outputs = (None, output) if execution.kind == "workflow" else (output, None)
    event_count = state.result.event_count if state.result else execution.lease.event_count
    return api.TurnResult(
        **_build_progress_fields(state),
        command_id=execution.id,
        outputs=outputs,
        failed_iterations=execution.workflow.failed_iterations,
        reply=None if answer is None else api.AssistantReply(content=answer),
        final_response=None if answer is None else api.FinalResponse(trace_id=execution.trace_id, text=answer),
        runner_trace=api.RunnerTrace(
            events=[build_trace_event(stored_event) for stored_event in recent_events],
            event_count=event_count,
            events_compacted=0 < len(recent_events) < event_count,
        ),
    )


def build_execution_response(state: StoredExecutionState, output: Any) -> api.ExecutionDetail:
    """Builds the detail response with empty `nodes`, which the caller fills in for a workflow."""
    outputs = {"text": output} if isinstance(output, str) else output
    return api.ExecutionDetail(
        **_build_info_fields(state.execution) | _build_progress_fields(state),
        outputs=outputs,
        nodes={},
        retries=list(state.retries),
    )


def build_execution_info(execution: Execution, snippet: str | None) -> api.ExecutionInfo:
    return api.ExecutionInfo(**_build_info_fields(execution), snippet=snippet)


def build_inspection(state: StoredExecutionState) -> api.ExecutionInspection:
    execution, catalog_entry, policy = state.execution, state.archive, state.execution.policy
    archive = None
    if catalog_entry:
        is_expired = catalog_entry.is_expired(execution, state.read_at)
        archive = api.ArchiveInfo(
            archive_ref=catalog_entry.ref,
            state="expired" if is_expired else "stored" if catalog_entry.checksum else "pending",
            checksum=catalog_entry.checksum,
            expires_at=to_datetime(catalog_entry.expires_at),
        )
    session_id, turn = execution.session_id, execution.turn
    return api.ExecutionInspection(
        **_build_info_fields(execution) | _build_progress_fields(state),
        command_id=execution.id,
        trace_key=format_trace_key(session_id, turn) if session_id and turn else None,
        attempts=[
            api.AttemptInfo(attempt=claim.attempt, runner_id=claim.runner_id, started_at=to_datetime(claim.at))
            for claim in execution.lease.claims
        ],
        event_count=execution.lease.event_count,
        policy=api.PolicyInfo(version=policy.version, retention=policy.retention, redaction=policy.redaction),
        archive=archive,
        retries=list(state.retries),
    )


def build_trace_event(stored_event: StoredEvent) -> TraceEvent:
    payload = msgspec.to_builtins(stored_event.event)
    return TraceEvent(
        seq=stored_event.seq,
        command_id=stored_event.execution_id,
        type=payload.pop("type"),
        created_at=to_datetime(stored_event.at),
        node_id=stored_event.node,
        late=stored_event.late,
        payload=payload,
    )


def build_status_fields(state: StoredExecutionState) -> Fields:
    """Returns the fields that the result, detail, inspection and trace responses share."""
    execution, result = state.execution, state.result
    evidence = result and TerminalEvidence(
        trace_id=execution.trace_id,
        run_id=execution.run_id,
        command_id=result.execution_id,
        status=result.status,
        seq=result.seq,
        finished_at=to_datetime(result.finished_at),
    )
    return {
        "trace_id": execution.trace_id,
        "execution_id": execution.id,
        "session_id": execution.session_id,
        "conversation_id": execution.conversation_id,
        "thread_id": execution.thread_id,
        "status": result.status if result else execution.status,
        "trace_status": state.trace_status,
        "agent_run": _build_agent_run(execution),
        "terminal_evidence": evidence,
        "retention": RetentionInfo(
            trace_expires_at=_to_optional_datetime(execution.retention.trace_expires_at),
            archive_expires_at=_to_optional_datetime(state.archive.expires_at if state.archive else None),
            pinned=execution.retention.is_pinned,
        ),
    }


def _build_progress_fields(state: StoredExecutionState) -> Fields:
    execution, result = state.execution, state.result
    return build_status_fields(state) | {
        "waiting_for": execution.queue.waiting_for,
        "approvals": [build_open_approval(approval) for approval in state.approvals],
        "provider_trace": api.ProviderTrace(
            provider=execution.provider, model=execution.model, command_id=execution.id
        ),
        "trace_summary": result and _build_trace_summary(result.summary),
        "changes": build_file_changes(result),
        "archive_ref": result and result.archive_ref,
        "error": result and result.error and ErrorInfo(code=result.error.code, message=result.error.message),
    }


def _build_info_fields(execution: Execution) -> Fields:
    started_at, finished_at = execution.started_at, execution.finished_at
    return {
        "execution_id": execution.id,
        "trace_id": execution.trace_id,
        "run_id": execution.run_id,
        "kind": execution.kind,
        "owner": execution.owner,
        "status": execution.status,
        "waiting_for": execution.queue.waiting_for,
        "session_id": execution.session_id,
        "turn": execution.turn,
        "workspace": execution.workspace,
        "provider_profile": execution.profile,
        "provider": execution.provider,
        "model": execution.model,
        "preview": execution.preview,
        "workflow_id": execution.workflow.id,
        "workflow_version": execution.workflow.version,
        "workflow_name": execution.workflow.name,
        "failed_iterations": execution.workflow.failed_iterations,
        "retry_of": execution.retry_of,
        "rerun_of": execution.workflow.rerun_of,
        "rerun_iteration": execution.workflow.rerun_iteration,
        "pinned": execution.retention.is_pinned,
        "pause_requested": execution.queue.pause_requested and finished_at is None,
        "created_at": to_datetime(execution.created_at),
        "started_at": _to_optional_datetime(started_at),
        "finished_at": _to_optional_datetime(finished_at),
        "duration_ms": started_at and finished_at and finished_at - started_at,
    }


def _build_agent_run(execution: Execution) -> AgentRun:
    return AgentRun(
        run_id=execution.run_id, command_id=execution.id, runner_id=execution.runner_id, attempt=execution.lease.attempt
    )


def build_open_approval(approval: Approval) -> api.OpenApproval:
    return api.OpenApproval(
        request_id=approval.id,
        node_id=approval.node,
        tool=approval.tool,
        arguments=approval.arguments,
        session_scope=approval.grant_scope is not None,
        grant=GrantScopeInfo.from_scope(approval.tool, approval.grant_scope) if approval.grant_scope else None,
        requested_at=to_datetime(approval.requested_at),
        expires_at=to_datetime(approval.expires_at),
    )


def build_file_changes(result: ExecutionResult | None) -> list[api.FileChangeInfo] | None:
    if result is None or result.summary.changes is None:
        return None
    return [api.FileChangeInfo(**msgspec.structs.asdict(change)) for change in result.summary.changes]


def build_usage_info(usage: Usage) -> UsageInfo:
    return UsageInfo(**msgspec.structs.asdict(usage))


def _build_trace_summary(summary: Summary) -> api.TraceSummary:
    usage = build_usage_info(summary.usage)
    return api.TraceSummary(steps=summary.steps, tool_calls=summary.tool_calls, usage=usage)


def _to_optional_datetime(timestamp: int | None) -> datetime | None:
    return None if timestamp is None else to_datetime(timestamp)


def build_retry_info(original: Execution, retry: Execution, result: ExecutionResult | None) -> RetryInfo:
    """Describes `retry`, and the failed nodes of `original` that it fixed. `result` is the result of `retry`."""
    fixed = result.summary.fixed.get(original.id, _NO_FIXED_NODES) if result else _NO_FIXED_NODES
    return RetryInfo(
        execution_id=retry.id,
        trace_id=retry.trace_id,
        status=retry.status,
        rerun_iteration=retry.workflow.rerun_iteration,
        created_at=to_datetime(retry.created_at),
        fixed=list(fixed.paths),
        fixed_count=fixed.count,
    )
