import asyncio
import json

import pytest
import sqlalchemy

from tests.ingest.otlp.builders import generate_trace_id, make_span, post_spans
from tests.support.model import call, say
from tests.support.secrets import PLANTED_SECRETS
from tests.support.server import format_profile, format_table, make_unique_text, wait_until
from tests.workflows.support import make_shell, make_workflow, run_workflow
from wakeline.config import Config
from wakeline.executions.search import search_executions
from wakeline.storage import events
from wakeline.storage.listing import ExecutionFilters
from wakeline.storage.store import open_store


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_search_finds_redacted_text(serve, model, request, database, tmp_path):
    """Search covers only the caller's executions, and only until their traces expire or are deleted."""
    store_url = request.getfixturevalue("postgres").create_database() if database == "postgres" else None
    server = serve(
        format_profile("test", model),
        format_profile("strict", model, redaction="strict"),
        format_table("workspaces.brief", keep_completed="1ms"),
        store_url=store_url,
    )
    ana, ben, planted, prompt = server.ana, server.get_user("ben"), PLANTED_SECRETS[0], make_unique_text("Überweisung")
    model.on(
        prompt, call("shell", {"command": "echo argument; echo re$((1+1))sult"}), say("发票已经支付了。 Paid INV-4411.")
    )
    turn = ana.run_turn(f"{prompt} {planted.text}").trace_id
    workflow = run_workflow(ana, make_workflow({"step": make_shell("echo invoice 4411 of the flow")})).trace_id
    otlp = generate_trace_id()
    post_spans(ana, make_span(otlp, 1, attributes={"input.value": json.dumps({"q": "first\nzeppelin 发票"})}))
    ben_turn = ben.run_turn("INV-4411 of ben").trace_id
    ana.run_turn("INV-4411 withheld", "strict")
    ana.run_turn("INV-4411 expired", workspace="brief")

    def search_ids(text, user=ana, **filters):
        return [hit.trace_id for hit in user.executions(search=text, **filters).items]

    for text in ("überweisung", "argument", "re2sult", "INV-4411", "支付", '"paid inv"', "PAID 4411"):
        assert search_ids(text) == [turn], text
    for text in (planted.secret, "付支", '"inv paid"', "441", "withheld", "expired", "ben", "a' OR b* NEAR(\"", "x\0y"):
        assert search_ids(text) == [], text
    unicode_turn = ana.run_turn("\x1b[31mBROKENX\x1b[0m İstanbul cafe\u0301 🥳party 5₽ “quoted” Жук 7731").trace_id
    for text in ("brokenx", "İstanbul", "café", "cafe\u0301", "party", "5₽", "quoted", "жук", "7731?"):
        assert search_ids(text) == [unicode_turn], text
    assert (search_ids("4411"), search_ids("发票"), search_ids("zeppelin")) == ([workflow, turn], [turn, otlp], [otlp])
    assert (search_ids("4411", offset=1), search_ids("发票", status="completed")[0]) == ([turn], turn)
    assert (search_ids("INV-4411", ben), search_ids("INV-4411", server.admin)) == ([ben_turn], [ben_turn, turn])
    assert ana.http.get("/executions", params={"q": "***"}).json()["error"]["code"] == "invalid_query"
    assert all(text in server.run_cli("search", "支付").stdout for text in (turn, "ana", "发票已经支付了"))

    server.run_cli("backup", tmp_path / "backup.zip", *server.store_options)
    server.run_cli("restore", tmp_path / "backup.zip", "--data-dir", tmp_path / "data", "--config", "/dev/null")
    ana.delete(turn)
    assert search_ids("4411") == [workflow]
    if database == "sqlite":
        wait_until(lambda: b"re2sult" not in server.read_stored_bytes())
        server.run_sql("INSERT INTO search (search) VALUES ('integrity-check')")

    async def search_restored_store():
        async with open_store(tmp_path / "data", Config()) as copy:
            return await search_executions(copy.db, ExecutionFilters(q="re2sult"), 10)

    assert [execution.trace_id for execution, _ in asyncio.run(search_restored_store())] == [turn]


def test_words_removed_before_commit_are_not_indexed(tmp_path):
    documents = [(1, events.hash_owner("ana"), "zeppelin")]
    matches = sqlalchemy.text("SELECT rowid FROM search WHERE search MATCH 'zeppelin'")

    async def add_and_remove():
        async with open_store(tmp_path / "data", Config()) as store:
            await asyncio.gather(
                store.db.write(events.add_to_search_index, documents),
                store.db.write(events.remove_from_search_index, documents),
            )
            return await store.db.read(lambda tx: tx.fetch_rows(matches))

    assert asyncio.run(add_and_remove()) == []
