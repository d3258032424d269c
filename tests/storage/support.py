"""Builds records and stores them directly, with no server."""

from wakeline.core.events import ExecutionEnded, ExecutionRequested, LogMessage, RedactedEvent
from wakeline.core.ids import generate_id
from wakeline.core.payload import Payload
from wakeline.core.policy import Policy
from wakeline.core.records import Execution, Outcome, Session, Summary
from wakeline.core.time import DAY, now_ms
from wakeline.storage import attempts, executions
from wakeline.storage.executions import NewExecution
from wakeline.storage.tables import SESSIONS

POLICY = Policy("standard", "balanced", 1000, DAY, DAY, DAY)


def make_log_event(text):
    return RedactedEvent(LogMessage("INFO", text), now_ms())


def make_searchable_event(text):
    return RedactedEvent(ExecutionRequested("turn", Payload(text)), now_ms())


def make_draft(**fields):
    defaults = {"owner": "ana", "kind": "turn", "workspace": "default", "policy": POLICY, "fingerprint": ""}
    return Execution(
        **defaults | {"id": generate_id("cmd"), "trace_id": generate_id("trc"), "created_at": now_ms()} | fields
    )


def create_execution(tx, text="", **fields):
    """Stores an execution whose first event has the searchable `text`."""
    return executions.create_execution(
        tx, NewExecution(make_draft(**fields), [make_searchable_event(text)], {"input": ""})
    )


def finish_execution(tx, execution_id, answer="answer", status="completed"):
    outcome, event = Outcome(status, now_ms(), answer), RedactedEvent(ExecutionEnded(status), now_ms())
    attempts.finish_execution(tx, executions.get_execution(tx, execution_id), outcome, event, Summary())


def create_session(db, owner="ana"):
    session = Session(generate_id("ses"), owner, "cnv", "thr", "test", "default", None, now_ms(), now_ms())
    return db.write(SESSIONS.insert, session)


def submit_turn(db, session, message="hello", **fields):
    draft = make_draft(owner=session.owner, session_id=session.id, fingerprint=message, **fields)
    return db.write(executions.submit_execution, NewExecution(draft, [make_log_event("accepted")], {"input": message}))


def claim_execution(db, execution):
    return db.write(attempts.claim_execution, execution.id, "runner")


async def start_turn(db):
    """Returns a claimed turn in a new session."""
    return await claim_execution(db, await submit_turn(db, await create_session(db)))
