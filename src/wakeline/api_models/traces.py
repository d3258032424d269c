"""Events, and the rows and log lines built from them."""

from typing import Any, Literal

from wakeline.api_models.base import ResponseModel, UtcDateTime
from wakeline.core.events import LogLevel
from wakeline.core.status import ExecutionStatus, TerminalStatus, TraceStatus

RowKind = Literal["request", "setup", "tool", "assistant", "node", "approval", "blocker", "terminal"]
RowTone = Literal["neutral", "active", "success", "warning", "danger"]
BodyFormat = Literal["text", "markdown", "json"]
ContentMark = Literal["masked", "cut", "withheld", "late"]


class TraceEvent(ResponseModel):
    """A stored, redacted event. `late` means that it arrived after its execution ended."""

    seq: int
    command_id: str
    type: str
    created_at: UtcDateTime
    node_id: str | None
    late: bool
    payload: dict[str, Any]


class TraceRow(ResponseModel):
    """A row of a trace. If a later event changes it, it is sent again in full with the same `row_id` and `seq`.

    `input` is the input of a tool call or an approval request. `started_at` and `duration_ms` position it on a
    timeline. It is a child of the row whose `key` is its `parent_key`, as a subagent's rows are of their call. A
    `collapsible` row is a span with no model or tool content, which a client may hide.
    """

    row_id: str
    seq: int
    kind: RowKind
    title: str
    body: str = ""
    body_format: BodyFormat = "text"
    tone: RowTone = "neutral"
    status: str | None = None
    input: str | None = None
    started_at: UtcDateTime
    duration_ms: int | None = None
    node_id: str | None = None
    archive_ref: str | None = None
    attributes: dict[str, Any] | str | None = None
    key: str | None = None
    parent_key: str | None = None
    collapsible: bool = False
    marks: list[ContentMark]


class UsageInfo(ResponseModel):
    """Token counts and cost. `cost_usd` is null if it is unknown."""

    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost_usd: float | None


class AgentRun(ResponseModel):
    """The run, command and attempt of an execution."""

    run_id: str
    command_id: str
    runner_id: str | None
    job_name: str | None = None
    attempt: int


class TerminalEvidence(ResponseModel):
    """Identifies the stored event that ended an execution."""

    trace_id: str
    run_id: str
    command_id: str
    status: TerminalStatus
    seq: int
    finished_at: UtcDateTime


class RetentionInfo(ResponseModel):
    """The expiry times, set when the execution ended. They do not apply while it is pinned."""

    trace_expires_at: UtcDateTime | None
    archive_expires_at: UtcDateTime | None
    pinned: bool


class ExecutionState(ResponseModel):
    """The ids and status that an execution's result, trace and inspection share."""

    trace_id: str
    execution_id: str
    session_id: str | None
    conversation_id: str | None
    thread_id: str | None
    status: ExecutionStatus
    trace_status: TraceStatus
    agent_run: AgentRun
    terminal_evidence: TerminalEvidence | None
    retention: RetentionInfo


class TracePage(ExecutionState):
    """One page of a trace. `cursor` is its last `seq`, after which a subscription continues.

    `unlisted_rows` are only for timelines: model responses that took time but have no text.
    """

    cursor: int
    events: list[TraceEvent]
    rows: list[TraceRow]
    unlisted_rows: list[TraceRow]
    noise_event_count: int
    next_after_seq: int | None


class LogLine(ResponseModel):
    """A log line, derived from the event `seq`."""

    seq: int
    time: UtcDateTime
    level: LogLevel
    message: str
    node_id: str | None


class LogPage(ResponseModel):
    """One page of an execution's log, which has `total` lines."""

    items: list[LogLine]
    total: int
    trace_status: TraceStatus
