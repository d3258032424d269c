"""The statuses and kinds that storage, events and the API share."""

from typing import Literal

TerminalStatus = Literal["completed", "failed", "canceled", "blocked"]
ExecutionStatus = Literal["accepted", "running", "paused", TerminalStatus]
WaitingFor = Literal["queue", "approval", "resume"]
TraceStatus = Literal["live", "complete", "expired", "missing"]
CallStatus = Literal["success", "failure", "rejected", "canceled", "unknown"]
Verdict = Literal["approved", "rejected"]
ApprovalScope = Literal["once", "session"]
ExecutionKind = Literal["turn", "workflow", "otlp", "import"]
