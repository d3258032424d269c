"""The trace of a canceled shell command."""

import pytest

from tests.support.model import call, calls
from tests.support.server import find_processes_named, make_unique_text, wait_until
from tests.workflows.support import make_workflow


@pytest.mark.parametrize("kind", ["turn", "agent", "shell"])
def test_canceled_command_keeps_duration_and_output(ana, model, kind):
    marker = make_unique_text("slow")
    command = f"echo $((6 * 7))nd line; sleep 0.3; (exec -a {marker[:4]}''{marker[4:]} sleep 600)"
    model.on(prompt := make_unique_text(), calls(call("shell", {"command": command})))
    if kind == "turn":
        trace_id = ana.start(prompt, ana.create_session("test"))
    else:
        fields = {"run": command} if kind == "shell" else {"profile": "test", "prompt": prompt}
        trace_id = ana.run(make_workflow({"work": {"type": kind, **fields}})).trace_id
    wait_until(lambda: find_processes_named(marker))
    ana.cancel(trace_id)
    ana.wait(trace_id)

    rows = ana.trace(trace_id).rows
    [row] = [row for row in rows if row.kind == ("node" if kind == "shell" else "tool")]
    assert row.duration_ms >= 300
    assert any("42nd line" in (other.body or "") for other in rows)
