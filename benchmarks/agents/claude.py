"""Drives Claude Code directly, with the arguments and environment that Wakeline uses."""

import asyncio
import json
import os
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from wakeline.agents.external.claude import command
from wakeline.agents.external.driver import LaunchConfig
from wakeline.config import Profile, Workspace
from wakeline.tools.base import ExecutionWorkspace

PROFILE = {"agent": "claude", "model": "scripted", "base_url": "{model_url}"}


@asynccontextmanager
async def start_agent(model_url: str, directory: Path) -> AsyncIterator[Callable[[str], Awaitable[str]]]:
    workspace, home = directory / "work", directory / "home"
    for path in (workspace, home):
        path.mkdir()
    profile = Profile.model_validate(PROFILE | {"base_url": model_url})
    setup = LaunchConfig(profile, ExecutionWorkspace(workspace, Workspace(), (), {}), home, None, model_url, "dummy")
    process = await asyncio.create_subprocess_exec(
        *command.build_arguments(setup),
        env={"PATH": os.defpath, **command.build_environment(setup)},
        cwd=workspace,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )

    async def run_turn(prompt: str) -> str:
        assert process.stdin and process.stdout
        message = {"role": "user", "content": prompt}
        request = {"type": "user", "uuid": str(uuid.uuid4()), "message": message, "client_composed": True}
        process.stdin.write(f"{json.dumps(request)}\n".encode())
        async for line in process.stdout:
            if (event := json.loads(line))["type"] == "result":
                return str(event["result"])
        raise RuntimeError("Claude Code exited.")

    try:
        yield run_turn
    finally:
        process.kill()
        await process.wait()
