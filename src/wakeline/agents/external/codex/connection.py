"""JSON-RPC with Codex's app server, with one JSON object on each line."""

import asyncio
import itertools
import json
from typing import Any, Self

from wakeline.agents.external.process_output import read_lines, wait_for_exit_error
from wakeline.core.errors import ExecutionFailed
from wakeline.tools.sandbox.process import Process

Message = dict[str, Any]


class RpcError(ExecutionFailed):
    """Raised when Codex answers a request with an error."""

    def __init__(self, method: str, reason: str) -> None:
        super().__init__("agent_error", f"Codex rejected {method}: {reason}")
        self.reason = reason


class Connection:
    """A connection to the app server. Once either server has exited, every wait raises the error for that exit."""

    def __init__(self, app_server: Process, exec_server: Process) -> None:
        self._app_server = app_server
        self._processes = app_server, exec_server
        self._ids = itertools.count()
        self._replies: dict[int, asyncio.Future[Message]] = {}
        self._inbox: asyncio.Queue[Message | None] = asyncio.Queue()
        self._disconnect_error: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()

    async def __aenter__(self) -> Self:
        coroutines = self._read_messages(), wait_for_exit_error(self._processes[1])
        self._tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
        for task in self._tasks:
            task.add_done_callback(self._handle_disconnect)
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def send_message(self, **message: Any) -> None:
        await self._app_server.stdin.write(json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n")

    async def send_request(self, method: str, **params: Any) -> Message:
        request_id = next(self._ids)
        reply = self._replies[request_id] = asyncio.get_running_loop().create_future()
        await self.send_message(id=request_id, method=method, params=params)
        await asyncio.wait([reply, self._disconnect_error], return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():
            raise self._disconnect_error.result()
        if error := reply.result().get("error"):
            raise RpcError(method, error["message"])
        result: Message = reply.result()["result"]
        return result

    async def receive_message(self) -> Message:
        """Returns the next notification or request from Codex."""
        if (self._disconnect_error.done() and self._inbox.empty()) or (message := await self._inbox.get()) is None:
            raise self._disconnect_error.result()
        return message

    async def stop_processes(self) -> None:
        for process in self._processes:
            process.kill()
        await asyncio.gather(*(process.wait() for process in self._processes))

    async def _read_messages(self) -> ExecutionFailed:
        exit_error = asyncio.create_task(wait_for_exit_error(self._app_server))
        try:
            async for line in read_lines(self._app_server):
                message = json.loads(line)
                # Both sides number their requests independently, so only `method` distinguishes a request from a reply.
                if "method" in message:
                    self._inbox.put_nowait(message)
                else:
                    self._replies.pop(message["id"]).set_result(message)
            return await exit_error
        finally:
            exit_error.cancel()
            await asyncio.wait([exit_error])

    def _handle_disconnect(self, task: "asyncio.Task[ExecutionFailed]") -> None:
        stop_error = ExecutionFailed("agent_exited", "Codex was stopped.")
        reason = stop_error if task.cancelled() else task.exception() or task.result()
        if not self._disconnect_error.done():
            self._disconnect_error.set_result(reason)
            self._inbox.put_nowait(None)
