"""The `list_files` and `search_files` tools."""

import asyncio
import codecs
import fnmatch
import os
import re
import stat
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

import re2
from msgspec import Meta

from wakeline.core.limits import MIB
from wakeline.tools.base import ExecutionWorkspace, ToolArguments, ToolError, ToolSignature
from wakeline.tools.files.credentials import is_credentials_file, resolve_credentials_file
from wakeline.tools.files.encoding import UTF16_BOMS, describe_binary_file, is_binary, is_utf8
from wakeline.tools.files.filesystem import PathParts, WorkspaceFilesystem, format_path, to_nfc

MAX_GLOB_EXPANSIONS = 256
MAX_LISTED_FILES = 1_000
MAX_MATCHES = 200
MAX_LINE_BYTES = 1_000
MAX_FILE_BYTES = 16 * MIB
WALK_TIMEOUT_SECONDS = 20

_INNERMOST_BRACES = re.compile(r"\{([^{},]*,[^{}]*)\}")
_SKIPPED_NAMES = frozenset(
    {".git", ".hg", ".svn", ".venv", "node_modules", "__pycache__"}
    | {".mypy_cache", ".pytest_cache", ".ruff_cache", ".tox"}
)

Glob = Annotated[str, Meta(max_length=256, description="Such as *.py or src/**/*.{ts,tsx}")]


class ListFilesArguments(ToolArguments, frozen=True):
    """`glob` may match an entry's name, or its path relative to the workspace or to `path`."""

    path: str = "."
    glob: Glob | None = None


class SearchFilesArguments(ToolArguments, frozen=True):
    """`pattern` is an RE2 regular expression. `glob` is as in `ListFilesArguments`."""

    pattern: Annotated[str, Meta(min_length=1, max_length=4096)]
    path: str = "."
    glob: Glob | None = None


LIST_FILES = ToolSignature(
    "list_files", "List the files under a directory, recursively. Directories end in /.", ListFilesArguments
)
SEARCH_FILES = ToolSignature(
    "search_files", "Find lines that match an RE2 regular expression, as path:line:text.", SearchFilesArguments
)


class _DirectoryWalk:
    """Iterates over the entries under `path` breadth-first, so that a truncated listing still shows the top levels."""

    def __init__(self, workspace: ExecutionWorkspace, path: str, glob: str | None) -> None:
        self.filesystem = WorkspaceFilesystem(workspace)
        self.notes: list[str] = []
        self.credentials_paths: list[str] = []
        self.start_parts = self.filesystem.resolve_path(path)
        self._glob = _compile_glob(glob, workspace.root) if glob else None
        self._deadline = time.monotonic() + WALK_TIMEOUT_SECONDS

    def __iter__(self) -> Iterator[tuple[PathParts, os.stat_result]]:
        try:
            pending = deque(self._list_entries(self.start_parts))
        except (NotADirectoryError, FileNotFoundError):
            with self.filesystem.open_file(self.start_parts) as (file, _):
                pending = deque([(self.start_parts, os.fstat(file.fileno()))])
        has_matched_file = False
        while pending:
            if time.monotonic() > self._deadline:
                self.notes.append(f"Stopped after {WALK_TIMEOUT_SECONDS}s. Narrow the path.")
                return
            parts, status = pending.popleft()
            path_forms = (parts[-1], "/".join(parts), "/".join(parts[len(self.start_parts) :]))
            if not self._glob or any(map(self._glob.match, map(to_nfc, path_forms))):
                has_matched_file |= not stat.S_ISDIR(status.st_mode)
                yield parts, status
            if stat.S_ISDIR(status.st_mode):
                try:
                    pending.extend(self._list_entries(parts))
                except (OSError, ToolError):
                    self.notes.append(f"Could not open {format_path(parts)}/.")
        if self._glob and not has_matched_file:
            self.notes.append("The glob matches no file. It may contain *, **, ?, [abc] and {a,b}.")

    def _list_entries(self, parts: PathParts) -> Iterator[tuple[PathParts, os.stat_result]]:
        with self.filesystem.open_directory(parts) as descriptor:
            for name in sorted(set(os.listdir(descriptor)) - _SKIPPED_NAMES):  # noqa: PTH208
                with suppress(FileNotFoundError):
                    status = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
                    if not self.filesystem.is_hidden(status):
                        yield (*parts, name), status

    def format_result(self, lines: list[str], *, empty_message: str) -> str:
        notes = self.notes if len(self.notes) <= 10 else [*self.notes[:9], f"And {len(self.notes) - 9} more."]
        if self.credentials_paths:
            notes = [*notes, _describe_skipped(self.credentials_paths)]
        return "\n".join([*(lines or [empty_message]), *(f"[{note}]" for note in notes)])

    def take_lines(self, limit: int, lines: Iterator[str]) -> list[str]:
        first_lines = list(islice(lines, limit + 1))
        if len(first_lines) > limit:
            self.notes.insert(0, f"Only the first {limit} are shown. Narrow the path or the glob.")
        return first_lines[:limit]


async def list_files(workspace: ExecutionWorkspace, arguments: ListFilesArguments) -> str:
    walk = _DirectoryWalk(workspace, arguments.path, arguments.glob)
    names = (format_path(parts) + "/" * stat.S_ISDIR(status.st_mode) for parts, status in walk)
    lines = await asyncio.to_thread(walk.take_lines, MAX_LISTED_FILES, names)
    return walk.format_result(sorted(lines), empty_message="No files.")


