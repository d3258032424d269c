"""The stored format of an agent turn's archive."""

from msgspec import Struct

from wakeline.core.events import Usage
from wakeline.core.payload import Payload
from wakeline.core.policy import Redaction, Retention
from wakeline.core.status import CallStatus, TerminalStatus

FORMAT_VERSION = 1


class ArchivedCall(Struct, omit_defaults=True):
    """A tool call. `result` is None if none was recorded, and `further_results` holds any after the first."""

    call_id: str
    tool_name: str
    arguments: Payload
    status: CallStatus = "unknown"
    duration_ms: int | None = None
    result: Payload | None = None
    further_results: list[Payload] = []


class ArchivedStep(Struct, omit_defaults=True):
    """One response of the model, with the calls that it made.

    `sequence` is its position in the archive, and `iteration` the agent's own step number. `replay_blocked` means
    that its calls and results do not pair one to one, so it is not replayed to a model.
    """

    sequence: int
    iteration: int
    timestamp: int
    text: Payload | None = None
    usage: Usage = Usage()
    tool_calls: list[ArchivedCall] = []
    replay_blocked: bool = False


class ArchivePolicy(Struct, frozen=True):
    """The policy under which an archive was written."""

    version: int
    retention: Retention
    redaction: Redaction
    expires_at: int


class Archive(Struct, frozen=True):
    """One turn's prompt and steps. `command_id` is the stored name of the execution's id."""

    format: int
    ref: str
    policy: ArchivePolicy
    command_id: str
    trace_id: str
    node: str | None
    provider: str | None
    model: str | None
    terminal_status: TerminalStatus
    error_code: str | None
    finished_at: int
    prompt: Payload | None
    steps: list[ArchivedStep]
