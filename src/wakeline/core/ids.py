"""Generates and validates identifiers."""

import itertools
import re
import secrets
from dataclasses import dataclass
from typing import Literal, Self

from wakeline.core.errors import BadRequestError
from wakeline.core.time import now_ms

EXECUTION_ID_PREFIX = "cmd_"
ID_PATTERN = re.compile(r"[A-Za-z0-9_-]{1,128}")
NODE_PATH_PATTERN = re.compile(r"[^\x00-\x1f:]{1,2000}")

_ARCHIVE_REF = re.compile(r"[0-9a-f]{32}")
# With a random prefix for each ref, most archives would need a new directory, which costs a disk block and two syncs.
_ref_counter = itertools.count(secrets.randbits(24))


def generate_id(
    prefix: Literal["ses", "cnv", "thr", "trc", "run", "cmd", "apr", "grt", "rnr", "aud", "wfv", "ntf", "tkt", "usr"],
) -> str:
    """Returns a unique id. It starts with the time, so new rows are adjacent at the end of each index.

    The prefixes stand for session, conversation, thread, trace, run, execution (command), approval request, grant,
    runner, audit entry, workflow version, notification, permit ticket and user.
    """
    return f"{prefix}_{now_ms():011x}{secrets.token_hex(6)}"


def format_trace_key(session_id: str, turn: int) -> str:
    return f"{session_id}:{turn}"


@dataclass(frozen=True, slots=True)
class ArchiveRef:
    """A validated archive reference. Object keys are built only from this type, never from a caller's text."""

    hex: str

    def __post_init__(self) -> None:
        if not _ARCHIVE_REF.fullmatch(self.hex):
            raise BadRequestError(
                "invalid_archive_ref", "An archive ref is 32 lower-case hex digits; copy it from a result's archiveRef."
            )

    @classmethod
    def generate(cls) -> Self:
        """Returns 112 random bits after a prefix, which names the directory and is shared by 256 consecutive refs."""
        return cls(f"{next(_ref_counter) // 256 % 2**16:04x}{secrets.token_hex(14)}")

    @property
    def key(self) -> str:
        return f"{self.hex[:2]}/{self.hex[2:4]}/{self.hex}"

    def __str__(self) -> str:
        return self.hex
