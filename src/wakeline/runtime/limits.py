"""Applies `max_concurrent` and the budgets to model requests, and prices the responses."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Protocol

from msgspec.structs import replace

from wakeline.config import Config
from wakeline.config.pricing import Pricer, find_listed_pricer
from wakeline.core.checkpoints import USAGE_KEY, build_checkpoint_name
from wakeline.core.concurrency import FairSemaphore
from wakeline.core.errors import ExecutionBlocked
from wakeline.core.events import ModelResponded, Usage
from wakeline.redaction.redactor import MAX_LABEL_CHARS
from wakeline.runtime.attempt import Attempt
from wakeline.storage import attempts


class ConcurrencyLimiter(Protocol):
    """Limits the concurrent requests to each profile's model."""

    async def acquire_permit(self, profile: str, limit: int, owner: str) -> Callable[[], None]:
        """Waits for one of `limit` permits, round-robin by `owner`. Returns the function that releases it."""


class LocalConcurrencyLimiter:
    """The `ConcurrencyLimiter` of a standalone server."""

    def __init__(self) -> None:
        self._semaphores: dict[str, FairSemaphore] = {}

    async def acquire_permit(self, profile: str, limit: int, owner: str) -> Callable[[], None]:
        semaphore = self._semaphores.setdefault(profile, FairSemaphore(limit))
        await semaphore.acquire(owner)
        return semaphore.release


class UsageTracker:
    """Admits and charges the model requests of one agent turn. `pricer` is None if the model's price is unknown."""

    def __init__(
        self,
        config: Config,
        limiter: ConcurrencyLimiter,
        attempt: Attempt,
        node: str | None,
        profile_name: str,
        pricer: Pricer | None,
    ) -> None:
        self._limits = config.limits
        self._limiter = limiter
        self._attempt = attempt
        self._profile_name = profile_name
        self._profile = config.profiles[profile_name]
        self._pricer = pricer
        # The checkpoints with the totals of the execution, and of the top-level node that contains this turn.
        self._usage_checkpoint_names = [USAGE_KEY]
        if node:
            rerun_iteration = attempt.execution.workflow.rerun_iteration
            prefix = f"{rerun_iteration}." if rerun_iteration else ""
            top_level_path = prefix + node.removeprefix(prefix).partition(".")[0]
            self._usage_checkpoint_names.append(build_checkpoint_name(top_level_path, USAGE_KEY))

    @property
    def has_budget(self) -> bool:
        return self._limits.has_budget

    @contextlib.asynccontextmanager
    async def admit_request(
        self,
        queue_wait_context: contextlib.AbstractContextManager[None],
        get_unrecorded: Callable[[], list[ModelResponded]],
    ) -> AsyncIterator[None]:
        """Waits for a permit inside `queue_wait_context`, and checks the budgets including `get_unrecorded()`."""
        owner = self._attempt.execution.owner
        with queue_wait_context:
            release = await self._limiter.acquire_permit(self._profile_name, self._profile.max_concurrent, owner)
        try:
            if self.has_budget:
                await self.check_budget(sum(self._add_cost(event).cost_usd or 0 for event in get_unrecorded()))
            yield
        finally:
            # The response has been charged by then, so the next holder of the permit sees its cost.
            asyncio.get_running_loop().call_soon(self._release_permit, release)

    def charge_response(self, event: ModelResponded) -> ModelResponded:
        """Adds the response to the totals, and returns it with its cost and profile."""
        usage = self._add_cost(event)
        for name in self._usage_checkpoint_names:
            self._attempt.add_usage(name, usage)
        if self._limits.user_usd_per_month is not None:
            self._attempt.recorder.flush_soon()
        return replace(event, usage=usage, profile=self._profile_name)

    async def record_model(self, model: str) -> None:
        """Prices responses that name no model as `model`, and stores it as the model of a session's turn."""
        self._pricer = self._find_pricer(model)
        if self._attempt.execution.kind == "turn":
            recorder = self._attempt.recorder
            await recorder.commit_with(
                attempts.update_model, model=recorder.redactor.mask_text(model)[:MAX_LABEL_CHARS]
            )
        if self.has_budget and self._pricer is None:
            raise ExecutionBlocked(
                "price_unknown",
                f"[limits] has a budget, but the price of the model {model} is not known. "
                f"Add price = {{input = …, output = …}} to [profiles.{self._profile_name}].",
            )

    async def check_budget(self, unrecorded_usd: float = 0) -> None:
        execution_usd = self._attempt.add_usage(USAGE_KEY, Usage()).cost_usd or 0
        if (limit := self._limits.user_usd_per_month) is not None:
            # As a write, this read is ordered after every charge that is still being committed.
            month_usd = await self._attempt.recorder.commit_with(attempts.read_month_cost)
            _require_below("user_usd_per_month", limit, month_usd + unrecorded_usd)
        if (limit := self._limits.execution_usd) is not None:
            _require_below("execution_usd", limit, execution_usd + unrecorded_usd)

    def _add_cost(self, event: ModelResponded) -> Usage:
        pricer = self._find_pricer(event.model) if event.model else self._pricer
        # A response without reported tokens has an unknown cost, not a cost of zero.
        return replace(event.usage, cost_usd=pricer(event.usage)) if pricer and any(event.usage.tokens) else event.usage

    def _find_pricer(self, model: str) -> Pricer | None:
        """The profile's `price` applies to every model. An unlisted model is priced like the turn's model."""
        provider = self._profile.provider
        listed = None if self._profile.price else find_listed_pricer(provider, model.removeprefix(f"{provider}/"))
        return listed or self._pricer

    def _release_permit(self, release: Callable[[], None]) -> None:
        if self._limits.user_usd_per_month is not None:
            self._attempt.recorder.flush()
        release()


def _require_below(config_key: str, limit_usd: float, spent_usd: float) -> None:
    if spent_usd >= limit_usd:
        raise ExecutionBlocked(
            "budget_exceeded",
            f"${spent_usd:.4f} is spent, and [limits] {config_key} is ${limit_usd:g}; raise it, and retry.",
        )
