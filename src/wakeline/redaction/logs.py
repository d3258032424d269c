"""Keeps secrets out of the server log and out of the error messages of libraries."""

import logging
import re
from contextvars import ContextVar

from wakeline.core.errors import UnavailableError
from wakeline.redaction.learning import LearnedSecrets
from wakeline.redaction.redactor import Redactor
from wakeline.redaction.scanner import apply_masks, encode_storable

_PYDANTIC_INPUT = re.compile(r" \[type=\w+, input_value=.*?(?:, input_type=\w+\]|$)", re.MULTILINE)


def strip_pydantic_inputs(text: str) -> str:
    """Removes the rejected values that pydantic's errors quote. They are truncated, so no rule would match them."""
    return _PYDANTIC_INPUT.sub("", text)


# The learned secrets of the execution that the current task runs.
current_learned_secrets: ContextVar[LearnedSecrets | None] = ContextVar("learned_secrets", default=None)


def strip_outage_traceback(record: logging.LogRecord) -> bool:
    """A logging filter that replaces the traceback of an `UnavailableError` with its message.

    An outage is not a bug, and recurs while it lasts, possibly on the disk that holds the log.
    """
    if record.exc_info and isinstance(outage := record.exc_info[1], UnavailableError):
        record.msg, record.args, record.exc_info = "%s: %s", (record.getMessage(), outage), None
    return True


class MaskingFormatter(logging.Formatter):
    """Masks the whole formatted record, so that arguments and tracebacks are covered."""

    def __init__(self, redactor: Redactor, fmt: str | None = None, datefmt: str | None = None) -> None:
        super().__init__(fmt, datefmt)
        self._redactor = redactor

    def format(self, record: logging.LogRecord) -> str:
        text = self._redactor.mask_text(strip_pydantic_inputs(super().format(record)))
        if learned := current_learned_secrets.get():
            data = encode_storable(text)
            return apply_masks(data, learned.find_secrets(data), 0, len(data)).decode()
        return text
