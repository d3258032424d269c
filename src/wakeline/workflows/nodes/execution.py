"""The services that a node's `execute` method uses during one try."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from wakeline.core.checkpoints import EFFECT_KEY, NodeStart
from wakeline.core.context import WorkflowContext
from wakeline.core.errors import ExecutionFailed
from wakeline.core.side_effects import SideEffectGuard
from wakeline.core.time import DAY
from wakeline.core.turn_progress import TurnProgress
from wakeline.tools.base import ToolEffect, needs_approval
from wakeline.workflows.expressions.fields import Json, Scope, evaluate_fields
from wakeline.workflows.host import WorkflowHost
from wakeline.workflows.nodes.values import PreparedValue, UnusableOutput, prepare_output

APPROVAL_REJECTED = "approval_rejected"

_MAX_CONCURRENT_EFFECTS = 64
_APPROVAL_TIMEOUT = 7 * DAY
_APPROVAL_REQUESTED_KEY = "asked"


@dataclass(slots=True)
class OpenNode:
    """A node or an iteration that has started and not ended.

    `awaits_result` is true from the start of a side effect that must not be repeated until its result is known.
    """

    path: str
    context: WorkflowContext
    start: NodeStart
    archive_ref: str | None = None
    awaits_result: bool = False
    is_idempotent: bool = False

    @property
    def round(self) -> str:
        return f"{self.start.round}.{self.start.number}"

    @property
    def try_context(self) -> WorkflowContext:
        """The context of the current try, whose checkpoints no other try sees."""
        return self.context.for_node(self.path, self.round)

    @property
    def effect_guard(self) -> SideEffectGuard:
        """The guard of the current try's side effect."""
        return SideEffectGuard(self.try_context, EFFECT_KEY)


@dataclass(frozen=True, slots=True)
class SharedResources:
    """What all nodes of one execution share. `agent_slots` has a semaphore for each profile."""

    secret_names: set[str]
    effect_slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_MAX_CONCURRENT_EFFECTS))
    agent_slots: dict[str, asyncio.Semaphore] = field(default_factory=dict)


@dataclass(slots=True)
class NodeTry:
    """One try of a node.

    `inputs` is the result of `resolve_inputs` in `scope`, with a placeholder for each secret. `timeout` is the node's.
    `progress` is the turn of an earlier execution that an agent node continues.
    """

    host: WorkflowHost
    shared: SharedResources
    open_node: OpenNode
    context: WorkflowContext
    scope: Json
    inputs: Json
    timeout: int | None
    progress: TurnProgress | None

    async def prepare_output(self, output: Json) -> PreparedValue:
        return await prepare_output(self.host, output)

    async def resolve_with_secrets(self, resolve_inputs: Callable[[Scope], Json]) -> Json:
        """Returns the inputs with the values of secrets. They must not be recorded."""
        secrets = self.host.get_secrets(self.shared.secret_names)
        return await evaluate_fields(self.host.cpu_queue, resolve_inputs, self.scope | {"secrets": secrets})

    async def request_approval(self, tool: str, arguments: Json, timeout: int | None = None) -> str | None:
        """Waits for a decision, and returns who approved. Raises `approval_rejected` on a rejection or a timeout."""
        timeout = timeout or _APPROVAL_TIMEOUT
        decision = await self.context.request_approval("approval", tool, arguments, timeout=timeout)
        if decision.verdict == "rejected":
            attribution = f"{decision.by} rejected it." if decision.by else ""
            raise ExecutionFailed(APPROVAL_REJECTED, f"{attribution} {decision.reason or ''}".strip())
        return decision.by

    async def authorize_call(self, tool: str, arguments: Json, effect: ToolEffect) -> None:
        """Requests approval if the workspace requires it for `effect`."""
        config = self.host.workspace.config
        # An earlier attempt's request stays valid even if the config has changed since.
        was_requested = self.context.load_checkpoint(_APPROVAL_REQUESTED_KEY, bool)
        if was_requested or needs_approval(effect, config.approval, config):
            self.context.save_checkpoint(_APPROVAL_REQUESTED_KEY, True)
            await self.request_approval(tool, arguments)

    async def run_side_effect(
        self,
        action: Callable[[], Awaitable[Json]],
        *,
        is_repeatable: bool,
        commits_start: bool = False,
        wait_until_ready: Callable[[], Awaitable[None]] | None = None,
        is_result: Callable[[ExecutionFailed], bool] = lambda error: not isinstance(error, UnusableOutput),
    ) -> PreparedValue:
        """Runs `action` within the node's timeout, and returns its output. `wait_until_ready` is not timed.

        Unless `is_repeatable`, the start is committed first, and a failure then has an unknown outcome, except for an
        error that `is_result` identifies as the command's, the server's or the tool's own answer. With
        `commits_start`, nothing is committed first, since `action` calls `commit_effect_start` before its effect.
        """
        open_node = self.open_node
        async with self.shared.effect_slots, self.context.enter_step():
            if not commits_start:
                await (self.context.commit() if is_repeatable else open_node.effect_guard.commit_start())
            if wait_until_ready:
                await wait_until_ready()
            # The timeout starts only here, so that a long queue makes no node time out.
            async with apply_timeout(self.context, self.timeout):
                open_node.awaits_result = not is_repeatable
                try:
                    output = await action()
                except ExecutionFailed as error:
                    if is_result(error):
                        open_node.awaits_result = False
                    raise
            # Inside the step, so that a draining worker does not stop between the result and its record.
            return await self.prepare_output(output)

    async def commit_effect_start(self) -> None:
        """Marks the point from which an `action` that began as repeatable must not be repeated."""
        await self.open_node.effect_guard.commit_start()
        self.open_node.awaits_result = True


def apply_timeout(
    context: WorkflowContext, timeout: int | None
) -> contextlib.AbstractAsyncContextManager[WorkflowContext]:
    return context.limit_working_time(timeout) if timeout else contextlib.nullcontext(context)
