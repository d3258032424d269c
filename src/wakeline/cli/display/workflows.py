"""Prints workflows, their results and iterations, and retry plans."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from wakeline.cli.display.executions import format_ids, print_status
from wakeline.cli.output import print_hint, print_next_offset, print_table, print_text, print_warning
from wakeline.core.time import format_duration

if TYPE_CHECKING:
    from wakeline.api_models.base import Page
    from wakeline.api_models.executions import ExecutionDetail
    from wakeline.api_models.lineage import RetryPlan
    from wakeline.api_models.workflows import IterationPage, WorkflowInfo

_CELL_CHARS = 70
_MAX_REUSED_STEPS = 20


def print_workflow_result(execution: ExecutionDetail) -> None:
    """Prints the outputs to stdout, and any failures with the commands that investigate them to stderr."""
    if execution.outputs is None:
        print_status(execution, stderr=True)
    else:
        print_text(json.dumps(execution.outputs, ensure_ascii=False, indent=2))
    id = execution.trace_id
    for name, node in execution.nodes.items():
        path = f"{execution.rerun_iteration}.{name}" if execution.rerun_iteration else name
        if node.output_omitted:
            print_text(f"The output of {name} exceeds 16 MiB. `wakeline output {id} {path}` prints it.", stderr=True)
        if node.progress and node.progress.failed:
            print_text(f"Failed iterations of {name}: {node.progress.failed}.", stderr=True, color="yellow", end=" ")
            print_text(f"`wakeline iterations {id} {path} --status failed` lists them.", stderr=True)
    top_level_failures = sum(node.progress.failed for node in execution.nodes.values() if node.progress)
    is_failed_rerun = bool(execution.rerun_iteration and execution.error)
    if (nested_failures := execution.failed_iterations - top_level_failures - is_failed_rerun) > 0:
        print_warning(f"Failed iterations of inner loops and subflows: {nested_failures}.")
    if execution.error or execution.failed_iterations:
        print_text(f"See the causes with `wakeline logs {id} --level WARN`.", stderr=True, end=" ")
        print_text(f"`wakeline retry {id}` runs only what failed.", stderr=True)
    print_hint(format_ids(execution))


def print_iterations(page: IterationPage) -> None:
    if page.trace_status == "expired":
        print_text("The trace is expired, so it has no iterations.", color="yellow")
    rows = []
    for iteration in page.items:
        status, error = iteration.status + (" (reused)" if iteration.reused else ""), iteration.error
        duration = None if iteration.duration_ms is None else format_duration(iteration.duration_ms)
        result = f"{error.message[: 3 * _CELL_CHARS]} ({error.code})" if error else _format_cell(iteration.output)
        rows.append([iteration.index, status, duration, _format_cell(iteration.item), result])
    print_table(["INDEX", "STATUS", "DURATION", "ITEM", "OUTPUT OR ERROR"], rows)
    if len(page.items) < page.total:
        print_hint(f"Showing {len(page.items):,} of {page.total:,}. Use --offset and --limit to see others.")


def print_workflows(page: Page[WorkflowInfo]) -> None:
    rows = ([workflow.workflow_id, workflow.version, workflow.description] for workflow in page.items)
    print_table(["ID", "VERSION", "DESCRIPTION"], rows)
    print_next_offset(page.next_offset)


def print_retry_plan(plan: RetryPlan) -> None:
    reused = [step for step in plan.steps if step.action == "reuse"]
    steps = [step for step in plan.steps if step.action != "reuse"] + reused[:_MAX_REUSED_STEPS]
    print_table(["ACTION", "NODE", "REASON"], ([step.action, step.node or "-", step.reason] for step in steps))
    if unlisted_count := sum(plan.counts.values()) - len(steps):
        print_text(f"Not listed: {unlisted_count:,}.", dim=True)
    totals = ", ".join(f"{action} {count:,}" for action, count in plan.counts.items() if count)
    print_text(f"Nothing was started. Totals: {totals or 'none'}.")
    if plan.needs_confirmation:
        print_text("Check the steps marked confirm, and then retry with --confirm-unknown.", color="yellow")


def _format_cell(value: Any) -> str:
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _CELL_CHARS else f"{text[: _CELL_CHARS - 1]}…"
