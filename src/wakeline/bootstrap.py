"""The only module that constructs services and connects them to each other."""

import contextlib
import importlib.util
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from wakeline.auth.access import AccessControl
from wakeline.config import Config
from wakeline.core.concurrency import BackgroundTask, run_in_background, run_periodically
from wakeline.core.errors import InvalidInputError
from wakeline.core.ids import generate_id
from wakeline.core.notifications import NotificationBus
from wakeline.core.urls import DEFAULT_URL
from wakeline.executions.control import ExecutionControl
from wakeline.executions.queries import ExecutionQueries
from wakeline.executions.reports import ReportService
from wakeline.executions.runs import RunQueries
from wakeline.ingest.otlp.service import SpanIngestor
from wakeline.ingest.transcripts.service import TurnImporter
from wakeline.maintenance.garbage_collector import GarbageCollector
from wakeline.redaction.redactor import Redactor
from wakeline.runtime.agent_runner import AgentRegistry, AgentRunner
from wakeline.runtime.attempt import Attempt
from wakeline.runtime.dispatch.local import LocalDispatcher, dispatch_locally
from wakeline.runtime.environment import ExecutionEnvironment
from wakeline.runtime.executor import Executor
from wakeline.runtime.finalization import ArchiveWriter
from wakeline.runtime.limits import ConcurrencyLimiter, LocalConcurrencyLimiter
from wakeline.runtime.text_streams import TextStreamRegistry
from wakeline.sessions.history import SessionHistory
from wakeline.sessions.runner import TurnRunner
from wakeline.sessions.service import SessionService
from wakeline.sessions.turns import TurnService
from wakeline.storage.store import Store
from wakeline.streaming.subscriptions import SubscriptionService
from wakeline.tools.toolkit import Toolkit

if TYPE_CHECKING:
    import asyncio

    from wakeline.workflows.library import WorkflowLibrary
    from wakeline.workflows.queries import WorkflowQueries
    from wakeline.workflows.runner import WorkflowRunner
    from wakeline.workflows.service import WorkflowService

_ORPHAN_SCAN_SECONDS = 2


@dataclass(frozen=True)
class ProcessResources:
    """What a process opens before it builds its services. `store` must publish its commits on `bus`."""

    config: Config
    store: Store
    bus: NotificationBus
    redactor: Redactor
    # No tool may access these.
    hidden_paths: tuple[Path, ...]
    # The definitions of the workflows that every user has, by id.
    built_in_workflows: Mapping[str, str] = field(default_factory=dict)
    # Where this process listens, if it does.
    listen_url: str | None = None


class WorkflowServices(NamedTuple):
    """The services of `wakeline.workflows`."""

    library: "WorkflowLibrary"
    submissions: "WorkflowService"
    queries: "WorkflowQueries"
    runner: "WorkflowRunner"


class Services:
    """The object graph of one server or worker. The keyword arguments are what differs in a cluster."""

    def __init__(
        self,
        resources: ProcessResources,
        *,
        streams: TextStreamRegistry | None = None,
        limiter: ConcurrencyLimiter | None = None,
        runner_id: str | None = None,
        on_wait: Callable[[bool], None] = lambda _: None,
    ) -> None:
        self.config = config = resources.config
        self.store = store = resources.store
        self.db = db = store.db
        self.bus = bus = resources.bus
        self.redactor = redactor = resources.redactor
        self.runner_id = runner_id or generate_id("rnr")
        self.public_url = config.server.public_url or resources.listen_url or DEFAULT_URL
        self._built_in_workflows = resources.built_in_workflows
        streams = streams or TextStreamRegistry()

        self.access = access = AccessControl(store)
        self.history = SessionHistory(db, access)
        self.archive_writer = ArchiveWriter(store)
        self._toolkit = Toolkit(config)
        self._environment = ExecutionEnvironment(
            config, store, resources.hidden_paths, resources.listen_url or self.public_url
        )
        self.agents = AgentRegistry(config, self._toolkit)
        self._agent_runner = AgentRunner(
            self._environment, self.agents, limiter or LocalConcurrencyLimiter(), self.history.create_turn_history
        )
        turn_runner = TurnRunner(self._environment, self._agent_runner, self.archive_writer)
        self.executor = Executor(
            db,
            bus,
            redactor,
            streams,
            {"turn": turn_runner.run_attempt, "workflow": self._run_workflow_attempt},
            runner_id=self.runner_id,
            user_concurrency=config.limits.user_concurrency,
            on_wait=on_wait,
        )

        self.garbage_collector = collector = GarbageCollector(store, self.agents.stop_processes)
        self.executions = ExecutionQueries(db, bus, access, redactor)
        self.control = ExecutionControl(db, self.executions, redactor, collector.collect_after_delete)
        self.runs = RunQueries(db)
        self.reports = ReportService(db, access)
        self.sessions = SessionService(config, db, access, redactor, collector.collect_after_session_delete)
        self.turns = TurnService(config, db, access, redactor)
        self.subscriptions = SubscriptionService(db, bus, access, streams)
        self.span_ingestor = SpanIngestor(config, db, bus, redactor)
        self.turn_importer = TurnImporter(config, db, redactor, self.archive_writer)

    @cached_property
    def workflows(self) -> WorkflowServices:
        """Built on first use, since importing the package would add about 20% to the startup time."""
        from wakeline.workflows.library import WorkflowLibrary
        from wakeline.workflows.queries import WorkflowQueries
        from wakeline.workflows.runner import WorkflowRunner
        from wakeline.workflows.service import WorkflowService

        library = WorkflowLibrary(self.db, self.access, self.redactor, self._built_in_workflows)
        return WorkflowServices(
            library,
            WorkflowService(self.config, self.db, library, self.redactor),
            WorkflowQueries(self.db),
            WorkflowRunner(self._environment, self._agent_runner, self.archive_writer, self._toolkit),
        )

    async def _run_workflow_attempt(self, attempt: Attempt) -> None:
        await self.workflows.runner.run_attempt(attempt)


