"""The guard that keeps a side effect from running twice, for agents' tool calls and workflow nodes alike."""

from dataclasses import dataclass

from wakeline.core.context import CheckpointStore


@dataclass(frozen=True, slots=True)
class SideEffectGuard:
    """Records under the checkpoint `key` that a side effect has started.

    If an attempt finds that checkpoint and no result, the outcome is unknown and the effect must not be repeated.
    """

    checkpoints: CheckpointStore
    key: str

    @property
    def was_started(self) -> bool:
        """Whether an earlier attempt started the side effect. The current attempt's own start is not visible."""
        return bool(self.checkpoints.load_checkpoint(self.key, bool))

    async def commit_start(self) -> None:
        """Returns once the start is durable. The side effect may run only after that."""
        self.set_started(True)
        await self.checkpoints.commit()

    def set_started(self, is_started: bool) -> None:
        """Saves the checkpoint without waiting, for an effect that an external program runs by itself."""
        self.checkpoints.save_checkpoint(self.key, is_started)
