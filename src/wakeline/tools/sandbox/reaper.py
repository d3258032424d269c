"""A standalone program that runs one command for the server, and kills all of its descendants afterwards.

Its only argument is the descriptor of a control socket, on which the server sends the command. When the command exits
or exceeds a resource limit, or the socket closes (which it does however the server dies), the reaper kills every
descendant, waits for them, and exits with the command's code. It imports little, and nothing of Wakeline, because every
command waits for it to start.
"""

# ruff: noqa: PTH110, PTH120, PTH123

import ctypes
import marshal
import os
import select
import signal
import sys
import time

# Importing `typing`, or the `wakeline` package, would delay every command.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from wakeline.tools.sandbox import monitor
else:
    sys.path.append(os.path.dirname(__file__))
    import monitor

IS_LINUX = sys.platform == "linux"
PR_SET_CHILD_SUBREAPER = 36
EXIT_CANNOT_RUN = 127
EXIT_KILLED = 128 + signal.SIGKILL
BUBBLEWRAP_PROCESS_COUNT = 2
SAMPLE_INTERVAL_SECONDS = 0.1
SETUP_TIMEOUT_SECONDS = 30


class LimitExceededError(Exception):
    """Raised when a resource limit is exceeded. The message is the limit's config key and value."""


def main(control_fd: int) -> int:
    os.set_inheritable(control_fd, False)
    with open(control_fd, "rb", closefd=False) as request:
        argv, env, limits, tmpfs_paths, marker_path = marshal.load(request)
    if IS_LINUX:
        # Orphans are reparented to this process instead of init, so neither setsid nor a double fork escapes.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    signal_reader, signal_writer = os.pipe()
    os.set_blocking(signal_writer, False)
    signal.set_wakeup_fd(signal_writer, warn_on_full_buffer=False)
    for signal_number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: None)
    # The socket keeps the descriptor number that it had in the server, which may be too high for select.
    poller = select.poll()
    poller.register(control_fd, select.POLLIN)
    poller.register(signal_reader, select.POLLIN)

    resources = monitor.ResourceMonitor(**limits, overhead_processes=BUBBLEWRAP_PROCESS_COUNT if marker_path else 0)
    child_pid = None
    try:
        try:
            if marker_path:
                child_pid = spawn_sandbox(argv, env, tmpfs_paths, marker_path, resources, poller)
            else:
                child_pid = spawn_process(argv, env)
            return wait_for_exit(child_pid, poller, control_fd, signal_reader, resources)
        finally:
            kill_descendants(child_pid)
            resources.close()
    except LimitExceededError as limit:
        report_limit(str(limit), control_fd)
        return EXIT_KILLED


def spawn_process(argv: list[str], env: dict[str, str]) -> int:
    if child_pid := os.fork():
        return child_pid
    try:
        os.setsid()
        # Python ignores these, and a program would inherit that.
        for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(signal_number, signal.SIG_DFL)
        raise_oom_score()
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        os.write(2, os.fsencode(f"{argv[0]}: {error.strerror}\n"))
    finally:
        os._exit(EXIT_CANNOT_RUN)


def raise_oom_score() -> None:
    """Makes the kernel kill this process, and not the server, if the machine runs out of memory between samples."""
    try:
        with open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"1000")
    except OSError:
        pass


def spawn_sandbox(
    argv: list[str],
    env: dict[str, str],
    tmpfs_paths: list[str],
    marker_path: str,
    resources: monitor.ResourceMonitor,
    poller: "select.poll",
) -> int:
    """Starts bubblewrap, and blocks its command until `resources` has opened `tmpfs_paths`.

    `marker_path` exists only inside the sandbox. Bubblewrap signals the end of its setup in no other way.
    """
    (info_reader, info_writer), (block_reader, block_writer) = os.pipe(), os.pipe()
    os.set_inheritable(info_writer, True)
    os.set_inheritable(block_reader, True)
    child_pid = spawn_process([argv[0], "--info-fd", str(info_writer), "--block-fd", str(block_reader), *argv[1:]], env)
    os.close(info_writer)
    os.close(block_reader)
    with open(info_reader, "rb") as info:
        init_pid = info.read().partition(b'"child-pid":')[2].partition(b",")[0].strip(b"} \n").decode()
    root, deadline = f"/proc/{init_pid}/root", time.monotonic() + SETUP_TIMEOUT_SECONDS
    while not os.path.exists(root + marker_path):
        if time.monotonic() > deadline:
            sys.exit(f"The sandbox did not start: {root} was not accessible within {SETUP_TIMEOUT_SECONDS}s.")
        if poller.poll(1):
            # The setup failed, or the server canceled the command. It stays blocked until it is killed.
            return child_pid
    for path in tmpfs_paths:
        resources.add_tmpfs(root + path)
    os.close(block_writer)
    return child_pid


def wait_for_exit(
    child_pid: int, poller: "select.poll", control_fd: int, signal_reader: int, resources: monitor.ResourceMonitor
) -> int:
    """Returns the exit code as a shell would give it. Raises `LimitExceededError`."""
    next_sample_time = time.monotonic() + SAMPLE_INTERVAL_SECONDS
    while True:
        ready = dict(poller.poll(max(next_sample_time - time.monotonic(), 0) * 1000 if IS_LINUX else None))
        if control_fd in ready or (signal_reader in ready and set(os.read(signal_reader, 4096)) != {signal.SIGCHLD}):
            return EXIT_KILLED
        while (exited := os.waitpid(-1, os.WNOHANG))[0]:
            if exited[0] == child_pid:
                if limit := resources.find_exceeded_tmp_limit():
                    raise LimitExceededError(limit)
                code = os.waitstatus_to_exitcode(exited[1])
                return code if code >= 0 else 128 - code
        if IS_LINUX and time.monotonic() >= next_sample_time:
            if limit := resources.find_exceeded_limit():
                raise LimitExceededError(limit)
            next_sample_time = time.monotonic() + SAMPLE_INTERVAL_SECONDS


def report_limit(limit: str, control_fd: int) -> None:
    """Writes to the command's stderr, which every caller quotes. A full pipe blocks only while the server reads it."""
    poller = select.poll()
    poller.register(control_fd, select.POLLIN)
    poller.register(2, select.POLLOUT)
    if dict(poller.poll()).get(2) == select.POLLOUT:
        os.write(2, f"\nStopped: the command exceeded the workspace's {limit}.\n".encode())


def kill_descendants(child_pid: int | None) -> None:
    if child_pid:
        kill_process(-child_pid)
    while killed_pids := [pid for pid in list_children() if kill_process(pid)]:
        for pid in killed_pids:
            os.waitpid(pid, 0)


def kill_process(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def list_children() -> list[int]:
    return [pid for pid in monitor.list_pids() if monitor.read_parent_pid(pid) == os.getpid()] if IS_LINUX else []


if __name__ == "__main__":
    os._exit(main(int(sys.argv[1])))
