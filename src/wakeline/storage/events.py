"""Appends, reads and deletes events, and keeps the search index consistent with them.

The search index holds words and no text, under the ids of events. The first migration creates it, and a restore
rebuilds it. `wakeline.storage.search` queries it.
"""

import contextlib
import threading
import zlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
import zstandard
from sqlalchemy import ClauseElement, Integer, Text, bindparam, func, select, text

from wakeline.core.concurrency import TimeSlice
from wakeline.core.event_index import extract_search_text, get_log_level, get_pair_key, separate_words, split_words
from wakeline.core.events import LOG_LEVELS, Event, ExecutionEnded, LogLevel, RedactedEvent, StoredEvent
from wakeline.core.limits import MAX_PAGE_BYTES
from wakeline.core.records import Execution
from wakeline.db.database import Database, Transaction
from wakeline.db.schema import events, execution_leases, runs
from wakeline.db.sql import build_in_list, encode_list
from wakeline.storage import export_queue, iterations, outbox

# Its parameters after `tx` are the id of an execution or a run, the seq to start after, and a limit.
EventQuery = Callable[[Transaction, str, int, int], list[StoredEvent]]
# An event's id, the hash of its owner, and its searchable text.
SearchDocument = tuple[int, int, str]

# PostgreSQL indexes only this prefix of a word.
MAX_WORD_CHARS = 200

_READ_BATCH_SIZE = 200
# Below this size, compression saves too little to be worth its time.
_MIN_COMPRESSED_BYTES = 512
# A tsvector holds less than 1 MiB, and a rejected one would fail its whole group of writes.
_MAX_TSVECTOR_BYTES = 1_000_000

_encode_event = msgspec.json.Encoder().encode
_decode_event = msgspec.json.Decoder(Event).decode


