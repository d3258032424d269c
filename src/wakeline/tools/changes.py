"""Tracks what changes in a git workspace between a baseline and the end of a turn.

Git runs confined like any command, with a scratch git directory. That directory uses the repository's objects and a
copy of its index, so the user's index, HEAD and stash are never written. Of the config, which an agent can edit, only
the line ending setting is applied.
"""

import re
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from wakeline.core.events import FileChange
from wakeline.core.payload import TruncatedText
from wakeline.redaction.truncation import HeadTailBuffer
from wakeline.tools.base import OUTPUT_BYTES_PER_END, ExecutionWorkspace, ToolError
from wakeline.tools.sandbox.bubblewrap import SandboxGrants
from wakeline.tools.sandbox.process import Process, start_process

# One shell takes both snapshots, since starting a sandbox costs as much as a walk of 20,000 files. It prints the id of
# the baseline tree, waits for a line, and prints the patch.
_SCRIPT = r"""
export LC_ALL=C GIT_DIR="$HOME" GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_SYSTEM=/dev/null
exec 2>"$HOME/errors"
rm -f "$HOME/index.lock"

filter_readable() { while IFS= read -r file; do [ -f "$file" ] && [ ! -r "$file" ] || printf '%s\n' "$file"; done; }

# Not `git add`, which runs git inside each submodule, with the submodule's config. The two walks run concurrently.
stage_changes() {
    git ls-files --others --exclude-standard >"$HOME/new" &
    git diff-files --name-status --relative --ignore-submodules=dirty >"$HOME/edited" && wait $! || return
    sed -n 's/^D.//p' "$HOME/edited" >"$HOME/deleted"
    sed -n 's/^[^D].//p' "$HOME/edited" | cat - "$HOME/new" | filter_readable >"$HOME/present"
    [ ! -s "$HOME/deleted" ] || git update-index --force-remove --stdin <"$HOME/deleted" || return
    [ ! -s "$HOME/present" ] || git update-index --add --remove --replace --stdin <"$HOME/present"
}

write_baseline() {
    cp -p "$INDEX" "$HOME/index"
    cat "$EXCLUDE" "$HOME/info/hidden" >"$HOME/info/exclude"
    # The workspace may be an untracked directory of a repository, such as one of dotfiles in the user's home.
    git ls-files -v >"$HOME/tracked" && [ ! -s "$HOME/tracked" ] && [ ! "$GIT_WORK_TREE" -ef . ] && return
    # The assume-unchanged and skip-worktree flags would hide edits.
    sed -n 's/^[a-zS] //p' "$HOME/tracked" >"$HOME/unwatched"
    [ ! -s "$HOME/unwatched" ] || for flag in assume-unchanged skip-worktree; do
        git update-index --no-$flag --stdin <"$HOME/unwatched"
    done
    # The index holds files as git converted them. Convert line endings likewise, and hash other files as they are.
    [ ! -f "$CONFIG" ] || case $(git config --file "$CONFIG" --type=bool-or-str core.autocrlf) in
        true | input) git config core.autocrlf input
    esac
    git ls-files --stage --full-name ':(exclude,attr:!filter)' ':(exclude,attr:filter=lfs)' |
        git update-index --index-info
    # The copy avoids hashing every file again. An index that depends on other files, such as a split one, is discarded.
    stage_changes && git write-tree || { rm -f "$HOME/index"; stage_changes && git write-tree; }
}

[ "$TREE" ] || TREE=$(write_baseline) || exit
[ "$TREE" ] || exit 0
echo "$TREE"
read -r _ && stage_changes || exit
git diff-index --cached --relative --find-renames --raw --numstat -z "$TREE" >"$HOME/listing" &
git diff-index --cached --relative --find-renames --patch "$TREE" && wait $!
"""
_CONFIG = "[core]\nquotePath = false\nbigFileThreshold = 16m\ncompression = 1\nfsync = none\n"
_STATUSES = {"A": "added", "D": "deleted", "R": "renamed"}


@dataclass(frozen=True, slots=True)
class Repository:
    """The paths of a git repository. `ignore_files` are the .gitignore files above the workspace."""

    worktree_root: Path
    index: Path
    objects: Path
    exclude: Path
    config: Path
    ignore_files: tuple[Path, ...]

    @property
    def read_paths(self) -> tuple[Path, ...]:
        """The paths that git must be able to read besides the workspace."""
        return self.index, self.objects, self.exclude, self.config, *self.ignore_files


