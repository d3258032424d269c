"""Translates Claude Code's messages for one prompt into calls of the `TurnReporter`."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Mapping
from typing import Any

import claude_agent_sdk as sdk
from pydantic_ai import exceptions as ai

from wakeline.agents.external.failures import ProviderErrorType, build_overflow_error, classify_reported_error
from wakeline.agents.external.reporter import TurnReporter
from wakeline.agents.models.failures import classify_provider_error
from wakeline.config import Profile
from wakeline.core.errors import ExecutionFailed
from wakeline.core.events import Usage
from wakeline.redaction.truncation import parse_claude_output

# Some gateways pass on OpenAI's "stop".
_FINAL_STOP_REASONS = ("end_turn", "stop_sequence", "stop")
_USAGE_KEYS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_ERROR_TYPES: dict[str | None, ProviderErrorType] = {
    "billing_error": ai.ModelQuotaExceededError,
    "authentication_failed": ai.ModelAuthenticationError,
}


class ClaudeTurn:
    """One prompt. It assembles the answer itself, because the result has only the last part of a continued answer."""

    def __init__(self, profile: Profile, reporter: TurnReporter) -> None:
        self.id = str(uuid.uuid4())
        self.reporter = reporter
        self.result: asyncio.Future[sdk.ResultMessage] = asyncio.Future()
        self.is_interrupted = False
        self._profile = profile
        self._earlier_text = ""
        self._text = ""
        self._is_truncated = False
        self._stop_reason: str | None = None
        self._error: str | None = None
        self._start_usage: dict[str, Any] = {}
        self._reported_usage = Usage()

    async def build_request(self, prompt: str) -> AsyncIterator[dict[str, Any]]:
        message = {"role": "user", "content": prompt}
        yield {"type": "user", "uuid": self.id, "message": message, "parent_tool_use_id": None}

    async def handle_message(self, message: sdk.Message) -> None:
        match message:
            case sdk.StreamEvent(parent_tool_use_id=None):
                self._handle_stream_event(message.event)
            case sdk.AssistantMessage(error=None):
                self._handle_assistant_message(message)
            case sdk.AssistantMessage(parent_tool_use_id=None):
                self._error = message.error
            case sdk.UserMessage(content=list(blocks)):
                self._handle_user_message(blocks, message.tool_use_result, message.parent_tool_use_id)
            case sdk.SystemMessage(subtype="status", data={"status": "requesting", "session_id": thread_id}):
                await self.reporter.save_thread_id(thread_id)
            case sdk.SystemMessage(subtype="api_retry"):
                self.reporter.log_message("WARN", "Claude Code is retrying a request.", message.data.get("error"))
            case sdk.SystemMessage(subtype="compact_boundary"):
                self.reporter.record_compaction()

    def set_result(self, result: sdk.ResultMessage, usage: Usage) -> None:
        """Ends the turn. `usage` is its total, which includes subagents and summaries although they stream nothing."""
        if (unreported := usage.subtract_tokens(self._reported_usage)) != Usage():
            self.reporter.record_reported_usage(unreported)
        self.result.set_result(result)

    @property
    def is_paused(self) -> bool:
        """Whether the provider expects another request, which Claude Code does not send by itself."""
        return self._stop_reason in ("pause_turn", "compaction") and not self.result.result().is_error

    def get_answer(self) -> str:
        """Returns the final answer of the ended turn, or raises `ExecutionFailed`."""
        if error := _classify_result(self.result.result(), self._error, self._profile):
            raise error
        if self._stop_reason not in _FINAL_STOP_REASONS or not self._text.strip():
            raise ExecutionFailed("no_answer", "Claude Code ended its turn without an answer; ask again.")
        return self._earlier_text + self._text

    def _handle_stream_event(self, event: dict[str, Any]) -> None:
        match event:
            case {"type": "message_start", "message": message}:
                self._text, self._is_truncated, self._start_usage = "", True, message.get("usage", {})
                self._stop_reason = None
            case {"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}}:
                self.reporter.stream_text(text)
            case {"type": "message_delta", "delta": delta}:
                self._stop_reason = delta.get("stop_reason")
                self._is_truncated = self._stop_reason in (None, "max_tokens", "model_context_window_exceeded")
                end_usage = event.get("usage", {})
                usage = _build_usage(*(end_usage.get(key) or self._start_usage.get(key) or 0 for key in _USAGE_KEYS))
                self._reported_usage += usage
                self.reporter.record_reported_usage(usage)

    def _handle_assistant_message(self, message: sdk.AssistantMessage) -> None:
        parent = message.parent_tool_use_id
        for block in message.content:
            if isinstance(block, sdk.ToolUseBlock):
                self.reporter.record_call(block.id, block.name, block.input, parent=parent)
            elif isinstance(block, sdk.TextBlock):
                self.reporter.record_message(block.text, parent=parent)
                self._text += "" if parent else block.text

    def _handle_user_message(self, blocks: list[Any], details: Any, parent: str | None) -> None:
        results = [block for block in blocks if isinstance(block, sdk.ToolResultBlock)]
        for result in results:
            output = parse_claude_output(_get_result_text(result), details)
            if result.is_error and self.is_interrupted:
                # Claude Code's own message would say that the user rejected the call.
                self.reporter.record_result(result.tool_use_id, "canceled", "The turn ended before the call did.")
            else:
                self.reporter.record_result(result.tool_use_id, "failure" if result.is_error else "success", output)
        if parent is None and results:
            self._earlier_text = self._text = ""
        elif parent is None and self._is_truncated:
            # Claude Code is prompting the model to continue its truncated response.
            self._earlier_text, self._text = self._earlier_text + self._text, ""


def _get_result_text(result: sdk.ToolResultBlock) -> str:
    if isinstance(result.content, list):
        return "\n".join(part.get("text", f"[{part['type']}]") for part in result.content)
    return result.content or ""


def _classify_result(result: sdk.ResultMessage, cause: str | None, profile: Profile) -> ExecutionFailed | None:
    """Returns the failure in `result`, or None. A provider's error arrives as the text of a "success"."""
    detail = result.result or " ".join(result.errors or ())
    if result.stop_reason == "refusal":
        return classify_provider_error(ai.ContentFilterError(detail), profile)
    if not result.is_error:
        return None
    if result.terminal_reason in ("prompt_too_long", "blocking_limit"):
        return build_overflow_error()
    if cause == "max_output_tokens":
        message = "The response kept reaching its length limit; raise max_output_tokens."
        return ExecutionFailed("output_truncated", message)
    if cause in _ERROR_TYPES:
        return classify_reported_error(profile, detail, None, _ERROR_TYPES[cause])
    if result.api_error_status or result.terminal_reason == "api_error":
        return classify_reported_error(profile, detail, result.api_error_status, ai.ModelConnectionError)
    return ExecutionFailed("no_answer", f"Claude Code ended its turn without an answer; ask again. {detail}".strip())


def parse_total_usage(usage_by_model: Mapping[str, Any]) -> Usage:
    """Returns the thread's total usage. A result's `usage` field covers only its turn, and omits subagents."""
    names = ("inputTokens", "outputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")
    return sum((_build_usage(*(counts[name] for name in names)) for counts in usage_by_model.values()), Usage())


def _build_usage(uncached: int, output: int, cache_read: int, cache_write: int) -> Usage:
    return Usage.from_reported_tokens(uncached + cache_read + cache_write, output, cache_read, cache_write)
