"""Checks, encodes and redacts a node's inputs or output for the record, in a thread if they are large."""

from collections.abc import AsyncIterable
from typing import Any, NamedTuple

import msgspec

from wakeline.core import large_json
from wakeline.core.checkpoints import OutputParts
from wakeline.core.errors import ExecutionFailed
from wakeline.core.limits import MAX_JSON_DEPTH, MAX_NODE_OUTPUT_BYTES, MIB, exceeds_json_depth
from wakeline.core.payload import Payload
from wakeline.workflows.host import WorkflowHost

_OUTPUT_LIMIT = f"{MAX_NODE_OUTPUT_BYTES // MIB} MiB"


class UnusableOutput(ExecutionFailed):
    """Raised when a node's work reported no failure, but its output cannot be stored."""


class PreparedValue(NamedTuple):
    """A value with its JSON for a checkpoint and its payload for an event. With `parts`, the JSON is null."""

    value: Any
    json: msgspec.Raw
    payload: Payload
    parts: OutputParts | None = None


async def build_payload(host: WorkflowHost, value: Any, data: bytes) -> Payload:
    """Returns the payload of `value`, whose JSON is `data`. The recorder redacts a small one itself."""
    return Payload(value) if large_json.is_small(value) else await host.redact_large_value(value, data)


async def prepare_input(host: WorkflowHost, value: Any) -> PreparedValue:
    data = await host.cpu_queue.encode(value)
    return PreparedValue(value, msgspec.Raw(data), await build_payload(host, value, data))


async def prepare_output(host: WorkflowHost, value: Any, parts: OutputParts | None = None) -> PreparedValue:
    """Raises `ExecutionFailed` if `value` exceeds a limit, unless it consists of `parts` that are already stored."""
    if large_json.is_small(value):
        return PreparedValue(value, msgspec.Raw(_check_depth(value, msgspec.json.encode(value))), Payload(value))
    if data := await host.cpu_queue.run(_encode_output, value):
        return PreparedValue(value, msgspec.Raw(data), await host.redact_large_value(value, data))
    if parts is None:
        raise ExecutionFailed(
            "output_too_large",
            f"The output exceeds the limit of {_OUTPUT_LIMIT}. Select less in the expression, or write the data to a "
            "file. `wakeline output EXECUTION PATH` prints the output of any completed loop or node.",
        )
    part_type = "node" if parts.node_ids else "iteration"
    note = f"The output exceeds {_OUTPUT_LIMIT}, so each {part_type} stores its own part."
    return PreparedValue(value, msgspec.Raw(b"null"), Payload(note), parts)


def _encode_output(value: Any) -> bytes | None:
    """Returns None if the JSON exceeds `MAX_NODE_OUTPUT_BYTES`."""
    try:
        return _check_depth(value, large_json.encode(value, max_bytes=MAX_NODE_OUTPUT_BYTES))
    except large_json.SizeLimitExceeded:
        return None


def _check_depth(value: Any, data: bytes) -> bytes:
    if len(data) > 2 * MAX_JSON_DEPTH and exceeds_json_depth(value):
        raise ExecutionFailed("output_too_deep", f"An output may be nested {MAX_JSON_DEPTH} deep at most.")
    return data


def make_too_large_error(subject: str) -> UnusableOutput:
    hint = "Reduce it, or write it to a file and pass the file's name."
    return UnusableOutput("output_too_large", f"{subject} is over the limit of {_OUTPUT_LIMIT}. {hint}")


async def collect_chunks(chunks: AsyncIterable[bytes], subject: str, buffer: bytearray) -> bytearray:
    """Appends `chunks` to `buffer` and returns it. Over the limit, raises an error that names `subject`."""
    async for chunk in chunks:
        buffer += chunk
        if len(buffer) > MAX_NODE_OUTPUT_BYTES:
            raise make_too_large_error(subject)
    return buffer
