"""Workflows: their definitions, the states of their nodes, and a loop's iterations."""

from typing import Any, Literal

from wakeline.api_models.base import ErrorInfo, ResponseModel, UtcDateTime
from wakeline.api_models.traces import ContentMark, UsageInfo
from wakeline.core.status import TerminalStatus, TraceStatus

IterationStatus = Literal["running", TerminalStatus]
NodeStatus = Literal["pending", "skipped", IterationStatus]
TotalRows = Literal["skip", "keep"]


class GraphNode(ResponseModel):
    """A node of a workflow's graph. `needs` includes implicit dependencies, and `nodes` is a loop's body."""

    id: str
    type: str
    needs: list[str]
    nodes: list["GraphNode"]


class WorkflowOutline(ResponseModel):
    """A workflow's inputs and graph. `inputs` maps each name to its JSON Schema; one with no `default` is required."""

    name: str
    description: str | None
    inputs: dict[str, dict[str, Any]]
    graph: list[GraphNode]


class TableItems(ResponseModel):
    """A table as a list input. `columns` is empty if it has no header."""

    columns: list[str]
    items: list[Any]


class WorkflowInfo(ResponseModel):
    """A stored workflow.

    A `built_in` version ships with the server: it cannot be deleted, and an edit is saved as the next version.
    """

    workflow_id: str
    version: int
    built_in: bool
    name: str
    description: str | None
    updated_at: UtcDateTime


class StoredWorkflow(WorkflowInfo, WorkflowOutline):
    """One version of a stored workflow, with its definition."""

    definition: str | dict[str, Any]


class WorkflowSubmission(WorkflowOutline):
    """The exact definition and input values (`given`) that an execution was submitted with."""

    definition: str | dict[str, Any]
    given: dict[str, Any]


class LoopProgress(ResponseModel):
    """A loop's iteration counts. `total` is null for a `while` or `until` loop."""

    total: int | None
    completed: int
    failed: int


class NodeInfo(ResponseModel):
    """A node's state. `reused` means that a retry took the output from an earlier execution.

    With `outputOmitted`, `output` is null because it exceeds 16 MiB; `GET /executions/{id}/outputs/{path}` returns it.
    """

    type: str
    status: NodeStatus
    output: Any = None
    output_omitted: bool = False
    error: ErrorInfo | None = None
    duration_ms: int | None = None
    reused: bool = False
    progress: LoopProgress | None = None
    usage: UsageInfo | None = None


class IterationInfo(ResponseModel):
    """One iteration, read from the trace. `item` and `output` are therefore redacted, as `marks` indicates."""

    index: int
    status: IterationStatus
    item: Any
    output: Any
    error: ErrorInfo | None
    duration_ms: int | None
    reused: bool
    marks: list[ContentMark]


class IterationPage(ResponseModel):
    """One page of a loop's started iterations."""

    items: list[IterationInfo]
    total: int
    trace_status: TraceStatus
