"""Sessions, their messages and grants, and the current user."""

from typing import Any, Literal, Self

from wakeline.api_models.base import ResponseModel, UtcDateTime
from wakeline.core.grants import GrantKind, GrantScope, describe_scope
from wakeline.core.policy import ApprovalMode, Redaction
from wakeline.core.status import ExecutionStatus


class PromptPreview(ResponseModel):
    """The start of a session's first prompt."""

    trace_id: str
    text: str


class SessionInfo(ResponseModel):
    """A session. `preview` and `last_trace_id` are for display in lists, and never select a result."""

    session_id: str
    conversation_id: str
    thread_id: str
    provider_profile: str
    workspace: str
    title: str | None
    preview: PromptPreview | None
    owner: str
    run_id: str | None
    turn_count: int
    last_trace_id: str | None
    created_at: UtcDateTime
    updated_at: UtcDateTime


class SessionResponse(ResponseModel):
    """The response that holds one session."""

    session: SessionInfo


class GrantScopeInfo(ResponseModel):
    """The calls that a session grant covers. `description` is a readable summary, and `arguments` are exact.

    `tool`: every call of the tool that reads no credentials file. `call`: calls with these `arguments`.
    `credentials`: calls that read the credentials files in `arguments.paths`.
    """

    kind: GrantKind
    arguments: Any
    description: str

    @classmethod
    def from_scope(cls, tool: str, scope: GrantScope) -> Self:
        return cls(kind=scope.kind, arguments=scope.arguments, description=describe_scope(tool, scope))


class GrantInfo(ResponseModel):
    """A session grant, created by approving the request `request_id` of the execution `execution_id`."""

    grant_id: str
    session_id: str
    tool: str
    scope: GrantScopeInfo
    granted_by: str
    execution_id: str
    request_id: str
    created_at: UtcDateTime


class ChatMessage(ResponseModel):
    """A prompt or a reply. A deleted turn leaves a user message with no content, status or execution."""

    role: Literal["user", "assistant"]
    content: str | None
    turn: int
    trace_id: str
    execution_id: str | None = None
    status: ExecutionStatus | None = None
    created_at: UtcDateTime | None = None


class MessagePage(ResponseModel):
    """One page of a session's messages. `next_after_turn` is null on the last page."""

    items: list[ChatMessage]
    next_after_turn: int | None


class ProfileInfo(ResponseModel):
    """A profile that the caller may use."""

    name: str
    agent: str
    provider: str
    model: str
    approval: ApprovalMode
    redaction: Redaction


class WorkspaceInfo(ResponseModel):
    """A workspace that the caller may use."""

    name: str
    shared: bool
    sandboxed: bool


class CurrentUser(ResponseModel):
    """The caller, with the profiles and workspaces that they may use."""

    name: str
    admin: bool
    profiles: list[ProfileInfo]
    workspaces: list[WorkspaceInfo]
