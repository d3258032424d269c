"""One user's backlog does not block another user."""

import asyncio
import random
import threading

import pytest

from tests.support.model import block_until, say
from tests.support.server import format_profile, format_table, make_unique_text, wait_until
from wakeline.config import Config, Profile
from wakeline.core.concurrency import FairSemaphore
from wakeline.runtime.agent_runner import AgentRegistry
from wakeline.tools.toolkit import Toolkit

BACKLOG_SIZE = 8


def get_start_order(model, users, is_queued, **options):
    """Queues a backlog for each user but the last, who queues one turn. Returns the names in request order."""
    prompt, gate = make_unique_text(), threading.Event()
    model.on(prompt, block_until(gate, say("done")))
    turns = []
    for user in users:
        count = 1 if user is users[-1] else BACKLOG_SIZE
        turns += [(user, user.start(f"{prompt} {user.name}", **options)) for _ in range(count)]
    wait_until(lambda: is_queued(*turns[-1]))
    gate.set()
    assert {user.wait(id).status for user, id in turns} == {"completed"}
    return [request.prompt.split()[-1] for request in model.requests if prompt in request.prompt]


def test_model_permits_rotate_between_users(serve, model):
    server = serve(format_profile("test", model, max_concurrent=1))

    def is_queued(user, id):
        return any(event.type == "agent.ready" for event in user.trace(id).events)

    order = get_start_order(model, [server.ana, server.get_user("cy"), server.get_user("ben")], is_queued)
    assert (sorted(order[1:4]), sorted(order[4:6])) == (["ana", "ben", "cy"], ["ana", "cy"])


def test_shared_path_rotates_between_users(serve, model, tmp_path):
    server = serve(format_profile("test", model), format_table("workspaces.shared", path=tmp_path, members=["*"]))
    users = [server.ana, server.get_user("ben"), server.get_user("cy")]
    order = get_start_order(model, users, lambda *_: True, workspace="shared")
    assert order[:5] == ["ana", "ben", "cy", "ana", "ben"]


@pytest.mark.anyio
async def test_backlog_resumes_together_after_agent_start(model):
    agents, settings = (
        AgentRegistry(Config(), Toolkit(Config())),
        Profile(model="openai-chat:scripted", base_url=model.base_url()),
    )
    backlog = [asyncio.create_task(agents.get_prepared_agent(settings)) for _ in range(2_000)]
    await backlog[0]
    done_count = sum(task.done() for task in backlog)
    await asyncio.gather(*backlog)
    await agents.aclose()
    assert done_count == len(backlog)


@pytest.mark.anyio
@pytest.mark.parametrize("seed", range(20))
async def test_cancellations_neither_leak_nor_duplicate_permits(seed):
    rng, semaphore, holders, peak_counts = random.Random(seed), FairSemaphore(2), set(), []

    async def use_permit(index):
        await semaphore.acquire(rng.choice("abc"))
        holders.add(index)
        peak_counts.append(len(holders))
        try:
            await asyncio.sleep(0)
        finally:
            holders.remove(index)
            semaphore.release()

    tasks = [asyncio.create_task(use_permit(index)) for index in range(40)]
    while pending := [task for task in tasks if not task.done()]:
        rng.choice(pending).cancel()
        await asyncio.sleep(0)

    assert max(peak_counts) == 2
    for _ in range(2):
        assert not semaphore.is_locked()
        await semaphore.acquire("a")
    assert semaphore.is_locked()
