"""Builds and parses the names of checkpoints, and defines the values that a workflow stores under them.

A name is `KEY` for the execution itself, `PATH:KEY` for a node or an iteration, or `PATH#ROUND:KEY` for one try of a
node. A path leads from the top level to a node or an iteration: `each`, `each.3`, `each.3.judge`. A round lists try
numbers, outermost first: `.2.1`.

The names, the keys and the fields of the structs below are stored, so none of them may change.
"""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from msgspec import Raw, Struct

from wakeline.core.events import Usage
from wakeline.core.policy import Policy
from wakeline.core.records import Failure
from wakeline.core.status import TerminalStatus

DefinitionSource = str | dict[str, Any]
NodeEndStatus = Literal["skipped", TerminalStatus]

ITERATION_TYPE = "iteration"
START_KEY = "began"
RESULT_KEY = "done"
USAGE_KEY = "usage"
# Saved in a try, before its side effect starts.
EFFECT_KEY = "effect"
# The inputs of a subflow that contained a secret which the redactor did not know until then.
SECRET_INPUTS_KEY = "concealed"
# The failures of earlier executions that a node's result fixed, as pairs of an execution id and a path.
FIXED_FAILURES_KEY = "fixed"

OUTCOME_UNKNOWN = "outcome_unknown"
CONFIRMATION_HINT = (
    "Check whether the side effect occurred, and then retry with confirmUnknown; or mark the node idempotent."
)
UNKNOWN_OUTCOME_FAILURE = Failure(
    OUTCOME_UNKNOWN, f"The server stopped while this was running, so it may have taken effect. {CONFIRMATION_HINT}"
)


class CheckpointName(NamedTuple):
    """The parts of a checkpoint's name. `path` is None for the execution itself.

    `round` names one try: the try numbers of the node's containers and of the node, as in `.2.1`. It is empty for a
    checkpoint that belongs to no try.
    """

    path: str | None
    key: str
    round: str = ""


def build_checkpoint_name(path: str | None, key: str, round: str = "") -> str:
    if path is None:
        return key
    return f"{path}#{round}:{key}" if round else f"{path}:{key}"


def parse_checkpoint_name(name: str) -> CheckpointName:
    """Inverts `build_checkpoint_name`, provided that a key without a path contains no colon."""
    prefix, colon, key = name.partition(":")
    path, _, round = prefix.partition("#")
    return CheckpointName(path, key, round) if colon else CheckpointName(None, name)


def build_checkpoint_suffix(key: str) -> str:
    """Returns the suffix that the names of all nodes' checkpoints with `key` share."""
    return f":{key}"


def list_paths_with_key(names: Iterable[str], key: str) -> list[str]:
    """Returns the paths that have a checkpoint among `names` with `key`, which must be one saved outside a try."""
    suffix = build_checkpoint_suffix(key)
    return [name.removesuffix(suffix) for name in names if name.endswith(suffix)]


def group_keys_by_try(names: Iterable[str]) -> dict[str, dict[str, set[str]]]:
    """Returns the keys of those `names` that belong to a try, by the node's path and then by the try's round."""
    groups: dict[str, dict[str, set[str]]] = {}
    for path, key, round in map(parse_checkpoint_name, names):
        if path and round:
            groups.setdefault(path, {}).setdefault(round, set()).add(key)
    return groups


def parse_round(round: str) -> list[int]:
    """Returns the try numbers in `round`. The rounds of one node sort chronologically by them."""
    return [int(number) for number in round.split(".")[1:]]


def get_parent_path(path: str) -> str:
    """Returns `path` without its last segment, which is empty for a top-level node."""
    return path.rpartition(".")[0]


class NodeStart(Struct, frozen=True, omit_defaults=True):
    """The checkpoint of a node or an iteration that started at the time `at`.

    `round` identifies the tries of its containers, and `number` is that of its own try. `given` holds the variables
    that it adds to the scope of its nodes: an iteration's item, or a subflow's inputs. `total` is a loop's item count.
    `slot` identifies an iteration across its lineage. `basis`, a digest of the origins of its dependencies, is only in
    checkpoints of schema 0001.
    """

    type: str
    at: int
    round: str = ""
    number: int = 1
    basis: str = ""
    given: dict[str, Any] = {}
    total: int | None = None
    slot: str = ""
    input_digest: str = ""


