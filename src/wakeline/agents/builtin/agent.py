"""The built-in agent's loop: request a response, run its tool calls, and repeat until the model answers."""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from wakeline.agents.base import Turn
from wakeline.agents.builtin.conversation import Conversation
from wakeline.agents.models import Model, open_model
from wakeline.agents.models.demo import DemoModel
from wakeline.agents.permissions import authorize_call
from wakeline.config import Profile
from wakeline.core.context import AgentContext, EventSink
from wakeline.core.errors import ExecutionFailed
from wakeline.core.events import AgentReady, LogMessage, ToolCalled, ToolFinished
from wakeline.core.limits import MAX_JSON_DEPTH, exceeds_json_depth
from wakeline.core.messages import ToolCall, ToolMessage, UserMessage
from wakeline.core.payload import Payload, TruncatedText
from wakeline.core.side_effects import SideEffectGuard
from wakeline.core.status import CallStatus
from wakeline.core.time import Stopwatch
from wakeline.core.tool_filter import UNMATCHED_PATTERNS_WARNING, ToolFilter
from wakeline.core.turn_progress import get_effect_key, get_response_key, get_result_key
from wakeline.redaction.truncation import truncate_text
from wakeline.tools.base import Tool, format_rejection
from wakeline.tools.interruption import record_interruption
from wakeline.tools.toolkit import Toolkit

log = logging.getLogger(__name__)

_TOOL_INSTRUCTIONS = """\
You work in a directory, through the tools that you are given. Paths are relative to it. Look before you change \
anything, and check your work. A person may reject a call: do not try the same thing another way."""
_RECORD_INSTRUCTIONS = "Wakeline adds an <execution_record> to each of your earlier answers; never write one yourself."
_TRACE_INSTRUCTIONS = "get_execution_trace gives the calls and results behind it."

# The number of tools that a request may have, by provider. The default is the limit of OpenAI's protocol.
_TOOL_LIMITS = {"anthropic": None, "google": 512}
_DEFAULT_TOOL_LIMIT = 128
_MAX_MCP_INSTRUCTIONS_CHARS = 8_000
_MAX_RESULT_CHARS = 64_000
_MAX_CONCURRENT_CALLS = 16
_UNKNOWN_OUTCOME = (
    "Outcome unknown: the server stopped while this call was running, so it may or may not have taken effect. "
    "It was not repeated. Check before you run it again."
)

_HINT_REPETITIONS = 3
_MAX_REPETITIONS = 6
_REPETITION_HINT = (
    "\n\n[Wakeline: you have repeated the same calls and received the same results. "
    "Use these results, try something else, or answer. If you keep repeating them, the turn fails.]"
)
_MAX_CYCLE_STEPS = 3


class BuiltinAgent:
    """Runs turns in the server process, with one `Model` for each profile."""

    def __init__(self, toolkit: Toolkit) -> None:
        self._toolkit = toolkit
        self._models: dict[Profile, Model] = {}
        self._model_lock = asyncio.Lock()

    async def prepare(self, profile: Profile) -> None:
        if profile not in self._models and profile.protocol != "demo":
            async with self._model_lock:
                if profile not in self._models:
                    self._models[profile] = await open_model(profile)

    async def run(self, turn: Turn, context: AgentContext) -> str:
        profile = turn.profile
        model = DemoModel(turn.thread.home.parent) if profile.protocol == "demo" else self._models[profile]
        toolset = await _load_toolset(self._toolkit, turn, context)
        history = await turn.memory.load_history(profile.history_chars, profile.replay_turns)
        conversation = Conversation(turn, context, model, _build_instructions(turn, toolset), toolset.tools, history)
        runner = _ToolCallRunner(turn, context, toolset.tools)
        repetitions = _RepetitionDetector()
        is_sandboxed = await self._toolkit.is_sandboxed(turn.workspace)
        context.emit(AgentReady("builtin", profile.provider, profile.model_name, is_sandboxed))

        for iteration in range(1, profile.max_iterations + 1):
            async with context.enter_step():
                message = saved_message = conversation.load_response(iteration)
                if message is None:
                    message = await conversation.request_response(iteration)
                    message = replace(message, calls=runner.record_calls(iteration, message.calls))
                    context.save_checkpoint(get_response_key(iteration), message)
            if message.calls:
                results = await runner.run_calls(iteration, message.calls)
                repetition_count = repetitions.add_step(message.calls, results)
                # A saved step never fails the turn, so that a retry can send a new request.
                if repetition_count >= _MAX_REPETITIONS and not saved_message:
                    names = ", ".join(dict.fromkeys(call.name for call in message.calls))
                    raise ExecutionFailed(
                        "loop_detected",
                        f"The model repeated the same calls ({names}) with the same results {repetition_count} times; "
                        "reword the prompt, or use a more capable model.",
                    )
                if repetition_count >= _HINT_REPETITIONS:
                    results[-1] = replace(results[-1], content=results[-1].content + _REPETITION_HINT)
                conversation.add_step([message, *results])
            elif not message.text.strip():
                # The response is only commentary, so the answer is still to come.
                conversation.add_step([message])
            elif correction := turn.validate_answer and await turn.validate_answer(message.text):
                conversation.add_step([message, UserMessage(correction)])
            else:
                return message.text
        raise ExecutionFailed(
            "max_iterations",
            f"The model did not answer within max_iterations={profile.max_iterations} steps; raise it.",
        )

    async def close(self) -> None:
        for model in self._models.values():
            await model.close()


