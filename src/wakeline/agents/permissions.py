"""Decides, for every agent, whether a tool call needs approval and what a session grant for it covers."""

import asyncio
import posixpath
import re
from typing import Any

from wakeline.agents.base import Turn
from wakeline.core.context import AgentContext
from wakeline.core.grants import GrantScope
from wakeline.core.records import Decision
from wakeline.tools.base import ExecutionWorkspace, ToolEffect, needs_approval
from wakeline.tools.builtin.search import find_matching_credentials_files
from wakeline.tools.files.credentials import resolve_credentials_file
from wakeline.tools.files.filesystem import WorkspaceFilesystem

# Matches the names under which tools take paths, such as `paths`, `file_path`, `filename` and `locations`.
_PATH_ARGUMENT = re.compile("path|file|location", re.IGNORECASE)
# These return file names only, or skip credentials files themselves.
_TOOLS_THAT_READ_NO_CREDENTIALS = ("list_files", "search_files", "Glob", "glob")
# The result of an edit reveals whether the file contains the text to replace.
_EDIT_TOOLS = ("edit_file", "Edit", "edit")
# The searches of Claude Code and OpenCode, which cannot be made to skip files.
_SEARCH_TOOLS = ("Grep", "grep")
# Models vary these between calls, and they do not change what a command does.
_INCIDENTAL_COMMAND_ARGUMENTS = ("description", "timeout")


async def authorize_call(
    turn: Turn, context: AgentContext, key: str, tool: str, arguments: Any, effect: ToolEffect
) -> Decision:
    """Returns the decision on a call, and waits for a user if it needs approval. `key` identifies it in the turn."""
    profile, workspace = turn.profile, turn.workspace
    # A request from an earlier attempt stays open, even if the config has changed since.
    was_requested = context.load_checkpoint(f"asked/{key}", bool)
    paths = [] if profile.approval == "never" else await _find_credentials_files(workspace, tool, arguments, effect)
    if not (was_requested or paths or needs_approval(effect, profile.approval, workspace.config)):
        return Decision("approved")
    if not was_requested:
        context.save_checkpoint(f"asked/{key}", True)
    scope = _get_grant_scope(arguments, effect, paths)
    return await context.request_approval(key, tool, arguments, timeout=profile.approval_timeout, grant_scope=scope)


def _get_grant_scope(arguments: Any, effect: ToolEffect, credentials_paths: list[str]) -> GrantScope | None:
    """Returns the calls that a session grant would cover, or None if an approval can cover only this call."""
    if credentials_paths:
        return GrantScope("credentials", {"paths": credentials_paths})
    match effect, arguments:
        case "read" | "write", _:
            return GrantScope("tool")
        case "command", {"command": _}:
            names = arguments.keys() - _INCIDENTAL_COMMAND_ARGUMENTS
            return GrantScope("call", {name: value for name, value in arguments.items() if name in names})
        case "external", _:
            return GrantScope("call", arguments)
    return None


async def _find_credentials_files(
    workspace: ExecutionWorkspace, tool: str, arguments: Any, effect: ToolEffect
) -> list[str]:
    """Returns the workspace-relative paths of the credentials files whose content the call would reveal."""
    reads_content = effect == "read" or (effect == "write" and tool in _EDIT_TOOLS)
    if not (reads_content and isinstance(arguments, dict)) or tool in _TOOLS_THAT_READ_NO_CREDENTIALS:
        return []
    argument_paths = _get_paths(arguments) or (["."] if tool in _SEARCH_TOOLS else [])
    if not (paths := [posixpath.join(str(arguments.get("cwd") or ""), path) for path in argument_paths]):
        return []
    filesystem = WorkspaceFilesystem(workspace)
    credentials_paths = {resolve_credentials_file(filesystem, path) for path in paths}
    if tool in _SEARCH_TOOLS:
        # The empty pattern matches every file: a multi-line match cannot be predicted line by line.
        pattern = "" if arguments.get("multiline") else str(arguments.get("pattern", ""))
        credentials_paths.update(await asyncio.to_thread(find_matching_credentials_files, workspace, paths[0], pattern))
    return sorted(filter(None, credentials_paths))


def _get_paths(arguments: dict[str, Any]) -> list[str]:
    paths = []
    for name in filter(_PATH_ARGUMENT.search, arguments):
        value = arguments[name]
        for item in value if isinstance(value, list) else [value]:
            match item:
                case str(path) | {"path": str(path)}:
                    paths.append(path)
    return paths
