"""The entry point. It registers the subcommands and reports their errors."""

import gc
import sys
from typing import Annotated

import typer

from wakeline.cli.commands import admin, control, executions, imports, mcp, reports, sessions, turns, users, workflows
from wakeline.cli.output import print_error, print_text
from wakeline.core.errors import WakelineError

app = typer.Typer(
    help="Runs agent turns and workflows, and keeps a record of each that can be trusted.\n\n"
    "Subcommands that call a server read WAKELINE_URL and WAKELINE_API_KEY. An ID is a traceId or an executionId.",
    no_args_is_help=True,
    add_completion=False,
    # Rich's help and tracebacks would double the startup time.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for module in (turns, workflows, executions, imports, control, reports, mcp, admin):
    app.add_typer(module.app)
app.add_typer(sessions.app, name="session", no_args_is_help=True, help="Manage sessions and their grants.")
app.add_typer(workflows.stored_app, name="workflow", no_args_is_help=True, help="Store, list and delete workflows.")
app.add_typer(users.app, name="user", no_args_is_help=True, help="Manage users and keys, directly in the store.")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_text(f"wakeline {version('wakeline')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _to_wakeline_error(error: Exception) -> WakelineError:
    if isinstance(error, OSError) and error.filename:
        return WakelineError("io_error", f"{error.filename}: {error.strerror}.")
    return error if isinstance(error, WakelineError) else WakelineError("io_error", str(error))


def main() -> None:
    # Imports allocate many objects and little garbage, so the default threshold would cost a tenth of the startup time.
    gc.set_threshold(100_000)
    try:
        app()
    except (WakelineError, OSError, UnicodeError) as error:
        print_error(_to_wakeline_error(error), as_json="--json" in sys.argv)
        raise SystemExit(1) from None
    finally:
        # Skips the garbage collection at interpreter exit.
        gc.freeze()
