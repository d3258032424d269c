"""Each check-then-act operation on PostgreSQL, while a conflicting one is uncommitted in another process."""

import asyncio
import functools
import threading

import psycopg
import pytest
from msgspec.structs import replace
from sqlalchemy import text

from tests.storage.support import (
    claim_execution,
    create_session,
    finish_execution,
    make_draft,
    make_searchable_event,
    start_turn,
    submit_turn,
)
from wakeline.core.errors import ConflictError, UnauthenticatedError
from wakeline.core.events import ApprovalRequested, ExecutionEnded, ExecutionSignaled, RedactedEvent, Span
from wakeline.core.notifications import Notification
from wakeline.core.payload import Payload
from wakeline.core.records import Decision, Outcome, QueueEntry, Summary, WorkflowVersion
from wakeline.core.time import HOUR, now_ms
from wakeline.storage import (
    approvals,
    attempts,
    cluster,
    encrypted_values,
    erasure,
    events,
    executions,
    export_queue,
    lineage,
    outbox,
    retention,
    spans,
    users,
    workflows,
)
from wakeline.storage.attempts import AttemptSupersededError, Batch
from wakeline.storage.executions import NewExecution
from wakeline.storage.store import open_store

pytestmark = pytest.mark.anyio

COUNT_WAITING = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"


@pytest.fixture
def store_url(postgres):
    return postgres.create_database()


@pytest.fixture
async def interleave(db, config, store_url, tmp_path):
    """Returns a function that takes two tuples of an operation and its arguments, and returns their results or errors.

    The first commits only when the second, in another store, has finished or waits for a lock. The function's
    attribute `second_waited` tells which.
    """

    async def run(first, second):
        is_applied, may_commit = threading.Event(), threading.Event()

        @functools.wraps(first[0])
        def apply_and_pause(tx, *arguments):
            result = first[0](tx, *arguments)
            tx.fetch_value(text("SELECT 1"))
            is_applied.set()
            may_commit.wait()
            return result

        first_write = other.db.write(apply_and_pause, *first[1:])
        try:
            while not (is_applied.is_set() or first_write.done()):
                await asyncio.sleep(0.005)
            second_write = db.write(*second)
            while not (second_write.done() or observer.execute(COUNT_WAITING).fetchone()[0]):
                await asyncio.sleep(0.005)
            run.second_waited = not second_write.done()
        finally:
            may_commit.set()
        return await first_write, (await asyncio.gather(second_write, return_exceptions=True))[0]

    await db.write(users.add_user, "ana", admin=False)
    async with open_store(tmp_path, config) as other:
        with psycopg.connect(store_url, autocommit=True) as observer:
            yield run


def submit(planned_from=None, **fields):
    new = NewExecution(make_draft(**fields), [make_searchable_event("fox")], {"input": ""})
    return executions.submit_execution, new, planned_from


def claim(execution, runner_id="runner", user_concurrency=None):
    return attempts.claim_execution, execution.id, runner_id, user_concurrency


def record(claimed, *learned_secrets):
    batch = Batch(claimed, 1, [make_searchable_event("fox")], {}, learned_secrets)
    return attempts.record_batch, batch, attempts.noop_operation


def finish(claimed):
    outcome, event = Outcome("completed", now_ms(), ""), RedactedEvent(ExecutionEnded("completed"), now_ms())
    return attempts.record_batch, Batch(claimed, 1), attempts.finish_execution, outcome, event, Summary()


def add_span(trace_id, span_id="a"):
    event = RedactedEvent(Span(span_id=span_id, parent_id=None, name="root", role="other", duration_ms=1), now_ms())
    trace = spans.TraceSpans(make_draft(kind="otlp", trace_id=trace_id), [event], {}, [])
    return spans.add_spans, "ana", [trace_id], lambda _: [trace], HOUR


async def submit_in_new_session(db, **fields):
    return await submit_turn(db, await create_session(db), **fields)


async def plan_retry(db):
    """Returns a failed workflow, and the arguments of `submit` for a retry of it."""
    original = await db.write(*submit(kind="workflow"))
    await db.write(finish_execution, original.id, status="failed")
    fields = {"kind": "workflow", "root_execution_id": original.id, "parent_execution_id": original.id}
    fields["lineage_lock"] = lineage.make_lock(db.encryptor, original, None)
    return original, fields | {"planned_from": await db.read(lineage.read_lineage, original)}


