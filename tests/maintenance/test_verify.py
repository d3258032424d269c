import json

from tests.support.archives import flip_byte, get_archive_path
from tests.support.server import format_profile, make_unique_text

# SQL that corrupts an execution, and the text that reports it.
CORRUPTIONS = {
    "DELETE FROM results WHERE command_id = '{}'": "has no result",
    "UPDATE commands SET status = 'failed' WHERE id = '{}'": "its result says completed",
    "DELETE FROM events WHERE command_id = '{}' AND seq = 2": "of its",
    "UPDATE events SET body = x'78' WHERE command_id = '{}'": "malformed",
    "DELETE FROM contents WHERE command_id = '{}' AND name = 'output'": "output is missing",
    "UPDATE contents SET data = zeroblob(60) WHERE command_id = '{}'": "is damaged",
    "DELETE FROM archives WHERE command_id = '{}'": "the catalog entry",
}


def test_verify_reports_exactly_the_corrupted_records(serve, model):
    server = serve(format_profile("test", model))
    results = [server.ana.run_turn(make_unique_text()) for _ in range(4 + len(CORRUPTIONS))]
    intact, flipped, missing, orphaned, *others = results
    server.stop()
    flip_byte(get_archive_path(server, flipped.archive_ref))
    get_archive_path(server, missing.archive_ref).unlink()
    server.run_sql(f"DELETE FROM commands WHERE id = '{orphaned.execution_id}'")
    expected = {
        flipped.archive_ref: "does not match its checksum",
        missing.archive_ref: "is missing from its storage",
        orphaned.archive_ref: "does not exist",
        others[-1].archive_ref: "has no catalog entry",
    }
    for result, (statement, text) in zip(others, CORRUPTIONS.items(), strict=True):
        server.run_sql(statement.format(result.execution_id))
        expected[result.execution_id] = text

    problems = json.loads(server.run_cli("verify", *server.store_options, "--json", status=1).stdout)["problems"]
    reported = dict(problem.split(": ", 1) for problem in problems)
    assert intact.execution_id not in reported
    assert reported.keys() == expected.keys()
    assert all(text in reported[subject] for subject, text in expected.items()), reported
