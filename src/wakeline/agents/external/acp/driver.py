"""The client side of the Agent Client Protocol, for one process with one session and one turn at a time."""

import asyncio
import contextlib
import re
from importlib.metadata import version
from typing import Any

from acp import PROTOCOL_VERSION, RequestError
from acp.connection import Connection

from wakeline.agents.external.acp.transport import AcpTransport, Json, build_protocol_error, to_text
from wakeline.agents.external.acp.turn import AcpTurn, UpdateSubject
from wakeline.agents.external.acp.updates import Subagent
from wakeline.agents.external.driver import LaunchConfig
from wakeline.agents.external.instructions import InstructionsMarker
from wakeline.agents.external.process_output import quote_output
from wakeline.agents.external.reporter import TURN_ENDED, TurnReporter
from wakeline.core.errors import ExecutionBlocked, ExecutionFailed
from wakeline.core.records import Decision
from wakeline.tools.sandbox.process import Process

_AUTH_REQUIRED = RequestError.auth_required().code
_AUTH_TIMEOUT_SECONDS = 20
# The time that a program which cannot be restarted gets to send a turn's remaining text, before the next prompt.
_LATE_TEXT_GRACE_SECONDS = 0.5
# Agents read a leading slash as a command, which may drop the message or run part of it without approval.
_SLASH_COMMAND = re.compile(r"[\s\ufeff]*/")
_WORD_JOINER = "\u2060"
STOP_REASON_ERRORS = {
    "max_tokens": ("output_truncated", "The response reached its length limit; ask for a shorter response."),
    "max_turn_requests": ("max_iterations", "The agent reached its own limit of model requests; split the task."),
    "refusal": ("content_filtered", "The model refused to continue; reword the request."),
}
_NO_ANSWER = ("no_answer", "The agent ended its turn with no answer; see the trace, and ask again.")
_KEY_AUTH_METHOD = re.compile(r"key|token|env", re.IGNORECASE)


