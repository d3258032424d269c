"""Redaction and retention policy. An execution stores its policy when it is accepted."""

from collections.abc import Sequence
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from wakeline.core.status import TerminalStatus
from wakeline.core.time import DAY, HOUR

Retention = Literal["ephemeral", "standard", "extended"]
Redaction = Literal["strict", "balanced", "diagnostic"]
ApprovalMode = Literal["always", "risky", "never"]

# Incremented when the meaning of a redaction decision changes.
POLICY_VERSION = 2
MAX_DIAGNOSTIC_LIFETIME = DAY


def compute_archive_lifetime(retention: Retention, ttl: int) -> int:
    return {"ephemeral": min(ttl, HOUR), "standard": ttl, "extended": 12 * ttl}[retention]


class Policy(Struct, frozen=True, array_like=True):
    """What is recorded, and for how many milliseconds. It is stored as an array, so the field order is fixed.

    `keep_completed` and `keep_failed` are trace lifetimes. The second applies to every status but `completed`.
    """

    retention: Retention
    redaction: Redaction
    max_payload_bytes: int
    archive_lifetime: int
    keep_completed: int
    keep_failed: int
    version: int = POLICY_VERSION

    @property
    def is_short_lived(self) -> bool:
        """Whether the execution cannot be pinned, and its trace expires with its archive."""
        return self.retention == "ephemeral" or self.redaction == "diagnostic"

    def get_trace_lifetime(self, status: TerminalStatus) -> int:
        if self.is_short_lived:
            return self.archive_lifetime
        return self.keep_completed if status == "completed" else self.keep_failed


def combine_strictest(policies: Sequence[Policy]) -> Policy:
    """Returns the first of `policies`, with the strictest redaction and the shortest retention of all."""
    redaction = min((policy.redaction for policy in policies), key=get_args(Redaction).index)
    retention = min((policy.retention for policy in policies), key=get_args(Retention).index)
    lifetime = min(policy.archive_lifetime for policy in policies)
    return replace(policies[0], redaction=redaction, retention=retention, archive_lifetime=lifetime)