@contextlib.asynccontextmanager
async def start_server(resources: ProcessResources) -> AsyncIterator[tuple[Services, LocalDispatcher]]:
    """Runs all of a server but its HTTP listener, standalone or in a cluster, for the duration of the block."""
    config, db, bus = resources.config, resources.store.db, resources.bus
    if config.notify.url_env and not config.notify.resolved_url:
        raise InvalidInputError("invalid_config", f"{config.notify.url_env} is not set; set it to the webhook's URL.")
    if config.is_clustered:
        require_temporal_extra()
        from wakeline.runtime.dispatch.temporal.server import dispatch_to_workers
        from wakeline.runtime.dispatch.temporal.text_streams import StreamMirror

        mirror = StreamMirror(db, bus)
        services = Services(resources, streams=mirror)
        dispatch = dispatch_to_workers(config, db, bus, services.executor, mirror)
    else:
        services = Services(resources)
        dispatch = dispatch_locally(config, db, bus, services.executor)
    async with _run_shared_tasks(services), dispatch as dispatcher, run_in_background(*_create_server_tasks(services)):
        yield services, dispatcher


@contextlib.asynccontextmanager
async def start_worker(resources: ProcessResources) -> AsyncIterator[tuple[Services, "asyncio.Task[None]"]]:
    """Runs a cluster's worker for the duration of the block. The task ends only if Temporal rejects the worker."""
    from wakeline.runtime.dispatch.temporal.lease import WorkerLease
    from wakeline.runtime.dispatch.temporal.slots import SlotSupplier
    from wakeline.runtime.dispatch.temporal.text_streams import StreamBroadcaster
    from wakeline.runtime.dispatch.temporal.worker import ClusterWorker

    config, db, bus = resources.config, resources.store.db, resources.bus
    lease = WorkerLease(db, bus, has_monthly_budget=config.limits.user_usd_per_month is not None)
    broadcaster = StreamBroadcaster(db)
    slots = SlotSupplier(config.temporal.slots, lease.is_valid)
    services = Services(
        resources, streams=broadcaster, limiter=lease, runner_id=lease.runner_id, on_wait=slots.set_waiting
    )
    worker = ClusterWorker(config, db, bus, services.executor, lease, slots, broadcaster)
    await worker.wait_for_temporal()
    async with _run_shared_tasks(services), worker.run() as polling:
        yield services, polling


@contextlib.asynccontextmanager
async def _run_shared_tasks(services: Services) -> AsyncIterator[None]:
    """Runs the background tasks of both servers and workers, and closes the agents at the end."""
    async with contextlib.AsyncExitStack() as stack:
        if services.config.otlp.endpoint:
            from wakeline.export.otlp.exporter import run_exporter

            await stack.enter_async_context(run_exporter(services.config, services.db, services.bus, services.redactor))
        stack.push_async_callback(services.agents.aclose)
        stop_orphans = run_periodically(_ORPHAN_SCAN_SECONDS, services.agents.stop_orphaned_processes)
        async with run_in_background(services.archive_writer.run(), stop_orphans):
            yield


def _create_server_tasks(services: Services) -> list[BackgroundTask]:
    """Any number of servers may run these tasks at the same time."""
    config = services.config
    tasks = [services.garbage_collector.run(config.archive.sweep_every), services.span_ingestor.run()]
    if url := config.notify.resolved_url:
        from wakeline.notifications.webhook import WebhookNotifier

        tasks.append(WebhookNotifier(services.db, services.bus, services.redactor, url, services.public_url).run())
    return tasks


def require_temporal_extra() -> None:
    if importlib.util.find_spec("temporalio") is None:
        raise InvalidInputError("extra_missing", "[temporal] needs Wakeline installed with its `temporal` extra.")
