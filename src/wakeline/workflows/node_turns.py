"""Runs the agent turns of a workflow's `agent` nodes, and archives each."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from wakeline.agents.base import AnswerValidator
from wakeline.core.checkpoints import group_keys_by_try
from wakeline.core.context import WorkflowContext
from wakeline.core.errors import ExecutionFailed
from wakeline.core.events import ExecutionRequested
from wakeline.core.payload import Payload
from wakeline.core.policy import Policy
from wakeline.core.records import Outcome, Summary
from wakeline.core.time import now_ms
from wakeline.core.turn_progress import CONCLUSION_KEY, TURN_START_KEY, TURN_SUMMARY_KEY, TurnProgress
from wakeline.runtime.agent_runner import AgentRunner
from wakeline.runtime.attempt import Attempt
from wakeline.runtime.context import ExecutionContext
from wakeline.runtime.continuation import can_continue, copy_turn_checkpoints
from wakeline.runtime.finalization import ArchiveWriter, TurnConclusion, TurnStart, finalize_turn
from wakeline.storage import attempts
from wakeline.workflows.lineage import find_latest_progress

# A node's path, and the round of its try.
_TryKey = tuple[str | None, str]
_TOTAL_SUMMARY_KEY = "summary"


class NodeTurnRunner:
    """Implements `AgentTurns` for one attempt. `policies` has the profiles that its submitter could use."""

    def __init__(
        self, attempt: Attempt, policies: Mapping[str, Policy], agents: AgentRunner, archive_writer: ArchiveWriter
    ) -> None:
        self._attempt = attempt
        self._policies = policies
        self._agents = agents
        self._archive_writer = archive_writer
        self._root = ExecutionContext(attempt)
        # The sum over all turns of the execution.
        self.summary = self._root.load_checkpoint(_TOTAL_SUMMARY_KEY, Summary) or Summary()
        self._starts: dict[_TryKey, TurnStart] = {}
        self._continued: dict[_TryKey, TurnProgress] = {}
        self._finalizations: dict[_TryKey, asyncio.Task[TurnConclusion]] = {}
        self._finalized: set[_TryKey] = set()
        self._refs_with_unknown_call: set[str] = set()
        # The checkpoint keys of each agent node's tries, by path and round, until the node completes.
        self._checkpoint_keys = group_keys_by_try(attempt.checkpoints)

    async def run_turn(
        self,
        context: WorkflowContext,
        profile: str,
        prompt: str,
        validator: AnswerValidator | None,
        tools: Sequence[str] | None,
        progress: TurnProgress | None,
        on_approval_wait: Callable[[], None],
    ) -> tuple[Outcome, str]:
        context = narrow_context(context)
        keys = self._checkpoint_keys.setdefault(context.node or "", {}).setdefault(context.round, set())
        context = replace(context, on_approval_wait=on_approval_wait, saved_keys=keys)
        if conclusion := context.load_checkpoint(CONCLUSION_KEY, TurnConclusion):
            outcome = conclusion.outcome
        else:
            await self._start_turn(context, profile, prompt)
            await self._continue_turn(context, progress)
            try:
                answer = await self._agents.run_turn(context, profile, prompt, validator, tools)
                outcome = Outcome("completed", now_ms(), answer)
            except Exception as error:
                outcome = self._attempt.convert_error(error)
        conclusion = await self._finalize_once(context, outcome)
        if conclusion.outcome.status == "completed":
            del self._checkpoint_keys[context.node or ""]
        return conclusion.outcome, conclusion.ref

    async def abort_turn(self, context: WorkflowContext, outcome: Outcome) -> str | None:
        context = narrow_context(context)
        if self._find_start(context) and (context.node, context.round) not in self._finalized:
            return (await self._finalize_once(context, outcome)).ref
        return None

    def is_replaying(self, context: WorkflowContext) -> bool:
        context = narrow_context(context)
        source = self._continued.get((context.node, context.round))
        return source is not None and self._get_progress(context).response_count == source.response_count

    def has_unknown_call(self, archive_ref: str) -> bool:
        return archive_ref in self._refs_with_unknown_call

    def cancel_finalizations(self) -> None:
        for task in self._finalizations.values():
            task.cancel()

    async def _start_turn(self, context: ExecutionContext, profile: str, prompt: str) -> None:
        if self._find_start(context) is None:
            if (policy := self._policies.get(profile)) is None:
                raise ExecutionFailed("unknown_profile", f"There is no profile {profile} that its submitter could use.")
            start = TurnStart(await self._attempt.recorder.commit_with(attempts.read_last_seq), policy)
            self._starts[context.node, context.round] = start
            context.save_checkpoint(TURN_START_KEY, start)
            context.emit(ExecutionRequested("turn", Payload(prompt)))

    async def _continue_turn(self, context: ExecutionContext, earlier_progress: TurnProgress | None) -> None:
        """Seeds the turn from this execution's previous try of the node, or else from `earlier_progress`."""
        path = context.node or ""
        other_tries = {round: keys for round, keys in self._checkpoint_keys[path].items() if round != context.round}
        progress = find_latest_progress(self._attempt.execution.id, path, other_tries) or earlier_progress
        if progress and await can_continue(self._attempt.db, progress):
            await copy_turn_checkpoints(context, progress)
            self._continued[context.node, context.round] = progress

    def _get_progress(self, context: ExecutionContext) -> TurnProgress:
        keys = self._checkpoint_keys.get(context.node or "", {}).get(context.round, set())
        return TurnProgress(self._attempt.execution.id, context.node, context.round, keys)

    def _find_start(self, context: ExecutionContext) -> TurnStart | None:
        return self._starts.get((context.node, context.round)) or context.load_checkpoint(TURN_START_KEY, TurnStart)

    async def _finalize_once(self, context: ExecutionContext, outcome: Outcome) -> TurnConclusion:
        """If a timeout or a cancel arrives during the archive's write, the write finishes and its outcome applies."""
        key = context.node, context.round
        if key not in self._finalizations:
            self._finalizations[key] = asyncio.create_task(self._finalize_turn(context, outcome))
        conclusion = await asyncio.shield(self._finalizations[key])
        del self._finalizations[key]
        self._starts.pop(key, None)
        self._continued.pop(key, None)
        self._finalized.add(key)
        return conclusion

    async def _finalize_turn(self, context: ExecutionContext, outcome: Outcome) -> TurnConclusion:
        conclusion = context.load_checkpoint(CONCLUSION_KEY, TurnConclusion)
        summary = context.load_checkpoint(TURN_SUMMARY_KEY, Summary)
        if conclusion is None or summary is None:
            start = self._find_start(context)
            assert start is not None, "a turn is finalized only after its start"
            conclusion, (summary, checksum) = await finalize_turn(self._archive_writer, context, start, outcome)
            self.summary += summary
            self._root.save_checkpoint(_TOTAL_SUMMARY_KEY, self.summary)
            context.save_checkpoint(TURN_SUMMARY_KEY, summary)
            await self._attempt.recorder.commit_with(attempts.commit_archive, conclusion.ref, checksum)
        if summary.statuses.get("unknown") or self._get_progress(context).has_unknown_effect:
            self._refs_with_unknown_call.add(conclusion.ref)
        return conclusion


def narrow_context(context: WorkflowContext) -> ExecutionContext:
    assert isinstance(context, ExecutionContext), "the scheduler passes back only the contexts that it was given"
    return context
