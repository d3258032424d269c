"""Builds the bubblewrap command line of a sandbox, and probes whether one can start on this machine."""

import ctypes
import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from wakeline.tools.base import ExecutionWorkspace, ToolError
from wakeline.tools.git.config import ConfigEntry, format_config
from wakeline.tools.git.guard import list_read_only_paths, open_without_links, record_read_only_mounts

HOME = "/run/home"
# It exists in every sandbox and on no host, so the reaper also uses it to detect the end of bubblewrap's setup.
GIT_CONFIG_PATH = "/run/wakeline-gitconfig"
APPARMOR_PROFILE = Path(__file__).parents[1] / "wakeline-bwrap.apparmor"
_APPARMOR_ATTACHMENTS = ("/usr/bin/bwrap", "/usr/local/bin/bwrap")
_MFD_CLOEXEC = 1

_PROGRAM_DIRECTORIES = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
# Version managers keep interpreters under the user's home, and a repository's virtual environment links to them.
_VERSION_MANAGER_DIRECTORIES = ("~/.pyenv", "~/.local/share/uv/python", "~/.nvm/versions")
# Listed individually, because the rest of /etc holds keys and passwords that a server run as root could read.
_ETC_PATTERNS = (
    *("alternatives", "ld.so.*", "passwd", "group", "nsswitch.conf", "hosts", "resolv.conf", "services", "protocols"),
    *("localtime", "timezone", "os-release", "mime.types", "terminfo", "fonts", "python3*", "java*", "perl"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "crypto-policies"),
    *("pki/ca-trust", "pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf"),
)
# Lets git commit where the repository names no author, and keeps masked paths out of `git add`.
_GIT_CONFIG = """\
[user]
name = Wakeline
email = wakeline@localhost
[core]
excludesFile = /run/gitignore
"""
# For a repository whose config is read-only. Checking out a remote branch would otherwise fail to set its upstream.
_NO_UPSTREAM_CONFIG_PATH = "/run/wakeline-gitconfig-no-upstream"
_NO_UPSTREAM_CONFIG = "[branch]\nautoSetupMerge = false\n"
_ISOLATION_OPTIONS = ("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL")

MountKind = Literal["read", "write", "mask", "virtual"]
_TMPFS_PATHS = ("/tmp", "/run", "/dev/shm")
_VIRTUAL_FILESYSTEMS = {"/proc": "--proc", "/dev": "--dev", **dict.fromkeys(_TMPFS_PATHS, "--tmpfs")}


@dataclass(frozen=True, slots=True)
class SandboxGrants:
    """The access that one process gets beyond its workspace's config. `home` is a directory that it may write to."""

    network: bool = False
    read_paths: tuple[Path, ...] = ()
    home: Path | None = None


