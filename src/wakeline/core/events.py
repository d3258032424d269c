"""The immutable events that make up a trace. Their tags and field names are stored.

The recorder redacts every `Payload` and `ExternalName` field. Any other field holds only ids and Wakeline's own text.
"""

from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from wakeline.core.grants import GrantKind
from wakeline.core.payload import ExternalName, Payload
from wakeline.core.status import ApprovalScope, CallStatus, ExecutionKind, TerminalStatus, Verdict

LogLevel = Literal["DEBUG", "INFO", "WARN", "ERROR"]
# The role `aside` marks a supporting span, such as an embedding or a guardrail, that is not part of the conversation.
SpanRole = Literal["agent", "model", "tool", "aside", "other"]
SpanEnding = Literal["completed", "canceled", "unfinished"]
LOG_LEVELS: tuple[LogLevel, ...] = get_args(LogLevel)


class Usage(Struct, frozen=True, rename="camel", omit_defaults=True):
    """Token counts and cost. `input_tokens` includes cached tokens, and `cost_usd` is None if unknown."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost_usd: float | None = None

    @classmethod
    def from_reported_tokens(cls, *tokens: int) -> "Usage":
        """Clamps another program's counts: a negative one would refund a budget, and a huge one overflows a column."""
        return cls(*(min(max(count, 0), 2**40) for count in tokens))

    @property
    def tokens(self) -> tuple[int, int, int, int]:
        return self.input_tokens, self.output_tokens, self.cache_read_tokens, self.cache_write_tokens

    def subtract_tokens(self, other: "Usage") -> "Usage":
        """Returns the token counts in excess of `other`, without a cost."""
        return Usage(*(max(left - right, 0) for left, right in zip(self.tokens, other.tokens, strict=True)))

    def __add__(self, other: "Usage") -> "Usage":
        """Adds the counts. The cost is unknown if either operand has tokens of unknown cost."""
        costs = [usage.cost_usd for usage in (self, other) if usage.cost_usd is not None or any(usage.tokens)]
        cost = sum(filter(None, costs), 0.0) if costs and None not in costs else None
        sums = (left + right for left, right in zip(self.tokens, other.tokens, strict=True))
        return replace(Usage(*sums), cost_usd=cost)


class FileChange(Struct, frozen=True, array_like=True):
    """One file that a turn added, modified, deleted or renamed. A binary file has no line counts."""

    path: str
    status: str
    added: int | None
    removed: int | None
    old_path: str | None = None


class _Event(Struct, frozen=True, rename="camel", omit_defaults=True, tag_field="type"):
    pass


class ExecutionRequested(_Event, frozen=True, tag="command.requested"):
    kind: ExecutionKind
    input: Payload


class AttemptStarted(_Event, frozen=True, tag="attempt.started"):
    attempt: int
    runner_id: str


class AgentReady(_Event, frozen=True, tag="agent.ready"):
    agent: str
    provider: ExternalName
    model: ExternalName
    sandboxed: bool


class ModelResponded(_Event, frozen=True, tag="model.responded"):
    """One response of the model, which begins step number `iteration`. Its text is never the result."""

    iteration: int
    duration_ms: int
    usage: Usage
    text: Payload | None = None
    parent: str | None = None
    # The profile that paid for it, if Wakeline made the request.
    profile: str | None = None
    # The model that served it, if an external agent used another than `AgentReady` names.
    model: ExternalName | None = None
    # The provider did not report `usage`, so it was estimated from the size of the request and the response.
    estimated: bool = False


class ContextCompacted(_Event, frozen=True, tag="context.compacted"):
    """The model's context was reduced before step number `iteration`. Token counts are estimates, or 0 if unknown."""

    iteration: int
    tokens_before: int
    tokens_after: int
    truncated_messages: int = 0
    summarized_steps: int = 0
    summary: Payload | None = None


class ToolCalled(_Event, frozen=True, tag="tool.called"):
    """A tool call. `key` is Wakeline's unique id for it, and `call_id` is the model's, which may repeat.

    `parent`, here and on a response, is the key of the call that started the subagent which is acting.
    """

    key: str
    iteration: int
    call_id: ExternalName
    name: ExternalName
    arguments: Payload
    parent: str | None = None


class ToolFinished(_Event, frozen=True, tag="tool.finished"):
    key: str
    name: ExternalName
    status: CallStatus
    duration_ms: int
    result: Payload


