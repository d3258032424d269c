"""Compares the import of a real program's transcript with the record that Wakeline made while it ran."""

import json

from tests.ingest.transcripts.transcripts import read_transcript
from tests.support.server import wait_until
from wakeline.api_models.imports import ImportRequest


def assert_import_matches(server, original, directory):
    """Imports `directory` and compares it with `original`, whose subagent must have run `echo inner`."""

    def list_completed_imports():
        # The program writes its transcript asynchronously.
        summary = json.loads(server.run_cli("import", directory, "--json").stdout)
        results = [server.ana.result(item["traceId"]) for item in summary["items"]]
        return [(result, summary["skipped"]) for result in results if result.status == "completed"]

    [(result, skipped)] = wait_until(list_completed_imports)
    assert (result.reply, result.trace_summary.usage, skipped) == (original.reply, original.trace_summary.usage, [])
    original_rows, imported_rows = server.ana.trace(original.trace_id).rows, server.ana.trace(result.trace_id).rows
    assert imported_rows[0].body == original_rows[0].body
    assert result.trace_summary.tool_calls == original.trace_summary.tool_calls
    assert [row.body.strip() for row in imported_rows if row.kind == "tool" and row.parent_key] == ["inner"]
    assert result.trace_summary.steps == original.trace_summary.steps
    assert_atif_round_trip(server, original)


def assert_atif_round_trip(server, original):
    """Asserts that an ATIF export of `original` imports with the same steps, calls and usage."""
    (file := server.directory / f"{original.trace_id}.json").write_text(
        server.ana.export(original.trace_id, format="atif")
    )
    [receipt] = server.ana.import_turns(ImportRequest(turns=read_transcript(file)[0]))
    assert server.ana.result(receipt.trace_id).trace_summary == original.trace_summary
