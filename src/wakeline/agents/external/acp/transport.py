"""Carries ACP messages over the standard streams of a sandboxed process."""

import asyncio
import contextlib
import json
import re
from pathlib import Path
from typing import Any

import psutil

from wakeline.agents.external.process_output import quote_output, read_lines, wait_for_exit_error
from wakeline.core.errors import ExecutionFailed
from wakeline.tools.sandbox.process import Process

Json = dict[str, Any]

# Matches Wakeline's own requests, which a program may echo in its log output.
_CLIENT_METHOD = re.compile(rb'"(?:initialize|session/(?:new|load|resume|set_config_option|prompt|cancel))"')
_STDOUT_CHECK_SECONDS = 1


class AcpTransport:
    """The transport of the SDK's `Connection`, which also records why the connection closed."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._lines = read_lines(process)
        self._exit_error = asyncio.create_task(wait_for_exit_error(process))
        self._protocol_error: ExecutionFailed | None = None
        self._stdout_watch = asyncio.create_task(self._stop_when_stdout_closes())

    async def send(self, message: Json) -> None:
        await self._process.stdin.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> Json | None:
        try:
            async for line in self._lines:
                if message := _parse_message(line):
                    return message
        except ExecutionFailed as error:
            self._protocol_error = error
        return None

    async def wait_for_close_error(self) -> ExecutionFailed:
        if self._protocol_error:
            return self._protocol_error
        exit_error = await asyncio.shield(self._exit_error)
        return self._protocol_error or exit_error

    async def close(self) -> None:
        self._exit_error.cancel()
        self._stdout_watch.cancel()
        await asyncio.wait([self._exit_error, self._stdout_watch])

    async def _stop_when_stdout_closes(self) -> None:
        """Kills a program that has closed its stdout. There is no EOF: the reaper and bubblewrap hold the pipe too."""
        miss_count, descriptor = 0, None
        # One miss can be a program that is starting or exiting.
        while miss_count < 2:
            await asyncio.sleep(_STDOUT_CHECK_SECONDS)
            try:
                pipe = Path(f"/proc/{self._process.pid}/fd/1").readlink()
                if not (descriptor and _read_link(descriptor) == pipe):
                    descriptor = await asyncio.to_thread(_find_descriptor, self._process.pid, pipe)
            except (OSError, psutil.Error):
                # The tree has ended, or it cannot be inspected.
                return
            miss_count = 0 if descriptor else miss_count + 1
        message = "The agent's program closed its stdout without exiting, and was stopped."
        self._protocol_error = ExecutionFailed("agent_exited", message)
        self._process.kill()


def _find_descriptor(reaper_pid: int, pipe: Path) -> Path | None:
    """Returns the entry in /proc through which the program or one of its children holds `pipe`."""
    for child in psutil.Process(reaper_pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
            if child.name() != "bwrap":
                for descriptor in Path(f"/proc/{child.pid}/fd").iterdir():
                    if _read_link(descriptor) == pipe:
                        return descriptor
    return None


def _read_link(path: Path) -> Path | None:
    try:
        return path.readlink()
    except (FileNotFoundError, ProcessLookupError):
        return None


def to_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def build_protocol_error(violation: str, received: Any) -> ExecutionFailed:
    message = "The agent violated the protocol; update it, or check its command."
    return ExecutionFailed("agent_error", f"{message} {violation}: {quote_output(to_text(received))}")


def _parse_message(line: bytearray) -> Json | None:
    """Returns the message on `line`, or None for other output such as a banner. Raises if the line mixes both."""
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        if b'"jsonrpc"' in line and not _CLIENT_METHOD.search(line):
            text = line.decode(errors="replace")
            raise build_protocol_error("A message is not alone on a line of valid JSON", text) from None
        return None
    match message:
        case {"jsonrpc": _, "id": None, "error": error}:
            raise build_protocol_error("It could not read a message", error)
        case {"id": request_id, "error": error} if error is not None and "method" not in message:
            return {"id": request_id, "error": error if isinstance(error, dict) else {"message": error}}
    return message if isinstance(message, dict) else None
