"""A server's dispatch in a cluster. It sends executions to the workers, and itself ends only canceled ones."""

import contextlib
from collections.abc import AsyncIterator

from wakeline.config import Config
from wakeline.core.concurrency import run_in_background, run_periodically
from wakeline.core.notifications import NotificationBus, Topic
from wakeline.db.database import Database
from wakeline.runtime.dispatch.local import LocalDispatcher
from wakeline.runtime.dispatch.temporal.dispatcher import TemporalDispatcher
from wakeline.runtime.dispatch.temporal.membership import join_cluster
from wakeline.runtime.dispatch.temporal.text_streams import StreamMirror
from wakeline.runtime.executor import Executor
from wakeline.storage import attempts, executions

_TOPICS: tuple[Topic, ...] = ("appended", "ended", "signaled", "retaken", "notable", "text", "echo")
_SCAN_SECONDS = 3
# While workers are behind, the oldest executions are already being delivered, and the rest can wait for a later scan.
_SCAN_BATCH_SIZE = 50


@contextlib.asynccontextmanager
async def dispatch_to_workers(
    config: Config, db: Database, bus: NotificationBus, executor: Executor, mirror: StreamMirror
) -> AsyncIterator[LocalDispatcher]:
    temporal = TemporalDispatcher(config.temporal)

    async def end_if_canceled(execution_id: str) -> None:
        # A cancel is published even if its commit failed, and then the execution is still for a worker to run.
        execution = await db.read(executions.find_execution, execution_id)
        if execution and execution.queue.cancel_requested:
            await executor.execute(execution_id)

    async def deliver_missed() -> None:
        # Temporal never received these, or has lost them.
        orphaned_ids = await db.read(attempts.list_orphaned_ids)
        startable_ids = await db.read(attempts.list_startable_ids, config.limits.user_concurrency)
        for execution_id in (*orphaned_ids, *startable_ids[:_SCAN_BATCH_SIZE]):
            await temporal.ensure_delivery(execution_id)

    local = LocalDispatcher(executor, end_if_canceled)
    with bus.subscribe(
        {"text": mirror.add_fragment, "ended": mirror.discard_streams, "retaken": mirror.discard_streams}
    ):
        async with (
            join_cluster(config, bus, local, temporal, _TOPICS, mirror.request_resend),
            run_in_background(run_periodically(_SCAN_SECONDS, deliver_missed)),
        ):
            yield local
