"""The `wakeline user` subcommands. They open the store directly, also while the server runs."""

import os
from typing import Annotated

import typer
from typer import Argument, Option

from wakeline.cli.options import ConfigFile, DataDir, JsonFlag, read_config, run_with_store
from wakeline.cli.output import print_fields, print_result, print_table
from wakeline.core.time import format_rfc3339, to_datetime
from wakeline.core.urls import DEFAULT_URL, build_sign_in_link

app = typer.Typer()

UserName = Annotated[str, Argument(help="The user's name.")]


@app.command("add")
def add_user(
    name: UserName,
    admin: Annotated[bool, Option("--admin", help="Create an admin, who can read every user's records.")] = False,
    data_dir: DataDir = None,
    config: ConfigFile = None,
    as_json: JsonFlag = False,
) -> None:
    """Create a user. Prints only their API key."""
    from wakeline.storage import users

    key = run_with_store(data_dir, config, lambda store: store.db.write(users.add_user, name, admin=admin), create=True)
    print_result({"name": name, "apiKey": key}, key, as_json=as_json)


@app.command("list")
def list_users(data_dir: DataDir = None, config: ConfigFile = None, as_json: JsonFlag = False) -> None:
    """List users."""
    from wakeline.storage import users

    items, rows = [], []
    for user in run_with_store(data_dir, config, lambda store: store.db.read(users.list_users)):
        created_at = format_rfc3339(to_datetime(user.created_at))
        items.append({"name": user.name, "admin": user.admin, "removed": user.removed, "createdAt": created_at})
        rows.append([user.name, "removed" if user.removed else "admin" if user.admin else "user", created_at])
    print_result({"items": items}, lambda _: print_table(["NAME", "ROLE", "SINCE"], rows), as_json=as_json)


@app.command("rotate")
def rotate_key(name: UserName, data_dir: DataDir = None, config: ConfigFile = None, as_json: JsonFlag = False) -> None:
    """Revoke all of a user's keys and sign-ins, and print a new key."""
    from wakeline.storage import users

    key = run_with_store(data_dir, config, lambda store: store.db.write(users.rotate_keys, name))
    print_result({"name": name, "apiKey": key}, key, as_json=as_json)


@app.command("link")
def create_link(name: UserName, data_dir: DataDir = None, config: ConfigFile = None, as_json: JsonFlag = False) -> None:
    """Print a single-use sign-in link for the web UI, valid for one hour."""
    from wakeline.storage import users

    base_url = read_config(config).server.public_url or os.environ.get("WAKELINE_URL") or DEFAULT_URL
    token = run_with_store(data_dir, config, lambda store: store.db.write(users.issue_link_token, name))
    url = build_sign_in_link(base_url, token)
    print_result({"name": name, "url": url}, url, as_json=as_json)


@app.command("remove")
def deactivate_user(
    name: UserName, data_dir: DataDir = None, config: ConfigFile = None, as_json: JsonFlag = False
) -> None:
    """Revoke a user's keys and cancel their unfinished executions. Their records stay."""
    from wakeline.maintenance.erasure import remove_user

    canceled_count = run_with_store(data_dir, config, lambda store: remove_user(store, name))
    message = f"Removed {name}. Executions canceled: {canceled_count:,}."
    print_result({"removed": name, "canceledExecutions": canceled_count}, message, as_json=as_json)


@app.command("erase")
def erase_user_records(
    name: UserName,
    dry_run: Annotated[bool, Option("--dry-run", help="Only print what would be erased.")] = False,
    yes: Annotated[bool, Option("--yes", help="Do not ask for confirmation.")] = False,
    data_dir: DataDir = None,
    config: ConfigFile = None,
    as_json: JsonFlag = False,
) -> None:
    """Permanently erase a user and all their records, and print a receipt."""
    from wakeline.maintenance.erasure import ErasureReceipt, erase_user

    def print_receipt(receipt: ErasureReceipt, *, stderr: bool = False) -> None:
        counts = {f"{kind} (this run)": count for kind, count in receipt.removed.items()}
        print_fields({"user": receipt.user, **counts, "erased at": receipt.erased_at or "not erased"}, stderr=stderr)

    if not (dry_run or yes):
        preview = run_with_store(data_dir, config, lambda store: erase_user(store, name, dry_run=True))
        print_receipt(preview, stderr=True)
        typer.confirm("Erase all of this, pinned records too?", abort=True, err=True)
    receipt = run_with_store(data_dir, config, lambda store: erase_user(store, name, dry_run=dry_run))
    print_result(receipt, print_receipt, as_json=as_json)
