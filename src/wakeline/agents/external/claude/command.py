"""Builds the arguments, environment and tool list with which Claude Code starts."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import claude_agent_sdk

from wakeline.agents.external.driver import ATTEMPT_FILE, LaunchConfig
from wakeline.agents.external.failures import describe_bypass
from wakeline.agents.external.instructions import InstructionsMarker
from wakeline.config import Profile
from wakeline.tools.base import ToolEffect

BINARY = Path(claude_agent_sdk.__file__).resolve().parent / "_bundled" / "claude"
SHELL = Path(__file__).resolve().with_name("shell.sh")

_ARGUMENTS = (
    *("--input-format=stream-json", "--output-format=stream-json", "--verbose", "--include-partial-messages"),
    # A repository's settings could allow tools, and its hooks and MCP servers would run without approval.
    *("--setting-sources=", "--strict-mcp-config", "--disable-slash-commands"),
    # By default, Claude Code requests no approval for calls that it considers harmless.
    *("--permission-mode=default", "--permission-prompt-tool=stdio"),
    f"--settings={json.dumps({'permissions': {'ask': ['*']}})}",
)
_ENABLED_FLAGS = (
    *("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING"),
    *("DISABLE_AUTOUPDATER", "CLAUDE_CODE_DISABLE_AUTO_MEMORY"),
    # The end of a background task would start an unrequested turn.
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS",
    # Only a streamed response shows whether it was truncated.
    "CLAUDE_CODE_DISABLE_NONSTREAMING_FALLBACK",
    # The transcript is written before the result is, so that an answered turn survives a kill.
    "CLAUDE_CODE_EAGER_FLUSH",
    # No settings file, such as one that a command wrote into the home, can then select another endpoint.
    "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST",
)
# Variables that select another provider, endpoint or transport, or that load settings or code which could.
_ROUTING_VARIABLE = re.compile(
    r"CLAUDE_CODE_USE_(?!NATIVE_FILE_SEARCH|POWERSHELL_TOOL).*"
    r"|(ANTHROPIC|CLAUDE)_.+_BASE_URL|ANTHROPIC_(UNIX_SOCKET|PROFILE|CONFIG_DIR)"
    r"|CLAUDE_GATEWAY_.*|CLAUDE_CODE_(HOST_.*|REMOTE.*|MANAGED_SETTINGS_PATH)|BUN_OPTIONS"
)
_READ_CLAUDE_MD = "CLAUDE.md in the working directory holds this project's instructions. Read it before you start."
# The tools that are offered. The others need an interactive terminal, or schedule work for after the turn.
_EFFECTS: dict[str, ToolEffect] = {
    # A subagent asks for each of its own calls.
    "Agent": "read",
    **dict.fromkeys(("Read", "Glob", "Grep"), "read"),
    **dict.fromkeys(("Edit", "Write", "NotebookEdit"), "write"),
    "Bash": "command",
    **dict.fromkeys(("WebFetch", "WebSearch"), "external"),
}


def find_setup_error(profile: Profile) -> str | None:
    if not os.access(BINARY, os.X_OK):
        return "claude-agent-sdk has no Claude Code executable. Install it from a wheel, on a platform that has one."
    if names := [name for name, value in profile.env.items() if value and _ROUTING_VARIABLE.fullmatch(name)]:
        return describe_bypass(f"The profile's env sets {', '.join(names)}")
    return None


def build_arguments(config: LaunchConfig) -> list[str]:
    profile = config.profile
    # Claude Code loads CLAUDE.md only together with the repository's settings, which are disabled.
    claude_md_prompt = _READ_CLAUDE_MD if (config.workspace.root / "CLAUDE.md").exists() else ""
    appended_prompt = f"{profile.instructions}\n\n{claude_md_prompt}".strip()
    marker = InstructionsMarker(config.home, appended_prompt)
    if config.native_thread_id is None:
        marker.save()
    options = {
        "model": profile.model,
        "effort": profile.reasoning_effort,
        "resume": config.native_thread_id,
        "append-system-prompt": appended_prompt,
        # By default a thread keeps the system prompt of its first request, which preserves the prompt cache.
        "system-prompt-snapshot": None if marker.is_current() else "off",
    }
    # An empty value disables all tools, and an absent option would enable them all.
    tools = f"--tools={','.join(list_offered_tools(config))}"
    return [str(BINARY), *_ARGUMENTS, tools, *(f"--{name}={value}" for name, value in options.items() if value)]


def build_environment(config: LaunchConfig) -> dict[str, str]:
    profile, home = config.profile, config.home.resolve()
    env = {
        # `pass_env` is for all of the workspace's profiles, so it is overridden and not rejected.
        **dict.fromkeys(filter(_ROUTING_VARIABLE.fullmatch, config.workspace.config.pass_env), ""),
        **profile.env,
        **dict.fromkeys(_ENABLED_FLAGS, "1"),
        "CLAUDE_CODE_MAX_RETRIES": str(profile.max_retries),
        **({"CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(profile.max_output_tokens)} if profile.max_output_tokens else {}),
        "ANTHROPIC_BASE_URL": config.model_url,
        "ANTHROPIC_API_KEY": config.token,
        "CLAUDE_CODE_ENTRYPOINT": "sdk-py",
        "CLAUDE_CONFIG_DIR": str(home / ".claude"),
        "CLAUDE_CODE_TMPDIR": str(home),
        "CLAUDE_CODE_SHELL_PREFIX": str(SHELL),
        "WAKELINE_HOME": str(home),
        "WAKELINE_ATTEMPT": str(home / ATTEMPT_FILE),
    }
    if config.is_offline:
        # Claude Code's own shells have network access, so they must read no startup file that a command can write.
        env |= {"HOME": "/nonexistent", "BASH_ENV": "", "WAKELINE_OFFLINE": _build_offline_prefix()}
    return env


def _build_offline_prefix() -> str:
    """Returns the command prefix that disables networking.

    Inside the sandbox, root may not map its user id, which bubblewrap must do to give a command a loopback interface.
    """
    is_root = os.geteuid() == 0
    name, options = ("unshare", "--user --net") if is_root else ("bwrap", "--dev-bind / / --unshare-user --unshare-net")
    # The system's executable is preferred, because PATH may include a directory in the workspace.
    return f"{shutil.which(name, path=os.defpath) or name} {options} --"


def list_offered_tools(config: LaunchConfig) -> list[str]:
    available = (tool for tool, effect in _EFFECTS.items() if config.workspace.config.network or effect != "external")
    return [tool for tool in available if config.tool_filter.allows(tool)]


def get_tool_effect(tool: str, arguments: dict[str, Any], config: LaunchConfig) -> ToolEffect:
    """Returns the effect of a call. Without a sandbox, a search or read can reach any file that the server can."""
    is_search = tool in ("Glob", "Grep")
    if not config.is_sandboxed and (is_search or (tool == "Read" and _reads_outside_workspace(arguments, config))):
        return "unsandboxed"
    return _EFFECTS.get(tool, "external")


def _reads_outside_workspace(arguments: dict[str, Any], config: LaunchConfig) -> bool:
    file_path, root = Path(arguments["file_path"]), config.workspace.root.resolve()
    real_path = Path(os.path.realpath(file_path))
    hidden_paths = [path for path in map(Path.resolve, config.workspace.hidden_paths) if path.is_relative_to(root)]
    is_inside = file_path.is_absolute() and real_path.is_relative_to(root)
    return not is_inside or any(map(real_path.is_relative_to, hidden_paths))
