"""Each component of a cluster fails under load."""

import asyncio
import contextlib
import time

import pytest
from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload
from temporalio.client import Client

from tests.e2e.cluster.load import CANARY, LoadGenerator, format_answer, respond
from tests.support.archives import get_archive_status
from tests.support.cluster import Cluster
from tests.support.invariants import (
    check_effects,
    check_no_repeats,
    check_store,
    check_trace,
    count_marks,
    get_answer,
    get_call_statuses,
)
from tests.support.model import ScriptedModel
from tests.support.server import find_processes_named, format_profile, format_table, wait_until

TAKEOVER_SECONDS = 20


@pytest.fixture(scope="module")
def idle_cluster(services, tmp_path_factory):
    directory = tmp_path_factory.mktemp("faults")
    (work := directory / "work").mkdir()
    with ScriptedModel(respond) as model:
        config = format_profile("test", model, approval="never", replay_turns=1)
        config += format_table("workspaces.default", path=work, concurrent=True, members=["*"], approval="never")
        with contextlib.closing(Cluster(directory, config, services=services)) as cluster:
            for worker in cluster.workers:
                # A role per worker lets a test deny one access. Roles outlive this fixture, which may run again.
                cluster.run_sql(f'DROP ROLE IF EXISTS "{worker.name}"; CREATE ROLE "{worker.name}" SUPERUSER')
                worker.env = worker.env | {"PGOPTIONS": f"-c role={worker.name}", "PGAPPNAME": worker.name}
            yield cluster


@pytest.fixture
def cluster(idle_cluster):
    return idle_cluster.start()


@contextlib.contextmanager
def run_load(cluster):
    """Yields the load and a turn that is running a side effect. Checks the invariants on exit."""
    with LoadGenerator(cluster.ana, cluster.directory / "work") as load:
        load.advance()
        with load.run_long_turn() as long_turn:
            yield load, long_turn
        load.advance()

    marks = count_marks(cluster.directory / "work")
    check_no_repeats(marks)
    for job in load.jobs:
        check_job(cluster.ana, job, marks)
    check_store(cluster)
    for (ref,) in cluster.run_sql(f"SELECT ref FROM archives WHERE command_id IN {tuple(job.id for job in load.jobs)}"):
        assert get_archive_status(cluster.ana, ref) == (200, None)
    asyncio.run(check_histories(cluster, [job.id for job in load.jobs]))
    assert CANARY not in cluster.log


def check_job(user, job, marks):
    result, trace = user.result(job.id), user.trace(job.id)
    assert result.status == "completed", result.error
    assert get_answer(result) == format_answer(job.mark)
    check_trace(job, trace)

    if result.reply:
        steps = get_call_statuses(trace)
    else:
        steps = ["unknown" if item.error else "success" for item in user.iterations(job.id, "each").items]
    assert set(steps) <= {"success", "unknown"}
    check_effects(job, steps, result.agent_run.attempt, marks)


async def check_histories(cluster, ids):
    temporal = await Client.connect(cluster.services.temporal.address)
    for id in ids:
        while not (runs := [run async for run in temporal.list_workflows(f"WorkflowId = '{cluster.task_queue}/{id}'")]):
            await asyncio.sleep(0.1)
        for run in runs:
            events = (await temporal.get_workflow_handle(run.id, run_id=run.run_id).fetch_history()).events
            assert not any(CANARY.encode() in event.SerializeToString() for event in events)
            payloads = [payload for event in events for payload in iterate_payloads(event)]
            assert set(await temporal.data_converter.decode(payloads)) - {None} == {id}


def iterate_payloads(value):
    if isinstance(value, Payload):
        yield value
    elif isinstance(value, Message):
        for _, inner in value.ListFields():
            yield from iterate_payloads(inner)
    elif not isinstance(value, str | bytes | int | float):
        for inner in value.values() if hasattr(value, "values") else value:
            yield from iterate_payloads(inner)


def get_activity_state(cluster, job):
    """Returns the attempt number of the job's pending Temporal activity, and its heartbeat timeout in seconds."""

    async def describe():
        temporal = await Client.connect(cluster.services.temporal.address)
        handle = temporal.get_workflow_handle(f"{cluster.task_queue}/{job.id}")
        [activity] = (await handle.describe()).raw_description.pending_activities
        return activity.attempt, activity.activity_options.heartbeat_timeout.ToSeconds()

    return asyncio.run(describe())


