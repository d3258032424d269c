"""The index of a workflow's iterations, which finds a page of them among any number of events."""

from collections.abc import Iterable

from sqlalchemy import bindparam, func, null, select, text

from wakeline.core.events import IterationEnded, IterationStarted, RawEvent
from wakeline.core.limits import MAX_SEQ
from wakeline.db.database import Transaction
from wakeline.db.schema import iterations, workflow_executions
from wakeline.db.sql import add_paging
from wakeline.storage.encrypted_values import shorten_key

_START = text(
    "INSERT INTO iterations (command_id, container, position, status, started_seq) "
    "VALUES (:execution_id, :container, :position, 'running', :seq) ON CONFLICT DO NOTHING"
)
_OF_LOOP = (iterations.c.execution_id == bindparam("execution_id")) & (iterations.c.container == bindparam("container"))
_IS_ITERATION = _OF_LOOP & (iterations.c.position == bindparam("position"))
_END = iterations.update().where(_IS_ITERATION).values(status=bindparam("status"), ended_seq=bindparam("seq"))
_RESTART = (
    iterations.update().where(_IS_ITERATION).values(status="running", started_seq=bindparam("seq"), ended_seq=null())
)
_ADD_FAILURES = (
    workflow_executions.update()
    .where(workflow_executions.c.execution_id == bindparam("execution_id"))
    .values(failed_iterations=workflow_executions.c.failed_iterations + bindparam("count"))
)
_SELECT_STATUS = select(iterations.c.status).where(_IS_ITERATION)
_SELECT_SEQS = select(iterations.c.started_seq, iterations.c.ended_seq).where(_IS_ITERATION)
_COUNT_BY_STATUS = select(iterations.c.status, func.count()).where(_OF_LOOP).group_by(iterations.c.status)
_PAGE = add_paging(
    select(iterations.c.position, iterations.c.started_seq, iterations.c.ended_seq)
    .where(_OF_LOOP)
    .order_by(iterations.c.position)
)
_PAGE_BY_STATUS = _PAGE.where(iterations.c.status == bindparam("status"))
# The condition is that of the partial index, so that the planner uses the index.
_PAGE_UNSUCCESSFUL = _PAGE_BY_STATUS.where(text("iterations.status <> 'completed'"))


def index_iterations(tx: Transaction, execution_id: str, entries: Iterable[tuple[int, RawEvent]]) -> None:
    """Updates the index and the execution's count of failed iterations from pairs of a seq and a new event."""
    failed_count = 0
    for seq, entry in entries:
        if isinstance(event := entry.event, IterationStarted | IterationEnded) and entry.node:
            container, _, position = entry.node.rpartition(".")
            key = {"execution_id": execution_id, "container": shorten_key(container), "position": int(position)}
            if isinstance(event, IterationEnded):
                tx.execute(_END, **key, seq=seq, status=event.status)
                failed_count += event.status == "failed"
            elif not tx.count_changes(_START, **key, seq=seq):
                # A further try of a loop restarts its failed iterations.
                failed_count -= tx.fetch_value(_SELECT_STATUS, **key) == "failed"
                tx.execute(_RESTART, **key, seq=seq)
    if failed_count:
        tx.execute(_ADD_FAILURES, execution_id=execution_id, count=failed_count)


def get_seq_range(tx: Transaction, execution_id: str, path: str) -> tuple[int, int]:
    """Returns the first and last seq that an event under `path` can have: those of the innermost iteration."""
    segments = path.split(".")
    for depth in reversed(range(1, len(segments))):
        if segments[depth].isdecimal() and len(segments[depth]) < 10:
            container, position = shorten_key(".".join(segments[:depth])), int(segments[depth])
            rows = tx.fetch_rows(_SELECT_SEQS, execution_id=execution_id, container=container, position=position)
            return next(((first, last or MAX_SEQ) for first, last in rows), (0, 0))
    return 0, MAX_SEQ


def count_by_status(tx: Transaction, execution_id: str, container: str) -> dict[str, int]:
    return dict(tx.fetch_rows(_COUNT_BY_STATUS, execution_id=execution_id, container=shorten_key(container)))


def list_iteration_seqs(
    tx: Transaction, execution_id: str, container: str, status: str | None, offset: int, limit: int
) -> list[tuple[int, int, int | None]]:
    """Returns a page of the loop `container`: each iteration's index, and the seqs of its start and end."""
    filters = {"execution_id": execution_id, "container": shorten_key(container), "status": status}
    statement = _PAGE if status is None else _PAGE_BY_STATUS if status == "completed" else _PAGE_UNSUCCESSFUL
    return tx.fetch_rows(statement, **filters, offset=offset, limit=limit)