class _Codec(threading.local):
    """Zstandard contexts, which are slow to create and must stay in one thread."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_codec = _Codec()

_OF_EXECUTION = events.c.execution_id == bindparam("execution_id")
_SELECT_MAX_ID = select(func.coalesce(func.max(events.c.id), 0))
_SELECT_LAST_SEQ = select(runs.c.last_event_seq).where(runs.c.id == bindparam("id"))
_ADVANCE_SEQ = (
    runs.update().where(runs.c.id == bindparam("id")).values(last_event_seq=runs.c.last_event_seq + bindparam("count"))
)
# On PostgreSQL it returns all the new ids, which other writers may interleave with theirs. On SQLite, only the first.
_ALLOCATE_IDS = {
    "sqlite": _ADVANCE_SEQ.returning(runs.c.last_event_seq, _SELECT_MAX_ID.scalar_subquery() + 1),
    "postgresql": text(
        "UPDATE runs SET last_event_seq = last_event_seq + :count WHERE id = :id "
        "RETURNING last_event_seq, ARRAY(SELECT nextval('event_ids') FROM generate_series(1, CAST(:count AS integer)))"
    ),
}
_SYNC_ID_SEQUENCE = text(
    "SELECT setval('event_ids', max(id)) FROM events HAVING max(id) >= (SELECT last_value FROM event_ids)"
)
_ADD_TO_COUNT = (
    execution_leases.update()
    .where(execution_leases.c.execution_id == bindparam("id"))
    .values(event_count=execution_leases.c.event_count + bindparam("count"))
    .returning(execution_leases.c.event_count)
)
_INSERT = events.insert()
_DOCUMENT_COLUMNS = (events.c.id, events.c.indexed_for, events.c.body)
_DELETE_BATCH = (
    events.delete()
    .where(events.c.id.in_(select(events.c.id).where(_OF_EXECUTION).limit(bindparam("limit")).correlate(None)))
    .returning(*_DOCUMENT_COLUMNS)
)
_SELECT_DOCUMENTS = select(*_DOCUMENT_COLUMNS).where(events.c.id > bindparam("after")).order_by(events.c.id).limit(1000)
_INSERT_WORDS = {
    "sqlite": text("INSERT INTO search (rowid, words) SELECT CAST(key AS INTEGER), value FROM json_each(:documents)"),
    "postgresql": text(
        "INSERT INTO search (id, words) SELECT CAST(key AS BIGINT), array_to_tsvector(string_to_array(value, ' ')) "
        # Events that were deleted outside Wakeline may have left a row with this id, which must not fail the write.
        "FROM json_each_text(CAST(:documents AS json)) ON CONFLICT (id) DO UPDATE SET words = excluded.words"
    ),
}
_DELETE_WORDS = {
    "sqlite": text("INSERT INTO search (search, rowid, words) VALUES ('delete', :id, :words)"),
    "postgresql": text("DELETE FROM search WHERE id = :id"),
}

_SELECT = select(events.c.body, events.c.at, events.c.node, events.c.seq, events.c.execution_id, events.c.late)
_IS_AFTER, _IS_THROUGH = events.c.seq > bindparam("after"), events.c.seq <= bindparam("through")
_SELECT_PAGE = _SELECT.where(_IS_AFTER).order_by(events.c.seq).limit(bindparam("limit"))
_SELECT_OF_RUN = _SELECT_PAGE.where(events.c.run_id == bindparam("run_id"))
_SELECT_OF_EXECUTION = _SELECT_PAGE.where(_OF_EXECUTION)
_SELECT_OF_NODE = _SELECT_OF_EXECUTION.where(
    _IS_THROUGH, events.c.node.is_not_distinct_from(bindparam("node", type_=Text))
)
_SELECT_UNDER_NODE = _SELECT_OF_EXECUTION.where(
    _IS_THROUGH,
    func.substr(events.c.node + ".", 1, bindparam("length", type_=Integer)) == bindparam("prefix", type_=Text),
)
_SELECT_BY_SEQS = _SELECT.where(_OF_EXECUTION, build_in_list(events.c.seq, "seqs"))
_SELECT_BY_IDS = _SELECT.where(build_in_list(events.c.id, "ids"))
_SELECT_LAST = _SELECT.where(_OF_EXECUTION, _IS_THROUGH).order_by(events.c.seq.desc()).limit(bindparam("limit"))
_SELECT_PAIR_SEQS = (
    select(events.c.pair, func.max(events.c.seq))
    .where(_OF_EXECUTION, _IS_AFTER, _IS_THROUGH, build_in_list(events.c.pair, "pairs"))
    .group_by(events.c.pair)
)
_HAS_MIN_LEVEL = events.c.level >= bindparam("level")
_SELECT_LOG = _SELECT_OF_EXECUTION.where(_HAS_MIN_LEVEL).offset(bindparam("offset"))
_COUNT = select(func.count()).select_from(events).where(_OF_EXECUTION)
_COUNT_LOG = _COUNT.where(_HAS_MIN_LEVEL)


def insert_and_count_events(tx: Transaction, execution: Execution, entries: Sequence[RedactedEvent]) -> int:
    """Stores `entries` and adds them to the execution's event count. Returns the seq of the last one."""
    increase_event_count(tx, execution.id, len(entries))
    return insert_events(tx, execution, entries)


def increase_event_count(tx: Transaction, execution_id: str, count: int) -> Callable[[], int]:
    """Returns a function that fetches the new total."""
    get_rows = tx.fetch_later(_ADD_TO_COUNT, id=execution_id, count=count)
    return lambda: int(get_rows()[0][0])


def allocate_ids(tx: Transaction, run_id: str, count: int) -> Callable[[], list[Any]]:
    """Reserves the seqs and ids of `count` events for `insert_events`, without waiting for them."""
    return tx.fetch_later(_ALLOCATE_IDS[tx.dialect.name], id=run_id, count=count)


def sync_event_ids(tx: Transaction) -> None:
    """Moves PostgreSQL's sequence past the events that a migration or a restore has copied."""
    if tx.dialect.name == "postgresql":
        tx.execute(_SYNC_ID_SEQUENCE)


