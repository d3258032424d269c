"""Each command is bounded by itself, so a limit that fails to apply cannot harm the machine."""

import pytest

from wakeline.tools.sandbox.monitor import format_size

ALLOCATE = "python3 -c 'import time; data = b\"x\" * ({mib} << 20); time.sleep({seconds})'"
SHARED_BY_FORKS = """python3 -c '
import os, time
data = b"x" * (40 << 20)
os.fork(), os.fork()
time.sleep(0.4)'"""
NODE_GARBAGE = "let latest; for (let i = 0; i < 600; i++) latest = new Array(1 << 17).fill(i); console.log(latest[0])"
JAVA_GARBAGE = """class Main {
    static byte[] latest;
    public static void main(String[] arguments) throws Exception {
        for (int i = 0; i < 10_000; i++) latest = new byte[100_000];
        Thread.sleep(300);
        System.out.println("done");
    }
}"""


def test_memory_limit_covers_process_tree(harness, sandbox_mode):
    harness.configure_workspace(sandbox=sandbox_mode, memory_limit="64MiB")
    allocate = ALLOCATE.format(mib=40, seconds=30)
    output = harness.get_error("shell", command=f"echo before; (setsid {allocate} &); {allocate}")
    assert output == "before\n\nStopped: the command exceeded the workspace's memory_limit=64MiB.\nExit code 137."
    assert harness.list_processes() == []
    harness.get_output("shell", command=ALLOCATE.format(mib=40, seconds=0.3))


def test_pages_shared_by_forks_count_once(harness):
    harness.configure_workspace(memory_limit="64MiB")
    harness.get_output("shell", command=SHARED_BY_FORKS)


def test_process_limit(harness, sandbox_mode):
    harness.configure_workspace(sandbox=sandbox_mode, process_limit=5)
    harness.get_output("shell", command="for i in 1 2 3 4; do sleep 0.3 & done; wait")
    assert "process_limit=5" in harness.get_error("shell", command="for i in 1 2 3 4 5; do sleep 30 & done; wait")
    assert harness.list_processes() == []


@pytest.mark.parametrize(
    "command",
    [
        "head -c 9M /dev/zero > /tmp/a",
        "head -c 9M /dev/zero > ~/a 2>/dev/null || true",
        "head -c 9M /dev/zero > /dev/shm/a",
        "head -c 3M /dev/zero | tee /tmp/a > ~/a; sleep 30",
        "head -c 9M /dev/zero > /tmp/a; rm /tmp/a; exit 1",
        "cd /tmp; seq 5000 | xargs touch",
    ],
)
def test_tmp_limit(harness, command):
    harness.configure_workspace(tmp_limit="4MiB")
    assert "tmp_limit=4MiB" in harness.get_error("shell", command=command)


def test_tmp_limit_excludes_workspace_and_devices(harness):
    harness.configure_workspace(tmp_limit="4MiB")
    harness.get_output("shell", command="head -c 3M /dev/zero > /tmp/a && head -c 9M /dev/zero | tee a > /dev/null")
    assert "Read-only" in harness.get_error("shell", command="touch /dev/a")


def test_node_runs_within_low_limits(harness):
    harness.configure_workspace(memory_limit="256MiB", process_limit=4)
    assert harness.get_output("shell", command=f"node -e '{NODE_GARBAGE}'") == "599\n"


def test_jvm_runs_within_low_limits(harness):
    harness.configure_workspace(memory_limit="256MiB", process_limit=4)
    (harness.root / "Main.java").write_text(JAVA_GARBAGE)
    assert harness.get_output("shell", command="java Main.java").endswith("done\n")


def test_format_size():
    sizes = (2**32, 1536 * 2**20, 5 * 10**8, 2**20 + 1)
    assert list(map(format_size, sizes)) == ["4GiB", "1536MiB", "500MB", "1048577B"]
