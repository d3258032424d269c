"""Compares the store with the responses that the clients received and the side effects that occurred."""

import contextlib
import errno
import itertools
import json
import os
import statistics

from tests.e2e.soak.work import ENDLESS_COMMAND, MARK
from tests.support.invariants import (
    check_effects,
    check_no_repeats,
    check_store,
    check_trace,
    count_marks,
    get_answer,
    get_call_statuses,
)
from tests.support.secrets import PLANTED_SECRETS
from tests.support.server import PROVIDER_KEY, find_processes_named
from wakeline.db.schema import metadata

MIB = 2**20
# The bounded caches, mostly SQLite's pages, stay under _MAX_CACHE_BYTES and fill within _WARM_UP_TURNS.
_MAX_CACHE_BYTES = 48 * MIB
_WARM_UP_TURNS = 2800
_MAX_BYTES_PER_TURN = 500


def find_problems(soak):
    """Returns every failed check, so that one long run reports all of its faults."""
    server, problems = soak.server, []

    @contextlib.contextmanager
    def collect_errors(subject):
        try:
            yield
        except Exception as error:
            problems.append(f"{subject}: {error}")

    marks = count_marks(server.directory / "work")
    with collect_errors("marks"):
        check_no_repeats(marks)
    for job in soak.jobs:
        with collect_errors(f"{job.id} ({job.plan})"):
            check_job(job, marks)
    for trace in soak.traces:
        with collect_errors(trace.trace_id):
            check_spans(trace)
    for check in check_no_extra_executions, check_idle, check_secrets, check_log:
        with collect_errors(check.__name__):
            check(soak)
    with collect_errors("store"):
        check_store(server)
    with collect_errors("memory"):
        check_memory(soak.memory)
    return problems


def check_job(job, marks):
    result, trace = job.user.result(job.trace_id), job.user.trace(job.trace_id)
    assert (result.execution_id, result.session_id) == (job.id, job.session_id), "traceId resolves to other ids"
    assert all(reported == result.terminal_evidence for reported in job.terminal_reports), "reported endings differ"
    assert get_answer(result) == job.answer, "stored answer differs from the reported one"
    assert (result.status, result.error and result.error.code) in _list_allowed_endings(job), (
        f"ended with {result.error}"
    )
    expected = job.plan.answer(job.earlier) if result.status == "completed" else None
    assert job.answer == expected, "answer differs from the plan"

    check_trace(job, trace)
    assert set(job.events) <= {event.seq for event in trace.events}, "a reported event is missing"
    assert set(MARK.findall(trace.model_dump_json())) <= {job.mark, *job.earlier}, "trace has another job's mark"
    resolved = [event.payload for event in trace.events if event.type == "approval.resolved"]
    decided = [item["requestId"] for item in resolved if item["decision"] == job.decision and item["decidedBy"]]
    assert all(decided.count(request) == 1 for request in job.decided), "a decision is not recorded once"

    statuses = _list_effect_statuses(job, trace)
    assert result.status != "completed" or len(statuses) == job.plan.effects, "completed with missing steps"
    final_status = "rejected" if job.decision == "rejected" else "success"
    assert set(statuses) <= {final_status, "unknown", "unstarted", *["canceled"] * job.canceled}, (
        f"step statuses are {statuses}"
    )
    check_effects(job, statuses, result.agent_run.attempt, marks)
    started_count = 0 if job.decision == "rejected" else job.plan.effects if job.canceled else len(statuses)
    assert not any(f"{job.mark}.{number}" in marks for number in range(started_count, 4)), (
        "a side effect was not allowed"
    )
    if result.archive_ref:
        archive = job.user.archive(result.archive_ref)
        calls = [event for event in trace.events if event.type == "tool.called"]
        assert (archive["terminal_status"], archive["tool_call_count"]) == (result.status, len(calls)), (
            "archive differs from trace"
        )
    assert result.archive_ref or not job.session_id, "turn has no archive"


def _list_allowed_endings(job):
    if job.decision == "rejected" and not job.session_id:
        expected = "failed", "approval_rejected"
    else:
        expected = ("failed", "provider_unavailable") if job.plan.variant == "down" else ("completed", None)
    return [expected, ("canceled", "canceled")] if job.canceled else [expected]


def _list_effect_statuses(job, trace):
    if job.session_id:
        ended = {
            event.payload["key"]: _get_status(event)
            for event in trace.events
            if event.type == "tool.finished" and event.payload["name"] == "shell"
        }
        assert len(get_call_statuses(trace)) <= len(ended) + (job.plan.variant == "write"), "a call has two results"
        return [status for _, status in sorted(ended.items())]
    steps = sorted(
        (event.node_id, _get_status(event))
        for event in trace.events
        if event.type == "node.ended" and event.node_id.endswith(".step")
    )
    return [{"completed": "success", "outcome_unknown": "unknown"}.get(status, status) for _, status in steps]


def _get_status(event):
    """Returns "unstarted" if a full disk interrupted the sandbox's setup, so that the command never ran."""
    if os.strerror(errno.EFBIG) in json.dumps(event.payload):
        return "unstarted"
    if event.payload["status"] == "canceled":
        # A node that is canceled after its side effect started has the code outcome_unknown, even in a first attempt.
        return "canceled"
    return event.payload.get("errorCode") or event.payload["status"]


def check_spans(trace):
    assert trace.user.result(trace.trace_id, wait=30).status == "completed", "trace did not complete"
    names = [event.payload["name"] for event in trace.user.trace(trace.trace_id).events if event.type == "span"]
    assert sorted(names) == sorted(trace.names), "stored spans differ from acknowledged spans"


def check_no_extra_executions(soak):
    reported = sorted((item.user.name, item.trace_id) for item in [*soak.jobs, *soak.traces])
    assert sorted(soak.server.run_sql("SELECT owner, trace_id FROM commands")) == reported, (
        "executions differ from submissions"
    )


def check_idle(soak):
    assert not find_processes_named(ENDLESS_COMMAND), "a command is still running"
    assert not soak.server.admin.executions("active").items, "an execution is still active"


def check_secrets(soak):
    stored = soak.server.read_stored_bytes()
    if soak.server.store_url:
        rows = (row for name in metadata.tables for row in soak.server.run_sql(f"SELECT * FROM {name}"))
        stored += b"\0".join(cell if isinstance(cell, bytes) else str(cell).encode() for row in rows for cell in row)
    secrets = {item.name: item.secret for item in PLANTED_SECRETS} | {"provider": PROVIDER_KEY}
    secrets |= {job.user.name: job.user.key for job in soak.jobs}
    leaked = [name for name, secret in secrets.items() if secret.encode() in stored]
    assert not leaked, f"secrets were stored: {leaked}"


def check_log(soak):
    """Checks that the log has no traceback: the server must handle every injected fault."""
    assert (count := soak.server.log.count("Traceback")) == 0, f"the log has {count} tracebacks"


def check_memory(readings):
    """Checks for a leak. The median rate ignores a single increase, such as a late import."""
    (first_turn, first), (_, last) = readings[0], readings[-1]
    assert last - first <= _MAX_CACHE_BYTES, f"memory grew from {first / MIB:.1f} to {last / MIB:.1f} MiB"
    steady = {turns: size for turns, size in readings if turns >= first_turn + _WARM_UP_TURNS}
    rates = [(steady[end] - steady[start]) / (end - start) for start, end in itertools.pairwise(steady)]
    # A short run ends before the caches are full.
    if len(rates) >= 5:
        assert (rate := statistics.median(rates)) <= _MAX_BYTES_PER_TURN, f"memory grew by {rate:.0f} bytes per turn"
