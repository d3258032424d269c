"""The tables of `wakeline.toml`. The docstring below each key is its entry in the configuration reference."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from wakeline.config.pricing import Pricer, create_pricer, find_listed_pricer
from wakeline.config.providers import (
    ACP_VENDORS,
    PROVIDERS,
    UNSUPPORTED_PROVIDER_HINTS,
    requires_responses_api,
    validate_model_settings,
)
from wakeline.config.values import (
    AllowedHost,
    ConfigPath,
    ConfigTable,
    Dollars,
    Duration,
    EnvVarName,
    HeaderName,
    HeaderValue,
    HostAndPort,
    S3Url,
    SizeInBytes,
    Url,
    is_member,
)
from wakeline.core.limits import MIB
from wakeline.core.policy import ApprovalMode, Policy, Redaction, Retention, compute_archive_lifetime
from wakeline.core.time import DAY, HOUR, MINUTE, SECOND

S3_SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_SSE_CUSTOMER_KEY_BASE64")
_BUILTIN_AGENT_KEYS = ("temperature", "model_settings", "context_tokens")


class _HashableDict(dict[str, Any]):
    """A dict that is never modified, so that a `Profile` is hashable. Its values may be unhashable."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))


class Price(ConfigTable):
    """A model's prices, in US dollars per million tokens."""

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None


