"""The `Agent` for every profile that runs an external program."""

import asyncio
import contextlib
import importlib
import os
import shlex
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

from wakeline.agents.base import Turn
from wakeline.agents.external.driver import ATTEMPT_FILE, AgentProgram, Driver, LaunchConfig
from wakeline.agents.external.pool import AgentProcess, AgentProcessPool
from wakeline.agents.external.relay import ModelRelay, RelayRoute, Upstream, generate_relay_token
from wakeline.agents.external.reporter import TurnReporter
from wakeline.agents.models import read_provider_key
from wakeline.agents.models.network import ProviderEndpoint
from wakeline.config import LimitsConfig, Profile
from wakeline.config.pricing import find_listed_pricer
from wakeline.core.context import AgentContext
from wakeline.core.errors import ExecutionBlocked, ExecutionFailed
from wakeline.core.events import LogMessage
from wakeline.core.tool_filter import ToolFilter
from wakeline.core.turn_progress import PROMPTED_KEY
from wakeline.tools.base import wait_shielded
from wakeline.tools.git.guard import create_git_note, guard_git


def load_program(profile: Profile) -> AgentProgram:
    """Imports the program's package and SDK, which is slow. Raises `ExecutionBlocked` if the program cannot run."""
    try:
        program = cast(AgentProgram, importlib.import_module(f"{__package__}.{profile.agent}"))
        setup_error = program.find_setup_error(profile)
    except ModuleNotFoundError as error:
        setup_error = f"{error.name} is missing; install Wakeline with its `{profile.agent}` extra."
    if setup_error:
        raise ExecutionBlocked("agent_unavailable", setup_error)
    return program


class ExternalAgent:
    """Runs each turn in a pooled process. With `reuses_processes`, it stays alive for the session's next turn."""

    def __init__(self, limits: LimitsConfig, *, reuses_processes: bool) -> None:
        self._keeps_warm = reuses_processes
        self._has_budget = limits.has_budget
        self._pool = AgentProcessPool(limits)
        self._relay = ModelRelay()
        self._prepared: dict[Profile, tuple[AgentProgram, Upstream]] = {}
        self._prepare_lock = asyncio.Lock()

    async def prepare(self, profile: Profile) -> None:
        async with self._prepare_lock:
            if profile not in self._prepared:
                key = read_provider_key(profile)
                program = await asyncio.to_thread(load_program, profile)
                endpoint = await asyncio.to_thread(ProviderEndpoint, profile, key)
                # The relay looks up prices on the event loop, so the price list is loaded here.
                await asyncio.to_thread(find_listed_pricer, profile.provider, profile.model_name)
                if not self._prepared:
                    await self._relay.start()
                self._prepared[profile] = program, Upstream(profile, endpoint, key, self._has_budget)

    async def run(self, turn: Turn, context: AgentContext) -> str:
        if model := context.load_checkpoint("model", str):
            await context.record_model(model)
        if (answer := context.load_checkpoint("answer", str)) is not None:
            return answer
        if context.load_checkpoint(PROMPTED_KEY, bool):
            raise ExecutionFailed(
                "outcome_unknown",
                "The server stopped while the agent was working, so it may have done some or all of this. "
                "Its processes were ended, and the message was not sent again. Check before you repeat it.",
            )
        # A program's turn cannot be resumed in the middle, so the whole turn is one step.
        async with context.enter_step():
            await context.check_budget()
            async with guard_git(turn.workspace, lambda report: context.emit(create_git_note(report))):
                answer = await self._run_program(turn, context)
        context.save_checkpoint("answer", answer)
        return answer

    async def _run_program(self, turn: Turn, context: AgentContext) -> str:
        profile, workspace, home = turn.profile, turn.workspace, turn.thread.home
        program, upstream = self._prepared[profile]
        workspace.check_root()
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        native_id = await turn.thread.load_native_id()

        def launch_process() -> AgentProcess:
            token, tools = generate_relay_token(), ToolFilter(profile.tools, turn.node_tools)
            config = LaunchConfig(profile, workspace, home, native_id, self._relay.url, token, self._has_budget, tools)
            return AgentProcess(program, config)

        replace_address = partial(self._relay.replace_relay_address, profile)
        reporter = TurnReporter(turn, context, replace_address)
        admission = _RequestAdmission(context, reporter)
        wait_context = partial(_wait_for_process_slot, context)
        async with self._pool.lease_process(home, launch_process, wait_context, context.owner) as process:
            _write_attempt_file(home, workspace.env)
            try:
                route = RelayRoute(upstream, admission.admit_request, reporter.record_relayed_usage)
                with self._relay.activate_token(process.config.token, route):
                    driver = await process.wait_for_driver()
                    await reporter.record_model(driver.model or profile.model_name)
                    context.save_checkpoint(PROMPTED_KEY, True)
                    await context.commit()
                    reporter.start_response_timer()
                    task = asyncio.create_task(_run_until_valid_answer(driver, turn, reporter))
                    answer = await admission.wait_unless_rejected(task)
            except ExecutionFailed as failure:
                if failure.code == "agent_exited":
                    reporter.record_program_exit()
                # A budget that has been reached is the real cause, whichever error the program reported.
                await context.check_budget()
                failure.message = replace_address(failure.message)
                raise
            finally:
                await reporter.close()
                _write_attempt_file(home, {})
            process.is_retired = reporter.is_program_retired
            may_stay_warm = self._keeps_warm and turn.thread.is_persistent
            process.is_reusable = may_stay_warm and not (reporter.has_calls and process.has_leftover_processes())
        return answer

    async def stop_processes(self, directory: Path) -> None:
        await self._pool.stop_processes(directory)

    def stop_orphaned_processes(self) -> None:
        self._pool.stop_orphaned_processes()

    async def close(self) -> None:
        await self._pool.stop_processes()
        await self._relay.close()


