import asyncio
import sys
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Protocol, TypeVar

from aiohttp import ClientSession

from benchmarks import model
from benchmarks.harness import find_free_port, run_server

WARM_UP_TURNS = 30


class Server(Protocol):
    http: ClientSession
    health_path: str

    async def create_session(self) -> str: ...

    async def run_turn(self, session: str, prompt: str) -> str:
        """Submits a turn, and waits for its final answer."""


ServerT = TypeVar("ServerT", bound=Server)
# Starts a server, given its data dir and the model's base URL.
ServerStarter = Callable[[Path, str], AbstractAsyncContextManager[ServerT]]


@asynccontextmanager
async def start_warmed_server(
    start: ServerStarter[ServerT], data_dir: Path, *, delay_seconds: float = 0, concurrency: int = 1
) -> AsyncIterator[ServerT]:
    """Starts the model and the server, and runs warm-up turns. `delay_seconds` delays each model response."""
    port = find_free_port()
    async with (
        run_server(port, sys.executable, "-m", model.__name__, port, delay_seconds) as url,
        start(data_dir, f"{url}/v1") as server,
    ):
        for _ in range(0, WARM_UP_TURNS, concurrency):
            await asyncio.gather(*[time_turn(server, await server.create_session()) for _ in range(concurrency)])
        yield server


async def time_turn(server: Server, session: str) -> float:
    """Returns the milliseconds from submission to answer. The prompt is unique, so a wrong answer is detected."""
    prompt = f"What caused the incident? Ticket {uuid.uuid4().hex[:12]}."
    start = time.perf_counter()
    answer = await server.run_turn(session, prompt)
    elapsed = time.perf_counter() - start
    if answer != model.format_answer(prompt):
        raise RuntimeError(f"{prompt!r} has an unexpected answer: {answer!r}")
    return elapsed * 1000
