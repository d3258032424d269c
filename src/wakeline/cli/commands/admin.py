"""Subcommands that set up, run and maintain a server."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from wakeline.cli.options import (
    CONFIG_FILE,
    ConfigFile,
    DataDir,
    JsonFlag,
    read_config,
    resolve_config_file,
    resolve_data_dir,
    run_with_store,
)
from wakeline.cli.output import print_hint, print_result, print_text, print_warning
from wakeline.core.errors import ConflictError, InvalidInputError
from wakeline.core.urls import DEFAULT_PORT, DEFAULT_URL, format_shell_exports

if TYPE_CHECKING:
    from wakeline.storage.backup import BackupManifest
    from wakeline.storage.verification import VerificationReport

app = typer.Typer()

BackupFile = Annotated[Path, Argument(help="The backup file.")]


@app.command("init")
def init_project(
    path: Annotated[Path, Argument(exists=True, file_okay=False, help="The workspace's directory.")] = Path(),
    model: Annotated[
        str | None, Option(metavar="PROVIDER:NAME", help="The model. Default: chosen by the provider key that is set.")
    ] = None,
    agent: Annotated[Literal["builtin", "codex", "claude"], Option(help="The agent that runs turns.")] = "builtin",
    base_url: Annotated[str | None, Option(metavar="URL", help="The URL of your own model server.")] = None,
    data_dir: DataDir = None,
    as_json: JsonFlag = False,
) -> None:
    """Write ./wakeline.toml and create the admin. Prints the export lines with the admin's key."""
    from wakeline.cli.starter_config import build_starter_profile, derive_profile_name, format_starter_config
    from wakeline.storage import users
    from wakeline.tools.sandbox.bubblewrap import probe_sandbox

    if CONFIG_FILE.exists():
        raise ConflictError("config_exists", f"{CONFIG_FILE} exists already; edit it, or move it first.")
    profile = build_starter_profile(agent, model, base_url)
    key = run_with_store(data_dir, None, lambda store: store.db.write(users.issue_admin_key), create=True)
    problem = probe_sandbox()
    path = path.resolve()
    CONFIG_FILE.write_text(format_starter_config(profile, path, sandboxed=problem is None), encoding="utf-8")

    name = derive_profile_name(profile)
    print_text(f"Wrote {CONFIG_FILE}: the profile {name} uses {profile.model or agent}, in {path}.", stderr=True)
    if problem:
        print_warning(f'{problem}\nThe config therefore sets sandbox = "none", and each command needs approval.')
    if profile.key_variable and not os.environ.get(profile.key_variable):
        print_warning(f"Set {profile.key_variable} before you start the server.")
    print_text(f"Start `wakeline serve` here. Then set these, and run `wakeline chat --profile {name}`:", stderr=True)
    result = {"config": str(CONFIG_FILE.resolve()), "profile": name, "url": DEFAULT_URL, "apiKey": key}
    print_result(result, format_shell_exports(DEFAULT_URL, key), as_json=as_json)


@app.command("serve")
def run_server(
    data_dir: DataDir = None,
    config: ConfigFile = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on; 0 selects a free one.")] = DEFAULT_PORT,
    demo: Annotated[bool, Option("--demo", help="Add the `demo` profile: a scripted model with real tools.")] = False,
) -> None:
    """Run the server."""
    import uvloop

    from wakeline.server.serve import run_server

    config_file, data_dir = resolve_config_file(config), resolve_data_dir(data_dir)
    uvloop.run(run_server(read_config(config), config_file, data_dir, host, port, demo=demo))


@app.command("worker")
def run_worker(
    data_dir: DataDir = None,
    config: ConfigFile = None,
    demo: Annotated[bool, Option("--demo", help="Add the `demo` profile, to match the servers.")] = False,
) -> None:
    """Run a cluster worker. On SIGTERM it hands its executions over between steps."""
    import uvloop

    from wakeline.server.worker import run_worker

    uvloop.run(run_worker(read_config(config), resolve_config_file(config), resolve_data_dir(data_dir), demo=demo))


