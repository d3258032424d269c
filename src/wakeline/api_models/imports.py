"""Imported turns, in the format to which every transcript is converted."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from wakeline.api_models.base import RequestModel, ResponseModel, UtcDateTime
from wakeline.core.status import CallStatus, TerminalStatus
from wakeline.core.time import to_datetime, to_timestamp

MAX_TURNS_PER_IMPORT = 100
# The minimum kept at each end of a result that is truncated so that its turn fits into a request.
MIN_TRUNCATED_END_CHARS = 6 * 1024
# The error code of a turn whose end is not in its transcript.
UNFINISHED_TURN_CODE = "turn_unfinished"
# The text of the log message that holds one of a step's observations.
OBSERVATION_MESSAGE = "The agent observed"


def _validate_year(time: datetime) -> datetime:
    if not 1970 < time.year < 9000:
        raise ValueError("must be between the years 1971 and 8999")
    return to_datetime(to_timestamp(time))


ImportedTime = Annotated[UtcDateTime, AfterValidator(_validate_year)]
ImportedCount = Annotated[int, Field(ge=0, le=10**12)]
# The key in an ATIF `extra` object under which Wakeline writes the data that ATIF has no field for.
ATIF_EXTRA_KEY = "wakeline"


class _ImportedModel(RequestModel):
    """Validates on assignment, so that a transcript reader rejects a bad value at the record that contains it."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True, validate_assignment=True)


class ImportedUsage(_ImportedModel):
    """The tokens of one response. `input_tokens` includes the cached ones."""

    input_tokens: ImportedCount = 0
    output_tokens: ImportedCount = 0
    cache_read_tokens: ImportedCount = 0
    cache_write_tokens: ImportedCount = 0


class ImportedTruncatedText(_ImportedModel):
    """The head and tail of a result of `size` bytes that does not fit into a request.

    `scant` is true if the agent's program truncated it.
    """

    head: str
    tail: str
    size: ImportedCount
    scant: bool = False


class ImportedCall(_ImportedModel):
    """A tool call. `steps` are those of the subagents that it started."""

    id: str
    name: str
    arguments: Any = None
    started_at: ImportedTime
    finished_at: ImportedTime | None = None
    status: CallStatus = "unknown"
    result: str | ImportedTruncatedText = ""
    steps: list["ImportedStep"] = Field(default_factory=list)


class ImportedStep(_ImportedModel):
    """One model response. `observations` are inputs that followed it and are not results of its calls."""

    at: ImportedTime
    text: str = ""
    usage: ImportedUsage = Field(default_factory=ImportedUsage)
    calls: list[ImportedCall] = Field(default_factory=list)
    observations: list[str] = Field(default_factory=list)


class ImportedEnd(_ImportedModel):
    """How a turn ended. `text` is the reply if it completed, and otherwise the error message."""

    status: TerminalStatus
    text: str
    error_code: Annotated[str, Field(pattern=r"^[a-z_]{1,64}$")] | None = None

    @model_validator(mode="after")
    def _validate_error_code(self) -> Self:
        if (self.status == "completed") != (self.error_code is None):
            raise ValueError("errorCode is required unless status is completed, and not allowed if it is")
        return self


class ImportedTurn(_ImportedModel):
    """One turn. `id` is stable in its source and determines the traceId.

    `end` is null if the transcript stops before the turn ends.
    """

    source: Literal["codex", "claude", "atif"]
    id: Annotated[str, Field(min_length=1)]
    conversation_id: str | None = None
    provider: str | None = None
    model: str | None = None
    prompt: str = ""
    started_at: ImportedTime
    finished_at: ImportedTime
    steps: list[ImportedStep] = Field(default_factory=list)
    end: ImportedEnd | None = None


class ImportRequest(RequestModel):
    """A batch of turns to import."""

    turns: Annotated[list[ImportedTurn], Field(max_length=MAX_TURNS_PER_IMPORT)]


# `pinned`: the transcript has more of the turn than the stored execution, which is pinned and so not replaced.
ImportOutcome = Literal["new", "replaced", "known", "pinned"]


class TurnImportResult(ResponseModel):
    """The execution that holds an imported turn, and whether the import changed it."""

    trace_id: str
    execution_id: str
    outcome: ImportOutcome


class ImportResponse(ResponseModel):
    """One result for each turn, in request order."""

    items: list[TurnImportResult]


class SpanImportResult(ResponseModel):
    """The counts of new traces and spans. `rejection_message` says how many spans were rejected, and why."""

    traces: int
    spans: int
    rejection_message: str | None
