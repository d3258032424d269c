"""The `tools` allow-lists of a profile and of an agent node."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

UNMATCHED_PATTERNS_WARNING = "These entries of `tools` match no tool that the profile has"


class ToolFilter:
    """Allows a tool if each allow-list has a glob that matches it. An allow-list of None allows every tool."""

    def __init__(self, *allow_lists: Sequence[str] | None) -> None:
        self._allow_lists = [patterns for patterns in allow_lists if patterns is not None]

    @property
    def allows_nothing(self) -> bool:
        return not all(self._allow_lists)

    def allows(self, *names: str) -> bool:
        """`names` are the alternative names of one tool."""
        return all(any(_matches(pattern, names) for pattern in patterns) for patterns in self._allow_lists)

    def find_unmatched_patterns(self, allowed_names: Collection[str]) -> list[str]:
        """Returns the globs of the last allow-list that match none of `allowed_names`."""
        patterns = self._allow_lists[-1] if self._allow_lists else ()
        return [pattern for pattern in patterns if not _matches(pattern, allowed_names)]


def _matches(pattern: str, names: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names)
