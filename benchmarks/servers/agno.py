import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import ClientSession

from benchmarks.harness import ROOT, ensure_peer_python, find_free_port, run_server
from benchmarks.model import WORKSPACE


class Agno:
    health_path = "/health"

    def __init__(self, http: ClientSession) -> None:
        self.http = http

    async def create_session(self) -> str:
        """Generates an id locally, because Agno creates a session on its first run."""
        return str(uuid.uuid4())

    async def run_turn(self, session: str, prompt: str) -> str:
        form = {"message": prompt, "session_id": session, "stream": "false"}
        async with self.http.post("/agents/bench/runs", data=form) as response:
            return str((await response.json())["content"])


@asynccontextmanager
async def start(data_dir: Path, model_url: str, *, recorded: bool) -> AsyncIterator[Agno]:
    port, python = find_free_port(), ensure_peer_python("agno")
    command = (python, ROOT / "peers" / "agno_app.py", port, data_dir, WORKSPACE, model_url, recorded)
    async with run_server(port, *command) as url, ClientSession(url, raise_for_status=True) as http:
        yield Agno(http)
