"""Drives Codex directly, with the settings that Wakeline uses."""

import asyncio
import json
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from wakeline.agents.external.codex.installation import Installation, build_thread_settings, build_turn_settings
from wakeline.config import Profile

PROFILE = {"agent": "codex", "model": "scripted", "base_url": "{model_url}/v1"}


@asynccontextmanager
async def start_agent(model_url: str, directory: Path) -> AsyncIterator[Callable[[str], Awaitable[str]]]:
    profile = Profile.model_validate({name: value.format(model_url=model_url) for name, value in PROFILE.items()})
    codex, workspace = Installation(directory / "home"), directory / "work"
    for path in (codex.home, workspace):
        path.mkdir(parents=True, exist_ok=True)
    codex.create_files()
    async with (
        _run_process(codex.build_exec_server_command(), codex.build_exec_server_env(), codex.home),
        _run_process(
            codex.build_app_server_command(profile, str(profile.base_url)),
            codex.build_app_server_env("dummy"),
            codex.home,
        ) as app,
    ):

        async def send_request(method: str, params: dict[str, Any], until: str | None = None) -> Any:
            """Returns the request's result or, with `until`, the parameters of that notification."""
            assert app.stdin and app.stdout
            app.stdin.write(json.dumps({"id": 0, "method": method, "params": params}).encode() + b"\n")
            while (message := json.loads(await app.stdout.readline())).get("method") != until:
                pass
            return message["params" if until else "result"]

        client = {"name": "benchmark", "version": "1"}
        await send_request("initialize", {"clientInfo": client, "capabilities": {"experimentalApi": True}})
        thread = (await send_request("thread/start", build_thread_settings(profile, workspace)))["thread"]["id"]

        turn_settings = build_turn_settings(network=False)

        async def run_turn(prompt: str) -> str:
            params = {"threadId": thread, "input": [{"type": "text", "text": prompt}], **turn_settings}
            return str((await send_request("turn/start", params, "turn/completed"))["turn"]["items"][-1]["text"])

        yield run_turn


@asynccontextmanager
async def _run_process(
    argv: Sequence[str], env: Mapping[str, str], home: Path
) -> AsyncIterator[asyncio.subprocess.Process]:
    process = await asyncio.create_subprocess_exec(
        *argv,
        env={"PATH": os.defpath, "HOME": str(home), **env},
        cwd=home,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        # The exec server may have exited already, after the app server.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
