"""Many concurrent turns, and the effect of one user's largest requests on another user. The server uses SQLite.

First, 1,000 turns run concurrently, against a model that takes 5 seconds for each of a turn's four responses. Memory is
the server's peak up to the last answer.

Then one user runs each large operation, while another repeatedly reads a result and runs a whole turn. The spans are
those of the `spans` workload, 500 per request. The import is one turn that fills a request.
"""

import asyncio
import json
import statistics
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

from benchmarks.harness import find_server_process, temp_directory
from benchmarks.report import Report
from benchmarks.servers import wakeline
from benchmarks.servers.base import start_warmed_server, time_turn
from benchmarks.workloads.span_traffic import TrafficGenerator

OPEN_TURNS = 1_000
MODEL_SECONDS = 5
SPANS = 50_000
CALLS = 5_000
NODES = 10_000
SESSION_TURNS = 1_000


async def run(report: Report) -> None:
    report.add_table("Concurrent turns", "Memory before, MB", "Peak, MB").add_row(*await measure_open_turns())
    columns = ("Duration, s", "Other user's read, median ms", "Slowest", "Other user's turn, median ms", "Slowest")
    table = report.add_table("Concurrent operation", *columns)
    with temp_directory() as data_dir:
        async with start_warmed_server(wakeline.start, data_dir) as server:
            key = wakeline.run_cli(data_dir, "user", "add", "other", "--admin", "--data-dir", data_dir)
            async with wakeline.connect(server.url, key) as other:
                await time_turn(other, await other.create_session())
                for name, operation in (await prepare_operations(server)).items():
                    table.add_row(name, *await measure_interference(other, operation))


async def measure_open_turns() -> tuple[int, float, float]:
    def start(data_dir: Any, model_url: str) -> Any:
        return wakeline.start(data_dir, model_url, wakeline.BUILTIN | {"max_concurrent": OPEN_TURNS})

    with temp_directory() as data_dir:
        async with start_warmed_server(start, data_dir, delay_seconds=MODEL_SECONDS, concurrency=30) as server:
            before = find_server_process(data_dir).memory_info().rss
            sessions = [await server.create_session() for _ in range(OPEN_TURNS)]
            turns, max_running = asyncio.gather(*(time_turn(server, session) for session in sessions)), 0
            while not (await asyncio.wait([turns], timeout=1))[0]:
                async with server.http.get("/metrics") as response:
                    running = (await response.text()).partition('wakeline_unfinished{status="running"}')[2]
                max_running = max(max_running, int(float(running.split()[0])))
            await turns
            return max_running, before / 1e6, wakeline.get_peak_memory(data_dir) / 1e6


async def prepare_operations(server: wakeline.Wakeline) -> dict[str, Callable[[], Awaitable[object]]]:
    """Large bodies are encoded in advance and never parsed, because this process also times the other user."""
    http, traffic, transcript = server.http, TrafficGenerator().generate_traffic(1, SPANS), _build_transcript()
    trace = f"/executions/{traffic.trace_ids[0]}"
    nodes: dict[str, Any] = {f"n{number}": {"type": "set", "value": number} for number in range(NODES - 1)}
    nodes["gate"] = {"type": "approval", "message": "Go on?"}
    wide = json.dumps({"traceId": "wide", "definition": {"name": "wide", "nodes": nodes}}).encode()
    session = await server.create_session()
    for _ in range(SESSION_TURNS):
        await server.run_turn(session, "Why?")

    async def call(method: str, path: str, body: bytes | None = None, content_type: str = "application/json") -> bytes:
        """Returns the last 10,000 bytes of the response."""
        tail = b""
        async with http.request(method, path, data=body, headers={"Content-Type": content_type}) as response:
            async for chunk in response.content.iter_any():
                tail = (tail + chunk)[-10_000:]
        return tail

    async def send_trace() -> None:
        for body in traffic.bodies:
            await call("POST", "/v1/traces", body, "application/x-protobuf")
        await call("GET", f"{trace}?wait=60")

    async def read() -> None:
        for after in range(0, SPANS, 5000):
            await call("GET", f"{trace}/trace?afterSeq={after}&limit=5000")

    async def import_transcript() -> None:
        import_response = json.loads(await call("POST", "/v1/imports", transcript))
        imported_ids.append(import_response["items"][0]["executionId"])

    async def run_wide() -> None:
        await call("POST", "/executions", wide)
        while json.loads(await call("GET", "/executions/wide/logs?limit=1"))["total"] < 2 * NODES:
            await asyncio.sleep(0.2)

    async def poll_wide() -> None:
        for _ in range(5):
            await call("GET", "/executions/wide")

    imported_ids: list[str] = []
    return {
        "None": lambda: asyncio.sleep(2),
        f"Sending a trace of {SPANS:,} spans, until it ends": send_trace,
        "Reading it, in the largest pages": read,
        "Exporting it as JSON": lambda: call("GET", f"{trace}/export"),
        "Exporting it as Markdown": lambda: call("GET", f"{trace}/export?format=markdown"),
        "Deleting it": lambda: call("DELETE", trace),
        f"Importing a turn of {CALLS:,} calls, {len(transcript) / 1e6:.0f} MB": import_transcript,
        "Exporting that as ATIF": lambda: call("GET", f"/executions/{imported_ids[0]}/export?format=atif"),
        f"Running a workflow of {NODES:,} nodes": run_wide,
        "Reading all its nodes five times, before it ends": poll_wide,
        f"Deleting a session of {SESSION_TURNS:,} turns": lambda: call("DELETE", f"/v1/agent/sessions/{session}"),
    }


async def measure_interference(other: wakeline.Wakeline, operation: Callable[[], Awaitable[object]]) -> list[float]:
    [execution, *_] = (await other.request("GET", "/executions?owner=other"))["items"]
    result = f"/v1/agent/chat/result/{execution['traceId']}"

    async def read() -> float:
        start = time.perf_counter()
        async with other.http.get(result) as response:
            await response.read()
        return 1000 * (time.perf_counter() - start)

    async def turn() -> float:
        return await time_turn(other, await other.create_session())

    async def sample_until_done(time_request: Callable[[], Awaitable[float]]) -> list[float]:
        times = [await time_request()]
        while not (await asyncio.wait([task], timeout=0.02))[0]:
            times.append(await time_request())
        return [statistics.median(times), max(times)]

    start, task = time.perf_counter(), asyncio.ensure_future(operation())
    reads, turns, _ = await asyncio.gather(sample_until_done(read), sample_until_done(turn), task)
    return [time.perf_counter() - start, *reads, *turns]


def _build_transcript() -> bytes:
    timestamp, generator = datetime.now(UTC).isoformat(), TrafficGenerator()

    def build_step(number: int) -> dict[str, Any]:
        call = {"id": str(number), "name": "read_file", "arguments": {"path": "notes.md"}, "status": "success"}
        text, result = generator.generate_prose(), generator.generate_prose()
        return {"at": timestamp, "text": text, "calls": [call | {"startedAt": timestamp, "result": result}]}

    turn = {"source": "atif", "id": "long", "prompt": "Read it all.", "startedAt": timestamp, "finishedAt": timestamp}
    steps = [build_step(number) for number in range(CALLS)]
    return json.dumps({"turns": [{**turn, "steps": steps, "end": {"status": "completed", "text": "Done."}}]}).encode()
