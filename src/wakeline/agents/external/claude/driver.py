"""Runs one Claude Code process, and routes its messages to the turn that they belong to."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import claude_agent_sdk as sdk

from wakeline.agents.external.claude import command
from wakeline.agents.external.claude.turn import ClaudeTurn, parse_total_usage
from wakeline.agents.external.driver import Driver, LaunchConfig
from wakeline.agents.external.failures import build_bypass_error
from wakeline.agents.external.process_output import read_lines, wait_for_exit_error
from wakeline.agents.external.reporter import TurnReporter
from wakeline.core.errors import ExecutionFailed
from wakeline.core.events import Usage
from wakeline.core.tool_filter import UNMATCHED_PATTERNS_WARNING
from wakeline.tools.base import format_rejection
from wakeline.tools.sandbox.process import Process

_MAX_CONTINUATIONS = 5
_CONTINUE_PROMPT = "Your response was paused before it was finished. Continue, and end with your complete answer."


@asynccontextmanager
async def launch_driver(config: LaunchConfig) -> AsyncIterator[Driver]:
    argv, env = command.build_arguments(config), command.build_environment(config)
    async with config.start_process(argv, env=env, read_paths=[command.BINARY, command.SHELL]) as process:
        exit_error = asyncio.create_task(wait_for_exit_error(process))
        driver = ClaudeDriver(config, _ProcessTransport(process, exit_error))
        try:
            await driver.open()
            yield driver
        finally:
            exit_error.cancel()
            await driver.close()


class ClaudeDriver:
    """The `Driver` for Claude Code."""

    def __init__(self, config: LaunchConfig, transport: sdk.Transport) -> None:
        self.model: str | None = None
        self._config = config
        # Without `verbatim_prompts`, `@path` would read a file without approval, and `/clear` would drop the thread.
        options = sdk.ClaudeAgentOptions(
            can_use_tool=self._handle_permission_request,
            hooks={"PreToolUse": [sdk.HookMatcher("Bash|Read|Edit|Grep", [self._save_working_directory])]},
            verbatim_prompts=True,
            forward_subagent_text=True,
        )
        # By call id, if a `cd` has left the workspace's root. Claude Code keeps the directory between calls.
        self._working_directories: dict[str | None, str] = {}
        self._client = sdk.ClaudeSDKClient(options, transport)
        self._reader: asyncio.Task[None] | None = None
        self._pending_turn: ClaudeTurn | None = None
        self._active_turn: ClaudeTurn | None = None
        self._turns_by_call_id: dict[str, asyncio.Future[ClaudeTurn | None]] = defaultdict(asyncio.Future)
        self._total_usage = Usage()

    async def open(self) -> None:
        try:
            await self._client.connect()
        except ExecutionFailed as error:
            if self._config.native_thread_id is None:
                raise
            message = f"Claude Code could not resume this thread; start a new session. {error.message}"
            raise ExecutionFailed("thread_resume_failed", message) from None
        settings = (await self._query_state("get_settings"))["applied"]
        if (provider := settings["apiProvider"]) != "firstParty":
            raise build_bypass_error(f"Claude Code's settings select the provider {provider}")
        # The suffix selects a context window, and is not part of the model's name.
        self.model = settings["model"].removesuffix("[1m]")
        if self._config.native_thread_id:
            # After a clean exit, a resumed thread's usage totals continue from their earlier values.
            self._total_usage = parse_total_usage((await self._query_state("get_usage"))["session"]["model_usage"])
        self._reader = asyncio.create_task(self._read_messages())

    async def close(self) -> None:
        if self._reader:
            self._reader.cancel()
            await asyncio.gather(self._reader, return_exceptions=True)
        await self._client.disconnect()

    async def run_turn(self, prompt: str, reporter: TurnReporter) -> str:
        if patterns := self._config.tool_filter.find_unmatched_patterns(command.list_offered_tools(self._config)):
            reporter.log_message("WARN", UNMATCHED_PATTERNS_WARNING, "\n".join(patterns))
        for _ in range(1 + _MAX_CONTINUATIONS):
            turn = await self._send_prompt(prompt, reporter)
            if not turn.is_paused:
                return turn.get_answer()
            reporter.log_message("INFO", "The provider paused the response, so the model is asked to continue.")
            prompt = _CONTINUE_PROMPT
        message = f"The response was still paused after {_MAX_CONTINUATIONS} continuations; ask again."
        raise ExecutionFailed("no_answer", message)

    async def _send_prompt(self, prompt: str, reporter: TurnReporter) -> ClaudeTurn:
        assert self._reader
        turn = self._pending_turn = ClaudeTurn(self._config.profile, reporter)
        await self._client.query(turn.build_request(prompt))
        futures: list[asyncio.Future[Any]] = [turn.result, self._reader]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if not turn.result.done():
            self._reader.result()
        return turn

    async def interrupt(self) -> None:
        if turn := self._pending_turn:
            turn.is_interrupted = True
            await self._client.interrupt()
            await asyncio.wait([turn.result])

    async def _query_state(self, subtype: str) -> dict[str, Any]:
        """Sends a control request for which the SDK has no public method."""
        assert self._client._query
        state: dict[str, Any] = await self._client._query._send_control_request({"subtype": subtype})
        return state

    async def _read_messages(self) -> None:
        async for message in self._client.receive_messages():
            await self._route_message(message)

    async def _route_message(self, message: sdk.Message) -> None:
        """Passes a turn the messages from the first that echoes its id up to its result, and drops all others."""
        pending_turn = self._pending_turn
        if pending_turn and pending_turn.id in (getattr(message, "user_message_uuids", None) or ()):
            self._active_turn = pending_turn
        if isinstance(message, sdk.ResultMessage):
            self._end_turn(message)
        elif turn := pending_turn if isinstance(message, sdk.SystemMessage) else self._active_turn:
            await turn.handle_message(message)
        if isinstance(message, sdk.AssistantMessage):
            for block in message.content:
                if isinstance(block, sdk.ToolUseBlock) and not self._turns_by_call_id[block.id].done():
                    self._turns_by_call_id[block.id].set_result(self._active_turn)

    def _end_turn(self, result: sdk.ResultMessage) -> None:
        # An error that occurs before the prompt is accepted echoes no id.
        turn = self._active_turn or (self._pending_turn if result.is_error and not result.origin else None)
        if turn:
            previous_usage = self._total_usage
            if result.model_usage:
                self._total_usage = parse_total_usage(result.model_usage)
            turn.set_result(result, self._total_usage.subtract_tokens(previous_usage))
            self._pending_turn = self._active_turn = None
            self._turns_by_call_id.clear()

    async def _save_working_directory(
        self, hook: sdk.HookInput, call_id: str | None, _: sdk.HookContext
    ) -> sdk.HookJSONOutput:
        """Saves the directory in which a call would run, which its permission request does not include."""
        if hook["cwd"] != str(self._config.workspace.root.resolve()):
            self._working_directories[call_id] = hook["cwd"]
        return {}

    async def _handle_permission_request(
        self, tool: str, arguments: dict[str, Any], context: sdk.ToolPermissionContext
    ) -> sdk.PermissionResult:
        call_id = context.tool_use_id or ""
        # The permission request arrives before the message that contains the call.
        turn = await self._turns_by_call_id[call_id]
        self._turns_by_call_id.pop(call_id, None)
        if turn is None:
            return sdk.PermissionResultDeny(message="No turn is running.", interrupt=True)
        if cwd := self._working_directories.pop(call_id, None):
            arguments = arguments | {"cwd": cwd}
        effect = command.get_tool_effect(tool, arguments, self._config)
        decision = await turn.reporter.authorize_call(call_id, tool, arguments, effect)
        if decision.verdict == "approved":
            return sdk.PermissionResultAllow()
        return sdk.PermissionResultDeny(message=format_rejection(decision))


class _ProcessTransport(sdk.Transport):
    """Carries the SDK's protocol over a `process` that Wakeline owns. `exit_error` resolves when it exits."""

    def __init__(self, process: Process, exit_error: "asyncio.Future[ExecutionFailed]") -> None:
        self._process = process
        self._exit_error = exit_error

    async def connect(self) -> None:
        """The process is running already."""

    def is_ready(self) -> bool:
        return not self._exit_error.done()

    async def write(self, data: str) -> None:
        await self._process.stdin.write(data.encode())

    async def read_messages(self) -> AsyncIterator[dict[str, Any]]:
        async for line in read_lines(self._process):
            yield json.loads(line)
        raise await self._exit_error

    async def end_input(self) -> None:
        self._process.stdin.close()

    async def close(self) -> None:
        """The context manager that started the process stops it."""
