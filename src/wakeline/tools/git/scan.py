"""Finds everything in a workspace that decides what code git runs. It only reads."""

import hashlib
import itertools
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from wakeline.core.limits import MIB
from wakeline.tools.git.config import ConfigEntry, list_user_config_files, parse_config

DISABLED_SUFFIX = ".wakeline-disabled"
MAX_FILE_BYTES = MIB

_MAX_LINK_DEPTH = 40
_MAX_INCLUDE_DEPTH = 10
_MAX_SUBMODULE_DIRECTORIES = 256
# A directory that changed more recently could change again and keep its timestamp.
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9
_HOOK_NAME = re.compile(r"(pre|post|prepare|commit|applypatch|reference|push|proc|sendemail|fsmonitor)-[a-z-]+|update")
_INCLUDE_KEY = re.compile(r"include\.path|includeif\..+\.path")
# State that `--continue` acts on: `exec` lines, and a merge strategy that is a path.
_SEQUENCER_FILES = {
    "rebase-merge/git-rebase-todo": re.compile(rb"^\s*(x|exec)\s", re.MULTILINE),
    "rebase-merge/strategy": re.compile(rb"/"),
    "sequencer/opts": re.compile(rb"/"),
}


@dataclass(frozen=True, slots=True)
class CodeExecutionRisk:
    """Something at `path` that can make git run code.

    `version` is the entry of a "setting", and otherwise a value that changes with the content. A "file" is a symbolic
    link, a pointer to another git directory, sequencer state or a config that cannot be parsed. An "unlistable"
    directory could hide a repository.
    """

    kind: Literal["hook", "setting", "file", "unlistable"]
    path: Path
    version: ConfigEntry | str = ""
    inode: int | None = None

    @property
    def identities(self) -> set[tuple[object, ...]]:
        """Risks that share an identity are the same one.

        A hook keeps its name when it is copied, as into a new worktree. Any other file keeps its path when git
        rewrites it, and its inode when its repository is moved.
        """
        locations = [self.path.name] if self.kind == "hook" else [self.path, self.inode or self.path]
        return {(self.kind, location, self.version) for location in locations}


class _Listing(NamedTuple):
    version: tuple[int, int]
    subdirectories: list[str]
    has_dot_git: bool
    has_head: bool


class DirectoryIndex:
    """Walks a workspace without following links. A directory that has not changed costs one `lstat`."""

    def __init__(self, root: Path, excluded: tuple[Path, ...]) -> None:
        self._root = str(root)
        self._excluded = {str(path.resolve()) for path in excluded}
        self._listings: dict[str, _Listing] = {}

    def scan(self) -> "GitScan":
        """Returns the scan of every repository in the workspace, and of the one that contains it."""
        scan = scan_main_repository(Path(self._root))
        listings, pending = {}, [self._root]
        stable_before = time.time_ns() - _TIMESTAMP_RESOLUTION_NS
        while pending:
            if (directory := pending.pop()) in self._excluded:
                continue
            try:
                listing = self._list_directory(directory)
            except PermissionError:
                scan.risks.add(CodeExecutionRisk("unlistable", Path(directory)))
                continue
            except OSError:
                continue
            if listing.version[1] < stable_before:
                listings[directory] = listing
            pending += listing.subdirectories
            if listing.has_dot_git:
                scan.add_worktree(Path(directory))
            if listing.has_head and _is_git_directory(Path(directory)):
                scan.add_git_directory(Path(directory), Path(directory))
        self._listings = listings
        return scan

    def _list_directory(self, directory: str) -> _Listing:
        status = os.lstat(directory)
        version = status.st_ino, status.st_ctime_ns
        if (cached := self._listings.get(directory)) and cached.version == version:
            return cached
        with os.scandir(directory) as iterator:
            entries = {entry.name: entry for entry in iterator}
        subdirectories = [entry.path for entry in entries.values() if entry.is_dir(follow_symlinks=False)]
        return _Listing(version, subdirectories, ".git" in entries, "HEAD" in entries)


