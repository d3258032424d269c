"""Helpers that the transcript readers share to build an `ImportedTurn`."""

import re
from typing import Any

from wakeline.api_models.imports import ImportedCall, ImportedEnd, ImportedTruncatedText, ImportedTurn
from wakeline.core.payload import TruncatedText
from wakeline.core.status import CallStatus

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

# These values are hashed into stored fingerprints, so their texts must not change.
NO_ANSWER = ImportedEnd(status="failed", error_code="no_answer", text="The agent ended its turn without an answer.")
INTERRUPTED = ImportedEnd(status="canceled", error_code="canceled", text="It was interrupted before it finished.")


def build_turn_id(conversation_id: str | None, turn_id: str) -> str:
    """Returns `turn_id` if it is a UUID, and otherwise qualifies it with `conversation_id`.

    A fork copies earlier turns into a new conversation, and their UUIDs identify them as the same turns.
    """
    return turn_id if _UUID.fullmatch(turn_id) else f"{conversation_id}/{turn_id}"


def build_answer_end(text: str) -> ImportedEnd:
    return ImportedEnd(status="completed", text=text) if text.strip() else NO_ANSWER


def build_provider_error_end(message: str) -> ImportedEnd:
    return ImportedEnd(status="failed", error_code="provider_error", text=message)


def add_prompt(turn: ImportedTurn, text: str) -> None:
    """Appends `text` to the prompt, since the answer also covers messages that the user adds during the turn."""
    turn.prompt = f"{turn.prompt}\n\n{text}" if turn.prompt else text


def find_parent_call(calls: list[ImportedCall], subagent_turn: ImportedTurn) -> ImportedCall:
    """Returns the last of `calls` that started before `subagent_turn`, or else the first."""
    return next((call for call in reversed(calls) if call.started_at <= subagent_turn.started_at), calls[0])


def finish_call(
    call: ImportedCall, at: Any, status: CallStatus, result: str | TruncatedText | ImportedTruncatedText
) -> None:
    if isinstance(result, TruncatedText):
        result = ImportedTruncatedText(
            head=result.head, tail=result.tail, size=result.size, scant=result.has_short_ends
        )
    call.finished_at, call.status, call.result = at, status, result
