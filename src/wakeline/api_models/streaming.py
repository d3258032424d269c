"""The WebSocket's messages and frames, and the snapshot from which a subscription starts."""

from typing import Annotated, Literal, get_args

from pydantic import ConfigDict, Field

from wakeline.api_models.base import ErrorInfo, RequestModel, ResponseModel, UtcDateTime
from wakeline.api_models.requests import Identifier
from wakeline.api_models.traces import TraceRow
from wakeline.core.status import ExecutionStatus, TraceStatus

TerminalFrameType = Literal["EXECUTION_COMPLETE", "EXECUTION_FAILED", "EXECUTION_CANCELLED"]
EventFrameType = Literal[
    "EXECUTION_START",
    "EXECUTION_PROGRESS",
    "NODE_START",
    "NODE_COMPLETE",
    "NODE_FAILED",
    "TOOL_EXECUTION_STARTED",
    "TOOL_EXECUTION_COMPLETED",
    "TOOL_EXECUTION_FAILED",
    "APPROVAL_REQUESTED",
    "APPROVAL_RESOLVED",
    "LOOP_ITERATION_STARTED",
    "LOOP_ITERATION_COMPLETED",
    "LOOP_ITERATION_FAILED",
    TerminalFrameType,
]


class _Scope(RequestModel):
    model_config = ConfigDict(frozen=True)


class ExecutionScope(_Scope):
    """The events of one execution. `execution_id` may also be a traceId."""

    type: Literal["execution"]
    execution_id: Identifier


class SessionScope(_Scope):
    """The events of all turns of one session."""

    type: Literal["session"]
    session_id: Identifier


SubscriptionScope = Annotated[ExecutionScope | SessionScope, Field(discriminator="type")]


class SubscribeMessage(RequestModel):
    """Subscribes to `scope`. `run_id` is the run in which `after_seq` counts, since a session may have several."""

    type: Literal["SUBSCRIBE"]
    scope: SubscriptionScope
    after_seq: Annotated[int, Field(ge=0, le=2**53)] = 0
    run_id: Identifier | None = None


class UnsubscribeMessage(RequestModel):
    """Ends the subscription to `scope`."""

    type: Literal["UNSUBSCRIBE"]
    scope: SubscriptionScope


ClientMessage = Annotated[SubscribeMessage | UnsubscribeMessage, Field(discriminator="type")]


class _ExecutionFrame(ResponseModel):
    execution_id: str
    trace_id: str
    run_id: str
    session_id: str | None
    node_id: str | None


class EventFrame(_ExecutionFrame):
    """One stored event, with the complete `rows` that it creates or changes.

    `ends_stream` means that its node's streamed text has ended. `status` is that of the call, approval, node, iteration
    or execution that the frame is about.
    """

    type: EventFrameType
    seq: int
    event_type: str
    created_at: UtcDateTime
    rows: list[TraceRow]
    unlisted_rows: list[TraceRow]
    noise: bool
    ends_stream: bool
    status: str | None = None
    error: ErrorInfo | None = None
    tool_name: str | None = None
    request_id: str | None = None
    cid: str | None = None
    index: int | None = None

    @property
    def is_terminal(self) -> bool:
        return self.type in get_args(TerminalFrameType)


class ChunkFrame(_ExecutionFrame):
    """Text streamed from a model. `offset` is the number of preceding code points; 0 restarts the node's text."""

    type: Literal["NODE_STREAM_CHUNK"] = "NODE_STREAM_CHUNK"
    seq: None = None
    content: str
    offset: int


class ErrorFrame(ResponseModel):
    """An error, with the equivalent HTTP `status`. It ends the subscription to `scope`, if that is set."""

    type: Literal["ERROR"] = "ERROR"
    status: int
    error: ErrorInfo
    scope: SubscriptionScope | None = None


Frame = Annotated[EventFrame | ChunkFrame | ErrorFrame, Field(discriminator="type")]


class TraceSnapshot(ResponseModel):
    """The latest rows, up to the event `cursor`. `truncated` means that rows or text were omitted."""

    execution_id: str
    trace_id: str
    run_id: str
    cursor: int
    status: ExecutionStatus
    trace_status: TraceStatus
    rows: list[TraceRow]
    partial_text: str
    truncated: bool
