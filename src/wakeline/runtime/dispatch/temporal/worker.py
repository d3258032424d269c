"""A worker takes execution ids from Temporal, and runs them with the same executor as a standalone server.

An execution moves to another worker only when both Temporal's heartbeat and the database lease have expired. So an
outage of Temporal disturbs nothing that is running, and a second delivery loses its claim. A worker that cannot reach
the database returns its deliveries, or its heartbeats would keep them from the workers that can.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import FixedSizeSlotSupplier, PollerBehaviorSimpleMaximum, Worker, WorkerTuner

from wakeline.config import Config
from wakeline.core.concurrency import run_in_background, run_periodically
from wakeline.core.errors import UnavailableError
from wakeline.core.notifications import NotificationBus, Topic
from wakeline.db.database import Database
from wakeline.runtime.dispatch.local import LocalDispatcher
from wakeline.runtime.dispatch.temporal.backlog import FairBacklog
from wakeline.runtime.dispatch.temporal.dispatcher import (
    ACTIVITY_NAME,
    HEARTBEAT_INTERVAL,
    DeliveryWorkflow,
    TemporalDispatcher,
)
from wakeline.runtime.dispatch.temporal.lease import RENEWAL_SECONDS, WorkerLease
from wakeline.runtime.dispatch.temporal.membership import join_cluster
from wakeline.runtime.dispatch.temporal.slots import SlotSupplier
from wakeline.runtime.dispatch.temporal.text_streams import StreamBroadcaster
from wakeline.runtime.executor import Executor
from wakeline.storage import attempts, cluster

log = logging.getLogger(__name__)

_TOPICS: tuple[Topic, ...] = ("signaled", "decided", "freed", "listening")
_RECONNECT_SECONDS = 2
_SHUTDOWN_SECONDS = 5


class ClusterWorker:
    """`executor` must use the runner id of `lease`, report its waits to `slots`, and stream to `broadcaster`."""

    def __init__(
        self,
        config: Config,
        db: Database,
        bus: NotificationBus,
        executor: Executor,
        lease: WorkerLease,
        slots: SlotSupplier,
        broadcaster: StreamBroadcaster,
    ) -> None:
        self._config = config
        self._settings = config.temporal
        self._db = db
        self._bus = bus
        self._lease = lease
        self._slots = slots
        self._broadcaster = broadcaster
        self._local = LocalDispatcher(executor)
        self._temporal = TemporalDispatcher(config.temporal)
        self._backlog = FairBacklog(db, config.limits.user_concurrency)
        self._is_draining = False

    async def wait_for_temporal(self) -> None:
        while True:
            try:
                await self._temporal.get_client()
                return
            except UnavailableError as error:
                log.warning("%s", error.message)
                await asyncio.sleep(_RECONNECT_SECONDS)

    @contextlib.asynccontextmanager
    async def run(self) -> AsyncIterator[asyncio.Task[None]]:
        """Yields a task that ends only if Temporal permanently rejects this worker. It drains when the block ends."""
        await self._lease.renew()
        resend_streams = self._broadcaster.resend_all
        with self._bus.subscribe({"listening": lambda _: resend_streams()}):
            async with (
                run_in_background(run_periodically(RENEWAL_SECONDS, self._lease.renew)),
                join_cluster(self._config, self._bus, self._local, self._temporal, _TOPICS, resend_streams),
            ):
                poller = await self._create_poller()
                try:
                    yield asyncio.create_task(poller.run())
                finally:
                    self._is_draining = True
                    shutdown = asyncio.create_task(poller.shutdown())
                    await asyncio.gather(*map(self._drain_and_release, self._local.tasks))
                    await asyncio.wait([shutdown], timeout=_SHUTDOWN_SECONDS)
        self._db.write_best_effort(cluster.remove_runner, self._lease.runner_id)

    async def _create_poller(self) -> Worker:
        return Worker(
            await self._temporal.get_client(),
            task_queue=self._settings.task_queue,
            identity=self._lease.runner_id,
            workflows=[DeliveryWorkflow],
            activities=[self._run_activity],
            # A cached workflow is tied to its worker, and would wait for a dead one.
            max_cached_workflows=0,
            # One poller each: a task that is sent to an open poll of a frozen worker is delayed until its timeout.
            workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            max_heartbeat_throttle_interval=HEARTBEAT_INTERVAL,
            graceful_shutdown_timeout=timedelta(milliseconds=self._settings.drain, seconds=_SHUTDOWN_SECONDS),
            tuner=WorkerTuner.create_composite(
                workflow_supplier=FixedSizeSlotSupplier(16),
                activity_supplier=self._slots,
                local_activity_supplier=FixedSizeSlotSupplier(1),
                nexus_supplier=FixedSizeSlotSupplier(1),
            ),
        )

    @activity.defn(name=ACTIVITY_NAME)
    async def _run_activity(self, execution_id: str) -> None:
        """Sends heartbeats while the execution runs. If Temporal abandons this activity, the execution continues."""
        lease_valid, is_done = self._lease.is_valid, False
        chosen_id = await self._choose_execution(execution_id) if lease_valid.is_set() else execution_id
        if lease_valid.is_set() and not self._is_draining:
            if chosen_id != execution_id:
                self._slots.occupy_slot(self._local.deliver(chosen_id))
                raise ApplicationError("The slot went to another user.", category=ApplicationErrorCategory.BENIGN)
            with self._slots.transfer_slot(work := self._local.deliver(execution_id)):
                while lease_valid.is_set() and not (is_done := await _wait_for_task(work)):
                    activity.heartbeat()
        if self._is_draining or not is_done:
            reason = "is stopping" if self._is_draining else "cannot reach the database"
            raise ApplicationError(f"The worker {reason}.", category=ApplicationErrorCategory.BENIGN)

    async def _choose_execution(self, delivered_id: str) -> str:
        """Fairness is skipped while the database is slow or unavailable, since the activity must send heartbeats."""
        try:
            return await asyncio.wait_for(
                self._backlog.choose_execution(delivered_id), HEARTBEAT_INTERVAL.total_seconds()
            )
        except (UnavailableError, TimeoutError):
            return delivered_id

    async def _drain_and_release(self, execution_id: str) -> None:
        await self._local.stop_execution(execution_id, self._settings.drain)
        with contextlib.suppress(UnavailableError):
            await self._db.write(attempts.release_execution, execution_id, self._lease.runner_id)


async def _wait_for_task(work: asyncio.Task[None]) -> bool:
    await asyncio.wait([work], timeout=HEARTBEAT_INTERVAL.total_seconds() / 2)
    return work.done()
