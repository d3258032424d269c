"""Finds the files to import, and detects the format of each from its content."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from wakeline.api_models.imports import ImportedTurn
from wakeline.core.errors import InvalidInputError, NotFoundError
from wakeline.ingest.transcripts import atif, claude, claude_subagents, codex
from wakeline.ingest.transcripts.source import (
    ImportState,
    Record,
    SourceFile,
    is_superseded,
    open_decompressed,
    strip_compression_suffix,
)

_SUFFIXES = (".json", ".jsonl", ".ndjson")
# A transcript may begin with metadata records, but never with this many.
_MAX_DETECTION_RECORDS = 1000


class FileContent(NamedTuple):
    """The turns or OTLP documents of a file. A subagent's file has neither, since it is read with its parent."""

    turns: Iterable[ImportedTurn] = ()
    otlp_documents: Iterable[Record] = ()
    is_subagent_file: bool = False


class TranscriptFormat(NamedTuple):
    """A transcript reader. `is_subagent_file` receives the first record that `is_format` accepts."""

    is_format: Callable[[Record], bool]
    read_turns: Callable[[SourceFile, Iterable[Record]], Iterable[ImportedTurn]]
    is_subagent_file: Callable[[Record], bool] = lambda _: False


_FORMATS = (
    TranscriptFormat(codex.is_rollout, codex.read_turns, codex.is_subagent_file),
    TranscriptFormat(claude.is_transcript, claude.read_turns, claude.is_subagent_file),
    TranscriptFormat(atif.is_trajectory, atif.read_turns),
)


def find_import_files(paths: Iterable[Path]) -> list[Path]:
    """Returns each file in or under `paths` once. A file that `paths` names directly may have any suffix.

    ATIF continuations come last, so that each has been read with the trajectory that it continues. Raises
    `NotFoundError` if a path does not exist.
    """
    files: dict[Path, Path] = {}
    for path in paths:
        if not (path.is_dir() or path.is_file()):
            raise NotFoundError("file_not_found", f"No such file or directory: {path}.")
        for file in sorted(filter(_is_import_candidate, path.rglob("*"))) if path.is_dir() else [path]:
            files.setdefault(file.resolve(), file)
    continuations = {continuation for file in files.values() for continuation in _list_continuations(file)}
    return [files[resolved] for resolved in sorted(files, key=continuations.__contains__)]


def read_import_file(path: Path, import_state: ImportState) -> FileContent:
    """Returns the content of `path`, read lazily where possible. Raises `InvalidInputError` for an unknown format."""
    source = SourceFile(path, import_state)
    records, head = source.read_records(), []
    for record in itertools.islice(records, _MAX_DETECTION_RECORDS):
        head.append(record)
        if _is_otlp(record):
            return FileContent(otlp_documents=_filter_otlp_documents(source, itertools.chain(head, records)))
        if format := next((format for format in _FORMATS if format.is_format(record)), None):
            if format.is_subagent_file(record):
                return FileContent(is_subagent_file=True)
            return FileContent(turns=format.read_turns(source, itertools.chain(head, records)))
    import_state.skipped.pop(path, None)
    cause = f"valid JSON in UTF-8 ({source.parse_error})" if source.parse_error and not head else "a transcript"
    message = f"it is not {cause}; Codex, Claude Code, ATIF 1 and OTLP JSON files can be imported"
    raise InvalidInputError("unknown_format", message)


def _is_import_candidate(path: Path) -> bool:
    uncompressed = strip_compression_suffix(path)
    has_suffix = uncompressed.suffix.lower() in _SUFFIXES
    return has_suffix and not claude_subagents.is_metadata(uncompressed) and path.is_file() and not is_superseded(path)


def _list_continuations(path: Path) -> list[Path]:
    """Returns the resolved paths of the ATIF files that `path` is continued in."""
    if strip_compression_suffix(path).suffix.lower() == ".json":
        # An unreadable file is reported when it is imported.
        with contextlib.suppress(OSError, ValueError, InvalidInputError), open_decompressed(path) as file:
            if atif.CONTINUATION_KEY.encode() in file.read():
                records = SourceFile(path, ImportState()).read_records()
                return [target.resolve() for record in records if (target := atif.get_continuation_path(path, record))]
    return []


def _is_otlp(record: Record) -> bool:
    return any(isinstance(record.get(key), list) for key in ("resourceSpans", "resource_spans", "batches"))


def _filter_otlp_documents(source: SourceFile, records: Iterable[Record]) -> Iterator[Record]:
    for record in records:
        if _is_otlp(record):
            yield record
        else:
            source.record_skip("a record with no spans")
