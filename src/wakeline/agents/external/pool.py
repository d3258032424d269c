"""The pool of running agent programs, which are kept warm between turns."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import psutil

from wakeline.agents.external.driver import AgentProgram, Driver, LaunchConfig
from wakeline.config import LimitsConfig
from wakeline.core.concurrency import FairSemaphore
from wakeline.core.errors import ExecutionBlocked
from wakeline.core.time import SECOND
from wakeline.tools.base import ToolError, wait_shielded

WaitContextFactory = Callable[[], contextlib.AbstractContextManager[None]]

_INTERRUPT_TIMEOUT_SECONDS = 1
# The time that a retired program gets to store its last turn.
_RETIRED_GRACE_SECONDS = 0.5


class AgentProcess:
    """One running program. A separate task owns it, because it outlives the turn that started it."""

    def __init__(self, program: AgentProgram, config: LaunchConfig) -> None:
        self.config = config
        self.is_reusable = False
        self.is_retired = False
        self.idle_timer: asyncio.TimerHandle | None = None
        self._startup_pids: set[int] = set()
        self._ready: asyncio.Future[Driver] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._run_until_canceled(program))

    @property
    def is_alive(self) -> bool:
        has_exited = any(process.has_exited for process in self.config.processes)
        return not (self.task.done() or self.task.cancelling() or has_exited)

    async def wait_for_driver(self) -> Driver:
        futures: list[asyncio.Future[Any]] = [self._ready, self.task]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if not self._ready.done():
            try:
                self.task.result()
            except ToolError as error:
                raise ExecutionBlocked("sandbox_unavailable", str(error)) from None
        return self._ready.result()

    def has_leftover_processes(self) -> bool:
        """Whether the process tree has a process that it did not have at startup, such as a background command."""
        return not self._list_child_pids() <= self._startup_pids

    def terminate(self) -> None:
        for process in self.config.processes:
            process.kill()
        if not self.task.cancelling():
            self.task.cancel()

    async def stop(self, *, interrupt: bool = False) -> None:
        """Kills the process tree and waits for it to exit. With `interrupt`, first asks the program to stop."""
        try:
            if interrupt and self.is_alive and self._ready.done():
                with contextlib.suppress(Exception):
                    await asyncio.wait_for(self._ready.result().interrupt(), _INTERRUPT_TIMEOUT_SECONDS)
        finally:
            self.terminate()
            await wait_shielded(asyncio.gather(self.task, return_exceptions=True))

    async def _run_until_canceled(self, program: AgentProgram) -> None:
        async with program.launch_driver(self.config) as driver:
            self._startup_pids = self._list_child_pids()
            self._ready.set_result(driver)
            await asyncio.Future()

    def _list_child_pids(self) -> set[int]:
        pids: set[int] = set()
        for process in self.config.processes:
            with contextlib.suppress(psutil.Error):
                pids |= {child.pid for child in psutil.Process(process.pid).children(recursive=True)}
        return pids


class AgentProcessPool:
    """Holds at most one process for each home directory, and at most `[limits] agent_processes` in total."""

    def __init__(self, limits: LimitsConfig) -> None:
        self._limits = limits
        self._processes: dict[Path, AgentProcess] = {}
        self._changed = asyncio.Event()
        self._leases = FairSemaphore(limits.agent_processes)

    @contextlib.asynccontextmanager
    async def lease_process(
        self,
        home: Path,
        launch_process: Callable[[], AgentProcess],
        wait_context: WaitContextFactory = contextlib.nullcontext,
        owner: str = "",
    ) -> AsyncIterator[AgentProcess]:
        """Yields the process for `home`, and stops it afterwards unless the caller sets its `is_reusable`.

        While all processes are leased, callers wait inside `wait_context`, and are served round-robin by `owner`.
        """
        with wait_context() if self._leases.is_locked() else contextlib.nullcontext():
            await self._leases.acquire(owner)
        try:
            async with self._use_process(home, launch_process) as process:
                yield process
        finally:
            self._leases.release()

    @contextlib.asynccontextmanager
    async def _use_process(self, home: Path, launch_process: Callable[[], AgentProcess]) -> AsyncIterator[AgentProcess]:
        process = await self._acquire_process(home, launch_process)
        process.is_reusable = False
        try:
            yield process
        finally:
            if process.is_reusable and process.is_alive:
                seconds = _RETIRED_GRACE_SECONDS if process.is_retired else self._limits.agent_idle / SECOND
                process.idle_timer = asyncio.get_running_loop().call_later(seconds, process.terminate)
                self._processes[home] = self._processes.pop(home)
                self._changed.set()
            else:
                await process.stop(interrupt=True)

    async def stop_processes(self, directory: Path | None = None) -> None:
        """Stops the processes whose homes are inside `directory`, or all of them if it is None."""
        homes = [home for home in self._processes if directory is None or home.is_relative_to(directory)]
        await asyncio.gather(*(self._processes[home].stop() for home in homes))

    def stop_orphaned_processes(self) -> None:
        """Kills the idle processes whose home directories have been deleted."""
        for home, process in self._processes.items():
            if process.idle_timer and not home.exists():
                process.terminate()

    async def _acquire_process(self, home: Path, launch_process: Callable[[], AgentProcess]) -> AgentProcess:
        while True:
            self._changed.clear()
            existing = self._processes.get(home)
            if existing and existing.is_alive and existing.idle_timer and not existing.is_retired:
                existing.idle_timer.cancel()
                existing.idle_timer = None
                return existing
            if existing is None and len(self._processes) < self._limits.agent_processes:
                process = self._processes[home] = launch_process()
                process.task.add_done_callback(lambda _: self._remove_process(home))
                return process
            # Two processes on one thread would fork it, so an old process must exit before its replacement starts.
            # Otherwise evicts a process that has exited or is stopping, or else the one that has been idle longest.
            idle_processes = (process for process in self._processes.values() if process.idle_timer)
            victim = existing or min(idle_processes, key=lambda process: process.is_alive, default=None)
            if victim and not victim.is_retired:
                victim.terminate()
            await self._changed.wait()

    def _remove_process(self, home: Path) -> None:
        self._processes.pop(home, None)
        self._changed.set()
