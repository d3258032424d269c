"""The errors that all external agents share."""

from pydantic_ai import exceptions as ai

from wakeline.agents.models.failures import classify_provider_error
from wakeline.config import Profile
from wakeline.core.errors import ExecutionBlocked, ExecutionFailed

ProviderErrorType = type[ai.ModelAPIError]


def classify_reported_error(
    profile: Profile, detail: str, status: int | None, default_type: ProviderErrorType
) -> ExecutionFailed:
    """Classifies a provider error that a program reported: by its HTTP `status`, or else as `default_type`."""
    error = ai.ModelHTTPError(status, profile.model, detail) if status else default_type(profile.model, detail)
    failure = classify_provider_error(error, profile)
    return build_overflow_error() if failure.code == "context_overflow" else failure


def build_bypass_error(cause: str) -> ExecutionBlocked:
    return ExecutionBlocked("agent_unavailable", describe_bypass(cause))


def describe_bypass(cause: str) -> str:
    return (
        f"{cause}, so model requests would bypass Wakeline's relay, which enforces budgets and max_concurrent. "
        "Remove that setting, and give the provider or gateway in the profile's base_url."
    )


def build_overflow_error() -> ExecutionFailed:
    """Returns the `context_overflow` error. No profile setting helps, because the program manages its context."""
    return ExecutionFailed("context_overflow", "The thread does not fit the model's window; start a new session.")