class GitScan:
    """What git reads for some repositories. Paths are resolved, need not exist, and may lie outside `root`.

    `risks` holds only what is inside `root`. `hook_directories` hold nothing but hooks and their helpers.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.risks: set[CodeExecutionRisk] = set()
        self.git_directories: set[Path] = set()
        self.hook_directories: set[Path] = set()
        self.control_files: set[Path] = set()
        self._worktrees_with_hooks: set[Path] = set()
        self._entries: dict[Path, list[ConfigEntry]] = {}
        self._user_entries = [entry for path in list_user_config_files() for entry in self._add_config(path)]

    def affects_git_execution(self, path: Path) -> bool:
        """Whether writing the file at the resolved `path` could change what code git runs."""
        directories = set(filter(self._is_in_root, self.git_directories | self.hook_directories))
        return (
            path in self.control_files
            or not directories.isdisjoint(path.parents)
            or (path.parent in self._worktrees_with_hooks and bool(_HOOK_NAME.fullmatch(path.name)))
        )

    def add_worktree(self, worktree: Path) -> None:
        git_directory = self._resolve_path(worktree / ".git")
        if content := read_regular_file(pointer := git_directory):
            self.control_files.add(pointer)
            git_directory = self._resolve_path(worktree / decode_path(content.removeprefix(b"gitdir: ")))
            if not self._is_in_root(git_directory) or len(content) > MAX_FILE_BYTES:
                self._add_risk("file", pointer, str(git_directory))
        self.add_git_directory(git_directory, worktree)

    def add_git_directory(self, git_directory: Path, worktree: Path) -> None:
        """`worktree` is the directory in which git runs hooks, and from which a relative `core.hooksPath` starts."""
        common = git_directory
        self.control_files.add(pointer := self._resolve_path(git_directory / "commondir"))
        if content := read_regular_file(pointer):
            common = self._resolve_path(git_directory / decode_path(content))
            if git_directory.parent != common / "worktrees" or not self._is_in_root(common):
                self._add_risk("file", pointer, str(common))
        self.git_directories |= {git_directory, common}
        entries = [*self._add_config(common / "config"), *self._add_config(git_directory / "config.worktree")]
        self._add_hooks(common / "hooks", worktree)
        for key, value in (*self._user_entries, *entries):
            if key == "core.hookspath" and value:
                self._add_hooks(worktree / _expand_home(value), worktree)
        for name, pattern in _SEQUENCER_FILES.items():
            content = read_regular_file(path := self._resolve_path(git_directory / name))
            if pattern.search(content) or len(content) > MAX_FILE_BYTES:
                self._add_risk("file", path, _get_version(path))

    def _add_config(self, path: Path, depth: int = 0) -> list[ConfigEntry]:
        """Returns the file's entries, with those of every file that it includes under any condition."""
        self.control_files.add(file := self._resolve_path(path))
        if file in self._entries or depth > _MAX_INCLUDE_DEPTH:
            return self._entries.get(file, [])
        entries = self._entries[file] = []
        if not (content := read_regular_file(file)):
            return entries
        parsed = parse_config(content, self.root) if len(content) <= MAX_FILE_BYTES else None
        if parsed is None:
            self._add_risk("file", file, _get_version(file))
        for entry in parsed or ():
            entries.append(entry)
            if not entry.is_allowlisted and not self._is_safe_worktree_setting(entry, path.parent):
                self._add_risk("setting", file, entry)
            if entry.value and _INCLUDE_KEY.fullmatch(entry.key):
                entries += set(self._add_config(path.parent / _expand_home(entry.value), depth + 1))
        return entries

    def _is_safe_worktree_setting(self, entry: ConfigEntry, git_directory: Path) -> bool:
        """Whether `entry` is a submodule's `core.worktree`. Other values let a checkout overwrite hooks or dotfiles."""
        if entry.key != "core.worktree" or not entry.value:
            return False
        worktree = self._resolve_path(git_directory / entry.value)
        return self._is_in_root(worktree) and ".git" not in worktree.parts

    def _add_hooks(self, path: Path, worktree: Path) -> None:
        directory = self._resolve_path(path)
        if directory.name == "_":
            # Husky's hooks in .husky/_ run the scripts of the same name in .husky.
            self._add_hooks(directory.parent, worktree)
        is_worktree = worktree.is_relative_to(directory) or directory == self.root
        (self._worktrees_with_hooks if is_worktree else self.hook_directories).add(directory)
        with suppress(OSError):
            for name in os.listdir(directory):  # noqa: PTH208
                if _HOOK_NAME.fullmatch(name) if is_worktree else not name.endswith((".sample", DISABLED_SUFFIX)):
                    self.control_files.add(hook := self._resolve_path(directory / name))
                    if hook.is_file():
                        self._add_risk("hook", hook, _get_version(hook))

    def _resolve_path(self, path: Path) -> Path:
        """Like `realpath`. Each link on the way is a risk, since it can lead git to files that are not scanned."""
        resolved, pending, link_count = "/", list(reversed(path.parts)), 0
        while pending:
            resolved = os.path.normpath(os.path.join(resolved, pending.pop()))  # noqa: PTH118
            with suppress(OSError):
                target = os.readlink(resolved)  # noqa: PTH115
                self._add_risk("file", Path(resolved), target)
                if (link_count := link_count + 1) > _MAX_LINK_DEPTH:
                    break
                pending += [*reversed(Path(target).parts), ".."]
        return Path(resolved)

    def _is_in_root(self, path: Path) -> bool:
        return path.is_relative_to(self.root)

    def _add_risk(self, kind: Literal["hook", "setting", "file"], path: Path, version: ConfigEntry | str) -> None:
        if self._is_in_root(path):
            self.risks.add(CodeExecutionRisk(kind, path, version, get_inode(path)))


