"""Random workflows with counted side effects, under random failures, cancels, timeouts, kills, retries and reruns.

CI runs a few examples from a fixed seed. `FUZZ` multiplies them, and takes a new seed.
"""

import contextlib
import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from hypothesis.stateful import run_state_machine_as_test as run_state_machine

from tests.support.model import call, fail, say
from tests.support.receiver import Receiver
from tests.support.server import format_profile, format_table, make_unique_text, wait_until
from tests.workflows.support import make_agent, make_loop, make_shell, make_workflow, wait_for_execution
from wakeline.client import ApiError

pytestmark = pytest.mark.standalone

FUZZ = int(os.environ.get("FUZZ", 0))
# Like a well-behaved command, it exits only when it knows whether the effect happened.
COMMAND = 'curl -fsS --noproxy "*" -X POST "$URL" || { [ $? = 22 ] && exit 1; sleep 100; }'

effect_types = st.sampled_from(["http", "http", "shell", "agent"])
stages = st.fixed_dictionaries(
    {
        "shape": st.sampled_from(["loop", "loop", "nested", "single", "single"]),
        "body": st.lists(effect_types, min_size=1, max_size=2),
        # The inputs of such a node change when an earlier item is fixed, and so moves the node's item.
        "reads_index": st.sampled_from([True, True, False]),
        "concurrency": st.sampled_from([1, 3]),
        "on_error": st.sampled_from(["continue", "continue", "fail_fast"]),
        "retries": st.sampled_from([0, 0, 0, 1]),
    }
)
CONTINUE_STAGE = {
    "shape": "loop",
    "body": ["http"],
    "reads_index": False,
    "concurrency": 1,
    "on_error": "continue",
    "retries": 0,
}
# The faults of the next requests, in order. A "hang" lasts until a timeout, or until the interruption.
faults = st.lists(st.sampled_from([None, None, 500, 500, "disconnect", "hang"]), min_size=1, max_size=5)
interruptions = st.sampled_from(["cancel", "cancel", "timeout", "kill"])


