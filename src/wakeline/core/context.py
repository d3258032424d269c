"""The interfaces through which agents and workflows reach the runtime. They hide storage and HTTP.

After a crash, work runs again from its beginning and skips each step that has a checkpoint. Events and checkpoints
become durable in order, and those created with no `await` between them are committed together.
"""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Protocol, Self, TypeVar

from wakeline.core.archive import Archive
from wakeline.core.events import Event, ModelResponded
from wakeline.core.grants import GrantScope
from wakeline.core.messages import Message
from wakeline.core.records import Decision

T = TypeVar("T")


class EventSink(Protocol):
    """Receives the output of running work."""

    def emit(self, event: Event) -> None:
        """Redacts and records `event`."""

    def stream_text(self, chunk: str) -> None:
        """Streams `chunk` to subscribers without storing it. `ends_text_stream` defines which events end the stream."""


class CheckpointStore(Protocol):
    """Holds exact, encrypted working data for later attempts."""

    def save_checkpoint(self, key: str, value: object) -> None: ...

    def load_checkpoint(self, key: str, kind: type[T]) -> T | None:
        """Returns the value that an earlier attempt saved under `key`, or None."""

    async def commit(self) -> None:
        """Returns once all events and checkpoints so far are durable. It must precede every side effect."""


class StepControl(Protocol):
    """The points at which work waits for a pause, a worker's shutdown or a person."""

    async def wait_if_paused(self) -> None: ...

    def enter_step(self) -> AbstractAsyncContextManager[None]:
        """Waits if paused, then surrounds work that a draining worker lets finish.

        The step's outcome must be recorded before the next `await`.
        """

    async def request_approval(
        self, key: str, tool: str, arguments: Any, *, timeout: int, grant_scope: GrantScope | None = None
    ) -> Decision:
        """Waits for a person's decision. An approval may cover the calls in `grant_scope` for the whole session."""


class ModelLimits(Protocol):
    """Applies budgets and concurrency limits to an agent's model requests."""

    @property
    def owner(self) -> str:
        """The user whose limits apply."""

    @property
    def has_budget(self) -> bool:
        """Whether `[limits]` has a budget, for which unreported tokens must be estimated."""

    async def check_budget(self) -> None:
        """Raises `ExecutionBlocked` if a budget has been reached."""

    def admit_model_request(
        self, get_unrecorded_responses: Callable[[], list[ModelResponded]] = list
    ) -> AbstractAsyncContextManager[None]:
        """Surrounds a model request: waits for a permit under `max_concurrent`, then checks the budgets.

        `get_unrecorded_responses` returns the responses that count toward the budgets but have not been emitted yet.
        """

    async def record_model(self, model: str) -> None:
        """Records the model that an external agent uses. Raises `ExecutionBlocked` if a budget lacks its price."""

    def suspend_timeout(self) -> AbstractContextManager[None]:
        """Surrounds a wait for capacity, which does not count as the turn's working time."""


class AgentContext(EventSink, CheckpointStore, StepControl, ModelLimits, Protocol):
    """What an agent needs for one turn."""


class WorkflowContext(EventSink, CheckpointStore, StepControl, Protocol):
    """What the workflow scheduler needs for one execution or node."""

    def for_node(self, node: str, round: str = "") -> Self:
        """Returns the context of the node at the path `node`. Each try, named `round`, has its own checkpoints."""

    def limit_working_time(self, working_time: int) -> AbstractAsyncContextManager[Self]:
        """Yields a context whose work fails with the code `timeout` after `working_time` milliseconds.

        Waiting for a person does not count, and the time that earlier attempts used does.
        """


class TurnHistory(Protocol):
    """An agent's access to the earlier turns of its session."""

    async def load_history(self, max_chars: int, replay_turns: int) -> list[Message]:
        """Returns at most `max_chars` characters of earlier turns. The last `replay_turns` include their tool calls."""

    async def load_archive(self, *, ref: str | None, trace_key: str | None) -> Archive:
        """Raises the `WakelineError` that the HTTP API would respond with."""
