"""Decides what the retry or rerun of a workflow builds on, and what it may repeat."""

from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec.structs import replace

from wakeline.api_models.lineage import PlannedAction, RetryPlan
from wakeline.core.checkpoints import IterationSnapshot, NodeResult, WorkflowPlan, get_parent_path
from wakeline.core.cpu_queue import CpuQueue, get_cpu_queue
from wakeline.core.errors import ConflictError, ExecutionFailed, NotFoundError
from wakeline.core.ids import generate_id
from wakeline.core.records import Execution
from wakeline.core.time import now_ms
from wakeline.db.database import Database
from wakeline.executions.retries import CHECKPOINTS_MISSING_REASON, RESTORED_REASON, RetryPlanBuilder, RetryRisks
from wakeline.storage import checkpoints
from wakeline.storage.checkpoints import OutputReader
from wakeline.storage.lineage import Lineage, locks_overlap, make_lock, read_lineage, require_idle
from wakeline.workflows.definition.program import Program
from wakeline.workflows.lineage import load_history
from wakeline.workflows.scheduler.history import History
from wakeline.workflows.scheduler.preview import RetryPreview


@dataclass(frozen=True, slots=True)
class WorkflowRetry:
    """A retry or rerun that is planned and not yet accepted. `history` holds the results of its `sources`."""

    execution_id: str
    plan: WorkflowPlan
    lock: str
    lineage: Lineage
    sources: list[Execution]
    risks: RetryRisks
    history: History
    queue: CpuQueue

    async def build_plan(self) -> RetryPlan:
        builder, risk_paths = RetryPlanBuilder(self.risks), set(self.risks.nodes)
        confirm_keys = {
            key for key, entry in self.history.list_unknown_outcomes("").items() if entry.path in risk_paths
        }

        def report_step(path: str, key: str, action: PlannedAction, reason: str) -> None:
            if key not in confirm_keys or action == "reuse":
                builder.add_step(path, action, reason)

        program = await self.queue.run(Program, self.plan)
        await RetryPreview(program, self.history, report_step, self.queue).visit_plan(self.plan)
        return builder.build()


async def plan_retry(db: Database, parent: Execution, *, from_start: bool) -> WorkflowRetry:
    if not from_start:
        _require_checkpoints(parent, "so nothing can be reused; retry with fromStart")
    planner = await _RetryPlanner.create(db, parent)
    return await planner.plan_execution(planner.parent_plan.only, starts_from_beginning=from_start)


async def plan_rerun(db: Database, parent: Execution, path: str, *, from_start: bool) -> WorkflowRetry:
    """Rerunning an iteration that completed in `parent` asks for a new result, so it reuses nothing."""
    _require_checkpoints(parent, "so the iteration's exact inputs are gone; run the workflow again")
    planner = await _RetryPlanner.create(db, parent)
    program, outputs = planner.program, OutputReader(db, parent.id)

    async def load_result(node_path: str) -> NodeResult | None:
        stored = await outputs.find_result(node_path)
        return await outputs.decode_result(planner.queue, node_path, stored) if stored else None

    snapshot = await program.build_snapshot(
        path, partial(checkpoints.load_node_start, db, planner.queue, parent.id), load_result
    )
    if not (snapshot and program.find_loop(get_parent_path(path))):
        raise NotFoundError(
            "iteration_not_found", f"This execution started no iteration {path}; list its loop's iterations."
        )
    result = await outputs.find_result(path)
    return await planner.plan_execution(
        snapshot, starts_from_beginning=from_start or bool(result and result.status == "completed")
    )


