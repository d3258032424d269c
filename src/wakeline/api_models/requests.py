"""Request bodies."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from wakeline.api_models.base import RequestModel
from wakeline.api_models.workflows import TotalRows
from wakeline.core.ids import EXECUTION_ID_PREFIX, ID_PATTERN
from wakeline.core.status import ApprovalScope, Verdict


def _reject_execution_id(trace_id: str) -> str:
    if trace_id.startswith(EXECUTION_ID_PREFIX):
        raise ValueError(f"must not begin with {EXECUTION_ID_PREFIX}, which marks an executionId")
    return trace_id


def _reject_blank(message: str) -> str:
    if not message or message.isspace():
        raise ValueError("must not be empty")
    return message


Identifier = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=200)]
TraceId = Annotated[str, Field(pattern=f"^{ID_PATTERN.pattern}$"), AfterValidator(_reject_execution_id)]


class SignInRequest(RequestModel):
    """`token` is an API key or the token of a sign-in link."""

    token: str


class CreateSessionRequest(RequestModel):
    """A new session. `workspace` defaults to the profile's."""

    provider_profile: Identifier
    workspace: Identifier | None = None
    conversation_id: Identifier | None = None
    title: Annotated[str, Field(max_length=1000)] | None = None


class SendTurnRequest(RequestModel):
    """A new turn. `conversation_id`, `thread_id` and `provider_profile`, if set, must match the session's."""

    message: Annotated[str, AfterValidator(_reject_blank)]
    session_id: Identifier
    conversation_id: Identifier | None = None
    thread_id: Identifier | None = None
    provider_profile: Identifier | None = None
    trace_id: TraceId | None = None


class CancelTurnRequest(RequestModel):
    """The turn to cancel."""

    trace_id: Identifier


class DecisionRequest(RequestModel):
    """The decision on an approval request. The scope `session` also creates the request's grant."""

    request_id: Identifier
    decision: Verdict
    scope: ApprovalScope = "once"
    reason: Annotated[str, Field(max_length=10_000)] | None = None


class RetryRequest(RequestModel):
    """The options of a retry. `trace_id` makes a resend idempotent, and `from_start` reuses nothing."""

    trace_id: TraceId | None = None
    from_start: bool = False
    confirm_unknown: bool = False


class RerunRequest(RequestModel):
    """The options of a rerun. `from_start` also repeats the nodes that completed in a failed iteration."""

    trace_id: TraceId | None = None
    from_start: bool = False
    confirm_unknown: bool = False


class DefinitionRequest(RequestModel):
    """A workflow as YAML or JSON text, or as an object."""

    definition: str | dict[str, Any]


class SaveWorkflowRequest(DefinitionRequest):
    """A workflow to store. It is a 409 if `expected_version` is not the newest version (0: none yet)."""

    expected_version: Annotated[int, Field(ge=0)] | None = None


class ReadTableRequest(RequestModel):
    """The text of a CSV or TSV file. `header` and `total_rows` resolve what a 422 reported as ambiguous."""

    text: str
    file_name: Identifier
    definition: str = ""
    header: bool | None = None
    total_rows: TotalRows | None = None


class SubmitWorkflowRequest(RequestModel):
    """A workflow to run: either the stored `workflow_id` or a `definition`."""

    workflow_id: Identifier | None = None
    definition: str | dict[str, Any] | None = None
    inputs: dict[str, Any] = Field(default_factory=dict)
    workspace: Identifier | None = None
    trace_id: TraceId | None = None

    @model_validator(mode="after")
    def _validate_workflow_source(self) -> Self:
        if (self.workflow_id is None) == (self.definition is None):
            raise ValueError("exactly one of workflowId and definition is required")
        return self
