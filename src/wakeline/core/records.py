"""The stored records other than events. Each field of a table's record is a column in `wakeline.db.schema`."""

from collections import Counter
from typing import Any, Literal

from msgspec import Struct

from wakeline.core.errors import ExecutionBlocked, ExecutionFailed
from wakeline.core.events import FileChange, Usage
from wakeline.core.grants import GrantScope
from wakeline.core.policy import Policy
from wakeline.core.status import (
    ApprovalScope,
    CallStatus,
    ExecutionKind,
    ExecutionStatus,
    TerminalStatus,
    Verdict,
    WaitingFor,
)

KeyKind = Literal["api", "link", "browser"]
# "pending": the object is not written yet. "swept": the archive has expired, and its object is deleted or queued.
ArchiveState = Literal["pending", "stored", "swept"]


class User(Struct, frozen=True):
    """A user. Credentials refer to `id`, which is never reused. The `owner` of a record is the user's `name`."""

    id: str
    name: str
    admin: bool
    created_at: int
    removed: bool = False


class AccessKey(Struct, frozen=True):
    """An API key, sign-in link or browser cookie. `digest` is the SHA-256 of the token."""

    digest: str
    user_id: str
    kind: KeyKind
    created_at: int
    expires_at: int | None


class Session(Struct, frozen=True):
    """A conversation with one profile in one workspace. `last_trace_id` is that of its newest turn."""

    id: str
    owner: str
    # Groups sessions for display. It selects no model context.
    conversation_id: str
    # The API's id for the session's model context.
    thread_id: str
    profile: str
    workspace: str
    title: str | None
    created_at: int
    updated_at: int
    run_id: str | None = None
    turn_count: int = 0
    last_trace_id: str | None = None
    # An external agent's own id for the thread. The API never returns it.
    native_thread_id: str | None = None


class TurnEntry(Struct, frozen=True):
    """A session's entry for one turn. It outlives the turn's execution, so that `number` is never reused."""

    session_id: str
    number: int
    owner: str
    trace_id: str


class Run(Struct, frozen=True):
    """An ordered group of executions, which the API calls commands. Their events share one sequence."""

    id: str
    owner: str
    session_id: str | None
    created_at: int
    canceled: bool = False
    last_command_seq: int = 0
    last_event_seq: int = 0


class Claim(Struct, frozen=True, array_like=True):
    """The start of one attempt."""

    attempt: int
    runner_id: str
    at: int


class ExecutionIds(Struct, frozen=True, array_like=True):
    """The ids that a live frame names."""

    id: str
    trace_id: str
    run_id: str
    session_id: str | None


class WorkflowDetails(Struct, frozen=True):
    """The fields that only a workflow's execution has. `id` and `version` are set if it runs a stored workflow."""

    id: str | None = None
    version: int | None = None
    name: str | None = None
    # For a rerun or the retry of one: the execution whose iteration was rerun, and that iteration's path.
    rerun_of: str | None = None
    rerun_iteration: str | None = None
    failed_iterations: int = 0


class QueueEntry(Struct, frozen=True):
    """The scheduling state of an unfinished execution. A finished one has the defaults."""

    waiting_for: WaitingFor | None = None
    cancel_requested: bool = False
    pause_requested: bool = False
    # Set if no other execution may be active in this directory at the same time.
    exclusive_workspace_path: str | None = None
    # For an OTLP trace, the time at which it is closed unless more spans arrive.
    closes_at: int | None = None


class Lease(Struct, frozen=True):
    """Which attempt may write to an execution, and how much has been written.

    `owner_id` is the runner of the current attempt until it releases the execution. `batch_number` counts that
    attempt's writes, and `event_count` the events of all attempts: one statement fences a batch and updates both.
    """

    attempt: int = 0
    claims: tuple[Claim, ...] = ()
    owner_id: str | None = None
    batch_number: int = 0
    event_count: int = 0


class RetentionState(Struct, frozen=True):
    """When an execution's trace is deleted. `trace_expires_at` is set when the execution finishes."""

    trace_expires_at: int | None = None
    is_trace_deleted: bool = False
    is_pinned: bool = False


