import json
import subprocess
import sys
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from aiohttp import ClientSession, TCPConnector

from benchmarks.harness import build_clean_environment, find_free_port, find_server_process, run_server, temp_directory
from benchmarks.model import WORKSPACE

PROGRAM = Path(sys.executable).with_name("wakeline")
BUILTIN = {"model": "openai-chat:bench", "base_url": "{model_url}"}


class Wakeline:
    health_path = "/healthz"

    def __init__(self, http: ClientSession, url: str, key: str) -> None:
        self.http = http
        self.url = url
        self.key = key

    async def request(self, method: str, path: str, body: object = None) -> Any:
        """Sends `body` as JSON, and returns the parsed response."""
        async with self.http.request(method, path, json=body) as response:
            return await response.json()

    async def create_session(self) -> str:
        response = await self.request("POST", "/v1/agent/sessions", {"providerProfile": "bench"})
        return str(response["session"]["sessionId"])

    async def run_turn(self, session: str, prompt: str) -> str:
        trace_id = (await self.request("POST", "/v1/agent/chat", {"message": prompt, "sessionId": session}))["traceId"]
        result = await self.request("GET", f"/v1/agent/chat/result/{trace_id}?wait=60")
        if result["status"] != "completed":
            raise RuntimeError(f"Turn {trace_id} has status {result['status']}: {result.get('error')}")
        return str(result["reply"]["content"])

    async def run_workflow(self, definition: dict[str, Any]) -> Any:
        """Runs a workflow to completion and returns its outputs."""
        url = (await self.request("POST", "/executions", {"definition": definition}))["resultUrl"]
        while True:
            async with self.http.get(f"{url}?wait=60") as response:
                if response.status == 200:
                    return (await response.json())["outputs"]


@asynccontextmanager
async def connect(url: str, key: str) -> AsyncIterator[Wakeline]:
    headers = {"Authorization": f"Bearer {key}"}
    async with ClientSession(url, headers=headers, raise_for_status=True, connector=TCPConnector(limit=0)) as http:
        yield Wakeline(http, url, key)


def run_cli(home: Path, *arguments: str | Path, **env: str) -> str:
    """Runs `wakeline` in `home` with a clean environment plus `env`, and returns its stripped output."""
    env |= build_clean_environment(home)
    return subprocess.check_output([PROGRAM, *arguments], env=env, cwd=home, text=True).strip()


def get_peak_memory(data_dir: Path) -> int:
    """Returns the peak resident bytes of the server on `data_dir`."""
    status = Path(f"/proc/{find_server_process(data_dir).pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def format_config(model_url: str, profile: Mapping[str, Any] = BUILTIN, directory: Path = WORKSPACE) -> str:
    settings = "".join(f"{key} = {json.dumps(value)}\n" for key, value in profile.items())
    workspace = f"[workspaces.default]\nconcurrent = true\npath = {json.dumps(str(directory))}\n"
    return f"[profiles.bench]\n{settings.replace('{model_url}', model_url)}{workspace}"


@asynccontextmanager
async def start(
    data_dir: Path,
    model_url: str = "http://127.0.0.1:1/unused",
    profile: Mapping[str, Any] = BUILTIN,
    directory: Path = WORKSPACE,
    extra_config: str = "",
) -> AsyncIterator[Wakeline]:
    """Starts a server. `extra_config` is appended to the config, whose last table is the default workspace."""
    with temp_directory() as home:
        config = home / "wakeline.toml"
        config.write_text(format_config(model_url, profile, directory) + extra_config)
        store_options = ("--data-dir", str(data_dir), "--config", str(config))
        key = run_cli(home, "user", "add", f"bench-{uuid.uuid4().hex[:8]}", "--admin", *store_options)
        port = find_free_port()
        async with (
            run_server(port, PROGRAM, "serve", *store_options, "--port", port) as url,
            connect(url, key) as server,
        ):
            yield server
