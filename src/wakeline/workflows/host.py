"""The interfaces through which the scheduler and the nodes reach the runtime, beyond their `WorkflowContext`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from wakeline.agents.base import AnswerValidator
from wakeline.core.checkpoints import EncodedNodeResult, NodeResult
from wakeline.core.context import WorkflowContext
from wakeline.core.cpu_queue import CpuQueue
from wakeline.core.payload import Payload
from wakeline.core.records import Outcome
from wakeline.core.turn_progress import TurnProgress
from wakeline.tools.base import ExecutionWorkspace
from wakeline.tools.toolkit import Toolkit


class AgentTurns(Protocol):
    """Runs the turns of agent nodes. `node_turns.py` implements it."""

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
        """Runs an agent, and returns its outcome and the ref of its archive.

        It continues this execution's previous try of the node, or else `progress`. `tools` narrows the profile's.
        `on_approval_wait` is called whenever it starts to wait for a person's decision.
        """

    def is_replaying(self, context: WorkflowContext) -> bool:
        """Whether the node's turn continues an earlier try, and has not received a new response yet."""

    def has_unknown_call(self, archive_ref: str) -> bool:
        """Whether the finished turn with `archive_ref` made a tool call whose outcome is unknown."""

    async def abort_turn(self, context: WorkflowContext, outcome: Outcome) -> str | None:
        """Archives the node's turn with `outcome` and returns the ref, or returns None if no turn had started."""


class WorkflowHost(Protocol):
    """One attempt of a workflow's execution. `runner.py` implements it."""

    @property
    def execution_id(self) -> str: ...

    @property
    def toolkit(self) -> Toolkit: ...

    @property
    def workspace(self) -> ExecutionWorkspace: ...

    @property
    def turns(self) -> AgentTurns: ...

    @property
    def cpu_queue(self) -> CpuQueue: ...

    async def redact_large_value(self, value: Any, data: bytes) -> Payload:
        """Redacts a large `value`, whose JSON is `data`, for an event."""

    async def decode_result(self, path: str, result: EncodedNodeResult) -> NodeResult:
        """Returns `result`, the checkpoint of `path`, with its whole output decoded."""

    def get_secrets(self, names: Iterable[str]) -> dict[str, str]:
        """Returns the current values of the workspace's secrets. Raises `missing_secret` if one is unavailable."""

    async def register_input_secrets(self, context: WorkflowContext, inputs: dict[str, Any]) -> None:
        """Masks a subflow's `inputs` that have sensitive names in all later events, also those of later attempts."""

    def convert_error(self, error: Exception) -> Outcome:
        """Returns the outcome for `error`, with a masked message. Raises `error` if it must end the whole attempt."""

    def get_max_concurrent(self, profile: str) -> int:
        """Returns the profile's `max_concurrent`, or 0 if there is no such profile."""

    async def withdraw_approvals(self, context: WorkflowContext) -> None:
        """Closes the open approval requests of the node and of all nodes in it."""