class Execution(Struct, frozen=True):
    """A turn, a workflow run, an OTLP trace or an imported turn. Each of the last four fields has its own table.

    `fingerprint` distinguishes a resend from another request with the same `trace_id`. `preview` is derived from the
    redacted request, and expires with the trace. `create_execution` assigns `run_id`, `seq` and `turn`.
    """

    id: str
    owner: str
    trace_id: str
    kind: ExecutionKind
    workspace: str
    policy: Policy
    fingerprint: str
    created_at: int
    run_id: str = ""
    # Its position in the run, from 1.
    seq: int = 0
    # The original execution of its lineage. `create_execution` defaults it to `id`.
    root_execution_id: str = ""
    # The execution that it retries or reruns.
    parent_execution_id: str | None = None
    # For a retry or a rerun, the part of the lineage that it runs. It is unique among unfinished executions.
    lineage_lock: str | None = None
    session_id: str | None = None
    conversation_id: str | None = None
    thread_id: str | None = None
    turn: int | None = None
    profile: str | None = None
    provider: str | None = None
    model: str | None = None
    preview: str | None = None
    status: ExecutionStatus = "accepted"
    started_at: int | None = None
    finished_at: int | None = None
    # Set if it was unfinished in the backup that this store was restored from.
    restored_at: int | None = None
    workflow: WorkflowDetails = WorkflowDetails()
    queue: QueueEntry = QueueEntry()
    lease: Lease = Lease()
    retention: RetentionState = RetentionState()

    @property
    def ids(self) -> ExecutionIds:
        return ExecutionIds(self.id, self.trace_id, self.run_id, self.session_id)

    @property
    def is_native(self) -> bool:
        """Whether Wakeline runs it, as opposed to receiving or importing it."""
        return self.kind in ("turn", "workflow")

    @property
    def runner_id(self) -> str | None:
        """The runner of the latest attempt."""
        return self.lease.claims[-1].runner_id if self.lease.claims else None

    @property
    def retry_of(self) -> str | None:
        """The id of its parent, unless it is a rerun of that parent."""
        return None if self.parent_execution_id == self.workflow.rerun_of else self.parent_execution_id

    @property
    def directory_name(self) -> str:
        """The name of its private directory, which the turns of a session or the members of a lineage share."""
        return self.session_id or self.root_execution_id or self.id

    @property
    def keeps_checkpoints(self) -> bool:
        """Whether its checkpoints are kept for a later retry. `strict` redaction keeps no payload for that."""
        completed_first_time = self.kind == "turn" and self.status == "completed" and self.retry_of is None
        return self.is_native and not completed_first_time and self.policy.redaction != "strict"

    def is_past_expiry(self, expires_at: int | None, now: int) -> bool:
        """Returns whether `expires_at` has passed and no pin overrides it."""
        return expires_at is not None and expires_at <= now and not self.retention.is_pinned

    def is_trace_expired(self, now: int) -> bool:
        return self.retention.is_trace_deleted or self.is_past_expiry(self.retention.trace_expires_at, now)


class Failure(Struct, frozen=True):
    """The error code and redacted message of work that did not complete."""

    code: str
    message: str

    def to_exception(self, status: str) -> ExecutionFailed:
        return (ExecutionBlocked if status == "blocked" else ExecutionFailed)(self.code, self.message)


class FixedNodes(Struct, frozen=True):
    """The nodes that failed in an earlier execution and completed in a retry. `paths` may be truncated."""

    count: int
    paths: tuple[str, ...]


class Summary(Struct, frozen=True, omit_defaults=True):
    """What an execution did, with no payload. It outlives the trace and the archive."""

    steps: int = 0
    tool_names: tuple[str, ...] = ()
    statuses: dict[CallStatus, int] = {}
    usage: Usage = Usage()
    # The paths of the nodes whose outcome is unknown.
    unknown: tuple[str, ...] = ()
    changes: tuple[FileChange, ...] | None = None
    # By the id of the execution in which the nodes failed.
    fixed: dict[str, FixedNodes] = {}

    def __add__(self, other: "Summary") -> "Summary":
        """Adds the counts. Tool names are dropped, since a batch can have any number of them."""
        statuses = dict(Counter(self.statuses) + Counter(other.statuses))
        return Summary(self.steps + other.steps, (), statuses, self.usage + other.usage)

    @property
    def tool_calls(self) -> int:
        return sum(self.statuses.values())


class Outcome(Struct, frozen=True):
    """How an execution, turn or node ended. `output` is a turn's answer, or a workflow's outputs."""

    status: TerminalStatus
    finished_at: int
    output: Any = None
    error: Failure | None = None


class ExecutionResult(Struct, frozen=True):
    """An execution's only result. `seq` is that of its terminal event, and `event_count` counts up to that event."""

    execution_id: str
    status: TerminalStatus
    seq: int
    event_count: int
    finished_at: int
    summary: Summary
    archive_ref: str | None
    error: Failure | None


class Decision(Struct, frozen=True):
    """The answer to an approval request. `by` is None if the request timed out or was withdrawn."""

    verdict: Verdict
    by: str | None = None
    scope: ApprovalScope = "once"
    reason: str | None = None


class Approval(Struct, frozen=True):
    """An approval request. `key` names the step that made it, so that a later attempt finds the same request."""

    id: str
    execution_id: str
    key: str
    node: str | None
    tool: str
    arguments: Any
    requested_at: int
    expires_at: int
    decision: Decision | None = None
    # What an approval with scope=session grants. None if an approval can only count once.
    grant_scope: GrantScope | None = None


class CatalogEntry(Struct, frozen=True):
    """The catalog's row for one archive. Together with the events, it determines the archive's object."""

    ref: str
    execution_id: str
    node: str | None
    after_seq: int
    last_seq: int
    policy: Policy
    terminal_status: TerminalStatus
    error_code: str | None
    finished_at: int
    expires_at: int
    state: ArchiveState = "pending"
    checksum: str | None = None

    def is_expired(self, execution: Execution, now: int) -> bool:
        return self.state == "swept" or execution.is_past_expiry(self.expires_at, now)


class WorkflowVersion(Struct, frozen=True):
    """One version of a user's workflow `id`. `key` is unique to the version, and `newest` marks the latest one."""

    key: str
    owner: str
    id: str
    version: int
    name: str
    description: str | None
    definition: str | dict[str, Any]
    created_at: int
    newest: bool = True


class AuditEntry(Struct, frozen=True):
    """One action of `actor` on `target`, which belongs to `owner`."""

    id: str
    at: int
    actor: str
    action: str
    owner: str | None
    target: str


class OutboxMessage(Struct, frozen=True):
    """A webhook notification that is still to be posted, about the event `seq` of an execution."""

    id: str
    execution_id: str
    seq: int
    due_at: int
    tries: int = 0
