"""Waits for an execution to end. On a terminal, it shows progress and prompts for approvals."""

import select
import sys
import termios
import time
from collections import Counter

import typer
from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.text import Text

from wakeline.api_models.executions import ExecutionDetail, OpenApproval, TurnResult
from wakeline.api_models.streaming import ChunkFrame
from wakeline.api_models.traces import TraceRow
from wakeline.cli.display.executions import print_approval
from wakeline.cli.display.traces import print_row
from wakeline.cli.output import escape_controls, print_text, print_warning
from wakeline.client import ApiError, Client
from wakeline.core.status import ApprovalScope, Verdict

_APPROVAL_POLL_SECONDS = 1
_MIN_POLL_SECONDS = 0.25
# Each response lists every node, so a large workflow is polled less often to limit the load on the server.
_NODES_POLLED_PER_SECOND = 2000
_ANSWERS: dict[str, tuple[Verdict, ApprovalScope]] = {
    "yes": ("approved", "once"),
    "no": ("rejected", "once"),
    "always": ("approved", "session"),
}


def watch_turn(client: Client, id: str) -> TurnResult:
    """Waits for a turn to end. On a terminal, it streams progress and prompts for approvals."""
    if _is_interactive():
        if (result := client.result(id)).terminal_evidence:
            return result
        try:
            _show_turn_progress(client, id)
        except ApiError as error:
            # The result does not depend on the stream, so polling continues without it.
            print_warning(f"Streaming is unavailable: {error.message}")
    return _poll_result(client, id)


def watch_workflow(client: Client, id: str) -> ExecutionDetail:
    """Waits for a workflow to end. On a terminal, it shows progress bars and prompts for approvals."""
    if not _is_interactive():
        return client.execution(_poll_result(client, id).execution_id)
    while (execution := _show_progress_bars(client, id)).terminal_evidence is None:
        _prompt_for_approval(client, id, execution.approvals[0])
    return execution


def _is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def _poll_result(client: Client, id: str) -> TurnResult:
    """Polls until the execution ends, and prints each pause and approval request once."""
    printed_ids: set[str] = set()
    last_waiting_for = None
    while (result := client.result(id, wait=2)).terminal_evidence is None:
        if result.waiting_for == "resume" and last_waiting_for != "resume":
            print_text(f"The execution is paused. Waiting for `wakeline resume {result.trace_id}`.", stderr=True)
        last_waiting_for = result.waiting_for
        for request in result.approvals:
            if request.request_id not in printed_ids:
                printed_ids.add(request.request_id)
                print_approval(request, stderr=True)
                print_text(f"Waiting for `wakeline approve {result.trace_id}` or `wakeline reject`.", stderr=True)
    return result


class _StreamingText:
    """Shows a model's text while it streams. It is erased afterwards, since it is redacted and is not the reply."""

    def __init__(self) -> None:
        self._text = ""
        self._console = Console(stderr=True)
        self._live: Live | None = None

    def append(self, content: str, offset: int) -> None:
        screen_chars = self._console.width * self._console.height
        self._text = ((self._text if offset else "") + content)[-screen_chars:]
        self.show()

    def show(self) -> None:
        if self._text and not self._live:
            self._live = Live(
                console=self._console, transient=True, refresh_per_second=15, get_renderable=self._render_tail
            )
            self._live.start(refresh=True)

    def hide(self) -> None:
        """Erases the text from the screen, so that other output can be printed."""
        if self._live:
            self._live.stop()
        self._live = None

    def discard(self) -> None:
        self.hide()
        self._text = ""

    def _render_tail(self) -> Text:
        """Returns the lines that fit on the screen, since lines that have scrolled off cannot be erased."""
        lines = Text(escape_controls(self._text)).wrap(self._console, self._console.width)
        return Text("\n").join(lines[-max(self._console.height - 2, 1) :])


