"""Runs turns on one of Codex's threads."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic_ai import exceptions as ai

from wakeline.agents.external.codex.connection import Connection, Message, RpcError
from wakeline.agents.external.codex.installation import build_turn_settings
from wakeline.agents.external.codex.turn import CodexTurn
from wakeline.agents.external.driver import LaunchConfig
from wakeline.agents.external.failures import ProviderErrorType, build_overflow_error, classify_reported_error
from wakeline.agents.external.reporter import TurnReporter
from wakeline.agents.models.failures import classify_provider_error
from wakeline.config import Profile
from wakeline.core.errors import ExecutionFailed

_APPROVAL_METHODS = ("item/commandExecution/requestApproval", "item/fileChange/requestApproval")
_TRANSCRIPT_TIMEOUT_SECONDS = 5
_STOP_TIMEOUT_SECONDS = 1
_ERROR_TYPES: dict[str, ProviderErrorType] = {
    "usageLimitExceeded": ai.ModelQuotaExceededError,
    "apiKeySpendLimitExceeded": ai.ModelQuotaExceededError,
    "projectSpendLimitExceeded": ai.ModelQuotaExceededError,
    "organizationSpendLimitExceeded": ai.ModelQuotaExceededError,
    "gatewaySpendLimitExceeded": ai.ModelQuotaExceededError,
    "sessionBudgetExceeded": ai.ModelQuotaExceededError,
    "unauthorized": ai.ModelAuthenticationError,
    "modelNotFound": ai.ModelNotFoundError,
    "rateLimitExceeded": ai.ModelRateLimitError,
    "internalServerError": ai.ModelServerError,
    "serverOverloaded": ai.ModelUnavailableError,
    "flexUnavailable": ai.ModelUnavailableError,
    "policyCapacityUnavailable": ai.ModelUnavailableError,
}
_POLICY_REFUSALS = ("cyberPolicy", "bioPolicy", "misalignmentPolicyViolation", "inferenceHookDenied")


async def inject_developer_message(connection: Connection, thread_id: str, text: str) -> None:
    """Appends `text` to the thread, for the model's next request."""
    item = {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": text}]}
    await connection.send_request("thread/inject_items", threadId=thread_id, items=[item])


class CodexDriver:
    """The `Driver` for Codex, which cannot resume a new thread until it has written the file `transcript`."""

    def __init__(
        self, connection: Connection, config: LaunchConfig, thread_id: str, transcript: Path, model: str
    ) -> None:
        self.model = model
        self._connection = connection
        self._profile = config.profile
        self._settings = build_turn_settings(network=not config.is_offline)
        self._thread_id = thread_id
        self._pending_transcript = None if config.native_thread_id else transcript
        self._turn: CodexTurn | None = None
        self._token_totals: dict[str, Message] = {}
        self._request_tasks: set[asyncio.Task[None]] = set()

    async def run_turn(self, prompt: str, reporter: TurnReporter) -> str:
        params = {"threadId": self._thread_id, "input": [{"type": "text", "text": prompt}], **self._settings}
        reply = await self._connection.send_request("turn/start", **params)
        turn = self._turn = CodexTurn(self._thread_id, reply["turn"]["id"], reporter)
        if self._pending_transcript:
            await self._process_messages(turn, lambda: turn.is_prompt_echoed or bool(turn.completion))
            await self._save_thread_id(self._pending_transcript, reporter)
        await self._process_messages(turn, lambda: bool(turn.completion))
        await self._stop_unfinished_work(turn)
        if turn.completion["status"] != "completed":
            raise _classify_turn_error(turn.completion["error"], self._profile)
        if not turn.answer.strip():
            raise ExecutionFailed("no_answer", "Codex ended its turn without an answer; see the trace, and ask again.")
        return turn.answer

    async def interrupt(self) -> None:
        if (turn := self._turn) and not turn.completion:
            await self._connection.send_request("turn/interrupt", threadId=self._thread_id, turnId=turn.id)
            await self._process_messages(turn, lambda: bool(turn.completion))

    async def _process_messages(self, turn: CodexTurn, is_done: Callable[[], bool]) -> None:
        while not is_done():
            message = await self._connection.receive_message()
            method, params = message["method"], message.get("params", {})
            if "id" in message:
                task = asyncio.create_task(self._answer_request(turn, message))
                self._request_tasks.add(task)
                task.add_done_callback(self._request_tasks.discard)
            elif method == "model/rerouted" and params["turnId"] == turn.id:
                await turn.record_reroute(params)
            elif method != "thread/tokenUsage/updated" or self._is_new_usage(params):
                turn.handle_notification(method, params)

    async def _answer_request(self, turn: CodexTurn, request: Message) -> None:
        if request["method"] not in _APPROVAL_METHODS:
            error = {"code": -32601, "message": f"Wakeline does not support {request['method']}."}
            await self._connection.send_message(id=request["id"], error=error)
            return
        decision = await turn.authorize_call(params := request["params"])
        if decision.verdict != "approved" and decision.reason:
            # The reply has no field for a reason, so it is appended to the thread for the next model request.
            text = f"The call {params['itemId']} was rejected, and did not run. The reason given: {decision.reason}"
            with suppress(ExecutionFailed):
                await inject_developer_message(self._connection, params["threadId"], text)
        result = {"decision": "accept" if decision.verdict == "approved" else "decline"}
        await self._connection.send_message(id=request["id"], result=result)

    def _is_new_usage(self, params: Message) -> bool:
        """Whether the token totals changed. Codex repeats the last usage, as after a resume or a failed request."""
        total: Message = params["tokenUsage"]["total"]
        previous_total = self._token_totals.get(params["threadId"])
        self._token_totals[params["threadId"]] = total
        return total != previous_total

    async def _save_thread_id(self, transcript: Path, reporter: TurnReporter) -> None:
        """Polls until `transcript` is written, which happens just after the prompt's echo and has no notification."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_TRANSCRIPT_TIMEOUT_SECONDS):
                while not (transcript.exists() and transcript.stat().st_size):
                    await asyncio.sleep(0.005)
        await reporter.save_thread_id(self._thread_id)
        self._pending_transcript = None

    async def _stop_unfinished_work(self, turn: CodexTurn) -> None:
        """Stops the commands and subagents that outlive `turn`, which would otherwise act during the next turn."""
        if not turn.active_subagents:
            # Codex reports a command's output only if it stops the command itself.
            with suppress(TimeoutError, RpcError):
                async with asyncio.timeout(_STOP_TIMEOUT_SECONDS):
                    for thread_id in turn.list_threads_with_open_calls():
                        await self._connection.send_request("thread/backgroundTerminals/clean", threadId=thread_id)
                    await self._process_messages(turn, lambda: not turn.list_threads_with_open_calls())
        if turn.active_subagents or turn.list_threads_with_open_calls():
            await self._connection.stop_processes()
            turn.cancel_open_calls()


def _classify_turn_error(error: Message | None, profile: Profile) -> ExecutionFailed:
    if error is None:
        return ExecutionFailed("no_answer", "Codex aborted its turn; see the trace, and ask again.")
    detail, kind, status = error["message"], error["codexErrorInfo"], None
    if isinstance(kind, dict):
        [(kind, details)] = kind.items()
        status = details.get("httpStatusCode")

    if kind == "contextWindowExceeded":
        return build_overflow_error()
    if detail.endswith("reason: max_output_tokens"):
        return ExecutionFailed("output_truncated", "The response reached its length limit; ask for less.")
    if kind in _POLICY_REFUSALS or detail.endswith("reason: content_filter"):
        return classify_provider_error(ai.ContentFilterError(detail), profile)
    if kind in _ERROR_TYPES:
        return classify_reported_error(profile, detail, None, _ERROR_TYPES[kind])
    default_type = ai.ModelConnectionError if detail.startswith("stream disconnected") else ai.ModelAPIError
    return classify_reported_error(profile, detail, status, default_type)
