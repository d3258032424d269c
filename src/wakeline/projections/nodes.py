"""Builds the API responses that describe a workflow's nodes and loop iterations."""

from typing import Any

from wakeline.api_models.base import ErrorInfo
from wakeline.api_models.workflows import IterationInfo, LoopProgress, NodeInfo
from wakeline.core.checkpoints import NodeRecord
from wakeline.core.events import IterationEnded, IterationStarted
from wakeline.projections.events import format_payload, list_marks
from wakeline.projections.executions import build_usage_info


def dump_node_info(node: NodeRecord) -> dict[str, Any]:
    """Returns the fields of a `NodeInfo`, for msgspec to encode. The output stays the JSON that was stored."""
    return _build_node_info(node).model_dump(mode="json") | {"output": node.done.output if node.done else None}


def _build_node_info(node: NodeRecord) -> NodeInfo:
    progress, usage = None, build_usage_info(node.usage) if node.usage else None
    if node.type == "loop" and node.began:
        counts = node.iterations
        progress = LoopProgress(
            total=node.began.total, completed=counts.get("completed", 0), failed=counts.get("failed", 0)
        )
    if node.done is None:
        return NodeInfo(type=node.type, status="running" if node.began else "pending", progress=progress, usage=usage)
    failure = node.done.failure
    return NodeInfo(
        type=node.type,
        status=node.done.status,
        output_omitted=node.done.parts is not None,
        error=ErrorInfo(code=failure.code, message=failure.message) if failure else None,
        duration_ms=node.done.duration_ms,
        reused=node.done.reused,
        progress=progress,
        usage=usage,
    )


def build_iteration(index: int, started: IterationStarted, ended: IterationEnded | None) -> IterationInfo:
    output, error = (ended.output, ended.error) if ended else (None, None)
    return IterationInfo(
        index=index,
        status=ended.status if ended else "running",
        item=started.item.value,
        output=output.value if output else None,
        error=ErrorInfo(code=ended.error_code, message=format_payload(error)) if ended and ended.error_code else None,
        duration_ms=ended.duration_ms if ended else None,
        reused=bool(ended and ended.reused),
        marks=list_marks(started.item, output, error),
    )
