"""The `shell` node."""

import asyncio
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from wakeline.core.errors import ExecutionBlocked, ExecutionFailed
from wakeline.core.events import Event, LogMessage
from wakeline.core.limits import MAX_NODE_OUTPUT_BYTES
from wakeline.core.payload import Payload
from wakeline.tools.base import ExecutionWorkspace, ToolError, get_command_effect
from wakeline.tools.builtin.shell import MAX_COMMAND_BYTES, SHELL_PROGRAM, get_sandbox_hint
from wakeline.tools.git.guard import create_git_note, guard_git
from wakeline.tools.sandbox.process import Process, get_sandbox_error, start_process, wait_for_start_slot
from wakeline.workflows.expressions.fields import Json, Scope
from wakeline.workflows.nodes.base import Node, TextField, require_pattern
from wakeline.workflows.nodes.execution import NodeTry
from wakeline.workflows.nodes.values import PreparedValue, UnusableOutput, collect_chunks, make_too_large_error

_STRICT_MODE = Path(__file__).with_name("strict.bash").read_text()
# One line, so that bash's messages give the line numbers of the user's script.
_RUN_SCRIPT = '__wakeline_script=$2; eval -- "$1"; eval -- "$__wakeline_script"'
# Go templates, as in `docker ps --format '{{.ID}}'`, and doubled braces in a script are not expressions.
_EXPRESSION = re.compile(r"\{\{[-+(\s]*+(inputs|nodes|item|index|previous|secrets)\b|\{\{\s++[^.\s]")

_VariableName = Annotated[str, require_pattern(r"[A-Za-z_][A-Za-z0-9_]*", "the name of an environment variable")]


def _validate_script(script: str) -> str:
    if _EXPRESSION.search(script):
        raise ValueError('is never templated; pass the value as `env: {NAME: "{{ ... }}"}`, and write "$NAME" here')
    if "\0" in script or len(script.encode()) > MAX_COMMAND_BYTES:
        raise ValueError("must be under 128 KiB, with no NUL character")
    return script


class ShellNode(Node, title="Shell"):
    """A command in the workspace. Its output is {stdout, stderr, exit_code}."""

    output_names = ("stdout", "stderr", "exit_code")
    secret_fields = ("env",)
    verbatim_fields = ("env.*", "stdin")
    has_side_effect = True

    type: Literal["shell"]
    run: Annotated[str, Field(min_length=1, description="Never templated."), AfterValidator(_validate_script)]
    env: dict[_VariableName, TextField] = Field(default_factory=dict)
    stdin: TextField | None = None

    def resolve_inputs(self, scope: Scope) -> Json:
        env = {name: field(scope) for name, field in self.env.items()}
        return {"run": self.run, "env": env, "stdin": self.stdin and self.stdin(scope)}

    async def execute(self, node_try: NodeTry) -> PreparedValue:
        workspace = node_try.host.workspace
        await node_try.authorize_call("shell", node_try.inputs, get_command_effect(workspace.config))
        inputs = await node_try.resolve_with_secrets(self.resolve_inputs)
        return await node_try.run_side_effect(
            lambda: run_shell(inputs, workspace, node_try.context.emit),
            is_repeatable=self.idempotent,
            wait_until_ready=lambda: wait_for_start_slot(workspace),
        )


async def run_shell(inputs: Json, workspace: ExecutionWorkspace, emit: Callable[[Event], None]) -> Json:
    """Runs a script and returns the node's output. If it fails or is stopped, `emit` receives what it had printed."""
    stdout, stderr = bytearray(), bytearray()
    try:
        async with guard_git(workspace, lambda report: emit(create_git_note(report))):
            return await _run_script(inputs, workspace, stdout, stderr)
    except BaseException:
        for name, content in (("stdout", stdout), ("stderr", stderr)):
            if content:
                emit(LogMessage("WARN", f"The command's {name}", Payload(content.decode(errors="replace"))))
        raise


async def _run_script(inputs: Json, workspace: ExecutionWorkspace, stdout: bytearray, stderr: bytearray) -> Json:
    workspace.check_root()
    if problem := await get_sandbox_error(workspace.config):
        raise ExecutionBlocked("sandbox_unavailable", problem)
    for name, value in inputs["env"].items():
        if len(f"{name}={value}".encode()) > MAX_COMMAND_BYTES:
            raise ExecutionFailed("shell_failed", f"env.{name} is over the limit of 128 KiB. Pass it as stdin.")
    env = {**inputs["env"], **workspace.env}
    try:
        async with start_process(workspace, _build_argv(inputs["run"]), env=env) as process:
            await _pump_streams(process, (inputs["stdin"] or "").encode(), stdout, stderr)
            exit_code = await process.wait()
    except (ToolError, OSError) as error:
        raise ExecutionFailed("shell_failed", f"The command could not start: {error}") from None
    if len(stdout) + len(stderr) > MAX_NODE_OUTPUT_BYTES:
        raise make_too_large_error("The command's output")
    stderr_text = stderr.decode(errors="replace")
    if exit_code:
        # Untruncated and on its own lines, since a secret may be recognizable only by the text before it. The
        # redactor truncates it after masking.
        diagnostics = stderr_text if stderr_text.strip() else stdout.decode(errors="replace")
        hint = get_sandbox_hint(diagnostics, workspace.config)
        raise ExecutionFailed(
            "shell_failed", f"The command ended with exit code {exit_code}.{hint}\n{diagnostics}".strip()
        )
    try:
        return {"stdout": stdout.decode(), "stderr": stderr_text, "exit_code": exit_code}
    except UnicodeDecodeError:
        message = "The command's output is not UTF-8 text. Pipe it to iconv or base64."
        raise UnusableOutput("shell_failed", message) from None


def _build_argv(script: str) -> list[str]:
    """Returns the command line that runs `script` and stops at its first failed command or pipeline."""
    if SHELL_PROGRAM == "/bin/sh":
        return [SHELL_PROGRAM, "-ec", "--", script]
    return [SHELL_PROGRAM, "-c", _RUN_SCRIPT, SHELL_PROGRAM, _STRICT_MODE, script]


async def _pump_streams(process: Process, stdin: bytes, stdout: bytearray, stderr: bytearray) -> None:
    async def write_stdin() -> None:
        await process.stdin.write(stdin)
        process.stdin.close()

    try:
        async with asyncio.TaskGroup() as streams:
            streams.create_task(write_stdin())
            streams.create_task(collect_chunks(process.stdout, "The command's stdout", stdout))
            streams.create_task(collect_chunks(process.stderr, "The command's stderr", stderr))
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
