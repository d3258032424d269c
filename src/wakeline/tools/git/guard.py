"""Keeps an agent from making git on the host run code later.

The sandbox mounts the main repository's hooks and config read-only. A mount cannot cover a file that does not exist
yet, such as a new repository's, so the workspace is also scanned after each command and what is new is disabled.
"""

import asyncio
import itertools
import os
import re
import secrets
import stat
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from wakeline.core.concurrency import throttle_blocking_step
from wakeline.core.events import LogMessage
from wakeline.core.payload import Payload
from wakeline.tools.base import ExecutionWorkspace, ToolError, wait_shielded
from wakeline.tools.git.config import ConfigEntry, format_config, parse_config
from wakeline.tools.git.scan import (
    DISABLED_SUFFIX,
    CodeExecutionRisk,
    DirectoryIndex,
    GitScan,
    decode_path,
    get_inode,
    read_regular_file,
    scan_main_repository,
)

DISABLED_SUMMARY = "Wakeline disabled what could make git run code outside the sandbox"

_MAX_PASSES = 100
_MAX_MOUNTS = 128
_HEAD_CONTENT = re.compile(rb"ref:\s*refs/|[0-9a-fA-F]{40}")


class _WorkspaceGuard:
    """Guards one workspace. Overlapping commands share one baseline, so neither trusts what the other has written."""

    def __init__(self, root: Path, hidden_paths: tuple[Path, ...]) -> None:
        self.root = root
        self._index = DirectoryIndex(root, hidden_paths)
        self._index_lock = threading.Lock()
        self._lock = asyncio.Lock()
        self._baseline: set[tuple[object, ...]] = set()
        self._active_count = 0
        self._exit_count = 0
        self._checked_exit_count = 0
        # The paths and inodes that all sandboxes mounted read-only. Changes there are the user's, and are trusted.
        self.read_only: set[tuple[Path, int]] | None = None

    def scan(self) -> GitScan:
        with self._index_lock:
            return self._index.scan()

    async def begin_command(self) -> None:
        async with self._lock:
            if not self._active_count:
                risks = (await asyncio.to_thread(self.scan)).risks
                self._baseline = {identity for risk in risks for identity in risk.identities}
            self._active_count += 1

    async def end_command(self, report: Callable[[str], None]) -> None:
        exit_number = self._exit_count = self._exit_count + 1
        async with self._lock:
            try:
                # One check serves all commands that ended before it began.
                if self._checked_exit_count < exit_number:
                    self._checked_exit_count = self._exit_count
                    if messages := await asyncio.to_thread(self._disable_new_risks):
                        report("\n".join(messages))
            finally:
                self._active_count -= 1

    def _disable_new_risks(self) -> list[str]:
        messages: list[str] = []
        failed: set[Path] = set()
        for _ in range(_MAX_PASSES):
            risks = [risk for risk in self._find_new_risks() if risk.path not in failed]
            if not risks:
                return messages
            # Hooks come last, since a new setting or link can make the user's ordinary files look like hooks.
            by_path: dict[Path, list[CodeExecutionRisk]] = {}
            non_hooks = [risk for risk in risks if risk.kind != "hook"]
            for risk in non_hooks or risks:
                by_path.setdefault(risk.path, []).append(risk)
            for path, group in sorted(by_path.items()):
                name = os.fsencode(path.relative_to(self.root)).decode(errors="replace")
                try:
                    messages.append(f"{name}: {_disable_risks(path, group, self.root)}")
                except OSError as error:
                    failed.add(path)
                    messages.append(f"{name}: could not be disabled ({error.strerror}). Check it before you run git.")
        return [*messages, "More git hooks or settings may remain. Check the workspace before you run git in it."]

    def _find_new_risks(self) -> list[CodeExecutionRisk]:
        read_only = {path for path, inode in self.read_only or () if get_inode(path) == inode}
        return [
            risk
            for risk in self.scan().risks
            if self._baseline.isdisjoint(risk.identities) and read_only.isdisjoint(risk.path.parents)
        ]


_guards: dict[Path, _WorkspaceGuard] = {}


def _get_guard(workspace: ExecutionWorkspace) -> _WorkspaceGuard | None:
    """Returns None for a private directory: it is inside the data dir, where nobody runs git."""
    if workspace.root != workspace.config.path:
        return None
    if workspace.root not in _guards:
        _guards.setdefault(workspace.root, _WorkspaceGuard(workspace.root.resolve(), workspace.hidden_paths))
    return _guards[workspace.root]


@asynccontextmanager
async def guard_git(workspace: ExecutionWorkspace, report: Callable[[str], None]) -> AsyncIterator[None]:
    """Disables the git hooks and settings that appear while the block runs, however it ends.

    `report` is called with a description if there were any.
    """
    if not workspace.config.is_sandboxed or (guard := _get_guard(workspace)) is None:
        yield
        return
    await guard.begin_command()
    try:
        # Commands that waited for the same baseline would otherwise all start in one iteration of the event loop.
        await throttle_blocking_step(workspace.root)
        yield
    finally:
        await wait_shielded(asyncio.create_task(guard.end_command(report)))


