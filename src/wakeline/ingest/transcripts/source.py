"""Reads the JSON records of a transcript file, which may be compressed, and counts the records that are skipped."""

import contextlib
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import zstandard

from wakeline.core.errors import InvalidInputError

Record = dict[str, Any]

MAX_SUBAGENT_DEPTH = 10

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]|\xed[\xa0-\xbf]")
# The exceptions that reading a record of an unexpected shape can raise.
_SHAPE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def _open_zstandard(path: Path) -> io.BufferedIOBase:
    reader = zstandard.ZstdDecompressor().stream_reader(path.open("rb"), read_across_frames=True)
    return io.BufferedReader(reader)


# Codex compresses idle rollouts with Zstandard.
_OPENERS: dict[str, Callable[[Path], io.BufferedIOBase]] = {".zst": _open_zstandard, ".gz": gzip.GzipFile}


@contextlib.contextmanager
def open_decompressed(path: Path) -> Iterator[io.BufferedIOBase]:
    """Chooses the codec by the suffix of `path`. Corrupt compressed data raises `OSError`."""
    opener = _OPENERS.get(path.suffix.lower())
    try:
        with opener(path) if opener else path.open("rb") as file:
            yield file
    except (zstandard.ZstdError, zlib.error, gzip.BadGzipFile, EOFError) as error:
        raise OSError(f"{path.name} cannot be decompressed: {error}") from None


def strip_compression_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _OPENERS else path


def is_superseded(path: Path) -> bool:
    """Whether `path` is compressed and has an uncompressed sibling, which is the one that Codex appends to."""
    uncompressed = strip_compression_suffix(path)
    return uncompressed != path and uncompressed.exists()


class EncodingError(InvalidInputError):
    """A record is not UTF-8. Skipping it could drop a prompt or an answer, so its whole file is rejected."""

    def __init__(self, path: Path, line: int | None, cause: UnicodeDecodeError) -> None:
        message = f"line {line} of {path.name} is not UTF-8 (byte {cause.object[cause.start]:#04x}); save it as UTF-8"
        super().__init__("unknown_format", message)


@dataclass
class SkippedRecords:
    """The `count` records of the file `path` that were skipped for `reason`. The first is at `line`."""

    path: str
    reason: str
    line: int | None = None
    count: int = 0


@dataclass
class ImportState:
    """The state shared by all files of one import.

    `skipped` is keyed by file and reason. `referenced_paths` holds the subagent and continuation files that were read.
    `rollout_paths` caches the Codex rollouts of each directory by thread id.
    """

    skipped: dict[Path, dict[str, SkippedRecords]] = field(default_factory=dict)
    referenced_paths: set[Path] = field(default_factory=set)
    rollout_paths: dict[Path, dict[str, Path]] = field(default_factory=dict)


@dataclass
class SourceFile:
    """A transcript file. `line` is the number of the line being read, if the file is JSON Lines."""

    path: Path
    import_state: ImportState
    line: int | None = None
    # Set if parsing the file as one JSON document was tried and failed.
    parse_error: str | None = None

    def read_records(self) -> Iterator[Record]:
        """Yields the records of a JSON Lines file lazily, or those of one JSON object or array.

        Skips invalid lines. Raises `EncodingError` if a line is not UTF-8.
        """
        with open_decompressed(self.path) as file:
            lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
            for index, (self.line, line) in enumerate(lines):
                try:
                    value = parse_json(line)
                except ValueError as error:
                    if index == 0 and (document := self._parse_document()) is not None:
                        self.line = None
                        yield from self._filter_objects(document)
                        return
                    # Stray bytes, or a last line that ends inside a character, mean corruption, not another encoding.
                    if isinstance(error, UnicodeDecodeError) and b"}" in line[error.end :]:
                        raise EncodingError(self.path, self.line, error) from None
                    self.record_skip("not valid JSON" if line.endswith(b"\n") else "a half-written last line")
                else:
                    yield from self._filter_objects(value)
        self.line = None

    def record_skip(self, reason: str) -> None:
        reasons = self.import_state.skipped.setdefault(self.path, {})
        reasons.setdefault(reason, SkippedRecords(str(self.path), reason, self.line)).count += 1

    def record_unknown_type(self, kind: object) -> None:
        self.record_skip(f"the unknown record type {str(kind)[:80]}")

    @contextlib.contextmanager
    def skip_if_malformed(self, description: str = "a record") -> Iterator[None]:
        try:
            yield
        except _SHAPE_ERRORS:
            self.record_skip(f"{description} of an unexpected shape")

    def open_subagent(self, path: Path | None, depth: int) -> "SourceFile | None":
        """Returns a subagent's file, or None after recording a skip. The `depth` limit also ends reference cycles."""
        if depth > MAX_SUBAGENT_DEPTH:
            self.record_skip(f"a subagent nested more than {MAX_SUBAGENT_DEPTH} deep")
            return None
        return self.open_reference(path, "a subagent whose own file is missing")

    def open_reference(self, path: Path | None, missing_reason: str) -> "SourceFile | None":
        """Returns the file that this one refers to, or records `missing_reason` if `path` does not exist."""
        # Unlike `Path.is_file`, this does not raise for a name that is too long, which a transcript may contain.
        if path is None or not os.path.isfile(path):  # noqa: PTH113
            self.record_skip(missing_reason)
            return None
        self.import_state.referenced_paths.add(path.resolve())
        return SourceFile(path, self.import_state)

    def _parse_document(self) -> Any:
        try:
            with open_decompressed(self.path) as file:
                return _replace_surrogates(json.loads(file.read()))
        except (ValueError, RecursionError) as error:
            self.parse_error = str(error)
            return None

    def _filter_objects(self, value: Any) -> Iterator[Record]:
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                yield item
            else:
                self.record_skip("not a JSON object")


def parse_json(data: bytes) -> Any:
    """Parses JSON in UTF-8, with or without a byte order mark."""
    try:
        value = json.loads(data.decode("utf-8-sig", "surrogatepass"))
        return _replace_surrogates(value) if _SURROGATE.search(data) else value
    except RecursionError:
        raise ValueError("nested too deep") from None


def _replace_surrogates(value: Any) -> Any:
    """JavaScript programs truncate text inside a surrogate pair, and a lone surrogate cannot be stored."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def format_content(content: Any) -> str:
    """Returns a message's content as text. A part that is not text, such as an image, becomes `[TYPE]`."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "\n".join(map(_format_part, content))
    return json.dumps(content, ensure_ascii=False)


def _format_part(part: Any) -> str:
    if isinstance(part, dict) and "type" in part:
        return part["text"] if isinstance(part.get("text"), str) else f"[{part['type']}]"
    return format_content(part)
