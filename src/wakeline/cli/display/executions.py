"""Prints executions, their results and approval requests, and sessions."""

from __future__ import annotations

import json
from datetime import datetime
from typing import TYPE_CHECKING

from wakeline.cli.output import (
    escape_unprintable,
    format_local_time,
    print_fields,
    print_hint,
    print_next_offset,
    print_table,
    print_text,
    print_warning,
)
from wakeline.core.limits import UNPIN_GRACE_PERIOD
from wakeline.core.time import format_duration, now_ms, to_timestamp

if TYPE_CHECKING:
    from wakeline.api_models.base import Page
    from wakeline.api_models.executions import (
        AcceptedExecution,
        ExecutionInfo,
        ExecutionInspection,
        ExecutionProgress,
        OpenApproval,
        TurnResult,
    )
    from wakeline.api_models.lineage import RetryInfo
    from wakeline.api_models.sessions import SessionInfo
    from wakeline.api_models.traces import ExecutionState

_MAX_FIXED_PATHS = 10


def print_accepted(execution: AcceptedExecution) -> None:
    print_text(execution.trace_id)
    print_hint(f"Status: {execution.status}. Get the result with `wakeline result {execution.trace_id} --wait`.")


def print_turn_result(result: TurnResult) -> None:
    if result.reply:
        print_text(result.reply.content)
    elif result.outputs is not None:
        print_text(json.dumps(result.outputs, ensure_ascii=False, indent=2))
    else:
        print_status(result, stderr=True)
    if result.failed_iterations:
        print_warning(f"Failed iterations: {result.failed_iterations}.")
    print_hint(f"\n{format_ids(result)}")


def print_status(execution: ExecutionProgress, *, stderr: bool = False) -> None:
    waiting = f", waiting for {execution.waiting_for}" if execution.waiting_for else ""
    print_text(f"{execution.trace_id} is {execution.status}{waiting}.", stderr=stderr)
    if execution.error:
        print_text(f"{execution.error.message} ({execution.error.code})", stderr=stderr, color="red")
    for request in execution.approvals:
        print_approval(request, stderr=stderr)


def print_approval(request: OpenApproval, *, stderr: bool = False) -> None:
    """Prints the request's complete, unmasked arguments, so that nothing hides what the user approves."""
    prefix = f"In {request.node_id}, " if request.node_id else ""
    subject = "the workflow" if request.node_id and request.tool == "approval" else request.tool
    print_text(f"{prefix}{subject} needs approval ({request.request_id})", stderr=stderr, color="yellow")
    arguments = request.arguments if isinstance(request.arguments, dict) else {"": request.arguments}
    for name, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        print_text(f"  {json.dumps(name)[1:-1]}: " + escape_unprintable(text).replace("\n", "\n    | "), stderr=stderr)
    if grant := request.grant:
        if grant.kind == "credentials":
            paths = escape_unprintable(json.dumps(grant.arguments["paths"], ensure_ascii=False))
            print_text(f"It reads credentials files for the model: {paths}", stderr=stderr, color="yellow")
        description = escape_unprintable(grant.description)
        print_text(f"An approval for the session covers {description}.", stderr=stderr, dim=True)


def print_inspection(inspection: ExecutionInspection) -> None:
    evidence, summary, archive = inspection.terminal_evidence, inspection.trace_summary, inspection.archive
    policy = inspection.policy
    print_fields(
        {
            "status": inspection.status + (f", waiting for {inspection.waiting_for}" if inspection.waiting_for else ""),
            "error": inspection.error and f"{inspection.error.message} ({inspection.error.code})",
            "failed iterations": inspection.failed_iterations or None,
            "owner": inspection.owner,
            "trace": inspection.trace_id,
            "session": inspection.session_id,
            "conversation": inspection.conversation_id,
            "thread": inspection.thread_id,
            "run": inspection.run_id,
            "command": inspection.execution_id,
            "workflow": inspection.workflow_name,
            "retry of": inspection.retry_of,
            "rerun of": inspection.rerun_of and f"{inspection.rerun_of}, iteration {inspection.rerun_iteration}",
            **_format_retries(inspection.retries),
            "model": " ".join(filter(None, [inspection.provider, inspection.model])) or None,
            "profile": inspection.provider_profile,
            "workspace": inspection.workspace,
            "accepted": format_local_time(inspection.created_at),
            **{
                f"attempt {attempt.attempt}": f"{format_local_time(attempt.started_at)} on {attempt.runner_id}"
                for attempt in inspection.attempts
            },
            "evidence": evidence
            and f"{evidence.status} at {format_local_time(evidence.finished_at)}, as event {evidence.seq}",
            "tool calls": summary and summary.tool_calls,
            "tokens": summary and f"{summary.usage.input_tokens} in, {summary.usage.output_tokens} out",
            "cost": summary and format_cost(summary.usage.cost_usd),
            "files changed": len(inspection.changes) if inspection.changes else None,
            "events": inspection.event_count,
            "policy": f"{policy.redaction}, {policy.retention}{', pinned' if inspection.pinned else ''}",
            "trace status": inspection.trace_status + _format_expiry(inspection.retention.trace_expires_at),
            "archive": archive and f"{archive.archive_ref}, {archive.state}{_format_expiry(archive.expires_at)}",
        }
    )
    for request in inspection.approvals:
        print_approval(request)


