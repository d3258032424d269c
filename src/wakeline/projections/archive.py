"""Builds the archive of an agent turn from its events, and the turn's summary from the archive."""

from collections import Counter
from collections.abc import Iterable, Sequence

from wakeline.core import events as e
from wakeline.core.archive import FORMAT_VERSION, Archive, ArchivedCall, ArchivedStep, ArchivePolicy
from wakeline.core.events import RawEvent, Usage
from wakeline.core.payload import Payload
from wakeline.core.records import CatalogEntry, Execution, Summary

# A model can invent any number of tool names, and a summary is stored permanently.
_MAX_TOOL_NAMES = 40
_MAX_TOOL_NAME_CHARS = 64


def build_archive(execution: Execution, entry: CatalogEntry, events: Sequence[RawEvent]) -> Archive:
    policy = entry.policy
    ready = next((raw.event for raw in reversed(events) if isinstance(raw.event, e.AgentReady)), None)
    return Archive(
        format=FORMAT_VERSION,
        ref=entry.ref,
        policy=ArchivePolicy(policy.version, policy.retention, policy.redaction, entry.expires_at),
        command_id=execution.id,
        trace_id=execution.trace_id,
        node=entry.node,
        provider=ready.provider if ready else execution.provider,
        model=ready.model if ready else execution.model,
        terminal_status=entry.terminal_status,
        error_code=entry.error_code,
        finished_at=entry.finished_at,
        prompt=next((raw.event.input for raw in events if isinstance(raw.event, e.ExecutionRequested)), None),
        steps=build_steps(events),
    )


def build_steps(events: Iterable[RawEvent]) -> list[ArchivedStep]:
    """Groups all responses, calls and results by iteration, including duplicate and unmatched ones.

    A step whose calls and results cannot be paired one to one gets `replay_blocked`.
    """
    steps: dict[int, ArchivedStep] = {}
    calls: dict[str, tuple[ArchivedStep, ArchivedCall]] = {}

    def get_or_create_step(iteration: int, at: int) -> ArchivedStep:
        return steps.setdefault(iteration, ArchivedStep(len(steps) + 1, iteration, at))

    for raw_event in events:
        match event := raw_event.event:
            case e.ModelResponded():
                step = get_or_create_step(event.iteration, raw_event.at)
                step.text, step.usage = event.text or step.text, step.usage + event.usage
            case e.ToolCalled():
                step = get_or_create_step(event.iteration, raw_event.at)
                if event.key in calls:
                    step.replay_blocked = calls[event.key][0].replay_blocked = True
                calls[event.key] = step, ArchivedCall(event.call_id, event.name, event.arguments)
                step.tool_calls.append(calls[event.key][1])
            case e.ToolFinished():
                if event.key not in calls:
                    step = get_or_create_step(max(steps, default=1), raw_event.at)
                    step.replay_blocked = True
                    calls[event.key] = step, ArchivedCall(event.key, event.name, Payload())
                    step.tool_calls.append(calls[event.key][1])
                step, call = calls[event.key]
                if call.result is None:
                    call.status, call.duration_ms, call.result = event.status, event.duration_ms, event.result
                else:
                    step.replay_blocked = True
                    call.further_results.append(event.result)

    for step in steps.values():
        step.replay_blocked |= len({call.call_id for call in step.tool_calls}) < len(step.tool_calls)
    return list(steps.values())


def list_tool_names(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the distinct `names` in order, limited in length and in number."""
    return tuple(dict.fromkeys(name[:_MAX_TOOL_NAME_CHARS] for name in names))[:_MAX_TOOL_NAMES]


def summarize_steps(steps: Sequence[ArchivedStep]) -> Summary:
    calls = [call for step in steps for call in step.tool_calls]
    return Summary(
        steps=len(steps),
        tool_names=list_tool_names(call.tool_name for call in calls),
        statuses=dict(Counter(call.status for call in calls)),
        usage=sum((step.usage for step in steps), Usage()),
    )
