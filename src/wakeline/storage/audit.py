"""The audit log: who did what to whose records. Entries hold only ids and user names, and outlive the records."""

import functools
from collections.abc import Iterable
from typing import Any

from sqlalchemy import Select, bindparam, literal_column, select

from wakeline.core.audit import AuditAction
from wakeline.core.ids import generate_id
from wakeline.core.records import AuditEntry
from wakeline.core.time import DAY, now_ms
from wakeline.db.database import Transaction, WriteScope, write_scope
from wakeline.db.schema import audit
from wakeline.db.sql import add_paging, bypass_index
from wakeline.storage.tables import AUDIT

# The actor of subcommands that open the store directly, such as `wakeline user add`, and so have no principal.
OPERATOR = "(operator)"

_SCOPE = WriteScope("audit", [])
_ENTRY_LIFETIME = 400 * DAY
# Always true. It is the condition of the partial index `audit_by_time`, and so enables that index.
_USE_TIME_INDEX = audit.c.id != literal_column("''")
_EXPIRED_IDS = select(audit.c.id).where(_USE_TIME_INDEX, audit.c.at <= bindparam("before")).limit(bindparam("limit"))
_DELETE_EXPIRED = audit.delete().where(audit.c.id.in_(_EXPIRED_IDS))


def record_action(tx: Transaction, actor: str, action: AuditAction, owner: str | None, target: str) -> None:
    AUDIT.insert(tx, AuditEntry(generate_id("aud"), now_ms(), actor, action, owner, target))


@write_scope(_SCOPE)
def record_privileged_reads(tx: Transaction, actor: str, owners: Iterable[str], target: str) -> None:
    entries = (AuditEntry(generate_id("aud"), now_ms(), actor, "privileged_read", owner, target) for owner in owners)
    AUDIT.insert_all(tx, entries)


def delete_expired_entries(tx: Transaction, now: int, limit: int) -> int:
    """Deletes up to `limit` entries, and returns their number."""
    return tx.count_changes(_DELETE_EXPIRED, before=now - _ENTRY_LIFETIME, limit=limit)


def list_entries(
    tx: Transaction, /, since: int, until: int, offset: int, limit: int, **filters: str | None
) -> list[AuditEntry]:
    """Returns a page, newest first, of the entries whose columns equal those `filters` that are not None."""
    values = {name: value for name, value in filters.items() if value is not None}
    statement = _build_list_query(tuple(values))
    return AUDIT.fetch_all(tx, statement, **values, since=since, until=until, offset=offset, limit=limit)


@functools.cache
def _build_list_query(names: tuple[str, ...]) -> Select[Any]:
    # The actor is the most selective filter, so its index is preferred.
    indexed_names = ("actor",) if "actor" in names else names
    columns = {name: audit.c[name] if name in indexed_names else bypass_index(audit.c[name]) for name in names}
    return add_paging(
        AUDIT.select.where(audit.c.at >= bindparam("since"), audit.c.at < bindparam("until"))
        .where(*[columns[name] == bindparam(name) for name in names] or [_USE_TIME_INDEX])
        .order_by(audit.c.at.desc(), audit.c.id.desc())
    )
