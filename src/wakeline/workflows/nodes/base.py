"""The base class of node types, and the field types from which they are declared."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, GetPydanticSchema, WithJsonSchema
from pydantic_core import core_schema

from wakeline.config import Workspace
from wakeline.core.time import parse_duration
from wakeline.workflows.expressions.fields import CompiledField, FieldForm, Json, Scope
from wakeline.workflows.json_schemas import validate_schema
from wakeline.workflows.nodes.execution import NodeTry
from wakeline.workflows.nodes.values import PreparedValue

_JSON_TYPES = {str: "string", dict: "object", list: "array", int: "integer", float: "number", bool: "boolean"}


def compile_as(form: FieldForm, *json_types: str) -> GetPydanticSchema:
    """Returns the annotation of a field that may contain expressions. Without `json_types`, any type is valid."""

    def compile_field(source: Any) -> CompiledField:
        if form == "condition" and source is None:
            raise ValueError("is empty; write a condition, or remove the field")
        if json_types and _JSON_TYPES.get(type(source)) not in json_types:
            raise ValueError(f"must be of type {' or '.join(json_types)}")
        if json_types and form == "data" and isinstance(source, str) and "{{" not in source:
            raise ValueError(f'must be of type {json_types[0]}, or an expression in braces: "{{{{ {source[:60]} }}}}"')
        return CompiledField(source, form)

    return GetPydanticSchema(
        lambda *_: core_schema.no_info_plain_validator_function(compile_field),
        lambda *_: {"type": list(json_types)} if json_types else {},
    )


def require_pattern(pattern: str, description: str) -> AfterValidator:
    """Returns the annotation of a string that must match `pattern`. The error says that it "is not `description`"."""
    matches = re.compile(pattern).fullmatch

    def validate_name(name: str) -> str:
        if not matches(name):
            raise ValueError(f"{name[:100]!r} is not {description}")
        return name

    return AfterValidator(validate_name)


DataField = Annotated[CompiledField, compile_as("data")]
ObjectField = Annotated[CompiledField, compile_as("data", "object", "string")]
# Both evaluate to text. The first may be written as any JSON value, and the second only as a string.
TextField = Annotated[CompiledField, compile_as("text")]
StringField = Annotated[CompiledField, compile_as("text", "string")]
ConditionField = Annotated[CompiledField | None, compile_as("condition", "string", "boolean")]
JsonSchema = Annotated[Json, AfterValidator(validate_schema)]
Duration = Annotated[int, BeforeValidator(parse_duration), WithJsonSchema({"type": "string", "examples": ["30s"]})]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Identifier = Annotated[
    str, require_pattern(r"[^\W\d][\w-]{0,99}", "a name: up to 100 letters, digits, _ and -, with no digit first")
]


class Node(BaseModel):
    """The fields and the default behaviour of all node types.

    A subclass declares its `type` literal and its fields, sets `output_names`, and implements `resolve_inputs` and
    `execute`. Its `title`, its docstring and its fields' descriptions are published in the workflow schema.
    """

    model_config = ConfigDict(extra="forbid", strict=True)

    # The keys of its output, against which `nodes.ID.KEY` is checked.
    output_names: ClassVar[tuple[str, ...]]
    # The fields whose expressions may read `secrets`, and those that may read only `inputs`.
    secret_fields: ClassVar[tuple[str, ...]] = ()
    input_only_fields: ClassVar[tuple[str, ...]] = ()
    # The fields whose YAML scalars stay text, so that 3.10 does not become 3.1. `NAME.*` means a mapping's values.
    verbatim_fields: ClassVar[tuple[str, ...]] = ()
    # Whether its output is just its resolved inputs.
    is_pure: ClassVar[bool] = False
    # Whether it contains other nodes. The scheduler runs such a node itself, and never calls `execute`.
    is_container: ClassVar[bool] = False
    # Whether it runs an agent turn, which must be archived if the node is aborted.
    runs_turn: ClassVar[bool] = False
    # Whether it calls `NodeTry.run_side_effect`, so that its result must be committed before other work continues.
    has_side_effect: ClassVar[bool] = False

    description: str | None = None
    needs: list[str] = Field(default_factory=list, description="Nodes that must end first, beside those that it names.")
    condition: ConditionField = Field(None, alias="if", description="When false, the node is skipped.")
    timeout: Duration | None = Field(None, description="For each try.")
    retries: int = Field(0, ge=0, le=100)
    idempotent: bool = Field(False, description="Whether it may run again when its outcome is unknown.")
    type: str

    def resolve_inputs(self, scope: Scope) -> Json:
        """Evaluates its fields, without side effects. A retry reuses a result only for an equal return value."""
        raise NotImplementedError

    async def execute(self, node_try: NodeTry) -> PreparedValue:
        """Runs one try and returns the output. Raises `ExecutionFailed` if the try fails."""
        raise NotImplementedError

    def find_workspace_problem(self, name: str, workspace: Workspace) -> str | None:
        """Returns what must change before it can be submitted to the workspace `name`, or None."""
        return None

    @property
    def is_repeatable(self) -> bool:
        """Whether running it twice is harmless."""
        return self.idempotent

    @property
    def is_invalidated_by_upstream(self) -> bool:
        """Whether its result is stale, even for unchanged inputs, once one of `invalidating_dependencies` runs again.

        That node may have changed state which the inputs do not show, such as the files of the workspace.
        """
        return not self.is_pure

    @property
    def needs_confirmation_to_repeat(self) -> bool:
        return not (self.is_repeatable or self.is_pure)

    @property
    def invalidating_dependencies(self) -> Sequence[str]:
        """The siblings that can make its result stale. For a side effect, these are only the ones in `needs`."""
        siblings = self.sibling_dependencies
        return siblings if self.is_repeatable else [name for name in self.needs if name in siblings]

    # The linker assigns these two. A cached property is read several times faster than a private attribute.
    @cached_property
    def sibling_dependencies(self) -> tuple[str, ...]:
        """The nodes of its own graph that it waits for."""
        return ()

    @cached_property
    def required_dependencies(self) -> tuple[str, ...]:
        """The nodes, also outside its loop, without whose output it is skipped."""
        return ()

    def should_run(self, scope: Scope) -> bool:
        """Evaluates `if`. Without one, returns whether all `required_dependencies` completed, and so are in `scope`."""
        if self.condition is None:
            return all(name in scope["nodes"] for name in self.required_dependencies)
        return bool(self.condition(scope))

    def iterate_fields(self) -> Iterator[tuple[tuple[str, ...], CompiledField]]:
        """Yields each compiled field with its location in the node as it was written, such as `("env", "HOME")`."""
        for name, value in vars(self).items():
            if isinstance(value, CompiledField):
                yield (self.__pydantic_fields__[name].alias or name,), value
            elif isinstance(value, dict):
                yield from (((name, key), field) for key, field in value.items() if isinstance(field, CompiledField))
