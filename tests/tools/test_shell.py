import asyncio
import dataclasses
import socket
import subprocess
import sys
import tracemalloc

import psutil
import pytest

from tests.tools.conftest import wait_until_async
from wakeline.core.errors import ExecutionBlocked
from wakeline.core.limits import MIB
from wakeline.tools.sandbox import bubblewrap
from wakeline.tools.sandbox.process import start_process

# One child in a session of its own, and one orphaned by a double fork.
DETACHED_CHILDREN = "setsid sleep 600 & (setsid sleep 600 &); touch started; sleep 600"

SERVER_SCRIPT = """
import pathlib, sys, uvloop
from wakeline.config import Workspace
from wakeline.tools.base import ExecutionWorkspace
from wakeline.tools.builtin.shell import ShellArguments, run_shell
root = pathlib.Path(sys.argv[1])
workspace = ExecutionWorkspace(root, Workspace(path=root, sandbox=sys.argv[2]), (), {})
uvloop.run(run_shell(workspace, ShellArguments(sys.argv[3])))
"""


def test_output_and_exit_code(harness, sandbox_mode):
    assert harness.load_tools()["shell"].effect == {"auto": "command", "none": "unsandboxed"}[sandbox_mode]
    assert harness.run(harness.toolkit.is_sandboxed(harness.workspace)) == (sandbox_mode == "auto")
    assert harness.get_output("shell", command="pwd; cat; yes | head -1") == f"{harness.root}\ny\n"
    assert harness.get_error("shell", command="echo a; printf b > /dev/stderr; exit 3") == "a\nb\nExit code 3."
    assert "NUL" in harness.get_error("shell", command="echo \0")
    assert "128 KiB" in harness.get_error("shell", command="#" * 200_000)


def test_environment_is_minimal_and_not_in_argv(harness, sandbox_mode, monkeypatch):
    monkeypatch.setenv("PROVIDER_KEY", "dummy")
    monkeypatch.setenv("PASSED", "passed-value")
    harness.configure_workspace(sandbox=sandbox_mode, pass_env=["PASSED"])
    harness.workspace = dataclasses.replace(harness.workspace, env={"ATTEMPT": "attempt-value"})
    output = harness.get_output("shell", command="echo $PASSED $ATTEMPT ${PROVIDER_KEY-unset}")
    assert output.split() == ["passed-value", "attempt-value", "unset"]

    async def list_command_lines():
        async with start_process(harness.workspace, ["sh", "-c", DETACHED_CHILDREN], env=harness.workspace.env):
            await wait_until_async((harness.root / "started").exists)
            return str([process.info for process in psutil.process_iter(["cmdline"])])

    lines = harness.run(list_command_lines())
    assert "reaper.py" in lines
    assert "passed-value" not in lines
    assert "attempt-value" not in lines


def test_stdin_and_separate_streams(harness, sandbox_mode):
    async def communicate():
        async with start_process(
            harness.workspace, ["sh", "-c", "wc -c; echo $A >&2; exit 4"], env={"A": "b"}
        ) as process:
            await process.stdin.write(b"x" * MIB)
            process.stdin.close()
            streams = [b"".join([chunk async for chunk in pipe]) for pipe in (process.stdout, process.stderr)]
            return *streams, await process.wait()

    assert harness.run(communicate()) == (b"1048576\n", b"b\n", 4)


def test_background_child_is_killed_on_exit(harness, sandbox_mode):
    assert harness.get_output("shell", command="(setsid sleep 600 &); echo done") == "done\n"
    assert harness.list_processes() == []


def test_timeout_kills_process_tree(harness, sandbox_mode):
    assert "Stopped after 0.3s" in harness.get_error("shell", command=DETACHED_CHILDREN, timeout=0.3)
    assert harness.list_processes() == []


def test_cancel_waits_for_process_tree(harness, sandbox_mode):
    processes = harness.cancel_once_started("shell", command=DETACHED_CHILDREN)
    assert len(processes) >= 4
    assert not any(process.is_running() for process in processes)


def test_server_crash_kills_process_tree(harness, sandbox_mode):
    with subprocess.Popen(
        [sys.executable, "-c", SERVER_SCRIPT, harness.root, sandbox_mode, DETACHED_CHILDREN]
    ) as server:
        try:
            harness.run(wait_until_async((harness.root / "started").exists))
            assert len(harness.list_processes()) >= 4
        finally:
            server.kill()
    harness.run(wait_until_async(lambda: not harness.list_processes()))


def test_huge_output_is_truncated_in_bounded_memory(harness):
    tracemalloc.start()
    truncated = harness.get_error("shell", command="echo first; head -c 200M /dev/zero; echo last; exit 1")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert truncated.head.startswith("first\n")
    assert truncated.tail.endswith("last\nExit code 1.")
    assert truncated.size > 200 * MIB
    assert peak < 5 * MIB