def insert_events(
    tx: Transaction,
    execution: Execution,
    entries: Sequence[RedactedEvent],
    allocation: Callable[[], list[Any]] | None = None,
) -> int:
    """Like `insert_and_count_events`, but the caller updates the event count, and may have called `allocate_ids`.

    Seqs come from the run's counter, so they are in commit order and have no gaps. Within a run, ids rise with them.
    """
    [(last_seq, ids)] = (allocation or allocate_ids(tx, execution.run_id, len(entries)))()
    ids = range(ids, ids + len(entries)) if isinstance(ids, int) else ids
    first_seq, owner_hash = last_seq - len(entries) + 1, hash_owner(execution.owner)
    texts = [extract_search_text(entry.event) for entry in entries]
    rows = [
        {
            "id": ids[index],
            "run_id": execution.run_id,
            "seq": first_seq + index,
            "execution_id": execution.id,
            "at": entry.at,
            "node": entry.node,
            "late": execution.finished_at is not None,
            "level": LOG_LEVELS.index(get_log_level(entry.event)),
            "pair": get_pair_key(entry),
            "body": _compress_body(_encode_event(entry.event)),
            "indexed_for": owner_hash if texts[index] else None,
        }
        for index, entry in enumerate(entries)
    ]
    tx.execute_many(_INSERT, rows)
    add_to_search_index(tx, ((id, owner_hash, content) for id, content in zip(ids, texts, strict=True) if content))
    if execution.kind == "workflow":
        iterations.index_iterations(tx, execution.id, enumerate(entries, first_seq))
    if tx.has_webhook and execution.is_native:
        outbox.enqueue_messages(tx, execution.id, enumerate(entries, first_seq))
    # Received and imported executions are not exported, so that no chain of servers can form a loop.
    if tx.has_otlp_export and execution.is_native and any(isinstance(entry.event, ExecutionEnded) for entry in entries):
        export_queue.enqueue_execution(tx, execution.id)
    tx.publish_notification("appended", execution.session_id or execution.run_id)
    return int(last_seq)


def delete_events(tx: Transaction, execution_id: str, limit: int) -> int:
    """Deletes up to `limit` events of an execution, with their words in the search index. Returns their number."""
    rows = tx.fetch_rows(_DELETE_BATCH, execution_id=execution_id, limit=limit)
    remove_from_search_index(tx, _to_documents(rows))
    return len(rows)


def get_last_seq(tx: Transaction, run_id: str) -> int:
    """Returns the seq of the run's newest event, or 0 if there is no such run."""
    return tx.fetch_value(_SELECT_LAST_SEQ, id=run_id) or 0


def get_max_event_id(tx: Transaction) -> int:
    return int(tx.fetch_value(_SELECT_MAX_ID))


def count_events_later(tx: Transaction, execution_id: str) -> Callable[[], int]:
    get_rows = tx.fetch_later(_COUNT, execution_id=execution_id)
    return lambda: int(get_rows()[0][0])


def count_events(tx: Transaction, execution_id: str, min_level: LogLevel = LOG_LEVELS[0]) -> int:
    level = LOG_LEVELS.index(min_level)
    # Without a level, the count reads only the index.
    return int(tx.fetch_value(_COUNT_LOG if level else _COUNT, execution_id=execution_id, level=level))


def list_run_events(tx: Transaction, run_id: str, after: int, limit: int) -> list[StoredEvent]:
    return _fetch_events(tx, _SELECT_OF_RUN, run_id=run_id, after=after, limit=limit)


def list_events(tx: Transaction, execution_id: str, after: int, limit: int) -> list[StoredEvent]:
    return _fetch_events(tx, _SELECT_OF_EXECUTION, execution_id=execution_id, after=after, limit=limit)


