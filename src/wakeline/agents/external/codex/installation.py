"""The files, command lines and settings with which Codex runs in a session's home directory."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from codex_cli_bin import bundled_codex_path

from wakeline.config import Profile

PROVIDER = "wakeline"
_TOKEN_VARIABLE = "WAKELINE_MODEL_TOKEN"
_DISABLED_FEATURES = (
    # These call OpenAI's services, or run code without approval.
    *("apps", "plugins", "hooks", "skill_mcp_dependency_install", "image_generation"),
    # A goal would start unrequested turns.
    "goals",
    # A snapshot would keep one turn's key for the next.
    "shell_snapshot",
    # Input to a terminal would run without approval.
    "unified_exec_tty",
)
_SETTINGS: dict[str, Any] = {
    "model_provider": PROVIDER,
    "model_providers.wakeline.name": "Wakeline",
    "model_providers.wakeline.wire_api": "responses",
    "model_providers.wakeline.env_key": _TOKEN_VARIABLE,
    # Request retries would multiply with stream retries, which also cover failed requests.
    "model_providers.wakeline.request_max_retries": 0,
    "check_for_update_on_startup": False,
    "analytics.enabled": False,
    "feedback.enabled": False,
    "web_search": "disabled",
    "allow_login_shell": False,
    "tools.experimental_request_user_input.enabled": False,
    # If this helper process started later, it would be mistaken for a command's leftover process.
    "features.code_mode_prewarm": True,
    **{f"features.{feature}": False for feature in _DISABLED_FEATURES},
}
_ENVIRONMENTS = """\
default = "workspace"
include_local = false

[[environments]]
id = "workspace"
program = "/bin/sh"
args = ["-c", 'cat "$2" & exec cat > "$1"', "sh", {requests}, {replies}]
"""


@dataclass(frozen=True)
class Installation:
    """Codex's files in `home`. The two servers communicate through two named pipes there, which both can access."""

    home: Path

    @property
    def state_directory(self) -> Path:
        return self.home.resolve() / ".codex"

    def create_files(self) -> None:
        self.state_directory.mkdir(exist_ok=True)
        for pipe in self._get_pipe_paths():
            Path(pipe).unlink(missing_ok=True)
            os.mkfifo(pipe, 0o600)
        requests, replies = map(_encode_toml, self._get_pipe_paths())
        file = self.state_directory / "environments.toml"
        text = _ENVIRONMENTS.format(requests=requests, replies=replies)
        if not file.exists() or file.read_text() != text:
            # The home has moved. Codex finds threads by the absolute paths in this index, and rebuilds a missing one.
            for index in self.state_directory.glob("state_*.sqlite*"):
                index.unlink()
            file.write_text(text)

    def build_app_server_command(self, profile: Profile, model_url: str) -> list[str]:
        settings = _SETTINGS | {
            "model_providers.wakeline.base_url": model_url,
            "model_providers.wakeline.stream_max_retries": profile.max_retries,
            **({"model_reasoning_effort": profile.reasoning_effort} if profile.reasoning_effort else {}),
        }
        options = (f"--config={name}={_encode_toml(value)}" for name, value in settings.items())
        return [str(bundled_codex_path()), *options, "app-server"]

    def build_app_server_env(self, token: str) -> dict[str, str]:
        directory = str(self.state_directory)
        return {"HOME": directory, "CODEX_HOME": directory, "NO_COLOR": "1", _TOKEN_VARIABLE: token}

    def build_exec_server_command(self) -> list[str]:
        script = 'exec "$0" --listen stdio --concurrent-requests 16 < "$1" > "$2"'
        executable = bundled_codex_path().with_name("codex-exec-server")
        return ["/bin/sh", "-c", script, str(executable), *self._get_pipe_paths()]

    def build_exec_server_env(self) -> dict[str, str]:
        return {"CODEX_HOME": str(self.home.resolve())}

    def _get_pipe_paths(self) -> list[str]:
        return [str(self.state_directory.with_name(f".codex-{name}")) for name in ("requests", "replies")]


def build_thread_settings(profile: Profile, directory: Path) -> dict[str, Any]:
    return {
        "cwd": str(directory),
        "model": profile.model or None,
        "developerInstructions": profile.instructions or None,
        # Codex then asks before each command and edit.
        "approvalPolicy": "untrusted",
        # A thread that starts with write access trusts its repository's settings and rules. Each turn overrides this.
        "sandbox": "read-only",
    }


def build_turn_settings(*, network: bool) -> dict[str, Any]:
    """Returns settings that leave sandboxing to Wakeline, and tell the model whether commands have `network`."""
    return {"sandboxPolicy": {"type": "externalSandbox", "networkAccess": "enabled" if network else "restricted"}}


def _encode_toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
