"""Builds the models of Amazon Bedrock and Vertex AI, which take their region and credentials from the environment."""

import os
from contextlib import AsyncExitStack
from typing import Any

from pydantic_ai.models import Model

from wakeline.agents.models.network import CONNECT_TIMEOUT_SECONDS, PLACEHOLDER_KEY, ProviderEndpoint, find_proxy
from wakeline.config import Profile
from wakeline.core.errors import ExecutionBlocked

_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_GOOGLE_AUTH_HEADERS = ("authorization", "x-goog-user-project")


def build_bedrock_model(profile: Profile, endpoint: ProviderEndpoint, resources: AsyncExitStack) -> Model:
    """Authenticates with the profile's API key if it has one, and otherwise with the AWS credential chain."""
    try:
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError
    except ImportError:
        raise ExecutionBlocked(
            "agent_unavailable", "Bedrock requires an extra: pip install 'wakeline[bedrock]'."
        ) from None
    from pydantic_ai.models.bedrock import BedrockConverseModel
    from pydantic_ai.providers.bedrock import BedrockProvider

    config = Config(
        signature_version=UNSIGNED if endpoint.auth_headers else "v4",
        retries={"total_max_attempts": 1},
        connect_timeout=CONNECT_TIMEOUT_SECONDS,
        read_timeout=endpoint.read_timeout_seconds,
        max_pool_connections=profile.max_concurrent,
        ignore_configured_endpoint_urls=True,
        proxies={} if endpoint.url and not endpoint.proxy else None,
    )
    try:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
        if not session.region_name:
            raise ExecutionBlocked(
                "missing_credential", "Bedrock requires a region; set AWS_REGION and restart Wakeline."
            )
        if not (endpoint.auth_headers or session.get_credentials()):
            raise ExecutionBlocked(
                "missing_credential",
                "No AWS credentials were found; configure them, or set api_key_env to a Bedrock API key's variable.",
            )
        client = session.client("bedrock-runtime", endpoint_url=profile.base_url, config=config)
    except BotoCoreError as error:
        raise ExecutionBlocked("missing_credential", f"The AWS configuration is invalid: {error}") from None
    resources.callback(client.close)
    client.meta.events.register("before-send", lambda request, **_: request.headers.update(endpoint.auth_headers))
    return BedrockConverseModel(profile.model_name, provider=BedrockProvider(bedrock_client=client))


def build_vertex_model(profile: Profile, endpoint: ProviderEndpoint, resources: AsyncExitStack) -> Model:
    """Authenticates with the profile's API key if it has one, and otherwise with Application Default Credentials."""
    location = os.environ.get("GOOGLE_CLOUD_LOCATION") or "global"
    endpoint.proxy = find_proxy(endpoint.url or "https://aiplatform.googleapis.com")
    if profile.model_name.startswith("claude-"):
        return _build_vertex_claude_model(profile, endpoint, resources, location)

    from google.genai.types import HttpRetryOptions
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google_cloud import GoogleCloudProvider

    if endpoint.auth_headers:
        http_client = endpoint.create_client(resources)
        authentication: dict[str, Any] = {"api_key": PLACEHOLDER_KEY}
    else:
        credentials, project = _load_google_credentials()
        http_client = endpoint.create_client(resources, allowed_headers=_GOOGLE_AUTH_HEADERS)
        authentication = {"credentials": credentials, "project": project, "location": location}
    provider = GoogleCloudProvider(
        base_url=profile.base_url, http_client=http_client, retry_options=HttpRetryOptions(attempts=1), **authentication
    )
    return GoogleModel(profile.model_name, provider=provider)


def _build_vertex_claude_model(
    profile: Profile, endpoint: ProviderEndpoint, resources: AsyncExitStack, location: str
) -> Model:
    from anthropic import AsyncAnthropicVertex
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    credentials, project = _load_google_credentials()
    client = AsyncAnthropicVertex(
        region=location,
        project_id=project,
        credentials=credentials,
        base_url=f"{endpoint.url}/v1" if endpoint.url else None,
        http_client=endpoint.create_client(resources, allowed_headers=_GOOGLE_AUTH_HEADERS),
        max_retries=0,
    )
    return AnthropicModel(profile.model_name, provider=AnthropicProvider(anthropic_client=client))


def _load_google_credentials() -> tuple[Any, str]:
    """Returns the Application Default Credentials and the project id."""
    import google.auth
    from google.auth.exceptions import GoogleAuthError

    try:
        credentials, project = google.auth.default(scopes=_GOOGLE_SCOPES)
    except GoogleAuthError as error:
        raise ExecutionBlocked("missing_credential", f"No Google Cloud credentials could be loaded: {error}") from None
    if not project:
        raise ExecutionBlocked(
            "missing_credential", "Vertex AI requires a project; set GOOGLE_CLOUD_PROJECT and restart Wakeline."
        )
    return credentials, project