def find_repository(root: Path) -> Repository | None:
    """Returns the repository that contains the workspace at `root`, without running git."""
    worktree = next((path for path in (root, *root.parents) if (path / ".git").exists()), None)
    if worktree is None:
        return None
    git_directory = _find_worktree_git_directory(worktree, root)
    common = git_directory.parent.parent if git_directory else worktree / ".git"
    ignore_files = tuple(parent / ".gitignore" for parent in root.parents if parent.is_relative_to(worktree))
    index = (git_directory or common) / "index"
    return Repository(worktree, index, common / "objects", common / "info/exclude", common / "config", ignore_files)


def _find_worktree_git_directory(worktree_root: Path, root: Path) -> Path | None:
    """Returns the target of a `.git` file only if it is outside `root` and points back, since an agent can edit it."""
    if (link := worktree_root / ".git").is_dir():
        return None
    with suppress(OSError, ValueError, RuntimeError):
        target = (worktree_root / _read_small_file(link).removeprefix("gitdir: ")).resolve()
        if not target.is_relative_to(root) and (target / _read_small_file(target / "gitdir")).resolve() == link:
            return target
    return None


def _read_small_file(file: Path) -> str:
    """Returns the stripped text of a small regular `file`, or else an empty string. Reading a pipe would block."""
    return file.read_text().strip() if file.is_file() and file.stat().st_size < 8192 else ""


@dataclass(frozen=True, slots=True)
class ChangeTracker:
    """Drives the shell that `track_changes` starts. Its methods raise `ToolError` if git fails."""

    _shell: Process
    _scratch_directory: Path

    async def read_baseline(self) -> str | None:
        """Returns the id of the workspace's initial tree, or None for a subdirectory with no tracked file."""
        output = b""
        async for chunk in self._shell.stdout:
            if re.fullmatch(rb"[0-9a-f]+\n", output := output + chunk):
                return output.decode().strip()
        await self._check_exit_code(output.decode(errors="replace"))
        return None

    async def collect_changes(self, patch_bytes: int) -> tuple[list[FileChange], str | TruncatedText]:
        """Returns the files that differ from the baseline, and their patch."""
        await self._shell.stdin.write(b"\n")
        patch = HeadTailBuffer(max(patch_bytes, OUTPUT_BYTES_PER_END))
        async for chunk in self._shell.stdout:
            patch.append(chunk)
        await self._check_exit_code()
        listing = (self._scratch_directory / "listing").read_bytes().decode(errors="replace")
        return list(_parse_listing(listing)), patch.get_content()

    async def _check_exit_code(self, output: str = "") -> None:
        if exit_code := await self._shell.wait():
            errors = (self._scratch_directory / "errors").read_text(errors="replace")
            raise ToolError(f"git exited with {exit_code}. {output}{errors}")


@asynccontextmanager
async def track_changes(
    workspace: ExecutionWorkspace, repository: Repository, scratch_directory: Path, baseline_tree: str | None
) -> AsyncIterator[ChangeTracker]:
    """Starts git in `scratch_directory`. `baseline_tree` is the baseline that an earlier attempt left there, if any."""
    root = repository.worktree_root
    hidden_paths = [path.relative_to(root) for path in workspace.hidden_paths if path.is_relative_to(root)]
    for directory in ("refs", "info", "objects/info"):
        (scratch_directory / directory).mkdir(parents=True, exist_ok=True)
    for name, text in {
        "HEAD": "ref: refs/heads/none",
        "config": _CONFIG,
        "errors": "",
        "objects/info/alternates": str(repository.objects),
        # Otherwise .gitattributes could mark any edit as binary.
        "info/attributes": "* !diff",
        "info/hidden": "".join(f"\n/{path}" for path in hidden_paths),
    }.items():
        (scratch_directory / name).write_text(f"{text}\n")
    env = {
        "GIT_WORK_TREE": str(root),
        "INDEX": str(repository.index),
        "EXCLUDE": str(repository.exclude),
        "CONFIG": str(repository.config),
        "TREE": baseline_tree or "",
    }
    grants = SandboxGrants(home=scratch_directory, read_paths=repository.read_paths)
    async with start_process(workspace, ["sh", "-c", _SCRIPT], env=env, grants=grants, merge_stderr=True) as shell:
        yield ChangeTracker(shell, scratch_directory)


def _parse_listing(listing: str) -> Iterator[FileChange]:
    """Parses each file's status and paths, followed by each file's line counts. A rename has two paths in both."""
    fields = deque(listing.split("\0"))
    files = []
    while fields[0].startswith(":"):
        status_code = fields.popleft().rpartition(" ")[2][0]
        old_path = fields.popleft() if status_code == "R" else None
        files.append((_STATUSES.get(status_code, "modified"), old_path, fields.popleft()))
    for status, old_path, path in files:
        added, removed = (None if count == "-" else int(count) for count in fields.popleft().split("\t")[:2])
        if old_path:
            fields.popleft()
            fields.popleft()
        yield FileChange(path, status, added, removed, old_path)