class EncodedNodeStart(NodeStart, frozen=True):
    """A `NodeStart` whose `given`, which may be large, is left as JSON."""

    given: dict[str, Raw] = {}


class OutputParts(Struct, frozen=True, omit_defaults=True):
    """The parts of an output that is too large for one checkpoint: a loop's iterations, or an iteration's nodes."""

    iteration_count: int = 0
    failed: tuple[int, ...] = ()
    node_ids: tuple[str, ...] = ()

    def list_names(self) -> Iterable[str]:
        """Returns the last segment of each part's path."""
        return self.node_ids or map(str, range(self.iteration_count))


class NodeResult(Struct, frozen=True, omit_defaults=True):
    """The checkpoint of a node or an iteration that has ended.

    A node that was skipped because a dependency failed has an `error`.
    `origin` is the id of the newest execution in which it, or a node that it contains or needs, ran to completion.
    `input_digest` covers its resolved inputs. Checkpoints of schema 0001 have `fingerprint` instead.
    """

    status: NodeEndStatus
    output: Any = None
    error: Failure | None = None
    origin: str = ""
    fingerprint: str = ""
    round: str = ""
    duration_ms: int = 0
    reused: bool = False
    archive_ref: str | None = None
    # The path of the nested node that `error` comes from.
    cause: str | None = None
    # Whether its loop's `until` was true after this iteration.
    last: bool = False
    input_digest: str = ""
    # Set if the side effect may have happened although `error` has a code of its own.
    may_have_effect: bool = False
    # If set, the stored `output` is null.
    parts: OutputParts | None = None

    @property
    def has_unknown_outcome(self) -> bool:
        """Whether repeating it needs confirmation."""
        return self.may_have_effect or (self.error is not None and self.error.code == OUTCOME_UNKNOWN)

    @property
    def failure(self) -> Failure | None:
        """`error`, with the path in `cause` added to its message."""
        if self.error and self.cause:
            return Failure(self.error.code, f"Node {self.cause}: {self.error.message}")
        return self.error


class EncodedNodeResult(NodeResult, frozen=True):
    """A `NodeResult` whose `output`, which may be large, is left as JSON."""

    output: Raw = Raw(b"null")


class IterationSnapshot(Struct, frozen=True):
    """The scope of the iteration at `path`, with which it can run alone. `key` is its key in the lineage's history."""

    path: str
    scope: dict[str, Any]
    key: str = ""


class WorkflowPlan(Struct, frozen=True):
    """A submitted workflow, with the definitions of its subflows and the archive policy of each profile.

    `reuse_from` lists the executions whose results a retry may reuse, oldest first.
    `only` is the single iteration that a rerun executes.
    `concealed` holds the subflow inputs of earlier executions, whose secrets may occur in reused outputs.
    `oldest_source_id` excludes the executions that precede a `from_start` retry; it is None in plans of schema 0001.
    `confirmed` lists the executions whose work the submitter agreed to repeat.
    """

    definition: DefinitionSource
    subflows: dict[str, DefinitionSource]
    inputs: dict[str, Any]
    profiles: dict[str, Policy] = {}
    reuse_from: tuple[str, ...] = ()
    only: IterationSnapshot | None = None
    concealed: tuple[dict[str, Any], ...] = ()
    oldest_source_id: str | None = None
    confirmed: tuple[str, ...] = ()

    @property
    def all_inputs(self) -> list[Any]:
        """All inputs that may contain secrets, including those of the subflow that contains `only`."""
        return [self.inputs, self.only and self.only.scope.get("inputs"), *self.concealed]


class EncodedWorkflowPlan(Struct, frozen=True):
    """The fields of a stored `WorkflowPlan` that can be read without decoding its inputs."""

    definition: DefinitionSource
    subflows: dict[str, DefinitionSource]
    inputs: Raw
    confirmed: tuple[str, ...] = ()


class NodeRecord(Struct, frozen=True):
    """The state of a top-level node. `began` and `done` are both None while it is pending."""

    type: str
    began: EncodedNodeStart | None = None
    done: EncodedNodeResult | None = None
    iterations: dict[str, int] = {}
    usage: Usage | None = None
