"""Reads a program's stdout and stderr within size limits."""

from collections.abc import AsyncIterator

from wakeline.core.errors import ExecutionFailed
from wakeline.core.limits import MIB
from wakeline.core.payload import TruncatedText
from wakeline.redaction.truncation import HeadTailBuffer, truncate_text
from wakeline.tools.base import OUTPUT_BYTES_PER_END, MessageTooLargeError
from wakeline.tools.sandbox.process import Process

_MAX_LINE_BYTES = 64 * MIB


async def read_lines(process: Process) -> AsyncIterator[bytearray]:
    try:
        async for line in process.stdout.read_lines(_MAX_LINE_BYTES):
            yield line
    except MessageTooLargeError as error:
        message = f"The agent was stopped: {error}. Ask it for a smaller output."
        raise ExecutionFailed("agent_output_too_large", message) from None


async def wait_for_exit_error(process: Process) -> ExecutionFailed:
    """Drains stderr until `process` exits, so it must run as a task. Returns an error that describes the exit."""
    stderr_buffer = HeadTailBuffer(OUTPUT_BYTES_PER_END)
    async for chunk in process.stderr:
        stderr_buffer.append(chunk)
    stderr = quote_output(stderr_buffer.get_content())
    return ExecutionFailed("agent_exited", f"The agent's program exited with {await process.wait()}. {stderr}".strip())


def quote_output(output: str | TruncatedText) -> str:
    """Truncates a program's `output` for an error message.

    Truncation can leave part of a secret, which no redaction rule matches. The limit is therefore so high that the
    truncation point lies inside the text that the redactor drops.
    """
    return truncate_text(output, 2 * OUTPUT_BYTES_PER_END).strip()