def warn_of_expiry(execution: ExecutionState) -> None:
    """Warns if the trace or the archive expires within the grace period that follows an unpin."""
    retention = execution.retention
    for noun, expires_at in (("trace", retention.trace_expires_at), ("archive", retention.archive_expires_at)):
        if expires_at and 0 < to_timestamp(expires_at) - now_ms() <= UNPIN_GRACE_PERIOD:
            expiry = format_local_time(expires_at)
            print_warning(f"Its {noun} expires at {expiry}. To keep it, run `wakeline pin {execution.trace_id}`.")


def print_executions(page: Page[ExecutionInfo]) -> None:
    rows = []
    for item in page.items:
        profile, accepted_at = item.provider_profile or item.kind, format_local_time(item.created_at)
        duration = None if item.duration_ms is None else format_duration(item.duration_ms)
        request = item.preview and item.preview[:60]
        rows.append([item.trace_id, _format_status(item), item.owner, profile, accepted_at, duration, request])
    print_table(["TRACE", "STATUS", "OWNER", "PROFILE", "ACCEPTED", "DURATION", "REQUEST"], rows)
    print_next_offset(page.next_offset)


def print_search_results(page: Page[ExecutionInfo]) -> None:
    for execution in page.items:
        print_text(execution.trace_id, color="cyan", end="")
        print_text(
            f"  {execution.owner}  {format_local_time(execution.created_at)}  {_format_status(execution)}", dim=True
        )
        print_text(f"  {execution.snippet or execution.preview or ''}")
    if not page.items:
        print_text("No executions match.", stderr=True)
    print_next_offset(page.next_offset)


def print_sessions(page: Page[SessionInfo]) -> None:
    rows = []
    for item in page.items:
        title = item.title or (item.preview and item.preview.text[:60])
        profile, used_at = item.provider_profile, format_local_time(item.updated_at)
        rows.append([item.session_id, item.owner, profile, item.workspace, item.turn_count, used_at, title])
    print_table(["SESSION", "OWNER", "PROFILE", "WORKSPACE", "TURNS", "LAST USED", "TITLE"], rows)
    print_next_offset(page.next_offset)


def format_ids(execution: ExecutionState) -> str:
    """Returns the execution's ids on one line and the session's on the next, omitting those that it lacks."""
    run_id, status = execution.agent_run.run_id, execution.status
    lines = (
        {"trace": execution.trace_id, "run": run_id, "command": execution.execution_id, "status": status},
        {"session": execution.session_id, "conversation": execution.conversation_id, "thread": execution.thread_id},
    )
    return "\n".join("  ".join(f"{name} {id}" for name, id in line.items() if id) for line in lines).rstrip()


def format_cost(usd: float | None, *, at_least: float = 0) -> str:
    if usd is None:
        return f"unknown, at least {format_cost(at_least)}" if at_least else "unknown"
    return f"${usd:.6f}" if 0 < usd < 0.0001 else f"${usd:,.4f}"


def _format_status(execution: ExecutionInfo) -> str:
    note = execution.waiting_for or (execution.failed_iterations and f"{execution.failed_iterations} failed")
    return f"{execution.status} ({note})" if note else execution.status


def _format_retries(retries: list[RetryInfo]) -> dict[str, object]:
    """Returns one field of `wakeline inspect` for each retry or rerun."""
    fields: dict[str, object] = {}
    for number, retry in enumerate(retries, 1):
        text = f"{retry.trace_id}, {retry.status}"
        if retry.rerun_iteration:
            text += f", iteration {retry.rerun_iteration}"
        if retry.fixed_count:
            remainder = retry.fixed_count - _MAX_FIXED_PATHS
            text += f", fixed {', '.join(retry.fixed[:_MAX_FIXED_PATHS])}"
            text += f" and {remainder:,} more" if remainder > 0 else ""
        fields[f"{'rerun' if retry.rerun_iteration else 'retry'} {number}"] = text
    return fields


def _format_expiry(expiry: datetime | None) -> str:
    return f", kept until {format_local_time(expiry)}" if expiry else ""
