"""Session grants: what an approval with `scope=session` covers."""

from typing import Any, Literal

from msgspec import Struct

GrantKind = Literal["tool", "call", "credentials"]


class GrantScope(Struct, frozen=True):
    """The calls of one tool that a grant covers. A call is covered if its own scope is equal.

    With kind `tool` that is every call that reads no credentials file, and `arguments` is None. With `call` it is the
    calls that have exactly these `arguments`. With `credentials` it is reads of the files in `arguments["paths"]`.
    """

    kind: GrantKind
    arguments: Any = None


class Grant(Struct, frozen=True):
    """`digest` is a keyed hash of `tool` and `scope`. `request_id` is the approval request that created the grant."""

    id: str
    session_id: str
    digest: str
    tool: str
    scope: GrantScope
    granted_by: str
    execution_id: str
    request_id: str
    created_at: int


def describe_scope(tool: str, scope: GrantScope) -> str:
    """Returns a noun phrase for the covered calls. It quotes no argument."""
    return {
        "tool": f"every {tool} call",
        "call": f"{tool} with exactly these arguments",
        "credentials": f"{tool} on these credentials files",
    }[scope.kind]
