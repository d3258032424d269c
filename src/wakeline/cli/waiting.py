"""The `--wait` option of subcommands that start an execution, and its exit codes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer

from wakeline.cli.display.executions import print_accepted, print_turn_result
from wakeline.cli.display.workflows import print_workflow_result
from wakeline.cli.output import print_result, print_text
from wakeline.core.errors import WakelineError

if TYPE_CHECKING:
    from wakeline.api_models.executions import AcceptedExecution, ExecutionDetail, TurnResult
    from wakeline.client import Client

_EXIT_ITERATIONS_FAILED = 3


def print_or_wait(client: "Client", accepted: "AcceptedExecution", *, wait: bool, as_json: bool) -> None:
    if wait:
        wait_and_print_result(client, accepted.trace_id, is_workflow=accepted.kind == "workflow", as_json=as_json)
    else:
        print_result(accepted, print_accepted, as_json=as_json)


@contextmanager
def print_id_on_error(id: str) -> Iterator[None]:
    """Prints how to resume waiting if the block fails. Without the id, the user would send the request again."""
    try:
        yield
    except WakelineError as error:
        if error.status != 404:
            print_text(f"The execution may still be running. Resume with `wakeline result {id} --wait`.", stderr=True)
        raise


def wait_and_print_result(client: "Client", id: str, *, is_workflow: bool, as_json: bool) -> None:
    """Waits and prints the result. Exits with 1 unless it completed, 3 if iterations failed, and 130 on Ctrl-C."""
    from wakeline.cli.watch import watch_turn, watch_workflow

    result: ExecutionDetail | TurnResult
    try:
        with print_id_on_error(id):
            if is_workflow:
                print_result(result := watch_workflow(client, id), print_workflow_result, as_json=as_json)
            else:
                print_result(result := watch_turn(client, id), print_turn_result, as_json=as_json)
    except (KeyboardInterrupt, typer.Abort):
        print_text(f"\nThe execution continues. Stop it with `wakeline cancel {id}`.", stderr=True)
        raise typer.Exit(130) from None
    if result.status != "completed":
        raise typer.Exit(1)
    if result.failed_iterations:
        raise typer.Exit(_EXIT_ITERATIONS_FAILED)
