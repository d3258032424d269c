"""A lineage is an execution with all its retries and reruns. At most one of them at a time runs any part of it."""

from collections.abc import Iterable

from msgspec import Struct
from sqlalchemy import bindparam, select

from wakeline.core.errors import ConflictError, NotFoundError
from wakeline.core.records import Execution, ExecutionResult
from wakeline.crypto.encryption import Encryptor
from wakeline.db.database import Transaction
from wakeline.db.schema import deleted_members, executions, results
from wakeline.db.sql import build_in_list, encode_list
from wakeline.storage.tables import EXECUTIONS, IS_RETRY_OF_ROOT, RESULTS

# Keeps a lock within the size limit of PostgreSQL's indexes. Deeper iterations share their ancestor's lock.
_MAX_LOCK_SEGMENTS = 64
_SELECT_DELETED = select(deleted_members.c.execution_id, deleted_members.c.lineage_lock).where(
    deleted_members.c.root_execution_id == bindparam("root_id")
)
_INSERT_DELETED = deleted_members.insert()
_SELECT_RETRIES = EXECUTIONS.select.where(IS_RETRY_OF_ROOT)
_HAS_MEMBERS = select(
    select(executions.c.id).where(IS_RETRY_OF_ROOT).exists(),
    select(executions.c.id).where(executions.c.id == bindparam("root_id")).exists(),
)
_SELECT_RESULTS = RESULTS.select.where(build_in_list(results.c.execution_id, "ids"))


class Lineage(Struct, frozen=True):
    """`members` are oldest first. `deleted` maps the id of each deleted member to its lock."""

    members: list[Execution]
    results: dict[str, ExecutionResult]
    deleted: dict[str, str | None]


def read_lineage(tx: Transaction, execution: Execution) -> Lineage:
    members = list_members(tx, execution.root_execution_id)
    if all(member.id != execution.id for member in members):
        raise make_deleted_error(execution.id)
    deleted = dict(tx.fetch_rows(_SELECT_DELETED, root_id=execution.root_execution_id))
    return Lineage(members, _read_results(tx, members), deleted)


def list_members(tx: Transaction, root_id: str) -> list[Execution]:
    """Returns the existing members of the lineage of `root_id`, oldest first."""
    members = EXECUTIONS.find_all(tx, id=root_id) + EXECUTIONS.fetch_all(tx, _SELECT_RETRIES, root_id=root_id)
    return sorted(members, key=lambda member: member.id)


def list_retries(tx: Transaction, execution: Execution) -> list[tuple[Execution, ExecutionResult | None]]:
    """Returns the retries and reruns that were accepted after `execution`, oldest first."""
    if execution.finished_at is None:
        return []
    retries = EXECUTIONS.fetch_all(tx, _SELECT_RETRIES, root_id=execution.root_execution_id)
    later = sorted((retry for retry in retries if retry.id > execution.id), key=lambda retry: retry.id)
    later_results = _read_results(tx, later) if later else {}
    return [(retry, later_results.get(retry.id)) for retry in later]


def make_lock(encryptor: Encryptor, execution: Execution, iteration_key: str | None) -> str:
    """Returns the lock of the execution's whole lineage, or of one iteration in it.

    `iteration_key` is derived from a loop's items, so each of its segments is replaced by a keyed hash.
    """
    segments = iteration_key.split(".")[:_MAX_LOCK_SEGMENTS] if iteration_key else []
    signatures = (encryptor.compute_mac(segment.encode())[:12] for segment in segments)
    return "".join(f"{segment}/" for segment in (execution.root_execution_id, *signatures))


def locks_overlap(first: str | None, second: str | None) -> bool:
    """None, which is the lock of an original execution, covers the whole lineage."""
    return first is None or second is None or first.startswith(second) or second.startswith(first)


def require_idle(members: Iterable[Execution], lock: str | None) -> None:
    """Raises `ConflictError` if an unfinished member runs any part of what `lock` covers."""
    for member in members:
        if member.finished_at is None and locks_overlap(member.lineage_lock, lock):
            raise _make_conflict_error(member, f"has status {member.status}. Wait for it to finish, or cancel it")


def require_unchanged(tx: Transaction, draft: Execution, planned_from: Lineage) -> None:
    """Raises `ConflictError` unless the retry `draft` was planned from the current state of its lineage."""
    current_members = {member.id: member for member in list_members(tx, draft.root_execution_id)}
    require_idle(current_members.values(), draft.lineage_lock)
    for member in planned_from.members:
        current = current_members.pop(member.id, None)
        if current is None or current.retention.is_trace_deleted != member.retention.is_trace_deleted:
            message = f"Execution {member.trace_id} was deleted or expired during this request. Send it again."
            raise ConflictError("lineage_changed", message, executionId=member.id, traceId=member.trace_id)
    for member in current_members.values():
        if locks_overlap(member.lineage_lock, draft.lineage_lock):
            raise _make_conflict_error(member, "ran during this request. Check its result")


def record_deletion(tx: Transaction, execution: Execution) -> bool:
    """Records that the row of `execution` was just deleted. Returns whether its lineage has other members.

    The lineage's deletion records are removed with its last member.
    """
    root_id = execution.root_execution_id
    if has_members := any(tx.fetch_rows(_HAS_MEMBERS, root_id=root_id)[0]):
        lock = execution.lineage_lock
        tx.execute(_INSERT_DELETED, root_execution_id=root_id, execution_id=execution.id, lineage_lock=lock)
    else:
        tx.delete_rows(deleted_members, root_execution_id=root_id)
    return has_members


def make_deleted_error(execution_id: str) -> NotFoundError:
    return NotFoundError("execution_not_found", f"Execution {execution_id} has been deleted.")


def _read_results(tx: Transaction, members: list[Execution]) -> dict[str, ExecutionResult]:
    ids = encode_list(member.id for member in members)
    return {result.execution_id: result for result in RESULTS.fetch_all(tx, _SELECT_RESULTS, ids=ids)}


def _make_conflict_error(member: Execution, problem: str) -> ConflictError:
    role = (
        "The rerun" if member.workflow.rerun_iteration else "The retry" if member.parent_execution_id else "Execution"
    )
    message = f"{role} {member.trace_id} ({member.id}) {problem}."
    return ConflictError("execution_unfinished", message, executionId=member.id, traceId=member.trace_id)