class ApprovalRequested(_Event, frozen=True, tag="approval.requested"):
    request_id: str
    tool: ExternalName
    arguments: Payload


class ApprovalResolved(_Event, frozen=True, tag="approval.resolved"):
    """`decided_by` is None when nobody decided: the request timed out, or its work ended first."""

    request_id: str
    decision: Verdict
    decided_by: str | None
    scope: ApprovalScope
    reason: Payload | None = None
    # The session grant that the approval created, and which calls it covers.
    grant_id: str | None = None
    grant_kind: GrantKind | None = None


class GrantUsed(_Event, frozen=True, tag="grant.used"):
    """A call needed approval, and a session grant covered it."""

    grant_id: str
    granted_by: str
    tool: ExternalName
    arguments: Payload


class NodeStarted(_Event, frozen=True, tag="node.started"):
    """`total` is the number of a loop's items, where that is known."""

    node_type: str
    input: Payload | None = None
    total: int | None = None


class NodeEnded(_Event, frozen=True, tag="node.ended"):
    """A node that is skipped or reused, or whose inputs cannot be resolved, ends without having started."""

    node_type: str
    status: Literal["skipped", TerminalStatus]
    duration_ms: int
    output: Payload | None = None
    error_code: str | None = None
    error: Payload | None = None
    reused: bool = False
    archive_ref: str | None = None
    started: bool = True


class IterationStarted(_Event, frozen=True, tag="iteration.started"):
    """The event's `node` is the loop's path, a dot, and the index."""

    item: Payload


class IterationEnded(_Event, frozen=True, tag="iteration.ended"):
    status: TerminalStatus
    duration_ms: int
    output: Payload | None = None
    error_code: str | None = None
    error: Payload | None = None
    reused: bool = False


class Span(_Event, frozen=True, tag="span"):
    """One span of a trace received by OTLP. The event's time is the span's start. It failed if it has an `error`.

    `ending` is set only if the sender reported it. `prompt` and `answer` are set only if they were extracted from an
    `input` or `output` that was then truncated. `has_remote_parent` means that its parent is in another service.
    With `is_log_record` it holds the content of an OTLP log record, and `parent_id` is the span that emitted it.
    """

    span_id: str
    role: SpanRole
    name: ExternalName
    duration_ms: int
    parent_id: str | None = None
    provider: ExternalName | None = None
    model: ExternalName | None = None
    usage: Usage = Usage()
    input: Payload | None = None
    output: Payload | None = None
    error: Payload | None = None
    attributes: Payload | None = None
    ending: SpanEnding | None = None
    prompt: Payload | None = None
    answer: Payload | None = None
    has_remote_parent: bool = False
    is_log_record: bool = False


class WorkspaceChanged(_Event, frozen=True, tag="workspace.changed"):
    """`files` is the number of changed files."""

    files: int
    patch: Payload


class ExecutionSignaled(_Event, frozen=True, tag="command.signaled"):
    signal: Literal["cancel", "pause", "resume"]
    by: str


class LogMessage(_Event, frozen=True, tag="note"):
    """A message for the execution's log. Below `WARN` it produces no row."""

    level: LogLevel
    message: ExternalName
    detail: Payload | None = None


class ExecutionEnded(_Event, frozen=True, tag="command.ended"):
    """The terminal event. With `implied` it only repeats the status of a root span, and produces no row."""

    status: TerminalStatus
    error_code: str | None = None
    error: Payload | None = None
    implied: bool = False
    failed_iterations: int = 0


Event = (
    ExecutionRequested
    | AttemptStarted
    | AgentReady
    | ModelResponded
    | ContextCompacted
    | ToolCalled
    | ToolFinished
    | ApprovalRequested
    | ApprovalResolved
    | GrantUsed
    | NodeStarted
    | NodeEnded
    | IterationStarted
    | IterationEnded
    | Span
    | WorkspaceChanged
    | ExecutionSignaled
    | LogMessage
    | ExecutionEnded
)


class RawEvent(Struct, frozen=True):
    """An event with its time, and the path of the workflow node in which it happened."""

    event: Event
    at: int
    node: str | None = None


class RedactedEvent(RawEvent, frozen=True):
    """An event that has passed the redactor or holds no external text. The event store accepts no other type."""


class StoredEvent(RawEvent, frozen=True, kw_only=True):
    """An event read from the event store. `late` means that it arrived after its execution ended."""

    seq: int
    execution_id: str
    late: bool = False
    json_bytes: int = 0
