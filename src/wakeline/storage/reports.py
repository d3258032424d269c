"""Usage totals by user, day and profile, and gauges for monitoring.

Totals outlive the executions, so deleting an execution refunds no budget.
"""

import functools
from typing import Any, NamedTuple

from sqlalchemy import Select, bindparam, func, select, text

from wakeline.api_models.reports import UsageGrouping, UsageRow
from wakeline.db.database import Transaction
from wakeline.db.schema import approvals, archives, executions, export_queue, outbox, usage
from wakeline.db.sql import bypass_index

# The profile under which a workflow's own execution is counted. What its agents use goes under their profiles.
WORKFLOWS_PROFILE = "(workflows)"
USAGE_COUNTERS = (
    "executions",
    "failures",
    "duration_ms",
    "input_tokens",
    "output_tokens",
    "cost_usd",
    "priced",
    "unpriced",
)
ADD_USAGE = text(
    f"INSERT INTO usage (owner, day, profile, {', '.join(USAGE_COUNTERS)}) "
    f"VALUES (:owner, :day, :profile, :{', :'.join(USAGE_COUNTERS)}) ON CONFLICT (owner, day, profile) "
    f"DO UPDATE SET {', '.join(f'{name} = usage.{name} + excluded.{name}' for name in USAGE_COUNTERS)}"
)

# Takes over an erased user's totals, so that the team's total stays correct and no metric's counter decreases.
_ERASED_OWNER = "(erased)"
_OF_OWNER = usage.c.owner == bindparam("owner")
_IN_PERIOD = usage.c.day.between(bindparam("first_day"), bindparam("last_day"))
_SELECT_OF_OWNER = select(usage.c.day, usage.c.profile, *(usage.c[name] for name in USAGE_COUNTERS)).where(_OF_OWNER)
_SUM_COST = select(func.sum(usage.c.cost_usd)).where(_OF_OWNER, _IN_PERIOD)
_STATUS = bypass_index(executions.c.status)
_COUNT_UNFINISHED = select(_STATUS, func.count()).where(executions.c.finished_at.is_(None)).group_by(_STATUS)
_COUNT_BACKLOGS = {
    "approvals": select(func.count()).where(approvals.c.decision.is_(None)),
    "archives": select(func.count()).where(archives.c.state == "pending"),
    "exports": select(func.count()).select_from(export_queue),
    "notifications": select(func.count()).select_from(outbox),
}


class Metrics(NamedTuple):
    """The stored figures of the metrics endpoint."""

    usage_by_profile: list[UsageRow]
    unfinished_by_status: dict[str, int]
    backlogs: dict[str, int]


def get_month_cost(tx: Transaction, owner: str, month: str) -> float:
    """Returns what `owner` spent in USD in `month`, which has the form YYYY-MM."""
    return float(tx.fetch_value(_SUM_COST, owner=owner, first_day=f"{month}-01", last_day=f"{month}-31") or 0)


def anonymize_usage(tx: Transaction, owner: str) -> None:
    for day, profile, *values in tx.fetch_rows(_SELECT_OF_OWNER, owner=owner):
        counters = dict(zip(USAGE_COUNTERS, values, strict=True))
        tx.execute(ADD_USAGE, owner=_ERASED_OWNER, day=day, profile=profile, **counters)
    tx.delete_rows(usage, owner=owner)


def list_usage(
    tx: Transaction, grouping: UsageGrouping, owner: str | None, first_day: str = "0000", last_day: str = "9999"
) -> list[UsageRow]:
    """Returns the totals of `owner`, or of all users, from `first_day` through `last_day`."""
    statement = _build_usage_query(grouping, has_owner=owner is not None)
    rows = tx.fetch_rows(statement, owner=owner, first_day=first_day, last_day=last_day)
    return [_to_usage_row(key, dict(zip(USAGE_COUNTERS, values, strict=True))) for key, *values in rows]


def read_metrics(tx: Transaction) -> Metrics:
    return Metrics(
        list_usage(tx, "profile", None),
        {"accepted": 0, "running": 0, "paused": 0} | dict(tx.fetch_rows(_COUNT_UNFINISHED)),
        {name: tx.fetch_value(statement) for name, statement in _COUNT_BACKLOGS.items()},
    )


@functools.cache
def _build_usage_query(grouping: UsageGrouping, *, has_owner: bool) -> Select[Any]:
    key = usage.c["owner" if grouping == "user" else grouping]
    sums = (func.sum(usage.c[name]) for name in USAGE_COUNTERS)
    statement = select(key, *sums).where(_IN_PERIOD).group_by(key).order_by(key)
    return statement.where(_OF_OWNER) if has_owner else statement


def _to_usage_row(key: str, sums: dict[str, Any]) -> UsageRow:
    execution_count = int(sums["executions"])
    return UsageRow(
        key=key,
        executions=execution_count,
        failures=int(sums["failures"]),
        duration_ms=int(sums["duration_ms"]),
        mean_duration_ms=round(sums["duration_ms"] / execution_count) if execution_count else None,
        input_tokens=int(sums["input_tokens"]),
        output_tokens=int(sums["output_tokens"]),
        cost_usd=None if sums["unpriced"] or not sums["priced"] else sums["cost_usd"],
        priced_usd=sums["cost_usd"],
        unpriced_responses=int(sums["unpriced"]),
    )
