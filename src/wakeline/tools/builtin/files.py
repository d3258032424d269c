"""The `read_file`, `write_file` and `edit_file` tools."""

import asyncio
import os
import re
from collections.abc import Callable
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import Annotated
from weakref import WeakValueDictionary

from msgspec import Meta

from wakeline.core.limits import MIB
from wakeline.core.payload import TruncatedText
from wakeline.tools.base import (
    OUTPUT_BYTES_PER_END,
    ExecutionWorkspace,
    ToolArguments,
    ToolError,
    ToolSignature,
    wait_shielded,
)
from wakeline.tools.files.encoding import CONVERSION_HINT, describe_binary_file, is_binary, is_utf8
from wakeline.tools.files.filesystem import PathParts, WorkspaceFilesystem, format_path

MAX_WHOLE_READ_BYTES = MIB
MAX_LINE_RANGE_FILE_BYTES = 64 * MIB
MAX_EDIT_FILE_BYTES = 16 * MIB

_NOT_UTF8_WARNING = "[This file is not UTF-8. Invalid bytes are shown as \ufffd, so do not write this text back.]\n"
_LEADING_CONTINUATION_BYTES = re.compile(rb"\A[\x80-\xbf]{1,3}")

LineNumber = Annotated[int, Meta(ge=1)]

# Writes to one workspace are serialized, or else one of two concurrent edits to a file could undo the other.
_write_locks: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()


class ReadFileArguments(ToolArguments, frozen=True):
    """Line numbers start at 1, and `end_line` is inclusive."""

    path: str
    start_line: LineNumber | None = None
    end_line: LineNumber | None = None


class WriteFileArguments(ToolArguments, frozen=True):
    """`content` replaces the whole file."""

    path: str
    content: str


class EditFileArguments(ToolArguments, frozen=True):
    """`old_text` must occur exactly once, unless `replace_all`."""

    path: str
    old_text: Annotated[str, Meta(min_length=1)]
    new_text: str
    replace_all: bool = False


READ_FILE = ToolSignature(
    "read_file",
    "Read a text file in the workspace. A long file is truncated in the middle; request lines to see the rest.",
    ReadFileArguments,
)
WRITE_FILE = ToolSignature(
    "write_file", "Create or overwrite a file, creating directories as needed.", WriteFileArguments
)
EDIT_FILE = ToolSignature(
    "edit_file",
    "Replace old_text in a file. It must match exactly, and only once unless replace_all.",
    EditFileArguments,
)


async def read_file(workspace: ExecutionWorkspace, arguments: ReadFileArguments) -> str | TruncatedText:
    filesystem = WorkspaceFilesystem(workspace)
    parts = filesystem.resolve_path(arguments.path)
    with filesystem.open_file(parts) as (file, size):
        if size <= OUTPUT_BYTES_PER_END:
            return _read_text(file, size, arguments)

    def read_large_file() -> str | TruncatedText:
        with filesystem.open_file(parts) as (file, size):
            return _read_text(file, size, arguments)

    return await asyncio.to_thread(read_large_file)


def _read_text(file: BufferedReader, size: int, arguments: ReadFileArguments) -> str | TruncatedText:
    _check_text(file, size, arguments.path)
    if arguments.start_line or arguments.end_line:
        return _read_lines(file, size, arguments)
    return _read_span(file, 0, size)


def _check_text(file: BufferedReader, size: int, path: str) -> None:
    if is_binary(file.peek()):
        raise ToolError(f"{describe_binary_file(path, size)} Use a command, such as file or iconv.")


def _read_lines(file: BufferedReader, size: int, arguments: ReadFileArguments) -> str | TruncatedText:
    if size > MAX_LINE_RANGE_FILE_BYTES:
        limit = f"{MAX_LINE_RANGE_FILE_BYTES // MIB} MiB"
        raise ToolError(f"{arguments.path} is over the limit of {limit} for a line range. Use a command such as sed.")
    start = _find_line_end(file, (arguments.start_line or 1) - 1, size)
    end = _find_line_end(file, arguments.end_line, size) if arguments.end_line else size
    if size and start >= end:
        raise ToolError(f"{arguments.path} has no such lines: start_line is after end_line or the last line.")
    return _read_span(file, start, end)


def _find_line_end(file: BufferedReader, line_number: int, size: int) -> int:
    """Returns the offset after line `line_number`. It counts by blocks: a loop over lines would hold the GIL."""
    for offset in range(0, size, OUTPUT_BYTES_PER_END):
        block = os.pread(file.fileno(), OUTPUT_BYTES_PER_END, offset)
        if line_number <= (count := block.count(b"\n")):
            return offset + len(block) - len(block.split(b"\n", line_number)[-1])
        line_number -= count
    return size


