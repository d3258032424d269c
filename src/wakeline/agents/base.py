"""The interface between the runtime and an agent."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from wakeline.config import Profile
from wakeline.core.context import AgentContext, TurnHistory
from wakeline.tools.base import ExecutionWorkspace


class NativeThread(Protocol):
    """An external agent's conversation, stored in `home`. Unless `is_persistent`, it lasts for a single turn."""

    @property
    def home(self) -> Path: ...

    @property
    def is_persistent(self) -> bool: ...

    async def load_native_id(self) -> str | None:
        """Returns the program's id for the thread, or None if the program has not stored a turn yet."""

    async def save_native_id(self, native_id: str) -> None: ...


class AnswerValidator(Protocol):
    """Validates a turn's answer against `output_schema`."""

    @property
    def output_schema(self) -> dict[str, Any]: ...

    async def __call__(self, answer: str) -> str | None:
        """Returns a correction prompt, or None if `answer` is valid. Raises `ExecutionFailed` to end the turn."""


@dataclass(frozen=True, slots=True)
class Turn:
    """The input of one agent turn."""

    prompt: str
    profile: Profile
    workspace: ExecutionWorkspace
    memory: TurnHistory
    thread: NativeThread
    validate_answer: AnswerValidator | None = None
    # The `tools` allow-list of an agent node, which narrows the profile's.
    node_tools: tuple[str, ...] | None = None


class Agent(Protocol):
    """Runs turns for the profiles that it has been prepared for."""

    async def prepare(self, profile: Profile) -> None:
        """Does the slow initialization, so that it does not count as working time. May raise `ExecutionBlocked`."""

    async def run(self, turn: Turn, context: AgentContext) -> str:
        """Returns the complete final answer, or raises `ExecutionFailed`. The runtime closes calls left open."""

    async def close(self) -> None: ...
