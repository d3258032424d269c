"""Removes, packs and unpacks directory trees that tools have written, which may have any depth and permissions.

`os.walk` and `shutil.rmtree` recurse, and so fail at a depth of about a thousand.
"""

import contextlib
import os
import shutil
import stat
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from wakeline.core.errors import InvalidInputError

# Linux's PATH_MAX is 4,096 bytes, which includes the path of the directory that a tree is unpacked in.
_MAX_PATH_BYTES = 3_500


def remove_tree(directory: Path) -> None:
    """Removes `directory` if it exists. Raises `OSError` with the error output of `rm`."""

    def run_for_stderr(*command: str) -> str:
        search_path = os.pathsep.join([os.defpath, *os.get_exec_path()])
        process = subprocess.run([*command, "--", directory], capture_output=True, env={"PATH": search_path})
        return process.stderr[-200:].decode(errors="replace").strip()

    if directory.exists() and run_for_stderr("rm", "-rf"):
        # Some directories are read-only even for their owner, such as Go's module cache.
        run_for_stderr("chmod", "-R", "u+rwX")
        if stderr := run_for_stderr("rm", "-rf"):
            raise OSError(stderr)


def pack_trees(root: Path, directories: Iterable[Path], target: IO[bytes]) -> list[Path]:
    """Writes a tar of `directories`, which are in `root`. Returns the paths that were unreadable or too long."""
    pending, skipped = list(directories), []
    with tarfile.open(fileobj=target, mode="w|") as tar:
        while pending:
            if len(bytes((path := pending.pop()).relative_to(root))) > _MAX_PATH_BYTES:
                skipped.append(path)
                continue
            try:
                if _pack_entry(tar, root, path):
                    # A listing may name a file twice if it is recreated meanwhile, and a restore rejects duplicates.
                    pending += set(path.iterdir())
            except (FileNotFoundError, NotADirectoryError):
                # Turns are running, so a file may be removed between any two calls.
                pass
            except PermissionError:
                skipped.append(path)
    return skipped


def unpack_trees(source: IO[bytes], root: Path) -> None:
    """Extracts the tar `source` into `root`. Raises `InvalidInputError` for a member that could escape it."""
    with tarfile.open(fileobj=source, mode="r|") as tar:
        # Python's filters resolve each whole path, which takes minutes in a deep tree, and Debian 12's has none.
        tar.extraction_filter = lambda member, _: member
        tar.extractall(root, _validate_members(tar))


def _pack_entry(tar: tarfile.TarFile, root: Path, path: Path) -> bool:
    """Returns whether `path` is a directory."""
    with contextlib.ExitStack() as stack:
        file = None
        if stat.S_ISREG(path.lstat().st_mode):
            # Opened first, since after `gettarinfo` the file's other names are written as links to this one.
            file = stack.enter_context(os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb"))
        info = tar.gettarinfo(path, str(path.relative_to(root)), file)
        if info and info.isreg() and file:
            # A header states the size, so it is taken from a copy that no turn is writing to.
            shutil.copyfileobj(file, copy := stack.enter_context(tempfile.TemporaryFile(dir=root.parent)))
            info.size = copy.tell()
            copy.seek(0)
            tar.addfile(info, copy)
        elif info and not (info.isreg() or info.isdev()):
            tar.addfile(info)
    return bool(info and info.isdir())


def _validate_members(members: Iterable[tarfile.TarInfo]) -> Iterator[tarfile.TarInfo]:
    """Requires each member to be new and in an earlier directory, so nothing is written outside or through a link."""
    types = {".": tarfile.DIRTYPE}
    for member in members:
        path = PurePosixPath(member.name)
        is_inside = types.get(str(path.parent)) == tarfile.DIRTYPE and path.name != ".." and str(path) not in types
        if not is_inside or member.isdev() or (member.islnk() and types.get(member.linkname) != tarfile.REGTYPE):
            raise InvalidInputError("invalid_backup", f"This backup is damaged: unsafe member {member.name[:200]}.")
        types[str(path)] = member.type
        member.mode &= 0o755
        yield member
