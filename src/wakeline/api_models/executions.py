"""Executions, their results, and the registry of runs and commands."""

from typing import Any, Literal

from wakeline.api_models.base import ErrorInfo, ResponseModel, UtcDateTime
from wakeline.api_models.lineage import RetryInfo
from wakeline.api_models.sessions import GrantScopeInfo
from wakeline.api_models.traces import AgentRun, ExecutionState, TraceEvent, UsageInfo
from wakeline.api_models.workflows import NodeInfo
from wakeline.core.policy import Redaction, Retention
from wakeline.core.status import ExecutionKind, ExecutionStatus, WaitingFor


class AcceptedExecution(ResponseModel):
    """An execution that has been stored, with the URLs of its result and trace."""

    accepted: Literal[True] = True
    kind: ExecutionKind
    status: ExecutionStatus
    trace_id: str
    execution_id: str
    retry_of: str | None
    rerun_of: str | None
    result_url: str
    trace_url: str
    agent_run: AgentRun


class OpenApproval(ResponseModel):
    """An undecided approval request, with its exact, complete `arguments`.

    If `session_scope` is true, an approval for the session covers the calls in `grant`.
    """

    request_id: str
    node_id: str | None
    tool: str
    arguments: Any
    session_scope: bool
    grant: GrantScopeInfo | None = None
    requested_at: UtcDateTime
    expires_at: UtcDateTime


class FileChangeInfo(ResponseModel):
    """A changed file. The line counts `added` and `removed` are null for a binary file."""

    path: str
    status: str
    added: int | None
    removed: int | None
    old_path: str | None


class TraceSummary(ResponseModel):
    """The totals of an execution's steps, tool calls and tokens."""

    steps: int
    tool_calls: int
    usage: UsageInfo


class AssistantReply(ResponseModel):
    """The reply of a completed turn."""

    role: Literal["assistant"] = "assistant"
    content: str


class FinalResponse(ResponseModel):
    """The reply's text, with the `trace_id` of its turn."""

    trace_id: str
    text: str


class ProviderTrace(ResponseModel):
    """The provider and model that ran a command."""

    provider: str | None
    model: str | None
    command_id: str


class RunnerTrace(ResponseModel):
    """A result's events. If `events_compacted`, they are only the first and last, and the trace has the others."""

    events: list[TraceEvent]
    event_count: int
    events_compacted: bool


class ExecutionProgress(ExecutionState):
    """An execution's state, with what it waits for or how it ended."""

    waiting_for: WaitingFor | None
    approvals: list[OpenApproval]
    provider_trace: ProviderTrace
    trace_summary: TraceSummary | None
    changes: list[FileChangeInfo] | None
    archive_ref: str | None
    error: ErrorInfo | None


class TurnResult(ExecutionProgress):
    """The result of an execution. A turn has a `reply`, and a workflow has `outputs`."""

    command_id: str
    outputs: dict[str, Any] | None
    failed_iterations: int
    reply: AssistantReply | None
    final_response: FinalResponse | None
    runner_trace: RunnerTrace


class ExecutionInfo(ResponseModel):
    """An execution as listed. `preview` is the redacted start of its request, and a search adds `snippet`."""

    execution_id: str
    trace_id: str
    run_id: str
    kind: ExecutionKind
    owner: str
    status: ExecutionStatus
    waiting_for: WaitingFor | None
    session_id: str | None
    turn: int | None
    workspace: str
    provider_profile: str | None
    provider: str | None
    model: str | None
    preview: str | None
    snippet: str | None = None
    workflow_id: str | None
    workflow_version: int | None
    workflow_name: str | None
    failed_iterations: int
    retry_of: str | None
    rerun_of: str | None
    rerun_iteration: str | None
    pinned: bool
    pause_requested: bool
    created_at: UtcDateTime
    started_at: UtcDateTime | None
    finished_at: UtcDateTime | None
    duration_ms: int | None


class ExecutionDetail(ExecutionProgress, ExecutionInfo):
    """An execution with its outputs, its top-level nodes and its retries."""

    outputs: dict[str, Any] | None
    nodes: dict[str, NodeInfo]
    retries: list[RetryInfo]


class AttemptInfo(ResponseModel):
    """One attempt to run an execution."""

    attempt: int
    runner_id: str
    started_at: UtcDateTime


class ArchiveInfo(ResponseModel):
    """The state, checksum and expiry of an archive."""

    archive_ref: str
    state: Literal["pending", "stored", "expired"]
    checksum: str | None
    expires_at: UtcDateTime


class PolicyInfo(ResponseModel):
    """The retention and redaction policy of an execution."""

    version: int
    retention: Retention
    redaction: Redaction


class ExecutionInspection(ExecutionProgress, ExecutionInfo):
    """An execution's ids, policy and archive state. `attempts` holds the latest 100."""

    command_id: str
    trace_key: str | None
    attempts: list[AttemptInfo]
    event_count: int
    policy: PolicyInfo
    archive: ArchiveInfo | None
    retries: list[RetryInfo]


class RunInfo(ResponseModel):
    """A run: a sequence of commands whose events share one `seq` counter."""

    run_id: str
    session_id: str | None
    owner: str
    status: Literal["open", "canceled"]
    command_count: int
    last_event_seq: int
    created_at: UtcDateTime


class CommandPayload(ResponseModel):
    """The request that created a command."""

    trace_id: str
    conversation_id: str | None
    session_id: str | None
    thread_id: str | None
    provider_profile: str | None
    message: str | None


class CommandInfo(ResponseModel):
    """A command of a run."""

    seq: int
    command_id: str
    run_id: str
    idempotency_key: str
    payload: CommandPayload
    status: ExecutionStatus
    created_at: UtcDateTime