@dataclass(frozen=True, slots=True)
class _Toolset:
    """The tools offered in one turn, and the `instructions` that their MCP servers add to the system prompt."""

    tools: dict[str, Tool]
    instructions: str


async def _load_toolset(toolkit: Toolkit, turn: Turn, events: EventSink) -> _Toolset:
    """Returns the allowed tools that the provider accepts, and emits a warning that names each one that it does not.

    Raises `ExecutionBlocked` if the workspace is missing or an MCP server cannot start.
    """
    profile = turn.profile
    tool_filter = ToolFilter(profile.tools, turn.node_tools)
    local_tools = [*toolkit.create_builtin_tools(turn.workspace), toolkit.create_trace_tool(turn.memory)]
    if tool_filter.allows_nothing:
        return _Toolset({}, "")
    mcp_tools = await toolkit.load_mcp_tools(turn.workspace, profile.mcp, {tool.spec.name for tool in local_tools})

    tools = {tool.spec.name: tool for tool in local_tools if tool_filter.allows(tool.spec.name)}
    allowed_names = set(tools)
    limit = _TOOL_LIMITS.get(profile.provider, _DEFAULT_TOOL_LIMIT)
    instructions: dict[str, str] = {}
    unsupported, over_limit = [], []
    for tool in mcp_tools:
        if not tool_filter.allows(tool.spec.name, tool.qualified_name):
            continue
        allowed_names |= {tool.spec.name, tool.qualified_name}
        if tool.schema_error:
            unsupported.append(f"{tool.qualified_name}: {tool.schema_error}")
        elif len(tools) == limit:
            over_limit.append(tool.qualified_name)
        else:
            tools[tool.spec.name] = tool
            instructions[tool.server] = tool.server_instructions

    _emit_warning(events, UNMATCHED_PATTERNS_WARNING, tool_filter.find_unmatched_patterns(allowed_names))
    _emit_warning(events, "MCP tools with unsupported schemas are not offered to the model", unsupported)
    message = f"MCP tools beyond the limit of {limit} are not offered; set `tools` to select fewer"
    _emit_warning(events, message, over_limit)
    sections = (
        f"Instructions of the MCP server {server}:\n{truncate_text(text, _MAX_MCP_INSTRUCTIONS_CHARS)}"
        for server, text in instructions.items()
        if text
    )
    return _Toolset(tools, "\n\n".join(sections))


def _emit_warning(events: EventSink, message: str, lines: list[str]) -> None:
    if lines:
        events.emit(LogMessage("WARN", message, Payload("\n".join(lines))))


def _build_instructions(turn: Turn, toolset: _Toolset) -> str:
    answer_format = "as the prompt specifies" if turn.validate_answer else "in Markdown"
    lines = [
        _TOOL_INSTRUCTIONS if toolset.tools else "",
        _RECORD_INSTRUCTIONS,
        _TRACE_INSTRUCTIONS if "get_execution_trace" in toolset.tools else "",
        f"When you are done, answer {answer_format}, and make no further call.",
    ]
    sections = ["\n".join(filter(None, lines)), toolset.instructions, turn.profile.instructions]
    return "\n\n".join(filter(None, sections))


