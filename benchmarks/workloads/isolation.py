"""One user runs an expensive workflow and reads it back, while another calls `GET /v1/me` every 10 ms.

Each case has a new server on SQLite. The goal is that no request of the second user takes over 100 ms. A stall shows
whichever thread causes it, since all of them share the GIL. Memory is the server's peak.
"""

import asyncio
import json
import statistics
import time
from collections.abc import Iterator
from typing import Any

from aiohttp import ClientSession

from benchmarks.harness import temp_directory
from benchmarks.report import Report
from benchmarks.servers import wakeline

Json = dict[str, Any]


async def run(report: Report) -> None:
    table = report.add_table("Workflow", "Duration, s", "Other user's request, median ms", "Slowest", "Peak memory, MB")
    for name, body in list_cases():
        with temp_directory() as data_dir:
            async with wakeline.start(data_dir) as server:
                key = wakeline.run_cli(data_dir, "user", "add", "other", "--data-dir", data_dir)
                async with wakeline.connect(server.url, key) as other:
                    await server.run_workflow({"nodes": {"warm": _make_set("{{ 1 + 1 }}")}})
                    started_at, latencies = time.perf_counter(), [await time_request(other.http)]
                    task = asyncio.create_task(run_workflow(server.http, body))
                    while not (await asyncio.wait([task], timeout=0.01))[0]:
                        latencies.append(await time_request(other.http))
                    await task
                duration, peak_mb = time.perf_counter() - started_at, wakeline.get_peak_memory(data_dir) / 1e6
                table.add_row(name, duration, statistics.median(latencies), max(latencies), peak_mb)


async def time_request(http: ClientSession) -> float:
    started_at = time.perf_counter()
    async with http.get("/v1/me") as response:
        await response.read()
    return 1000 * (time.perf_counter() - started_at)


async def run_workflow(http: ClientSession, body: bytes) -> None:
    """Large responses are not parsed, since this process also times the other user."""
    async with http.post("/executions", data=body, headers={"Content-Type": "application/json"}) as response:
        path = f"/executions/{(await response.json())['executionId']}"
    while not await _list_finished(http):
        await asyncio.sleep(0.2)
    if (status := (await _list_finished(http))[0]["status"]) != "completed":
        raise RuntimeError(f"The workflow has status {status}")
    for url in (path, f"{path}/submission"):
        async with http.get(url) as response:
            async for _ in response.content.iter_any():
                pass


async def _list_finished(http: ClientSession) -> list[Json]:
    async with http.get("/executions/history") as response:
        return [item for item in (await response.json())["items"] if item["workflowName"] == "expensive"]


def list_cases() -> Iterator[tuple[str, bytes]]:
    """Yields each case's name and request body."""
    lookup = _make_set("{{ inputs.rows | selectattr('id', 'eq', index) | first }}")
    rows = [{"id": index, "name": f"customer {index}"} for index in range(20_000)]
    yield "130 searches of 20,000 rows", _encode({"each": _make_loop(lookup, count=130, concurrency=8)}, rows=rows)
    yield "20 copies of 20,000 rows", _encode({"each": _make_loop(_make_set("{{ inputs.rows }}"), count=20)}, rows=rows)
    rows = [{"a": index % 1000} for index in range(1_500_000)]
    yield "An input of 1.5 million rows, 15 MB", _encode({"size": _make_set("{{ inputs.rows | length }}")}, rows=rows)
    yield "That input as a node's output", _encode({"copy": _make_set("{{ inputs.rows }}")}, rows=rows)
    sort = _make_set("{{ inputs.rows[:200000] | sort(attribute='a') | last }}")
    yield "Sorting 200,000 rows", _encode({"sort": sort}, rows=rows[:200_000])
    del rows
    megabyte = _make_set("{{ 'word ' * 200000 }}")
    yield "40 outputs of 1 MB", _encode({"each": _make_loop(megabyte, count=40, concurrency=4)})
    total = _make_set("{{ range(300) | map('string') | join | length }}")
    loop = _make_loop(total, count=5_000, concurrency=1_000)
    yield "5,000 small iterations, concurrency 1,000", _encode({"each": loop})
    nodes = "".join(f'  n{index}: {{type: set, value: "{{{{ {index} + 1 }}}}"}}\n' for index in range(10_000))
    body = json.dumps({"definition": f"name: expensive\nnodes:\n{nodes}"})
    yield "A definition of 10,000 nodes in YAML", body.encode()


def _make_set(value: str) -> Json:
    return {"type": "set", "value": value}


def _make_loop(step: Json, **fields: Any) -> Json:
    return {"type": "loop", "nodes": {"step": step}, **fields}


def _encode(nodes: Json, **inputs: Any) -> bytes:
    definition = {"name": "expensive", "inputs": {name: {"type": "array"} for name in inputs}, "nodes": nodes}
    return json.dumps({"definition": definition, "inputs": inputs}, separators=(",", ":")).encode()
