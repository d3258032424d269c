"""Tracks which `instructions` a thread has been given, for programs that store them with the thread."""

import hashlib
import os
from pathlib import Path

_PREFIX = ".wakeline-instructions-"


class InstructionsMarker:
    """An empty file in `home`, named by the digest of `instructions`. It is never opened: commands can replace it."""

    def __init__(self, home: Path, instructions: str) -> None:
        self._instructions = instructions
        self._path = home / f"{_PREFIX}{hashlib.sha256(instructions.encode()).hexdigest()[:32]}"

    def is_current(self) -> bool:
        return os.path.lexists(self._path)

    def save(self) -> None:
        for path in self._list_markers():
            path.unlink(missing_ok=True)
        self._path.touch(exist_ok=False)

    def format_update(self) -> str:
        """Returns the message that updates an existing thread's instructions, or "" if they are current."""
        if self.is_current():
            return ""
        if self._instructions:
            return f"These custom instructions replace any that this thread was given earlier:\n\n{self._instructions}"
        if self._list_markers():
            return "The custom instructions that this thread was given earlier no longer apply."
        return ""

    def _list_markers(self) -> list[Path]:
        return [path for path in self._path.parent.glob(f"{_PREFIX}*") if path.is_symlink() or not path.is_dir()]
