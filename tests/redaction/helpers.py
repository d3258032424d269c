"""Helpers shared by the redaction tests."""

from wakeline.core.policy import Policy


def make_policy(redaction="balanced", limit=65_536):
    return Policy("standard", redaction, limit, 1, 1, 1)