class LineageMachine(RuleBasedStateMachine):
    """An effect is named by its node and its item, so equal items give one name a count above 1."""

    def __init__(self, server, receiver, model):
        super().__init__()
        self.server, self.user, self.receiver = server, server.ana, receiver
        self.prefix = make_unique_text("run")
        self.expected_effects, self.confirmed_repeats = Counter(), Counter()
        self.executions, self.loop_names, self.items = [], [], []
        self.interrupted_agents, self.index_readers = set(), set()
        self.faults, self.provider_failures = [], 0
        receiver.reset()
        receiver.choose_fault = self.take_fault
        model.on(self.prefix, self.call_command, self.respond_to_result)

    def take_fault(self, effect):
        fault = self.faults.pop(0) if self.faults else None
        # An agent's effect succeeds or hangs, and it is the provider that fails after it.
        if "agent" in effect and fault in (500, "disconnect"):
            self.provider_failures += 1
            return None
        return "hang" if "shell" in effect and fault == "disconnect" else fault

    def call_command(self, request):
        return call("shell", {"command": f"URL={request.prompt}; {COMMAND}"})

    def respond_to_result(self, request):
        if self.provider_failures:
            self.provider_failures -= 1
            return fail(503)
        return say("Done.")

    def make_effect(self, name, item, items, stage):
        self.expected_effects.update(f"{self.prefix}/{name}/{value}" for value in items)
        node = self.receiver.make_node(f"{self.prefix}/{name}/{item}")
        if "shell" in name:
            node = make_shell(COMMAND, env={"URL": node["url"]})
        elif "agent" in name:
            node = make_agent(node["url"])
        if stage["reads_index"] and stage["shape"] == "loop" and "agent" not in name:
            self.index_readers.add(name)
            node["stdin" if "shell" in name else "json"] = "{{ index }}"
        return node | {"retries": stage["retries"], "timeout": "3s"}

    def make_stage(self, number, stage, previous_loop):
        names = [f"{node_type}{number}_{index}" for index, node_type in enumerate(stage["body"])]
        if stage["shape"] == "single":
            # A shell or agent node here becomes stale when the loop that it needs gets new results.
            needs = [previous_loop] if previous_loop else []
            return names[0], self.make_effect(names[0], "once", ["once"], stage) | {"needs": needs}
        items = self.items * 2 if stage["shape"] == "nested" else self.items
        body = {name: self.make_effect(name, "{{ item }}", items, stage) for name in names}
        if len(names) == 2:
            body[names[1]]["if"] = f"nodes.{names[0]} is defined"
        if stage["shape"] == "nested":
            body = {f"inner{number}": make_loop(body, for_each="{{ [item, item] }}")}
        source = f'nodes.{previous_loop}.outputs | reject("none")' if previous_loop else "inputs.items"
        options = {key: stage[key] for key in ("concurrency", "on_error")}
        self.loop_names.append(name := f"each{number}")
        return name, make_loop(body, "{{ item }}", for_each=f"{{{{ {source} }}}}", **options)

    @initialize(
        stage_list=st.lists(stages, min_size=2, max_size=3),
        items=st.lists(st.sampled_from("abc"), min_size=2, max_size=3),
        faults=faults,
        interruption=interruptions,
        fails_first_item=st.booleans(),
    )
    def submit(self, stage_list, items, faults, interruption, fails_first_item):
        if fails_first_item:
            # Chance alone rarely lets a later stage complete for only some items, which moved and stale nodes need.
            stage_list, faults = [CONTINUE_STAGE, *stage_list], [500, *[None] * 2 * len(items), *faults]
        self.items, self.faults = items, [*faults, 500]
        nodes = {}
        for number, stage in enumerate(stage_list):
            name, nodes[name] = self.make_stage(number, stage, self.loop_names[-1] if self.loop_names else None)
        outputs = {name: f"{{{{ nodes.{name}.outputs }}}}" for name in self.loop_names}
        self.run_to_end(self.user.run(make_workflow(nodes, outputs, items=items)), interruption)

    @rule(choice=st.integers(0, 9), faults=faults, interruption=interruptions)
    def retry(self, choice, faults, interruption):
        execution_id = self.executions[choice % len(self.executions)].execution_id
        plan = self.user.plan_retry(execution_id)
        self.faults = list(faults)
        accepted, was_confirmed = self.submit_confirming(lambda **options: self.user.retry(execution_id, **options))
        assert plan.needs_confirmation == was_confirmed
        execution = self.run_to_end(accepted, interruption)
        reused = {step.node for step in plan.steps if step.action == "reuse"}
        events = self.user.trace(execution.execution_id).events
        assert not reused & {event.node_id for event in events if event.type == "node.started"}

    @rule(choice=st.integers(0, 99), faults=faults, interruption=interruptions)
    def rerun(self, choice, faults, interruption):
        if not (iterations := self.list_failed_iterations()):
            return
        self.faults = list(faults)
        accepted, _ = self.submit_confirming(
            lambda **options: self.user.rerun(*iterations[choice % len(iterations)], **options)
        )
        self.run_to_end(accepted, interruption)

    @invariant()
    def check_no_effect_is_repeated_without_confirmation(self):
        repeats = Counter()
        for effect, count in (self.receiver.effects - self.expected_effects).items():
            # A request of the previous example may arrive late.
            if effect.startswith(self.prefix):
                repeats[effect.split("/")[1]] += count
        assert repeats <= self.confirmed_repeats

    def teardown(self):
        """A final retry without faults gives the whole result."""
        if not self.executions:
            return
        self.faults, self.provider_failures = [], 0
        original_id = self.executions[0].execution_id
        # Each stale or moved node can take one more retry, and on a loaded machine a node can time out by itself.
        for _ in range(10):
            final = self.run_to_end(
                self.submit_confirming(lambda **options: self.user.retry(original_id, **options))[0], "timeout"
            )
            if final.status == "completed" and not final.failed_iterations:
                break
        assert final.outputs == dict.fromkeys(self.loop_names, self.items)
        # A continued agent is told of an interrupted call, and decides for itself whether to repeat it.
        missing = self.expected_effects - self.receiver.effects
        assert {effect.split("/")[1] for effect in missing} <= self.interrupted_agents
        self.check_no_effect_is_repeated_without_confirmation()

    def list_failed_iterations(self):
        return [
            (execution.execution_id, name, iteration.index)
            for execution in self.executions
            if not execution.rerun_iteration
            for name in self.loop_names
            for iteration in self.user.iterations(execution.execution_id, name).items
            if iteration.status != "completed"
        ]

    def submit_confirming(self, submit):
        """Returns the accepted execution, and whether it needed confirmation."""
        try:
            return submit(), False
        except ApiError as error:
            if error.code != "outcome_unknown":
                raise
            for path in error.details["nodes"]:
                self.record_confirmation(path.rpartition(".")[2])
            return submit(confirm_unknown=True), True

    def record_confirmation(self, name):
        has_completed = any(
            name in execution.nodes and execution.nodes[name].status == "completed" for execution in self.executions
        )
        if "agent" in name and not has_completed:
            # Confirming an interrupted call lets the turn continue, and never repeats the call.
            self.interrupted_agents.add(name)
        else:
            # One confirmation covers a node for all its moved items.
            self.confirmed_repeats[name] += len(self.items) if name in self.index_readers else 1

    def run_to_end(self, accepted, interruption):
        execution_id = accepted.execution_id
        wait_until(lambda: self.receiver.is_hanging.is_set() or self.user.execution(execution_id).terminal_evidence)
        if self.receiver.is_hanging.is_set() and interruption == "cancel":
            self.user.cancel(execution_id)
        elif self.receiver.is_hanging.is_set() and interruption == "kill":
            self.server.restart()
        self.executions.append(execution := wait_for_execution(self.user, accepted))
        self.receiver.release()
        # After a kill, an agent continues without confirmation.
        unknown_calls = (row for row in self.user.get_tool_rows(execution_id) if row.status == "unknown")
        self.interrupted_agents.update(row.node_id.rpartition(".")[2] for row in unknown_calls)
        return execution