class Profile(ConfigTable):
    """`[profiles.NAME]`: the agent and model that run a turn, and their limits."""

    agent: Literal["builtin", "codex", "claude", "acp"] = "builtin"
    """`builtin`, or a code agent: `codex`, `claude` or `acp`."""
    model: str = ""
    """`provider:name`, required for `builtin`. For a code agent, its own name for the model."""
    command: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """For `acp`: the program and its arguments."""
    env: Annotated[dict[EnvVarName, str], AfterValidator(_HashableDict)] = Field(default={}, validate_default=True)
    """Additional environment variables for a code agent."""
    base_url: Url | None = None
    """The URL of the model's API. Default: the provider's."""
    api_key_env: EnvVarName | None = None
    """The variable that holds the API key. Default: the provider's usual one, or no key if `base_url` is set."""
    price: Price | None = None
    """`{input, output, cache_read?, cache_write?}` in US dollars per million tokens. Default: the listed price."""
    instructions: str = ""
    """Text added to the system prompt."""
    workspace: str = "default"
    """The workspace of a session that names none."""
    approval: ApprovalMode = "risky"
    """Which tool calls need approval: `always`, `risky` or `never`."""
    approval_timeout: Duration = DAY
    """An approval request that is still undecided after this time is rejected."""
    members: tuple[str, ...] | None = None
    """The users who may use the profile, besides admins. Default: every user."""
    max_concurrent: int = Field(default=64, ge=1)
    """Concurrent model requests, across all executions."""
    max_iterations: int = Field(default=40, ge=1)
    """Model responses per turn."""
    max_output_tokens: int | None = Field(default=None, ge=1)
    """Tokens per response. Default: the provider's."""
    temperature: float | None = Field(default=None, ge=0, le=2)
    """0 to 2. Default: the provider's."""
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    """`none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`. Default: the provider's."""
    model_settings: Annotated[dict[str, Any], AfterValidator(_HashableDict)] = Field(default={}, validate_default=True)
    """Other pydantic-ai model settings."""
    max_retries: int = Field(default=4, ge=0)
    """Retries per model request."""
    timeout: Duration = HOUR
    """Working time per turn, across restarts. Waiting for a person or for a stopped server does not count."""
    history_chars: int = Field(default=48_000, ge=0)
    """Characters of earlier turns in the model's context."""
    context_chars: int = Field(default=400_000, ge=2_000)
    """Maximum characters in a request's messages, regardless of the context window."""
    context_tokens: int | None = Field(default=None, ge=1_000)
    """The model's context window, which triggers compaction. Default: the listed window."""
    replay_turns: int = Field(default=0, ge=0)
    """How many of the latest turns are sent with their tool calls and results."""
    mcp: tuple[str, ...] = ()
    """Names of the `[mcp.NAME]` servers whose tools the built-in agent gets."""
    tools: tuple[str, ...] | None = None
    """Allowed tool names or globs, for the built-in agent and Claude Code. `[]` allows none. Default: all."""
    retention: Retention | None = None
    """Overrides `archive.retention`."""
    redaction: Redaction | None = None
    """Overrides `archive.redaction`."""

    @model_validator(mode="after")
    def _validate_agent_and_provider(self) -> Self:
        prefix, _, name = self.model.partition(":")
        if (self.agent == "acp") != (self.command is not None):
            raise ValueError('command is required for agent = "acp", and not allowed for any other agent')
        if self.agent != "builtin" and self.mcp:
            raise ValueError("mcp is for the built-in agent; a code agent has tools of its own")
        if self.tools is not None and not self.can_restrict_tools:
            raise ValueError(f'tools cannot be enforced with agent = "{self.agent}"; use "builtin" or "claude"')
        if self.agent == "builtin" and not self.model:
            raise ValueError('model is required, such as "anthropic:claude-sonnet-5-6"')
        if self.agent == "builtin" and prefix in UNSUPPORTED_PROVIDER_HINTS:
            raise ValueError(f"the provider {prefix} is not built in; {UNSUPPORTED_PROVIDER_HINTS[prefix]}")
        if self.agent == "builtin" and (prefix not in PROVIDERS or not name):
            prefixes = ", ".join(prefix for prefix in PROVIDERS if prefix != "demo")
            raise ValueError(
                f"model {self.model!r} must be written provider:name, with one of {prefixes}; "
                "for any other provider that speaks OpenAI's protocol, use openai-chat with its base_url"
            )
        needs_url = self.agent == "builtin" and prefix not in ("demo", "bedrock", "google-cloud")
        if needs_url and not (self.base_url or PROVIDERS[prefix].url):
            raise ValueError(f"base_url is required, since {prefix} has no default URL; set yours, ending in /v1")
        return self

    @model_validator(mode="after")
    def _validate_model_options(self) -> Self:
        if self.agent != "builtin":
            for key in _BUILTIN_AGENT_KEYS:
                if getattr(self, key) not in (None, {}):
                    raise ValueError(f'{key} applies only to agent = "builtin"; remove it for agent = "{self.agent}"')
            if self.agent == "acp" and self.reasoning_effort:
                raise ValueError(
                    'reasoning_effort does not apply to agent = "acp"; set it in the program\'s own config'
                )
            if self.agent == "claude" and self.reasoning_effort in ("none", "minimal"):
                raise ValueError(
                    f'Claude Code has no reasoning_effort = "{self.reasoning_effort}"; its lowest is "low"'
                )
            return self
        if self.model_settings:
            validate_model_settings(self.protocol, self.model_settings)
        if self.context_tokens and self.max_output_tokens and self.max_output_tokens >= self.context_tokens:
            raise ValueError("max_output_tokens must be less than context_tokens, which includes the response")
        effort = self.model_settings.get("openai_reasoning_effort", self.reasoning_effort)
        if self.protocol == "openai-chat" and self.tools != () and requires_responses_api(self.model_name, effort):
            raise ValueError(
                f"{self.model_name} cannot call tools over Chat Completions while it reasons; "
                f'write model = "openai:{self.model_name}" to use the Responses API'
            )
        return self

    @property
    def can_restrict_tools(self) -> bool:
        """Codex and ACP agents can run some tools without asking, so an allow-list cannot be enforced for them."""
        return self.agent in ("builtin", "claude")

    @property
    def protocol(self) -> str:
        """The key of this profile's provider in `PROVIDERS`."""
        if self.agent == "builtin":
            return self.model.partition(":")[0]
        # An ACP agent's models are usually written provider/name.
        vendor = {"codex": "openai", "claude": "anthropic"}.get(self.agent) or self.model.partition("/")[0]
        return vendor if vendor in ACP_VENDORS else "openai"

    @property
    def provider(self) -> str:
        return PROVIDERS[self.protocol].name

    @property
    def model_name(self) -> str:
        return self.model.partition(":")[2] if self.agent == "builtin" else self.model or "default"

    @property
    def key_variable(self) -> str | None:
        """The variable that holds the API key.

        A vendor's key goes to a custom `base_url` only if the profile names it.
        """
        is_unknown_vendor = self.agent == "acp" and not self.model.startswith(f"{self.protocol}/")
        return self.api_key_env or (
            None if self.base_url or is_unknown_vendor else PROVIDERS[self.protocol].key_variable
        )

    def get_pricer(self) -> Pricer | None:
        """Returns the function that prices a response, or None if the model's price is unknown."""
        if self.price:
            return create_pricer(**dict(self.price))
        return find_listed_pricer(self.provider, self.model_name.removeprefix(f"{self.provider}/"))

    def allows_user(self, user: str, *, admin: bool) -> bool:
        return admin or self.members is None or is_member(user, self.members)


class McpServerConfig(ConfigTable):
    """`[mcp.NAME]`: an MCP server, on stdio or HTTP."""

    command: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The program and its arguments, for a stdio server."""
    url: Url | None = None
    """The URL of an HTTP server, instead of `command`."""
    api_key_env: EnvVarName | None = None
    """The variable that holds the HTTP server's bearer token."""
    pass_env: tuple[EnvVarName, ...] = ()
    """Environment variables passed to the program."""

    @model_validator(mode="after")
    def _validate_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("needs exactly one of command and url")
        return self


