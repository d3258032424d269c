"""Handles the messages of plugin.js, which report what OpenCode omits from ACP."""

import asyncio
from contextlib import suppress
from typing import Any

from acp import RequestError
from pydantic_ai.exceptions import ModelConnectionError

from wakeline.agents.external.acp.driver import STOP_REASON_ERRORS, AcpDriver
from wakeline.agents.external.acp.transport import Json
from wakeline.agents.external.acp.turn import AcpTurn, parse_usage
from wakeline.agents.external.acp.updates import AcpCall
from wakeline.agents.external.failures import build_bypass_error, build_overflow_error, classify_reported_error
from wakeline.agents.external.process_output import quote_output
from wakeline.agents.external.reporter import TurnReporter
from wakeline.agents.models.conversion import repair_surrogates
from wakeline.core.errors import ExecutionBlocked, ExecutionFailed
from wakeline.core.payload import TruncatedText
from wakeline.core.records import Decision
from wakeline.core.status import CallStatus

_CALL_UPDATE_TIMEOUT_SECONDS = 2


class OpenCodeTurn(AcpTurn):
    """An ACP turn that takes its answer and usage from the plugin's step reports."""

    def __init__(self, session_id: str, reporter: TurnReporter) -> None:
        super().__init__(session_id, reporter, {})
        self._last_text = ""
        self._last_finish_reason = ""
        self.answer_before_summary = ""
        # Messages that are summaries, or that have been recorded already.
        self._ignored_message_ids: set[str] = set()
        self._answering_steps: dict[str, Json] = {}
        self._updated = asyncio.Event()
        self._approved_call_ids: set[str] = set()

    def apply_update(self, session_id: str, update: Json) -> None:
        if update.get("messageId") not in self._ignored_message_ids:
            super().apply_update(session_id, update)
        self._updated.set()

    async def authorize_call(self, session_id: str, request: Json) -> Decision:
        call_id = self.qualify_call_id(session_id, request["toolCallId"])
        # OpenCode's own request follows the plugin's, and matters only for a read outside the workspace.
        if call_id in self._approved_call_ids:
            return Decision("approved")
        # The plugin's request can arrive before the updates that carry the call and the text that precedes it.
        with suppress(TimeoutError):
            async with asyncio.timeout(_CALL_UPDATE_TIMEOUT_SECONDS):
                while call_id not in self.calls:
                    self._updated.clear()
                    await self._updated.wait()
        decision = await super().authorize_call(session_id, request)
        if decision.verdict == "approved" and request.get("kind") in ("execute", "edit", "fetch"):
            self._approved_call_ids.add(call_id)
        return decision

    def handle_summary_start(self, session_id: str, message_id: str) -> None:
        self._ignored_message_ids.add(message_id)
        if step := self._answering_steps.pop(session_id, None):
            # The answer must be recorded before the summary, and its chunks may not have arrived yet.
            self._ignored_message_ids.add(step["messageId"])
            self._messages.pop(session_id, None)
            self.reporter.record_message(repair_surrogates(step["text"]), parent=self.parents.get(session_id))
            if session_id == self.session_id and step["finish"] == "stop":
                self.answer_before_summary = self._last_text

    def handle_step(self, session_id: str, step: Json) -> None:
        is_root_session = session_id == self.session_id
        self._answering_steps[session_id] = step if step["last"] else {}
        if step["summary"]:
            self._end_message(session_id)
            self.reporter.record_message("", parent=self.parents.get(session_id))
            self.reporter.record_compaction()
        usage = parse_usage(step["usage"])
        self.reporter.record_reported_usage(usage, precedes_message=is_root_session and step["last"])
        if step["finish"] == "unknown":
            # OpenCode would retry immediately and without limit, and take the next response for the whole answer.
            message = "The response ended before its finish reason; send it again."
            self.set_failure(ExecutionFailed("provider_unavailable", message))
        if is_root_session and not step["summary"]:
            self._last_text = repair_surrogates(step["text"]) if step["last"] else ""
            self._last_finish_reason = step["finish"]

    def finish_answer(self) -> str:
        """Returns the last step's text, because the chunks also include interrupted tries under the same id."""
        super().finish_answer()
        if self._last_finish_reason == "length":
            self.set_failure(ExecutionFailed(*STOP_REASON_ERRORS["max_tokens"]))
        return self._last_text

    def get_call_result(self, call: AcpCall) -> tuple[CallStatus, str | TruncatedText]:
        """Corrects the status: OpenCode reports "completed" for any exit code, and for a call of an unknown tool."""
        self._approved_call_ids.discard(call.id)
        status, output = super().get_call_result(call)
        match call.fields:
            case {"rawOutput": {"metadata": {"wakeline": {"head": str(head), "tail": str(tail), "size": int(size)}}}}:
                output = TruncatedText(head, tail, size) if tail else head
        match call.fields:
            case {"rawOutput": {"metadata": {"exit": None}}}:
                return "canceled", output
            case {"rawOutput": {"metadata": {"exit": exit_code}}} if exit_code:
                return "failure", output + f"\nExit code {exit_code}"
            case {"title": "Invalid Tool"}:
                return "failure", output
        return status, output


