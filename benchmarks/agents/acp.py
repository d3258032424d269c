"""Drives OpenCode directly with Wakeline's settings. The plugin is off, so its cost counts as Wakeline's."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from wakeline.agents.external.acp import opencode
from wakeline.agents.external.driver import LaunchConfig
from wakeline.config import Profile, Workspace
from wakeline.tools.base import ExecutionWorkspace

COMMAND = [str(Path(__file__).parents[2] / "tests/programs/node_modules/.bin/opencode"), "acp"]
PROFILE = {"agent": "acp", "command": COMMAND, "model": "scripted", "base_url": "{model_url}/v1"}


@asynccontextmanager
async def start_agent(model_url: str, directory: Path) -> AsyncIterator[Callable[[str], Awaitable[str]]]:
    home, workspace = directory / "home", directory / "work"
    for path in (home, workspace):
        path.mkdir(parents=True, exist_ok=True)
    base_url = f"{model_url}/v1"
    profile = Profile.model_validate(PROFILE | {"base_url": base_url})
    setup = LaunchConfig(profile, ExecutionWorkspace(workspace, Workspace(), (), {}), home, None, base_url, "dummy")
    opencode.reset_config_directory(home)
    process = await asyncio.create_subprocess_exec(
        *COMMAND,
        "--pure",
        env={"PATH": os.defpath, "HOME": str(home), **opencode.build_environment(setup, {})},
        cwd=workspace,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )

    async def send_request(method: str, params: dict[str, Any]) -> tuple[Any, str]:
        """Returns the request's result and the text that was streamed before it."""
        assert process.stdin and process.stdout
        request = {"jsonrpc": "2.0", "id": 0, "method": method, "params": params}
        process.stdin.write(json.dumps(request).encode() + b"\n")
        chunks = []
        while "method" in (message := json.loads(await process.stdout.readline())):
            if (update := message["params"]["update"])["sessionUpdate"] == "agent_message_chunk":
                chunks.append(update["content"]["text"])
        return message["result"], "".join(chunks)

    try:
        await send_request("initialize", {"protocolVersion": 1})
        session, _ = await send_request("session/new", {"cwd": str(workspace), "mcpServers": []})

        async def run_turn(prompt: str) -> str:
            params = {"sessionId": session["sessionId"], "prompt": [{"type": "text", "text": prompt}]}
            return (await send_request("session/prompt", params))[1]

        yield run_turn
    finally:
        process.kill()
        await process.wait()
