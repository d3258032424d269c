"""The read path for executions, shared by the HTTP API and the MCP server."""

from collections.abc import Iterable
from functools import partial

import msgspec
from msgspec.structs import replace

from wakeline.api_models.base import Page
from wakeline.api_models.executions import ExecutionInfo, ExecutionInspection, TurnResult
from wakeline.api_models.reports import WorkspaceDiff
from wakeline.api_models.traces import LogLine, LogPage, TracePage
from wakeline.auth.access import AccessControl
from wakeline.auth.authorization import Principal, get_owner_filter
from wakeline.core.concurrency import iterate_cooperatively, split_into_batches
from wakeline.core.cpu_queue import get_cpu_queue
from wakeline.core.errors import WakelineError
from wakeline.core.events import LogLevel, NodeEnded, StoredEvent
from wakeline.core.notifications import Notification, NotificationBus
from wakeline.core.records import Execution
from wakeline.core.status import ExecutionStatus
from wakeline.core.time import now_ms
from wakeline.db.database import Database
from wakeline.executions.redactors import restore_previews
from wakeline.executions.search import search_executions
from wakeline.projections import executions as projections
from wakeline.projections.events import format_payload, list_marks
from wakeline.projections.executions import StoredExecutionState
from wakeline.projections.export import ExecutionExport, find_answer_seqs
from wakeline.projections.logs import build_log_line
from wakeline.projections.nodes import dump_node_info
from wakeline.projections.rows import EventPairs, RowList, build_unlisted_rows, find_unopened_pairs
from wakeline.redaction.redactor import Redactor
from wakeline.storage import archives, checkpoints, encrypted_values, events, executions, lineage, listing, traces
from wakeline.storage.listing import ExecutionFilters

# Restoring a preview decrypts a prompt of up to 1 MiB.
_PREVIEW_BATCH_SIZE = 25