def create_git_note(report: str) -> LogMessage:
    return LogMessage("WARN", DISABLED_SUMMARY, Payload(report))


def list_read_only_paths(workspace: ExecutionWorkspace) -> list[Path]:
    """Returns the resolved paths inside the workspace that a sandbox must mount read-only. None contains another."""
    if (guard := _get_guard(workspace)) is None:
        return []
    root = guard.root
    scan = scan_main_repository(root)
    candidates = {*scan.hook_directories, *scan.control_files}
    # To git inside the sandbox a worktree elsewhere looks deleted, so `git worktree prune` would remove it too.
    for pointer in itertools.islice(root.glob(".git/worktrees/*/gitdir"), _MAX_MOUNTS):
        worktree = Path(os.path.realpath(pointer.parent / decode_path(read_regular_file(pointer))))
        if not worktree.is_relative_to(root) and get_inode(worktree):
            candidates.add(pointer.parent)
    existing = {
        path for path in candidates if root in path.parents and get_inode(path) and os.path.realpath(path) == str(path)
    }
    outermost = [path for path in existing if existing.isdisjoint(path.parents)]
    return sorted(outermost, key=lambda path: (len(path.parts), path))[:_MAX_MOUNTS]


def record_read_only_mounts(workspace: ExecutionWorkspace, inodes: dict[Path, int]) -> None:
    """Records what a new sandbox has mounted read-only, so that the user's own changes there are not disabled."""
    if guard := _get_guard(workspace):
        guard.read_only = set(inodes.items()) if guard.read_only is None else guard.read_only & inodes.items()


def check_file_write(workspace: ExecutionWorkspace, path: Path, content: bytes) -> None:
    """Raises `ToolError` if writing `content` to the resolved `path` could change what code git runs."""
    if (guard := _get_guard(workspace)) is None:
        return
    relative = path.relative_to(guard.root)
    heads = [read_regular_file(guard.root / directory / "HEAD") for directory in relative.parents]
    if (
        any(part.casefold() == ".git" for part in relative.parts)
        # A directory with such a HEAD is, or can become, a bare repository.
        or any(map(_HEAD_CONTENT.match, [*heads, content] if path.name.upper() == "HEAD" else heads))
        or guard.scan().affects_git_execution(path)
    ):
        raise ToolError(
            f"{relative} is a git hook, git config or part of a git directory, which file tools cannot write: "
            "git would run it outside the sandbox. Use git commands, or ask the user to make this change."
        )


def open_without_links(path: Path) -> int:
    """Returns an O_PATH descriptor of the resolved `path`. Raises `OSError` if a component has become a symlink."""
    descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    if Path(f"/proc/self/fd/{descriptor}").readlink() != path or stat.S_ISLNK(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise FileNotFoundError(0, f"{path.name} was replaced concurrently")
    return descriptor


def _disable_risks(path: Path, risks: list[CodeExecutionRisk], root: Path) -> str:
    """Disables `risks`, which are all at `path`, and deletes nothing. Returns a description of the change."""
    if risks[0].kind == "unlistable":
        with _open_directory(path):
            return "was made listable, to check it for repositories."
    with _open_directory(path.parent) as directory:
        file, backup = directory / path.name, directory / f"{path.name}{DISABLED_SUFFIX}"
        if os.path.lexists(backup):
            backup = directory / f"{path.name}.{secrets.token_hex(4)}{DISABLED_SUFFIX}"
        file.rename(backup)
        settings = {risk.version for risk in risks if isinstance(risk.version, ConfigEntry)}
        if len(settings) < len(risks) or backup.is_symlink():
            return f"renamed to {backup.name}."
        entries = parse_config(read_regular_file(backup), root) or ()
        with file.open("xb") as config:
            os.fchmod(config.fileno(), backup.lstat().st_mode & 0o666)
            config.write(format_config(entry for entry in entries if entry not in settings))
        keys = os.fsencode(", ".join(sorted({key for key, _ in settings}))).decode(errors="replace")
        return f"removed {keys}. The previous file is {backup.name}."


@contextmanager
def _open_directory(path: Path) -> Iterator[Path]:
    """Yields a path to the directory that no command can redirect, after restoring its owner's permissions."""
    descriptor = open_without_links(path)
    try:
        directory = Path(f"/proc/self/fd/{descriptor}")
        if not os.access(directory, os.R_OK | os.W_OK | os.X_OK):
            directory.chmod(directory.stat().st_mode | stat.S_IRWXU)
        yield directory
    finally:
        os.close(descriptor)
