"""The `agent` node, and the validation of its answer against `output_schema`."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable
from typing import Any, Literal

import msgspec
from pydantic import Field

from wakeline.core.errors import ExecutionFailed
from wakeline.core.limits import MAX_JSON_DEPTH, exceeds_json_depth
from wakeline.workflows.expressions.fields import Json, Scope, evaluate_fields
from wakeline.workflows.expressions.metering import to_text
from wakeline.workflows.json_schemas import find_violation
from wakeline.workflows.nodes.base import JsonSchema, Node, StringField
from wakeline.workflows.nodes.execution import NodeTry, apply_timeout
from wakeline.workflows.nodes.values import PreparedValue

_CODE_FENCE = re.compile(r"^[ \t]*+```\w*+[ \t\r]*+$", re.MULTILINE)
_MAX_CORRECTIONS = 2
# For each profile, unless its `max_concurrent` is higher.
_MAX_CONCURRENT_TURNS = 64


class AgentNode(Node, title="Agent"):
    """One turn of an agent. Its output is {text, json, archive_ref}."""

    output_names = ("text", "json", "archive_ref")
    input_only_fields = ("profile",)
    runs_turn = True

    type: Literal["agent"]
    profile: StringField = Field(description="A profile's name, or an expression over inputs.")
    prompt: StringField
    output_schema: JsonSchema | None = Field(None, description="A JSON Schema that the answer must fit.")
    tools: list[str] | None = Field(None, description="Globs that narrow the profile's tools. [] gives none.")

    def resolve_profile(self, inputs: Json) -> str:
        return str(self.profile({"inputs": inputs}))

    def resolve_inputs(self, scope: Scope) -> Json:
        return {"prompt": self.prompt(scope)}

    async def execute(self, node_try: NodeTry) -> PreparedValue:
        host, schema = node_try.host, self.output_schema
        profile = await evaluate_fields(host.cpu_queue, self.resolve_profile, node_try.scope["inputs"])
        prompt, validator = node_try.inputs["prompt"], None
        if schema is not None:
            prompt, validator = f"{prompt}\n\n{_build_instruction(schema)}", _SchemaValidator(schema, node_try)
        async with (
            _acquire_turn_slot(node_try, profile) as release_slot,
            apply_timeout(node_try.context, self.timeout) as context,
        ):
            outcome, archive_ref = await host.turns.run_turn(
                context, profile, prompt, validator, self.tools, node_try.progress, release_slot
            )
            node_try.open_node.archive_ref = archive_ref
        if outcome.error:
            raise outcome.error.to_exception(outcome.status)
        parsed = None if schema is None else await host.cpu_queue.run(parse_answer, outcome.output, schema)
        return await node_try.prepare_output({"text": outcome.output, "json": parsed, "archive_ref": archive_ref})


@contextlib.asynccontextmanager
async def _acquire_turn_slot(node_try: NodeTry, profile: str) -> AsyncIterator[Callable[[], None]]:
    """Keeps one execution from filling a model's queue, in which all other users' requests wait too.

    Yields a function that releases the slot early and permanently. A code agent that waited to reacquire a slot would
    hold its process meanwhile, and the turns that have the slots may all be waiting for a process.
    """
    slot_count = max(_MAX_CONCURRENT_TURNS, node_try.host.get_max_concurrent(profile))
    slots = node_try.shared.agent_slots.setdefault(profile, asyncio.Semaphore(slot_count))
    with contextlib.ExitStack() as stack:
        await slots.acquire()
        stack.callback(slots.release)
        yield stack.close


class _SchemaValidator:
    """The `AnswerValidator` of one try. The third invalid answer raises `output_invalid`."""

    def __init__(self, output_schema: Json, node_try: NodeTry) -> None:
        self.output_schema = output_schema
        self._try = node_try
        self._invalid_count = 0

    async def __call__(self, answer: str) -> str | None:
        is_replaying = self._try.host.turns.is_replaying(self._try.context)
        try:
            await self._try.host.cpu_queue.run(parse_answer, answer, self.output_schema)
        except ValueError as error:
            # The answers of an earlier try, which a continued turn replays, do not count against this one.
            if not is_replaying:
                self._invalid_count += 1
                if self._invalid_count > _MAX_CORRECTIONS:
                    message = f"Three consecutive answers violated output_schema. The last: {error}"
                    raise ExecutionFailed("output_invalid", message) from None
            return f"{error}\n\n{_build_instruction(self.output_schema)}"
        return None


def _build_instruction(schema: Json) -> str:
    return f"Answer with one JSON value that fits this JSON Schema, and nothing else:\n{to_text(schema)}"


def parse_answer(text: str, schema: Json) -> Any:
    """Returns the JSON value in `text` or in its only code block. Raises `ValueError` with a message for the model."""
    sections = _CODE_FENCE.split(text)
    if len(sections) > 3:
        raise ValueError("The answer holds several code blocks. Give just one.")
    try:
        value = msgspec.json.decode(sections[1] if len(sections) == 3 else text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The answer is not JSON: {error}.") from None
    if exceeds_json_depth(value):
        raise ValueError(f"The answer nests deeper than {MAX_JSON_DEPTH} levels.")
    if violation := find_violation(schema, value):
        raise ValueError(f"The answer does not fit the schema: {violation}.")
    return value
