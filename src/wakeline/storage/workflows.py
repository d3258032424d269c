"""Users' stored workflows. Each change is a new version."""

from msgspec.structs import replace
from sqlalchemy import bindparam

from wakeline.core.errors import ConflictError
from wakeline.core.records import WorkflowVersion
from wakeline.db.database import Transaction
from wakeline.db.schema import workflows
from wakeline.db.sql import add_paging
from wakeline.storage import audit, users
from wakeline.storage.tables import WORKFLOWS

_SELECT_NEWEST = add_paging(
    WORKFLOWS.select.where(workflows.c.owner == bindparam("owner"), workflows.c.newest).order_by(workflows.c.id)
)


def find_workflow(tx: Transaction, owner: str, id: str, version: int | None = None) -> WorkflowVersion | None:
    """Returns `version` of the workflow, or its newest version."""
    if version is None:
        return WORKFLOWS.find_one(tx, owner=owner, id=id, newest=True)
    return WORKFLOWS.find_one(tx, owner=owner, id=id, version=version)


def list_workflows(tx: Transaction, owner: str, offset: int, limit: int) -> list[WorkflowVersion]:
    """Returns a page of the newest version of each workflow, ordered by id."""
    return WORKFLOWS.fetch_all(tx, _SELECT_NEWEST, owner=owner, offset=offset, limit=limit)


def save_workflow(
    tx: Transaction, draft: WorkflowVersion, expected_version: int | None, built_in: WorkflowVersion | None
) -> WorkflowVersion:
    """Stores `draft` as the next version, which follows `built_in` if none is stored.

    Raises `ConflictError` unless `expected_version` is None or the newest. Saving the newest definition again creates
    no version and no conflict, so a resend is safe.
    """
    users.require_active_user(tx, draft.owner)
    stored = find_workflow(tx, draft.owner, draft.id)
    newest = stored or built_in
    if newest and repr(newest.definition) == repr(draft.definition):
        return newest
    newest_version = newest.version if newest else 0
    if expected_version not in (None, newest_version):
        state = f"is at version {newest_version}" if newest else "does not exist"
        expected = f"version {expected_version}" if expected_version else "a new workflow"
        message = f"Workflow {draft.id} {state}, but this save expected {expected}. Nothing was saved."
        raise ConflictError("version_conflict", message, version=newest_version)
    if stored:
        WORKFLOWS.update(tx, stored, newest=False)
    return WORKFLOWS.insert(tx, replace(draft, version=newest_version + 1))


def delete_workflow(tx: Transaction, workflow: WorkflowVersion, actor: str) -> None:
    """Deletes all versions of `workflow`."""
    tx.delete_rows(workflows, owner=workflow.owner, id=workflow.id)
    audit.record_action(tx, actor, "workflow.deleted", workflow.owner, workflow.id)