class Workspace(ConfigTable):
    """`[workspaces.NAME]`: where tools and commands run, and what they can access."""

    path: ConfigPath | None = None
    """The working directory. Default: a private directory for each session."""
    members: tuple[str, ...] | None = None
    """The users who may work here; `"*"` is every user. Default: every user, or only admins if `path` is set."""
    sandbox: Literal["auto", "none"] = "auto"
    """`auto` runs commands in bubblewrap; `none` runs them unconfined."""
    concurrent: bool = False
    """Whether turns that share `path` may run concurrently."""
    network: bool = False
    """Whether sandboxed commands have network access."""
    memory_limit: SizeInBytes = 4096 * MIB
    """Memory per command, including its child processes."""
    process_limit: int = Field(default=1024, ge=1)
    """Processes per command."""
    tmp_limit: SizeInBytes = 1024 * MIB
    """What one sandboxed command may store in `/tmp`, `$HOME` and `/dev/shm`."""
    read_paths: tuple[ConfigPath, ...] = ()
    """Additional directories that sandboxed commands can read."""
    pass_env: tuple[EnvVarName, ...] = ()
    """Environment variables passed to commands."""
    secrets: tuple[EnvVarName, ...] = ()
    """Environment variables that workflows may use as `secrets.NAME`. Their values are masked."""
    approval: ApprovalMode = "risky"
    """Which `shell` and `tool` nodes need approval: `always`, `risky` or `never`."""
    mcp: tuple[str, ...] = ()
    """Names of the MCP servers that `tool` nodes may call."""
    http_allow: tuple[AllowedHost, ...] = ()
    """Private hosts that `http` nodes may reach, such as `"10.0.0.5:8080"`, or `"crm.internal"` for any port."""
    keep_completed: Duration = 30 * DAY
    """Retention of the traces and logs of completed executions."""
    keep_failed: Duration = 90 * DAY
    """Retention of the traces and logs of failed, blocked and canceled executions."""

    @property
    def is_sandboxed(self) -> bool:
        return self.sandbox != "none"

    def allows_user(self, user: str, *, admin: bool) -> bool:
        return admin or (self.path is None if self.members is None else is_member(user, self.members))


class ArchiveConfig(ConfigTable):
    """`[archive]`: the redaction, retention and storage of archives."""

    ttl: Duration = 90 * DAY
    """The base lifetime of an archive."""
    retention: Retention = "standard"
    """`ephemeral` (`ttl`, at most 1 hour), `standard` (`ttl`) or `extended` (12 times `ttl`)."""
    redaction: Redaction = "balanced"
    """`strict`, `balanced` or `diagnostic`."""
    max_payload_bytes: int = Field(default=65_536, ge=64)
    """A larger payload is truncated to its head and tail."""
    sweep_every: Duration = 10 * MINUTE
    """The interval of garbage collection, which frees the storage of expired records."""
    secret_env: tuple[EnvVarName, ...] = ()
    """Environment variables whose values are masked wherever they appear."""
    url: S3Url | None = None
    """`s3://bucket` or `s3://bucket/prefix`; needs the `s3` extra. Default: the data dir."""
    endpoint: Url | None = None
    """The URL of an S3-compatible service. Default: `AWS_ENDPOINT_URL`, or else AWS."""
    region: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] | None = None
    """The bucket's region. Default: `AWS_REGION`, or else `us-east-1`."""

    @model_validator(mode="after")
    def _validate_bucket(self) -> Self:
        if (self.endpoint or self.region) and not self.url:
            raise ValueError('endpoint and region require url, such as "s3://bucket/prefix"')
        return self


class ServerConfig(ConfigTable):
    """`[server]`: the HTTP server."""

    public_url: Url | None = None
    """The URL at which users reach the server behind a proxy. Default: the listening address."""
    # The default is below the 10 s after which Docker kills a container.
    drain: Duration = 5 * SECOND
    """How long a standalone server's running steps may continue after SIGTERM."""


class NotifyConfig(ConfigTable):
    """`[notify]`: the webhook."""

    url: Url | None = None
    """The webhook that is notified of approval requests and failures."""
    url_env: EnvVarName | None = None
    """The variable that holds the webhook's URL, instead of `url`."""

    @property
    def resolved_url(self) -> str | None:
        return self.url or os.environ.get(self.url_env or "", "").strip() or None


class LimitsConfig(ConfigTable):
    """`[limits]`: budgets and concurrency limits."""

    execution_usd: Dollars | None = None
    """The budget per execution, in US dollars."""
    user_usd_per_month: Dollars | None = None
    """The budget per user and calendar month (UTC), in US dollars."""
    user_concurrency: int | None = Field(default=None, ge=1)
    """Running and paused executions per user. Others wait in the queue."""
    agent_processes: int = Field(default=16, ge=1)
    """Concurrent code agent processes. A further turn stops an idle one, or waits."""
    agent_idle: Duration = 10 * MINUTE
    """How long a code agent's process is kept between a session's turns."""

    @property
    def has_budget(self) -> bool:
        return self.execution_usd is not None or self.user_usd_per_month is not None


