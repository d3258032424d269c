"""Queries the full-text index, which is FTS5 on SQLite and a GIN index of tsvectors on PostgreSQL."""

from typing import NamedTuple

import msgspec
from sqlalchemy import TextClause, text

from wakeline.db.database import Transaction
from wakeline.storage.events import MAX_WORD_CHARS, format_owner_word, hash_owner


class SearchMatch(NamedTuple):
    """An event that contains all the words of a query."""

    id: int
    execution_id: str
    seq: int


# Words with this many matches in a window of this many event ids are too common for GIN, which cannot stop early.
_COMMON_MATCH_COUNT, _WINDOW_SIZE = 100, 10_000
_MERGE_BATCH_PAGES = 64

_JOIN_EVENTS = "SELECT events.id, events.command_id, events.seq FROM ({}) AS hits JOIN events ON events.id = hits.id"
_FTS5_IDS = "SELECT rowid AS id FROM search WHERE search MATCH :query AND rowid > {} AND rowid < {} ORDER BY rowid"
# PostgreSQL chooses badly between scanning the rows and using GIN, so each statement allows only one of them.
_SCAN_IDS = (
    "SELECT id FROM search WHERE coalesce(words @@ CAST(:query AS tsquery), false) AND id > {} AND id < {} ORDER BY id"
)
_GIN_IDS = (
    "SELECT id FROM search WHERE words @@ CAST(:query AS tsquery) AND id + 0 > {} AND id + 0 < {} ORDER BY id + 0"
)
_OLDEST_BY_FTS5 = text(_JOIN_EVENTS.format(_FTS5_IDS.format(":after", ":before") + " LIMIT :limit"))
_NEWEST_BY_FTS5, _NEWEST_BY_SCAN, _NEWEST_BY_GIN = (
    text(_JOIN_EVENTS.format(ids.format(":after", ":before") + " DESC LIMIT :limit"))
    for ids in (_FTS5_IDS, _SCAN_IDS, _GIN_IDS)
)
_SELECT_MAX_ID = text("SELECT coalesce(max(id), 0) FROM search")
_FIRST_IN_RANGES = {
    dialect: text(
        f"WITH ranges (first, last) AS MATERIALIZED ({ranges}), "
        f"hits AS MATERIALIZED (SELECT first, ({ids.format('first - 1', 'last + 1')} LIMIT 1) AS id FROM ranges) "
        "SELECT first, events.id, command_id, seq FROM hits JOIN events USING (id)"
    )
    for dialect, ranges, ids in (
        ("sqlite", "SELECT CAST(key AS INTEGER), value FROM json_each(:ranges)", _FTS5_IDS),
        (
            "postgresql",
            "SELECT CAST(key AS BIGINT), CAST(value AS BIGINT) FROM json_each_text(CAST(:ranges AS json))",
            _SCAN_IDS,
        ),
    )
}
_MERGE = text("INSERT INTO search (search, rank) VALUES ('merge', :pages)")
_SELECT_CHANGE_COUNT = text("SELECT total_changes()")


def list_matches(
    tx: Transaction, owner: str | None, words: list[str], after: int, before: int, limit: int
) -> list[SearchMatch]:
    """Returns up to `limit` matches between the event ids `after` and `before`, newest first."""
    query = _format_query(tx, [*words, format_owner_word(hash_owner(owner))] if owner else words)

    def fetch_matches(statement: TextClause, after: int, before: int, limit: int) -> list[SearchMatch]:
        rows = tx.fetch_rows(statement, query=query, after=after, before=before, limit=limit)
        return list(map(SearchMatch._make, sorted(rows, reverse=True)))

    if tx.dialect.name == "sqlite":
        # FTS5 skips a common word's events to reach a rare word's only in ascending order, so that is tried first.
        oldest = fetch_matches(_OLDEST_BY_FTS5, after, before, _COMMON_MATCH_COUNT)
        is_complete = len(oldest) < _COMMON_MATCH_COUNT
        return oldest[:limit] if is_complete else fetch_matches(_NEWEST_BY_FTS5, after, before, limit)
    matches: list[SearchMatch] = []
    before, is_common = min(before, tx.fetch_value(_SELECT_MAX_ID) + 1), True
    while len(matches) < limit and before > after + 1:
        start = max(after, before - _WINDOW_SIZE) if is_common else after
        batch = fetch_matches(_NEWEST_BY_SCAN if is_common else _NEWEST_BY_GIN, start, before, limit - len(matches))
        matches, before, is_common = matches + batch, start + 1, len(batch) >= _COMMON_MATCH_COUNT
    return matches


def find_first_in_ranges(tx: Transaction, words: list[str], ranges: dict[int, int]) -> dict[int, SearchMatch]:
    """`ranges` maps first event ids to last ones. Returns the first match in each range, of any execution or owner."""
    encoded_ranges = msgspec.json.encode(ranges).decode()
    rows = tx.fetch_rows(_FIRST_IN_RANGES[tx.dialect.name], query=_format_query(tx, words), ranges=encoded_ranges)
    return {first_id: SearchMatch(*match) for first_id, *match in rows}


def merge_index_batch(tx: Transaction, *, is_first: bool) -> bool:
    """Runs one step of an FTS5 merge, which is what erases deleted words. Returns whether there is more to merge."""
    if tx.dialect.name != "sqlite":
        return False
    change_count = tx.fetch_value(_SELECT_CHANGE_COUNT)
    tx.execute(_MERGE, pages=-_MERGE_BATCH_PAGES if is_first else _MERGE_BATCH_PAGES)
    return bool(tx.fetch_value(_SELECT_CHANGE_COUNT) - change_count > 1)


def _format_query(tx: Transaction, words: list[str]) -> str:
    if tx.dialect.name == "sqlite":
        return " ".join(f'"{word}"' for word in words)
    return " & ".join(f"'{word[:MAX_WORD_CHARS]}'" for word in words)
