"""The tool interface: effects, results, errors, typed arguments, and the workspace in which a tool runs."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, TypeVar

import msgspec

from wakeline.config import Workspace
from wakeline.core.errors import ExecutionBlocked
from wakeline.core.messages import ToolSpec
from wakeline.core.payload import TruncatedText
from wakeline.core.policy import ApprovalMode
from wakeline.core.records import Decision

# What a call can change:
#   read         nothing, so it may be repeated after a crash
#   write        files in the workspace
#   command      anything inside the sandbox
#   unsandboxed  anything that the server's account can
#   external     whatever an MCP tool that is not marked read-only does
ToolEffect = Literal["read", "write", "command", "unsandboxed", "external"]

# Output that is too large to buffer keeps this many bytes of each end.
OUTPUT_BYTES_PER_END = 65_536

# `ToolSignature` enforces these itself. llama.cpp compiles them to repetition counts, and rejects large ones.
_LENGTH_KEYWORDS = ("minLength", "maxLength")

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class ExecutionWorkspace:
    """The workspace of one execution.

    `root` is `config.path`, or else a private directory inside the data dir that is created on first use.
    `hidden_paths` are the data dir and the config file, which tools cannot access even inside `root`. `env` is what
    this attempt adds to the minimal environment of its commands.
    """

    root: Path
    config: Workspace
    hidden_paths: tuple[Path, ...]
    env: Mapping[str, str]

    def check_root(self) -> None:
        """Raises `ExecutionBlocked` if the configured path is not a directory."""
        if self.config.path is not None and not self.root.is_dir():
            message = f"The workspace's path {self.root} is not a directory. Create it, or correct the config."
            raise ExecutionBlocked("workspace_missing", message)

    def create_root(self) -> None:
        if self.config.path is None:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)


class ToolError(Exception):
    """Raised by a tool to return a failed result. The message is written for the model."""


class UnknownOutcomeError(ToolError):
    """Raised when a call returned no result but may have had its effect. Only `detail` may quote the peer."""

    def __init__(self, summary: str, detail: str = "") -> None:
        super().__init__(f"{summary} {detail}".strip())
        self.summary = summary


class MessageTooLargeError(UnknownOutcomeError):
    """Raised when a message from a process or an MCP server exceeds the size limit."""


@dataclass(frozen=True, slots=True)
class ToolResult:
    """The output of a call, or its error message if `failed`."""

    content: str | TruncatedText
    failed: bool = False


class Tool(Protocol):
    """A tool that a model can call."""

    @property
    def spec(self) -> ToolSpec: ...

    @property
    def effect(self) -> ToolEffect: ...

    async def run(self, arguments: dict[str, Any]) -> ToolResult:
        """Returns bad arguments and failures as results. Cancellation propagates only after its processes exit."""


class ToolArguments(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Base class of a tool's arguments. Describe a field to the model with `Annotated[str, Meta(description=...)]`."""


ArgumentsT = TypeVar("ArgumentsT", bound=ToolArguments)
ContextT = TypeVar("ContextT")


class ToolSignature(Generic[ArgumentsT]):
    """Derives a tool's spec and validation from `arguments_type`. That is slow, so make it a module constant."""

    def __init__(self, name: str, description: str, arguments_type: type[ArgumentsT]) -> None:
        schema = msgspec.json.schema(arguments_type)["$defs"][arguments_type.__name__]
        properties = {field: _simplify_schema(subschema) for field, subschema in schema["properties"].items()}
        parameters = {"type": "object", "properties": properties, "required": schema["required"]}
        self.spec = ToolSpec(name, description, parameters)
        self._arguments_type = arguments_type

    def parse_arguments(self, arguments: dict[str, Any]) -> ArgumentsT:
        # Models write null for an argument that they mean to omit, and "5" for 5.
        non_null = {name: value for name, value in arguments.items() if value is not None}
        try:
            return msgspec.convert(non_null, self._arguments_type, strict=False)
        except ValueError as error:
            names = ", ".join(self._arguments_type.__struct_fields__)
            raise ToolError(f"Bad arguments: {error}. {self.spec.name} takes {names}.") from None


def _simplify_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Removes length limits and null variants. Omission from `required` is shorter, and every provider accepts it."""
    variants = [variant for variant in schema.get("anyOf", ()) if variant != {"type": "null"}]
    if len(variants) == 1:
        schema = {**schema, **variants[0], "anyOf": None}
    return {key: value for key, value in schema.items() if value is not None and key not in _LENGTH_KEYWORDS}


@dataclass(slots=True)
class TypedTool(Generic[ContextT, ArgumentsT]):
    """A `Tool` that runs `await handler(context, arguments)`. The handler fails by raising `ToolError`."""

    signature: ToolSignature[ArgumentsT]
    effect: ToolEffect
    handler: Callable[[ContextT, ArgumentsT], Awaitable[str | TruncatedText | ToolResult]]
    context: ContextT

    @property
    def spec(self) -> ToolSpec:
        return self.signature.spec

    async def run(self, arguments: dict[str, Any]) -> ToolResult:
        try:
            result = await self.handler(self.context, self.signature.parse_arguments(arguments))
        except ToolError as error:
            return ToolResult(str(error), failed=True)
        except UnicodeEncodeError:
            return ToolResult("Bad arguments: the text contains a lone surrogate.", failed=True)
        except OSError as error:
            return ToolResult(f"{self.spec.name} failed: {error.strerror}.", failed=True)
        return result if isinstance(result, ToolResult) else ToolResult(result)


def get_command_effect(config: Workspace) -> ToolEffect:
    return "command" if config.is_sandboxed else "unsandboxed"


def needs_approval(effect: ToolEffect, mode: ApprovalMode, config: Workspace) -> bool:
    if mode != "risky":
        return mode == "always"
    return effect in ("unsandboxed", "external") or (effect != "read" and config.path is not None)


def format_rejection(decision: Decision) -> str:
    """Returns the text that the model receives as the result of a rejected call."""
    return f"This call was rejected, and did not run. {decision.reason or ''}".strip()


async def wait_shielded(future: "asyncio.Future[T]") -> T:
    """Returns the result of `future` without ever canceling it. A cancellation is raised once `future` is done."""
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation from future.exception()
    return future.result()