class OpenCodeDriver(AcpDriver):
    """The `Driver` for OpenCode with Wakeline's plugin."""

    _turn: OpenCodeTurn | None
    _is_plugin_loaded = False
    _relocation_error = ""

    async def open(self) -> None:
        await super().open()
        if not self._is_plugin_loaded:
            raise ExecutionBlocked(
                "agent_unavailable",
                "OpenCode did not load Wakeline's plugin, so it would not ask for approvals. "
                "Update it, and run it without --pure.",
            )
        if self._relocation_error and self._config.native_thread_id:
            raise ExecutionFailed(
                "thread_resume_failed",
                "The session's directory has moved, and OpenCode's database could not be updated "
                f"({quote_output(self._relocation_error)}). Move it back, or start a new session.",
            )

    async def run_turn(self, prompt: str, reporter: TurnReporter) -> str:
        try:
            return await super().run_turn(prompt, reporter)
        except ExecutionFailed as failure:
            if not (self._turn and self._turn.answer_before_summary.strip()):
                raise
            message = "OpenCode had answered, and then could not summarize the thread."
            reporter.log_message("WARN", message, failure.message)
            reporter.retire_program()
            return self._turn.answer_before_summary

    async def _create_turn(self, reporter: TurnReporter) -> AcpTurn:
        """Also saves the thread id, because OpenCode stores a session when it creates it."""
        await self._save_thread_id(reporter)
        return OpenCodeTurn(self._session_id, reporter)

    def _format_instructions(self) -> str:
        """Returns "", because the plugin adds the instructions to the system prompt of every request."""
        return ""

    def _admit_request(self, url: str) -> bool:
        """Whether a model request to `url` may be sent. Without a budget, it may bypass the relay."""
        if not self._config.has_budget or f"{url}/".startswith(f"{self._config.model_url}/"):
            return True
        if self._turn:
            cause = "OpenCode's config has a provider whose baseURL is not {model_url}"
            self._turn.set_failure(build_bypass_error(cause))
        return False

    def _classify_error(self, error: RequestError) -> ExecutionFailed:
        match error.data:
            case {"errorName": "ContextOverflowError"}:
                return build_overflow_error()
        return super()._classify_error(error)

    async def _handle_message(self, method: str, params: Any, is_notification: bool) -> Json | None:
        turn = self._turn
        match method:
            case "_wakeline/loaded":
                self._is_plugin_loaded = True
                self._relocation_error = params.get("relocationError", "")
            case "_wakeline/subagent" if turn:
                turn.parents[params["subagent"]] = turn.qualify_call_id(params["sessionId"], params["toolCallId"])
                # OpenCode sends updates only for open sessions. In any other, a permission request would wait forever.
                session_params = {"sessionId": params["subagent"], **self._get_workspace_parameters()}
                await self._send_request("session/resume", session_params)
            case "_wakeline/request":
                return {"admitted": self._admit_request(params["url"])}
            case "_wakeline/summary" if turn:
                turn.handle_summary_start(params["sessionId"], params["messageId"])
            case "_wakeline/step" if turn:
                turn.handle_step(params["sessionId"], params)
            case "_wakeline/retry" if turn and not turn.reporter.is_closed:
                turn.reporter.log_message("WARN", "OpenCode is retrying a request.", params["message"])
            case "_wakeline/error" if turn:
                if params["sessionId"] == self._session_id:
                    profile, detail, status = self._config.profile, params["message"], params["status"]
                    turn.set_failure(classify_reported_error(profile, detail, status, ModelConnectionError))
            case _:
                return await super()._handle_message(method, params, is_notification)
        return None
