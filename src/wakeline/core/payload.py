"""The event fields that hold content from users, models and tools, and that the redactor processes."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Struct

# A short external name, such as a tool's. Every redaction mode records it, masked and limited in length.
ExternalName = Annotated[str, "label"]


@dataclass(frozen=True, slots=True)
class TruncatedText:
    """The two ends of a text that was too large to hold, still unmasked.

    They are separate so that the redactor knows where a secret may have been split. With `has_short_ends`, an external
    program truncated the text, and the ends may be too short for the margin that the redactor usually removes.
    It is stored in `Interruption` checkpoints, so its field names must not change.
    """

    head: str
    tail: str
    size: int
    has_short_ends: bool = False

    def __add__(self, suffix: str) -> "TruncatedText":
        return TruncatedText(self.head, self.tail + suffix, self.size + len(suffix.encode()), self.has_short_ends)


class Payload(Struct, frozen=True, omit_defaults=True):
    """Content of an event: JSON data or a `TruncatedText`. The recorder redacts `value` and sets the other fields.

    `size` is the original size in bytes. `cut` means truncated, and `value` is then text whatever its original type.
    `withheld` means that the policy records none of it.
    """

    value: Any = None
    size: int = 0
    masked: bool = False
    cut: bool = False
    withheld: bool = False

    @property
    def is_exact(self) -> bool:
        return not (self.masked or self.cut or self.withheld)


@dataclass(frozen=True, slots=True)
class RedactedPayload:
    """The `value` of a `Payload` that the redactor has already processed. Only the redactor creates one."""

    payload: Payload
