"""Runs a program on a pseudo-terminal."""

import contextlib
import os
import select
import signal
import subprocess

CTRL_C, CTRL_D, PROMPT = "\x03", "\x04", "\u203a "


class Terminal:
    """The controlling side of a program's pseudo-terminal."""

    def __init__(self, fd, process):
        self.process = process
        self._fd = fd
        self._unread = b""

    def type(self, text):
        os.write(self._fd, text.encode())

    def expect(self, text):
        """Waits until the program prints `text`, and returns the output that preceded it."""
        while text.encode() not in self._unread:
            assert select.select([self._fd], [], [], 30)[0], self._unread
            self._unread += os.read(self._fd, 4096)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()


@contextlib.contextmanager
def run_in_terminal(argv, env, cwd=None):
    controller_fd, terminal_fd = os.openpty()
    # setsid makes it the controlling terminal, so that Ctrl-C becomes a signal. A background job would ignore that.
    argv = ["env", "--default-signal=INT", "setsid", "--ctty", *argv]
    env = env | {"TERM": "xterm", "LANG": "C.UTF-8"}
    with subprocess.Popen(argv, env=env, cwd=cwd, stdin=terminal_fd, stdout=terminal_fd, stderr=terminal_fd) as process:
        try:
            yield Terminal(controller_fd, process)
        finally:
            process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            os.close(controller_fd)
            os.close(terminal_fd)