def _show_turn_progress(client: Client, id: str) -> None:
    streaming_text = _StreamingText()
    # A response is printed permanently only if a tool call follows it. The last one comes unredacted from the result.
    pending_responses: list[TraceRow] = []
    try:
        for frame in client.follow(id):
            if isinstance(frame, ChunkFrame):
                streaming_text.append(frame.content, frame.offset)
                continue
            streaming_text.discard() if frame.ends_stream else streaming_text.hide()
            for row in frame.rows:
                if row.kind == "assistant":
                    pending_responses.append(row)
                elif row.kind in ("tool", "blocker"):
                    while pending_responses:
                        print_row(pending_responses.pop(0), untruncated=True, stderr=True)
                    print_row(row, include_body=row.tone != "success", stderr=True)
            if frame.type == "APPROVAL_REQUESTED":
                _resolve_approval(client, id, frame.request_id)
            streaming_text.show()
    finally:
        streaming_text.hide()


def _show_progress_bars(client: Client, id: str) -> ExecutionDetail:
    """Shows a bar for the nodes and one for each loop, until the workflow ends or needs an approval."""
    name, failed = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[failed]}", style="red")
    task_ids: dict[str, TaskID] = {}
    interval = _MIN_POLL_SECONDS
    with Progress(
        name, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), failed, console=Console(stderr=True)
    ) as bars:
        while True:
            execution = client.execution(id, wait=interval)
            interval = max(_MIN_POLL_SECONDS, len(execution.nodes) / _NODES_POLLED_PER_SECOND)
            for label, (total, ended, failures) in _count_progress(execution).items():
                if label not in task_ids:
                    task_ids[label] = bars.add_task(label, total=total, failed="")
                bars.update(task_ids[label], completed=ended, failed=f"{failures} failed" if failures else "")
            if execution.terminal_evidence or execution.approvals:
                return execution


def _count_progress(execution: ExecutionDetail) -> dict[str, tuple[int | None, int, int]]:
    """Returns the total, ended and failed counts for each bar's label."""
    status_counts = Counter(node.status for node in execution.nodes.values())
    total, unfinished = len(execution.nodes), status_counts["pending"] + status_counts["running"]
    counts: dict[str, tuple[int | None, int, int]] = {"all nodes": (total, total - unfinished, status_counts["failed"])}
    for name, node in execution.nodes.items():
        if loop := node.progress:
            counts[name] = loop.total, loop.completed + loop.failed, loop.failed
    return counts


def _resolve_approval(client: Client, id: str, request_id: str | None) -> None:
    """Prompts while the request is open. It is read from the result, since a frame's arguments are redacted."""
    while requests := [item for item in client.result(id, wait=0.01).approvals if item.request_id == request_id]:
        _prompt_for_approval(client, id, requests[0])


def _prompt_for_approval(client: Client, id: str, request: OpenApproval) -> None:
    # Discards input typed before the request was shown, which must not count as the answer.
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    print_approval(request, stderr=True)
    words = ["yes", "no", "always"] if request.session_scope else ["yes", "no"]
    choices = {text: _ANSWERS[word] for word in words for text in (word, word[0])}
    question = "Run it? [y]es, [n]o" + (", [a]lways in this session" if request.session_scope else "")
    answer = ""
    while answer not in choices:
        print_text(f"{question}: ", stderr=True, end="")
        while not select.select([sys.stdin], [], [], _APPROVAL_POLL_SECONDS)[0]:
            if _is_closed(client, id, request):
                print_warning("\nThis request is no longer open.")
                # An answer that is still being typed must reach neither the next request nor the chat.
                time.sleep(_APPROVAL_POLL_SECONDS)
                termios.tcflush(sys.stdin, termios.TCIFLUSH)
                return
        if not (line := sys.stdin.readline()):
            raise typer.Abort
        answer = line.strip().lower()
    verdict, scope = choices[answer]
    try:
        client.decide(id, request.request_id, verdict, scope=scope)
    except ApiError as error:
        print_warning(error.message)


def _is_closed(client: Client, id: str, request: OpenApproval) -> bool:
    """Whether the request was decided elsewhere, timed out or was canceled. False while the server is unreachable."""
    try:
        return all(approval.request_id != request.request_id for approval in client.result(id).approvals)
    except ApiError as error:
        return error.status == 404
