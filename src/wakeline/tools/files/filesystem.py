"""File access that is confined to a workspace and excludes its hidden paths.

A path's symlinks are resolved first. It is then opened one component at a time without following symlinks, so a link
that a command creates in between makes the call fail instead of escaping the workspace.
"""

import os
import secrets
import stat
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path

from wakeline.tools.base import ExecutionWorkspace, ToolError
from wakeline.tools.git.guard import check_file_write

MAX_PATH_CHARS = 4096

# The components of a path relative to the workspace's root. None of them is a symlink.
PathParts = tuple[str, ...]

_DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# Without O_NONBLOCK, opening a FIFO would wait for a writer.
_FILE_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def format_path(parts: PathParts) -> str:
    return os.fsencode("/".join(parts)).decode(errors="replace") or "."


def to_nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


class WorkspaceFilesystem:
    """Opens and replaces the files of `workspace`. Raises `ToolError` for a path that tools may not access."""

    def __init__(self, workspace: ExecutionWorkspace) -> None:
        workspace.create_root()
        self._root = workspace.root.resolve()
        self._workspace = workspace
        # Identified by device and inode, so that neither a hard link nor another path reaches them.
        self._hidden_inodes: set[tuple[int, int]] = set()
        for path in workspace.hidden_paths:
            with suppress(FileNotFoundError):
                status = path.stat()
                self._hidden_inodes.add((status.st_dev, status.st_ino))

    def resolve_path(self, path: str) -> PathParts:
        """Resolves the symlinks in `path`, which is absolute or relative to the root, and must stay inside it."""
        if "\0" in path or len(path) > MAX_PATH_CHARS:
            raise ToolError(f"A path has at most {MAX_PATH_CHARS} characters, and no NUL.")
        try:
            parts = tuple(filter(None, os.path.realpath(self._match_normalization(path)).split("/")))
        except RecursionError:
            raise ToolError(f"{path} leads through too many links.") from None
        root_parts = self._root.parts[1:]
        if parts[: len(root_parts)] != root_parts:
            raise ToolError(f"{path} leads outside the workspace. Use a path inside it.")
        return parts[len(root_parts) :]

    def _match_normalization(self, path: str) -> Path:
        """Replaces each missing component by the entry that differs from it only in Unicode normalization.

        Models write NFC, and files from macOS often have NFD names.
        """
        if path.isascii():
            return self._root / path
        current = self._root
        for name in Path(path).parts:
            matches = []
            if not name.isascii() and not os.path.lexists(current / name):
                with suppress(OSError):
                    matches = [entry for entry in os.listdir(current) if to_nfc(entry) == to_nfc(name)]  # noqa: PTH208
            if len(matches) > 1:
                raise ToolError(f"{name} is ambiguous: it is equivalent to each of {sorted(matches)!a}.")
            current /= matches[0] if matches else name
        return current

    def is_hidden(self, status: os.stat_result) -> bool:
        return (status.st_dev, status.st_ino) in self._hidden_inodes

    @contextmanager
    def open_directory(self, parts: PathParts, *, create: bool = False) -> Iterator[int]:
        """Yields a descriptor of the directory at `parts`. With `create`, missing directories are created."""
        directory_fd = os.open(self._root, _DIRECTORY_FLAGS)
        try:
            self._check_not_hidden(os.fstat(directory_fd), parts)
            for name in parts:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=directory_fd)
                parent_fd, directory_fd = directory_fd, os.open(name, _DIRECTORY_FLAGS, dir_fd=directory_fd)
                os.close(parent_fd)
                self._check_not_hidden(os.fstat(directory_fd), parts)
            yield directory_fd
        finally:
            os.close(directory_fd)

    @contextmanager
    def open_file(self, parts: PathParts) -> Iterator[tuple[BufferedReader, int]]:
        """Yields the regular file at `parts`, and its size."""
        name = parts[-1] if parts else "."
        with _translate_os_errors(parts), self.open_directory(parts[:-1]) as directory_fd:
            # Checked before it is opened, because opening a device can have a side effect.
            self._check_regular_file(os.stat(name, dir_fd=directory_fd, follow_symlinks=False), parts)
            with open(name, "rb", opener=lambda name, _: os.open(name, _FILE_FLAGS, dir_fd=directory_fd)) as file:
                self._check_regular_file(status := os.fstat(file.fileno()), parts)
                yield file, status.st_size

    def replace_file(self, parts: PathParts, content: bytes) -> None:
        """Atomically writes `content` to `parts`. An existing file keeps its mode and, if permitted, its owner."""
        target = self._root.joinpath(*parts)
        for hidden_path in map(Path.resolve, self._workspace.hidden_paths):
            # Checked by path too, since a hidden path that does not exist yet has no inode.
            if target.is_relative_to(hidden_path) and hidden_path.is_relative_to(self._root):
                raise _create_hidden_error(parts)
        check_file_write(self._workspace, target, content)
        name = parts[-1] if parts else "."
        with _translate_os_errors(parts), self.open_directory(parts[:-1], create=True) as directory_fd:
            old_status = None
            with suppress(FileNotFoundError):
                self._check_regular_file(old_status := os.stat(name, dir_fd=directory_fd, follow_symlinks=False), parts)
            if old_status and not os.access(name, os.W_OK, dir_fd=directory_fd):
                raise ToolError(f"{format_path(parts)} is read-only.")
            temp_name = f".wakeline-{secrets.token_hex(8)}"
            mode = 0o600 if old_status else 0o666
            descriptor = os.open(temp_name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=directory_fd)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(content)
                    file.flush()
                    if old_status:
                        with suppress(PermissionError):
                            os.fchown(descriptor, old_status.st_uid, old_status.st_gid)
                        os.fchmod(descriptor, old_status.st_mode & 0o777)
                    os.fsync(descriptor)
                os.replace(temp_name, name, src_dir_fd=directory_fd, dst_dir_fd=directory_fd)
            except OSError:
                os.unlink(temp_name, dir_fd=directory_fd)
                raise
            os.fsync(directory_fd)

    def _check_not_hidden(self, status: os.stat_result, parts: PathParts) -> None:
        if self.is_hidden(status):
            raise _create_hidden_error(parts)

    def _check_regular_file(self, status: os.stat_result, parts: PathParts) -> None:
        self._check_not_hidden(status, parts)
        if stat.S_ISDIR(status.st_mode):
            raise ToolError(f"{format_path(parts)} is a directory. Use list_files to list it.")
        if not stat.S_ISREG(status.st_mode):
            raise ToolError(f"{format_path(parts)} is not a regular file, but a pipe, socket, device or broken link.")


def _create_hidden_error(parts: PathParts) -> ToolError:
    return ToolError(f"{format_path(parts)} belongs to the Wakeline server, and is not accessible.")


@contextmanager
def _translate_os_errors(parts: PathParts) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ToolError(f"{format_path(parts)}: {error.strerror}.") from None
