"""The messages of a conversation with a model. They are independent of any SDK, and are stored in checkpoints."""

from typing import Any, Literal

from msgspec import Struct

from wakeline.core.events import Usage

JsonSchema = dict[str, Any]


class ToolSpec(Struct, frozen=True):
    name: str
    description: str
    parameters: dict[str, Any]


class ToolCall(Struct, frozen=True, omit_defaults=True):
    """A call that the model requested. `arguments` is the text that it wrote, which need not be JSON.

    `provider_state` is opaque data that must be sent back with the call, such as a signature.
    """

    id: str
    name: str
    arguments: str
    provider_state: dict[str, Any] | None = None


class UserMessage(Struct, frozen=True, tag="user"):
    text: str


class ResponsePart(Struct, frozen=True, omit_defaults=True):
    """One part of a response, with the opaque state that the provider requires back, such as a signature.

    A `call` part marks the position of the message's next call. `commentary` is text that is not part of the answer.
    """

    kind: Literal["text", "commentary", "thinking", "call"]
    text: str = ""
    provider_state: dict[str, Any] | None = None


class AssistantMessage(Struct, frozen=True, tag="assistant", omit_defaults=True):
    """A model's response. `text` excludes thinking and commentary.

    `parts` is empty if the response is only plain text followed by calls; read it through `get_parts`. `input_tokens`
    is the reported size of the request. `has_changed_prefix` means that a compaction has since changed that request.
    """

    text: str
    calls: tuple[ToolCall, ...] = ()
    provider_state: dict[str, Any] | None = None
    parts: tuple[ResponsePart, ...] = ()
    input_tokens: int = 0
    has_changed_prefix: bool = False

    def get_parts(self) -> list[ResponsePart]:
        """Returns the parts in the order in which the provider sent them."""
        if self.parts:
            return list(self.parts)
        # Checkpoints of version 0.1.0 have no `parts`, and store the state under "reasoning" and "text".
        state = self.provider_state or {}
        parts = [ResponsePart("thinking", thought["text"], thought) for thought in state.get("reasoning", ())]
        if self.text:
            parts.append(ResponsePart("text", self.text, state.get("text")))
        return parts + [ResponsePart("call")] * len(self.calls)


class ToolMessage(Struct, frozen=True, tag="tool"):
    call_id: str
    name: str
    content: str
    failed: bool = False


Message = UserMessage | AssistantMessage | ToolMessage


def get_texts(message: Message) -> list[str]:
    """Returns all text of `message` that a request contains."""
    if isinstance(message, ToolMessage):
        return [message.content]
    if isinstance(message, UserMessage):
        return [message.text]
    texts = [part.text for part in message.get_parts()] if message.parts or message.provider_state else [message.text]
    for call in message.calls:
        texts += call.name, call.arguments
    return texts


class ModelResponse(Struct, frozen=True):
    """A response that the model finished."""

    message: AssistantMessage
    usage: Usage
