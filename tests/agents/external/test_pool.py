import asyncio
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import pytest

from wakeline.agents.external.driver import LaunchConfig
from wakeline.agents.external.pool import AgentProcess, AgentProcessPool
from wakeline.config import LimitsConfig, Workspace
from wakeline.tools.base import ExecutionWorkspace

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def launch_driver(config):
    async with config.start_process(["cat"], env={}) as process:
        yield process


async def run_turn(pool, home):
    """Leases the process for `home` and leaves it warm. Returns it and its driver, which is the `cat` process."""
    workspace = ExecutionWorkspace(home.parent, Workspace(sandbox="none"), (), {})
    config = LaunchConfig(None, workspace, home, None, "", "")
    launch_process = partial(AgentProcess, SimpleNamespace(launch_driver=launch_driver), config)
    async with asyncio.timeout(30), pool.lease_process(home, launch_process) as process:
        process.is_reusable = True
        return process, await process.wait_for_driver()


@pytest.fixture
async def pool():
    pool = AgentProcessPool(LimitsConfig(agent_processes=2))
    yield pool
    await pool.stop_processes()


async def test_process_with_deleted_home_is_stopped(pool, tmp_path):
    processes = []
    for name in ("deleted", "existing"):
        (home := tmp_path / name).mkdir()
        process, _ = await run_turn(pool, home)
        processes.append(process)
    (tmp_path / "deleted").rmdir()
    pool.stop_orphaned_processes()
    assert [process.is_alive for process in processes] == [False, True]


async def test_exited_idle_process_is_evicted_first(pool, tmp_path):
    _, running_driver = await run_turn(pool, tmp_path / "running")
    _, exited_driver = await run_turn(pool, tmp_path / "exited")
    exited_driver.kill()
    await exited_driver.wait()
    await run_turn(pool, tmp_path / "new")
    _, reused_driver = await run_turn(pool, tmp_path / "running")
    assert reused_driver is running_driver
