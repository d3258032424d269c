"""Finds the executions whose trace holds some text, newest first.

The index is ordered by event id, which is the order of storage. Imports and received traces are stored after they ran,
so that is not the order of the executions' times. A search therefore alternates between two steps:

- Scanning the index collects the matches in a range of event ids. Once no range is left, the executions that matched
  are sorted by time. This is fast for rare words.
- Walking the filtered list visits executions in time order. It skips those whose events were scanned without a match,
  and probes the index for those that were not scanned. This is fast for common words and for selective filters.

The steps do not depend on the number of hits requested, so pages are consistent with each other.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from wakeline.core.concurrency import TimeSlice, split_into_batches
from wakeline.core.limits import MAX_SEQ
from wakeline.core.records import Execution
from wakeline.core.time import now_ms
from wakeline.db.database import Database
from wakeline.projections.events import SearchQuery
from wakeline.storage import events, listing, search
from wakeline.storage.listing import EventRange, ExecutionFilters
from wakeline.storage.search import SearchMatch

# A scan, a page of the list and a batch of probes each take a few milliseconds.
_FIRST_SCAN_SIZE, _MAX_SCAN_SIZE = 500, 2_000
_PAGE_SIZE, _SORT_BATCH_SIZE = 250, 1_000
# Two batches fill the default page of 50 hits, and tell whether another page follows.
_EXECUTION_BATCH_SIZE = 26
_EVENT_BATCH_SIZE = 60
# Without this limit, a phrase that occurs nowhere but has only common words would read every event.
MAX_EVENTS_SEARCHED = 50_000


async def search_executions(db: Database, filters: ExecutionFilters, limit: int) -> list[tuple[Execution, str]]:
    """Returns up to `limit` executions that match `filters.q`, each with a snippet, in the order of the list."""
    execution_search = _Search(db, filters, limit)
    await execution_search.run()
    return execution_search.hits[:limit]


class _Probe(NamedTuple):
    """The first match in an execution's range of event ids, which may be another execution's, and the last id."""

    first_match: SearchMatch
    last_id: int


class _Search:
    def __init__(self, db: Database, filters: ExecutionFilters, limit: int) -> None:
        self.hits: list[tuple[Execution, str]] = []
        self._db = db
        self._filters = filters
        self._limit = limit
        self._query = SearchQuery(filters.q or "")
        self._time_slice = TimeSlice()
        # The open intervals of event ids that have not been scanned, highest first.
        self._unscanned = [(0, MAX_SEQ)]
        self._scan_size = _FIRST_SCAN_SIZE
        self._matches: defaultdict[str, list[SearchMatch]] = defaultdict(list)
        self._checked_ids: set[str] = set()
        self._events_read = 0

    @property
    def _is_done(self) -> bool:
        return len(self.hits) >= self._limit or self._events_read >= MAX_EVENTS_SEARCHED

    async def run(self) -> None:
        await self._scan_index(MAX_SEQ)
        if self._unscanned:
            await self._walk_list()
        if not (self._unscanned or self._is_done):
            await self._check_remaining_matches()

    async def _walk_list(self) -> None:
        """Returns at the end of the list, when the search is done, or when the whole index has been scanned."""
        async with contextlib.aclosing(listing.iterate_event_ranges(self._db, self._filters, _PAGE_SIZE)) as pages:
            async for page in pages:
                candidates = (
                    event_range
                    for event_range in page
                    if event_range.execution_id in self._matches or self._is_unscanned(event_range)
                )
                for batch in split_into_batches(candidates, _EXECUTION_BATCH_SIZE):
                    # Executions that are adjacent in time are usually adjacent in storage, so one scan covers many.
                    if unscanned := next(filter(self._is_unscanned, batch), None):
                        await self._scan_index(unscanned.last_id)
                    await self._check_executions(
                        [event_range.execution_id for event_range in batch], await self._probe_ranges(batch)
                    )
                    if self._is_done or not self._unscanned:
                        return
                if len(page) == _PAGE_SIZE:
                    await self._scan_index(MAX_SEQ)
                if not self._unscanned:
                    return

    async def _check_remaining_matches(self) -> None:
        sort_keys: list[tuple[int, int, str]] = []
        for execution_ids in split_into_batches(sorted(self._matches.keys() - self._checked_ids), _SORT_BATCH_SIZE):
            sort_keys += await self._db.read(listing.list_sort_keys, self._filters, execution_ids)
            await self._time_slice.yield_if_expired()
        for batch in split_into_batches(sorted(sort_keys), _EXECUTION_BATCH_SIZE):
            await self._check_executions([execution_id for _, _, execution_id in batch], {})
            if self._is_done:
                return

    def _is_unscanned(self, event_range: EventRange) -> bool:
        return any(after < event_range.last_id and event_range.first_id < before for after, before in self._unscanned)

    async def _scan_index(self, from_id: int) -> None:
        """Collects matches downwards, from the highest unscanned event id that is at most `from_id`."""
        index = next(index for index, (after, _) in enumerate(self._unscanned) if after < from_id)
        after, before = self._unscanned[index]
        start = min(before, from_id + 1)
        matches = await self._find_matches(after, start, self._scan_size)
        for match in matches:
            self._matches[match.execution_id].append(match)
        end = matches[-1].id if len(matches) == self._scan_size else after
        remainders = (start - 1, before), (after, end)
        self._unscanned[index : index + 1] = [(low, high) for low, high in remainders if high - low > 1]
        self._scan_size = min(2 * self._scan_size, _MAX_SCAN_SIZE)

    async def _find_matches(self, after: int, before: int, limit: int) -> list[SearchMatch]:
        await self._time_slice.yield_if_expired()
        return await self._db.read(search.list_matches, self._filters.owner, self._query.words, after, before, limit)

    async def _probe_ranges(self, batch: list[EventRange]) -> dict[str, _Probe]:
        """Returns a probe for each unscanned execution of `batch` whose range of event ids has a match."""
        unscanned = list(filter(self._is_unscanned, batch))
        ranges = {event_range.first_id: event_range.last_id for event_range in unscanned}
        first_matches = await self._db.read(search.find_first_in_ranges, self._query.words, ranges) if ranges else {}
        return {
            event_range.execution_id: _Probe(first_matches[event_range.first_id], event_range.last_id)
            for event_range in unscanned
            if event_range.first_id in first_matches
        }

    async def _check_executions(self, execution_ids: list[str], probes: dict[str, _Probe]) -> None:
        """Appends the executions that match to `hits`, in the order of `execution_ids`."""
        self._checked_ids.update(execution_ids)
        ids = tuple(
            execution_id for execution_id in execution_ids if execution_id in self._matches or execution_id in probes
        )
        listed = (
            await self._db.read(listing.list_executions, self._filters._replace(ids=ids), 0, len(ids)) if ids else []
        )
        readable = {execution.id: execution for execution in listed if not execution.is_trace_expired(now_ms())}

        # An execution's latest match nearly always gives a snippet, and its range's first match is usually its own.
        scanned = [sorted(self._matches.get(execution_id, ()), reverse=True) for execution_id in readable]
        latest = [matches[0] for matches in scanned if matches]
        probed = [match for match, _ in probes.values() if match.execution_id in readable]
        earlier = (match for matches in scanned for match in matches[1:])
        snippets: dict[str, str] = {}
        await self._read_snippets([*latest, *probed], snippets)
        await self._read_snippets(earlier, snippets)
        for execution_id in filter(readable.__contains__, ids):
            if probe := probes.get(execution_id):
                await self._search_range(execution_id, probe.first_match.id, probe.last_id + 1, snippets)
            if execution_id in snippets:
                self.hits.append((readable[execution_id], snippets[execution_id]))

    async def _search_range(self, execution_id: str, after: int, before: int, snippets: dict[str, str]) -> None:
        """Reads the execution's matches between the event ids `after` and `before` until one gives a snippet."""
        while before and execution_id not in snippets and not self._is_done:
            matches = await self._find_matches(after, before, _MAX_SCAN_SIZE)
            await self._read_snippets((match for match in matches if match.execution_id == execution_id), snippets)
            before = matches[-1].id if len(matches) == _MAX_SCAN_SIZE else 0

    async def _read_snippets(self, matches: Iterable[SearchMatch], snippets: dict[str, str]) -> None:
        """Adds to `snippets`, for each execution that lacks one, the first of its `matches` that has every term."""
        pending = (match for match in matches if match.execution_id not in snippets)
        for batch in split_into_batches(pending, _EVENT_BATCH_SIZE):
            if self._is_done:
                return
            stored = await self._db.read(events.list_events_by_id, [match.id for match in batch])
            # An event id may have been reused since it was found.
            events_by_key = {(item.execution_id, item.seq): item.event for item in stored}
            self._events_read += len(batch)
            for _, execution_id, seq in batch:
                event = None if execution_id in snippets else events_by_key.get((execution_id, seq))
                if event and (snippet := self._query.find_snippet(event)):
                    snippets[execution_id] = snippet
            await self._time_slice.yield_if_expired()
