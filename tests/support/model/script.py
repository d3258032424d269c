"""The request that a script receives, and the steps that it may respond with, independent of any protocol."""

import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# The usage that a response reports by default. The input includes the cached tokens.
INPUT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 12, 4, 5
SIGNATURE = "c2lnbmF0dXJl"


@dataclass(frozen=True)
class ModelRequest:
    """`conversation` holds ("user" | "assistant" | "tool", text) pairs, oldest first."""

    conversation: list[tuple[str, str]]
    tools: list[str]
    body: dict[str, Any] = field(repr=False)
    text: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)

    @property
    def prompt(self):
        return next((text for role, text in reversed(self.conversation) if role == "user"), "")

    @property
    def results(self):
        return self._get_texts_since_prompt("tool")

    @property
    def step(self):
        return len(self._get_texts_since_prompt("assistant"))

    def _get_texts_since_prompt(self, expected_role):
        start = max((index for index, (role, _) in enumerate(self.conversation) if role == "user"), default=0)
        return [text for role, text in self.conversation[start:] if role == expected_role]


@dataclass(frozen=True)
class ScriptedCall:
    name: str
    arguments: str
    id: Any


@dataclass(frozen=True)
class ResponseStep:
    chunks: tuple[str, ...] = ()
    calls: tuple[ScriptedCall, ...] = ()
    thought: str = ""
    pause: float = 0
    finish: Literal["stop", "length", "filter", "eof", "reset", "model_context_window_exceeded"] = "stop"
    input_tokens: int = INPUT_TOKENS
    # The parts of a `sequence`, in which None stands for the next call.
    parts: tuple[tuple[str, Any], ...] = ()

    def get_parts(self):
        """Returns ("thinking", text), ("text" | "commentary", chunks) and ("call", Call) pairs, in order."""
        calls = iter(self.calls)
        parts = self.parts or [("thinking", self.thought), ("text", self.chunks), *[("call", None)] * len(self.calls)]
        return [(kind, value or next(calls)) for kind, value in parts if value or kind == "call"]

    @property
    def is_finished(self):
        return self.finish not in ("eof", "reset")


@dataclass(frozen=True)
class ErrorStep:
    status: int
    message: str
    code: str | None
    headers: Mapping[str, str]


@dataclass(frozen=True)
class BlockedStep:
    release_event: threading.Event
    next_step: Any


@dataclass(frozen=True)
class RawResponse:
    """A response with exactly `body`, after which the connection stays open for `close_delay` seconds."""

    body: bytes
    content_type: str = "text/event-stream"
    close_delay: float = 0
    status: int = 200


Step = ResponseStep | ErrorStep | BlockedStep | RawResponse


def say(text, *, chunk=None, pause=0, finish="stop"):
    """Streams `chunk` characters at a time, `pause` seconds apart. `finish` may be "length" or "filter"."""
    size = chunk or len(text) or 1
    return ResponseStep(
        tuple(text[index : index + size] for index in range(0, len(text), size)), pause=pause, finish=finish
    )


def call(name, arguments=None, *, id=...):
    """Text `arguments` are sent unchanged. The server generates an `id` unless one is given, and None omits it."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    return ResponseStep(calls=(ScriptedCall(name, text, id),))


def calls(*steps, text="", thought=""):
    """Several calls in one response. A `thought` is signed with SIGNATURE where the protocol signs."""
    return ResponseStep(say(text).chunks, tuple(tool_call for step in steps for tool_call in step.calls), thought)


def think(text):
    return ResponseStep(thought=text)


def commentary(text):
    """A message of OpenAI's `commentary` phase. Other protocols send it as text."""
    return ResponseStep(parts=(("commentary", (text,)),))


def sequence(*steps):
    """One response with the parts of `steps` in this order. Anthropic binds each thinking block to its position."""
    parts = [(kind, None if kind == "call" else value) for step in steps for kind, value in step.get_parts()]
    return ResponseStep(calls=calls(*steps).calls, parts=tuple(parts))


def fail(status, message="scripted failure", headers=None, *, code=None):
    return ErrorStep(status, message, code, headers or {})


def end_early(text, *, reset=False):
    """The stream ends before its finish reason: as well-formed HTTP, or with `reset` by dropping the connection."""
    return say(text, finish="reset" if reset else "eof")


def block_until(release_event, next_step):
    """Delays `next_step` until `release_event` is set."""
    return BlockedStep(release_event, next_step)


def respond_in_order(*steps):
    """Answers each request with the next step, and then repeats the last. Unlike `on`, it advances on a retry."""
    remaining = list(steps)
    return lambda request: remaining.pop(0) if len(remaining) > 1 else remaining[0]


def omit_none(**fields):
    """Returns `fields` without those that are None."""
    return {name: value for name, value in fields.items() if value is not None}


def get_content_text(content):
    """Returns the text of `content`, which providers accept as a string or as a list of blocks."""
    return content if isinstance(content, str) else "".join(block.get("text", "") for block in content or ())
