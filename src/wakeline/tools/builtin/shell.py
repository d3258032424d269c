"""The `shell` tool."""

import asyncio
import re
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from wakeline.config import Workspace
from wakeline.core.payload import TruncatedText
from wakeline.redaction.truncation import HeadTailBuffer
from wakeline.tools.base import (
    OUTPUT_BYTES_PER_END,
    ExecutionWorkspace,
    ToolArguments,
    ToolError,
    ToolResult,
    ToolSignature,
)
from wakeline.tools.git.guard import DISABLED_SUMMARY, guard_git
from wakeline.tools.interruption import append_line, set_partial_output
from wakeline.tools.sandbox.monitor import format_size
from wakeline.tools.sandbox.process import start_process, wait_for_start_slot

# The longest argument that Linux accepts.
MAX_COMMAND_BYTES = 128 * 1024 - 1

SHELL_PROGRAM = "/bin/bash" if Path("/bin/bash").exists() else "/bin/sh"
_GIT_CONFIG_ERROR = re.compile(r"could not write config file .{1,4096}: (Device or r|R)esource busy")


class ShellArguments(ToolArguments, frozen=True):
    """`command` is a script for `SHELL_PROGRAM`, of at most `MAX_COMMAND_BYTES`."""

    command: Annotated[str, Meta(min_length=1)]
    timeout: Annotated[float, Meta(ge=0.1, le=86_400, description="Seconds.")] = 600


SHELL = ToolSignature(
    "shell",
    "Run a bash command in the workspace and return its output. Each call starts a new shell with no input, "
    "and background processes end with it.",
    ShellArguments,
)


async def run_shell(workspace: ExecutionWorkspace, arguments: ShellArguments) -> ToolResult:
    if len(arguments.command.encode()) > MAX_COMMAND_BYTES:
        raise ToolError("The command is over the limit of 128 KiB. Write it to a file, and run that.")
    git_reports: list[str] = []
    async with guard_git(workspace, git_reports.append):
        result = await _run_command(workspace, arguments)
    if git_reports:
        return ToolResult(append_line(result.content, f"{DISABLED_SUMMARY}:\n{git_reports[0]}"), result.failed)
    return result


async def _run_command(workspace: ExecutionWorkspace, arguments: ShellArguments) -> ToolResult:
    output = HeadTailBuffer(bytes_per_end=OUTPUT_BYTES_PER_END)
    set_partial_output(output.get_content)
    await wait_for_start_slot(workspace)
    argv = [SHELL_PROGRAM, "-c", "--", arguments.command]
    async with start_process(workspace, argv, env=workspace.env, merge_stderr=True) as process:
        process.stdin.close()
        try:
            async with asyncio.timeout(arguments.timeout):
                async for chunk in process.stdout:
                    output.append(chunk)
                exit_code = await process.wait()
        except TimeoutError:
            message = f"Stopped after {arguments.timeout:g}s. Pass a larger timeout if it needs one."
            return ToolResult(append_line(output.get_content(), message), failed=True)
    result = output.get_content()
    if not exit_code:
        return ToolResult(result)
    hint = get_sandbox_hint(result.tail if isinstance(result, TruncatedText) else result, workspace.config)
    return ToolResult(append_line(result, f"Exit code {exit_code}.{hint}"), failed=True)


def get_sandbox_hint(output: str, config: Workspace) -> str:
    """Returns a sentence that names the sandbox's restriction behind an error in `output`, or an empty string."""
    if not config.is_sandboxed:
        return ""
    # The command may have deleted the file before the reaper could measure the tmpfs.
    if "no space left on device" in output.lower() and "tmp_limit=" not in output:
        return f" /tmp, $HOME and /dev/shm hold at most tmp_limit={format_size(config.tmp_limit)}."
    if _GIT_CONFIG_ERROR.search(output):
        return " The repository's config is read-only in the sandbox. Use git -c KEY=VALUE, or change it outside."
    return ""
