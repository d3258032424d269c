"""The `wakeline session` subcommands."""

import json
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from wakeline.cli.display.executions import print_sessions
from wakeline.cli.options import JsonFlag, Limit, Offset, Owner, create_client
from wakeline.cli.output import escape_unprintable, print_next_offset, print_result, print_text
from wakeline.core.time import format_rfc3339

if TYPE_CHECKING:
    from wakeline.api_models.base import Page
    from wakeline.api_models.sessions import GrantInfo

app = typer.Typer()

SessionId = Annotated[str, Argument(metavar="ID", help="The session's id.")]


@app.command("create")
def create_session(
    profile: Annotated[str, Option(metavar="NAME", help="The profile that runs the session's turns.")],
    workspace: Annotated[str | None, Option(metavar="NAME", help="Default: the profile's workspace.")] = None,
    title: Annotated[str | None, Option(metavar="TEXT", help="A title to show in lists.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Create a session and print its id."""
    session = create_client().create_session(profile, workspace=workspace, title=title)
    print_result({"session": session}, session.session_id, as_json=as_json)


@app.command("list")
def list_sessions(limit: Limit = 20, offset: Offset = 0, owner: Owner = None, as_json: JsonFlag = False) -> None:
    """List sessions, most recently used first."""
    print_result(create_client(owner).sessions(limit=limit, offset=offset), print_sessions, as_json=as_json)


@app.command("delete")
def delete_session(session: SessionId, as_json: JsonFlag = False) -> None:
    """Delete a session with its turns, archives and private directory."""
    create_client().delete_session(session)
    print_result({"deleted": session}, f"{session} is deleted.", as_json=as_json)


@app.command("grants")
def list_grants(session: SessionId, limit: Limit = 100, offset: Offset = 0, as_json: JsonFlag = False) -> None:
    """List the grants, which approve calls for the rest of a session."""
    print_result(create_client().list_grants(session, limit=limit, offset=offset), _print_grants, as_json=as_json)


@app.command("revoke")
def revoke_grant(
    session: SessionId,
    grant: Annotated[str, Argument(metavar="GRANT", help="The grant's id.")],
    as_json: JsonFlag = False,
) -> None:
    """Revoke a grant, so that the calls it covered need approval again."""
    create_client().revoke_grant(session, grant)
    print_result({"revoked": grant}, f"{grant} is revoked.", as_json=as_json)


def _print_grants(page: "Page[GrantInfo]") -> None:
    """Prints arguments as JSON and not in a table, which would collapse their whitespace."""
    if not page.items:
        print_text("This session has no grants.", stderr=True)
    for grant in page.items:
        description = escape_unprintable(grant.scope.description)
        print_text(f"{grant.grant_id}  {description}  ({grant.granted_by}, {format_rfc3339(grant.created_at)})")
        if grant.scope.kind != "tool":
            print_text(f"  {escape_unprintable(json.dumps(grant.scope.arguments, ensure_ascii=False))}")
    print_next_offset(page.next_offset)
