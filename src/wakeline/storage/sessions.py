"""Sessions, their turns, and runs."""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace
from sqlalchemy import bindparam, select

from wakeline.core.errors import NotFoundError
from wakeline.core.ids import generate_id
from wakeline.core.records import Execution, Run, Session, Summary, TurnEntry
from wakeline.db.database import Transaction, WriteScope, write_scope
from wakeline.db.schema import executions, results, runs, sessions, turns
from wakeline.db.sql import add_paging, build_in_list, bypass_index, encode_list
from wakeline.projections.model_context import PastTurn
from wakeline.storage import encrypted_values, users
from wakeline.storage.tables import EXECUTIONS, RUNS, SESSIONS, TURNS

T = TypeVar("T")

_SELECT_SESSIONS = add_paging(SESSIONS.select.order_by(sessions.c.updated_at.desc(), sessions.c.id))
_SELECT_SESSIONS_OF_OWNER = _SELECT_SESSIONS.where(sessions.c.owner == bindparam("owner"))
_ALLOCATE_RUN_SEQ = (
    runs.update()
    .where(runs.c.id == bindparam("id"), ~runs.c.canceled)
    .values(last_command_seq=runs.c.last_command_seq + 1)
    .returning(runs.c.last_command_seq)
)
_SELECT_FIRST_TURNS = EXECUTIONS.select.where(build_in_list(executions.c.session_id, "ids"), executions.c.turn == 1)
_SELECT_RUN_EXECUTIONS = (
    EXECUTIONS.select.where(executions.c.run_id == bindparam("run_id"), executions.c.seq > bindparam("after"))
    .order_by(executions.c.seq)
    .limit(bindparam("limit"))
)
_SELECT_TURN_ENTRIES = (
    TURNS.select.where(turns.c.session_id == bindparam("session_id"), turns.c.number > bindparam("after"))
    .order_by(turns.c.number)
    .limit(bindparam("limit"))
)
_SELECT_BY_TRACE_IDS = EXECUTIONS.select.where(
    build_in_list(executions.c.trace_id, "ids"), bypass_index(executions.c.owner) == bindparam("owner")
)
_OF_SESSION = executions.c.session_id == bindparam("session_id")
_SELECT_TURN_NUMBERS = (
    select(executions.c.turn)
    .where(_OF_SESSION, executions.c.turn < bindparam("before"))
    .order_by(executions.c.turn.desc())
    .limit(200)
)
_SELECT_PAST_TURN = (
    select(executions.c.id, results.c.status, results.c.summary, results.c.archive_ref)
    .join_from(executions, results, results.c.execution_id == executions.c.id)
    .where(_OF_SESSION, executions.c.turn == bindparam("number"))
)
_decode_summary = msgspec.json.Decoder(Summary).decode


class TurnContent(NamedTuple):
    """A turn with its prompt and answer. All but `entry` are None if its execution was deleted."""

    entry: TurnEntry
    execution: Execution | None
    prompt: Any
    answer: Any


@write_scope(lambda session, _: WriteScope(session.id, [session.id]))
def create_session(tx: Transaction, session: Session, learned_secrets: Sequence[str]) -> Session:
    """Stores `session`, with the `learned_secrets` that were masked in its title."""
    users.require_active_user(tx, session.owner)
    encrypted_values.add_learned_secrets(tx, session.id, learned_secrets)
    return SESSIONS.insert(tx, session)


def find_session(tx: Transaction, session_id: str) -> Session | None:
    return SESSIONS.find_one(tx, id=session_id)


def list_sessions(tx: Transaction, owner: str | None, offset: int, limit: int) -> list[Session]:
    """Returns a page of the sessions of `owner`, or of all users, most recently updated first."""
    statement = _SELECT_SESSIONS_OF_OWNER if owner else _SELECT_SESSIONS
    return SESSIONS.fetch_all(tx, statement, owner=owner, offset=offset, limit=limit)


