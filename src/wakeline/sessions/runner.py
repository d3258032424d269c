"""Runs an attempt of a session's turn."""

from dataclasses import replace

import msgspec

from wakeline.core.events import FileChange
from wakeline.core.records import Outcome
from wakeline.core.turn_progress import CONCLUSION_KEY, CONTINUES_KEY
from wakeline.runtime.agent_runner import AgentRunner
from wakeline.runtime.attempt import Attempt, build_terminal_event
from wakeline.runtime.context import ExecutionContext
from wakeline.runtime.continuation import copy_turn_checkpoints, load_turn_progress
from wakeline.runtime.environment import ExecutionEnvironment
from wakeline.runtime.finalization import ArchiveWriter, TurnConclusion, TurnStart, finalize_turn
from wakeline.sessions.workspace_changes import WorkspaceChangeRecorder
from wakeline.storage import attempts, encrypted_values
from wakeline.tools.changes import find_repository


class TurnRunner:
    """The executor's handler for executions of kind `turn`."""

    def __init__(self, environment: ExecutionEnvironment, agents: AgentRunner, archive_writer: ArchiveWriter) -> None:
        self._environment = environment
        self._agents = agents
        self._archive_writer = archive_writer

    async def run_attempt(self, attempt: Attempt) -> None:
        context = ExecutionContext(attempt)
        earlier = context.load_checkpoint(CONCLUSION_KEY, TurnConclusion)
        outcome, changes = (earlier.outcome, earlier.changes) if earlier else await self._run_tracking_changes(context)
        start = TurnStart(0, attempt.execution.policy)
        conclusion, archive = await finalize_turn(self._archive_writer, context, start, outcome, changes)
        summary = msgspec.structs.replace(archive.summary, changes=changes)
        terminal_event = attempt.recorder.redact_event(build_terminal_event(outcome))
        await attempt.recorder.commit_with(
            attempts.finish_turn, outcome, terminal_event, summary, conclusion.ref, archive.checksum
        )

    async def _run_tracking_changes(self, context: ExecutionContext) -> tuple[Outcome, tuple[FileChange, ...] | None]:
        """Returns the turn's outcome, and its file changes if the workspace is a git repository."""
        attempt, execution = context.attempt, context.attempt.execution
        config = self._environment.config.workspaces.get(execution.workspace)
        repository = find_repository(config.path) if execution.started_at and config and config.path else None
        if not repository:
            return await attempt.run_cancelable(lambda: self._run_agent(context)), None
        scratch_directory = self._environment.get_private_directory(execution) / f"git-{execution.id}"
        workspace = self._environment.build_workspace(execution)
        changes = WorkspaceChangeRecorder(context, workspace, repository, scratch_directory)
        try:
            tracked_context = replace(context, before_side_effect=changes.ensure_baseline)
            return await attempt.run_cancelable(
                lambda: self._run_agent(tracked_context)
            ), await changes.record_changes()
        finally:
            await changes.stop()

    async def _run_agent(self, context: ExecutionContext) -> str:
        db, execution = context.attempt.db, context.attempt.execution
        profile_name = execution.profile or ""
        profile = self._environment.get_profile(profile_name)
        await self._environment.require_workspace_member(execution)
        if (execution.provider, execution.model) != (profile.provider, profile.model_name):
            # The config changed while the turn was queued, and the record must name the model that answers.
            await context.attempt.recorder.commit_with(
                attempts.update_model, provider=profile.provider, model=profile.model_name
            )
        prompt = await db.read(encrypted_values.read_content, execution.id, "input")
        if execution.retry_of and (
            source_id := await db.read(encrypted_values.read_checkpoint, execution.id, CONTINUES_KEY, str)
        ):
            await copy_turn_checkpoints(context, await load_turn_progress(db, source_id))
        return await self._agents.run_turn(context, profile_name, prompt)
