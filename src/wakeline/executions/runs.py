"""Reads a run's executions, which this part of the API calls commands, and its events."""

from wakeline.api_models.base import SeqPage
from wakeline.api_models.executions import CommandInfo
from wakeline.api_models.traces import TraceEvent
from wakeline.core.concurrency import iterate_cooperatively, split_into_batches
from wakeline.core.errors import NotFoundError
from wakeline.core.ids import ID_PATTERN
from wakeline.core.limits import MAX_PAGE_BYTES
from wakeline.core.records import Execution, Run
from wakeline.core.time import now_ms
from wakeline.db.database import Database
from wakeline.projections.executions import build_trace_event
from wakeline.projections.sessions import build_command_info
from wakeline.storage import encrypted_values, events, executions, listing, sessions
from wakeline.storage.listing import ExecutionFilters

# A prompt may have 1 MiB.
_PROMPT_BATCH_SIZE = 25


class RunQueries:
    """A `run` argument must come from `AccessControl`, which has authorized and audited the read."""

    def __init__(self, db: Database) -> None:
        self._db = db

    async def get_execution(self, run: Run, execution_id: str) -> Execution:
        if ID_PATTERN.fullmatch(execution_id):
            execution = await self._db.read(executions.find_visible_execution, execution_id)
            if execution and execution.run_id == run.id:
                return execution
        raise NotFoundError("command_not_found", "This run has no such command; list its commands to find the id.")

    async def build_commands(self, batch: list[Execution]) -> list[CommandInfo]:
        prompt_ids = [execution.id for execution in batch if execution.kind != "workflow"]
        prompts = await self._db.read(encrypted_values.read_contents, prompt_ids, "input")
        return [build_command_info(execution, prompts.get(execution.id)) for execution in batch]

    async def list_commands(self, run: Run, after_seq: int, limit: int) -> SeqPage[CommandInfo]:
        """Returns up to `limit` commands, or fewer once their messages exceed `MAX_PAGE_BYTES`."""
        page = await self._db.read(sessions.list_run_executions, run.id, after_seq, limit + 1)
        items: list[CommandInfo] = []
        remaining_bytes = MAX_PAGE_BYTES
        async for batch in iterate_cooperatively(split_into_batches(page[:limit], _PROMPT_BATCH_SIZE)):
            for command in await self.build_commands(batch):
                if remaining_bytes <= 0:
                    return SeqPage[CommandInfo](items=items, next_after_seq=items[-1].seq)
                items.append(command)
                remaining_bytes -= len(command.payload.message or "")
        return SeqPage[CommandInfo](items=items, next_after_seq=items[-1].seq if len(page) > limit else None)

    async def list_events(self, run: Run, execution_id: str | None, after_seq: int, limit: int) -> SeqPage[TraceEvent]:
        query: events.EventQuery
        if execution_id:
            query, subject_id = events.list_events, (await self.get_execution(run, execution_id)).id
        else:
            query, subject_id = events.list_run_events, run.id
        page, next_after_seq = await events.load_page(self._db, query, subject_id, after_seq, limit)
        # The events of an expired or deleted execution are hidden until garbage collection removes them.
        ids = tuple({stored.execution_id for stored in page})
        existing = await self._db.read(listing.list_executions, ExecutionFilters(ids=ids), 0, len(ids))
        readable_ids = {execution.id for execution in existing if not execution.is_trace_expired(now_ms())}
        items = [build_trace_event(stored) for stored in page if stored.execution_id in readable_ids]
        return SeqPage[TraceEvent](items=items, next_after_seq=next_after_seq)
