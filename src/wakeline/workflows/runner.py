"""Runs an attempt of a workflow, with the same recorder, approvals and recovery as a turn."""

import asyncio
import os
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from wakeline.core.checkpoints import (
    FIXED_FAILURES_KEY,
    SECRET_INPUTS_KEY,
    START_KEY,
    EncodedNodeResult,
    NodeResult,
    WorkflowPlan,
    build_checkpoint_name,
    get_parent_path,
    list_paths_with_key,
)
from wakeline.core.context import WorkflowContext
from wakeline.core.cpu_queue import get_cpu_queue
from wakeline.core.errors import ExecutionBlocked
from wakeline.core.payload import Payload
from wakeline.core.records import FixedNodes, Outcome
from wakeline.redaction.structured import find_named_secrets
from wakeline.runtime.agent_runner import AgentRunner
from wakeline.runtime.attempt import Attempt, build_terminal_event
from wakeline.runtime.context import ExecutionContext
from wakeline.runtime.environment import ExecutionEnvironment
from wakeline.runtime.finalization import ArchiveWriter
from wakeline.storage import attempts, checkpoints
from wakeline.tools.base import ExecutionWorkspace
from wakeline.tools.toolkit import Toolkit
from wakeline.workflows.definition.program import Program
from wakeline.workflows.lineage import load_history
from wakeline.workflows.node_turns import NodeTurnRunner, narrow_context
from wakeline.workflows.scheduler.journal import Journal
from wakeline.workflows.scheduler.scheduler import Scheduler

_MAX_LISTED_FIXES = 100
_LARGE_NODE_COUNT = 100


class WorkflowRunner:
    """The executor's handler for executions of kind `workflow`."""

    def __init__(
        self, environment: ExecutionEnvironment, agents: AgentRunner, archive_writer: ArchiveWriter, toolkit: Toolkit
    ) -> None:
        self._environment = environment
        self._agents = agents
        self._archive_writer = archive_writer
        self._toolkit = toolkit

    async def run_attempt(self, attempt: Attempt) -> None:
        queue = get_cpu_queue(attempt.execution.owner, "executions")
        plan = await checkpoints.load_plan(attempt.db, queue, attempt.execution.id)
        turns = NodeTurnRunner(attempt, plan.profiles, self._agents, self._archive_writer)
        await _WorkflowAttempt(attempt, plan, self._environment, self._toolkit, turns).run()


class _WorkflowAttempt:
    """Implements the scheduler's `WorkflowHost`."""

    def __init__(
        self,
        attempt: Attempt,
        plan: WorkflowPlan,
        environment: ExecutionEnvironment,
        toolkit: Toolkit,
        turns: NodeTurnRunner,
    ) -> None:
        self.execution_id = attempt.execution.id
        self.toolkit = toolkit
        self.turns = turns
        self.cpu_queue = get_cpu_queue(attempt.execution.owner, "executions")
        self._attempt = attempt
        self._plan = plan
        self._environment = environment
        self._root = ExecutionContext(attempt)
        # The last write copies the outputs of all top-level nodes, which may be from an earlier attempt.
        self._may_have_large_result = attempt.execution.lease.attempt > 1

    async def run(self) -> None:
        attempt, saved = self._attempt, self._attempt.checkpoints
        if attempt.execution.lease.attempt > 1:
            await asyncio.to_thread(self._environment.remove_node_homes, attempt.execution)
        secret_inputs = [
            await self.cpu_queue.decode(saved[build_checkpoint_name(path, SECRET_INPUTS_KEY)])
            for path in list_paths_with_key(saved, SECRET_INPUTS_KEY)
        ]
        await self._add_input_secrets([*self._plan.all_inputs, *secret_inputs])
        journal = Journal(
            self._root, self, list_paths_with_key(saved, START_KEY), list_paths_with_key(saved, FIXED_FAILURES_KEY)
        )
        try:
            outcome = await attempt.run_cancelable(lambda: self._run_scheduler(journal))
            await journal.abort_open_nodes(None, outcome)
        finally:
            self.turns.cancel_finalizations()
        await self._retain_split_outputs(journal.split_paths)
        terminal_event = attempt.recorder.redact_event(build_terminal_event(outcome))
        fixed = {id: FixedNodes(len(paths), (*paths[:_MAX_LISTED_FIXES],)) for id, paths in journal.fixed_paths.items()}
        summary = replace(self.turns.summary, unknown=tuple(journal.unknown_paths), fixed=fixed)
        if self._may_have_large_result:
            attempt.db.expect_large_write()
        await attempt.recorder.commit_with(attempts.finish_workflow, outcome, terminal_event, summary)

    @cached_property
    def workspace(self) -> ExecutionWorkspace:
        return self._environment.build_workspace(self._attempt.execution)

    def get_secrets(self, names: Iterable[str]) -> dict[str, str]:
        for name in names:
            if name not in self.workspace.config.secrets or name not in os.environ:
                raise ExecutionBlocked(
                    "missing_secret", f"Set {name} where the server starts, and list it in the workspace's secrets."
                )
        return {name: os.environ[name] for name in names}

    async def redact_large_value(self, value: Any, data: bytes) -> Payload:
        self._may_have_large_result = True
        redactor, policy = self._attempt.recorder.redactor, self._attempt.execution.policy
        return await redactor.capture_large_payload(self.cpu_queue, value, data, policy)

    async def decode_result(self, path: str, result: EncodedNodeResult) -> NodeResult:
        reader = checkpoints.OutputReader(self._attempt.db, self.execution_id)
        return await reader.decode_result(self.cpu_queue, path, result)

    async def register_input_secrets(self, context: WorkflowContext, inputs: dict[str, Any]) -> None:
        if await self._add_input_secrets([inputs]):
            context.save_checkpoint(SECRET_INPUTS_KEY, msgspec.Raw(await self.cpu_queue.encode(inputs)))

    def convert_error(self, error: Exception) -> Outcome:
        return self._attempt.convert_error(error)

    def get_max_concurrent(self, profile: str) -> int:
        config = self._environment.config.profiles.get(profile)
        return config.max_concurrent if config else 0

    async def withdraw_approvals(self, context: WorkflowContext) -> None:
        await narrow_context(context).withdraw_approvals()

    async def _run_scheduler(self, journal: Journal) -> msgspec.Raw:
        await self._environment.require_workspace_member(self._attempt.execution)
        plan, program = self._plan, await self.cpu_queue.run(Program, self._plan)
        self._may_have_large_result |= len(program.main.nodes) > _LARGE_NODE_COUNT
        history = await load_history(self._attempt.db, self.cpu_queue, program, plan.reuse_from, plan.only)
        scheduler = Scheduler(program, self, journal, history)
        if plan.only:
            return await scheduler.rerun_iteration(self._root, plan.only)
        return await scheduler.run(self._root, plan.inputs)

    async def _add_input_secrets(self, inputs: list[Any]) -> bool:
        """Returns whether `inputs` held a secret that the recorder's redactor did not know."""
        secrets = await self.cpu_queue.run_if_large(inputs, find_named_secrets, inputs)
        recorder = self._attempt.recorder
        previous, recorder.redactor = recorder.redactor, recorder.redactor.with_input_secrets(secrets)
        return recorder.redactor is not previous

    async def _retain_split_outputs(self, split_paths: list[str]) -> None:
        """The outputs of top-level nodes outlast the checkpoints, and so must their parts."""
        top_path = self._plan.only.path if self._plan.only else ""
        paths = [path for path in split_paths if get_parent_path(path) == top_path]
        while paths:
            paths = await self._attempt.recorder.commit_with(checkpoints.retain_output_parts, paths)
