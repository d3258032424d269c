import asyncio

import pytest

from tests.tools.conftest import harness, sandbox_mode, wait_until_async  # noqa: F401
from tests.workflows.support import get_failure
from wakeline.core.errors import ExecutionFailed
from wakeline.workflows.nodes.shell import run_shell

# ruff: noqa: F811


def run_command(harness, run, stdin=None, **env):
    return run_shell({"run": run, "env": env, "stdin": stdin}, harness.workspace, lambda _: None)


def run_script(harness, script):
    return harness.run(run_command(harness, script))


def test_inputs_stay_text_and_output_is_complete(harness, sandbox_mode):
    text = "é\r\n" * 500_000
    output = harness.run(run_command(harness, 'cat; printf %s "$ITEM" >&2', text, ITEM="$(touch x)"))
    assert output == {"stdout": text, "stderr": "$(touch x)", "exit_code": 0}
    assert not (harness.root / "x").exists()


def test_command_failure_reports_cause(harness):
    failure = get_failure(harness, run_command(harness, "echo why >&2; exit 3"))
    assert failure == "shell_failed: The command ended with exit code 3.\nwhy"
    assert get_failure(harness, run_command(harness, "yes")).startswith("output_too_large")
    assert "not UTF-8" in get_failure(harness, run_command(harness, r"printf '\xff'"))
    assert "as stdin" in get_failure(harness, run_command(harness, "true", ITEM="x" * 200_000))
    assert "NUL" in get_failure(harness, run_command(harness, "true", ITEM="\0"))
    assert harness.list_processes() == []


def test_cancel_kills_process_tree(harness):
    async def cancel():
        task = asyncio.create_task(run_command(harness, "sleep 600 & touch started; wait"))
        await wait_until_async((harness.root / "started").exists)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert harness.run(cancel())
    assert harness.list_processes() == []


@pytest.mark.parametrize(
    "script",
    [
        "cp missing x",
        "cat missing | wc -l",
        "cat missing | head -1",
        "count=$(cat missing | wc -l)",
        "yes | head -1; cp missing x",
        "yes | head -1; (cp missing x; true)",
        "yes | head -1; { cp missing x; true; } | cat",
        "first() { yes | head -1; }; first; cp missing x",
        "first() { yes | head -1; cp missing x; true; }; first",
        "sh -c 'echo missing >&2; exit 141'",
    ],
)
def test_script_stops_at_first_failure(harness, script):
    with pytest.raises(ExecutionFailed, match="missing"):
        run_script(harness, f"{script}\ntouch continued")
    assert not (harness.root / "continued").exists()


@pytest.mark.parametrize(
    "script",
    [
        "yes | head -1",
        "yes | cat | head -1; true",
        "line=$(yes | head -1); echo $line",
        "(yes | head -1)",
        "yes | head -0; (yes | head -1)",
        "yes | head -0; set +e; cp missing x; echo y",
        "first() { yes | head -1; }; first",
        "set -euo pipefail; yes | head -1; [ $# = 0 ]",
        "trap 'echo y' EXIT; yes | head -1 > /dev/null",
        "cp missing x || echo y",
        "set +e; cp missing x; echo y",
    ],
)
def test_sigpipe_and_handled_failures_are_ignored(harness, script):
    assert run_script(harness, script)["stdout"] == "y\n"


def test_errors_report_script_line(harness):
    with pytest.raises(ExecutionFailed, match="line 2: missing: command not found"):
        run_script(harness, "true\nmissing")


def test_exceeded_limit_is_named(harness):
    harness.configure_workspace(process_limit=2)
    with pytest.raises(ExecutionFailed, match="process_limit=2"):
        run_script(harness, "sleep 30 & sleep 30 & wait")
