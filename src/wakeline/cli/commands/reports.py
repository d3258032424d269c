"""Subcommands that report on approvals, diffs, usage and the audit log."""

import csv
import io
from collections.abc import Sequence
from datetime import date, timedelta
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from wakeline.cli.display.executions import format_cost, print_approval
from wakeline.cli.options import ExecutionId, JsonFlag, Limit, Offset, Owner, Since, Until, create_client
from wakeline.cli.output import (
    escape_controls,
    print_hint,
    print_next_offset,
    print_result,
    print_table,
    print_text,
    print_warning,
)
from wakeline.core.audit import AuditAction
from wakeline.core.time import format_duration, format_rfc3339

if TYPE_CHECKING:
    from wakeline.api_models.reports import UsageRow, WorkspaceDiff

app = typer.Typer()

Day = Annotated[date | None, Option(parser=date.fromisoformat, metavar="YYYY-MM-DD", help="A day in UTC, inclusive.")]
CsvFlag = Annotated[bool, Option("--csv", help="Print CSV.")]

_PATCH_COLORS = {"+": "green", "-": "red", "@": "cyan"}


@app.command("approvals")
def list_approvals(limit: Limit = 100, offset: Offset = 0, owner: Owner = None, as_json: JsonFlag = False) -> None:
    """List the calls that wait for your approval."""
    page = create_client(owner).approvals(limit=limit, offset=offset)

    def print_approvals(_: object) -> None:
        for approval in page.items:
            print_text(f"{approval.trace_id}  {approval.preview or ''}", dim=True)
            print_approval(approval)
        if page.items:
            print_hint("Decide with `wakeline approve ID` or `wakeline reject ID`.")
        else:
            print_text("No approvals are pending.", stderr=True)
        print_next_offset(page.next_offset)

    print_result(page, print_approvals, as_json=as_json)


@app.command("diff")
def show_diff(id: ExecutionId, owner: Owner = None, as_json: JsonFlag = False) -> None:
    """Show what a turn changed in a git workspace."""
    diff = create_client(owner).diff(id)

    def print_diff(_: object) -> None:
        for change in diff.changes or ():
            counts = "binary" if change.added is None else f"+{change.added} -{change.removed}"
            paths = " → ".join(filter(None, (change.old_path, change.path))).replace("\n", "\\n")
            print_text(f"{change.status:<8} {paths}  {counts}", stderr=True)
        if diff.unlisted:
            print_text(f"and {diff.unlisted} more files", stderr=True)
        for line in (diff.patch or "").split("\n")[:-1]:
            line_ending = "\r\n" if line.endswith("\r") else "\n"
            print_text(line.removesuffix("\r"), color=_PATCH_COLORS.get(line[:1]), end=line_ending)
        if diff.changes is None:
            print_text(
                "No changes are recorded: the execution is unfinished, or not a turn in a git workspace.", stderr=True
            )
        elif not diff.changes:
            print_text("The turn changed nothing.", stderr=True)
        elif problem := _find_patch_problem(diff):
            print_warning(f"The patch {problem}, so it will not apply.")

    print_result(diff, print_diff, as_json=as_json)


def _find_patch_problem(diff: "WorkspaceDiff") -> str | None:
    if diff.marks or not diff.patch:
        return f"is {', '.join(diff.marks) or diff.trace_status}"
    if any(change.added is None for change in diff.changes or ()):
        return "omits binary files"
    if "\ufffd" in diff.patch or escape_controls(diff.patch) != diff.patch.replace("\r\n", "\n"):
        return "contains unprintable characters"
    return None


@app.command("usage")
def report_usage(
    by: Annotated[Literal["user", "profile", "day"], Option(help="What to group by.")] = "day",
    since: Day = None,
    until: Day = None,
    owner: Owner = None,
    as_csv: CsvFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Report execution counts, tokens and cost."""
    report = create_client(owner).usage(by, since=since, until=until)
    rows = [[row.key, row.executions, row.failures, *_format_usage(row, as_csv=as_csv)] for row in report.items]
    headers = [by, "executions", "failures", "mean_ms" if as_csv else "mean", "tokens_in", "tokens_out", "cost_usd"]
    headers += ["priced_usd", "unpriced_responses"] if as_csv else []
    print_result(report, lambda _: _print_rows(headers, rows, as_csv=as_csv), as_json=as_json)


def _format_usage(row: "UsageRow", *, as_csv: bool) -> list[object]:
    mean, tokens = row.mean_duration_ms, (row.input_tokens, row.output_tokens)
    if as_csv:
        costs = (usd and round(usd, 9) for usd in (row.cost_usd, row.priced_usd))
        return [mean, *tokens, *costs, row.unpriced_responses]
    cost = format_cost(row.cost_usd, at_least=row.priced_usd) if any(tokens) else "-"
    return ["-" if mean is None else format_duration(mean), *tokens, cost]


@app.command("audit")
def list_audit_entries(
    actor: Annotated[str | None, Option(metavar="NAME", help="Only the actions of this user.")] = None,
    action: Annotated[
        AuditAction | None, Option(metavar="NAME", help="Only this action, such as privileged_read or user.erased.")
    ] = None,
    since: Since = None,
    until: Until = None,
    limit: Annotated[int | None, Option(min=1, max=1000, metavar="N", help="Default: 100, or all with --csv.")] = None,
    offset: Offset = 0,
    owner: Owner = None,
    as_csv: CsvFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """List approvals, privileged reads, key changes and deletions."""
    read_page = partial(create_client(owner).audit, actor=actor, action=action, since=since)
    page = read_page(until=until, limit=limit or 100, offset=offset)
    entries = list(page.items)
    if as_csv and not (limit or as_json) and page.next_offset:
        # Fixing the upper bound keeps entries that are added meanwhile from shifting the later pages.
        end = until if offset else entries[0].time + timedelta(milliseconds=1)
        while page.next_offset:
            page = read_page(until=end, limit=1000, offset=page.next_offset)
            entries += page.items
    rows = [[format_rfc3339(entry.time), entry.actor, entry.action, entry.owner, entry.target] for entry in entries]
    headers = ["time", "actor", "action", "owner", "target"]
    print_result(page, lambda _: _print_rows(headers, rows, as_csv=as_csv), as_json=as_json)
    print_next_offset(page.next_offset)


def _print_rows(headers: Sequence[str], rows: Sequence[Sequence[object]], *, as_csv: bool) -> None:
    if not as_csv:
        print_table([name.upper() for name in headers], rows)
        return
    text = io.StringIO()
    csv.writer(text).writerows([headers, *([_escape_formula(cell) for cell in row] for row in rows)])
    print_text(text.getvalue(), end="")


def _escape_formula(cell: object) -> object:
    """Prefixes an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