@dataclass(frozen=True, slots=True)
class _RetryPlanner:
    db: Database
    queue: CpuQueue
    parent: Execution
    parent_plan: WorkflowPlan
    program: Program
    lineage: Lineage

    @classmethod
    async def create(cls, db: Database, parent: Execution) -> "_RetryPlanner":
        queue = get_cpu_queue(parent.owner, "requests")
        plan = await checkpoints.load_plan(db, queue, parent.id)
        return cls(db, queue, parent, plan, await queue.run(Program, plan), await db.read(read_lineage, parent))

    @property
    def _oldest_source_id(self) -> str:
        plan, parent = self.parent_plan, self.parent
        if plan.oldest_source_id is not None:
            return plan.oldest_source_id
        # Schema 0001 marked a retry from the start only by its empty `reuse_from`.
        return min(plan.reuse_from, default=parent.id) if parent.retry_of and not parent.workflow.rerun_of else ""

    async def plan_execution(self, snapshot: IterationSnapshot | None, *, starts_from_beginning: bool) -> WorkflowRetry:
        members = [member for member in self.lineage.members if member.id >= self._oldest_source_id]
        if snapshot and not snapshot.key:
            snapshot = replace(snapshot, key=await self._find_key(snapshot, members))
        lock = make_lock(self.db.encryptor, self.parent, snapshot.key if snapshot else None)
        require_idle(self.lineage.members, lock)
        members = [member for member in members if locks_overlap(member.lineage_lock, lock)]
        sources = [member for member in members if _is_readable(member)]
        history = await self._load_history(sources, snapshot)
        risks = await self._assess_risks(
            members, sources, history, snapshot, lock, starts_from_beginning=starts_from_beginning
        )
        execution_id = generate_id("cmd")
        if starts_from_beginning:
            sources, history = [], await self._load_history([], snapshot)
        plan = replace(
            self.parent_plan,
            only=snapshot,
            reuse_from=tuple(source.id for source in sources),
            oldest_source_id=execution_id if starts_from_beginning else self._oldest_source_id,
            confirmed=tuple(risks.executions),
            # A full run reuses no data, so earlier secrets would only count against the redactor's limit on secrets.
            concealed=await self._collect_secret_inputs([self.parent, *sources]) if snapshot or sources else (),
        )
        return WorkflowRetry(execution_id, plan, lock, self.lineage, sources, risks, history, self.queue)

    async def _find_key(self, snapshot: IterationSnapshot, members: list[Execution]) -> str:
        if key := await self.db.read(checkpoints.read_iteration_key, self.parent.id, snapshot.path):
            return key
        # Reruns of other iterations may be many, and do not affect the key.
        sources = [
            member
            for member in members
            if member.id == self.parent.id or (_is_readable(member) and not member.workflow.rerun_of)
        ]
        return (await self._load_history(sources, None)).get_iteration_key(snapshot, self.parent.id)

    async def _assess_risks(
        self,
        members: list[Execution],
        sources: list[Execution],
        history: History,
        snapshot: IterationSnapshot | None,
        lock: str,
        *,
        starts_from_beginning: bool,
    ) -> RetryRisks:
        # A completed execution visited every node of its part, so it supersedes all that came before it.
        covering_members = [member for member in members if _covers_lock(member, lock)]
        completed_ids = [member.id for member in covering_members if member.status == "completed"]
        source_ids = {source.id for source in sources}
        last_completed_id = max(completed_ids, default="")
        last_complete_source_id = max(source_ids.intersection(completed_ids), default="")

        unknown = history.list_unknown_outcomes(f"{snapshot.key}." if snapshot else "").values()
        paths = [entry.path for entry in unknown if entry.execution_id >= last_completed_id]
        for member in members:
            if member.id not in source_ids and member.id >= last_completed_id:
                unknown_paths = self.lineage.results[member.id].summary.unknown
                paths += [path for path in unknown_paths if not snapshot or path.startswith(f"{snapshot.path}.")]

        executions = {
            member.id: RESTORED_REASON for member in members if member.restored_at and member.id > last_completed_id
        }
        if not starts_from_beginning:
            # Schema 0001 did not record deletions.
            deleted = dict.fromkeys(set(self.parent_plan.reuse_from) - {member.id for member in self.lineage.members})
            missing_ids = [id for id, other in (deleted | self.lineage.deleted).items() if locks_overlap(other, lock)]
            missing_ids += [member.id for member in members if member.id not in source_ids]
            oldest_id = max(last_complete_source_id, self._oldest_source_id)
            executions |= {id: CHECKPOINTS_MISSING_REASON for id in sorted(missing_ids) if id >= oldest_id}
        for member in covering_members if executions else ():
            for confirmed_id in (await checkpoints.load_encoded_plan(self.db, self.queue, member.id)).confirmed:
                executions.pop(confirmed_id, None)
        return RetryRisks(list(dict.fromkeys(paths)), executions)

    async def _collect_secret_inputs(self, sources: list[Execution]) -> tuple[dict[str, object], ...]:
        """Returns the secret inputs of `sources` for the plan to store, since `sources` may be deleted earlier."""
        inputs = [*self.parent_plan.concealed]
        for source_id in dict.fromkeys(source.id for source in sources):
            inputs += await checkpoints.load_secret_inputs(self.db, source_id)
        return tuple({msgspec.json.encode(values): values for values in inputs}.values())

    async def _load_history(self, sources: list[Execution], snapshot: IterationSnapshot | None) -> History:
        try:
            return await load_history(self.db, self.queue, self.program, [source.id for source in sources], snapshot)
        except ExecutionFailed as error:
            raise ConflictError("lineage_changed", error.message) from None


def _covers_lock(member: Execution, lock: str) -> bool:
    """Returns whether `member` ran all that `lock` covers. A rerun of schema 0001 has no lock."""
    return lock.startswith(member.lineage_lock) if member.lineage_lock else member.workflow.rerun_iteration is None


def _is_readable(member: Execution) -> bool:
    return member.finished_at is not None and member.keeps_checkpoints and not member.is_trace_expired(now_ms())


def _require_checkpoints(parent: Execution, consequence: str) -> None:
    if not parent.keeps_checkpoints:
        message = f"Under strict redaction, checkpoints end with their execution, {consequence}."
        raise ConflictError("checkpoints_gone", message)
    if parent.is_trace_expired(now_ms()):
        raise ConflictError("checkpoints_gone", f"This execution's checkpoints expired with its trace, {consequence}.")
