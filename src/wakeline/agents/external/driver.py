"""The interface between `ExternalAgent` and the driver of each program."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from wakeline.agents.external.reporter import TurnReporter
from wakeline.config import Profile
from wakeline.core.tool_filter import ToolFilter
from wakeline.tools.base import ExecutionWorkspace
from wakeline.tools.sandbox import process
from wakeline.tools.sandbox.bubblewrap import SandboxGrants
from wakeline.tools.sandbox.process import Process

# Bash sources this file before each command, because a warm program's environment cannot change between attempts.
ATTEMPT_FILE = ".wakeline-attempt"


@dataclass(frozen=True)
class LaunchConfig:
    """The settings with which a program starts. `native_thread_id` is the thread to resume, or None for a new one.

    `model_url` and `token` replace the provider's base URL and key. The token is valid only during a turn.
    """

    profile: Profile
    workspace: ExecutionWorkspace
    home: Path
    native_thread_id: str | None
    model_url: str
    token: str
    has_budget: bool = False
    tool_filter: ToolFilter = field(default_factory=ToolFilter)
    processes: list[Process] = field(default_factory=list)

    @property
    def is_sandboxed(self) -> bool:
        return self.workspace.config.is_sandboxed

    @property
    def is_offline(self) -> bool:
        """Whether the program's commands must run without network access, which the program itself needs."""
        return self.is_sandboxed and not self.workspace.config.network

    @asynccontextmanager
    async def start_process(
        self, argv: Sequence[str], *, env: Mapping[str, str], read_paths: Sequence[Path] = (), network: bool = True
    ) -> AsyncIterator[Process]:
        """Runs `argv` confined to the workspace. With `network=False`, the workspace's network setting applies."""
        grants = SandboxGrants(network=network, read_paths=tuple(read_paths), home=self.home)
        environment = {"BASH_ENV": str(self.home / ATTEMPT_FILE), **env}
        environment |= _exempt_relay_from_proxy(process.select_env_vars(self.workspace.config.pass_env) | environment)
        async with process.start_process(self.workspace, argv, env=environment, grants=grants) as child:
            self.processes.append(child)
            yield child


def _exempt_relay_from_proxy(env: Mapping[str, str]) -> dict[str, str]:
    """Returns `no_proxy` settings that keep the program's model requests away from a proxy in `env`."""
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in env):
        return {}
    hosts = env.get("no_proxy") or env.get("NO_PROXY")
    # The wildcard is recognized only as the whole value.
    no_proxy = "*" if hosts == "*" else ",".join(filter(None, [hosts, "127.0.0.1"]))
    return {"no_proxy": no_proxy, "NO_PROXY": no_proxy}


class Driver(Protocol):
    """Controls one running program, which serves one thread."""

    @property
    def model(self) -> str | None:
        """The real name of the model, if the program reports it."""

    async def run_turn(self, prompt: str, reporter: TurnReporter) -> str:
        """Sends `prompt` and returns the complete final answer, or raises `ExecutionFailed`."""

    async def interrupt(self) -> None:
        """Asks the program to stop its turn and save its state. Its processes are killed immediately afterwards."""


class AgentProgram(Protocol):
    """The functions that each program's package exports."""

    def find_setup_error(self, profile: Profile) -> str | None:
        """Returns why the program cannot run with `profile` and how to fix that, or None if it can run."""

    def launch_driver(self, config: LaunchConfig) -> AbstractAsyncContextManager[Driver]:
        """Starts the program. If it cannot resume its thread, raises `thread_resume_failed` and starts no new one."""
