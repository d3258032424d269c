"""A reference cycle keeps prompts and outputs in memory until a full garbage collection."""

import json
import re
import signal
import sys

import pytest

from tests.e2e.soak import garbage
from tests.sessions.test_workspace_changes import run_git
from tests.support.model import call, say
from tests.support.server import format_profile, format_table, make_unique_text, wait_until
from tests.workflows.support import make_agent, make_loop, make_set, make_shell, make_workflow, run_workflow

pytestmark = pytest.mark.standalone


def collect_garbage_report(server):
    def list_reports():
        return re.findall(r"garbage: (.*)\n", server.log)

    previous_count = len(list_reports())
    server.process.send_signal(signal.SIGUSR1)
    return json.loads(wait_until(lambda: list_reports()[previous_count:])[0])


def test_completed_work_leaves_no_reference_cycles(serve, model, tmp_path):
    run_git(tmp_path, "init", "-q")
    server = serve(
        format_profile("test", model, approval="never"),
        format_table("workspaces.default", path=tmp_path, members=["ana"], approval="never"),
        program=[sys.executable, "-P", garbage.__file__],
    )
    steps = call("shell", {"command": "date >> log"}), call("read_file", {"path": "log"}), say("ok")
    model.on(prompt := make_unique_text(), *steps)
    body = {
        "one": make_set("{{ item }}"),
        "other": make_shell("true"),
        "last": make_agent(prompt, needs=["one", "other"]),
    }
    definition = make_workflow({"each": make_loop(body, count=3, concurrency=2)})

    def run_workload():
        turn, execution = server.ana.run_turn(prompt), run_workflow(server.ana, definition)
        assert (turn.status, execution.status) == ("completed", "completed")
        assert server.ana.trace(turn.trace_id).rows

    # The first run imports modules and creates classes, which leaves cycles.
    run_workload()
    collect_garbage_report(server)
    run_workload()

    assert collect_garbage_report(server) == []
