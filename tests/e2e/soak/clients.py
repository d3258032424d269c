"""Clients that submit a seeded mix of work and record every response."""

import itertools
import random
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from tests.e2e.soak.work import Plan, build_workflow
from tests.ingest.otlp.builders import build_json_request, make_span
from tests.support.invariants import TrackedExecution, get_answer
from tests.support.secrets import PLANTED_SECRETS
from tests.support.server import User, wait_until
from wakeline.client import ApiError

_VARIANT_WEIGHTS = {
    "none": 70,
    "slow": 8,
    "together": 4,
    "write": 4,
    "500": 2,
    "429": 2,
    "cut": 1,
    "reset": 1,
    "down": 2,
}


@dataclass(kw_only=True)
class SubmittedJob(TrackedExecution):
    """A turn or a workflow. `decision` answers its approvals; `terminal_reports` has each reported ending."""

    user: User
    trace_id: str
    plan: Plan
    session_id: str | None
    earlier: list[str]
    decision: str | None
    canceled: bool = False
    decided: set[str] = field(default_factory=set)
    terminal_reports: list[Any] = field(default_factory=list)
    answer: str | None = None
    events: list[Any] = field(default_factory=list)


@dataclass
class SentTrace:
    """A trace whose spans were all acknowledged."""

    user: User
    trace_id: str
    names: list[str]


class SoakClient:
    """Submits work until `stopping` is set. Clients of different users deliberately use the same traceIds."""

    def __init__(self, number, user, prefix, seed, stopping):
        self.jobs, self.traces = [], []
        self.turns = self.resends = 0
        self._user = user
        self._stopping = stopping
        self._random = random.Random(f"{seed}/{number}")
        self._names = ((f"mark-{number}-{count}", f"{prefix}-{count}") for count in itertools.count())

    def run(self):
        while not self._stopping.is_set():
            self._random.choices([self._run_session, self._run_workflow, self._send_spans], [6, 1.5, 2])[0]()

    def _run_session(self):
        needs_approval = self._random.random() < 0.2
        session = self._retry(self._user.create_session, "always_ask" if needs_approval else "test")
        earlier = []
        for _ in range(self._random.randint(1, 6)):
            queued = []
            for _ in range(self._random.choice([1, 1, 1, 2])):
                queued.append(self._send_turn(session, [*earlier], needs_approval))
                earlier.append(queued[-1].mark)
            # Cancel the later turn first, so that it may still be queued.
            for job in reversed(queued):
                self._maybe_cancel(job)
            for job in queued:
                self._wait_for_result(job)
                self.turns += 1

    def _send_turn(self, session, earlier, needs_approval):
        mark, trace_id = next(self._names)
        plan = self._make_plan(mark, self._random.choices([0, 1, 2], [75, 18, 7])[0])
        if self._random.random() < 0.01:
            plan = Plan(mark, 1, "linger", plan.secret)
        send = partial(self._user.send, session, plan.prompt, trace_id=trace_id)
        return self._submit(send, plan, needs_approval, session_id=session.session_id, earlier=earlier)

    def _run_workflow(self):
        mark, trace_id = next(self._names)
        plan, gated = self._make_plan(mark, self._random.randint(1, 3)), self._random.random() < 0.3
        run = partial(self._user.run, build_workflow(plan, gated), trace_id=trace_id)
        job = self._submit(run, plan, gated, session_id=None, earlier=[])
        self._maybe_cancel(job)
        self._wait_for_result(job)

    def _send_spans(self):
        """Sends a trace in two batches that may overlap, with the root in the second."""
        mark, trace_id = next(self._names)[0], self._random.randbytes(16).hex()
        spans = [
            make_span(
                trace_id,
                number,
                parent=None if number == 1 else 1,
                name=f"{mark}.{number}",
                attributes={"input.value": self._random.choice(PLANTED_SECRETS).text},
            )
            for number in range(self._random.randint(2, 30), 0, -1)
        ]
        split = self._random.randrange(1, len(spans))
        for batch in spans[:split], spans[self._random.randint(0, split) :]:
            response = self._retry(self._user.import_spans, msgspec.json.encode(build_json_request(batch)), final=False)
            assert not response.rejection_message
        self.traces.append(SentTrace(self._user, trace_id, [item["name"] for item in spans]))

    def _make_plan(self, mark, effects):
        [variant] = self._random.choices(list(_VARIANT_WEIGHTS), list(_VARIANT_WEIGHTS.values()))
        return Plan(mark, effects, variant, self._random.randrange(len(PLANTED_SECRETS)))

    def _submit(self, submit, plan, needs_approval, **fields):
        accepted = self._retry(submit)
        decision = self._random.choice(["approved", "approved", "rejected"]) if needs_approval else None
        fields |= {"user": self._user, "trace_id": accepted.trace_id, "plan": plan, "decision": decision}
        job = SubmittedJob(plan.mark, accepted.execution_id, **fields)
        self.jobs.append(job)
        if self._random.random() < 0.15:
            time.sleep(self._random.uniform(0, 0.05))
            assert self._retry(submit).execution_id == job.id, f"{job.mark}: a resend made another execution"
            self.resends += 1
        return job

    def _maybe_cancel(self, job):
        is_endless = job.plan.variant == "linger"
        if self._random.random() < 0.05 or is_endless:
            time.sleep(self._random.uniform(0, 1 if is_endless else 0.2))
            job.canceled = True
            if result := self._retry(self._user.cancel, job.id, allow_conflict=True):
                job.terminal_reports += filter(None, [result.terminal_evidence])

    def _wait_for_result(self, job):
        if self._random.random() < 0.25 and not job.decision:
            job.follow(self._user)
        result = wait_until(lambda: self._poll(job), 120)
        job.terminal_reports.append(result.terminal_evidence)
        job.answer = get_answer(result)
        job.events = [event.seq for event in result.runner_trace.events]

    def _poll(self, job):
        result = self._retry(self._user.result, job.trace_id, wait=0.1 if job.decision else 30)
        for request in result.approvals:
            assert request.request_id not in job.decided, f"{job.mark}: a decision was lost"
            if self._retry(self._user.decide, job.id, request.request_id, job.decision, allow_conflict=True):
                job.decided.add(request.request_id)
        return result.terminal_evidence and result

    def _retry(self, request, *arguments, allow_conflict=False, **options):
        """Retries `request` while the server is down or returns 503. With `allow_conflict`, a 409 returns None."""
        responses = []

        def attempt():
            try:
                responses.append(request(*arguments, **options))
            except ApiError as error:
                if error.status == 409 and allow_conflict:
                    return True
                if error.status not in (0, 503):
                    raise
                time.sleep(0.1)
            return responses

        wait_until(attempt, 120)
        return responses[0] if responses else None
