"""Invariants that must hold after any fault. The cluster tests and the soak test share them."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field

from websockets import WebSocketException

from tests.support.server import wait_until
from tests.support.websocket import TERMINAL_FRAME_TYPES, get_seqs, open_socket


@dataclass
class TrackedExecution:
    """An acknowledged execution. `seen` has the seqs that its subscriber received.

    Its side effect N appends the line `{mark}.N` to the file `marks`.
    """

    mark: str
    id: str
    seen: list[int] = field(default_factory=list)

    def follow(self, user):
        """Subscribes until the execution has ended, and again whenever the connection is lost."""
        wait_until(lambda: self._subscribe(user), 120)

    def _subscribe(self, user):
        with contextlib.suppress(WebSocketException, OSError), open_socket(user) as socket:
            socket.subscribe(self.id, afterSeq=self.seen[-1] if self.seen else 0)
            while (frame := socket.receive_frame())["type"] != "ERROR":
                self.seen += get_seqs([frame])
                if frame["type"] in TERMINAL_FRAME_TYPES:
                    return True
            assert frame["status"] == 503, frame
        return False


def count_marks(directory):
    return Counter((directory / "marks").read_text().split())


def check_no_repeats(marks):
    repeated = [mark for mark, count in marks.items() if count > 1]
    assert not repeated, f"side effects were repeated: {repeated}"


def get_answer(result):
    return result.reply.content if result.reply else result.outputs and result.outputs["answer"]


def get_call_statuses(trace):
    return [event.payload["status"] for event in trace.events if event.type == "tool.finished"]


def check_trace(job, trace):
    assert not job.seen or job.seen == [event.seq for event in trace.events], "subscriber's seqs differ"
    assert [row.kind for row in trace.rows].count("terminal") == 1, "expected exactly one terminal row"


def check_effects(job, statuses, attempt, marks):
    """Checks that `marks` agrees with `statuses`, the recorded statuses of the job's side effects in order."""
    assert attempt > 1 or "unknown" not in statuses, "an outcome is unknown in the first attempt"
    for index, status in enumerate(statuses):
        if status not in ("unknown", "canceled"):
            occurred = f"{job.mark}.{index}" in marks
            assert occurred == (status == "success"), f"side effect {index} disagrees with its status, {status}"


def check_store(server):
    """Checks the store's integrity. All executions must have ended."""
    without_one_result = (
        "SELECT id FROM commands WHERE (SELECT count(*) FROM results WHERE command_id = commands.id) != 1"
    )
    assert not server.run_sql(without_one_result), "an execution does not have one result"
    gaps = "SELECT run_id FROM events GROUP BY run_id HAVING min(seq) != 1 OR max(seq) != count(*)"
    assert not server.run_sql(gaps), "a run's seqs have a gap"
    wait_until(lambda: not server.run_sql("SELECT ref FROM archives WHERE state != 'stored'"))
    assert "All is in order" in server.run_cli("verify", *server.store_options).stdout
