"""The real executor and recorder, with an agent that the test controls."""

import asyncio

import pytest

from wakeline.agents.builtin.agent import BuiltinAgent
from wakeline.api_models.executions import ExecutionDetail
from wakeline.api_models.requests import CreateSessionRequest, DecisionRequest, SendTurnRequest
from wakeline.auth.authorization import Principal
from wakeline.bootstrap import start_server
from wakeline.core import backoff
from wakeline.core.errors import UnavailableError
from wakeline.core.events import ModelResponded, Usage
from wakeline.core.payload import Payload
from wakeline.storage import users

pytestmark = pytest.mark.anyio

ANA = Principal("ana")


class ControlledAgent:
    """Each turn passes its context to the test, and returns the answer that the test provides."""

    def __init__(self, services):
        self.services = services
        self.contexts, self.answers = asyncio.Queue(), asyncio.Queue()

    async def run(self, turn, context):
        self.contexts.put_nowait(context)
        return await self.answers.get()

    async def start_turn(self, session_id=None):
        if session_id is None:
            session_id = (
                await self.services.sessions.create_session(ANA, CreateSessionRequest(providerProfile="test"))
            ).id
        execution = await self.services.turns.submit_turn(ANA, SendTurnRequest(message="hello", sessionId=session_id))
        return execution, await self.contexts.get()

    async def finish_turn(self, execution, answer):
        self.answers.put_nowait(answer)
        await self.services.executions.wait_for_end(execution, 30)
        return await self.services.executions.get_result(execution)

    async def list_assistant_rows(self, execution):
        return [
            row for row in (await self.services.executions.get_trace(execution, 0, 100)).rows if row.kind == "assistant"
        ]


@pytest.fixture
async def agent(resources, db, monkeypatch):
    await db.write(users.add_user, "ana", admin=False)
    async with start_server(resources) as (services, _):
        agent = ControlledAgent(services)
        monkeypatch.setattr(BuiltinAgent, "run", agent.run)
        yield agent


def make_response(text):
    return ModelResponded(1, 0, Usage(), Payload(text))


async def test_late_event_changes_no_result_or_archive(agent):
    """It also stays with its own turn, although the session's next turn has started."""
    services = agent.services
    first, first_context = await agent.start_turn()
    await services.control.send_signal(ANA, first, "cancel")
    canceled = await services.executions.get_result(first)
    archive = await services.access.get_archive(ANA, canceled.archive_ref)
    second, second_context = await agent.start_turn(first.session_id)

    first_context.emit(make_response("from first"))
    await first_context.commit()
    second_context.emit(make_response("from second"))
    assert (await agent.finish_turn(second, "second answer")).reply.content == "second answer"

    rows = [[(row.body, row.marks) for row in await agent.list_assistant_rows(turn)] for turn in (first, second)]
    assert rows == [[("from first", ["late"])], [("from second", [])]]
    assert (canceled.status, await services.executions.get_result(first)) == ("canceled", canceled)
    assert await services.access.get_archive(ANA, canceled.archive_ref) == archive


async def test_lost_commit_response_does_not_cancel(agent, db, monkeypatch):
    execution, context = await agent.start_turn()
    write = db.backend.write

    async def write_and_lose_response(*arguments, **options):
        monkeypatch.setattr(db.backend, "write", write)
        await write(*arguments, **options)
        raise ConnectionResetError

    await context.commit()
    monkeypatch.setattr(db.backend, "write", write_and_lose_response)
    with pytest.raises(UnavailableError):
        await context.request_approval("step", "shell", {}, timeout=60_000)

    await agent.contexts.get()
    detail = ExecutionDetail.model_validate_json(await agent.services.executions.encode_detail(ANA, execution))
    [request] = detail.approvals
    decision = DecisionRequest(requestId=request.request_id, decision="approved")
    await agent.services.control.decide_approval(ANA, execution, decision)
    result = await agent.finish_turn(execution, "done")
    assert (result.status, result.agent_run.attempt) == ("completed", 2)


@pytest.mark.parametrize(("timeout", "expected_texts", "expected_attempt"), [(30, ["1", "2", "3", "4"], 1), (0, [], 2)])
async def test_writes_survive_short_outage_in_order(agent, db, monkeypatch, timeout, expected_texts, expected_attempt):
    execution, context = await agent.start_turn()
    write, errors = db.backend.write, [OSError, OSError, None, OSError]

    async def write_or_fail(*arguments, **options):
        if errors and (error := errors.pop(0)):
            raise error
        return await write(*arguments, **options)

    await context.commit()
    monkeypatch.setattr(backoff, "OUTAGE_TIMEOUT_SECONDS", timeout)
    monkeypatch.setattr(db.backend, "write", write_or_fail)
    commits = []
    for text in "1234":
        context.emit(make_response(text))
        commits.append(asyncio.create_task(context.commit()))
        await asyncio.sleep(0.01)
    await asyncio.gather(*commits, return_exceptions=True)

    result = await agent.finish_turn(execution, "done")
    texts = [row.body for row in await agent.list_assistant_rows(execution)]
    assert (texts, result.agent_run.attempt) == (expected_texts, expected_attempt)
