"""A continuous load of turns and workflows. Each has a subscriber, and each side effect appends a line to one file."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.invariants import TrackedExecution
from tests.support.model import call, say
from tests.support.server import find_processes_named, make_unique_text, wait_until
from tests.workflows.support import make_agent, make_loop, make_shell, make_workflow

# Appears in every prompt, answer, command and input, and must never reach Temporal or a log.
CANARY = "confidential"
STEPS = 2


def respond(request):
    mark = request.prompt.split()[-1]
    if request.prompt.startswith("Work") and request.step < STEPS:
        return call("shell", {"command": f"echo {mark}.{request.step} >> marks; sleep 0.2"})
    if request.prompt.startswith("Linger") and request.step == 0:
        wait = f"until test -e {mark}.go; do sleep 0.2; done"
        return call("shell", {"command": f"echo {mark}.0 >> marks; exec -a {mark} bash -c '{wait}'"})
    return say(format_answer(mark), chunk=8, pause=0.02)


def format_answer(mark):
    return f"All is done for {mark}."


BATCH = make_workflow(
    {
        "each": make_loop(
            {"step": make_shell('echo "$M" >> marks; sleep 0.2', env={"M": "{{ inputs.mark }}.{{ index }}"})},
            count=STEPS,
            on_error="continue",
        ),
        "tell": make_agent("Report on {{ inputs.mark }}", needs=["each"]),
    },
    {"answer": "{{ nodes.tell.text }}"},
    mark="",
)


class LoadGenerator:
    def __init__(self, user, directory):
        self.jobs = []
        self.ended = []
        self._user = user
        self._directory = directory
        self._stopping = threading.Event()
        self._pool = ThreadPoolExecutor(8)
        self._futures = []

    def __enter__(self):
        sessions = [self._user.create_session("test") for _ in range(2)]
        self._futures += [self._pool.submit(self._repeat, session) for session in (*sessions, None)]
        return self

    def __exit__(self, failure, *_):
        self._stopping.set()
        self._pool.shutdown(wait=not failure)
        if not failure:
            self._raise_worker_errors()

    def advance(self, count=3):
        """Waits until `count` more executions have ended."""
        expected_count = len(self.ended) + count
        wait_until(lambda: self._raise_worker_errors() or len(self.ended) >= expected_count, 60)

    @contextlib.contextmanager
    def run_long_turn(self):
        """Yields a turn whose side effect has started and cannot finish until the block exits."""
        job = self._submit("Linger", self._user.create_session("test"))
        self._futures.append(self._pool.submit(self._follow, job))
        try:
            wait_until(lambda: find_processes_named(job.mark))
            yield job
        finally:
            (self._directory / f"{job.mark}.go").touch()

    def _repeat(self, session):
        while not self._stopping.is_set():
            self._follow(self._submit("Work", session))

    def _submit(self, instruction, session):
        mark = make_unique_text(CANARY)
        accepted = (
            self._user.send(session, f"{instruction} on {mark}") if session else self._user.run(BATCH, {"mark": mark})
        )
        self.jobs.append(job := TrackedExecution(mark, accepted.execution_id))
        return job

    def _follow(self, job):
        job.follow(self._user)
        self.ended.append(job)

    def _raise_worker_errors(self):
        for future in self._futures:
            if future.done():
                future.result()
