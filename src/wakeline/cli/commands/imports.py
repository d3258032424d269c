"""`wakeline import`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from wakeline.cli.options import JsonFlag, create_client
from wakeline.cli.output import print_fields, print_result, print_text, print_warning

app = typer.Typer()

_OUTCOME_LABELS = {"new": "new", "replaced": "replaced", "known": "already there", "pinned": "not replaced, as pinned"}


@app.command("import")
def import_files(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files, or directories to search.")],
    as_json: JsonFlag = False,
) -> None:
    """Import Codex, Claude Code, ATIF and OTLP JSON files.

    Importing again adds only what is new.
    """
    from rich.console import Console
    from rich.progress import track

    from wakeline.cli.file_importer import FileImporter
    from wakeline.ingest.transcripts.formats import find_import_files

    files = find_import_files(paths)
    progress = track(files, "Importing", console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    summary = FileImporter(create_client(), paths).import_files(progress)
    print_result(summary, _print_summary, as_json=as_json)
    raise typer.Exit(0 if summary["files"] and not summary["failed"] else 1)


def _print_summary(summary: dict[str, Any]) -> None:
    for skip in summary["skipped"]:
        location = f"{skip.path}:{skip.line}" if skip.line else skip.path
        suffix = f" (and {skip.count - 1} more)" if skip.count > 1 else ""
        print_warning(f"{location}: skipped: {skip.reason}{suffix}")
    for failure in summary["failed"]:
        print_text(f"{failure['path']}: failed: {failure['reason']}", stderr=True, color="red")
    if not summary["files"] and not summary["failed"]:
        print_text("No transcript was found. Try ~/.codex/sessions or ~/.claude/projects.", stderr=True, color="red")
    turns = [f"{count} {_OUTCOME_LABELS[name]}" for name, count in summary["turns"].items() if count or name == "new"]
    otlp = summary["otlp"]
    spans = f"{otlp['spans']} new, making {otlp['traces']} new traces" if otlp["spans"] else None
    print_fields({"Files": summary["files"], "Turns": ", ".join(turns), "Spans": spans})