def test_sandbox_exposes_only_granted_paths(harness, outside_directory):
    assert "No such file" in harness.get_error("shell", command=f"cat {outside_directory}/note")
    harness.get_output(
        "shell", command="! test -e /etc/shadow && ! test -w /usr && ! test -w /proc/sys/kernel/hostname"
    )
    harness.configure_workspace(read_paths=[outside_directory])
    assert harness.get_output("shell", command=f"cat {outside_directory}/note") == "outside text"
    assert "Read-only" in harness.get_error("shell", command=f"touch {outside_directory}/new")


def test_network_is_off_unless_allowed(harness):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = f": < /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        assert "refused" in harness.get_error("shell", command=command)
        harness.configure_workspace(network=True)
        harness.get_output("shell", command=command)


def test_hidden_files_cannot_be_read_or_changed(harness):
    assert harness.get_output("shell", command="cat wakeline.toml; ls -A var/lib/data") == ""
    for command in (
        *("echo x > wakeline.toml", "rm wakeline.toml", "mv wakeline.toml a", "touch a; mv a wakeline.toml"),
        *("touch var/lib/data/new", "mv var/lib/data b", "mv var/lib b", "mv var b", "umount wakeline.toml"),
    ):
        harness.get_error("shell", command=command)
    harness.get_output("shell", command="touch var/lib/mine")
    assert harness.config_file.read_text() == "hidden config"
    assert [file.name for file in harness.data_dir.iterdir()] == ["key"]


def test_private_root_works_inside_read_path(harness):
    """The read path contains the data dir, which stays hidden except for the private root."""
    harness.use_private_root(read_paths=[harness.root, harness.data_dir / "key"])
    assert (
        harness.get_output("shell", command=f"echo mine > a; cat {harness.config_file}; ls {harness.data_dir}")
        == "sessions\n"
    )
    assert (harness.root / "a").read_text() == "mine\n"


def test_development_tools_work_in_sandbox(harness):
    (harness.root / "Makefile").write_text(
        "all:\n\tpython3 -c 'import ssl, multiprocessing; multiprocessing.Lock()'\n\tnode -e 'os.userInfo()'\n"
    )
    command = "make >/dev/null && git init -q && git add -A && git commit -qm one && git ls-files | awk 1"
    assert harness.get_output("shell", command=command) == "Makefile\n"


def clear_sandbox_caches():
    bubblewrap.probe_sandbox.cache_clear()
    bubblewrap.find_bwrap.cache_clear()


def test_nothing_runs_if_sandbox_is_unavailable(harness, monkeypatch, request):
    request.addfinalizer(clear_sandbox_caches)
    clear_sandbox_caches()
    monkeypatch.setenv("PATH", str(harness.root))
    assert "apt install bubblewrap" in harness.get_error("shell", command="touch ran")
    assert not (harness.root / "ran").exists()
    assert not harness.run(harness.toolkit.is_sandboxed(harness.workspace))
    harness.configure_mcp(files={"command": ["/bin/cat"]})
    with pytest.raises(ExecutionBlocked) as raised:
        harness.load_tools()
    assert raised.value.code == "sandbox_unavailable"


def test_sandbox_error_gives_apparmor_command(harness, outside_directory, monkeypatch, request):
    (bwrap := outside_directory / "bwrap").write_text(
        "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1"
    )
    bwrap.chmod(0o755)
    request.addfinalizer(clear_sandbox_caches)
    clear_sandbox_caches()
    monkeypatch.setenv("PATH", str(outside_directory))
    message = harness.get_error("shell", command="true")
    assert "uid map: Permission denied" in message
    assert f"{bubblewrap.APPARMOR_PROFILE} /etc/apparmor.d/wakeline-bwrap && sudo apparmor_parser -r" in message
    assert f"does not apply to {bwrap}" in message
    assert "  userns,\n" in bubblewrap.APPARMOR_PROFILE.read_text()


def test_concurrent_starts_yield_to_event_loop(harness):
    shell, server_process = harness.load_tools()["shell"], psutil.Process()
    bubblewrap.probe_sandbox.cache_clear()

    async def collect_process_counts():
        calls, process_counts = [asyncio.create_task(shell.run({"command": "sleep 600"})) for _ in range(5)], {0}
        while max(process_counts) < len(calls):
            await asyncio.sleep(0)
            process_counts.add(len(set(server_process.children()) & set(harness.list_processes())))
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        return process_counts

    assert harness.run(collect_process_counts()) == {0, 1, 2, 3, 4, 5}
