"""Wakeline's overhead on a warm turn of a code agent: the median of 40 one-response turns in one session.

The same program, with the same settings, is driven alternately directly and through Wakeline's HTTP API. Both work in
an empty directory. In a git repository, recording the changes costs more; see `changes`.
"""

import importlib
import statistics
import sys
import time
import uuid
from collections.abc import Awaitable, Callable
from functools import partial

from benchmarks.harness import find_free_port, run_server, temp_directory
from benchmarks.report import Report
from benchmarks.servers import wakeline

AGENTS = ("codex", "claude", "acp")
WARM_UP_TURNS = 3
TURNS = 40


async def run(report: Report) -> None:
    table = report.add_table("Agent", "Directly, ms", "Through Wakeline, ms", "Added, ms")
    port = find_free_port()
    async with run_server(port, sys.executable, "-m", "benchmarks.agents.model", port) as model_url:
        for name in AGENTS:
            agent = importlib.import_module(f"benchmarks.agents.{name}")
            with temp_directory() as data_dir, temp_directory() as directory, temp_directory() as workspace:
                async with (
                    agent.start_agent(model_url, directory) as run_direct_turn,
                    wakeline.start(data_dir, model_url, agent.PROFILE, workspace) as server,
                ):
                    runners = run_direct_turn, partial(server.run_turn, await server.create_session())
                    pairs = [[await time_agent_turn(run) for run in runners] for _ in range(WARM_UP_TURNS + TURNS)]
            direct_ms, wakeline_ms = map(statistics.median, zip(*pairs[WARM_UP_TURNS:], strict=True))
            table.add_row(name, direct_ms, wakeline_ms, wakeline_ms - direct_ms)


async def time_agent_turn(run_turn: Callable[[str], Awaitable[str]]) -> float:
    prompt = f"Ticket {uuid.uuid4().hex[:12]}"
    start = time.perf_counter()
    answer = await run_turn(prompt)
    elapsed = time.perf_counter() - start
    if prompt not in answer:
        raise RuntimeError(f"{prompt!r} got the wrong answer: {answer!r}")
    return elapsed * 1000