def find_worker(cluster, job):
    runner = cluster.ana.result(job.id).agent_run.runner_id
    return next(worker for worker in cluster.workers if runner in worker.log)


def wait_for_takeover(cluster, job):
    started_at = time.monotonic()
    wait_until(lambda: cluster.ana.result(job.id, wait=0.1).agent_run.attempt > 1, TAKEOVER_SECONDS)
    print(f"The turn resumed after {time.monotonic() - started_at:.1f} s.")
    assert get_call_statuses(cluster.ana.trace(cluster.ana.wait(job.id).execution_id)) == ["unknown"]


def is_uninterrupted(cluster, load):
    return {cluster.ana.result(job.id).agent_run.attempt for job in load.jobs} == {1}


@contextlib.contextmanager
def stop_service(service):
    service.stop()
    try:
        yield
    finally:
        service.start()


def test_killed_worker_is_replaced(cluster):
    with run_load(cluster) as (_, long_turn):
        find_worker(cluster, long_turn).kill()
        wait_for_takeover(cluster, long_turn)
        assert find_processes_named(long_turn.mark) == []


def test_frozen_worker_is_replaced_and_rejoins(cluster):
    with run_load(cluster) as (load, long_turn):
        (worker := find_worker(cluster, long_turn)).freeze()
        try:
            wait_for_takeover(cluster, long_turn)
        finally:
            worker.thaw()
        wait_until(lambda: not find_processes_named(long_turn.mark))
        job_count = len(load.jobs)
        wait_until(
            lambda: any(job in load.ended and find_worker(cluster, job) is worker for job in load.jobs[job_count:])
        )


def test_killed_servers_interrupt_no_execution(cluster):
    with run_load(cluster) as (load, _):
        first, second = cluster.servers
        first.kill()
        load.advance()
        first.start()
        # Killing both servers disconnects the long turn's subscriber, whichever server it used.
        second.kill()
    assert is_uninterrupted(cluster, load)


def test_worker_without_postgres_is_replaced(cluster):
    """The worker can still reach Temporal."""
    with run_load(cluster) as (load, long_turn):
        name = find_worker(cluster, long_turn).name
        cluster.run_sql(f'ALTER ROLE "{name}" RENAME TO gone')
        try:
            cluster.run_sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = '{name}'")
            wait_for_takeover(cluster, long_turn)
            load.advance()
        finally:
            cluster.run_sql(f'ALTER ROLE gone RENAME TO "{name}"')
        wait_until(lambda: not find_processes_named(long_turn.mark))


def test_postgres_outage_exceeds_lease(cluster):
    with run_load(cluster) as (load, long_turn):
        initial_attempt, _ = get_activity_state(cluster, long_turn)
        with stop_service(cluster.services.postgres):
            assert cluster.ana.http.get("/executions").status_code == 503
            # A worker fails its activities when its lease expires, and Temporal then retries them.
            wait_until(lambda: get_activity_state(cluster, long_turn)[0] > initial_attempt)
        load.advance()
    assert cluster.ana.result(long_turn.id).agent_run.attempt == 1


def test_temporal_outage_exceeds_heartbeat_timeout(cluster):
    with run_load(cluster) as (load, long_turn):
        _, heartbeat_timeout = get_activity_state(cluster, long_turn)
        assert heartbeat_timeout > 0
        with stop_service(cluster.services.temporal):
            # Only Temporal detects a missed heartbeat, so there is no event to wait for while it is down.
            deadline = time.monotonic() + heartbeat_timeout
            wait_until(lambda: time.monotonic() > deadline)
            assert [cluster.ana.result(job.id).status for job in load.jobs].count("accepted") == 3
        load.advance()
        assert find_processes_named(long_turn.mark)
    assert is_uninterrupted(cluster, load)


def test_s3_outage_delays_only_archives(cluster):
    with run_load(cluster) as (load, _):
        before = next(filter(None, (cluster.ana.result(job.id).archive_ref for job in load.ended)))
        with stop_service(cluster.services.s3):
            load.advance(6)
            during = next(filter(None, (cluster.ana.result(job.id).archive_ref for job in reversed(load.ended))))
            assert get_archive_status(cluster.ana, before) == (503, "archive_unavailable")
            assert get_archive_status(cluster.ana, during) == (503, "archive_pending")
        wait_until(lambda: {get_archive_status(cluster.ana, before) for _ in cluster.servers} == {(200, None)})
    assert is_uninterrupted(cluster, load)
