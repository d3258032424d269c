"""The access rules. They are pure functions of a principal, an action and a resource."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from wakeline.config import Profile, Workspace
from wakeline.core.errors import ForbiddenError, InvalidInputError, NotFoundError
from wakeline.core.records import Execution, Run, Session

# `control` cancels, pauses, approves, pins or deletes. `run` starts work on an existing session or execution.
Action = Literal["read", "control", "run", "create"]
ResourceKind = Literal["execution", "trace", "command", "session", "run", "archive", "workflow"]
ConfigEntryT = TypeVar("ConfigEntryT", Profile, Workspace)

_NOT_FOUND_HINTS: dict[ResourceKind, str] = {
    "session": "`wakeline session list` shows your sessions",
    "run": "take the id from a result's agentRun",
    "archive": "take the ref from a result's archiveRef",
    "workflow": "`wakeline workflow list` shows your workflows",
}


@dataclass(frozen=True, slots=True)
class Principal:
    """An authenticated caller."""

    name: str
    is_admin: bool = False
    # Set for an execution key, the WAKELINE_API_KEY of an execution's tools. It can only read that execution's
    # session, or its run if there is no session.
    scoped_execution: Execution | None = None
    # The request's `owner` parameter. It hides the records of all other users.
    requested_owner: str | None = None

    @classmethod
    def for_execution_key(cls, execution: Execution) -> "Principal":
        return cls(execution.owner, scoped_execution=execution)

    @property
    def target_owner(self) -> str:
        """The user in whose namespace a traceId or a workflow's id is looked up."""
        return self.requested_owner or self.name


class Resource(NamedTuple):
    """The attributes of a record that decide access to it. `kind` names it in error codes."""

    kind: ResourceKind
    owner: str
    session_id: str | None = None
    run_id: str | None = None

    @classmethod
    def from_execution(cls, execution: Execution, kind: ResourceKind = "execution") -> "Resource":
        return cls(kind, execution.owner, execution.session_id, execution.run_id)

    @classmethod
    def from_session(cls, session: Session) -> "Resource":
        return cls("session", session.owner, session.id)

    @classmethod
    def from_run(cls, run: Run) -> "Resource":
        return cls("run", run.owner, run.session_id, run.id)


def authorize(principal: Principal, action: Action, resource: Resource) -> None:
    """Raises unless `principal` may perform `action` on `resource`.

    An owner may do everything, an admin may read and control, and an execution key may only read. A resource
    that the principal may not read raises the same `NotFoundError` as a missing one. Other denials raise
    `ForbiddenError`.
    """
    if action != "create" and not can_read(principal, resource):
        raise make_not_found_error(resource.kind)
    if action != "read" and principal.scoped_execution:
        raise ForbiddenError(
            "read_only_key", f"An execution's key is read-only, and cannot {action} a {resource.kind}."
        )
    if action == "run" and resource.owner != principal.name:
        raise ForbiddenError(
            "not_owner", f"This {resource.kind} belongs to {resource.owner}. Only its owner can start work on it."
        )
    if action == "create" and resource.owner != principal.name:
        raise ForbiddenError(
            "not_owner", f"Cannot create a {resource.kind} for owner={resource.owner}. Omit owner to create your own."
        )


def can_read(principal: Principal, resource: Resource) -> bool:
    if principal.requested_owner not in (None, resource.owner):
        return False
    if (execution := principal.scoped_execution) is None:
        return principal.is_admin or resource.owner == principal.name
    return resource.session_id == execution.session_id if execution.session_id else resource.run_id == execution.run_id


def get_owner_filter(principal: Principal) -> str | None:
    """Returns the user whose records a list may contain, or None for all users."""
    if principal.is_admin:
        return principal.requested_owner
    if principal.target_owner != principal.name:
        raise ForbiddenError(
            "admins_only", f"Only an admin can list records with owner={principal.target_owner}. Omit owner."
        )
    return principal.name


def make_not_found_error(kind: ResourceKind) -> NotFoundError:
    """The message omits the id, so that the response for another user's record equals that for a missing one."""
    hint = _NOT_FOUND_HINTS.get(kind, "`wakeline list` shows your executions")
    return NotFoundError(f"{kind}_not_found", f"You have no {kind} with this id; {hint}.")


def filter_permitted_entries(principal: Principal, entries: dict[str, ConfigEntryT]) -> dict[str, ConfigEntryT]:
    """Returns the profiles or workspaces whose `members` allow `principal`."""
    return {
        name: entry for name, entry in entries.items() if entry.allows_user(principal.name, admin=principal.is_admin)
    }


def get_permitted_entry(
    principal: Principal, kind: Literal["profile", "workspace"], entries: dict[str, ConfigEntryT], name: str
) -> ConfigEntryT:
    """Returns the profile or workspace `name`. Raises an error that lists the alternatives if it cannot be used."""
    usable = filter_permitted_entries(principal, entries)
    if name in usable:
        return usable[name]
    choices = f"You can use: {', '.join(usable)}." if usable else f"There is no {kind} that you can use."
    if name in entries:
        raise ForbiddenError(f"{kind}_forbidden", f"You are not among the members of the {kind} {name}. {choices}")
    raise InvalidInputError(f"unknown_{kind}", f"The config has no {kind} {name}. {choices}")