@app.command("backup")
def back_up_store(
    file: BackupFile, data_dir: DataDir = None, config: ConfigFile = None, as_json: JsonFlag = False
) -> None:
    """Copy the store and its secret key to one file. The server may be running."""
    from wakeline.storage.backup import create_backup

    if not file.parent.is_dir():
        raise InvalidInputError("usage", f"Directory {file.parent} does not exist. Create it first.")
    manifest = run_with_store(data_dir, config, lambda store: create_backup(store, file))
    print_result(
        manifest, f"{file} holds {_describe_backup(manifest)}, and the secret key. Keep it safe.", as_json=as_json
    )
    if manifest.lost:
        print_text(f"Skipped as damaged or unreadable: {', '.join(manifest.lost)}", stderr=True, color="red")
        raise typer.Exit(1)


@app.command("restore")
def restore_store(
    file: BackupFile, data_dir: DataDir = None, config: ConfigFile = None, as_json: JsonFlag = False
) -> None:
    """Create a store from a backup. Executions that were unfinished are canceled."""
    import asyncio

    from wakeline.storage.backup import restore_backup

    target = resolve_data_dir(data_dir)
    manifest = asyncio.run(restore_backup(file, target, read_config(config)))
    print_result(manifest, f"Restored {_describe_backup(manifest)} to {target}.", as_json=as_json)


@app.command("verify")
def check_store(data_dir: DataDir = None, config: ConfigFile = None, as_json: JsonFlag = False) -> None:
    """Check the store's integrity. Verifies each archive's checksum, and the event store against the catalog."""
    from wakeline.storage.verification import verify_store

    report = run_with_store(data_dir, config, verify_store)
    print_result(report, _print_report, as_json=as_json)
    if report.problems:
        raise typer.Exit(1)


@app.command("doctor")
def check_setup(
    live: Annotated[bool, Option("--live", help="Also run one real turn for each profile. It uses tokens.")] = False,
    data_dir: DataDir = None,
    config: ConfigFile = None,
    as_json: JsonFlag = False,
) -> None:
    """Check the installation. Covers the config, the secret key, the sandbox and each profile's credential."""
    import asyncio

    from wakeline.maintenance.doctor import Finding, run_checks

    config_file, data_dir = resolve_config_file(config), resolve_data_dir(data_dir)
    try:
        loaded_config = read_config(config)
        findings = [Finding("config", True, str(config_file or "none, so defaults apply"))]
        findings += asyncio.run(run_checks(loaded_config, data_dir))
        if live:
            from wakeline.cli.live_check import check_profiles_live

            print_hint(f"Running one turn for each profile: {', '.join(loaded_config.profiles) or 'none'}.")
            hidden_paths = tuple(path.resolve() for path in (data_dir, config_file) if path and path.exists())
            findings += asyncio.run(check_profiles_live(loaded_config, hidden_paths))
    except InvalidInputError as error:
        findings = [Finding("config", False, error.message)]

    def print_findings(_: object) -> None:
        for finding in findings:
            print_text("ok    " if finding.ok else "FAIL  ", color="green" if finding.ok else "red", end="")
            print_text(f"{finding.check}: {finding.detail}")

    is_healthy = all(finding.ok for finding in findings)
    print_result({"ok": is_healthy, "items": findings}, print_findings, as_json=as_json)
    if not is_healthy:
        raise typer.Exit(1)


def _describe_backup(manifest: "BackupManifest") -> str:
    return f"{manifest.rows['commands']:,} executions and {manifest.archives:,} archives"


def _print_report(report: "VerificationReport") -> None:
    for problem in report.problems:
        print_text(problem, color="red")
    pending = f" ({report.pending_archives:,} more are pending)" if report.pending_archives else ""
    conclusion = f"Problems: {len(report.problems):,}." if report.problems else "All is in order."
    print_text(f"Checked {report.executions:,} executions and {report.archives:,} archives{pending}. {conclusion}")
