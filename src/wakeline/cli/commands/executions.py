"""Subcommands that list and read executions."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from wakeline.cli.display.executions import print_executions, print_inspection, print_search_results
from wakeline.cli.display.traces import print_frame, print_logs, print_trace
from wakeline.cli.options import ExecutionId, JsonFlag, Limit, Offset, Owner, Since, Until, create_client
from wakeline.cli.output import print_result, print_text, print_warning
from wakeline.core.status import ExecutionStatus

app = typer.Typer()

StatusFilter = Annotated[ExecutionStatus | None, Option(help="Only executions with this status.")]


@app.command("list")
def list_executions(
    active: Annotated[bool, Option("--active", help="Only unfinished executions.")] = False,
    status: StatusFilter = None,
    session: Annotated[str | None, Option(metavar="ID", help="Only the turns of this session.")] = None,
    workflow: Annotated[str | None, Option(metavar="ID", help="Only the executions of this stored workflow.")] = None,
    failed_iterations: Annotated[
        bool, Option("--failed-iterations", help="Only workflows in which an iteration failed.")
    ] = False,
    since: Since = None,
    until: Until = None,
    limit: Limit = 20,
    offset: Offset = 0,
    owner: Owner = None,
    as_json: JsonFlag = False,
) -> None:
    """List executions, newest first."""
    page = create_client(owner).executions(
        "active" if active else None,
        status=status,
        session_id=session,
        workflow_id=workflow,
        has_failed_iterations=failed_iterations or None,
        since=since,
        until=until,
        limit=limit,
        offset=offset,
    )
    print_result(page, print_executions, as_json=as_json)


@app.command("search")
def search_executions(
    text: Annotated[str, Argument(help='Words that must all be in one step. "Quote" a phrase.')],
    status: StatusFilter = None,
    since: Since = None,
    until: Until = None,
    limit: Limit = 20,
    offset: Offset = 0,
    owner: Owner = None,
    as_json: JsonFlag = False,
) -> None:
    """Find executions by the text in their traces."""
    client = create_client(owner)
    page = client.executions(search=text, status=status, since=since, until=until, limit=limit, offset=offset)
    print_result(page, print_search_results, as_json=as_json)


@app.command("trace")
def show_trace(
    id: ExecutionId,
    render: Annotated[Literal["brief", "web"], Option(help="web: full rows, as in the web UI.")] = "brief",
    node: Annotated[str | None, Option(metavar="PATH", help="Only this node or iteration, such as each.3.")] = None,
    full: Annotated[bool, Option("--full", help="Print full rows and every event.")] = False,
    follow: Annotated[
        bool, Option("--follow", "-f", help="Stream until it ends. With --json, one frame per line.")
    ] = False,
    owner: Owner = None,
    as_json: JsonFlag = False,
) -> None:
    """Print an execution's trace."""
    client = create_client(owner)
    if follow:
        for frame in client.follow(id):
            if node and not f"{frame.node_id}.".startswith(f"{node}."):
                continue
            if as_json:
                print_text(frame.model_dump_json())
            else:
                print_frame(frame, web=render == "web", full=full)
        raise typer.Exit(0 if client.execution(id).status == "completed" else 1)
    page = client.trace(id, node=node)
    print_result(page, lambda _: print_trace(page, web=render == "web", full=full), as_json=as_json)
    if node and not page.rows:
        print_warning(f"No row is at {node}. A path starts at a top-level node, as in each.3.judge.")


@app.command("inspect")
def inspect_execution(id: ExecutionId, owner: Owner = None, as_json: JsonFlag = False) -> None:
    """Print an execution's ids, attempts and retention. Includes its terminal evidence."""
    print_result(create_client(owner).inspect(id), print_inspection, as_json=as_json)


@app.command("logs")
def show_logs(
    id: ExecutionId,
    level: Annotated[
        Literal["DEBUG", "INFO", "WARN", "ERROR"], Option(case_sensitive=False, help="The lowest level to print.")
    ] = "INFO",
    owner: Owner = None,
    as_json: JsonFlag = False,
) -> None:
    """Print an execution's log lines."""
    client = create_client(owner)
    page = client.logs(id, level=level)
    while len(page.items) < page.total and (lines := client.logs(id, level=level, offset=len(page.items)).items):
        page.items += lines
    print_result(page, print_logs, as_json=as_json)


@app.command("archive")
def query_archive(
    ref: Annotated[str, Argument(help="A result's archiveRef.")],
    mode: Annotated[str, Option(metavar="MODE", help="summary, tool_calls or detail.")] = "summary",
    from_step: Annotated[int, Option(min=1, metavar="N", help="The next_step of a truncated response.")] = 1,
    as_json: JsonFlag = True,
) -> None:
    """Query a turn's archive. The output is always JSON."""
    print_result(create_client().archive(ref, mode=mode, from_step=from_step), print, as_json=as_json)


@app.command("export")
def export_execution(
    id: ExecutionId,
    format: Annotated[Literal["json", "markdown", "atif"], Option(help="The output format.")] = "json",
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="The file to write. Default: stdout.")
    ] = None,
    owner: Owner = None,
    as_json: JsonFlag = False,
) -> None:
    """Export an execution's whole trace and its archives."""
    format = "json" if as_json and not output and format == "markdown" else format
    document = create_client(owner).export(id, format=format)
    if output:
        output.write_text(document, encoding="utf-8")
        print_result({"file": str(output)}, lambda _: None, as_json=as_json)
    else:
        print_text(document, end="")
