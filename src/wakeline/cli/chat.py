"""The read-send-print loop of `wakeline chat`."""

import readline
import sys

import typer
from markdown_it import MarkdownIt
from rich.console import Console
from rich.markdown import Markdown

from wakeline.api_models.executions import TurnResult
from wakeline.api_models.sessions import SessionInfo
from wakeline.cli.display.executions import print_status
from wakeline.cli.output import escape_controls, print_error, print_hint, print_result, print_text
from wakeline.cli.waiting import print_id_on_error
from wakeline.cli.watch import watch_turn
from wakeline.client import ApiError, Client


def run_chat_loop(client: Client, session: SessionInfo, *, as_json: bool) -> bool:
    """Sends each message as a turn of `session` until the input ends. Returns whether every turn completed."""
    print_hint(f"Session {session.session_id}, with {session.provider_profile} in {session.workspace}.")
    print_hint("Ctrl-C cancels a turn. Ctrl-D or /exit quits; --session resumes the session.")
    # Python disables bracketed paste, which would make each pasted line a separate turn.
    readline.parse_and_bind("set enable-bracketed-paste on")
    all_completed = True
    while (message := _read_message()) is not None:
        try:
            result = _run_turn(client, session, message)
        except ApiError as error:
            if not sys.stdin.isatty():
                raise
            # The message is still in readline's history, so the user can edit or resend it.
            print_error(error, as_json=as_json)
            all_completed = False
        else:
            print_result(result, _print_reply, as_json=as_json)
            all_completed &= result.status == "completed"
    return all_completed


def _run_turn(client: Client, session: SessionInfo, message: str) -> TurnResult:
    trace_id = client.send(session, message).trace_id
    try:
        with print_id_on_error(trace_id):
            return watch_turn(client, trace_id)
    except (KeyboardInterrupt, typer.Abort):
        print_text(stderr=True)
        client.cancel(trace_id)
        return client.wait(trace_id)


def _read_message() -> str | None:
    """Returns the next message, or None at the end of input. A trailing backslash continues it on the next line."""
    lines: list[str] = []
    while True:
        try:
            line = input(("… " if lines else "\n› ") if sys.stdin.isatty() else "")  # noqa: RUF001
        except EOFError:
            return None
        except KeyboardInterrupt:
            lines = []
            continue
        if not lines and line.strip() in ("/exit", "/quit"):
            return None
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if (message := "\n".join(lines)).strip():
                return message
            lines = []


def _print_reply(result: TurnResult) -> None:
    if result.reply is None:
        print_status(result, stderr=True)
    elif sys.stdout.isatty():
        markdown = Markdown("", hyperlinks=False)
        # Rich's parser would treat <this> as HTML and drop it.
        markdown.parsed = MarkdownIt("js-default").disable("entity").parse(escape_controls(result.reply.content))
        # Preserves the model's line breaks.
        for token in (child for block in markdown.parsed for child in block.children or ()):
            if token.type == "softbreak":
                token.type = "hardbreak"
        Console().print(markdown)
    else:
        print_text(result.reply.content)
    print_hint(f"trace {result.trace_id}  command {result.execution_id}")
