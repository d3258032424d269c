"""Masks an execution's text outside its attempt, where the recorder's redactor is not available."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from wakeline.core.cpu_queue import get_cpu_queue
from wakeline.core.events import StoredEvent
from wakeline.core.records import Execution
from wakeline.core.time import now_ms
from wakeline.db.database import Database
from wakeline.projections.events import make_preview
from wakeline.redaction.learning import LearnedSecrets
from wakeline.redaction.redactor import Redactor
from wakeline.storage import checkpoints, encrypted_values, listing

# Enough for masking to see the whole of a secret that starts within the preview.
_PREVIEW_SOURCE_CHARS = 4096


async def load_redactor(db: Database, base: Redactor, execution: Execution) -> Redactor:
    """Returns `base` with the learned secrets of the execution's scope, and those among a workflow's inputs."""
    values = await db.read(encrypted_values.read_learned_secrets, encrypted_values.get_scope_id(execution))
    redactor = base.with_learning(LearnedSecrets(values))
    if execution.kind != "workflow":
        return redactor
    queue = get_cpu_queue(execution.owner, "executions")
    plan = await checkpoints.load_plan(db, queue, execution.id)
    secret_inputs = await checkpoints.load_secret_inputs(db, execution.id)
    return await queue.run(redactor.with_inputs, [*plan.all_inputs, *secret_inputs])


async def load_outbound_masker(
    db: Database, base: Redactor, execution: Execution
) -> Callable[[StoredEvent], StoredEvent]:
    """Returns a function that redacts `diagnostic` events as `balanced`, since an external copy does not expire."""
    if execution.policy.redaction != "diagnostic":
        return lambda stored: stored
    redactor, policy = await load_redactor(db, base, execution), replace(execution.policy, redaction="balanced")
    return lambda stored: replace(stored, event=redactor.redact_event(stored, policy).event)


async def restore_previews(db: Database, base: Redactor, executions: Sequence[Execution]) -> Sequence[Execution]:
    """Returns `executions`. A `preview` that expired with its trace is derived again from the encrypted prompt."""
    expired = {execution.id: execution for execution in executions if execution.is_trace_expired(now_ms())}
    if not expired:
        return executions
    previews = {id: execution.workflow.name for id, execution in expired.items()}
    with_prompt = [item for item in expired.values() if item.kind != "workflow" and item.policy.redaction != "strict"]
    for id, (prompt, secrets) in (await db.read(listing.read_preview_sources, with_prompt)).items():
        if prompt:
            redactor = base.with_learning(LearnedSecrets(secrets))
            previews[id] = make_preview(redactor.mask_text(prompt[:_PREVIEW_SOURCE_CHARS]))
    return [
        replace(execution, preview=previews[execution.id]) if execution.id in expired else execution
        for execution in executions
    ]