@pytest.fixture
def make_machine(serve, model):
    server = serve(
        format_profile("test", model, max_retries=0, approval="never"),
        format_table("workspaces.default", approval="never", network=True, http_allow=["127.0.0.1"]),
    )
    with contextlib.closing(Receiver()) as receiver:
        yield lambda: LineageMachine(server, receiver, model)
    assert "Traceback" not in server.log


def test_machine_reaches_moved_and_stale_nodes(make_machine):
    """The first item fails once. Fixing it moves the second item, and makes the last two nodes stale."""
    stage_list = [
        CONTINUE_STAGE | {"shape": shape, "body": [node_type], "reads_index": True}
        for shape, node_type in (("loop", "shell"), ("single", "shell"), ("single", "agent"))
    ]
    machine = make_machine()
    machine.submit(stage_list=stage_list, items=["a", "b"], faults=[], interruption="timeout", fails_first_item=True)
    machine.teardown()
    repeats = machine.receiver.effects - machine.expected_effects
    assert repeats == {f"{machine.prefix}/{effect}": 1 for effect in ("shell1_0/b", "shell2_0/once", "agent3_0/once")}


def test_no_effect_repeats_without_confirmation(make_machine):
    options = settings(
        max_examples=5 * max(FUZZ, 1),
        stateful_step_count=4,
        derandomize=not FUZZ,
        database=None,
        deadline=None,
        # Concurrent iterations interleave differently each time, so a failure cannot be shrunk reliably.
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine(make_machine, settings=options)
