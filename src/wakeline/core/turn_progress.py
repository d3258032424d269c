"""The checkpoint keys of an agent's turn, and what they show about its progress. The keys are stored."""

from collections.abc import Set

from msgspec import Struct

from wakeline.core.checkpoints import build_checkpoint_name

# Saved by the agent.
_RESPONSE_PREFIX, _EFFECT_PREFIX, _RESULT_PREFIX = "response/", "began/", "result/"
# An external agent saves this before its program receives the prompt.
PROMPTED_KEY = "prompted"

# Saved by the runtime.
CONCLUSION_KEY = "concluded"
# In the retry of a session's turn, the id of the execution that it continues.
CONTINUES_KEY = "continues"
# The milliseconds of working time used.
TURN_TIME_KEY = "worked"
NODE_TIME_KEY = "node_worked"
GIT_BASELINE_KEY = "baseline"
# Only for a workflow's agent node: where its turn started, and the summary of its written archive.
TURN_START_KEY = "turn"
TURN_SUMMARY_KEY = "filed"


def get_response_key(iteration: int) -> str:
    return f"{_RESPONSE_PREFIX}{iteration}"


def get_effect_key(call_key: str) -> str:
    return _EFFECT_PREFIX + call_key


def get_result_key(call_key: str) -> str:
    return _RESULT_PREFIX + call_key


class TurnProgress(Struct, frozen=True):
    """The keys of the checkpoints that one try of an agent saved. `node` is None for a session's turn."""

    execution_id: str
    node: str | None
    round: str
    keys: Set[str]

    @property
    def has_steps(self) -> bool:
        return any(key.startswith((_RESPONSE_PREFIX, _EFFECT_PREFIX)) for key in self.keys)

    @property
    def response_count(self) -> int:
        return sum(key.startswith(_RESPONSE_PREFIX) for key in self.keys)

    @property
    def has_effects(self) -> bool:
        return any(key.startswith(_EFFECT_PREFIX) for key in self.keys)

    @property
    def has_unknown_effect(self) -> bool:
        """Whether it started a call and saved no result. An external agent saves none, so any of its calls counts."""
        call_keys = (key.removeprefix(_EFFECT_PREFIX) for key in self.keys if key.startswith(_EFFECT_PREFIX))
        return not all(map(self.has_result, call_keys))

    @property
    def is_resumable(self) -> bool:
        return self.has_steps and PROMPTED_KEY not in self.keys

    def has_result(self, call_key: str) -> bool:
        return get_result_key(call_key) in self.keys

    def get_checkpoint_name(self, key: str) -> str:
        return build_checkpoint_name(self.node, key, self.round)
