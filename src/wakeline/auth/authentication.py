"""Resolves API keys, execution keys and browser cookies to principals."""

import hmac

from wakeline.auth.authorization import Principal
from wakeline.core.ids import ID_PATTERN
from wakeline.core.records import Execution, KeyKind
from wakeline.crypto.encryption import Encryptor
from wakeline.db.database import Database
from wakeline.storage import executions, users

_EXECUTION_KEY_PREFIX = "wlr_"


async def authenticate(db: Database, token: str, kind: KeyKind = "api") -> Principal | None:
    """Returns the principal of `token`, or None if it is unknown, expired, revoked or of another `kind`."""
    if not ID_PATTERN.fullmatch(token):
        return None
    if kind == "api" and token.startswith(_EXECUTION_KEY_PREFIX):
        return await _authenticate_execution_key(db, token)
    user = await db.read(users.find_user_by_token, token, kind)
    return Principal(user.name, user.admin) if user else None


def create_execution_key(encryptor: Encryptor, execution: Execution) -> str:
    """Returns the read-only key for an execution's tools. It is signed, not stored, and valid for one attempt."""
    signature = encryptor.compute_mac(f"runner:{execution.id}:{execution.lease.attempt}".encode())
    return f"{_EXECUTION_KEY_PREFIX}{execution.id}-{signature}"


async def _authenticate_execution_key(db: Database, token: str) -> Principal | None:
    execution = await db.read(executions.find_execution, token.removeprefix(_EXECUTION_KEY_PREFIX).partition("-")[0])
    if not execution or execution.finished_at is not None:
        return None
    if not hmac.compare_digest(token, create_execution_key(db.encryptor, execution)):
        return None
    owner = await db.read(users.find_user, execution.owner)
    return Principal.for_execution_key(execution) if owner and not owner.removed else None
