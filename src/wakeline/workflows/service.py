"""Accepts workflows, their retries and their reruns, under the submitter's current permissions."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from wakeline.api_models.lineage import RetryPlan
from wakeline.api_models.requests import RerunRequest, RetryRequest, SubmitWorkflowRequest
from wakeline.auth.authorization import Principal, Resource, authorize, filter_permitted_entries, get_permitted_entry
from wakeline.config import Config, Workspace
from wakeline.core import large_json
from wakeline.core.checkpoints import DefinitionSource, NodeRecord, WorkflowPlan, get_parent_path
from wakeline.core.cpu_queue import get_cpu_queue
from wakeline.core.errors import InvalidInputError, NotFoundError
from wakeline.core.events import ExecutionRequested, RawEvent
from wakeline.core.fault_injection import crash_if_requested
from wakeline.core.ids import generate_id
from wakeline.core.limits import LARGE_VALUE_BYTES, MAX_SUBFLOW_DEPTH
from wakeline.core.payload import Payload
from wakeline.core.policy import combine_strictest
from wakeline.core.records import Execution, WorkflowDetails
from wakeline.core.time import now_ms
from wakeline.db.database import Database
from wakeline.executions.retries import find_resend, plan_unless_resent, require_finished
from wakeline.redaction.learning import LearnedSecrets
from wakeline.redaction.redactor import Redactor
from wakeline.storage import checkpoints, encrypted_values, executions
from wakeline.storage.executions import NewExecution
from wakeline.workflows.definition.inputs import validate_inputs
from wakeline.workflows.definition.profiles import find_profiles
from wakeline.workflows.definition.program import Program
from wakeline.workflows.library import WorkflowLibrary, parse_definition
from wakeline.workflows.nodes.subflow import SubflowNode
from wakeline.workflows.retry_planner import WorkflowRetry, plan_rerun, plan_retry


class _Submission(NamedTuple):
    """A validated request. A retry or a rerun also has its `parent`, and the `retry` that was planned from it."""

    plan: WorkflowPlan
    workspace: str
    trace_id: str | None
    fingerprint: str
    details: WorkflowDetails
    parent: Execution | None = None
    retry: WorkflowRetry | None = None


class WorkflowService:
    """A resent request returns its original execution."""

    def __init__(self, config: Config, db: Database, library: WorkflowLibrary, redactor: Redactor) -> None:
        self._config = config
        self._db = db
        self._library = library
        self._redactor = redactor

    async def submit_workflow(self, principal: Principal, request: SubmitWorkflowRequest) -> Execution:
        authorize(principal, "create", Resource("execution", principal.target_owner))
        request_fields = [request.workflow_id, request.definition, request.inputs, request.workspace]
        fingerprint = await self._compute_fingerprint(principal, request_fields)
        if existing := await find_resend(self._db, principal.name, request.trace_id, fingerprint):
            return existing
        stored = await self._library.get_workflow(principal, request.workflow_id) if request.workflow_id else None
        definition = stored.definition if stored else request.definition or ""
        workflow = await parse_definition(principal, definition)
        inputs = await get_cpu_queue(principal.name, "requests").run(validate_inputs, workflow, request.inputs)
        subflows = await self._load_subflows(principal, definition, subflows={}, depths={})
        plan = WorkflowPlan(definition, subflows, inputs, oldest_source_id="")
        details = WorkflowDetails(stored.id, stored.version) if stored else WorkflowDetails()
        return await self._submit_execution(
            principal, _Submission(plan, request.workspace or "default", request.trace_id, fingerprint, details)
        )

    async def submit_retry(self, principal: Principal, parent: Execution, request: RetryRequest) -> Execution:
        planner = partial(plan_retry, self._db, parent, from_start=request.from_start)
        request_fields = ["retry", parent.id, request.from_start]
        return await self._submit_child(principal, parent, request, request_fields, planner, parent.workflow.rerun_of)

    async def submit_rerun(
        self, principal: Principal, parent: Execution, path: str, request: RerunRequest
    ) -> Execution:
        """Runs the iteration at `path` again."""
        planner = partial(plan_rerun, self._db, parent, path, from_start=request.from_start)
        request_fields = ["rerun", parent.id, path, *(["from_start"] if request.from_start else [])]
        return await self._submit_child(principal, parent, request, request_fields, planner, parent.id)

    async def preview_retry(self, principal: Principal, parent: Execution, *, from_start: bool) -> RetryPlan:
        _require_retryable(principal, parent)
        return await (await plan_retry(self._db, parent, from_start=from_start)).build_plan()

    async def _submit_child(
        self,
        principal: Principal,
        parent: Execution,
        request: RetryRequest | RerunRequest,
        request_fields: list[Any],
        planner: Callable[[], Awaitable[WorkflowRetry]],
        rerun_of: str | None,
    ) -> Execution:
        _require_retryable(principal, parent)
        fingerprint = await self._compute_fingerprint(principal, request_fields)
        find_existing = partial(find_resend, self._db, principal.name, request.trace_id, fingerprint)
        retry = await plan_unless_resent(find_existing, planner, confirmed=request.confirm_unknown)
        if isinstance(retry, Execution):
            return retry
        details = WorkflowDetails(parent.workflow.id, parent.workflow.version, rerun_of=rerun_of)
        return await self._submit_execution(
            principal, _Submission(retry.plan, parent.workspace, request.trace_id, fingerprint, details, parent, retry)
        )

    async def _submit_execution(self, principal: Principal, submission: _Submission) -> Execution:
        plan, parent, retry = submission.plan, submission.parent, submission.retry
        config, queue = self._config, get_cpu_queue(principal.name, "requests")
        program = await queue.run(Program, plan)
        workspace = get_permitted_entry(principal, "workspace", config.workspaces, submission.workspace)
        _validate_against_workspace(program, submission.workspace, workspace)
        usable_profiles = set(filter_permitted_entries(principal, config.profiles))
        profile_policies = {
            name: config.build_policy(workspace, get_permitted_entry(principal, "profile", config.profiles, name))
            for name in await queue.run(find_profiles, program, plan.inputs, usable_profiles)
        }
        # A retry must not record more of the data that it reuses than the sources of that data did.
        source_policies = [source.policy for source in (parent, *retry.sources)] if parent and retry else []
        policy = combine_strictest([config.build_policy(workspace), *profile_policies.values(), *source_policies])
        profiles = {name: replace(value, redaction=policy.redaction) for name, value in profile_policies.items()}
        plan, snapshot = replace(plan, profiles=profiles), plan.only

        scope_id = encrypted_values.get_scope_id(parent) if parent else None
        learned = LearnedSecrets(
            await self._db.read(encrypted_values.read_learned_secrets, scope_id) if scope_id else []
        )
        redactor = await queue.run(self._redactor.with_learning(learned).with_inputs, plan.all_inputs)
        inputs = {"item": snapshot.scope.get("item")} if snapshot else plan.inputs
        payload = Payload(inputs)
        if not large_json.is_small(inputs):
            payload = await redactor.capture_large_payload(queue, inputs, await queue.encode(inputs), policy)
        requested = redactor.redact_event(RawEvent(ExecutionRequested("workflow", payload), now_ms()), policy)

        encoded_plan = await checkpoints.encode_plan(queue, plan)
        name = self._redactor.mask_text(program.main.name)
        draft = Execution(
            id=retry.execution_id if retry else generate_id("cmd"),
            owner=principal.name,
            trace_id=submission.trace_id or generate_id("trc"),
            kind="workflow",
            workspace=submission.workspace,
            policy=policy,
            fingerprint=submission.fingerprint,
            created_at=requested.at,
            root_execution_id=parent.root_execution_id if parent else "",
            parent_execution_id=parent.id if parent else None,
            lineage_lock=retry.lock if retry else None,
            preview=f"{name}, iteration {snapshot.path}" if snapshot else name,
            workflow=replace(submission.details, name=name, rerun_iteration=snapshot.path if snapshot else None),
        )
        loop = snapshot and program.find_loop(get_parent_path(snapshot.path))
        pending_nodes = {id: NodeRecord(node.type) for id, node in (loop or program.main).nodes.items()}
        new_execution = NewExecution(
            draft, [requested], {"input": encoded_plan, "nodes": pending_nodes}, {}, learned.unsaved_values
        )
        if len(encoded_plan) > LARGE_VALUE_BYTES or not large_json.is_small(list(pending_nodes)):
            self._db.expect_large_write()
        execution = await self._db.write(executions.submit_execution, new_execution, retry.lineage if retry else None)
        crash_if_requested("accepted")
        return execution

    async def _compute_fingerprint(self, principal: Principal, request_fields: list[Any]) -> str:
        """Returns the keyed digest by which a resent request is recognized."""
        return await get_cpu_queue(principal.name, "requests").run_if_large(
            request_fields,
            lambda: self._db.encryptor.compute_mac(large_json.encode(request_fields, sort_keys=True))[:32],
        )

    async def _load_subflows(
        self,
        principal: Principal,
        definition: DefinitionSource,
        subflows: dict[str, DefinitionSource],
        depths: dict[str, int],
        ancestors: tuple[str, ...] = (),
    ) -> dict[str, DefinitionSource]:
        """Adds the stored definitions that `definition` uses, directly or not, to `subflows` by id, and returns it.

        `depths` has the greatest depth at which each was visited, so that a shared subflow is not visited once for
        each node that references it.
        """
        for path, node in (await parse_definition(principal, definition)).walk_nodes():
            if not isinstance(node, SubflowNode):
                continue
            id, chain = node.workflow, (*ancestors, node.workflow)
            if id in ancestors:
                raise _make_node_error(path, f"subflows form a cycle: {' → '.join(chain)}")
            if len(chain) > MAX_SUBFLOW_DEPTH:
                raise _make_node_error(
                    path, f"subflows may be nested {MAX_SUBFLOW_DEPTH} deep at most: {' → '.join(chain)}"
                )
            if depths.get(id, 0) < len(chain):
                depths[id] = len(chain)
                try:
                    subflows[id] = subflows.get(id) or (await self._library.get_workflow(principal, id)).definition
                except NotFoundError:
                    raise _make_node_error(path, f"you have no stored workflow {id}; store it first") from None
                await self._load_subflows(principal, subflows[id], subflows, depths, chain)
        return subflows


def _require_retryable(principal: Principal, execution: Execution) -> None:
    if execution.kind != "workflow":
        raise NotFoundError(
            "iteration_not_found", f"Execution {execution.id} has kind {execution.kind}, so it has no iterations."
        )
    authorize(principal, "run", Resource.from_execution(execution))
    require_finished(execution)


def _validate_against_workspace(program: Program, name: str, workspace: Workspace) -> None:
    if missing := sorted(program.secrets - set(workspace.secrets)):
        raise InvalidInputError(
            "invalid_definition", f"The workflow uses secrets.{missing[0]}; add that to secrets in [workspaces.{name}]."
        )
    for workflow in program.workflows:
        for path, node in workflow.walk_nodes():
            if problem := node.find_workspace_problem(name, workspace):
                raise _make_node_error(path, problem)


def _make_node_error(path: str, problem: str) -> InvalidInputError:
    return InvalidInputError(
        "invalid_definition", f"Node {path}: {problem}.", problems=[{"node": path, "line": None, "message": problem}]
    )
