"""Limits, budgets, ordering and streams across several processes, and draining a worker."""

import contextlib
import threading

import pytest

from tests.db.test_postgres import disconnect_all
from tests.support.cluster import Cluster
from tests.support.model import block_until, call, respond_in_order, say
from tests.support.server import (
    PROVIDER_KEY,
    Server,
    find_processes_named,
    format_profile,
    format_table,
    make_unique_text,
    wait_until,
)
from tests.support.websocket import CHUNK_FRAME_TYPE, get_snapshot, join_streamed_text, open_socket
from tests.workflows.support import make_shell, make_workflow, wait_for_execution
from wakeline.db.postgres import PostgresBackend

# Each response costs $1.
PRICE = "price = {input = 0, output = 200000}\n"
SLOTS = 3
REJECT_CANCELS = """
CREATE FUNCTION reject() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''rejected''; END';
CREATE CONSTRAINT TRIGGER reject AFTER UPDATE ON execution_queue INITIALLY DEFERRED
FOR EACH ROW WHEN (NEW.cancel_requested) EXECUTE FUNCTION reject()
"""


@pytest.fixture(scope="module")
def cluster(model, services, tmp_path_factory):
    codex = {"agent": "codex", "model": "scripted", "base_url": model.base_url(), "api_key_env": "SCRIPTED_KEY"}
    config = [
        format_profile("test", model) + PRICE,
        format_profile("always_ask", model, approval="always") + PRICE,
        format_profile("two_permits", model, max_concurrent=2) + PRICE,
        format_table("profiles.codex", **codex) + PRICE,
        format_table("limits", user_usd_per_month=16, user_concurrency=10),
        format_table("temporal", slots=SLOTS),
    ]
    with contextlib.closing(
        Cluster(tmp_path_factory.mktemp("sharing"), "".join(config), services=services)
    ) as instance:
        yield instance


@pytest.fixture
def user(cluster):
    """A new user with an unspent budget, on a cluster whose processes are all running."""
    return cluster.start().get_user(make_unique_text("user"))


def count_requests(model, prompt):
    return sum(prompt in request.prompt for request in model.requests)


def list_runner_ids(user, id):
    return [attempt.runner_id for attempt in user.inspect(id).attempts]


def find_worker(cluster, user, id):
    return next(worker for worker in cluster.workers if list_runner_ids(user, id)[-1] in worker.log)


def test_concurrency_and_budget_apply_across_workers(user, model):
    model.on(prompt := make_unique_text(), block_until(gate := threading.Event(), say("done")))
    ids = [user.start(prompt, "two_permits") for _ in range(20)]
    wait_until(lambda: sum(user.result(id).status == "running" for id in ids) == 2 * SLOTS)
    wait_until(lambda: count_requests(model, prompt) >= 2)
    assert count_requests(model, prompt) == 2

    gate.set()
    results = [user.wait(id) for id in ids]
    assert len({result.agent_run.runner_id for result in results}) == 2
    assert count_requests(model, prompt) == user.usage().items[0].cost_usd in (16, 17)
    assert {result.error.code for result in results if result.error} == {"budget_exceeded"}


def test_approval_wait_frees_slot_not_user_quota(cluster, user, model):
    model.on(prompt := make_unique_text(), call("list_files"), say("done"))
    ids = [user.start(prompt, "always_ask") for _ in range(11)]
    wait_until(lambda: len(user.approvals().items) == 10)
    assert cluster.ana.run_turn("meanwhile").status == "completed"
    [queued] = [id for id in ids if user.result(id).waiting_for == "queue"]

    first = user.approvals().items[0]
    user.decide(first.trace_id, first.request_id, "approved")
    assert (user.wait(first.trace_id).status, len(user.wait_for_approvals(queued))) == ("completed", 1)
    assert {user.cancel(id).status for id in ids if id != first.trace_id} == {"canceled"}


def test_restarted_server_streams_earlier_text(cluster, user, model):
    text = f"The key is {PROVIDER_KEY}, and " + "so on " * 4000
    model.on(prompt := make_unique_text(), say(text, chunk=40, pause=0.1))
    id = user.start(prompt)
    wait_until(lambda: get_snapshot(user, id)["partialText"])
    for server in cluster.servers:
        server.kill()
    cluster.start()

    with open_socket(user) as socket:
        socket.subscribe(user.execution(id).execution_id)
        assert join_streamed_text(socket.receive_until(CHUNK_FRAME_TYPE)).startswith("The key is [REDACTED], and so on")
    assert user.cancel(id).status == "canceled"
    assert get_snapshot(user, id)["partialText"] == ""