class ExecutionQueries:
    """An `execution` argument must come from `AccessControl`, which has authorized and audited the read."""

    def __init__(self, db: Database, bus: NotificationBus, access: AccessControl, redactor: Redactor) -> None:
        self._db = db
        self._bus = bus
        self._access = access
        self._redactor = redactor

    async def list_executions(
        self, principal: Principal, filters: ExecutionFilters, offset: int, limit: int
    ) -> Page[ExecutionInfo]:
        filters = filters._replace(owner=get_owner_filter(principal))
        if scoped := principal.scoped_execution:
            if filters.session_id not in (None, scoped.session_id):
                return Page[ExecutionInfo](items=[], next_offset=None)
            filters = filters._replace(
                session_id=scoped.session_id, run_id=None if scoped.session_id else scoped.run_id
            )
        snippets: dict[str, str] = {}
        if filters.q:
            hits = (await search_executions(self._db, filters, offset + limit + 1))[offset:]
            matches = [execution for execution, _ in hits]
            snippets = {execution.id: snippet for execution, snippet in hits}
        else:
            matches = await self._db.read(listing.list_executions, filters, offset, limit + 1)
        await self._access.audit_reads(principal, (execution.owner for execution in matches[:limit]), "executions")
        items = [
            projections.build_execution_info(execution, snippets.get(execution.id))
            async for batch in iterate_cooperatively(split_into_batches(matches[:limit], _PREVIEW_BATCH_SIZE))
            for execution in await restore_previews(self._db, self._redactor, batch)
        ]
        return Page[ExecutionInfo](items=items, next_offset=offset + limit if len(matches) > limit else None)

    async def wait_for_end(self, execution: Execution, seconds: float) -> None:
        """Returns when the execution has ended, `seconds` have passed, or the server shuts down."""

        async def has_ended() -> bool:
            return self._bus.is_closed or await self._db.read(executions.find_result, execution.id) is not None

        if seconds and execution.finished_at is None:
            await self._bus.wait_until(Notification("ended", execution.id), has_ended, seconds)

    async def get_result(self, execution: Execution) -> TurnResult:
        return projections.build_turn_result(
            *await self._db.read(executions.read_result, execution.id, with_output=True)
        )

    async def encode_workflow_result(self, principal: Principal, execution: Execution) -> tuple[bytes, bool]:
        """Returns the JSON of `get_result` without decoding the stored outputs, and whether the workflow has ended."""
        stored = await self._db.read(executions.read_result, execution.id, with_output=False)
        result = projections.build_turn_result(*stored)
        fields = result.model_dump(mode="json") | {"outputs": await self._load_outputs(execution, result.status)}
        return await get_cpu_queue(principal.name, "requests").encode(fields), bool(result.terminal_evidence)

    async def encode_detail(
        self, principal: Principal, execution: Execution, approval_limit: int | None = None
    ) -> bytes:
        """Returns the JSON of an `ExecutionDetail`. A workflow's stored outputs are inserted without being decoded."""
        queue, is_workflow = get_cpu_queue(principal.name, "requests"), execution.kind == "workflow"
        state, answer = await self._load_details(execution, approval_limit, with_output=not is_workflow)
        nodes = await checkpoints.load_node_states(self._db, queue, state.execution)
        if nodes and state.result is None and await self._db.read(executions.find_result, execution.id) is not None:
            # It ended meanwhile, which may have deleted its checkpoints.
            return await self.encode_detail(principal, execution, approval_limit)
        fields = projections.build_execution_response(state, answer).model_dump(mode="json")
        fields["nodes"] = {name: dump_node_info(node) async for name, node in iterate_cooperatively(nodes.items())}
        if is_workflow:
            fields["outputs"] = await self._load_outputs(execution, state.execution.status)
        return await queue.encode(fields)

    async def get_inspection(self, execution: Execution) -> ExecutionInspection:
        state, _ = await self._load_details(execution, None, with_output=False)
        return projections.build_inspection(state)

    async def get_trace(
        self, execution: Execution, after_seq: int, limit: int, node: str | None = None, *, rows_only: bool = False
    ) -> TracePage:
        """Returns one page of events and rows. `node` restricts it to that node or iteration."""
        state = await self._db.read(executions.read_state, execution.id)
        page: list[StoredEvent] = []
        next_after_seq = None
        if state.trace_status != "expired":
            query = partial(events.list_subtree_events, node=node) if node else events.list_events
            page, next_after_seq = await events.load_page(self._db, query, execution.id, after_seq, limit)
        opening = await self._db.read(events.list_opening_events, execution.id, find_unopened_pairs(page), after_seq)
        pairs = await _pair_events(page, opening)
        if state.trace_status != "expired" and await self._has_expired(execution):
            return await self.get_trace(execution, after_seq, limit, node, rows_only=rows_only)
        rows, noise_count = RowList.from_groups([group async for group in iterate_cooperatively(pairs)])
        return TracePage(
            **projections.build_status_fields(state),
            cursor=page[-1].seq if page else after_seq,
            events=[] if rows_only else [projections.build_trace_event(e) async for e in iterate_cooperatively(page)],
            rows=rows,
            unlisted_rows=[row async for row in iterate_cooperatively(build_unlisted_rows(page))],
            noise_event_count=noise_count,
            next_after_seq=next_after_seq,
        )

    async def get_logs(self, execution: Execution, min_level: LogLevel, offset: int, limit: int) -> LogPage:
        trace_status = (await self._db.read(executions.read_state, execution.id)).trace_status
        if trace_status == "expired":
            return LogPage(items=[], total=0, trace_status=trace_status)
        # A line is short but its event may be large, so only one batch of events is in memory at a time.
        lines: list[LogLine] = []
        query = partial(events.list_log_events, min_level=min_level, offset=offset)
        async for batch in events.iterate_batches(self._db, query, execution.id):
            lines += map(build_log_line, batch)
            if len(lines) >= limit:
                break
        total = await self._db.read(events.count_events, execution.id, min_level)
        return LogPage(items=lines[:limit], total=total, trace_status=trace_status)

    async def get_workspace_diff(self, execution: Execution) -> WorkspaceDiff:
        state, event = await self._db.read(traces.read_workspace_change, execution.id)
        changes, patch = projections.build_file_changes(state.result), event.patch if event else None
        return WorkspaceDiff(
            changes=changes,
            unlisted=event.files - len(changes) if event and changes else 0,
            patch=format_payload(patch) if patch and not patch.withheld else None,
            marks=list_marks(patch),
            trace_status=state.trace_status,
        )

    async def load_export(self, principal: Principal, execution: Execution) -> ExecutionExport:
        """Returns the whole trace with every archive, including those of reused nodes."""
        inspection = await self.get_inspection(execution)
        is_expired = inspection.trace_status == "expired"
        trace = [] if is_expired else await events.load_all_events(self._db, execution.id)
        entries = {entry.ref: entry for entry in await self._db.read(archives.list_entries, execution.id)}
        node_ends = (stored.event for stored in trace if isinstance(stored.event, NodeEnded))
        reused_refs = [end.archive_ref for end in node_ends if end.reused and end.archive_ref]
        readable_archives, error_codes = [], {}
        for ref in dict.fromkeys((*reused_refs, *entries)):
            try:
                if ref in entries:
                    readable_archives.append(await self._access.read_unexpired_archive(execution, entries[ref]))
                else:
                    readable_archives.append(await self._access.get_archive(principal, ref))
            except WakelineError as error:
                error_codes[ref] = error.code
        output = await self._db.read(encrypted_values.read_content, execution.id, "output")
        if await self._has_expired(execution) and not is_expired:
            return await self.load_export(principal, execution)
        pairs, answer_seqs = await _pair_events(trace), find_answer_seqs(trace, output)
        return ExecutionExport(inspection, trace, pairs, readable_archives, error_codes, answer_seqs)

    async def _load_details(
        self, execution: Execution, approval_limit: int | None, *, with_output: bool
    ) -> tuple[StoredExecutionState, object]:
        state, output, retries = await self._db.read(
            executions.read_details, execution.id, approval_limit, with_output=with_output
        )
        [execution] = await restore_previews(self._db, self._redactor, [state.execution])
        retry_infos = [projections.build_retry_info(execution, retry, result) for retry, result in retries]
        return replace(state, execution=execution, retries=retry_infos), output

    async def _load_outputs(self, execution: Execution, status: ExecutionStatus) -> msgspec.Raw | None:
        if status != "completed":
            return None
        if (data := await encrypted_values.load_content_json(self._db, execution.id, "output")) is None:
            raise lineage.make_deleted_error(execution.id)
        return msgspec.Raw(data)

    async def _has_expired(self, execution: Execution) -> bool:
        """Call this after a batched read, during which garbage collection may have deleted events."""
        return (await self._db.read(executions.get_execution, execution.id)).is_trace_expired(now_ms())


async def _pair_events(page: Iterable[StoredEvent], opening_events: Iterable[StoredEvent] = ()) -> EventPairs:
    pairs = EventPairs(opening_events)
    async for stored in iterate_cooperatively(page):
        pairs.add_event(stored)
    return pairs
