"""Durable steps: two chains of 1,000, and a batch of 1,000 items with three steps each. The median of five runs.

The chain of side effects is the like-for-like case. Each step POSTs the previous step's result to a loopback server,
and both engines commit its result before the next step. Wakeline's `http` node also commits its start, so that a crash
cannot repeat the request. In the other cases a step only adds one. There, DBOS still waits for a commit after every
step, while Wakeline records its `set` nodes without waiting, so those rows compare different guarantees.

Wakeline is timed over HTTP, from submitting a definition that it has not seen to reading the outputs. DBOS is timed in
its own process, on SQLite in WAL mode, and its batch is the faster of one workflow for all items and one for each.
"""

import json
import statistics
import subprocess
import sys
import time
import uuid
from typing import Any

from benchmarks import model
from benchmarks.harness import (
    ROOT,
    build_clean_environment,
    ensure_peer_python,
    find_free_port,
    run_server,
    temp_directory,
)
from benchmarks.report import Report
from benchmarks.servers import wakeline
from benchmarks.servers.wakeline import Wakeline

ITEMS = 1_000
ROUNDS = 5


def build_side_effect_chain(length: int, url: str) -> dict[str, Any]:
    bodies = ["{{ 0 }}", *(f"{{{{ nodes.n{index}.json }}}}" for index in range(length))]
    nodes = {f"n{index}": {"type": "http", "url": f"{url}/increment", "json": bodies[index]} for index in range(length)}
    return {"nodes": nodes, "outputs": {"last": bodies[-1]}}


def build_chain(length: int) -> dict[str, Any]:
    nodes = {f"n{index}": _increment(f"nodes.n{index - 1}.value" if index else "0") for index in range(length)}
    return {"nodes": nodes, "outputs": {"last": f"{{{{ nodes.n{length - 1}.value }}}}"}}


def build_batch(items: int) -> dict[str, Any]:
    body = {"a": _increment("item"), "b": _increment("nodes.a.value"), "c": _increment("nodes.b.value")}
    loop = {"type": "loop", "count": items, "nodes": body, "output": "{{ nodes.c.value }}"}
    return {"nodes": {"each": loop}, "outputs": {"last": "{{ nodes.each.outputs | last }}"}}


def _increment(expression: str) -> dict[str, str]:
    return {"type": "set", "value": f"{{{{ {expression} + 1 }}}}"}


async def time_workflow(server: Wakeline, definition: dict[str, Any], expected: int) -> float:
    start = time.perf_counter()
    outputs = await server.run_workflow({"name": f"steps-{uuid.uuid4().hex}", **definition})
    if outputs != {"last": expected}:
        raise RuntimeError(f"The workflow returned {outputs}; expected last={expected}")
    return time.perf_counter() - start


async def run(report: Report, *, quick: bool = False) -> None:
    items, rounds = (300, 3) if quick else (ITEMS, ROUNDS)
    port = find_free_port()
    async with run_server(port, sys.executable, "-m", model.__name__, port) as url:
        with temp_directory() as data_dir:
            async with wakeline.start(data_dir, extra_config=f'http_allow = ["127.0.0.1:{port}"]\n') as server:
                await time_workflow(server, build_batch(10), 12)
                effect_chain = build_side_effect_chain(items, url)
                effect_times = [await time_workflow(server, effect_chain, items) for _ in range(rounds)]
                chain_times = [await time_workflow(server, build_chain(items), items) for _ in range(rounds)]
                batch_times = [await time_workflow(server, build_batch(items), items + 2) for _ in range(rounds)]
        with temp_directory() as home:
            program = [ensure_peer_python("dbos"), ROOT / "peers/dbos_steps.py"]
            command = [str(part) for part in (*program, home / "dbos.sqlite", items, rounds, port)]
            peer = json.loads(subprocess.check_output(command, env=build_clean_environment(home), cwd=home))

    peer_batch = min(peer["batch_in_one_workflow"], peer["batch_of_workflows"], key=statistics.median)
    table = report.add_table("Work", "Wakeline, steps/s", "DBOS, steps/s")
    rates = []
    for name, steps, wakeline_times, dbos_times in (
        ("Chain of side effects", items, effect_times, peer["side_effect_chain"]),
        ("Chain of additions", items, chain_times, peer["chain"]),
        ("Batch of additions", 3 * items, batch_times, peer_batch),
    ):
        rates.append(
            {"Wakeline": steps / statistics.median(wakeline_times), "DBOS": steps / statistics.median(dbos_times)}
        )
        table.add_row(name, *rates[-1].values())
    report.add_comparison("Durable steps with a side effect", "/s", "higher", rates[0], goal=3)