class _ToolCallRunner:
    """Runs one turn's tool calls. Each call gets exactly one result, and no side effect runs twice."""

    def __init__(self, turn: Turn, context: AgentContext, tools: Mapping[str, Tool]) -> None:
        self._turn = turn
        self._context = context
        self._tools = tools
        self._used_ids: set[str] = set()
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)

    def record_calls(self, iteration: int, calls: Sequence[ToolCall]) -> tuple[ToolCall, ...]:
        """Emits an event for each of `calls`, and returns them with ids that are unique in the turn.

        The event keeps an id that the model repeated, so that the archive shows the ambiguity.
        """
        unique_calls = []
        for key, call in _assign_call_keys(iteration, calls):
            unique_id = call.id if call.id and call.id not in self._used_ids else f"call_{secrets.token_hex(12)}"
            self._used_ids.add(unique_id)
            try:
                arguments: Any = _parse_arguments(call.arguments)
            except ValueError:
                arguments = call.arguments
            self._context.emit(ToolCalled(key, iteration, call.id or unique_id, call.name, Payload(arguments)))
            unique_calls.append(replace(call, id=unique_id))
        return tuple(unique_calls)

    async def run_calls(self, iteration: int, calls: Sequence[ToolCall]) -> list[ToolMessage]:
        """Runs `calls` in order and returns their results. Only consecutive read-only calls run concurrently."""
        # Calls that were loaded from a checkpoint have not been through `record_calls`.
        self._used_ids.update(call.id for call in calls)
        results: list[ToolMessage] = []
        keyed_calls = _assign_call_keys(iteration, calls)
        for has_side_effect, group in groupby(keyed_calls, lambda pair: self._has_side_effect(pair[1])):
            if has_side_effect or len(calls) == 1:
                results += [await self._load_or_run_call(key, call) for key, call in group]
            else:
                async with asyncio.TaskGroup() as task_group:
                    tasks = [task_group.create_task(self._load_or_run_call(key, call)) for key, call in group]
                results += [task.result() for task in tasks]
        return results

    def _has_side_effect(self, call: ToolCall) -> bool:
        return call.name in self._tools and self._tools[call.name].effect != "read"

    async def _load_or_run_call(self, key: str, call: ToolCall) -> ToolMessage:
        if saved_result := self._context.load_checkpoint(get_result_key(key), ToolMessage):
            return saved_result
        status, content, duration_ms = await self._run_call(key, call)
        message = ToolMessage(call.id, call.name, truncate_text(content, _MAX_RESULT_CHARS), failed=status != "success")
        self._context.emit(ToolFinished(key, call.name, status, duration_ms, Payload(content)))
        self._context.save_checkpoint(get_result_key(key), message)
        if self._has_side_effect(call):
            # Until this is durable, a crash would turn a known outcome into an unknown one.
            await self._context.commit()
        return message

    async def _run_call(self, key: str, call: ToolCall) -> tuple[CallStatus, str | TruncatedText, int]:
        """Returns the call's status, its output and its duration in milliseconds."""
        context, guard = self._context, SideEffectGuard(self._context, get_effect_key(key))
        if guard.was_started:
            return "unknown", _UNKNOWN_OUTCOME, 0
        if (tool := self._tools.get(call.name)) is None:
            return "failure", f"There is no such tool. The tools are {', '.join(self._tools) or 'disabled'}.", 0
        try:
            arguments = _parse_arguments(call.arguments)
        except ValueError as error:
            return "failure", f"Bad arguments: {error}.", 0

        decision = await authorize_call(self._turn, context, key, call.name, arguments, tool.effect)
        if decision.verdict == "rejected":
            return "rejected", format_rejection(decision), 0

        async with self._semaphore, context.enter_step():
            if tool.effect != "read":
                await guard.commit_start()
            stopwatch = Stopwatch()
            try:
                with record_interruption(context, key):
                    result = await tool.run(arguments)
            except Exception as error:
                log.exception("Tool %s raised an unexpected exception", call.name)
                output = f"Tool {call.name} raised {type(error).__name__}; see the server log."
                return "failure", output, stopwatch.elapsed_ms
        return "failure" if result.failed else "success", result.content, stopwatch.elapsed_ms


def _assign_call_keys(iteration: int, calls: Sequence[ToolCall]) -> list[tuple[str, ToolCall]]:
    """Pairs each call with the key that identifies it in the turn's events and checkpoints."""
    return [(f"{iteration}.{number}", call) for number, call in enumerate(calls, start=1)]


def _parse_arguments(text: str) -> dict[str, Any]:
    try:
        arguments = msgspec.json.decode(text or "{}", type=dict[str, Any])
        if not exceeds_json_depth(arguments):
            return arguments
    except RecursionError:
        pass
    except msgspec.DecodeError as error:
        raise ValueError(f"they must be one JSON object ({error})") from None
    raise ValueError(f"they are nested more than {MAX_JSON_DEPTH} deep")


class _RepetitionDetector:
    """Detects a model that repeats the same calls and gets the same results."""

    def __init__(self) -> None:
        self._recent_hashes: deque[int] = deque(maxlen=_MAX_CYCLE_STEPS)
        # For each cycle length, the number of consecutive steps that equal the step one cycle earlier.
        self._match_counts = dict.fromkeys(range(1, _MAX_CYCLE_STEPS + 1), 0)

    def add_step(self, calls: Sequence[ToolCall], results: Sequence[ToolMessage]) -> int:
        """Returns how many times in a row the step, or a short cycle that ends with it, has occurred."""
        pairs = zip(calls, results, strict=True)
        step_hash = hash(tuple((call.name, "".join(call.arguments.split()), result.content) for call, result in pairs))
        for length, count in self._match_counts.items():
            is_match = length <= len(self._recent_hashes) and self._recent_hashes[-length] == step_hash
            self._match_counts[length] = count + 1 if is_match else 0
        self._recent_hashes.append(step_hash)
        return 1 + max(count // length for length, count in self._match_counts.items())
