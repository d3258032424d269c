"""Sends execution ids to Temporal. Its workflow delivers each id to a worker, and to another if that one dies.

The names of the workflow, its signal and its activity are stored in Temporal, and must not change.
"""

import asyncio
import logging
import os
from datetime import timedelta

from temporalio import workflow
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig, TelemetryFilter
from temporalio.service import RPCError

from wakeline.config import TemporalConfig
from wakeline.core.errors import UnavailableError

ACTIVITY_NAME = "execute"
HEARTBEAT_INTERVAL = timedelta(seconds=2)
# Longer than a lease by one heartbeat, so a dead worker's lease has expired by the time its work is delivered again.
_HEARTBEAT_TIMEOUT = timedelta(seconds=8)
# A worker can die while it holds a workflow task, which delays that execution for this long.
_TASK_TIMEOUT = timedelta(seconds=4)
_RPC_TIMEOUT = timedelta(seconds=5)


@workflow.defn(name="wakeline.command", sandboxed=False)
class DeliveryWorkflow:
    def __init__(self) -> None:
        self._is_due = True

    @workflow.signal
    def ready(self) -> None:
        """Requests another delivery. An execution may become ready just after a worker found that it was not."""
        self._is_due = True

    @workflow.run
    async def run(self, execution_id: str) -> None:
        while self._is_due:
            self._is_due = False
            await workflow.execute_activity(
                ACTIVITY_NAME,
                execution_id,
                start_to_close_timeout=timedelta(days=3650),
                heartbeat_timeout=_HEARTBEAT_TIMEOUT,
                retry_policy=RetryPolicy(timedelta(milliseconds=200), maximum_interval=timedelta(seconds=2)),
            )


class TemporalDispatcher:
    """Connects when first used, so a process starts and accepts work while Temporal is down."""

    def __init__(self, settings: TemporalConfig) -> None:
        self._settings = settings
        self._client: Client | None = None
        # The SDK's core would otherwise write to the terminal itself, unmasked.
        logs = LoggingConfig(TelemetryFilter("ERROR", "ERROR"), LogForwardingConfig(logging.getLogger("temporal")))
        self._runtime = Runtime(telemetry=TelemetryConfig(logging=logs))
        self._connect_lock = asyncio.Lock()

    async def get_client(self) -> Client:
        settings = self._settings
        async with self._connect_lock:
            try:
                self._client = self._client or await Client.connect(
                    settings.address or "",
                    namespace=settings.namespace,
                    tls=settings.uses_tls,
                    api_key=os.environ.get(settings.api_key_env or "", "").strip() or None,
                    connect_timeout=_RPC_TIMEOUT,
                    runtime=self._runtime,
                )
            except RuntimeError as error:
                raise self._make_unavailable_error(error) from None
        return self._client

    async def check_connection(self) -> None:
        request = DescribeNamespaceRequest(namespace=self._settings.namespace)
        try:
            await (await self.get_client()).workflow_service.describe_namespace(request, timeout=_RPC_TIMEOUT)
        except RPCError as error:
            raise self._make_unavailable_error(error) from None

    async def deliver(self, execution_id: str) -> None:
        """Guarantees that a worker will try to claim the execution after this call."""
        await self._start_workflow(execution_id, signal="ready")

    async def ensure_delivery(self, execution_id: str) -> None:
        """Like `deliver`, but does nothing if a delivery is pending, so it may be repeated while workers are busy."""
        await self._start_workflow(execution_id, signal=None)

    async def _start_workflow(self, execution_id: str, signal: str | None) -> None:
        try:
            await (await self.get_client()).start_workflow(
                DeliveryWorkflow.run,
                execution_id,
                # The id includes the queue, so that an open workflow on a former, unpolled queue is not reused.
                id=f"{self._settings.task_queue}/{execution_id}",
                task_queue=self._settings.task_queue,
                task_timeout=_TASK_TIMEOUT,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                start_signal=signal,
                rpc_timeout=_RPC_TIMEOUT,
            )
        except RPCError as error:
            raise self._make_unavailable_error(error) from None

    def _make_unavailable_error(self, error: Exception) -> UnavailableError:
        return UnavailableError("temporal_unavailable", f"Temporal at {self._settings.address} is unavailable: {error}")
