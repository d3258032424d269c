"""Search hits come in the order of the list of executions, whatever the order in which they were stored."""

import random

import pytest

from tests.ingest.otlp.builders import generate_trace_id, make_span, post_spans
from tests.ingest.transcripts import transcripts
from tests.storage.support import create_execution, make_searchable_event
from tests.support.server import make_unique_text, wait_until
from wakeline.api_models.imports import ImportRequest
from wakeline.executions import search
from wakeline.storage import events, listing
from wakeline.storage.listing import ExecutionFilters

EXECUTION_COUNT = 900


def test_external_executions_sort_by_their_own_time(ana, tmp_path):
    word = make_unique_text("parcel")
    turn = ana.run_turn(word).trace_id

    def import_turn(second):
        records = transcripts.make_claude_turn("a", word, [], "Lyon")
        path = transcripts.write_records(tmp_path / "session.jsonl", records, second)
        return ana.import_turns(ImportRequest(turns=transcripts.read_transcript(path)[0]))[0].trace_id

    def send_trace(second):
        trace_id = generate_trace_id()
        post_spans(ana, make_span(trace_id, second, attributes={"input.value": word}), final=True)
        return wait_until(lambda: ana.execution(trace_id).terminal_evidence) and trace_id

    # The traces are of 2023, and the transcripts of 2020.
    newer_trace, newer_import, older_trace, older_import = send_trace(9), import_turn(9), send_trace(1), import_turn(1)
    expected = [turn, newer_trace, older_trace, newer_import, older_import]
    assert [hit.trace_id for hit in ana.executions(search=word).items] == expected
    assert [hit.trace_id for hit in ana.executions(search=word, offset=2, limit=2).items] == expected[2:4]


def store_executions(tx, generator):
    """Returns execution execution's texts by its id. Their events interleave, and many of their times are equal."""
    texts, recent = {}, []
    times = sorted(generator.randrange(1, 300) for _ in range(EXECUTION_COUNT))
    reversed_times, shuffled_times = times[299::-1], generator.sample(times[300:600], 300)
    for created_at in times[600:] + shuffled_times + reversed_times:
        owner, kind = generator.choice(["ana", "ana", "ben"]), generator.choice(["turn", "import", "otlp"])
        recent = [*recent[-3:], create_execution(tx, owner=owner, kind=kind, created_at=created_at)]
        execution = generator.choice(recent)
        phrase = generator.choices(["red fox", "fox red", "rare fox"], [10, 30, 1])[0]
        text = f"{phrase} {'old' if execution.created_at < 100 else 'new'}"
        texts.setdefault(execution.id, []).append(text)
        events.insert_and_count_events(tx, execution, [make_searchable_event(text)] * generator.randrange(1, 16))
    return texts


@pytest.mark.anyio
async def test_hits_equal_filtered_list(db):
    texts = await db.write(store_executions, random.Random(1))
    for filters in (
        ExecutionFilters(),
        ExecutionFilters(owner="ben"),
        ExecutionFilters(kind="otlp"),
        ExecutionFilters(since=50, until=150),
    ):
        listed = await db.read(listing.list_executions, filters, 0, EXECUTION_COUNT)
        for phrase in ("fox", "red fox", "rare", "old", "new", "old fox"):
            expected = [
                execution.id for execution in listed if any(phrase in text for text in texts.get(execution.id, ()))
            ]
            for limit in (30, EXECUTION_COUNT):
                hits = await search.search_executions(db, filters._replace(q=f'"{phrase}"'), limit)
                assert [execution.id for execution, _ in hits] == expected[:limit], (filters, phrase, limit)
