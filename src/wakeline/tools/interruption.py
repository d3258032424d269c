"""Saves the duration and the partial output of a tool call that is canceled and so returns no result."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from msgspec import Struct

from wakeline.core.context import CheckpointStore
from wakeline.core.payload import TruncatedText
from wakeline.core.time import Stopwatch

_read_output: ContextVar[Callable[[], str | TruncatedText]] = ContextVar("read_output")


class Interruption(Struct, frozen=True):
    """The checkpoint of a canceled call."""

    duration_ms: int = 0
    output: str | TruncatedText = ""


def get_interruption_key(call_key: str) -> str:
    """Returns the checkpoint key of a call's `Interruption`."""
    return f"interrupted/{call_key}"


@contextmanager
def record_interruption(checkpoints: CheckpointStore, call_key: str) -> Iterator[None]:
    """Saves an `Interruption` if the block is canceled.

    It is a checkpoint and not an event, because the call's status depends on why it was canceled.
    """
    stopwatch, token = Stopwatch(), _read_output.set(str)
    try:
        yield
    except asyncio.CancelledError:
        interruption = Interruption(stopwatch.elapsed_ms, _read_output.get()())
        checkpoints.save_checkpoint(get_interruption_key(call_key), interruption)
        raise
    finally:
        _read_output.reset(token)


def set_partial_output(read_output: Callable[[], str | TruncatedText]) -> None:
    """Registers the function that returns the running tool's output so far."""
    _read_output.set(read_output)


def append_line(output: str | TruncatedText, line: str) -> str | TruncatedText:
    text = output.tail if isinstance(output, TruncatedText) else output
    return output + (f"\n{line}" if text and not text.endswith("\n") else line)
