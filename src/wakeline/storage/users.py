"""Users and their keys. Only a token's SHA-256 is stored, which needs no salt because the token is random."""

import hashlib
import re
import secrets

from sqlalchemy import bindparam

from wakeline.core.audit import AuditAction
from wakeline.core.errors import ConflictError, InvalidInputError, NotFoundError, UnauthenticatedError
from wakeline.core.ids import generate_id
from wakeline.core.records import AccessKey, KeyKind, User
from wakeline.core.time import DAY, HOUR, now_ms
from wakeline.db.database import Transaction
from wakeline.db.schema import keys, users
from wakeline.storage import audit
from wakeline.storage.tables import KEYS, USERS

BROWSER_SESSION_LIFETIME = 30 * DAY

_KEY_LIFETIMES: dict[KeyKind, int | None] = {"api": None, "link": HOUR, "browser": BROWSER_SESSION_LIFETIME}
_NAME_PATTERN = re.compile(r"\w[\w.@+-]{0,63}")
_SELECT_BY_KEY = USERS.select.join(keys, keys.c.user_id == users.c.id).where(
    keys.c.digest == bindparam("digest"),
    keys.c.kind == bindparam("kind"),
    keys.c.expires_at.is_(None) | (keys.c.expires_at > bindparam("now")),
)


def list_users(tx: Transaction) -> list[User]:
    return sorted(USERS.find_all(tx), key=lambda user: user.name)


def find_user(tx: Transaction, name: str) -> User | None:
    return USERS.find_one(tx, name=name)


def get_user(tx: Transaction, name: str) -> User:
    if user := find_user(tx, name):
        return user
    raise NotFoundError("user_not_found", f"There is no user {name}. `wakeline user list` shows all users.")


def find_user_by_token(tx: Transaction, token: str, kind: KeyKind) -> User | None:
    """Returns the user of an unexpired `token` that was issued as `kind`, so a cookie never works as an API key."""
    return USERS.fetch_first(tx, _SELECT_BY_KEY, digest=_hash_token(token), kind=kind, now=now_ms())


def require_active_user(tx: Transaction, name: str) -> None:
    """Guards a write that creates a record, which a slow request could otherwise store after its owner's erasure."""
    if (user := find_user(tx, name)) is None or user.removed:
        raise UnauthenticatedError("unauthenticated", f"User {name} was removed during this request. Ask an admin.")


def add_user(tx: Transaction, name: str, *, admin: bool) -> str:
    """Returns the new user's API key."""
    if not _NAME_PATTERN.fullmatch(name):
        message = f"Invalid user name {name[:80]!r}. Use up to 64 letters, digits and . _ @ + - characters."
        raise InvalidInputError("invalid_name", message)
    if find_user(tx, name):
        message = f"There is already a user {name}. `wakeline user rotate {name}` issues a new key."
        raise ConflictError("user_exists", message)
    user = USERS.insert(tx, User(generate_id("usr"), name, admin, now_ms()))
    audit.record_action(tx, audit.OPERATOR, "user.added", name, name)
    return _issue_token(tx, user, "api")


def add_first_admin(tx: Transaction) -> str | None:
    """Adds the user `admin` and returns its API key, unless the store has any user."""
    return None if USERS.find_all(tx) else add_user(tx, "admin", admin=True)


def issue_admin_key(tx: Transaction) -> str:
    """Returns an additional API key for the user `admin`, who is added if missing."""
    user = find_user(tx, "admin")
    if user is None:
        return add_user(tx, "admin", admin=True)
    if user.removed or not user.admin:
        message = "The user admin is not an active admin. Use `wakeline user add NAME --admin`."
        raise ConflictError("user_exists", message)
    audit.record_action(tx, audit.OPERATOR, "key.issued", user.name, user.name)
    return _issue_token(tx, user, "api")


def rotate_keys(tx: Transaction, name: str) -> str:
    """Revokes the user's keys, links and browser sessions, and returns a new API key. It also undoes a removal."""
    return _issue_token(tx, _revoke_keys(tx, name, "key.rotated", removed=False), "api")


def remove_user(tx: Transaction, name: str) -> None:
    """Revokes the user's keys. The name stays reserved, so that nobody else comes to own the user's records."""
    _revoke_keys(tx, name, "user.removed", removed=True)


def issue_link_token(tx: Transaction, name: str) -> str:
    """Returns the token of a single-use sign-in link."""
    if (user := get_user(tx, name)).removed:
        raise ConflictError("user_removed", f"User {name} was removed. `wakeline user rotate {name}` restores access.")
    audit.record_action(tx, audit.OPERATOR, "link.issued", name, name)
    return _issue_token(tx, user, "link")


def sign_in(tx: Transaction, token: str, cookie: str | None) -> tuple[User, str] | None:
    """Consumes a link's `token`, or accepts an API key. Returns the user, and a new cookie that replaces `cookie`."""
    user = find_user_by_token(tx, token, "link") or find_user_by_token(tx, token, "api")
    if user is None:
        return None
    tx.delete_rows(keys, digest=_hash_token(token), kind="link")
    sign_out(tx, cookie)
    audit.record_action(tx, user.name, "user.signed_in", user.name, user.name)
    return user, _issue_token(tx, user, "browser")


def sign_out(tx: Transaction, cookie: str | None) -> None:
    if cookie:
        tx.delete_rows(keys, digest=_hash_token(cookie), kind="browser")


def _issue_token(tx: Transaction, user: User, kind: KeyKind) -> str:
    token = ("wlk_" if kind == "api" else "wls_") + secrets.token_urlsafe(32)
    lifetime = _KEY_LIFETIMES[kind]
    KEYS.insert(tx, AccessKey(_hash_token(token), user.id, kind, now_ms(), lifetime and now_ms() + lifetime))
    return token


def _revoke_keys(tx: Transaction, name: str, action: AuditAction, *, removed: bool) -> User:
    user = USERS.update(tx, get_user(tx, name), removed=removed)
    tx.delete_rows(keys, user_id=user.id)
    audit.record_action(tx, audit.OPERATOR, action, name, name)
    return user


def _hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
