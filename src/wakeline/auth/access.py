"""Looks up records by the ids that callers give, and authorizes and audits each read."""

from collections.abc import Iterable

from wakeline.auth.authorization import (
    Action,
    Principal,
    Resource,
    ResourceKind,
    authorize,
    can_read,
    make_not_found_error,
)
from wakeline.core.archive import Archive
from wakeline.core.errors import ConflictError, GoneError
from wakeline.core.ids import EXECUTION_ID_PREFIX, ID_PATTERN, ArchiveRef
from wakeline.core.records import CatalogEntry, Execution, Run, Session
from wakeline.core.time import now_ms
from wakeline.storage import archives, audit, executions, sessions
from wakeline.storage.store import Store


class AccessControl:
    """Each lookup raises `NotFoundError` alike for a missing record and for one that may not be read."""

    def __init__(self, store: Store) -> None:
        self._db = store.db
        self._archives = store.archives

    async def get_execution(self, principal: Principal, name: str, kind: ResourceKind = "execution") -> Execution:
        """`name` is an execution's id or its traceId. `kind` is what the error code calls the record."""
        execution = await self.authorize_execution(principal, name, kind)
        await self.audit_reads(principal, [execution.owner], execution.id)
        return execution

    async def get_session(self, principal: Principal, session_id: str) -> Session:
        session = await self.authorize_session(principal, session_id, "read")
        await self.audit_reads(principal, [session.owner], session.id)
        return session

    async def authorize_execution(self, principal: Principal, name: str, kind: ResourceKind = "execution") -> Execution:
        """Like `get_execution` without the audit entry, for a caller that does not return the execution."""
        execution = None
        if ID_PATTERN.fullmatch(name) and name.startswith(EXECUTION_ID_PREFIX):
            execution = await self._db.read(executions.find_visible_execution, name)
        elif ID_PATTERN.fullmatch(name):
            execution = await self._find_by_trace_id(principal, name, principal.target_owner)
            if not execution and principal.is_admin and not principal.requested_owner:
                execution = await self._find_by_trace_id(principal, name, None)
        if not execution:
            raise make_not_found_error(kind)
        authorize(principal, "read", Resource.from_execution(execution, kind))
        return execution

    async def authorize_session(self, principal: Principal, session_id: str, action: Action) -> Session:
        session = await self._db.read(sessions.find_session, session_id) if ID_PATTERN.fullmatch(session_id) else None
        if not session:
            raise make_not_found_error("session")
        authorize(principal, action, Resource.from_session(session))
        return session

    async def get_run(self, principal: Principal, run_id: str) -> Run:
        run = await self._db.read(sessions.find_run, run_id) if ID_PATTERN.fullmatch(run_id) else None
        if not run:
            raise make_not_found_error("run")
        authorize(principal, "read", Resource.from_run(run))
        await self.audit_reads(principal, [run.owner], run.id)
        return run

    async def get_archive(self, principal: Principal, ref: str) -> Archive:
        lookup = await self._db.read(archives.find_visible_archive, ArchiveRef(ref).hex)
        if not lookup:
            raise make_not_found_error("archive")
        execution, entry, retaining_execution = lookup
        authorize(principal, "read", Resource.from_execution(execution, "archive"))
        await self.audit_reads(principal, [execution.owner], entry.ref)
        return await self.read_unexpired_archive(retaining_execution, entry)

    async def read_unexpired_archive(self, retaining_execution: Execution, entry: CatalogEntry) -> Archive:
        """Reads an authorized `entry`. Raises `GoneError` if it expired and `retaining_execution` is unpinned."""
        if entry.is_expired(retaining_execution, now_ms()):
            raise GoneError("archive_expired", f"Archive {entry.ref} has expired. The execution's result remains.")
        return await self._archives.read_archive(entry)

    async def audit_reads(self, principal: Principal, owners: Iterable[str], target: str) -> None:
        """Logs that `principal` reads the records of other `owners`. It must be awaited before they are returned."""
        if other_owners := set(owners) - {principal.name}:
            await self._db.write(audit.record_privileged_reads, principal.name, other_owners, target)

    async def _find_by_trace_id(self, principal: Principal, trace_id: str, owner: str | None) -> Execution | None:
        matches, deleted_turns = await self._db.read(executions.lookup_trace, trace_id, owner)
        if any(can_read(principal, Resource("trace", turn.owner, turn.session_id)) for turn in deleted_turns):
            raise ConflictError(
                "agentrun_trace_command_not_found",
                f"The session has a turn with traceId {trace_id}, but its execution was deleted. "
                "Send the message again with a new traceId.",
                traceId=trace_id,
            )
        if len(matches) > 1:
            raise ConflictError(
                "ambiguous_trace",
                f"Several users have the traceId {trace_id}; name one with ?owner=.",
                owners=sorted(execution.owner for execution in matches),
            )
        return matches[0] if matches else None