def test_processes_listen_again_after_disconnect(cluster, user, model):
    model.on(
        prompt := make_unique_text(), call("list_files"), call("list_files"), say("so on " * 4000, chunk=40, pause=0.1)
    )
    id = user.start(prompt, "always_ask")
    [first] = user.wait_for_approvals(id)
    disconnect_all(cluster.store_url)

    # This notification is probably lost, so the worker must reload its state when it listens again.
    user.decide(id, first.request_id, "approved")
    [second] = user.wait_for_approvals(id)
    user.decide(id, second.request_id, "approved")
    # Only notifications carry partial text, and each socket goes to the next server.
    execution_id = user.execution(id).execution_id
    for _ in cluster.servers:
        with open_socket(user) as socket:
            socket.subscribe(execution_id)
            assert join_streamed_text(socket.receive_until(CHUNK_FRAME_TYPE)).startswith("so on")
    assert (user.cancel(id).status, len(list_runner_ids(user, id))) == ("canceled", 1)


def test_draining_worker_finishes_step_then_releases(cluster, user):
    marker = make_unique_text("step")
    nodes = {
        "slow": make_shell(f"echo slow >> marks; (exec -a {marker} sleep 600) || true"),
        "gate": {"type": "approval", "message": "Go on?"},
        "last": make_shell("echo last >> marks; cat marks", needs=["slow", "gate"]),
    }
    accepted = user.run(make_workflow(nodes, {"marks": "{{ nodes.last.stdout }}"}))
    id = accepted.execution_id
    [request], [sleeper] = user.wait_for_approvals(id), wait_until(lambda: find_processes_named(marker))
    draining = find_worker(cluster, user, id)
    draining.terminate()
    wait_until(lambda: "is draining" in draining.log)
    assert user.run_turn("meanwhile").agent_run.runner_id not in draining.log
    user.decide(id, request.request_id, "approved")
    assert draining.is_alive

    sleeper.kill()
    assert (wait_for_execution(user, accepted).outputs, draining.wait()) == ({"marks": "slow\nlast\n"}, 0)
    assert len(set(list_runner_ids(user, id))) == 2


def test_code_agent_thread_continues_across_workers(cluster, user, model):
    session, prompts = user.create_session("codex"), [make_unique_text() for _ in range(3)]
    for number, prompt in enumerate(prompts):
        model.on(prompt, lambda request: say(str(sum(item in request.text for item in prompts))))
        result = user.run_turn(prompt, session)
        assert result.reply.content == str(number + 1)
        if number == 0:
            last = find_worker(cluster, user, result.trace_id)
            last.freeze()
        elif number == 1:
            last.thaw()
            find_worker(cluster, user, result.trace_id).stop()


def test_submit_and_cancel_without_workers(cluster, user):
    for worker in cluster.workers:
        worker.stop()
    kept, dropped = user.start("kept"), user.start("dropped")
    assert (user.result(kept).waiting_for, user.cancel(dropped).status) == ("queue", "canceled")

    # A cancel that fails at its commit must not make the server run the turn.
    cluster.run_sql(REJECT_CANCELS)
    assert user.http.post("/v1/agent/chat/cancel", json={"traceId": kept}).status_code == 503
    cluster.run_sql("DROP FUNCTION reject CASCADE")
    cluster.start()
    assert user.wait(kept).status == "completed"
    assert [any(runner in worker.log for worker in cluster.workers) for runner in list_runner_ids(user, kept)] == [True]


def test_standalone_and_cluster_modes_are_exclusive(cluster, user, tmp_path):
    """A standalone server cannot join a cluster, and a worker needs a cluster."""
    (standalone := tmp_path / "standalone.toml").write_text(format_table("store", url=cluster.store_url))
    store_options = "--data-dir", cluster.data_dir, "--config", standalone
    assert "Another server is using" in cluster.run_cli("serve", *store_options, "--port", 0, status=1).stderr
    assert "needs [temporal] address" in cluster.run_cli("worker", *store_options, status=1).stderr


def test_disconnected_cluster_yields_to_standalone_server(cluster, user):
    for node in cluster.nodes:
        node.freeze()
    disconnect_all(cluster.store_url)
    with contextlib.closing(PostgresBackend(cluster.store_url)) as standalone:
        admitted = standalone.acquire_server_lock(shared=False)
        for node in cluster.nodes:
            node.thaw()
        assert admitted
        assert {(node.wait(), "Another server took the store" in node.log) for node in cluster.nodes} == {(1, True)}


def test_standalone_server_resumes_killed_cluster_immediately(cluster, user, model):
    model.on(prompt := make_unique_text(), respond_in_order(block_until(threading.Event(), say("never")), say("done")))
    id = user.start(prompt)
    wait_until(lambda: count_requests(model, prompt))
    cluster.kill()
    # Keep the dead worker's lease valid, however long the start takes.
    cluster.run_sql("UPDATE runners SET expires_at = expires_at + 3600000")

    (directory := cluster.directory / "standalone").mkdir()
    (directory / "data").symlink_to(cluster.data_dir)
    config = format_profile("test", model) + PRICE
    with contextlib.closing(
        Server(directory, config, store_url=cluster.store_url, s3=cluster.s3, empty=True)
    ) as standalone:
        standalone.admin = standalone.get_user(user.name, key=user.key)
        result = standalone.start().admin.result(id, wait=30)
        assert (result.status, result.agent_run.attempt) == ("completed", 2)
        assert standalone.run_sql("SELECT * FROM runners") == []
