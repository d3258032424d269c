"""`wakeline doctor --live`: runs one real turn for each profile, in a temporary store, and reports what happened."""

import secrets
import tempfile
from pathlib import Path

from wakeline.api_models.executions import ExecutionDetail
from wakeline.api_models.requests import CreateSessionRequest, SendTurnRequest
from wakeline.api_models.traces import TraceRow
from wakeline.auth.authorization import Principal
from wakeline.bootstrap import ProcessResources, Services, start_server
from wakeline.config import Config, Profile
from wakeline.core.limits import TRACE_PAGE_SIZE
from wakeline.core.notifications import NotificationBus
from wakeline.core.time import MINUTE, SECOND, format_duration
from wakeline.maintenance.doctor import Finding
from wakeline.projections.events import format_one_line
from wakeline.redaction.redactor import Redactor
from wakeline.storage import users
from wakeline.storage.store import open_store

FILE_NAME = "parcel.txt"
PROMPT = f"Read the file {FILE_NAME}, and tell me the parcel number that is in it."

_USER = Principal("doctor", is_admin=True)
_TIMEOUT = 10 * MINUTE
_MAX_ITERATIONS = 5
_QUOTED_CHARS = 200


async def check_profiles_live(config: Config, hidden_paths: tuple[Path, ...]) -> list[Finding]:
    """Returns one finding for each profile. No tool may read `hidden_paths`: the real data dir and config."""
    with tempfile.TemporaryDirectory(prefix="wakeline-doctor-") as directory:
        isolated = _isolate_config(config)
        bus = NotificationBus()
        async with open_store(Path(directory), isolated, on_commit=bus.publish) as store:
            await store.db.write(users.add_user, _USER.name, admin=True)
            redactor = Redactor(config.read_secret_values())
            resources = ProcessResources(isolated, store, bus, redactor, (store.data_dir, *hidden_paths))
            async with start_server(resources) as (services, _):
                return [await _check_profile(services, name) for name in isolated.profiles]


def _isolate_config(config: Config) -> Config:
    """Keeps the model and sandbox settings. Drops the real store, shared directories, MCP servers and webhooks."""
    workspaces = {name: entry.model_copy(update={"path": None}) for name, entry in config.workspaces.items()}
    profiles = {name: _isolate_profile(profile) for name, profile in config.profiles.items()}
    return Config(profiles=profiles, workspaces=workspaces)


def _isolate_profile(profile: Profile) -> Profile:
    overrides = {
        # No user can approve, so a call that needs approval is rejected immediately.
        "approval": "risky",
        "approval_timeout": 1,
        "mcp": (),
        "tools": None,
        "redaction": None,
        "max_iterations": _MAX_ITERATIONS,
        "max_retries": min(profile.max_retries, 1),
        "timeout": min(profile.timeout, _TIMEOUT),
    }
    return profile.model_copy(update=overrides)


async def _check_profile(services: Services, name: str) -> Finding:
    session_request = CreateSessionRequest.model_validate({"providerProfile": name})
    session = await services.sessions.create_session(_USER, session_request)
    parcel_number = str(10_000 + secrets.randbelow(90_000))
    (root := services.store.get_private_workspace(session.id)).mkdir(parents=True)
    (root / FILE_NAME).write_text(f"The parcel number is {parcel_number}.\n")

    turn_request = SendTurnRequest.model_validate({"sessionId": session.id, "message": PROMPT})
    turn = await services.turns.submit_turn(_USER, turn_request)
    await services.executions.wait_for_end(turn, 2 * _TIMEOUT / SECOND)
    execution = ExecutionDetail.model_validate_json(await services.executions.encode_detail(_USER, turn))
    trace = await services.executions.get_trace(turn, 0, TRACE_PAGE_SIZE)
    problem = _find_problem(execution, trace.rows, parcel_number)
    detail = "; ".join(filter(None, [problem, _describe_turn(execution, trace.rows)]))
    return Finding(f"profile {name}, live", problem is None, services.redactor.mask_text(detail))


def _find_problem(execution: ExecutionDetail, rows: list[TraceRow], parcel_number: str) -> str | None:
    if execution.error:
        return f"{execution.error.message} ({execution.error.code})"
    if execution.outputs is None:
        return f"the turn is still {execution.status}"
    answer = execution.outputs["text"]
    if parcel_number in answer:
        return None
    quoted = format_one_line(answer, _QUOTED_CHARS)
    if not any(row.kind == "tool" for row in rows):
        return f"the model called no tool, so it or its server may not support tool calls. It answered {quoted!r}"
    return f"the answer lacks the number {parcel_number} from {FILE_NAME}. It was {quoted!r}"


def _describe_turn(execution: ExecutionDetail, rows: list[TraceRow]) -> str:
    details = [f"{execution.provider} {execution.model} took {format_duration(execution.duration_ms or 0)}"]
    details += [f"called {row.title} ({row.status})" for row in rows if row.kind == "tool"]
    details += [f"warning: {row.title}" for row in rows if row.kind == "blocker" and row.tone != "danger"]
    if execution.trace_summary and execution.trace_summary.steps:
        usage = execution.trace_summary.usage
        details.append(f"{usage.input_tokens:,} input tokens ({usage.cache_read_tokens:,} cached)")
        details.append(f"{usage.output_tokens:,} output tokens")
        details.append("no known price" if usage.cost_usd is None else f"${usage.cost_usd:.4f}")
    return ", ".join(details)
