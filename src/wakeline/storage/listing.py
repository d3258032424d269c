"""Filtered lists of executions, newest first."""

import functools
from collections.abc import AsyncGenerator, Iterable
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, bindparam, func, select, text

from wakeline.core.records import Execution
from wakeline.core.status import ExecutionKind, ExecutionStatus
from wakeline.db.database import Database, Transaction
from wakeline.db.schema import events, executions, workflow_executions
from wakeline.db.sql import add_paging, build_in_list, build_in_subquery, bypass_index, encode_list
from wakeline.storage import encrypted_values
from wakeline.storage.tables import EXECUTIONS, IS_VISIBLE

_EQUALITY_FILTERS = ("owner", "session_id", "run_id", "workflow_id", "status", "kind")
_WORKFLOW_COLUMNS = {
    "owner": workflow_executions.c.owner,
    "workflow_id": workflow_executions.c.id,
    "created_at": workflow_executions.c.created_at,
}
_IS_WORKFLOW_ROW = workflow_executions.c.execution_id == executions.c.id
# A literal, because a partial index is not used for a bound parameter.
_HAS_FAILED_ITERATIONS = text("failed_iterations > 0")


class ExecutionFilters(NamedTuple):
    """The conditions of a list. None means no condition, and `until` is exclusive."""

    owner: str | None = None
    session_id: str | None = None
    run_id: str | None = None
    workflow_id: str | None = None
    status: ExecutionStatus | None = None
    finished: bool | None = None
    since: int | None = None
    until: int | None = None
    kind: ExecutionKind | None = None
    has_failed_iterations: bool | None = None
    ids: tuple[str, ...] | None = None
    # Text to search for. `wakeline.executions.search` applies it, and this module ignores it.
    q: str | None = None


class EventRange(NamedTuple):
    """The ids of an execution's first and last events, or 0 if it has none. Other executions' may lie between them."""

    execution_id: str
    created_at: int
    first_id: int
    last_id: int


def list_executions(tx: Transaction, filters: ExecutionFilters, offset: int, limit: int) -> list[Execution]:
    id_query, parameters = _prepare_id_query(filters)
    return EXECUTIONS.fetch_all(tx, _select_records(id_query), **parameters, offset=offset, limit=limit)


def list_sort_keys(tx: Transaction, filters: ExecutionFilters, execution_ids: list[str]) -> list[tuple[int, int, str]]:
    """Returns a key that ends in the id for each of `execution_ids` that passes `filters`. Keys sort in list order."""
    id_query, parameters = _prepare_id_query(filters._replace(ids=tuple(execution_ids)))
    return tx.fetch_rows(_select_sort_keys(id_query), **parameters, offset=0, limit=len(execution_ids))


async def iterate_event_ranges(
    db: Database, filters: ExecutionFilters, page_size: int
) -> AsyncGenerator[list[EventRange], None]:
    """Yields the list in pages of event ranges, which relate its order to that of the search index.

    Each page starts at the time where the previous one ended, so a late page costs no more than the first.
    """
    offset = 0
    while page := await db.read(_list_event_ranges, filters, offset, page_size):
        yield page
        if len(page) < page_size:
            return
        until = page[-1].created_at + 1
        # `offset` skips the rows with the last `created_at` that this page and earlier pages have already returned.
        offset = offset * (until == filters.until) + sum(item.created_at + 1 == until for item in page)
        filters = filters._replace(until=until)


def read_preview_sources(
    tx: Transaction, expired: Iterable[Execution], max_chars: int = 4096
) -> dict[str, tuple[str, list[str]]]:
    """Returns, by id, the first `max_chars` of the prompt and the learned secrets, from which a preview is derived."""
    return {
        execution.id: (
            (encrypted_values.read_content(tx, execution.id, "input") or "")[:max_chars],
            encrypted_values.read_learned_secrets(tx, encrypted_values.get_scope_id(execution)),
        )
        for execution in expired
    }