class _RequestAdmission:
    """Admits a turn's model requests. The first rejection ends the turn, because a program may retry forever."""

    def __init__(self, context: AgentContext, reporter: TurnReporter) -> None:
        self._context = context
        self._reporter = reporter
        self._rejection: asyncio.Future[ExecutionBlocked] = asyncio.get_running_loop().create_future()

    @contextlib.asynccontextmanager
    async def admit_request(self) -> AsyncIterator[None]:
        try:
            async with self._context.admit_model_request(self._reporter.usage.get_unrecorded):
                yield
        except ExecutionBlocked as rejection:
            if not self._rejection.done():
                self._rejection.set_result(rejection)
            raise

    async def wait_unless_rejected(self, task: asyncio.Task[str]) -> str:
        futures: list[asyncio.Future[Any]] = [task, self._rejection]
        try:
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            await wait_shielded(asyncio.gather(task, return_exceptions=True))
        if task.cancelled():
            raise self._rejection.result()
        return task.result()


@contextlib.contextmanager
def _wait_for_process_slot(context: AgentContext) -> Iterator[None]:
    context.emit(LogMessage("WARN", "Waiting for another agent to finish: all of [limits] agent_processes are in use."))
    with context.suspend_timeout():
        yield


async def _run_until_valid_answer(driver: Driver, turn: Turn, reporter: TurnReporter) -> str:
    answer = await driver.run_turn(turn.prompt, reporter)
    while correction := turn.validate_answer and await turn.validate_answer(answer):
        answer = await driver.run_turn(correction, reporter)
    return answer


def _write_attempt_file(home: Path, env: Mapping[str, str]) -> None:
    """Exports `env` to commands. The file is replaced and never opened, because it could have become a symlink."""
    descriptor, temporary_path = tempfile.mkstemp(dir=home, prefix=ATTEMPT_FILE)
    with os.fdopen(descriptor, "w") as file:
        file.writelines(f"export {name}={shlex.quote(value)}\n" for name, value in env.items())
    Path(temporary_path).replace(home / ATTEMPT_FILE)