def scan_main_repository(root: Path) -> GitScan:
    """Returns the scan of the repository that `root` is in, with its submodules. It does not walk the workspace."""
    scan = GitScan(root)
    if worktree := next((path for path in (root, *root.parents) if os.path.lexists(path / ".git")), None):
        scan.add_worktree(worktree)
    for directory in itertools.islice(_walk_submodule_directories(root / ".git/modules"), _MAX_SUBMODULE_DIRECTORIES):
        if _is_git_directory(directory):
            scan.add_git_directory(directory, directory)
    return scan


def _walk_submodule_directories(modules: Path) -> Iterator[Path]:
    for directory, subdirectories, files in os.walk(modules):
        if "HEAD" in files:
            subdirectories[:] = [name for name in subdirectories if name == "modules"]
        yield Path(directory)


def _is_git_directory(directory: Path) -> bool:
    def has_entry(name: str) -> bool:
        return os.path.lexists(directory / name)

    return has_entry("HEAD") and (has_entry("commondir") or (has_entry("objects") and has_entry("refs")))


def read_regular_file(path: Path) -> bytes:
    """Returns up to `MAX_FILE_BYTES` + 1 bytes, or none if `path` is not a readable regular file."""
    with suppress(OSError):
        if path.is_file():
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
                return file.read(MAX_FILE_BYTES + 1) or b""
    return b""


def get_inode(path: Path) -> int | None:
    with suppress(OSError):
        return path.lstat().st_ino
    return None


def _get_version(path: Path) -> str:
    content = read_regular_file(path)
    with suppress(OSError):
        status = path.stat()
        is_complete = len(content) == status.st_size
        content_version = hashlib.sha256(content).hexdigest() if is_complete else status.st_ctime_ns
        return f"{bool(status.st_mode & 0o111)} {content_version}"
    return ""


def decode_path(content: bytes) -> str:
    return os.fsdecode(content.rstrip(b"\r\n").partition(b"\0")[0])


def _expand_home(value: str) -> str:
    return os.path.expanduser(value)  # noqa: PTH111
