"""Users' stored workflows, and the built-in ones that every user has."""

from collections.abc import Mapping
from typing import Any

from wakeline.api_models.base import Page
from wakeline.api_models.workflows import StoredWorkflow, WorkflowInfo, WorkflowOutline
from wakeline.auth.access import AccessControl
from wakeline.auth.authorization import Principal, Resource, authorize, can_read, get_owner_filter
from wakeline.core.checkpoints import DefinitionSource
from wakeline.core.cpu_queue import get_cpu_queue
from wakeline.core.errors import ConflictError, InvalidInputError, NotFoundError
from wakeline.core.ids import ID_PATTERN, generate_id
from wakeline.core.records import WorkflowVersion
from wakeline.core.time import now_ms, to_datetime
from wakeline.db.database import Database
from wakeline.redaction.redactor import Redactor
from wakeline.storage import workflows
from wakeline.workflows.definition.loading import get_json_schema
from wakeline.workflows.definition.model import Workflow
from wakeline.workflows.definition.program import build_outline, parse_workflow

_BUILT_IN_KEY = "built-in"


async def parse_definition(principal: Principal, definition: DefinitionSource) -> Workflow:
    """Parses in the principal's CPU queue. Raises `InvalidInputError` with every problem."""
    return await get_cpu_queue(principal.name, "requests").run(parse_workflow, definition)


class WorkflowLibrary:
    """`built_in` maps ids to definitions. A user's stored workflow hides the built-in one with the same id."""

    def __init__(self, db: Database, access: AccessControl, redactor: Redactor, built_in: Mapping[str, str]) -> None:
        self._db = db
        self._access = access
        self._redactor = redactor
        self._built_in = built_in

    def get_schema(self) -> dict[str, Any]:
        return get_json_schema()

    async def check_definition(self, principal: Principal, definition: DefinitionSource) -> WorkflowOutline:
        return await get_cpu_queue(principal.name, "requests").run(lambda: build_outline(parse_workflow(definition)))

    async def describe_version(self, principal: Principal, version: WorkflowVersion) -> StoredWorkflow:
        fields = dict(_build_info(version)) | dict(await self.check_definition(principal, version.definition))
        return StoredWorkflow(**fields, definition=version.definition)

    async def save_workflow(
        self, principal: Principal, id: str | None, definition: DefinitionSource, expected_version: int | None
    ) -> StoredWorkflow:
        """Stores a new version. `id` defaults to the workflow's name."""
        authorize(principal, "create", Resource("workflow", principal.target_owner))
        workflow = await parse_definition(principal, definition)
        if not ID_PATTERN.fullmatch(id := id or workflow.name):
            raise InvalidInputError(
                "invalid_workflow_id",
                f"Workflow id {id[:128]!r} must be up to 128 letters, digits, - and _ characters.",
            )
        name = self._redactor.mask_text(workflow.name)
        draft = WorkflowVersion(
            generate_id("wfv"), principal.name, id, 1, name, workflow.description, definition, now_ms()
        )
        built_in = await self._get_built_in(principal, id) if id in self._built_in else None
        version = await self._db.write(workflows.save_workflow, draft, expected_version, built_in)
        return await self.describe_version(principal, version)

    async def get_workflow(self, principal: Principal, id: str, version: int | None = None) -> WorkflowVersion:
        owner = principal.target_owner
        if ID_PATTERN.fullmatch(id) and can_read(principal, Resource("workflow", owner)):
            if stored := await self._db.read(workflows.find_workflow, owner, id, version):
                await self._access.audit_reads(principal, [owner], f"workflow {id}")
                return stored
            if id in self._built_in and version in (None, 1):
                return await self._get_built_in(principal, id)
        raise NotFoundError(
            "workflow_not_found", f"You have no workflow {id[:128]}; `wakeline workflow list` shows yours."
        )

    async def list_workflows(self, principal: Principal, offset: int, limit: int) -> Page[WorkflowInfo]:
        if principal.scoped_execution:
            return Page[WorkflowInfo](items=[], next_offset=None)
        owner = get_owner_filter(principal) or principal.name
        page = await self._db.read(workflows.list_workflows, owner, offset, limit + 1)
        await self._access.audit_reads(principal, (version.owner for version in page), "workflows")
        stored_ids = {version.id for version in page}
        built_in = [
            await self._get_built_in(principal, id) for id in self._built_in if id not in stored_ids and not offset
        ]
        items = [_build_info(version) for version in (*built_in, *page[:limit])]
        return Page[WorkflowInfo](items=items, next_offset=offset + limit if len(page) > limit else None)

    async def delete_workflow(self, principal: Principal, id: str) -> None:
        workflow = await self.get_workflow(principal, id)
        authorize(principal, "control", Resource("workflow", workflow.owner))
        if workflow.key == _BUILT_IN_KEY:
            raise ConflictError(
                "workflow_built_in", f"Workflow {id} is built into `serve --demo`, and cannot be deleted."
            )
        await self._db.write(workflows.delete_workflow, workflow, principal.name)

    async def _get_built_in(self, principal: Principal, id: str) -> WorkflowVersion:
        workflow = await parse_definition(principal, definition := self._built_in[id])
        return WorkflowVersion(
            _BUILT_IN_KEY, principal.target_owner, id, 1, workflow.name, workflow.description, definition, now_ms()
        )


def _build_info(version: WorkflowVersion) -> WorkflowInfo:
    return WorkflowInfo(
        workflow_id=version.id,
        version=version.version,
        built_in=version.key == _BUILT_IN_KEY,
        name=version.name,
        description=version.description,
        updated_at=to_datetime(version.created_at),
    )
