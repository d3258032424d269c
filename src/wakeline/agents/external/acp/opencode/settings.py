"""Configures OpenCode from the profile, and from nothing in the repository."""

import json
import re
import secrets
import shutil
from pathlib import Path

from wakeline.agents.external.acp.transport import Json
from wakeline.agents.external.driver import LaunchConfig
from wakeline.config import Profile
from wakeline.core.errors import ExecutionBlocked
from wakeline.core.limits import MIB

PACKAGE_DIRECTORY = Path(__file__).parent.resolve()

_PROGRAM_NAME = re.compile(r"opencode(-ai)?(\.exe|@.+)?")
_INLINE_CONFIG, _CONFIG_FILE = "OPENCODE_CONFIG_CONTENT", "OPENCODE_CONFIG"
_CONFIG_DIRECTORY = ".wakeline-settings"
_DISABLED_FEATURES = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "CLAUDE_CODE", "PROJECT_CONFIG")
# The providers that have the same name in OpenCode and in Wakeline, and the suffix of their base URL in OpenCode.
_VENDOR_URL_SUFFIXES = {"openai": "", "anthropic": "/v1", "google": "/v1beta"}
_DISABLE_PROJECT_CONFIG = "OPENCODE_DISABLE_PROJECT_CONFIG"
_CONFIG_FILES = ("opencode.json", "opencode.jsonc", ".opencode/opencode.json", ".opencode/opencode.jsonc")
_PLUGIN_DIRECTORIES = (".opencode/plugin", ".opencode/plugins")
# Matches a non-empty plugin list, or an escaped letter that could spell its key.
_PLUGIN_LIST = re.compile(rb'"plugins?"(?!\s*:\s*\[\s*\])|\\u00[67]')


def is_opencode_profile(profile: Profile) -> bool:
    return any(_PROGRAM_NAME.fullmatch(Path(argument).name) for argument in profile.command or ())


def find_setup_error(profile: Profile) -> str | None:
    if not (profile.model or _INLINE_CONFIG in profile.env or _CONFIG_FILE in profile.env):
        return 'OpenCode needs a model; set one on the profile, such as model = "anthropic/claude-sonnet-4-5".'
    try:
        profile_config = json.loads(profile.env.get(_INLINE_CONFIG, "{}"))
    except ValueError as error:
        return f"{_INLINE_CONFIG} in the profile's env is not JSON ({error}); fix it, or set {_CONFIG_FILE} to a file."
    return None if isinstance(profile_config, dict) else f"{_INLINE_CONFIG} in the profile's env must be a JSON object."


def reset_config_directory(home: Path) -> None:
    """Recreates OpenCode's config directory in `home`, because a command may have left a plugin or symlink there."""
    for path in (home / _CONFIG_DIRECTORY, home / ".opencode"):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
    # OpenCode blocks on downloading its plugin library unless that appears installed. plugin.js does not need it.
    (home / _CONFIG_DIRECTORY / "opencode/node_modules").mkdir(parents=True)
    lock = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
    (home / _CONFIG_DIRECTORY / "opencode/package-lock.json").write_text(json.dumps(lock))


def build_environment(config: LaunchConfig, env: dict[str, str]) -> dict[str, str]:
    """Returns OpenCode's environment, which includes its settings and `env`, the variables of the profile."""
    has_custom_settings = _INLINE_CONFIG in env or _CONFIG_FILE in env
    overrides = json.loads(env.get(_INLINE_CONFIG, "{}")) if has_custom_settings else _build_provider_config(config)
    settings = _build_default_config(config) | overrides
    settings["plugin"] = [*overrides.get("plugin", ()), (PACKAGE_DIRECTORY / "plugin.js").as_uri()]
    if config.is_offline:
        settings["shell"] = str(PACKAGE_DIRECTORY / "offline" / "bash")
        settings["tools"] = {**overrides.get("tools", {}), "webfetch": False, "websearch": False}
    return {
        **{f"OPENCODE_DISABLE_{feature}": "1" for feature in _DISABLED_FEATURES},
        # OpenCode serves its whole API on loopback, where any other session could reach it.
        "OPENCODE_SERVER_PASSWORD": secrets.token_urlsafe(),
        "XDG_CONFIG_HOME": str(config.home / _CONFIG_DIRECTORY),
        # A stored login can name an address to fetch further settings from.
        "OPENCODE_AUTH_CONTENT": "{}",
        "WAKELINE_INSTRUCTIONS": config.profile.instructions,
        "WAKELINE_RESUMED": config.native_thread_id or "",
        **env,
        _INLINE_CONFIG: json.dumps(settings),
    }


def _build_default_config(config: LaunchConfig) -> Json:
    return {
        "share": "disabled",
        # Each of these would run programs that the repository chooses, without approval.
        "formatter": False,
        "lsp": False,
        "snapshot": False,
        # OpenCode does not load this file by itself when the repository's settings are disabled.
        "instructions": [str(config.workspace.root.resolve() / "AGENTS.md")],
        "agent": {"title": {"disable": True}},
        "experimental": {"continue_loop_on_deny": True},
        # The plugin requests approval for every call. A path outside the workspace matters only without a sandbox.
        "permission": {"external_directory": "allow" if config.is_sandboxed else "ask"},
    }


def _build_provider_config(config: LaunchConfig) -> Json:
    profile = config.profile
    name, _, model = profile.model.partition("/")
    if name != profile.protocol:
        name, model = "wakeline", profile.model
    provider: Json = {
        "options": {"baseURL": config.model_url + _VENDOR_URL_SUFFIXES.get(name, ""), "apiKey": config.token},
        "models": {model: {}},
        **({} if name in _VENDOR_URL_SUFFIXES else {"npm": "@ai-sdk/openai-compatible"}),
    }
    return {"model": f"{name}/{model}", "enabled_providers": [name], "provider": {name: provider}}


def reject_repository_plugins(config: LaunchConfig) -> None:
    """Raises `ExecutionBlocked` if the repository may contain a plugin and the profile does not trust it.

    OpenCode runs a repository's plugins at startup, even when it is configured to ignore the repository's settings.
    """
    if config.profile.env.get(_DISABLE_PROJECT_CONFIG) == "0":
        return
    root = config.workspace.root.resolve()
    directories = [root] if config.is_sandboxed else [root, *root.parents]
    names = (".opencode", *_PLUGIN_DIRECTORIES, *_CONFIG_FILES)
    for path in (directory / name for directory in directories for name in names):
        if _may_load_plugins(path):
            raise ExecutionBlocked(
                "agent_unavailable",
                f"OpenCode would run any plugin in {path} without asking. Remove it, "
                f'or trust the repository with {_DISABLE_PROJECT_CONFIG} = "0" in the profile\'s env.',
            )


def _may_load_plugins(path: Path) -> bool:
    """Whether `path` may add a plugin.

    A symlink is not followed: it may resolve differently inside the sandbox, and to a secret outside it.
    """
    if path.is_symlink():
        return True
    if path.is_file():
        return path.stat().st_size > MIB or bool(_PLUGIN_LIST.search(path.read_bytes()))
    return path.name.startswith("plugin") and any(path.glob("*.[jt]s"))