def _read_span(file: BufferedReader, start: int, end: int) -> str | TruncatedText:
    if end - start <= MAX_WHOLE_READ_BYTES:
        data = os.pread(file.fileno(), end - start, start)
        return ("" if is_utf8(data) else _NOT_UTF8_WARNING) + data.decode(errors="replace")
    head = os.pread(file.fileno(), OUTPUT_BYTES_PER_END, start)
    tail = os.pread(file.fileno(), OUTPUT_BYTES_PER_END, end - OUTPUT_BYTES_PER_END)
    is_valid = is_utf8(head, is_complete=False) and is_utf8(_LEADING_CONTINUATION_BYTES.sub(b"", tail))
    warning = "" if is_valid else _NOT_UTF8_WARNING
    return TruncatedText(warning + head.decode(errors="replace"), tail.decode(errors="replace"), end - start)


async def write_file(workspace: ExecutionWorkspace, arguments: WriteFileArguments) -> str:
    def write(filesystem: WorkspaceFilesystem, parts: PathParts) -> str:
        if os.path.basename(arguments.path) in ("", ".", ".."):  # noqa: PTH119
            raise ToolError(f"{arguments.path} names a directory. Name a file; its directory is created as needed.")
        if "\ufffd" in arguments.content and _is_non_utf8_file(filesystem, parts):
            raise ToolError(
                f"{arguments.path} is not UTF-8, and \ufffd would replace what you could not read. {CONVERSION_HINT}"
            )
        filesystem.replace_file(parts, content := arguments.content.encode())
        return f"Wrote {len(content)} bytes to {format_path(parts)}."

    return await _modify_file(workspace, arguments.path, write)


def _is_non_utf8_file(filesystem: WorkspaceFilesystem, parts: PathParts) -> bool:
    with suppress(ToolError), filesystem.open_file(parts) as (file, size):
        return not is_utf8(file.read(MAX_WHOLE_READ_BYTES), is_complete=size <= MAX_WHOLE_READ_BYTES)
    return False


async def edit_file(workspace: ExecutionWorkspace, arguments: EditFileArguments) -> str:
    def edit(filesystem: WorkspaceFilesystem, parts: PathParts) -> str:
        with filesystem.open_file(parts) as (file, size):
            _check_editable(size)
            _check_text(file, size, arguments.path)
            content, count = _apply_edit(file.read(size), arguments)
        filesystem.replace_file(parts, content)
        return f"Replaced {count} {'match' if count == 1 else 'matches'} in {format_path(parts)}."

    return await _modify_file(workspace, arguments.path, edit)


def _apply_edit(content: bytes, arguments: EditFileArguments) -> tuple[bytes, int]:
    old, new = arguments.old_text.encode(), arguments.new_text.encode()
    if not (old + new).isascii() and not is_utf8(content):
        raise ToolError(f"{arguments.path} is not UTF-8, so old_text and new_text must be ASCII. {CONVERSION_HINT}")
    # Models write \n whatever the file uses. Line endings are literal only in an edit that changes nothing else.
    if b"\r\n" in old and (lines := old.replace(b"\r\n", b"\n")) != (new_lines := new.replace(b"\r\n", b"\n")):
        old, new = lines, new_lines
    normalized = content if b"\r" in old else content.replace(b"\r\n", b"\n")
    count = normalized.count(old)
    if not count:
        raise ToolError(f"old_text is not in {arguments.path}. Read the file, and copy the text exactly.")
    if not arguments.replace_all and normalized.find(old, normalized.find(old) + 1) >= 0:
        raise ToolError(f"old_text is in {arguments.path} more than once. Add the lines around it, or set replace_all.")
    _check_editable(len(normalized) + count * (len(new) - len(old)))
    if normalized == content:
        edited = content.replace(old, new)
    else:
        edited = _replace_preserving_endings(normalized, re.findall(rb"\r?\n", content), old, new)
    if edited == content:
        raise ToolError(f"The edit changes nothing: {arguments.path} already has new_text there.")
    return edited, count


def _replace_preserving_endings(normalized: bytes, endings: list[bytes], old: bytes, new: bytes) -> bytes:
    """Replaces `old` by `new`, and restores `endings`. New lines end like the line in which their match begins."""
    replacements = {ending: new if b"\r" in new else new.replace(b"\n", ending) for ending in (b"\n", b"\r\n")}
    edited, line_number, replaced_line_count = bytearray(), 0, old.count(b"\n")
    for index, segment in enumerate(normalized.split(old)):
        if index:
            edited += replacements[endings[min(line_number, len(endings) - 1)]]
            line_number += replaced_line_count
        *lines, last_line = segment.split(b"\n")
        for line in lines:
            edited += line + endings[line_number]
            line_number += 1
        edited += last_line
    return bytes(edited)


def _check_editable(size: int) -> None:
    if size > MAX_EDIT_FILE_BYTES:
        raise ToolError(f"edit_file has a file size limit of {MAX_EDIT_FILE_BYTES // MIB} MiB. Use a command like sed.")


async def _modify_file(
    workspace: ExecutionWorkspace, path: str, modify: Callable[[WorkspaceFilesystem, PathParts], str]
) -> str:
    async with _write_locks.setdefault(workspace.root, asyncio.Lock()):
        filesystem = WorkspaceFilesystem(workspace)
        parts = filesystem.resolve_path(path)
        return await wait_shielded(asyncio.get_running_loop().run_in_executor(None, modify, filesystem, parts))
