"""Builds the config file that `wakeline init` writes."""

import json
import os
import re
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from wakeline.config import Profile
from wakeline.core.errors import InvalidInputError

_DEFAULT_MODELS = {
    "ANTHROPIC_API_KEY": "anthropic:claude-sonnet-5-6",
    "OPENAI_API_KEY": "openai-responses:gpt-6.2-sol",
    "GOOGLE_API_KEY": "google:gemini-3.8-flash",
}


def build_starter_profile(
    agent: Literal["builtin", "codex", "claude"], model: str | None, base_url: str | None
) -> Profile:
    """Returns a validated profile. Without `model`, the built-in agent's is chosen by the API key that is set."""
    if agent == "builtin" and not model:
        model = next((model for variable, model in _DEFAULT_MODELS.items() if os.environ.get(variable)), None)
        if model is None:
            message = f"Set one of {', '.join(_DEFAULT_MODELS)}, or pass --model, such as ollama:qwen3."
            raise InvalidInputError("no_model", message)
    try:
        return Profile(agent=agent, model=model or "", base_url=base_url)
    except ValidationError as error:
        detail = error.errors()[0]
        cause = " ".join([*map(str, detail["loc"]), detail["msg"].removeprefix("Value error, ")])
        raise InvalidInputError("usage", f"{cause}.") from None


def derive_profile_name(profile: Profile) -> str:
    """Returns the code agent's name, or else the model's family, such as `claude` or `qwen`."""
    if profile.agent != "builtin":
        return profile.agent
    family = re.match(r"[a-z]+", profile.model_name.rpartition("/")[2].lower())
    return family[0] if family else profile.provider


def format_starter_config(profile: Profile, workspace_path: Path, *, sandboxed: bool) -> str:
    lines = [f"[profiles.{derive_profile_name(profile)}]"]
    lines += [f"agent = {_quote_string(profile.agent)}"] if profile.agent != "builtin" else []
    lines += [f"model = {_quote_string(profile.model)}"] if profile.model else []
    if profile.base_url:
        lines += [f"base_url = {_quote_string(profile.base_url)}", '# api_key_env = "MY_SERVER_KEY"']
    elif profile.key_variable:
        lines += [f"api_key_env = {_quote_string(profile.key_variable)}"]
    lines += [
        'approval = "risky"  # ask before writes and commands; or "always", or "never"',
        "",
        "[workspaces.default]",
        f"path = {_quote_string(str(workspace_path))}",
        '# members = ["*"]  # without members, only admins may work here',
        "network = false  # for sandboxed commands"
        if sandboxed
        else 'sandbox = "none"  # no sandbox could start on this machine',
    ]
    return "\n".join(lines) + "\n"


def _quote_string(text: str) -> str:
    """Returns `text` as a TOML string, which has the same syntax as a JSON string."""
    return json.dumps(text, ensure_ascii=False)