def _list_event_ranges(tx: Transaction, filters: ExecutionFilters, offset: int, limit: int) -> list[EventRange]:
    id_query, parameters = _prepare_id_query(filters)
    rows = tx.fetch_rows(_select_event_ranges(id_query), **parameters, offset=offset, limit=limit)
    return list(map(EventRange._make, rows))


def _prepare_id_query(filters: ExecutionFilters) -> tuple[Select[Any], dict[str, Any]]:
    """Returns the cached statement that selects a page of ids, and its parameters except `offset` and `limit`."""
    values = {name: value for name, value in filters._asdict().items() if value is not None}
    statement = _build_id_query(
        frozenset(values), filters.finished, filters.has_failed_iterations, _choose_index(filters)
    )
    return statement, values | {"ids": encode_list(filters.ids or ())}


def _choose_index(filters: ExecutionFilters) -> tuple[str, ...]:
    """Returns the columns of the index to read: that of the filter which is likely to be the most selective."""
    if filters.ids is not None:
        return ()
    if filters.session_id or filters.run_id:
        return ("session_id" if filters.session_id else "run_id",)
    if filters.finished is False:
        return ()
    if filters.has_failed_iterations:
        return ("created_at",)
    if filters.workflow_id:
        return ("owner", "workflow_id", "created_at")
    by_status = filters.status and not (filters.status == "completed" and filters.kind)
    return ("owner", "status" if by_status else "kind", "created_at")


@functools.cache
def _build_id_query(
    names: frozenset[str], finished: bool | None, has_failed_iterations: bool | None, indexed_names: tuple[str, ...]
) -> Select[Any]:
    joins_workflow = "workflow_id" in names or has_failed_iterations

    def get_column(name: str) -> ColumnElement[Any]:
        column = _WORKFLOW_COLUMNS[name] if joins_workflow and name in _WORKFLOW_COLUMNS else executions.c[name]
        return column if name in indexed_names else bypass_index(column)

    created_at = get_column("created_at")
    conditions = {name: get_column(name) == bindparam(name) for name in _EQUALITY_FILTERS if name in names} | {
        "ids": build_in_list(executions.c.id, "ids"),
        "since": created_at >= bindparam("since"),
        "until": created_at < bindparam("until"),
    }
    statement = select(executions.c.id).where(IS_VISIBLE, *(conditions[name] for name in conditions if name in names))
    if joins_workflow:
        statement = statement.join_from(executions, workflow_executions, _IS_WORKFLOW_ROW)
    if finished is not None:
        statement = statement.where(
            executions.c.finished_at.is_not(None) if finished else executions.c.finished_at.is_(None)
        )
    if has_failed_iterations:
        statement = statement.where(_HAS_FAILED_ITERATIONS)
    elif has_failed_iterations is False:
        failed = select(workflow_executions.c.execution_id).where(_IS_WORKFLOW_ROW, _HAS_FAILED_ITERATIONS)
        statement = statement.where(~failed.correlate(executions).exists())
    return add_paging(statement.order_by(created_at.desc(), executions.c.seq.desc(), executions.c.id))


@functools.cache
def _select_records(id_query: Select[Any]) -> Select[Any]:
    """Joins the parts of only the page's executions, and not of those that `offset` skips."""
    statement = EXECUTIONS.select.where(build_in_subquery(executions.c.id, id_query))
    return statement.order_by(bypass_index(executions.c.created_at).desc(), executions.c.seq.desc(), executions.c.id)


@functools.cache
def _select_event_ranges(id_query: Select[Any]) -> Select[Any]:
    event_ids = select(events.c.id).where(events.c.execution_id == executions.c.id).limit(1)
    bounds = (event_ids.order_by(order).scalar_subquery() for order in (events.c.seq.asc(), events.c.seq.desc()))
    return id_query.add_columns(executions.c.created_at, *(func.coalesce(bound, 0) for bound in bounds))


@functools.cache
def _select_sort_keys(id_query: Select[Any]) -> Select[Any]:
    return id_query.with_only_columns(-executions.c.created_at, -executions.c.seq, executions.c.id).order_by(None)