def list_subtree_events(tx: Transaction, execution_id: str, after: int, limit: int, *, node: str) -> list[StoredEvent]:
    """Lists the events of the node or iteration at the path `node`, and of everything that it contains."""
    first_seq, last_seq = iterations.get_seq_range(tx, execution_id, node)
    bounds = {"prefix": f"{node}.", "length": len(node) + 1, "after": max(after, first_seq - 1), "through": last_seq}
    return _fetch_events(tx, _SELECT_UNDER_NODE, execution_id=execution_id, limit=limit, **bounds)


def list_log_events(
    tx: Transaction, execution_id: str, after: int, limit: int, *, min_level: LogLevel, offset: int
) -> list[StoredEvent]:
    """Lists the events at `min_level` or above. `offset` positions the first batch, and `after` each later one."""
    page = {"after": after, "offset": 0 if after else offset, "limit": limit}
    return _fetch_events(tx, _SELECT_LOG, execution_id=execution_id, level=LOG_LEVELS.index(min_level), **page)


def list_last_events(tx: Transaction, execution_id: str, through: int, limit: int) -> list[StoredEvent]:
    """Returns the last `limit` events up to the seq `through`, oldest first."""
    return _fetch_events(tx, _SELECT_LAST, execution_id=execution_id, through=through, limit=limit)[::-1]


def list_events_by_seq(tx: Transaction, execution_id: str, seqs: Iterable[int]) -> list[StoredEvent]:
    return _fetch_events(tx, _SELECT_BY_SEQS, execution_id=execution_id, seqs=encode_list(seqs))


def list_events_by_id(tx: Transaction, ids: Iterable[int]) -> list[StoredEvent]:
    return _fetch_events(tx, _SELECT_BY_IDS, ids=encode_list(ids))


def list_opening_events(
    tx: Transaction, execution_id: str, pair_keys: Iterable[str], through: int
) -> list[StoredEvent]:
    """Returns, for each of `pair_keys`, the latest event up to the seq `through` that opened it."""
    missing_keys, seqs, window_size = set(pair_keys), [], 256
    # Most were opened just before. All keys are searched together, so that no event is scanned twice.
    while missing_keys and through > 0:
        window = {"after": through - window_size, "through": through, "pairs": encode_list(missing_keys)}
        for pair_key, seq in tx.fetch_rows(_SELECT_PAIR_SEQS, execution_id=execution_id, **window):
            missing_keys.remove(pair_key)
            seqs.append(seq)
        through, window_size = through - window_size, window_size * 4
    return list_events_by_seq(tx, execution_id, seqs) if seqs else []


async def iterate_batches(
    db: Database, query: EventQuery, subject_id: str, after: int = 0
) -> AsyncIterator[list[StoredEvent]]:
    """Runs `query` for an execution or a run in short transactions, so that other requests run in between."""
    time_slice = TimeSlice()
    while batch := await db.read(query, subject_id, after, _READ_BATCH_SIZE):
        yield batch
        if len(batch) < _READ_BATCH_SIZE:
            return
        after = batch[-1].seq
        await time_slice.yield_if_expired()


async def load_page(
    db: Database, query: EventQuery, subject_id: str, after: int, limit: int
) -> tuple[list[StoredEvent], int | None]:
    """Returns up to `limit` events, fewer if they are large, and the seq to continue after if there are more."""
    page: list[StoredEvent] = []
    remaining_bytes = MAX_PAGE_BYTES
    async for batch in iterate_batches(db, query, subject_id, after):
        for event in batch:
            if len(page) == limit or remaining_bytes <= 0:
                return page, page[-1].seq
            page.append(event)
            remaining_bytes -= event.json_bytes
    return page, None


async def load_all_events(db: Database, execution_id: str) -> list[StoredEvent]:
    return [event async for batch in iterate_batches(db, list_events, execution_id) for event in batch]


async def load_node_events(
    db: Database, execution_id: str, node: str | None, after: int, through: int
) -> list[StoredEvent]:
    """Returns the events of exactly the path `node` whose seqs are above `after` and at most `through`."""
    query = partial(_list_node_events, node=node, through=through)
    return [event async for batch in iterate_batches(db, query, execution_id, after) for event in batch]


