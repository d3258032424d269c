"""A child process that can be stopped, killed, frozen and restarted, and port reservation."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

_TIMEOUT_SECONDS = 90
_reservations: list[socket.socket] = []


def reserve_port() -> int:
    """Returns a free port, and keeps it bound so that Linux assigns it to no other socket.

    With SO_REUSEADDR, a program that is given the port can still listen on it.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    _reservations.append(reservation)
    return int(reservation.getsockname()[1])


class Process:
    """Runs `command` in `directory` and logs to NAME.log there. It is ready once it has logged `ready_message`."""

    ready_message = ""
    stop_signal = signal.SIGTERM
    user: str | None = None

    def __init__(self, name: str, directory: Path, command: Sequence[object], env: Mapping[str, str]) -> None:
        self.name = name
        self.directory = directory
        self.env = env
        self._is_responsive = False
        self._command = [str(part) for part in command]
        self._log_file = directory / f"{name}.log"
        self._log_file.touch()
        self._log_offset = 0
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def log(self) -> str:
        return self._log_file.read_text(errors="replace")

    @property
    def pid(self) -> int:
        assert self._child, f"{self.name} has not been started"
        return self._child.pid

    @property
    def is_alive(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def is_serving(self) -> bool:
        """Whether a health check would pass."""
        return self._is_responsive and self.is_alive

    def start(self, **env: str) -> Self:
        self.launch(**env)
        self.wait_until_ready()
        return self

    def launch(self, **env: str) -> None:
        assert not self.is_alive, f"{self.name} is running already"
        self._log_offset, self._is_responsive = len(self.log), False
        with self._log_file.open("ab") as log:
            self._child = subprocess.Popen(
                self._command,
                env={**self.env, **env},
                cwd=self.directory,
                user=self.user,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not self.is_ready():
            if not self.is_alive or time.monotonic() > deadline:
                raise RuntimeError(f"{self.name} did not start:\n{self.log[self._log_offset :][-4000:]}")
            time.sleep(0.02)
        self._is_responsive = True

    def is_ready(self) -> bool:
        return self.ready_message in self.log[self._log_offset :]

    def terminate(self) -> None:
        """Sends `stop_signal` without waiting for the exit."""
        self._send_signal(self.stop_signal)
        self._send_signal(signal.SIGCONT)
        self._is_responsive = False

    def wait(self, seconds: float = _TIMEOUT_SECONDS) -> int:
        return self._child.wait(seconds) if self._child else 0

    def stop(self) -> int:
        self.terminate()
        return self.wait()

    def kill(self) -> None:
        self._send_signal(signal.SIGKILL)
        self.wait()

    def restart(self, **env: str) -> Self:
        """Kills the process with SIGKILL, and starts it again."""
        self.kill()
        return self.start(**env)

    def freeze(self) -> None:
        """Stops the process with SIGSTOP. Its children keep running."""
        self._is_responsive = False
        self._send_signal(signal.SIGSTOP)
        if self._child and self._child.poll() is None:
            # Under load, other threads keep running briefly after SIGSTOP and may still respond.
            os.waitid(os.P_PID, self._child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self) -> None:
        self._send_signal(signal.SIGCONT)
        self._is_responsive = True

    def _send_signal(self, signal_number: int) -> None:
        if self._child:
            self._child.send_signal(signal_number)


def start_processes(processes: Sequence[Process], **env: str) -> None:
    for process in processes:
        process.launch(**env)
    for process in processes:
        process.wait_until_ready()
