"""The actions that the audit log records."""

from typing import Literal

AuditAction = Literal[
    "approval.approved",
    "approval.rejected",
    "grant.created",
    "grant.revoked",
    "privileged_read",
    "execution.pinned",
    "execution.unpinned",
    "execution.deleted",
    "session.deleted",
    "workflow.deleted",
    "key.issued",
    "key.rotated",
    "link.issued",
    "user.added",
    "user.signed_in",
    "user.removed",
    "user.erased",
]
