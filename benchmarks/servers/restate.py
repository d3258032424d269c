"""Restate's server, with the agent service of peers/restate_app.py."""

import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import ClientSession

from benchmarks.harness import ROOT, ensure_peer_python, find_free_port, run_server
from benchmarks.model import WORKSPACE

SERVER_VERSION = "1.8.1"


class Restate:
    health_path = "/restate/health"

    def __init__(self, http: ClientSession) -> None:
        self.http = http

    async def create_session(self) -> str:
        """Sends no request, because the service has no sessions."""
        return ""

    async def run_turn(self, session: str, prompt: str) -> str:
        async with self.http.post("/agent/run_turn", json=prompt) as response:
            return str(await response.json())


def ensure_server_program() -> Path:
    """Returns the path of `restate-server`, which is installed from npm on first use."""
    directory = ROOT / ".peers" / f"restate-server-{SERVER_VERSION}"
    pattern = "node_modules/@restatedev/restate-server-*/bin/restate-server"
    if not any(directory.glob(pattern)):
        # A dependency's install script sends telemetry.
        options = ["--silent", "--ignore-scripts", "--no-audit", "--prefix", str(directory)]
        subprocess.run(["npm", "install", *options, f"@restatedev/restate-server@{SERVER_VERSION}"], check=True)
    return next(directory.glob(pattern))


@asynccontextmanager
async def start(data_dir: Path, model_url: str, *, asgi_server: str) -> AsyncIterator[Restate]:
    """Starts the server and the service. `asgi_server` is "hypercorn" or "uvicorn"."""
    python, program = ensure_peer_python("restate"), ensure_server_program()
    service_port, ingress_port, admin_port, node_port = (find_free_port() for _ in range(4))
    service_command = (python, ROOT / "peers" / "restate_app.py", service_port, WORKSPACE, model_url, asgi_server)
    settings = {
        "RESTATE_DISABLE_TELEMETRY": "true",
        "RESTATE_DEFAULT_NUM_PARTITIONS": "2",
        "RESTATE_BASE_DIR": str(data_dir),
        "RESTATE_BIND_IP": "127.0.0.1",
        "RESTATE_ADVERTISED_HOST": "127.0.0.1",
        "RESTATE_BIND_PORT": str(node_port),
        "RESTATE_ADMIN__BIND_PORT": str(admin_port),
        "RESTATE_INGRESS__BIND_PORT": str(ingress_port),
    }
    async with (
        run_server(service_port, *service_command) as service_url,
        run_server(ingress_port, program, **settings) as url,
        ClientSession(url, raise_for_status=True) as http,
    ):
        async with http.post(f"http://127.0.0.1:{admin_port}/deployments", json={"uri": service_url}) as response:
            await response.read()
        yield Restate(http)