async def test_trace_id_is_given_to_one_request(db, interleave):
    first_session, second_session = await create_session(db), await create_session(db)
    _, error = await interleave(
        submit(trace_id="same", session_id=first_session.id),
        submit(trace_id="same", session_id=second_session.id, fingerprint="other"),
    )
    assert error.code == "idempotency_conflict"


async def test_resend_returns_first_execution(interleave):
    first, second = await interleave(submit(trace_id="same", kind="workflow"), submit(trace_id="same", kind="workflow"))
    assert second.id == first.id


async def test_turn_numbers_are_consecutive(db, interleave):
    session = await create_session(db)
    first, second = await interleave(submit(session_id=session.id), submit(session_id=session.id))
    assert (first.turn, second.turn, second.run_id) == (1, 2, first.run_id)


async def test_unrelated_batches_commit_concurrently(db, interleave):
    turns = await start_turn(db), await start_turn(db)
    assert await interleave(*map(record, turns)) == (None, None)
    assert not interleave.second_waited
    assert [await db.read(events.count_events, turn.id) for turn in turns] == [2, 2]


async def test_queued_turn_is_dispatched_after_previous_finishes(db, bus, interleave):
    running, next_id = await start_turn(db), make_draft().id
    with bus.watch(Notification("ready", next_id)) as ready:
        await interleave(submit(id=next_id, session_id=running.session_id), finish(running))
    assert ready.is_set()


async def test_live_worker_keeps_its_claim(db, interleave):
    turn = await submit_in_new_session(db)
    await db.write(cluster.renew_runner, "first")
    first, second = await interleave(claim(turn, "first"), claim(turn, "second"))
    assert (first.lease.attempt, second) == (1, None)


async def test_finished_execution_is_not_claimed(db, interleave):
    turn = await start_turn(db)
    assert await interleave(finish(turn), claim(turn)) == (None, None)


async def test_claim_fences_concurrent_batch(db, interleave):
    turn = await start_turn(db)
    _, error = await interleave(claim(turn), record(turn))
    assert isinstance(error, AttemptSupersededError)


async def test_exclusive_workspace_admits_one_claim(db, interleave):
    queue = QueueEntry(exclusive_workspace_path="/repository")
    turns = [await submit_in_new_session(db, queue=queue) for _ in range(2)]
    assert (await interleave(*map(claim, turns)))[1] is None


async def test_user_concurrency_admits_one_claim(db, interleave):
    turns = [await submit_in_new_session(db) for _ in range(2)]
    assert (await interleave(*(claim(turn, user_concurrency=1) for turn in turns)))[1] is None


async def test_canceled_turn_is_not_started(db, interleave):
    turn = await submit_in_new_session(db)
    _, claimed = await interleave(
        (executions.signal_execution, turn.id, ExecutionSignaled("cancel", "ana")), claim(turn)
    )
    assert (claimed.status, claimed.queue.cancel_requested) == ("accepted", True)


async def test_finished_execution_is_not_paused(db, interleave):
    turn = await start_turn(db)
    _, error = await interleave(finish(turn), (executions.signal_execution, turn.id, ExecutionSignaled("pause", "ana")))
    assert error.code == "execution_finished"


async def test_withdrawn_approval_is_not_decided(db, interleave):
    turn = await start_turn(db)
    request = approvals.build_request(turn.id, "step", None, "shell", {}, HOUR, None)
    event = RedactedEvent(ApprovalRequested(request.id, "shell", Payload({})), now_ms())
    await db.write(approvals.request_approval, turn, request, event)
    _, error = await interleave(
        (attempts.record_batch, Batch(turn, 1), approvals.withdraw_approvals, "Timed out."),
        (approvals.decide_approval, turn.id, request.id, Decision("approved", "ana"), None),
    )
    assert error.code == "approval_decided"


async def test_learned_secrets_of_one_lineage_are_merged(db, interleave):
    original, fields = await plan_retry(db)
    reruns = [await db.write(*submit(**fields | {"lineage_lock": f"{original.id}/{key}/"})) for key in "ab"]
    first, second = [await claim_execution(db, rerun) for rerun in reruns]
    await interleave(record(first, "first-secret"), record(second, "second-secret"))
    assert set(await db.read(encrypted_values.read_learned_secrets, original.id)) == {"first-secret", "second-secret"}


async def test_overlapping_retries_conflict(db, interleave):
    original, fields = await plan_retry(db)
    _, error = await interleave(submit(**fields), submit(**fields | {"lineage_lock": f"{original.id}/iteration/"}))
    assert error.code == "execution_unfinished"


