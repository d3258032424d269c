"""Connects the built-in agent to model providers. Importing this package imports no SDK."""

import asyncio
import os

from wakeline.agents.models.base import Model, ModelRequest, RequestObserver, SchemaSupport
from wakeline.config import Profile
from wakeline.core.errors import ExecutionBlocked

__all__ = ["Model", "ModelRequest", "RequestObserver", "SchemaSupport", "open_model", "read_provider_key"]


async def open_model(profile: Profile) -> Model:
    """Creates the model of `profile` in a thread, because importing an SDK blocks for about a second."""
    return await asyncio.to_thread(_create_model, profile, read_provider_key(profile))


def read_provider_key(profile: Profile) -> str | None:
    """Returns the profile's API key, or None if it needs none. Raises `ExecutionBlocked` if it is unset or invalid."""
    if (variable := profile.key_variable) is None:
        return None
    key = os.environ.get(variable, "").strip()
    if not key:
        raise ExecutionBlocked(
            "missing_credential", f"{variable} is not set; set it to the provider's key and restart Wakeline."
        )
    if not (key.isascii() and key.isprintable()):
        raise ExecutionBlocked("credential_rejected", f"{variable} is not printable ASCII; copy the key again.")
    return key


def _create_model(profile: Profile, key: str | None) -> Model:
    from wakeline.agents.models.provider_model import ProviderModel

    return ProviderModel(profile, key)
