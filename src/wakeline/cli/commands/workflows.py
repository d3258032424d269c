"""Subcommands that run, retry and store workflows."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from wakeline.cli.display.workflows import print_iterations, print_retry_plan, print_workflows
from wakeline.cli.options import ExecutionId, JsonFlag, Limit, Offset, Owner, TraceIdOption, WaitFlag, create_client
from wakeline.cli.output import print_result, print_text
from wakeline.cli.waiting import print_or_wait
from wakeline.core.errors import InvalidInputError

app = typer.Typer()
stored_app = typer.Typer()

LoopPath = Annotated[str, Argument(metavar="NODE", help="A loop's id, or a nested loop's path, such as outer.3.inner.")]
DefinitionFile = Annotated[Path, Argument(exists=True, dir_okay=False, help="A workflow in YAML or JSON.")]
WorkflowId = Annotated[str, Argument(metavar="ID", help="The stored workflow's id.")]
FromStartFlag = Annotated[bool, Option("--from-start", help="Reuse nothing. This repeats completed side effects.")]
ConfirmUnknownFlag = Annotated[
    bool, Option("--confirm-unknown", help="Also repeat a turn or nodes whose outcome is unknown.")
]


@app.command("run")
def run_workflow(
    file: Annotated[Path, Argument(help="A workflow in YAML or JSON, or the id of a stored one.")],
    input: Annotated[
        list[str] | None, Option(metavar="K=V", help="One input. K=@FILE reads JSON, JSON Lines or CSV.")
    ] = None,
    inputs: Annotated[
        Path | None, Option(metavar="FILE", help="All inputs as JSON, or the items of the only array input.")
    ] = None,
    header: Annotated[bool | None, Option(help="Whether a table's first row names the columns.")] = None,
    total_rows: Annotated[
        Literal["skip", "keep"] | None, Option(help="Skip or keep rows that look like totals.")
    ] = None,
    workspace: Annotated[str | None, Option(metavar="NAME", help="The workspace to run in.")] = None,
    trace_id: TraceIdOption = None,
    wait: WaitFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a workflow. With --wait, the exit code is 3 if iterations failed."""
    from wakeline.cli.workflow_inputs import collect_inputs
    from wakeline.workflows.tables.reader import read_table

    client = create_client()
    definition = _read_definition(file) if file.is_file() or file.suffix or len(file.parts) > 1 else None
    if definition is None:
        workflow = client.workflow(file.name)
        schemas, definition_text = workflow.inputs, str(workflow.definition)
    else:
        schemas, definition_text = client.check_workflow(definition).inputs, definition

    def read_and_describe(text: str, file_name: str) -> list[Any]:
        table = read_table(text, file_name, definition_text, header=header, total_rows=total_rows)
        last_row = json.dumps(table.items[-1], ensure_ascii=False)[:200] if table.items else "none"
        columns = ", ".join(table.columns) or "no header"
        print_text(
            f"Read {file_name}. Rows: {len(table.items):,}. Columns: {columns}. Last row: {last_row}", stderr=True
        )
        return table.items

    accepted = client.run(
        definition=definition,
        workflow_id=file.name if definition is None else None,
        inputs=collect_inputs(schemas, input or [], inputs, read_and_describe),
        workspace=workspace,
        trace_id=trace_id,
    )
    print_or_wait(client, accepted, wait=wait, as_json=as_json)


@app.command("validate")
def validate_workflow(file: DefinitionFile, as_json: JsonFlag = False) -> None:
    """Check a workflow without running it. This needs no server."""
    from wakeline.workflows.definition.program import build_outline, parse_workflow

    workflow = parse_workflow(_read_definition(file))
    node_count = sum(1 for _ in workflow.walk_nodes())
    print_result(build_outline(workflow), f"{file} is a valid workflow. Nodes: {node_count}.", as_json=as_json)


