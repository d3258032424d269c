import csv
import io
import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.model import block_until, call, say
from tests.support.server import format_profile, format_table, make_unique_text, wait_until
from tests.workflows.support import make_agent, make_loop, make_workflow, run_workflow, wait_for_execution
from wakeline.config import load_config
from wakeline.core.errors import InvalidInputError

# The scripted model reports 12 tokens in and 5 out, so each response costs $1.
PRICE = "price = {input = 0, output = 200000}\n"


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_cost_is_counted_once(serve, model, request, database):
    """An unknown price is reported as unknown, never as zero."""
    server = serve(
        format_profile('"=priced()"', model) + PRICE,
        format_profile("unknown", model),
        format_table("profiles.listed", model="openai-chat:gpt-5", base_url=model.base_url()),
        store_url=request.getfixturevalue("postgres").create_database() if database == "postgres" else None,
    )
    ana, prompt = server.ana, make_unique_text()
    model.on(prompt, call("list_files"), say("done"))
    costs = [ana.run_turn(prompt, name).trace_summary.usage.cost_usd for name in ("=priced()", "unknown", "listed")]
    assert costs == [2, None, pytest.approx(2 * (8 * 1.25 + 4 * 0.125 + 5 * 10) / 1e6)]

    ana.put_workflow(make_workflow({"ask": make_agent("hi", "=priced()")}), workflow_id="inner")
    nodes = {
        "each": make_loop({"sub": {"type": "subflow", "workflow": "inner"}}, count=3),
        "one": make_agent("hi", "=priced()"),
    }
    execution = run_workflow(ana, make_workflow(nodes))
    assert [item.usage.cost_usd for item in (execution.trace_summary, *execution.nodes.values())] == [4, 3, 1]
    ana.delete(execution.execution_id)

    lines = {line.key: line for line in ana.usage("profile").items}
    assert (lines["=priced()"].cost_usd, lines["unknown"].cost_usd, lines["(workflows)"].executions) == (6, None, 1)
    [today] = ana.usage().items
    assert (today.executions, today.cost_usd, round(today.priced_usd), today.output_tokens) == (4, None, 6, 50)
    assert (server.get_user("ben").usage("user").items, server.admin.usage("user").items[0].key) == ([], "ana")
    assert "unknown, at least $6.0001" in server.run_cli("usage").stdout
    report = list(csv.DictReader(io.StringIO(server.run_cli("usage", "--by", "profile", "--csv").stdout)))
    assert {row["profile"]: row["cost_usd"] for row in report}.items() >= {"'=priced()": "6.0", "unknown": ""}.items()
    assert [(row["priced_usd"], row["unpriced_responses"]) for row in report][-1] == ("0.0", "2")
    assert "unknown" not in server.run_cli("usage", "--by", "profile").stdout.splitlines()[1], (
        "(workflows) asks no model"
    )

    assert ana.http.get("/metrics").status_code == 403
    families = text_string_to_metric_families(server.admin.http.get("/metrics").text)
    figures = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert (figures["wakeline_cost_usd_total", "=priced()"], figures["wakeline_unfinished", "running"]) == (6, 0)


def test_retry_is_charged_only_for_rerun_nodes(serve, model):
    server = serve(format_profile("test", model) + PRICE)
    ana = server.ana
    nodes = {
        "ask": make_agent("hi"),
        "picky": make_agent("hi", output_schema={"type": "object"}, needs=["ask"], retries=1),
    }
    first = run_workflow(ana, make_workflow(nodes))
    retry = wait_for_execution(ana, ana.retry(first.execution_id))

    assert (first.trace_summary.usage.cost_usd, first.nodes["picky"].usage.cost_usd) == (7, 6)
    assert (retry.trace_summary.usage.cost_usd, retry.nodes["ask"].usage) == (6, None)
    assert ana.usage().items[0].cost_usd == 13


def test_overspend_is_bounded_by_requests_in_flight(serve, model):
    server = serve(
        format_profile("test", model, max_concurrent=2) + PRICE,
        format_table("limits", user_usd_per_month=5, execution_usd=3),
    )
    ana, ben = server.ana, server.get_user("ben")
    prompt, endless, gate = make_unique_text(), make_unique_text(), threading.Event()
    model.on(prompt, block_until(gate, say("done")))
    ids = [ana.start(prompt) for _ in range(20)]
    gate.set()
    results = [ana.wait(id) for id in ids]

    request_count = sum(prompt in request.prompt for request in model.requests)
    assert request_count == ana.usage().items[0].cost_usd == sum(result.status == "completed" for result in results)
    assert request_count in (5, 6)
    assert {(item.status, item.error.code) for item in results if item.error} == {("blocked", "budget_exceeded")}
    assert server.restart().ana.run_turn(make_unique_text()).error.code == "budget_exceeded"

    model.on(endless, call("list_files"))
    stopped = ben.run_turn(endless)
    assert (stopped.trace_summary.usage.cost_usd, "execution_usd" in stopped.error.message) == (3, True)


def test_unusable_response_is_charged(serve, model):
    ana = serve(format_profile("test", model) + PRICE, format_table("limits", user_usd_per_month=1.5)).ana
    model.on(long := make_unique_text(), say("Half an ans", finish="length"))
    model.on(filtered := make_unique_text(), say("Half an ans", finish="filter"))
    results = [ana.run_turn(prompt) for prompt in (long, filtered, long)]

    assert [result.error.code for result in results] == ["output_truncated", "content_filtered", "budget_exceeded"]
    assert (results[0].trace_summary.usage.cost_usd, ana.usage().items[0].cost_usd) == (1, 2)
    assert "Half an ans" not in str(results)


def test_timeout_excludes_model_permit_wait(serve, model):
    ana = serve(format_profile("test", model, max_concurrent=1, timeout="2s")).ana
    model.on(prompt := make_unique_text(), say("done", chunk=4, pause=0.1))
    ids = [ana.start(prompt) for _ in range(7)]
    assert run_workflow(ana, make_workflow({"last": make_agent(prompt, timeout="2s")})).status == "completed"
    assert {ana.wait(id).status for id in ids} == {"completed"}


def test_budget_requires_every_profile_price(tmp_path):
    (file := tmp_path / "wakeline.toml").write_text(
        '[limits]\nexecution_usd = 1\n[profiles.a]\nmodel = "ollama:mine"\n'
    )
    with pytest.raises(InvalidInputError, match=r"line 3: profiles\.a: .* price is not known"):
        load_config(file)


def test_turns_queue_for_user_slots_and_path(serve, model, tmp_path):
    server = serve(
        format_profile("test", model),
        format_table("limits", user_concurrency=2),
        format_table("workspaces.shared", path=tmp_path, members=["*"]),
    )
    ana, ben, prompt, gate = server.ana, server.get_user("ben"), make_unique_text(), threading.Event()
    model.on(prompt, block_until(gate, say("done")))
    turns = [(ana, "shared"), (ben, "shared"), (ana, "default"), (ana, "default"), (ben, "default")]
    started = [(user, user.start(prompt, workspace=workspace)) for user, workspace in turns]
    wait_until(lambda: sum(prompt in request.prompt for request in model.requests) == 3)

    assert [user.result(id).waiting_for for user, id in started] == [None, "queue", None, "queue", None]
    gate.set()
    assert {user.result(id, wait=10).status for user, id in started} == {"completed"}
