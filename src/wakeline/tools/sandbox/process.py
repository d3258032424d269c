"""Starts a confined process under the reaper, connects to its streams, and kills its whole tree."""

import asyncio
import marshal
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from wakeline.config import Workspace
from wakeline.core.concurrency import throttle_blocking_step
from wakeline.core.limits import MIB
from wakeline.tools.base import OUTPUT_BYTES_PER_END, ExecutionWorkspace, MessageTooLargeError, ToolError, wait_shielded
from wakeline.tools.sandbox.bubblewrap import GIT_CONFIG_PATH, Sandbox, SandboxGrants, probe_sandbox

_REAPER_COMMAND = (sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py")))
_NO_GRANTS = SandboxGrants()


class Pipe:
    """The server's end of a standard stream. uvloop's own streams are sockets, on which `> /dev/stderr` would fail."""

    def __init__(self, file: IO[bytes] | socket.socket | None, exit_future: "asyncio.Future[int]") -> None:
        assert file is not None
        self.close = file.close
        self._descriptor = file.fileno()
        self._exit_future = exit_future
        self._write_lock = asyncio.Lock()
        os.set_blocking(self._descriptor, False)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        """Yields chunks until EOF or the process exits, even if a process outside its tree holds the other end."""
        loop = asyncio.get_running_loop()
        while True:
            await self._wait_until_ready(loop.add_reader, loop.remove_reader)
            try:
                chunk = os.read(self._descriptor, OUTPUT_BYTES_PER_END)
            except BlockingIOError:
                return
            if not chunk:
                return
            yield chunk

    async def read_lines(self, max_bytes: int) -> AsyncIterator[bytearray]:
        """Yields each non-blank line, stripped. Raises `MessageTooLargeError` if over `max_bytes` are buffered."""
        pending = bytearray()
        async for chunk in self:
            pending += chunk
            if len(pending) > max_bytes:
                raise MessageTooLargeError(f"it sent a message over the limit of {max_bytes // MIB} MiB")
            if b"\n" in chunk:
                *lines, pending = pending.split(b"\n")
                for line in filter(None, map(bytearray.strip, lines)):
                    yield line

    async def write(self, data: bytes) -> None:
        """Writes `data` without interleaving. Discards what an exited process did not read; see its exit code."""
        loop = asyncio.get_running_loop()
        remaining = memoryview(data)
        async with self._write_lock:
            while remaining and not self._exit_future.done():
                try:
                    remaining = remaining[os.write(self._descriptor, remaining) :]
                except BlockingIOError:
                    await self._wait_until_ready(loop.add_writer, loop.remove_writer)
                except ConnectionError:
                    return

    async def _wait_until_ready(
        self, add_callback: Callable[..., object], remove_callback: Callable[[int], object]
    ) -> None:
        ready = asyncio.get_running_loop().create_future()
        add_callback(self._descriptor, ready.cancel)
        try:
            await asyncio.wait([ready, self._exit_future], return_when=asyncio.FIRST_COMPLETED)
        finally:
            remove_callback(self._descriptor)


@dataclass(frozen=True, slots=True)
class Process:
    """A running process tree. `stderr` is `stdout` if the two are merged. `pid` is that of the reaper, its root."""

    stdin: Pipe
    stdout: Pipe
    stderr: Pipe
    pid: int
    _control_socket: socket.socket
    _exit_future: "asyncio.Future[int]"

    @property
    def has_exited(self) -> bool:
        return self._exit_future.done()

    def kill(self) -> None:
        """Tells the reaper to kill the whole tree, and does not wait."""
        _request_kill(self._control_socket)

    async def wait(self) -> int:
        """Returns the exit code once the process and all of its descendants have exited."""
        return await asyncio.shield(self._exit_future)


async def get_sandbox_error(config: Workspace) -> str | None:
    """Returns why the sandbox that `config` requires cannot start, or None. Only the first call needs a thread."""
    if not config.is_sandboxed:
        return None
    return probe_sandbox() if probe_sandbox.cache_info().currsize else await asyncio.to_thread(probe_sandbox)


async def wait_for_start_slot(workspace: ExecutionWorkspace) -> None:
    """Spaces out a burst of commands. Each start blocks the event loop until exec: 20 ms on a busy machine."""
    # The first sandbox probe takes so long that a slot acquired before it would expire unused.
    await get_sandbox_error(workspace.config)
    await throttle_blocking_step(workspace.root)


@asynccontextmanager
async def start_process(
    workspace: ExecutionWorkspace,
    argv: Sequence[str],
    *,
    env: Mapping[str, str],
    grants: SandboxGrants = _NO_GRANTS,
    merge_stderr: bool = False,
) -> AsyncIterator[Process]:
    """Runs `argv` in `workspace`, with `env` added to a minimal environment.

    However the block is left, the whole process tree has exited by then. Raises `ToolError` if it may not start.
    """
    if error := await get_sandbox_error(workspace.config):
        raise ToolError(error)
    workspace.create_root()
    sandbox = Sandbox(workspace, grants) if workspace.config.is_sandboxed else None
    environment = {
        "LANG": "C.UTF-8",
        "TERM": "dumb",
        **(sandbox.build_environment() if sandbox else select_env_vars(("PATH", "HOME", "TMPDIR"))),
        **({"HOME": str(grants.home.resolve())} if grants.home else {}),
        **_get_jvm_options(workspace.config.memory_limit),
        **select_env_vars(workspace.config.pass_env),
        **env,
    }
    if any("\0" in text for text in (*argv, *environment, *environment.values())):
        raise ToolError("A command and its environment cannot contain a NUL character.")

    control_socket, reaper_socket = socket.socketpair()
    with control_socket:
        with reaper_socket, ExitStack() as exit_stack:
            command, descriptors = sandbox.wrap_command(argv, environment, exit_stack) if sandbox else (list(argv), [])
            reaper = subprocess.Popen(
                [*_REAPER_COMMAND, str(reaper_socket.fileno())],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if merge_stderr else subprocess.PIPE,
                pass_fds=[reaper_socket.fileno(), *descriptors],
                cwd=workspace.root,
                env=select_env_vars(["LD_LIBRARY_PATH"]),
                # A signal to the server's process group must leave the reaper alive to clean up.
                start_new_session=True,
            )
        with reaper:
            exit_future = _watch_exit(reaper, control_socket)
            try:
                request = _encode_request(command, environment, workspace.config, sandbox)
                await Pipe(control_socket, exit_future).write(request)
                stdout = Pipe(reaper.stdout, exit_future)
                stderr = stdout if merge_stderr else Pipe(reaper.stderr, exit_future)
                yield Process(Pipe(reaper.stdin, exit_future), stdout, stderr, reaper.pid, control_socket, exit_future)
            finally:
                _request_kill(control_socket)
                await wait_shielded(exit_future)


def _encode_request(command: list[str], env: dict[str, str], config: Workspace, sandbox: Sandbox | None) -> bytes:
    """Returns the reaper's input. A sandbox's `env` is already among bubblewrap's options."""
    limits = {name: getattr(config, name) for name in ("memory_limit", "process_limit", "tmp_limit")}
    if sandbox:
        return marshal.dumps((command, {}, limits, sandbox.tmpfs_paths, GIT_CONFIG_PATH))
    return marshal.dumps((command, env, limits, [], None))


def _get_jvm_options(memory_limit: int) -> dict[str, str]:
    """Returns the variables that keep a JVM within `memory_limit`; its default heap is a quarter of physical memory.

    The JVM then prints one line to stderr, so the variable is set only if `memory_limit` is lower than that.
    """
    if sys.platform != "linux" or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4 < memory_limit:
        return {}
    return {"JAVA_TOOL_OPTIONS": f"-XX:MaxRAM={memory_limit} -XX:MaxRAMPercentage=60"}


def _request_kill(control_socket: socket.socket) -> None:
    with suppress(OSError):
        control_socket.shutdown(socket.SHUT_WR)


def select_env_vars(names: Sequence[str]) -> dict[str, str]:
    """Returns those of the server's environment variables `names` that are set."""
    return {name: os.environ[name] for name in names if name in os.environ}


def _watch_exit(reaper: "subprocess.Popen[bytes]", control_socket: socket.socket) -> "asyncio.Future[int]":
    """Returns a future of the exit code. The reaper never writes to its socket, so readability means that it exited."""
    loop = asyncio.get_running_loop()
    exit_future: asyncio.Future[int] = loop.create_future()

    def handle_exit() -> None:
        loop.remove_reader(control_socket.fileno())
        exit_future.set_result(reaper.wait())

    loop.add_reader(control_socket.fileno(), handle_exit)
    return exit_future
