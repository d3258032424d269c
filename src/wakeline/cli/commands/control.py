"""Subcommands that control an execution."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from wakeline.cli.display.executions import print_approval, print_status, warn_of_expiry
from wakeline.cli.options import ExecutionId, JsonFlag, Owner, create_client
from wakeline.cli.output import print_result, print_text
from wakeline.core.errors import ConflictError
from wakeline.core.status import ApprovalScope

if TYPE_CHECKING:
    from wakeline.client import Client

app = typer.Typer()

RequestId = Annotated[str | None, Option(metavar="ID", help="The approval request, if several are open.")]
Reason = Annotated[str | None, Option(metavar="TEXT", help="A reason to record and to tell the model.")]


@app.command("approve")
def approve_call(
    id: ExecutionId,
    request: RequestId = None,
    scope: Annotated[ApprovalScope, Option(help="session: also create the grant shown in the request.")] = "once",
    reason: Reason = None,
    owner: Owner = None,
    as_json: JsonFlag = False,
) -> None:
    """Approve a call that waits for approval."""
    client = create_client(owner)
    request = request or _get_only_request_id(client, id)
    open_requests = client.inspect(id).approvals if scope == "session" else []
    execution = client.decide(id, request, "approved", scope=scope, reason=reason)
    if any(approval.request_id == request and not approval.session_scope for approval in open_requests):
        print_text("This call cannot be approved for the session, so the approval counts once.", stderr=True)
    print_result(execution, print_status, as_json=as_json)


@app.command("reject")
def reject_call(
    id: ExecutionId, request: RequestId = None, reason: Reason = None, owner: Owner = None, as_json: JsonFlag = False
) -> None:
    """Reject a call that waits for approval."""
    client = create_client(owner)
    request = request or _get_only_request_id(client, id)
    print_result(client.decide(id, request, "rejected", reason=reason), print_status, as_json=as_json)


@app.command("cancel")
def cancel_execution(id: ExecutionId, owner: Owner = None, as_json: JsonFlag = False) -> None:
    """Cancel an execution and terminate its processes."""
    print_result(create_client(owner).cancel(id), print_status, as_json=as_json)


@app.command("pause")
def pause_execution(id: ExecutionId, owner: Owner = None, as_json: JsonFlag = False) -> None:
    """Pause an execution before its next step."""
    print_result(create_client(owner).pause(id), f"{id} stops at its next step.", as_json=as_json)


@app.command("resume")
def resume_execution(id: ExecutionId, owner: Owner = None, as_json: JsonFlag = False) -> None:
    """Resume a paused execution."""
    print_result(create_client(owner).resume(id), print_status, as_json=as_json)


@app.command("pin")
def pin_execution(id: ExecutionId, owner: Owner = None, as_json: JsonFlag = False) -> None:
    """Keep an execution's trace and archives past their expiry."""
    print_result(create_client(owner).pin(id), f"{id} is pinned.", as_json=as_json)


@app.command("unpin")
def unpin_execution(id: ExecutionId, owner: Owner = None, as_json: JsonFlag = False) -> None:
    """Let a pinned trace and its archives expire. They are kept for at least 24 more hours."""
    execution = create_client(owner).unpin(id)
    print_result(execution, f"{id} is not pinned.", as_json=as_json)
    warn_of_expiry(execution)


@app.command("delete")
def delete_execution(id: ExecutionId, owner: Owner = None, as_json: JsonFlag = False) -> None:
    """Delete an execution with its result, trace and archives."""
    create_client(owner).delete(id)
    print_result({"deleted": id}, f"{id} is deleted.", as_json=as_json)


def _get_only_request_id(client: "Client", id: str) -> str:
    inspection = client.inspect(id)
    for request in inspection.approvals:
        print_approval(request, stderr=True)
    if len(inspection.approvals) > 1:
        raise ConflictError("ambiguous_request", f"{id} has several open requests. Select one with --request.")
    if not inspection.approvals:
        raise ConflictError("no_open_request", f"{id} is {inspection.status}, and is not waiting for approval.")
    return inspection.approvals[0].request_id
