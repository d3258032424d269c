"""The scripted model of `--demo`. Its answers say that it is scripted, and the tools that it calls really run."""

import asyncio
import json
import re
from pathlib import Path
from typing import Any

from wakeline.agents.models import ModelRequest, RequestObserver, SchemaSupport
from wakeline.core.errors import ExecutionFailed
from wakeline.core.events import Usage
from wakeline.core.messages import AssistantMessage, ModelResponse, ToolCall, ToolMessage, UserMessage

_DISCLAIMER = (
    "*This is the demo's scripted model. Its tools really ran. Send `run COMMAND` to try a command of your own.*"
)
_TRIAGE_PROMPT = "Which team should take this ticket?"
_TEAM_PATTERNS = {
    "billing": "charged|invoice|refund",
    "identity": "sign in|password",
    "platform": "endpoint|webhook|rate limit",
}
_SECONDS_PER_WORD = 0.01


class DemoModel:
    """Follows a fixed script. Retries and reruns on any worker share its failure markers in `state_directory`."""

    context_tokens = None
    schema_support: SchemaSupport = "none"

    def __init__(self, state_directory: Path) -> None:
        self._state_directory = state_directory

    async def generate_response(self, request: ModelRequest, observer: RequestObserver) -> ModelResponse:
        messages = request.messages
        start, prompt = max((index, item.text) for index, item in enumerate(messages) if isinstance(item, UserMessage))
        if prompt.startswith(_TRIAGE_PROMPT):
            return ModelResponse(self._triage_ticket(prompt), Usage())
        message = _choose_next_message(prompt, [item for item in messages[start:] if isinstance(item, ToolMessage)])
        for word in re.findall(r"\S*\s*", message.text)[:100]:
            observer.stream_text(word)
            await asyncio.sleep(_SECONDS_PER_WORD)
        return ModelResponse(message, Usage())

    def _triage_ticket(self, prompt: str) -> AssistantMessage:
        """Assigns a team. A few tickets fail the first time, so that the demo has failures to inspect and retry."""
        flaky_match = re.search("times out|since midnight", prompt)
        if flaky_match and not (marker_path := self._state_directory / f"demo failed {flaky_match[0]}").exists():
            self._state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            marker_path.touch()
            raise ExecutionFailed(
                "provider_unavailable", "The demo's scripted model pretends to be overloaded; try again."
            )
        teams = (team for team, pattern in _TEAM_PATTERNS.items() if re.search(pattern, prompt, re.IGNORECASE))
        return AssistantMessage(json.dumps({"team": next(teams, "product")}))

    async def close(self) -> None:
        """There is nothing to release."""


def _choose_next_message(prompt: str, results: list[ToolMessage]) -> AssistantMessage:
    if command := re.fullmatch(r"\s*run\s+(.+)", prompt, re.DOTALL | re.IGNORECASE):
        if not results:
            return _build_call("", "shell", command=command[1])
        heading = "The command did not succeed:" if results[0].failed else "The command printed:"
        return _build_answer(heading, results[0])
    match results:
        case []:
            return _build_call("I will start with what is in the directory.", "list_files")
        case [_]:
            return _build_call("", "read_file", path="README.md")
        case [_, _]:
            text = "The README describes a file of tickets. I will look for the urgent ones."
            return _build_call(text, "search_files", pattern=",urgent,")
    heading = "I could not search the tickets:" if results[-1].failed else "These tickets are urgent:"
    return _build_answer(heading, results[-1])


def _build_call(text: str, tool: str, **arguments: Any) -> AssistantMessage:
    return AssistantMessage(text, (ToolCall("", tool, json.dumps(arguments)),))


def _build_answer(heading: str, result: ToolMessage) -> AssistantMessage:
    quoted = "\n".join(f"    {line}" for line in result.content.splitlines()[:40])
    return AssistantMessage(f"{heading}\n\n{quoted}\n\n{_DISCLAIMER}")
