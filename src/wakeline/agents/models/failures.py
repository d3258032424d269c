"""Maps the errors of provider requests to Wakeline's error codes."""

import random
import re
from typing import Any

from pydantic_ai import exceptions as ai

from wakeline.agents.models.conversion import repair_surrogates
from wakeline.agents.models.network import get_provider_host
from wakeline.config import Profile
from wakeline.core.backoff import compute_backoff
from wakeline.core.errors import ExecutionBlocked, ExecutionFailed
from wakeline.core.time import SECOND
from wakeline.redaction.logs import strip_pydantic_inputs

_MAX_QUOTED_CHARS = 2_000
OVERFLOW_HINT = "Shorten the prompt, offer fewer tools, or use a model with a larger window."

# Most providers have no error code for a context overflow. tests/agents/models/test_failures.py has each one's message.
_OVERFLOW_PATTERN = re.compile(
    r"maximum (context|prompt|allowed input) length|context (length of only|window exceeds limit)"
    r"|maximum context limit|input tokens exceed the configured limit|but the configured context size is"
    r"|(exceed|longer than|larger than|greater than)[^.]{0,40}(context (window|length|size|limit)|model token limit)"
    r"|context[_ ]?(length|window|size)[_ ]?(has been )?exceeded|(prompt|input) (is )?too long"
    r"|reduce the length of the messages|(prompt|input) token count.{0,40}exceeds|prompt exceeds max length"
    r"|`inputs` tokens \+ `max_new_tokens` must be|range of input length should be",
    re.IGNORECASE,
)
_INVALID_KEY_PATTERN = re.compile(r"API key (not valid|expired)")
# The SDKs do not validate responses, so a malformed one raises a built-in exception.
_MALFORMED_RESPONSE_ERRORS = (AttributeError, LookupError, TypeError, ValueError)
REQUEST_ERRORS = (ai.AgentRunError, ai.UserError, *_MALFORMED_RESPONSE_ERRORS)

_TRANSIENT_ERRORS = (
    ai.ModelConnectionError,
    ai.ModelUnavailableError,
    ai.ModelServerError,
    ai.ModelEmptyResponseError,
    ai.ModelInvalidResponseError,
    ai.UnexpectedModelBehavior,
    *_MALFORMED_RESPONSE_ERRORS,
)


class TransientFailure(ExecutionFailed):
    """A failure after which the request may be retried. `retry_after` is the provider's Retry-After, in seconds."""

    def __init__(self, code: str, message: str, retry_after: float | None = None) -> None:
        super().__init__(code, message)
        self.retry_after = retry_after

    def compute_retry_delay(self, retry_count: int) -> int:
        """Returns the delay in milliseconds before the next try, after `retry_count` retries."""
        if self.retry_after is not None:
            return round(self.retry_after * SECOND * random.uniform(1, 1.2))
        return compute_backoff(retry_count)


def classify_provider_error(error: Exception, profile: Profile) -> ExecutionFailed:
    """Returns the failure for `error`, whose message gives a remedy and then quotes the provider."""
    status = error.status_code if isinstance(error, ai.ModelHTTPError) else 0
    retry_after = getattr(error, "retry_after", None)
    detail = quote_provider_text(f"{f'HTTP {status}: ' if status else ''}{_get_error_message(error)}")

    if isinstance(error, ai.ContentFilterError) or _get_metadata(error).keys() & {"flagged_input", "reasons"}:
        message = f"The provider's content filter rejected the request; reword it. {detail}"
        return ExecutionFailed("content_filtered", message)
    if isinstance(error, ai.ModelQuotaExceededError) or status == 402:
        message = f"The account's quota is exhausted; add credit or raise its limit. {detail}"
        return ExecutionBlocked("quota_exhausted", message)
    if isinstance(error, ai.ModelAuthenticationError) or status in (401, 403) or _INVALID_KEY_PATTERN.search(detail):
        remedy = f"check {profile.key_variable}" if profile.key_variable else "name a key with api_key_env"
        if not profile.key_variable and profile.protocol in ("bedrock", "google-cloud"):
            remedy = "check the cloud credentials and their access to the model"
        return ExecutionBlocked("credential_rejected", f"The provider rejected the credential; {remedy}. {detail}")
    if isinstance(error, ai.ModelNotFoundError) or status == 404:
        return ExecutionBlocked("model_not_found", f"{profile.model} was not found; check model and base_url. {detail}")
    if isinstance(error, ai.ModelContextWindowExceededError) or status == 413 or _OVERFLOW_PATTERN.search(detail):
        message = f"The request exceeds the model's context window. {OVERFLOW_HINT} {detail}"
        return ExecutionFailed("context_overflow", message)
    if isinstance(error, ai.ModelRateLimitError) or status == 429:
        message = f"The provider is limiting requests; lower max_concurrent={profile.max_concurrent}. {detail}"
        return TransientFailure("rate_limited", message, retry_after)
    is_malformed = isinstance(error.__cause__, _MALFORMED_RESPONSE_ERRORS)
    if isinstance(error, _TRANSIENT_ERRORS) or is_malformed or status == 408 or status >= 500:
        message = f"{get_provider_host(profile)} gave no usable response; check it, and base_url. {detail}"
        return TransientFailure("provider_unavailable", message, retry_after)
    return ExecutionFailed("provider_error", f"The provider rejected the request. {detail}")


def _get_error_message(error: Exception) -> object:
    body = getattr(error, "body", None)
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message")):
        body = inner
    # OpenRouter's own message is generic. The upstream provider's is in `raw`.
    metadata = _get_metadata(error)
    cause = metadata.get("raw") or metadata.get("reasons")
    return f"{body}: {cause}" if cause else body or error


def _get_metadata(error: BaseException | None) -> dict[str, Any]:
    """Returns OpenRouter's error metadata. For an error inside a stream, only the SDK's exception has it."""
    while error:
        match getattr(error, "body", None):
            case {"metadata": dict(metadata)}:
                return metadata
        error = error.__cause__
    return {}


def quote_provider_text(detail: object) -> str:
    text = strip_pydantic_inputs(repair_surrogates(str(detail)))
    if len(text) <= _MAX_QUOTED_CHARS:
        return text
    # Truncates at a word boundary, because the redactor would not recognize part of a secret.
    return text[:_MAX_QUOTED_CHARS].rpartition(" ")[0] + " …"
