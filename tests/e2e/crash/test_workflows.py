"""`kill -9` at random points of a batch."""

import random
import time
from collections import Counter

import pytest

from tests.support.server import find_processes_named, format_table, make_unique_text, wait_until
from tests.workflows.support import make_loop, make_shell, make_workflow, wait_for_execution
from wakeline.client import ApiError

pytestmark = pytest.mark.standalone

ITEM_COUNT = 200
KILL_COUNT = 10


@pytest.mark.parametrize(("database", "seed"), [("sqlite", 1), ("postgres", 2)])
def test_kills_repeat_no_side_effect(serve, request, tmp_path, database, seed):
    """Every item also ends."""
    store_url = request.getfixturevalue("postgres").create_database() if database == "postgres" else None
    server = serve(
        format_table("workspaces.default", path=tmp_path, members=["ana"], approval="never"), store_url=store_url
    )
    ana, rng = server.ana, random.Random(seed)
    (effects := tmp_path / "effects").touch()
    body = {"append": make_shell('echo "$N" >> effects; printf %s "$N"', env={"N": "{{ item }}"})}
    nodes = {
        "each": make_loop(
            body, "{{ nodes.append.stdout | int }}", count=ITEM_COUNT, concurrency=4, on_error="continue"
        ),
        "gate": {"type": "approval", "message": "Still here?"},
    }
    accepted = ana.run(make_workflow(nodes, {"each": "{{ nodes.each }}"}))
    execution_id = accepted.execution_id
    [request_before] = ana.wait_for_approvals(execution_id)

    for effect_count in sorted(rng.sample(range(1, ITEM_COUNT - 20), KILL_COUNT)):
        wait_until(lambda effect_count=effect_count: len(effects.read_text().split()) >= effect_count)
        time.sleep(rng.uniform(0, 0.05))
        server.restart()
    assert ana.wait_for_approvals(execution_id) == [request_before]
    ana.decide(execution_id, request_before.request_id, "approved")
    execution = wait_for_execution(ana, accepted)

    effect_counts = Counter(map(int, effects.read_text().split()))
    outputs, failed = execution.outputs["each"]["outputs"], execution.outputs["each"]["failed"]
    assert set(effect_counts.values()) == {1}
    assert outputs == [None if index in failed else index for index in range(ITEM_COUNT)]
    assert set(range(ITEM_COUNT)) - set(failed) <= set(effect_counts)
    iterations = ana.iterations(execution_id, "each", limit=1000).items
    assert [(item.index, item.error.code) for item in iterations if item.error] == [
        (index, "outcome_unknown") for index in failed
    ]
    assert 0 < len(failed) == execution.failed_iterations <= 4 * KILL_COUNT
    assert not [row for row in ana.trace(execution_id).rows if row.status == "running"]
    assert "All is in order" in server.run_cli("verify", *server.store_options).stdout

    with pytest.raises(ApiError, match="may already have taken effect"):
        ana.retry(execution_id)
    assert wait_for_execution(ana, ana.retry(execution_id, confirm_unknown=True)).outputs["each"]["outputs"] == list(
        range(ITEM_COUNT)
    )


def test_idempotent_node_reruns_after_kill(serve):
    """No process outlives the server."""
    server, name = serve(), make_unique_text("sleeper")
    script = f"test -e begun && echo again || {{ touch begun; exec -a {name} sleep 60; }}"
    accepted = server.ana.run(make_workflow({"step": make_shell(script, idempotent=True)}))
    wait_until(lambda: find_processes_named(name))
    server.restart()
    assert wait_for_execution(server.ana, accepted).nodes["step"].output["stdout"] == "again\n"
    assert find_processes_named(name) == []


def test_graceful_stop_finishes_only_current_step(serve, tmp_path):
    server = serve(format_table("workspaces.default", path=tmp_path, members=["ana"], approval="never", network=True))
    report = 'curl -fsS --noproxy "*" "$WAKELINE_URL/healthz" && echo first >> log'
    first = make_shell(f"touch began; until [ -e stopping ]; do sleep 0.05; done; sleep 1; {report}")
    accepted = server.ana.run(
        make_workflow({"first": first, "second": make_shell("echo second >> log", needs=["first"])})
    )
    wait_until((tmp_path / "began").exists)
    (tmp_path / "stopping").touch()

    assert (server.stop(), (tmp_path / "log").read_text()) == (0, "first\n")
    assert wait_for_execution(server.start().ana, accepted).status == "completed"
    assert (tmp_path / "log").read_text() == "first\nsecond\n"


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_large_outputs_survive_restart_and_retry(serve, request, tmp_path, database):
    server = serve(
        format_table("workspaces.default", path=tmp_path, members=["ana"], approval="never"),
        store_url=request.getfixturevalue("postgres").create_database() if database == "postgres" else None,
    )
    body = {
        "long": make_shell("echo ran >> log; seq 5000"),
        "gate": {"type": "approval", "message": "Go on?", "needs": ["long"], "if": "index == 1"},
    }
    each = make_loop(body, "{{ nodes.long.stdout }}", count=2, concurrency=1)
    execution_id = server.ana.run(make_workflow({"each": each})).execution_id
    server.ana.wait_for_approvals(execution_id)
    ana = server.restart().ana
    ana.decide(execution_id, ana.wait_for_approvals(execution_id)[0].request_id, "approved")
    first = ana.execution(execution_id, wait=30)
    retried = wait_for_execution(ana, ana.retry(execution_id))

    expected = "".join(f"{number}\n" for number in range(1, 5001))
    assert first.nodes["each"].output["outputs"] == retried.nodes["each"].output["outputs"] == [expected, expected]
    assert (tmp_path / "log").read_text() == "ran\nran\n"
    assert [row.status for row in ana.trace(execution_id).rows if row.kind == "node"].count("completed") == 6
