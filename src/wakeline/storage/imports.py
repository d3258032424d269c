"""Stores imported turns. The execution is created together with its result, so no attempt can claim it.

A long turn's events are staged before that, in batches. Until the execution exists, nobody can read them.
"""

import itertools
from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import bindparam, select

from wakeline.api_models.imports import ImportOutcome, TurnImportResult
from wakeline.core.errors import UnavailableError
from wakeline.core.events import RedactedEvent
from wakeline.core.ids import EXECUTION_ID_PREFIX, ArchiveRef
from wakeline.core.records import Execution, Outcome, Run, Summary
from wakeline.core.time import HOUR, now_ms
from wakeline.db.database import Transaction
from wakeline.db.schema import executions, runs, staged_imports
from wakeline.db.sql import bypass_index
from wakeline.projections.fingerprint import TurnFingerprint, is_prompt_extension
from wakeline.storage import archives, attempts, deletion_queue, events, retention, sessions, users
from wakeline.storage.encrypted_values import read_content
from wakeline.storage.executions import NewExecution, create_execution, get_execution, require_unused_trace_id
from wakeline.storage.tables import RUNS

# Staged events are deleted if their import has not finished after this long.
STAGING_TIMEOUT = HOUR

# Different turns with one source id share the prefix of their traceIds, which end in a number of this many digits.
_SUFFIX_DIGITS = 8
_SELECT_WITH_PREFIX = (
    select(executions.c.id, executions.c.trace_id, executions.c.kind)
    .where(executions.c.trace_id.between(bindparam("first"), bindparam("last")))
    .where(bypass_index(executions.c.owner) == bindparam("owner"))
    .order_by(executions.c.trace_id)
)
_INSERT_STAGED = staged_imports.insert()
_SELECT_STAGED = select(staged_imports.c.execution_id)


class ImportedExecution(Struct, frozen=True):
    """A redacted turn. `events` run from the request to the terminal event. `draft.trace_id` is only a prefix."""

    draft: Execution
    prompt: str
    events: list[RedactedEvent]
    outcome: Outcome
    summary: Summary
    fingerprint: TurnFingerprint
    learned_secrets: list[str]


class ImportTarget(Struct, frozen=True):
    """The traceId under which a turn is to be stored. `replaced_id` is the execution that holds a part of it."""

    trace_id: str
    replaced_id: str | None = None


def choose_target(
    tx: Transaction, owner: str, trace_id_prefix: str, prompt: str, fingerprint: TurnFingerprint
) -> TurnImportResult | ImportTarget:
    """Returns where to store a turn, or the final result if it is stored already or would replace a pinned one."""
    first, last = (trace_id_prefix + digit * _SUFFIX_DIGITS for digit in "09")
    rows = tx.fetch_rows(_SELECT_WITH_PREFIX, owner=owner, first=first, last=last)
    replaced = None
    for id, _, kind in rows:
        if kind == "import":
            stored = msgspec.convert(read_content(tx, id, "extent"), TurnFingerprint)
            if stored.is_superset_of(fingerprint) and is_prompt_extension(read_content(tx, id, "input"), prompt):
                return _build_result(get_execution(tx, id), "known")
            if fingerprint.is_superset_of(stored) and is_prompt_extension(prompt, read_content(tx, id, "input")):
                replaced = get_execution(tx, id)
    if replaced:
        is_pinned = replaced.retention.is_pinned
        return _build_result(replaced, "pinned") if is_pinned else ImportTarget(replaced.trace_id, replaced.id)
    used_ids = {trace_id for _, trace_id, _ in rows}
    candidates = (f"{trace_id_prefix}{number:0{_SUFFIX_DIGITS}}" for number in itertools.count())
    return ImportTarget(next(trace_id for trace_id in candidates if trace_id not in used_ids))


def stage_events(tx: Transaction, draft: Execution, entries: Sequence[RedactedEvent], *, is_first: bool) -> None:
    """Stores one batch of the events of `draft`. Raises `UnavailableError` if the earlier ones were abandoned."""
    users.require_active_user(tx, draft.owner)
    if is_first:
        RUNS.insert(tx, Run(_get_run_id(draft.id), draft.owner, None, now_ms(), last_command_seq=1))
        tx.execute(_INSERT_STAGED, execution_id=draft.id)
    events.insert_events(tx, replace(draft, run_id=_get_staged_run(tx, draft.id).id), entries)


def abandon_stale_imports(tx: Transaction, *, owner: str | None = None) -> bool:
    """Discards the staged events of interrupted imports, and all of `owner`. Returns whether there were any."""
    has_abandoned = False
    for execution_id in tx.fetch_column(_SELECT_STAGED):
        run = sessions.find_run(tx, _get_run_id(execution_id))
        if run is None or run.owner == owner or run.created_at < now_ms() - STAGING_TIMEOUT:
            _abandon_import(tx, execution_id)
            has_abandoned = True
    return has_abandoned


def import_turn(tx: Transaction, turn: ImportedExecution, *, is_staged: bool) -> tuple[TurnImportResult, str | None]:
    """Returns the result, and the ref of the archive that is now to be written if the turn was stored.

    `is_staged` says that `stage_events` has stored all events but the terminal one.
    """
    draft = turn.draft
    users.require_active_user(tx, draft.owner)
    target = choose_target(tx, draft.owner, draft.trace_id, turn.prompt, turn.fingerprint)
    if isinstance(target, TurnImportResult):
        if is_staged:
            _abandon_import(tx, draft.id)
        return target, None
    if target.replaced_id:
        retention.delete_execution(tx, target.replaced_id, draft.owner)

    draft, run = replace(draft, trace_id=target.trace_id), None
    require_unused_trace_id(tx, draft)
    if is_staged:
        run = RUNS.update(tx, _get_staged_run(tx, draft.id), created_at=draft.created_at)
        tx.delete_rows(staged_imports, execution_id=draft.id)
    new_events = [] if is_staged else turn.events[:-1]
    new_execution = NewExecution(
        draft, new_events, {"input": turn.prompt, "extent": turn.fingerprint}, {}, turn.learned_secrets
    )
    execution, ref, now = create_execution(tx, new_execution, run), ArchiveRef.generate().hex, now_ms()
    archives.reserve_archive(tx, execution, ref, None, 0, execution.policy, turn.outcome, retained_from=now)
    attempts.finish_execution(tx, execution, turn.outcome, turn.events[-1], turn.summary, ref, retained_from=now)
    return _build_result(execution, "replaced" if target.replaced_id else "new"), ref


def _get_run_id(execution_id: str) -> str:
    return execution_id.replace(EXECUTION_ID_PREFIX, "run_")


def _get_staged_run(tx: Transaction, execution_id: str) -> Run:
    if run := sessions.find_run(tx, _get_run_id(execution_id)):
        return run
    message = f"The staged events of {execution_id} were deleted before the turn was stored. Import it again."
    raise UnavailableError("import_interrupted", message)


def _abandon_import(tx: Transaction, execution_id: str) -> None:
    tx.delete_rows(runs, id=_get_run_id(execution_id))
    tx.delete_rows(staged_imports, execution_id=execution_id)
    deletion_queue.enqueue_deletion(tx, "trace", execution_id)


def _build_result(execution: Execution, outcome: ImportOutcome) -> TurnImportResult:
    return TurnImportResult(trace_id=execution.trace_id, execution_id=execution.id, outcome=outcome)
