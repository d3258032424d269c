"""Subcommands that send turns and print their results."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from wakeline.cli.display.executions import print_turn_result
from wakeline.cli.options import ExecutionId, JsonFlag, Owner, TraceIdOption, WaitFlag, create_client
from wakeline.cli.output import print_result
from wakeline.cli.waiting import print_or_wait, wait_and_print_result
from wakeline.core.errors import InvalidInputError, WakelineError

if TYPE_CHECKING:
    from wakeline.api_models.executions import AcceptedExecution
    from wakeline.api_models.sessions import SessionInfo
    from wakeline.client import Client

app = typer.Typer()

SessionId = Annotated[str | None, Option(metavar="ID", help="Continue this session.")]
ProfileName = Annotated[str | None, Option(metavar="NAME", help="Start a new session with this profile.")]
WorkspaceName = Annotated[str | None, Option(metavar="NAME", help="The new session's workspace.")]


@app.command("send")
def send_message(
    message: Annotated[str, Argument(help="The message, or - to read it from stdin.")],
    session: SessionId = None,
    profile: ProfileName = None,
    workspace: WorkspaceName = None,
    trace_id: TraceIdOption = None,
    wait: WaitFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Send one message to an agent. Pass either --session or --profile."""
    client = create_client()
    message = sys.stdin.buffer.read().decode("utf-8-sig") if message == "-" else message
    target = _open_session(client, session, profile, workspace)
    if session:
        turn = client.send(target, message, trace_id=trace_id)
    else:
        turn = _send_first_turn(client, target, message, trace_id)
    print_or_wait(client, turn, wait=wait, as_json=as_json)


@app.command("chat")
def start_chat(
    session: SessionId = None, profile: ProfileName = None, workspace: WorkspaceName = None, as_json: JsonFlag = False
) -> None:
    """Chat with an agent, and approve its calls interactively."""
    from wakeline.cli.chat import run_chat_loop

    client = create_client()
    if not (session or profile) and len(profiles := client.me().profiles) == 1:
        profile = profiles[0].name
    if not run_chat_loop(client, _open_session(client, session, profile, workspace), as_json=as_json):
        raise typer.Exit(1)


@app.command("result")
def show_result(id: ExecutionId, wait: WaitFlag = False, owner: Owner = None, as_json: JsonFlag = False) -> None:
    """Print a turn's reply, a workflow's outputs, or else the status."""
    client = create_client(owner)
    if wait:
        wait_and_print_result(client, id, is_workflow=client.inspect(id).kind == "workflow", as_json=as_json)
    else:
        print_result(client.result(id), print_turn_result, as_json=as_json)


def _send_first_turn(
    client: "Client", session: "SessionInfo", message: str, trace_id: str | None
) -> "AcceptedExecution":
    """Sends to a new `session`, and deletes it if the turn is rejected. A resend goes to the original session."""
    try:
        return client.send(session, message, trace_id=trace_id)
    except WakelineError as error:
        if not 400 <= error.status < 500:
            raise
        client.delete_session(session.session_id)
        if not (trace_id and error.code == "idempotency_conflict"):
            raise
        original = client.inspect(trace_id)
        is_resend = original.provider_profile == session.provider_profile and original.workspace == session.workspace
        if not (original.session_id and is_resend):
            raise
        return client.send(client.session(original.session_id), message, trace_id=trace_id)


def _open_session(client: "Client", session: str | None, profile: str | None, workspace: str | None) -> "SessionInfo":
    """Returns the session with the id `session`, or a new one with `profile`."""
    if session and not (profile or workspace):
        return client.session(session)
    if profile and not session:
        return client.create_session(profile, workspace=workspace)
    names = ", ".join(info.name for info in client.me().profiles) or "none; `wakeline init` creates one"
    raise InvalidInputError(
        "usage", f"Pass either --session ID, or --profile NAME [--workspace NAME]. Your profiles: {names}."
    )