def decompress_body(body: bytes) -> bytes:
    """Returns the JSON of an event's stored `body`."""
    return _codec.decompress(body) if body.startswith(zstandard.FRAME_HEADER) else body


def hash_owner(owner: str) -> int:
    """The hash is indexed as a word, so that a search skips other users' events. It does not enforce access."""
    return zlib.crc32(owner.encode()) >> 1


def format_owner_word(owner_hash: int) -> str:
    # The zero keeps it from matching a real word, such as "owner1".
    return f"0wner{owner_hash}"


def add_to_search_index(tx: Transaction, documents: Iterable[SearchDocument]) -> None:
    """Queues `documents` for `flush_search_index`."""
    tx.pending_search_rows += _to_search_rows(tx, documents)


def remove_from_search_index(tx: Transaction, documents: Iterable[SearchDocument]) -> None:
    pending_rows, rows = _get_pending_search_rows(tx), _to_search_rows(tx, documents)
    # Deleting a row that FTS5 does not hold would corrupt it, so a pending row is only overridden with no words.
    tx.pending_search_rows += [(id, "") for id, _ in rows if id in pending_rows]
    if written_rows := [{"id": id, "words": words} for id, words in rows if id not in pending_rows]:
        tx.execute_many(_DELETE_WORDS[tx.dialect.name], written_rows)


def flush_search_index(tx: Transaction) -> None:
    """Writes the pending rows. This is most of a span's cost, and as one statement it can run off the event loop."""
    if rows := _get_pending_search_rows(tx):
        tx.execute(_INSERT_WORDS[tx.dialect.name], documents=msgspec.json.encode(rows).decode())
    tx.pending_search_rows.clear()


def rebuild_search_index(tx: Transaction) -> None:
    """Adds all events to the search index, which must be empty."""
    after = 0
    while rows := tx.fetch_rows(_SELECT_DOCUMENTS, after=after):
        add_to_search_index(tx, _to_documents(rows))
        flush_search_index(tx)
        after = rows[-1][0]


def _list_node_events(tx: Transaction, execution_id: str, after: int, limit: int, **bounds: Any) -> list[StoredEvent]:
    return _fetch_events(tx, _SELECT_OF_NODE, execution_id=execution_id, after=after, limit=limit, **bounds)


def _fetch_events(tx: Transaction, statement: ClauseElement, **parameters: Any) -> list[StoredEvent]:
    return [
        StoredEvent(
            _decode_event(json := decompress_body(body)),
            at,
            node,
            seq=seq,
            execution_id=execution_id,
            late=bool(late),
            json_bytes=len(json),
        )
        for body, at, node, seq, execution_id, late in tx.fetch_rows(statement, **parameters)
    ]


def _compress_body(json: bytes) -> bytes:
    return json if len(json) < _MIN_COMPRESSED_BYTES else _codec.compress(json)


def _to_documents(rows: Iterable[tuple[int, int | None, bytes]]) -> Iterator[SearchDocument]:
    for id, owner_hash, body in sorted(rows):
        # A corrupt event must not block garbage collection permanently.
        with contextlib.suppress(msgspec.DecodeError, zstandard.ZstdError):
            if owner_hash is not None:
                yield id, owner_hash, extract_search_text(_decode_event(decompress_body(body)))


def _to_search_rows(tx: Transaction, documents: Iterable[SearchDocument]) -> list[tuple[int, str]]:
    tokenize = separate_words if tx.dialect.name == "sqlite" else _join_distinct_words
    return [(id, f"{format_owner_word(owner)} {tokenize(content)}".rstrip()) for id, owner, content in documents]


def _get_pending_search_rows(tx: Transaction) -> dict[int, str]:
    return {id: words for id, words in dict(tx.pending_search_rows).items() if words}


def _join_distinct_words(content: str) -> str:
    words = " ".join(word[:MAX_WORD_CHARS] for word in split_words(content))
    return words.encode()[:_MAX_TSVECTOR_BYTES].decode(errors="ignore")
