"""The soak's workload. A prompt encodes its whole plan, so the model needs no other state."""

import re
from dataclasses import dataclass

from tests.support.model import call, calls, end_early, fail, say
from tests.support.secrets import PLANTED_SECRETS
from tests.support.server import PROVIDER_KEY, make_unique_text
from tests.workflows.support import make_agent, make_loop, make_shell, make_workflow

# The name of the commands that run until they are canceled.
ENDLESS_COMMAND = make_unique_text("lingerer")
MARK = re.compile(r"mark-\d+-\d+")
# The full disk is a limit on the server, which its commands inherit, and `marks` must miss nothing.
_APPEND_MARK = "ulimit -Sf unlimited; echo {} >> marks"


@dataclass(frozen=True)
class Plan:
    """The model makes `effects` shell calls and answers, as modified by `variant`. `secret` indexes PLANTED."""

    mark: str
    effects: int
    variant: str
    secret: int

    @classmethod
    def from_prompt(cls, prompt):
        mark, effects, variant, secret = prompt.split()[:4]
        return cls(mark, int(effects), variant, int(secret))

    @property
    def planted(self):
        return PLANTED_SECRETS[self.secret].text

    @property
    def prompt(self):
        return f"{self.mark} {self.effects} {self.variant} {self.secret}\n{self.planted}"

    def answer(self, earlier):
        """Returns the expected answer. It lists the `earlier` turns, so a wrong context gives a wrong answer."""
        return f"Done with {self.mark}, after [{' '.join(earlier)}].\n{self.planted}"


class Script:
    def __init__(self):
        self._failed = set()

    def __call__(self, request):
        plan = Plan.from_prompt(request.prompt)
        error_text = f"Not now, {PROVIDER_KEY}.\n{plan.planted}"
        transient_faults = {
            "500": fail(500, error_text, {"Retry-After": "0"}),
            "429": fail(429, error_text, {"Retry-After": "0"}),
            "cut": end_early("Done with nothing"),
            "reset": end_early("Done with nothing", reset=True),
        }
        if len(request.results) < plan.effects:
            numbers = range(len(request.results), plan.effects)
            return calls(
                *(_make_effect_call(plan, number) for number in numbers[: None if plan.variant == "together" else 1])
            )
        if plan.variant == "down":
            return transient_faults["500"]
        if plan.variant in transient_faults and plan.mark not in self._failed:
            self._failed.add(plan.mark)
            return transient_faults[plan.variant]
        if plan.variant == "write" and len(request.results) == plan.effects:
            return call("write_file", {"path": "note", "content": plan.planted})
        earlier = [Plan.from_prompt(text).mark for role, text in request.conversation if role == "user"][:-1]
        return say(plan.answer(earlier), chunk=48, pause=0.02 if plan.variant == "slow" else 0)


def _make_effect_call(plan, number):
    last = f"exec -a {ENDLESS_COMMAND} sleep 3600" if plan.variant == "linger" else f"exec cat planted/{plan.secret}"
    return call("shell", {"command": f"{_APPEND_MARK.format(f'{plan.mark}.{number}')}; {last}"})


def create_workspace(directory):
    (directory / "planted").mkdir(parents=True)
    for number, planted in enumerate(PLANTED_SECRETS):
        (directory / "planted" / str(number)).write_text(planted.text)


def build_workflow(plan, gated):
    """Returns a workflow whose loop has the plan's side effects, and whose agent node runs the remainder."""
    step = make_shell(
        _APPEND_MARK.format('"$M"') + f"; exec cat planted/{plan.secret}", env={"M": plan.mark + ".{{ index }}"}
    )
    gate = {"gate": {"type": "approval", "message": plan.planted}} if gated else {}
    nodes = {
        "each": make_loop({"step": step}, count=plan.effects, concurrency=2, on_error="continue", needs=list(gate)),
        "tell": make_agent("{{ inputs.prompt }}", needs=["each"]),
    }
    prompt = Plan(plan.mark, 0, plan.variant, plan.secret).prompt
    return make_workflow(gate | nodes, {"answer": "{{ nodes.tell.text }}"}, prompt=prompt)
