import itertools

import pytest

from tests.storage.support import create_execution, finish_execution
from wakeline.core.records import WorkflowDetails
from wakeline.storage import executions, listing
from wakeline.storage.listing import ExecutionFilters

pytestmark = pytest.mark.anyio

FILTER_VALUES = {
    "owner": ["ana"],
    "workflow_id": ["invoices"],
    "status": ["completed"],
    "kind": ["workflow"],
    "finished": [True, False],
    "has_failed_iterations": [True, False],
    "since": [10],
}


def store_executions(tx):
    """Returns one execution for each combination of the filtered fields, newest first."""
    workflows = [WorkflowDetails(id, failed_iterations=count) for id in ("invoices", "other", None) for count in (0, 2)]
    combinations = itertools.product([None, *workflows], ["ana", "ben"], [True, False])
    stored = []
    for created_at, (workflow, owner, is_finished) in enumerate(combinations):
        fields = {"kind": "workflow", "workflow": workflow} if workflow else {}
        execution = create_execution(tx, owner=owner, created_at=created_at, **fields)
        if is_finished:
            finish_execution(tx, execution.id)
        stored.append(executions.get_execution(tx, execution.id))
    return stored[::-1]


def matches_filters(execution, filters):
    actual = {
        "owner": execution.owner,
        "workflow_id": execution.workflow.id,
        "status": execution.status,
        "kind": execution.kind,
        "finished": execution.finished_at is not None,
        "has_failed_iterations": execution.workflow.failed_iterations > 0,
        "since": min(execution.created_at, filters.since or 0),
    }
    return all(getattr(filters, name) in (None, value) for name, value in actual.items())


async def test_filter_combinations_select_matching_executions(db):
    stored = await db.write(store_executions)
    for values in itertools.product(*([None, *choices] for choices in FILTER_VALUES.values())):
        filters = ExecutionFilters(**dict(zip(FILTER_VALUES, values, strict=True)))
        expected = [execution for execution in stored if matches_filters(execution, filters)]
        assert await db.read(listing.list_executions, filters, 0, 100) == expected, filters
        assert await db.read(listing.list_executions, filters, 1, 2) == expected[1:3], filters
        ranges = [item async for page in listing.iterate_event_ranges(db, filters, 100) for item in page]
        sort_keys = await db.read(listing.list_sort_keys, filters, [execution.id for execution in stored])
        expected_ids = [execution.id for execution in expected]
        assert [item.execution_id for item in ranges] == [id for _, _, id in sorted(sort_keys)] == expected_ids
