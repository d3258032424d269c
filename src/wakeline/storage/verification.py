"""Checks that a store is consistent. The result is correct even while a server is running."""

from collections.abc import Iterator

from msgspec import Struct
from sqlalchemy import bindparam
from zstandard import ZstdError

from wakeline.core.errors import WakelineError
from wakeline.core.events import ExecutionEnded
from wakeline.core.records import CatalogEntry, Execution
from wakeline.db.database import Transaction
from wakeline.db.schema import executions
from wakeline.storage import archives, deletion_queue, encrypted_values, events
from wakeline.storage.archives import ObjectStoreUnreachableError
from wakeline.storage.executions import find_execution, find_result
from wakeline.storage.store import Store
from wakeline.storage.tables import EXECUTIONS, GRANTS

_SELECT_BATCH = EXECUTIONS.select.where(executions.c.id > bindparam("after")).order_by(executions.c.id).limit(100)


class VerificationReport(Struct, rename="camel"):
    """The numbers of records checked. Each of `problems` starts with an execution's id or an archive's ref."""

    executions: int = 0
    archives: int = 0
    pending_archives: int = 0
    problems: list[str] = []


async def verify_store(store: Store) -> VerificationReport:
    """Raises `ObjectStoreUnreachableError` if the archives cannot be checked."""
    report, after = VerificationReport(), ""
    while batch := await store.db.read(_check_execution_batch, after):
        report.executions += len(batch)
        report.problems += [f"{id}: {problem}" for id, problems in batch.items() for problem in problems]
        after = next(reversed(batch))
    await _check_catalog(store, report)
    report.problems += [f"{name}: this object has no catalog entry" for name in await _list_orphaned_objects(store)]
    return report


def _check_execution_batch(tx: Transaction, after: str) -> dict[str, list[str]]:
    problems = {}
    for execution in EXECUTIONS.fetch_all(tx, _SELECT_BATCH, after=after):
        try:
            problems[execution.id] = list(_find_problems(tx, execution))
        except (WakelineError, ValueError, ZstdError) as error:
            problems[execution.id] = [str(error)]
    return problems


def _find_problems(tx: Transaction, execution: Execution) -> Iterator[str]:
    id, has_trace = execution.id, not execution.retention.is_trace_deleted
    if encrypted_values.read_content(tx, id, "input") is None:
        yield "its input is missing"
    # These two raise if a row cannot be decrypted.
    encrypted_values.read_learned_secrets(tx, encrypted_values.get_scope_id(execution))
    GRANTS.find_all(tx, execution_id=id)
    if has_trace and (stored_count := events.count_events(tx, id)) != execution.lease.event_count:
        yield f"it has {stored_count} of its {execution.lease.event_count} events"

    result = find_result(tx, id)
    if result is None:
        if execution.finished_at is not None:
            yield f"it is {execution.status}, but has no result"
        return
    if result.status != execution.status:
        yield f"it is {execution.status}, but its result says {result.status}"
    if result.status == "completed" and encrypted_values.read_content(tx, id, "output") is None:
        yield "its output is missing"
    if has_trace:
        last_event = next((stored.event for stored in events.list_last_events(tx, id, result.seq, 1)), None)
        if not (isinstance(last_event, ExecutionEnded) and last_event.status == result.status):
            yield "its terminal event is missing, or disagrees with its result"
    if result.archive_ref:
        entry = archives.find_entry(tx, result.archive_ref)
        if entry is None or (entry.execution_id, entry.terminal_status) != (id, result.status):
            yield f"the catalog entry of its archive {result.archive_ref} is missing, or disagrees with its result"


async def _check_catalog(store: Store, report: VerificationReport) -> None:
    async def check_entry(entry: CatalogEntry) -> None:
        report.archives += 1
        try:
            await store.archives.read_verified_bytes(entry)
            execution = await store.db.read(find_execution, entry.execution_id)
            problem = None if execution else f"its execution {entry.execution_id} does not exist"
        except ObjectStoreUnreachableError:
            raise
        except WakelineError as error:
            problem = f"{error.code}: {error.message}"
        # An archive that expired or was deleted during the check is not reported.
        if problem and await store.db.read(archives.find_entry, entry.ref) == entry:
            report.problems.append(f"{entry.ref}: {problem}")

    async for entries in archives.iterate_entry_pages(store.db, "pending"):
        report.pending_archives += len(entries)
    async for entries in archives.iterate_entry_pages(store.db, "stored"):
        await archives.map_concurrently(check_entry, entries)


async def _list_orphaned_objects(store: Store) -> list[str]:
    list_names = store.archives.objects.list_names
    try:
        orphans = {
            name async for name in list_names() if not await store.db.read(_is_known_ref, name.partition(".")[0])
        }
        # The garbage collector may have removed both an object and its queue entry since the first listing.
        return sorted({name async for name in list_names() if name in orphans}) if orphans else []
    except OSError as error:
        raise ObjectStoreUnreachableError(error) from None


def _is_known_ref(tx: Transaction, ref: str) -> bool:
    entry = archives.find_entry(tx, ref)
    return bool(entry and entry.state != "swept") or deletion_queue.is_queued(tx, "archive", ref)