async def test_retry_keeps_its_source_from_deletion(db, interleave):
    original, fields = await plan_retry(db)
    _, error = await interleave(submit(**fields), (retention.delete_execution, original.id, "ana"))
    assert error.code == "execution_unfinished"


async def test_session_with_new_turn_is_not_deleted(db, interleave):
    session = await create_session(db)
    _, error = await interleave(submit(session_id=session.id), (retention.delete_session, session, "ana"))
    assert error.code == "execution_unfinished"


@pytest.mark.parametrize("removal", ["deletion", "expiry"])
async def test_pin_prevents_removal(db, interleave, removal):
    turn = await start_turn(db)
    await db.write(*finish(turn))
    second = (
        (retention.delete_execution, turn.id, "ana")
        if removal == "deletion"
        else (retention.expire_batch, now_ms() + 48 * HOUR)
    )
    await interleave((lambda tx: retention.set_pinned(tx, turn.id, "ana", pinned=True),), second)
    assert not (await db.read(executions.get_execution, turn.id)).retention.is_trace_deleted


async def test_batch_after_expiry_is_rejected(db, interleave):
    turn = await start_turn(db)
    await db.write(finish_execution, turn.id)
    _, error = await interleave((retention.expire_batch, now_ms() + 48 * HOUR), record(turn))
    assert isinstance(error, AttemptSupersededError)


async def test_removed_user_submits_nothing(interleave):
    _, error = await interleave((erasure.deactivate_user, "ana"), submit(kind="workflow"))
    assert isinstance(error, UnauthenticatedError)


async def test_user_removal_cancels_new_execution(interleave):
    assert (await interleave(submit(kind="workflow"), (erasure.deactivate_user, "ana")))[1] == 1


async def test_link_signs_in_once(db, interleave):
    sign_in = users.sign_in, await db.write(users.issue_link_token, "ana"), None
    first, second = await interleave(sign_in, sign_in)
    assert (first[0].name, second) == ("ana", None)


async def test_workflow_version_is_saved_once(interleave):
    draft = WorkflowVersion("wfv_1", "ana", "flow", 1, "flow", None, "first", now_ms())
    other = replace(draft, key="wfv_2", definition="second")
    _, error = await interleave((workflows.save_workflow, draft, 0, None), (workflows.save_workflow, other, 0, None))
    assert error.code == "version_conflict"


async def test_resent_span_is_stored_once(interleave):
    assert await interleave(add_span("trace"), add_span("trace")) == (spans.SpanCounts(1, 1), spans.SpanCounts())


async def test_spans_and_turns_share_trace_ids(db, interleave):
    session = await create_session(db)
    _, error = await interleave(add_span("same"), submit(trace_id="same", session_id=session.id, fingerprint="turn"))
    assert isinstance(error, ConflictError)


async def test_trace_with_new_span_stays_open(db, interleave):
    await db.write(*add_span("trace"))
    [due] = await db.read(spans.list_due_traces, now_ms() + 2 * HOUR)
    outcome, event = Outcome("completed", now_ms(), ""), RedactedEvent(ExecutionEnded("completed"), now_ms())
    trace_result = spans.TraceResult(outcome, event, Summary(), "", None, None, None, None, is_partial=False)
    await interleave(add_span("trace", "b"), (spans.close_trace, due, trace_result))
    assert await db.read(executions.find_result, due.id) is None


async def test_permit_limit_admits_one_ticket(db, interleave):
    await interleave(*((cluster.enqueue_ticket, ticket, "test", 1, ticket, "runner") for ticket in ("b", "a")))
    assert [await db.read(cluster.count_tickets_ahead, ticket) for ticket in ("b", "a")] == [0, 1]


async def test_export_is_leased_once(db, interleave):
    await db.write(export_queue.enqueue_execution, "cmd_1")
    assert await interleave(
        (export_queue.lease_due_executions, 10, HOUR), (export_queue.lease_due_executions, 10, HOUR)
    ) == (["cmd_1"], [])


async def test_outbox_message_is_leased_once(db, interleave):
    await db.write(outbox.enqueue_messages, "cmd_1", [(1, RedactedEvent(ExecutionEnded("failed"), now_ms()))])
    lease = outbox.lease_message, await db.read(outbox.find_next_message), now_ms() + HOUR
    assert await interleave(lease, lease) == (True, False)