class AcpDriver:
    """The `Driver` for any ACP agent."""

    def __init__(self, config: LaunchConfig, process: Process) -> None:
        self.model: str | None = None
        self._config = config
        self._transport = AcpTransport(process)
        self._connection = Connection(self._handle_message, self._transport)
        self._session_id = config.native_thread_id or ""
        self._turn: AcpTurn | None = None
        self._previous_turn: AcpTurn | None = None
        self._older_subjects: set[UpdateSubject] = set()
        self._prompt_task: asyncio.Task[Json] | None = None
        self._is_thread_stored = config.native_thread_id is not None
        self._capabilities: Any = None
        self._auth_methods: list[str] = []
        self._subagents: dict[str, Subagent] = {}
        self._marker = InstructionsMarker(config.home, config.profile.instructions)
        self._has_output = False
        self._is_cancel_sent = False
        # Chunks with no `messageId` at the start of a turn, from an agent that gave the previous turn's an id.
        self._unattributed_chunks: list[Json] = []

    async def open(self) -> None:
        params = {
            "protocolVersion": PROTOCOL_VERSION,
            "clientInfo": {"name": "wakeline", "version": version("wakeline")},
            # No file or terminal capability: the agent uses its own tools, which the sandbox confines.
            "clientCapabilities": {"subagents": {}, "session": {"tokenUsage": {}, "compaction": {}, "notices": {}}},
        }
        agent = await self._send_request("initialize", params)
        if agent.get("protocolVersion") != PROTOCOL_VERSION:
            message = f"The agent does not support ACP version {PROTOCOL_VERSION}; update it."
            raise ExecutionBlocked("agent_unavailable", message)
        self._capabilities = agent.get("agentCapabilities")
        self._auth_methods = _select_auth_methods(agent.get("authMethods"))
        if self._session_id:
            reply = await self._resume_session()
        else:
            reply = await self._send_request("session/new", self._get_session_parameters())
            if not (isinstance(session_id := reply.get("sessionId"), str) and session_id):
                raise build_protocol_error("Its reply to session/new has no sessionId", reply)
            self._session_id = session_id
        try:
            await self._choose_model(reply.get("configOptions") or [])
        except (AttributeError, LookupError, TypeError):
            raise build_protocol_error("Its configOptions are malformed", reply["configOptions"]) from None

    async def aclose(self) -> None:
        await self._connection.close()
        if self._prompt_task:
            await asyncio.gather(self._prompt_task, return_exceptions=True)

    async def run_turn(self, prompt: str, reporter: TurnReporter) -> str:
        texts = [self._format_instructions(), prompt]
        if self._turn and self._turn.has_text_without_id:
            await asyncio.sleep(_LATE_TEXT_GRACE_SECONDS)
        if self._previous_turn:
            self._older_subjects |= self._previous_turn.list_subjects()
        self._previous_turn, self._turn = self._turn, (turn := await self._create_turn(reporter))
        self._has_output = False
        escaped_texts = (_WORD_JOINER + text if _SLASH_COMMAND.match(text) else text for text in texts if text)
        blocks = [{"type": "text", "text": text} for text in escaped_texts]
        params = {"sessionId": self._session_id, "prompt": blocks}
        self._prompt_task = asyncio.create_task(self._send_request("session/prompt", params))
        futures: list[asyncio.Future[Any]] = [self._prompt_task, turn.failure]
        try:
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._attribute_chunks(turn)
            turn.flush_trailing_call()
        if turn.has_text_without_id and _get_resume_method(self._capabilities):
            # Only a new process guarantees that none of this turn's text reaches the next.
            reporter.retire_program()
        if self._prompt_task.done() and not self._prompt_task.exception():
            turn.abandon_open_calls()
        answer = turn.finish_answer()
        if turn.failure.done():
            raise turn.failure.result()
        stop_reason = str(self._prompt_task.result().get("stopReason"))
        await self._save_thread_id(reporter)
        if not self._marker.is_current():
            self._marker.save()
        if stop_reason != "end_turn" or not answer.strip():
            raise ExecutionFailed(*STOP_REASON_ERRORS.get(stop_reason, _NO_ANSWER))
        return answer

    async def interrupt(self) -> None:
        if self._prompt_task and not self._prompt_task.done():
            assert self._turn
            await self._send_cancel()
            try:
                await asyncio.wait([self._prompt_task])
            finally:
                self._turn.flush_trailing_call()

    async def _send_cancel(self) -> None:
        if not self._is_cancel_sent and self._prompt_task and not self._prompt_task.done():
            self._is_cancel_sent = True
            await self._connection.send_notification("session/cancel", {"sessionId": self._session_id})

    async def _create_turn(self, reporter: TurnReporter) -> AcpTurn:
        return AcpTurn(self._session_id, reporter, self._subagents)

    def _format_instructions(self) -> str:
        """Returns the text that precedes the next prompt, or "" if the agent has the profile's instructions."""
        if self._is_thread_stored:
            # An agent may keep a thread's first `systemPrompt` until it compacts the thread.
            return self._marker.format_update()
        return "" if _supports_system_prompt(self._capabilities) else self._config.profile.instructions

    def _get_session_parameters(self) -> Json:
        if (instructions := self._config.profile.instructions) and _supports_system_prompt(self._capabilities):
            content = [{"type": "text", "text": instructions}]
            return self._get_workspace_parameters() | {"systemPrompt": {"mode": "append", "content": content}}
        return self._get_workspace_parameters()

    async def _save_thread_id(self, reporter: TurnReporter) -> None:
        if not self._is_thread_stored:
            await reporter.save_thread_id(self._session_id)
            self._is_thread_stored = True

    def _get_workspace_parameters(self) -> Json:
        return {"cwd": str(self._config.workspace.root.resolve()), "mcpServers": []}

    async def _resume_session(self) -> Json:
        """Reopens the stored session. The history that `session/load` replays is dropped, since no turn has begun."""
        if not (method := _get_resume_method(self._capabilities)):
            message = "This agent cannot resume a thread once it has stopped. Start a new session."
            raise ExecutionFailed("thread_resume_failed", message)
        try:
            return await self._send_request(method, {"sessionId": self._session_id, **self._get_session_parameters()})
        except ExecutionFailed as failure:
            if failure.code != "provider_error":
                raise
            message = f"The thread cannot be resumed. Start a new session. {failure.message}"
            raise ExecutionFailed("thread_resume_failed", message) from None

    async def _choose_model(self, options: list[Json]) -> None:
        """Selects the profile's model among `options`. The events name that model, so no other may be used."""
        model = self._config.profile.model
        option = next((option for option in options if option.get("category") == "model"), None)
        if not option:
            return
        if not model:
            self.model = to_text(option["currentValue"])
            return
        offered_models = [choice["value"] for group in option["options"] for choice in group.get("options", [group])]
        candidates = (option["currentValue"], *offered_models)
        selected_model = next((name for name in candidates if model in (name, name.partition("/")[2])), None)
        if selected_model is None:
            choices = quote_output(", ".join(offered_models))
            raise ExecutionBlocked("model_not_found", f"The agent has no model {model}; set model to one of {choices}.")
        if selected_model != option["currentValue"]:
            params = {"sessionId": self._session_id, "configId": option["id"], "value": selected_model}
            await self._send_request("session/set_config_option", params)

    async def _send_request(self, method: str, params: Json) -> Json:
        try:
            result = await self._connection.send_request(method, params) or {}
        except ConnectionError:
            raise await self._transport.wait_for_close_error() from None
        except RequestError as error:
            # A prompt that has had any effect must not be sent twice.
            if error.code == _AUTH_REQUIRED and not self._has_output and await self._authenticate():
                return await self._send_request(method, params)
            raise self._classify_error(error) from None
        if not isinstance(result, dict):
            raise build_protocol_error(f"Its reply to {method} is not an object", result)
        return result

    async def _authenticate(self) -> bool:
        """Tries the remaining methods, each at most once per process, until one succeeds."""
        while self._auth_methods:
            request = self._connection.send_request("authenticate", {"methodId": self._auth_methods.pop(0)})
            with contextlib.suppress(RequestError, ConnectionError, TimeoutError):
                await asyncio.wait_for(request, _AUTH_TIMEOUT_SECONDS)
                return True
        return False

    def _classify_error(self, error: RequestError) -> ExecutionFailed:
        detail = quote_output(f"{error} {to_text(error.data or '')}")
        if error.code == _AUTH_REQUIRED:
            message = f"The agent requires a credential; check api_key_env and env. {detail}"
            return ExecutionBlocked("credential_rejected", message)
        return ExecutionFailed("provider_error", f"The agent reported an error. {detail}")

    async def _handle_message(self, method: str, params: Any, is_notification: bool) -> Json | None:
        match method, params:
            case "session/update", {"sessionId": str(session_id), "update": dict(update)}:
                if turn := self._find_turn_for_update(session_id, update):
                    await self._apply_update(turn, session_id, update)
            case "session/request_permission", {"sessionId": str(session_id), "toolCall": dict(call)}:
                return await self._answer_permission_request(session_id, call, params["options"])
            case _ if not is_notification:
                raise RequestError.method_not_found(method)
        return None

    async def _apply_update(self, turn: AcpTurn, session_id: str, update: Json) -> None:
        is_text = update.get("sessionUpdate") == "agent_message_chunk"
        is_output = is_text or "toolCallId" in update
        if is_output and turn is self._turn and not self._has_output:
            previous_turn = self._previous_turn
            expects_id = previous_turn and previous_turn.message_ids and not previous_turn.has_text_without_id
            if is_text and expects_id and session_id == self._session_id and not update.get("messageId"):
                self._unattributed_chunks.append(update)
                return
            self._has_output = True
            self._attribute_chunks(previous_turn if is_text and previous_turn else turn)
        turn.apply_update(session_id, update)
        # An agent may store nothing of a session before its model has answered.
        if is_output:
            await self._save_thread_id(turn.reporter)

    def _attribute_chunks(self, turn: AcpTurn) -> None:
        chunks, self._unattributed_chunks = self._unattributed_chunks, []
        for chunk in chunks:
            turn.apply_update(self._session_id, chunk)

    async def _answer_permission_request(self, session_id: str, call: Json, options: list[Json]) -> Json:
        """Selects an "always" option only if there is no other, since the agent then stops asking."""
        option_ids = {option["kind"]: option["optionId"] for option in reversed(options)}
        decision = Decision("rejected")
        if turn := self._find_turn_for_permission(session_id, call):
            self._has_output = True
            self._attribute_chunks(turn)
            if "allow_always" in option_ids and "allow_once" not in option_ids:
                message = "The agent offers only a standing approval, which also covers similar calls."
                turn.reporter.log_message("WARN", message)
            decision = await turn.authorize_call(session_id, call)
        if decision is TURN_ENDED:
            await self._send_cancel()
            return {"outcome": {"outcome": "cancelled"}, "_meta": {"reason": decision.reason}}
        action = "allow" if decision.verdict == "approved" else "reject"
        option_id = option_ids.get(f"{action}_once")
        if option_id is None and turn and (option_id := option_ids.get(f"{action}_always")) is not None:
            # Retiring the process limits the standing approval to this turn.
            turn.reporter.retire_program()
        outcome = {"outcome": "cancelled"} if option_id is None else {"outcome": "selected", "optionId": option_id}
        return {"outcome": outcome, "_meta": {"reason": decision.reason}}

    def _find_turn_for_update(self, session_id: str, update: Json) -> AcpTurn | None:
        """Attributes `update` by the call or message that it continues, because the protocol has no turn ids."""
        previous, current = self._previous_turn, self._turn
        subject = current.get_subject(session_id, update) if current else None
        if previous and current and subject and not current.has_subject(subject):
            if previous.has_subject(subject):
                return previous
            if subject in self._older_subjects:
                return None
        return current

    def _find_turn_for_permission(self, session_id: str, call: Json) -> AcpTurn | None:
        """Returns the current turn, or None if `call` is one that the previous turn left open."""
        if self._previous_turn and self._turn:
            call_id = self._turn.qualify_call_id(session_id, call["toolCallId"])
            if call_id in self._previous_turn.abandoned_call_ids and call_id not in self._turn.calls:
                return None
        return self._turn


def _get_resume_method(capabilities: Any) -> str | None:
    match capabilities:
        case {"sessionCapabilities": {"resume": dict() | True}}:
            return "session/resume"
        case {"loadSession": True}:
            return "session/load"
    return None


def _supports_system_prompt(capabilities: Any) -> bool:
    match capabilities:
        case {"sessionCapabilities": {"systemPrompt": dict()}}:
            return True
    return False


def _select_auth_methods(advertised_methods: Any) -> list[str]:
    """Returns the method ids to try. If any methods read a key, only those are tried, because no user can log in."""
    methods = [
        method
        for method in (advertised_methods if isinstance(advertised_methods, list) else ())
        # The protocol forbids passing a `terminal` method to `authenticate`.
        if isinstance(method, dict) and isinstance(method.get("id"), str) and method.get("type") != "terminal"
    ]
    key_methods = [method for method in methods if _KEY_AUTH_METHOD.search(f"{method['id']} {method.get('name')}")]
    return [method["id"] for method in key_methods or methods]