@app.command("iterations")
def list_iterations(
    id: ExecutionId,
    node: LoopPath,
    status: Annotated[
        Literal["running", "completed", "failed", "canceled", "blocked"] | None, Option(help="Only this status.")
    ] = None,
    limit: Limit = 100,
    offset: Offset = 0,
    owner: Owner = None,
    as_json: JsonFlag = False,
) -> None:
    """List a loop's iterations."""
    page = create_client(owner).iterations(id, node, status=status, limit=limit, offset=offset)
    print_result(page, print_iterations, as_json=as_json)


@app.command("output")
def print_output(
    id: ExecutionId,
    path: Annotated[str, Argument(help="A node or an iteration, such as each, each.3 or each.3.fetch.")],
    owner: Owner = None,
    as_json: JsonFlag = False,
) -> None:
    """Print the exact output of a node or an iteration, as JSON."""
    print_result(create_client(owner).get_output(id, path), print_text, as_json=True)


@app.command("rerun")
def rerun_iteration(
    id: ExecutionId,
    node: LoopPath,
    index: Annotated[int, Argument(min=0, help="The iteration's index, from 0.")],
    from_start: FromStartFlag = False,
    confirm_unknown: ConfirmUnknownFlag = False,
    wait: WaitFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Run one iteration again with its original inputs. A completed one is repeated in full."""
    client = create_client()
    accepted = client.rerun(id, node, index, from_start=from_start, confirm_unknown=confirm_unknown)
    print_or_wait(client, accepted, wait=wait, as_json=as_json)


@app.command("retry")
def retry_execution(
    id: ExecutionId,
    from_start: FromStartFlag = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be reused, run and confirmed.")] = False,
    confirm_unknown: ConfirmUnknownFlag = False,
    wait: WaitFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Continue a turn, or run the failed parts of a workflow again."""
    client = create_client()
    if dry_run:
        print_result(client.plan_retry(id, from_start=from_start), print_retry_plan, as_json=as_json)
    else:
        accepted = client.retry(id, from_start=from_start, confirm_unknown=confirm_unknown)
        print_or_wait(client, accepted, wait=wait, as_json=as_json)


@stored_app.command("put")
def put_workflow(
    file: DefinitionFile,
    id: Annotated[str | None, Option("--id", metavar="ID", help="The id to store it under. Default: its name.")] = None,
    expected_version: Annotated[
        int | None, Option(min=0, metavar="N", help="Fail unless N is the newest version; 0 for a new one.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Store a workflow, or a new version of it."""
    workflow = create_client().put_workflow(_read_definition(file), workflow_id=id, expected_version=expected_version)
    print_result(workflow, f"{workflow.workflow_id} is at version {workflow.version}.", as_json=as_json)


@stored_app.command("list")
def list_workflows(limit: Limit = 100, offset: Offset = 0, owner: Owner = None, as_json: JsonFlag = False) -> None:
    """List your stored workflows."""
    print_result(create_client(owner).workflows(limit=limit, offset=offset), print_workflows, as_json=as_json)


@stored_app.command("show")
def show_workflow(
    id: WorkflowId,
    version: Annotated[int | None, Option(help="Default: the newest.")] = None,
    owner: Owner = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a stored workflow's definition."""
    workflow = create_client(owner).workflow(id, version=version)
    text = workflow.definition if isinstance(workflow.definition, str) else json.dumps(workflow.definition, indent=2)
    print_result(workflow, text.rstrip("\n"), as_json=as_json)


@stored_app.command("delete")
def delete_workflow(id: WorkflowId, owner: Owner = None, as_json: JsonFlag = False) -> None:
    """Delete a stored workflow. Its executions are kept."""
    create_client(owner).delete_workflow(id)
    print_result({"deleted": id}, f"{id} is deleted.", as_json=as_json)


def _read_definition(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInputError("invalid_definition", f"{file} is not UTF-8 text; save it as UTF-8.") from None
