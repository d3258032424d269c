"""Reads transcript and OTLP files, and sends their content to the server in batches."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from wakeline.api_models.imports import MAX_TURNS_PER_IMPORT, ImportOutcome, TurnImportResult
from wakeline.client import ApiError, Client
from wakeline.core.errors import InvalidInputError, TooLargeError
from wakeline.core.limits import MIB
from wakeline.ingest.transcripts.batches import encode_turn, pack_batches
from wakeline.ingest.transcripts.formats import read_import_file
from wakeline.ingest.transcripts.source import EncodingError, ImportState, Record, SourceFile

# Small enough that no batch occupies the server for long.
_TURN_BATCH_BYTES = 2 * MIB
_SPAN_BATCH_BYTES = 15 * MIB
_REJECTION_STATUSES = (400, 413, 422)


class FileImporter:
    """Imports files, and continues after a failure. It skips an unrecognized file that is not in `explicit_paths`."""

    def __init__(self, client: Client, explicit_paths: Sequence[Path]) -> None:
        self._client = client
        self._explicit_paths = {path.resolve() for path in explicit_paths}
        self._state = ImportState()
        self._results: list[TurnImportResult] = []
        self._failures: list[dict[str, str]] = []
        self._subagent_paths: list[Path] = []
        self._file_count = self._trace_count = self._span_count = 0

    def import_files(self, files: Iterable[Path]) -> dict[str, Any]:
        """Imports `files` and returns the summary that `wakeline import --json` prints."""
        turns = (turn for path in files for turn in self._read_turns(path))
        for batch in pack_batches(turns, max_items=MAX_TURNS_PER_IMPORT, max_bytes=_TURN_BATCH_BYTES):
            self._results += self._client.import_turns(b'{"turns":[%s]}' % b",".join(batch))
        for path in self._subagent_paths:
            if path.resolve() in self._state.referenced_paths:
                self._file_count += 1
            else:
                self._skip_file(path, "it is a subagent's transcript, which is imported with that of its parent")
        outcomes = Counter(result.outcome for result in self._results)
        return {
            "files": self._file_count,
            "turns": {outcome: outcomes[outcome] for outcome in get_args(ImportOutcome)},
            "otlp": {"traces": self._trace_count, "spans": self._span_count},
            "items": self._results,
            "skipped": [skip for reasons in self._state.skipped.values() for skip in reasons.values()],
            "failed": self._failures,
        }

    def _read_turns(self, path: Path) -> Iterator[bytes]:
        """Yields the encoded turns of the file at `path`, and sends its spans."""
        if path.resolve() in self._state.referenced_paths:
            self._file_count += 1
            return
        try:
            content = read_import_file(path, self._state)
            if content.is_subagent_file:
                self._subagent_paths.append(path)
                return
            self._send_spans(path, content.otlp_documents)
            self._file_count += 1
            for turn in content.turns:
                try:
                    yield encode_turn(turn)
                except TooLargeError as error:
                    self._record_failure(path, error.message)
        except EncodingError as error:
            self._record_failure(path, error.message)
        except InvalidInputError as error:
            self._skip_file(path, error.message)
        except OSError as error:
            self._record_failure(path, error.strerror or str(error))
        except ApiError as error:
            if error.status not in _REJECTION_STATUSES:
                raise
            self._record_failure(path, error.message)

    def _send_spans(self, path: Path, records: Iterable[Record]) -> None:
        """Sends `records` in batches. Only the last is `final`, since a later batch may add to an earlier trace."""
        documents = (json.dumps(record, separators=(",", ":")).encode() for record in records)
        batches = pack_batches(documents, max_items=sys.maxsize, max_bytes=_SPAN_BATCH_BYTES)
        next_batch = next(batches, None)
        while batch := next_batch:
            next_batch = next(batches, None)
            result = self._client.import_spans(b"[%s]" % b",".join(batch), final=next_batch is None)
            self._trace_count += result.traces
            self._span_count += result.spans
            if result.rejection_message:
                SourceFile(path, self._state).record_skip(result.rejection_message)

    def _skip_file(self, path: Path, reason: str) -> None:
        if path.resolve() in self._explicit_paths:
            self._record_failure(path, reason)
        else:
            SourceFile(path, self._state).record_skip(reason)

    def _record_failure(self, path: Path, reason: str) -> None:
        self._failures.append({"path": str(path), "reason": reason})