@functools.cache
def probe_sandbox() -> str | None:
    """Starts a trial sandbox, once. Returns None if that works, or else the cause and how to fix it."""
    opt_out = 'or set sandbox = "none" on the workspace to run commands unconfined.'
    if sys.platform != "linux":
        return f"The sandbox needs Linux. Run the server there, {opt_out}"
    if not (bwrap := find_bwrap()):
        return f"The sandbox needs bubblewrap. Install it (apt install bubblewrap) and restart the server, {opt_out}"
    mounts = ("--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev")
    command = [bwrap, *_ISOLATION_OPTIONS, *mounts, "/bin/sh", "-c", ":"]
    try:
        result = subprocess.run(command, env={}, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    else:
        if result.returncode == 0:
            return None
        cause = result.stderr.strip()
    return f"The sandbox cannot start ({cause}). {_describe_fix(bwrap)}\nThen restart the server, {opt_out}"


def _describe_fix(bwrap: str) -> str:
    """Returns how to let `bwrap` create user namespaces on this machine."""
    target = "/etc/apparmor.d/wakeline-bwrap"
    fix = (
        "Bubblewrap must be allowed to create user namespaces. In Docker, pass --security-opt seccomp=unconfined, "
        "apparmor=unconfined and systempaths=unconfined. On Ubuntu 24.04, install Wakeline's AppArmor profile:\n"
        f"  sudo install -m 644 {shlex.quote(str(APPARMOR_PROFILE))} {target} && sudo apparmor_parser -r {target}"
    )
    if os.path.realpath(bwrap) not in _APPARMOR_ATTACHMENTS:
        fix += f"\nThe profile does not apply to {bwrap}. Run apt install bubblewrap, and put /usr/bin first in PATH."
    return fix


@functools.cache
def _list_bwrap_options() -> frozenset[str]:
    """Returns the words of `bwrap --help`. Distributions backport options, so the version number is unreliable."""
    result = subprocess.run([str(find_bwrap()), "--help"], env={}, capture_output=True, text=True)
    return frozenset(result.stdout.split())


@functools.cache
def find_bwrap() -> str | None:
    return shutil.which("bwrap")


@functools.cache
def _list_system_paths() -> tuple[Path, ...]:
    programs = (Path(directory).expanduser() for directory in (*_PROGRAM_DIRECTORIES, *_VERSION_MANAGER_DIRECTORIES))
    config_files = (path for pattern in _ETC_PATTERNS for path in Path("/etc").glob(pattern))
    return tuple(path for path in (*programs, *config_files) if os.access(path, os.F_OK))


def _is_within(path: Path, directories: Iterable[Path]) -> bool:
    return any(path.parts[: len(directory.parts)] == directory.parts for directory in directories)


class Sandbox:
    """The mounts and the environment of one sandboxed process. Every path is the same as on the host."""

    def __init__(self, workspace: ExecutionWorkspace, grants: SandboxGrants) -> None:
        self._root = workspace.root.resolve()
        self._workspace = workspace
        self._has_network = workspace.config.network or grants.network
        # Outermost first, so that a path inside a masked directory needs no mask of its own.
        self._hidden_paths = sorted(path.resolve() for path in workspace.hidden_paths)
        if self._root in self._hidden_paths:
            raise ToolError(f"The workspace {self._root} is the server's data dir. Configure another path.")
        writable_paths = [self._root, *([grants.home.resolve()] if grants.home else [])]
        # A read path inside a writable directory is already visible, and a command could replace it with a symlink.
        read_paths = [
            path
            for path in (*workspace.config.read_paths, *grants.read_paths)
            if path.exists() and not _is_within(path, (*writable_paths, *self._hidden_paths))
        ]
        system_paths = [path for path in _list_system_paths() if not _is_within(path, (*writable_paths, *read_paths))]
        self._mounts: dict[Path, MountKind] = {}
        self._mounts.update(dict.fromkeys((*system_paths, *read_paths), "read"))
        self._mounts.update(dict.fromkeys(map(Path, _VIRTUAL_FILESYSTEMS), "virtual"))
        self._mounts.update(dict.fromkeys(writable_paths, "write"))
        for path in filter(Path.exists, self._hidden_paths):
            self._mask_path(path)

    def _mask_path(self, hidden_path: Path) -> None:
        for mount, access in list(self._mounts.items()):
            if access not in ("read", "write") or not hidden_path.is_relative_to(source := os.path.realpath(mount)):
                continue
            sandbox_path = mount / hidden_path.relative_to(source)
            if any(self._mounts.get(path) == "mask" for path in sandbox_path.parents if _is_within(path, [mount])):
                continue
            self._mounts[sandbox_path] = "mask"
            if access == "write":
                # A mount point cannot be renamed, so a command cannot move the mask's parent and read it later.
                for directory in sandbox_path.parents[: len(sandbox_path.parts) - len(mount.parts)]:
                    self._mounts.setdefault(directory, "write")

    def is_visible(self, path: Path) -> bool:
        access = next((self._mounts[mount] for mount in (path, *path.parents) if mount in self._mounts), None)
        return access in ("read", "write")

    @property
    def tmpfs_paths(self) -> list[str]:
        """The writable in-memory file systems, which count toward `tmp_limit`."""
        return [path for path in _TMPFS_PATHS if self._mounts[Path(path)] == "virtual"]

    def build_environment(self) -> dict[str, str]:
        directories = (*os.get_exec_path(), "/usr/local/bin", "/usr/bin", "/bin")
        path = os.pathsep.join(entry for entry in dict.fromkeys(directories) if self.is_visible(Path(entry)))
        # Otherwise npx takes over a minute to detect that there is no network.
        offline = {} if self._has_network else {"npm_config_offline": "true"}
        return {"PATH": path, "HOME": HOME, "TMPDIR": "/tmp", "GIT_CONFIG_SYSTEM": GIT_CONFIG_PATH, **offline}

    def _open_git_mounts(self, exit_stack: ExitStack) -> dict[Path, tuple[str, int]]:
        """Returns bubblewrap's option and descriptor for each mount that keeps git's hooks and config read-only.

        They are mounted by descriptor, because a concurrent command could replace a path with a link to the host.
        """
        mounts: dict[Path, tuple[str, int]] = {}
        read_only = list_read_only_paths(self._workspace) if "--ro-bind-fd" in _list_bwrap_options() else []
        read_only = [path for path in read_only if self.is_visible(path)]
        for path in read_only:
            # The parents become mount points too, which cannot be renamed.
            parents = [parent for parent in path.parents if self._root in parent.parents and parent not in self._mounts]
            for mount_point in {path, *parents} - mounts.keys():
                descriptor = open_without_links(mount_point)
                exit_stack.callback(os.close, descriptor)
                mounts[mount_point] = "--ro-bind-fd" if mount_point == path else "--bind-fd", descriptor
        record_read_only_mounts(self._workspace, {path: os.fstat(mounts[path][1]).st_ino for path in read_only})
        return mounts

    def wrap_command(
        self, argv: Sequence[str], env: Mapping[str, str], exit_stack: ExitStack
    ) -> tuple[list[str], list[int]]:
        """Returns the command line that runs `argv` inside, and descriptors to inherit, which `exit_stack` closes."""
        descriptors: list[int] = []

        def pass_text(text: str) -> str:
            """Returns the descriptor, as an argument, of a memory file that contains `text`."""
            # A buffered file raises on a short write, which would otherwise drop the sandbox's last masks.
            file = exit_stack.enter_context(os.fdopen(_create_memory_file(), "wb"))
            file.write(os.fsencode(text))
            file.seek(0)
            descriptors.append(file.fileno())
            return str(file.fileno())

        options = [*_ISOLATION_OPTIONS, *(["--share-net"] if self._has_network else [])]
        # /dev is a tmpfs with no size limit. Its devices are mounts of their own, and stay writable.
        read_only_paths = ["/dev"] if Path("/") in self._mounts else ["/dev", "/"]
        tmpfs_size = ["--size", str(self._workspace.config.tmp_limit)] if "--size" in _list_bwrap_options() else []
        git_mounts = self._open_git_mounts(exit_stack)
        descriptors += [descriptor for _, descriptor in git_mounts.values()]
        for path in sorted({**self._mounts, **git_mounts}, key=lambda path: len(path.parts)):
            if path in git_mounts:
                options += [*map(str, git_mounts[path]), str(path)]
            elif (access := self._mounts[path]) == "virtual":
                option = _VIRTUAL_FILESYSTEMS[str(path)]
                options += [*(tmpfs_size if option == "--tmpfs" else ()), option, str(path)]
            elif access != "mask":
                options += ["--bind" if access == "write" else "--ro-bind-try", str(path), str(path)]
            elif path.is_dir():
                options += ["--tmpfs", str(path)]
                read_only_paths.append(str(path))
            else:
                options += ["--ro-bind-data", pass_text(""), str(path)]
        if os.geteuid() == 0:
            # The kernel lets uid 0 change its settings even without capabilities.
            options += ["--ro-bind", "/proc/sys", "/proc/sys"]
        ignored_paths = [path.relative_to(self._root) for path in self._hidden_paths if _is_within(path, [self._root])]
        git_config = _GIT_CONFIG
        if (git_directory := self._root / ".git") / "config" in git_mounts:
            git_config += _format_conditional_include(git_directory, _NO_UPSTREAM_CONFIG_PATH)
            options += ["--file", pass_text(_NO_UPSTREAM_CONFIG), _NO_UPSTREAM_CONFIG_PATH]
        options += ["--file", pass_text(git_config), GIT_CONFIG_PATH]
        options += ["--file", pass_text("".join(f"/{path}\n" for path in ignored_paths)), "/run/gitignore"]
        options += ["--dir", HOME, "--chdir", str(self._root)]
        for directory in read_only_paths:
            options += ["--remount-ro", directory]
        # As options in a file, values show in no process list, and LD_PRELOAD cannot act on bubblewrap itself.
        for name, value in env.items():
            options += ["--setenv", name, value]
        return [str(find_bwrap()), "--args", pass_text("\0".join(options) + "\0"), "--", *argv], descriptors


def _format_conditional_include(git_directory: Path, config_path: str) -> str:
    """Returns git config text that includes `config_path` only in that repository and its worktrees."""
    pattern = re.sub(r"[*?[\\]", r"\\\g<0>", str(git_directory))
    entries = (ConfigEntry(f"includeif.gitdir:{pattern}{suffix}.path", config_path) for suffix in ("", "/"))
    return os.fsdecode(format_config(entries))


def _create_memory_file() -> int:
    """Returns a memfd. Python builds for an old libc, such as conda's, lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"sandbox", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(error_number := ctypes.get_errno(), os.strerror(error_number))
    return descriptor