def append_turn(tx: Transaction, draft: Execution, session_id: str) -> Execution:
    """Returns `draft` with the session's next turn number, at the end of its run. A canceled run is replaced."""
    if (session := find_session(tx, session_id)) is None:
        raise NotFoundError("session_not_found", f"Session {session_id} has been deleted. Create another.")
    run_id = session.run_id
    seq = tx.fetch_value(_ALLOCATE_RUN_SEQ, id=run_id) if run_id else None
    if not (run_id and seq):
        run_id, seq = create_run(tx, draft).id, 1
    turn = TURNS.insert(tx, TurnEntry(session.id, session.turn_count + 1, draft.owner, draft.trace_id))
    SESSIONS.update(
        tx, session, run_id=run_id, turn_count=turn.number, last_trace_id=draft.trace_id, updated_at=draft.created_at
    )
    return replace(draft, run_id=run_id, seq=seq, turn=turn.number)


def list_first_turns(tx: Transaction, session_ids: Sequence[str]) -> list[Execution]:
    return EXECUTIONS.fetch_all(tx, _SELECT_FIRST_TURNS, ids=encode_list(session_ids))


def list_turn_entries(tx: Transaction, session_id: str, after: int, limit: int) -> list[TurnEntry]:
    return TURNS.fetch_all(tx, _SELECT_TURN_ENTRIES, session_id=session_id, after=after, limit=limit)


def read_turn_contents(tx: Transaction, owner: str, entries: Sequence[TurnEntry]) -> list[TurnContent]:
    trace_ids = encode_list(entry.trace_id for entry in entries)
    by_trace_id = {
        execution.trace_id: execution
        for execution in EXECUTIONS.fetch_all(tx, _SELECT_BY_TRACE_IDS, owner=owner, ids=trace_ids)
    }
    execution_ids = [execution.id for execution in by_trace_id.values()]
    prompts = encrypted_values.read_contents(tx, execution_ids, "input")
    answers = encrypted_values.read_contents(tx, execution_ids, "output")
    return [
        TurnContent(entry, execution, prompts.get(execution.id), answers.get(execution.id))
        if (execution := by_trace_id.get(entry.trace_id))
        else TurnContent(entry, None, None, None)
        for entry in entries
    ]


def find_past_turn(tx: Transaction, session_id: str, number: int) -> PastTurn | None:
    """Returns None unless the turn has its result."""
    for id, status, summary, archive_ref in tx.fetch_rows(_SELECT_PAST_TURN, session_id=session_id, number=number):
        prompt, answer = encrypted_values.read_content(tx, id, "input"), encrypted_values.read_content(tx, id, "output")
        return PastTurn(session_id, number, status, prompt, answer, _decode_summary(summary), archive_ref)
    return None


def scan_past_turns(
    tx: Transaction,
    session_id: str,
    before: int,
    cached: Container[int],
    consume: Callable[[Iterator[PastTurn | int]], T],
) -> T:
    """Returns `consume` of the finished turns before the number `before`, newest first, which are read lazily.

    For a turn whose number is in `cached`, the iterator yields only that number, and nothing is decrypted.
    """

    def iterate_turns(number: int) -> Iterator[PastTurn | int]:
        while numbers := tx.fetch_column(_SELECT_TURN_NUMBERS, session_id=session_id, before=number):
            for number in numbers:
                if turn := number if number in cached else find_past_turn(tx, session_id, number):
                    yield turn

    return consume(iterate_turns(before))


def create_run(tx: Transaction, draft: Execution) -> Run:
    """Stores a run whose first execution is `draft`."""
    return RUNS.insert(tx, Run(generate_id("run"), draft.owner, draft.session_id, draft.created_at, last_command_seq=1))


def find_run(tx: Transaction, run_id: str) -> Run | None:
    return RUNS.find_one(tx, id=run_id)


def list_runs(tx: Transaction, session_id: str) -> list[Run]:
    """Returns the session's runs, oldest first."""
    return sorted(RUNS.find_all(tx, session_id=session_id), key=lambda run: (not run.canceled, run.created_at))


def list_run_executions(tx: Transaction, run_id: str, after: int, limit: int) -> list[Execution]:
    return EXECUTIONS.fetch_all(tx, _SELECT_RUN_EXECUTIONS, run_id=run_id, after=after, limit=limit)
