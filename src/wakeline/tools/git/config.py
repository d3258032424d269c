"""Parses and writes git's config files, and determines which settings cannot make git run a program."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# An allow-list, because git and its extensions keep adding keys that name a program.
_ALLOWED_KEY = re.compile(
    r"""core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks
        |autocrlf|safecrlf|eol|quotepath|sparsecheckout|sparsecheckoutcone|untrackedcache
        |abbrev|commentchar|compression|longpaths|sharedrepository|whitespace)
    | (user|author|committer)\.(name|email)
    | branch\..+\.(remote|pushremote|merge|rebase|description|vscode-merge-base|gh-merge-base)
    | remote\..+\.(url|pushurl|fetch|push|mirror|prune|tagopt|promisor|partialclonefilter|gh-resolved)
    | submodule\.(active|.+\.(url|active|branch))
    | branch\.(autosetupmerge|autosetuprebase|sort) | remote\.pushdefault
    | (advice|color|extensions|index|pack|push|rerere|status)\..+
    | diff\.(algorithm|colormoved|context|renames) | merge\.(conflictstyle|ff|renames)
    | rebase\.(autosquash|autostash|updaterefs) | receive\.(denydeletes|denynonfastforwards)
    | lfs\.(repositoryformatversion|.+\.access)
    | commit\.gpgsign | fetch\.prune | gc\.auto | init\.defaultbranch | pull\.(rebase|ff) | tag\.gpgsign""",
    re.VERBOSE,
)


class ConfigEntry(NamedTuple):
    """`key` has a lower-case section and name. `value` is None for a key with no `=`."""

    key: str
    value: str | None

    @property
    def is_allowlisted(self) -> bool:
        return bool(_ALLOWED_KEY.fullmatch(self.key))


def list_user_config_files() -> list[Path]:
    """Returns the system and global config files of the server's account, which need not exist."""
    config_home = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    names = ("/etc/gitconfig", f"{config_home}/git/config", "~/.gitconfig", os.environ.get("GIT_CONFIG_GLOBAL"))
    return [Path(os.path.expanduser(name)).absolute() for name in names if name]  # noqa: PTH111


@functools.lru_cache(maxsize=256)
def parse_config(content: bytes, workspace_root: Path) -> tuple[ConfigEntry, ...] | None:
    """Returns None if git rejects `content`, or is not installed. Includes are not followed.

    Git itself parses it, since any difference between two parsers would let a setting through.
    """
    # PATH may lead into the workspace, for example to its virtual environment.
    directories = [path for path in map(Path, os.get_exec_path()) if not path.resolve().is_relative_to(workspace_root)]
    git = shutil.which("git", path=os.pathsep.join([os.defpath, *map(str, filter(Path.is_absolute, directories))]))
    if git is None:
        return None
    command = [git, "config", "--file", "-", "--no-includes", "--list", "--null"]
    result = subprocess.run(command, input=content, capture_output=True, env={}, cwd="/")
    if result.returncode:
        return None
    records = (record.partition("\n") for record in os.fsdecode(result.stdout).split("\0")[:-1])
    return tuple(ConfigEntry(key, value if separator else None) for key, separator, value in records)


def format_config(entries: Iterable[ConfigEntry]) -> bytes:
    lines, previous_header = [], None
    for key, value in entries:
        prefix, _, name = key.rpartition(".")
        section, separator, subsection = prefix.partition(".")
        header = f"[{section} {_quote_value(subsection)}]" if separator else f"[{section}]"
        if header != previous_header:
            lines.append(previous_header := header)
        lines.append(f"\t{name}" if value is None else f"\t{name} = {_quote_value(value)}")
    return os.fsencode("".join(f"{line}\n" for line in lines))


def _quote_value(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
