"""Starts agents, and runs one for a session's turn or a workflow's agent node."""

import asyncio
import importlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from wakeline.agents.base import Agent, AnswerValidator, Turn
from wakeline.agents.builtin.agent import BuiltinAgent
from wakeline.config import Config, Profile
from wakeline.config.pricing import Pricer
from wakeline.core.context import TurnHistory
from wakeline.core.errors import ExecutionBlocked
from wakeline.core.records import Execution
from wakeline.core.turn_progress import TURN_TIME_KEY
from wakeline.runtime.context import ExecutionContext
from wakeline.runtime.environment import AgentThread, ExecutionEnvironment
from wakeline.runtime.limits import ConcurrencyLimiter, UsageTracker
from wakeline.storage.directories import remove_tree
from wakeline.tools.toolkit import Toolkit

if TYPE_CHECKING:
    from wakeline.agents.external.agent import ExternalAgent


class AgentRunner:
    """Runs turns within their profile's permissions, timeout, concurrency limit and budgets."""

    def __init__(
        self,
        environment: ExecutionEnvironment,
        registry: "AgentRegistry",
        limiter: ConcurrencyLimiter,
        create_turn_history: Callable[[Execution], TurnHistory],
    ) -> None:
        self._environment = environment
        self._registry = registry
        self._limiter = limiter
        self._create_turn_history = create_turn_history
        self._pricers: dict[str, Pricer | None] = {}

    async def run_turn(
        self,
        context: ExecutionContext,
        profile_name: str,
        prompt: str,
        validator: AnswerValidator | None = None,
        node_tools: Sequence[str] | None = None,
    ) -> str:
        """Returns the answer to `prompt`, or raises `ExecutionFailed`. `node_tools` restricts the profile's tools."""
        attempt, profile = context.attempt, self._environment.get_profile(profile_name)
        await self._environment.require_profile_member(attempt.execution, profile_name)
        if node_tools is not None and not profile.can_restrict_tools:
            raise ExecutionBlocked(
                "tools_unsupported",
                f'The node sets tools, which profile {profile_name} (agent = "{profile.agent}") cannot enforce. '
                "Remove tools, or use a builtin or claude profile.",
            )
        workspace, memory = (
            self._environment.build_workspace(attempt.execution),
            self._create_turn_history(attempt.execution),
        )
        thread = AgentThread(self._environment, attempt)
        turn = Turn(
            prompt, profile, workspace, memory, thread, validator, None if node_tools is None else (*node_tools,)
        )
        with context.suspend_timeout():
            agent = await self._registry.get_prepared_agent(profile)
        if profile_name not in self._pricers:
            self._pricers[profile_name] = await asyncio.to_thread(profile.get_pricer)
        pricer = self._pricers[profile_name]
        tracker = UsageTracker(self._environment.config, self._limiter, attempt, context.node, profile_name, pricer)
        try:
            async with replace(context, usage_tracker=tracker).limit_working_time(
                profile.timeout, TURN_TIME_KEY
            ) as timeout_context:
                return await agent.run(turn, timeout_context)
        finally:
            if profile.agent != "builtin" and not thread.is_persistent:
                await asyncio.to_thread(remove_tree, thread.home)


class AgentRegistry:
    """Owns this process's agents and their tools' processes. Each is started when a turn first needs it."""

    def __init__(self, config: Config, toolkit: Toolkit) -> None:
        self._config = config
        self._toolkit = toolkit
        self._builtin_agent = BuiltinAgent(toolkit)
        self._external_agent: ExternalAgent | None = None
        self._preparations: dict[Profile, asyncio.Task[Agent]] = {}

    async def stop_processes(self, directory: Path, private_workspace: Path) -> None:
        """Stops the processes that are kept for a session's `directory` and its `private_workspace`."""
        await self._toolkit.release_workspace(private_workspace)
        if self._external_agent:
            await self._external_agent.stop_processes(directory)

    async def stop_orphaned_processes(self) -> None:
        """Stops the processes whose directory another process, such as `wakeline user erase`, has removed."""
        self._toolkit.stop_orphaned_processes()
        if self._external_agent:
            self._external_agent.stop_orphaned_processes()

    async def aclose(self) -> None:
        for preparation in self._preparations.values():
            preparation.cancel()
        agents: list[Agent | None] = [self._builtin_agent, self._external_agent]
        await asyncio.gather(self._toolkit.close(), *(agent.close() for agent in agents if agent))

    async def get_prepared_agent(self, profile: Profile) -> Agent:
        """Concurrent callers await one shared task, since a lock would wake only one of them per loop iteration."""

        def discard_if_failed(task: asyncio.Task[Agent]) -> None:
            if task.cancelled() or task.exception():
                del self._preparations[profile]

        if (preparation := self._preparations.get(profile)) is None:
            preparation = self._preparations[profile] = asyncio.create_task(self._prepare_agent(profile))
            preparation.add_done_callback(discard_if_failed)
        return await asyncio.shield(preparation)

    async def _prepare_agent(self, profile: Profile) -> Agent:
        agent: Agent = self._builtin_agent if profile.agent == "builtin" else await self._load_external_agent()
        await agent.prepare(profile)
        return agent

    async def _load_external_agent(self) -> "ExternalAgent":
        # The import is slow, so it happens on demand and off the event loop.
        await asyncio.to_thread(importlib.import_module, "wakeline.agents.external.agent")
        from wakeline.agents.external.agent import ExternalAgent

        # In a cluster, a process kept between turns would lack the session's turns that other workers ran.
        reuses_processes = not self._config.is_clustered
        self._external_agent = self._external_agent or ExternalAgent(
            self._config.limits, reuses_processes=reuses_processes
        )
        return self._external_agent