class OtlpConfig(ConfigTable):
    """`[otlp]`: receiving and exporting OpenTelemetry traces."""

    quiet: Duration = 5 * SECOND
    """How long after its last span a received trace ends."""
    endpoint: Url | None = None
    """The collector to which finished turns and workflows are exported."""
    headers: dict[HeaderName, HeaderValue] = {}
    """HTTP headers for the collector. Not for secrets."""
    headers_env: dict[HeaderName, EnvVarName] = {}
    """HTTP headers for the collector, each mapped to the variable that holds its value."""


class StoreConfig(ConfigTable):
    """`[store]`: the database."""

    url: Annotated[str, Field(pattern=r"^postgres(ql)?://")] | None = None
    """`postgresql://...`; needs the `postgres` extra. Default: SQLite in the data dir."""


class TemporalConfig(ConfigTable):
    """`[temporal]`: the Temporal service that dispatches a cluster's executions."""

    address: HostAndPort | None = None
    """`host:port` of Temporal. If set, workers run the executions and servers do not."""
    namespace: str = Field(default="default", min_length=1)
    """The Temporal namespace."""
    task_queue: str = Field(default="wakeline", min_length=1)
    """The Temporal task queue. Give each Wakeline installation its own."""
    tls: bool | None = None
    """Whether the connection uses TLS. Default: only if `api_key_env` is set."""
    api_key_env: EnvVarName | None = None
    """The variable that holds Temporal's API key."""
    slots: int = Field(default=64, ge=1)
    """Concurrent executions per worker. One that waits for a person uses no slot."""
    drain: Duration = MINUTE
    """How long a worker's running steps may continue after SIGTERM."""

    @property
    def uses_tls(self) -> bool:
        """An API key implies TLS, unless the config sets `tls = false`."""
        return self.api_key_env is not None if self.tls is None else self.tls


def _add_default_workspace(workspaces: dict[str, Workspace]) -> dict[str, Workspace]:
    return {"default": Workspace(), **workspaces}


class Config(ConfigTable):
    """The whole of `wakeline.toml`. The workspace `default` always exists."""

    profiles: dict[str, Profile] = {}
    mcp: dict[str, McpServerConfig] = {}
    workspaces: Annotated[dict[str, Workspace], AfterValidator(_add_default_workspace)] = Field(
        default={}, validate_default=True
    )
    archive: ArchiveConfig = Field(default_factory=ArchiveConfig)
    server: ServerConfig = Field(default_factory=ServerConfig)
    limits: LimitsConfig = Field(default_factory=LimitsConfig)
    otlp: OtlpConfig = Field(default_factory=OtlpConfig)
    notify: NotifyConfig = Field(default_factory=NotifyConfig)
    store: StoreConfig = Field(default_factory=StoreConfig)
    temporal: TemporalConfig = Field(default_factory=TemporalConfig)

    @property
    def is_clustered(self) -> bool:
        return self.temporal.address is not None

    def build_policy(self, workspace: Workspace, profile: Profile | None = None) -> Policy:
        """Returns the retention and redaction policy of an execution in `workspace`.

        `profile` overrides `[archive]`.
        """
        retention = (profile and profile.retention) or self.archive.retention
        return Policy(
            retention=retention,
            redaction=(profile and profile.redaction) or self.archive.redaction,
            max_payload_bytes=self.archive.max_payload_bytes,
            archive_lifetime=compute_archive_lifetime(retention, self.archive.ttl),
            keep_completed=workspace.keep_completed,
            keep_failed=workspace.keep_failed,
        )

    def read_secret_values(self) -> list[str]:
        """Returns the environment's secret values, which are masked wherever they appear."""
        names = {
            "WAKELINE_SECRET_KEY",
            self.notify.url_env,
            self.temporal.api_key_env,
            *S3_SECRET_VARIABLES,
            *self.archive.secret_env,
            *self.otlp.headers_env.values(),
            *(provider.key_variable for provider in PROVIDERS.values()),
            *(profile.api_key_env for profile in self.profiles.values()),
            *(server.api_key_env for server in self.mcp.values()),
            *(name for workspace in self.workspaces.values() for name in workspace.secrets),
        }
        values = {os.environ.get(name, "").strip() for name in names if name}
        # The credential in `Bearer …` is also masked without its scheme.
        values |= {os.environ.get(name, "").strip().rpartition(" ")[2] for name in self.otlp.headers_env.values()}
        return sorted(values - {""})