async def search_files(workspace: ExecutionWorkspace, arguments: SearchFilesArguments) -> str:
    walk = _DirectoryWalk(workspace, arguments.path, arguments.glob)
    if credentials_path := resolve_credentials_file(walk.filesystem, arguments.path):
        return f"[{_describe_skipped([credentials_path])}]"
    lines = await asyncio.to_thread(walk.take_lines, MAX_MATCHES, _search_lines(walk, arguments.pattern))
    return walk.format_result(lines, empty_message="No matches.")


def find_matching_credentials_files(workspace: ExecutionWorkspace, path: str, pattern: str) -> list[str]:
    """Returns the workspace's credentials files under `path` that ripgrep may match with `pattern`, ignoring case.

    `path` may be an ancestor of the workspace. It blocks on file I/O.
    """
    try:
        regex = _compile_regex(f"(?i){pattern}")
    except (ToolError, UnicodeEncodeError):
        # The caller's regex dialect may accept it, so any file may match.
        regex = _compile_regex("")
    matches = []
    with suppress(ToolError, OSError, ValueError):
        is_ancestor = workspace.root.resolve().is_relative_to(os.path.realpath(workspace.root / path))
        walk = _DirectoryWalk(workspace, "." if is_ancestor else path, None)
        for parts, status in walk:
            if stat.S_ISREG(status.st_mode) and is_credentials_file(walk.filesystem, parts):
                with suppress(ToolError), walk.filesystem.open_file(parts) as (file, _):
                    # ripgrep strips a byte order mark, and transcodes UTF-16.
                    content = file.read(MAX_FILE_BYTES).removeprefix(codecs.BOM_UTF8)
                    if content.startswith(UTF16_BOMS) or regex.search(content):
                        matches.append(format_path(parts))
    return matches


def _describe_skipped(paths: list[str]) -> str:
    names = ", ".join(paths[:10]) + (f" and {len(paths) - 10} more" if len(paths) > 10 else "")
    return f"Credentials files are not searched: {names}. Use read_file, which may need approval."


def _search_lines(walk: _DirectoryWalk, pattern: str) -> Iterator[str]:
    regex = _compile_regex(pattern)
    for parts, status in walk:
        if not stat.S_ISREG(status.st_mode):
            continue
        if is_credentials_file(walk.filesystem, parts):
            walk.credentials_paths.append(format_path(parts))
            continue
        try:
            with walk.filesystem.open_file(parts) as (file, size):
                if is_binary(head := file.peek()):
                    if parts == walk.start_parts or head.startswith(UTF16_BOMS):
                        raise ToolError(describe_binary_file(format_path(parts), size))
                    continue
                if size > MAX_FILE_BYTES:
                    raise ToolError(f"{format_path(parts)} is over {MAX_FILE_BYTES // MIB} MiB.")
                # Otherwise $ would never match in a file with Windows line endings.
                content = file.read(size).removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
        except ToolError as error:
            walk.notes.append(f"Not searched: {error}")
            continue
        if not is_utf8(content):
            # In RE2, not even a dot matches a byte that is invalid in UTF-8.
            content = content.decode(errors="replace").encode()
            if not pattern.isascii() or regex.search(content):
                walk.notes.append(f"{format_path(parts)} is not UTF-8. Invalid bytes were searched as \ufffd.")
        for line_number, line in _find_matching_lines(regex, content):
            # A long line is omitted, since truncation could leave half of a secret that no rule recognizes.
            text = line.decode(errors="replace") if len(line) <= MAX_LINE_BYTES else f"[a line of {len(line)} bytes]"
            yield f"{format_path(parts)}:{line_number}:{text}"


def _compile_glob(glob: str, root: Path) -> re.Pattern[str]:
    """Returns a regex for the NFC-normalized paths, relative to `root`, that `glob` matches."""
    for prefix in (root, root.resolve()):
        glob = glob.removeprefix(f"{prefix}/")
    glob = to_nfc(glob)
    if glob.startswith(("/", "../")):
        raise ToolError(f"The glob {glob} leads outside the workspace. Use one such as src/*.py.")
    alternatives = (alternative.replace("**/", "{*/,}") for alternative in _expand_braces(glob))
    expansions = chain.from_iterable(map(_expand_braces, alternatives))
    if len(patterns := list(islice(expansions, MAX_GLOB_EXPANSIONS + 1))) > MAX_GLOB_EXPANSIONS:
        raise ToolError(f"The glob {glob} expands to over {MAX_GLOB_EXPANSIONS} alternatives. Use fewer.")
    globs = {pattern.removeprefix("./").rstrip("/") for pattern in patterns}
    # Web frameworks name directories like [id].
    globs |= {pattern.replace("[", "[[]") for pattern in globs}
    return re.compile("|".join(map(fnmatch.translate, globs)))


def _expand_braces(glob: str) -> Iterator[str]:
    pending = [glob]
    while pending:
        glob = pending.pop()
        if braces := _INNERMOST_BRACES.search(glob):
            pending += (glob[: braces.start()] + part + glob[braces.end() :] for part in braces[1].split(","))
        else:
            yield glob


def _compile_regex(pattern: str) -> Any:
    options = re2.Options()
    options.never_nl = options.never_capture = True
    options.log_errors = False
    try:
        return re2.compile(b"(?m)" + pattern.encode(), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise ToolError(f"Bad pattern: {cause}. RE2 has no look-around and no back-references.") from None


def _find_matching_lines(regex: Any, content: bytes) -> Iterator[tuple[int, bytes]]:
    offset, line_number = 0, 1
    while offset < len(content) and (match := regex.search(content, offset)):
        start = content.rfind(b"\n", 0, match.start()) + 1
        if start == len(content):
            return
        end = content.find(b"\n", match.start())
        end = len(content) if end < 0 else end
        line_number += content.count(b"\n", offset, start)
        yield line_number, content[start:end]
        offset, line_number = end + 1, line_number + 1
