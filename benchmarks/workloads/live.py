"""Latency from an event to its frame, with 200 subscribers on separate sockets; and a trace of 20,000 events.

Timing starts at the event's `createdAt`, which the server sets before it writes the event and rounds down to the
millisecond. It stops when this process, which runs all the subscribers, receives the frame. Each figure therefore
includes the commit, and is an upper bound on commit-to-frame latency. A signal is a pause or a resume, which produces
one event. A turn produces 14 events and its text within a few milliseconds, because its model responds immediately.
"""

import asyncio
import gc
import json
import statistics
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import datetime

from aiohttp import ClientWebSocketResponse

from benchmarks.harness import temp_directory
from benchmarks.report import Report
from benchmarks.servers import wakeline
from benchmarks.servers.base import start_warmed_server, time_turn
from benchmarks.servers.wakeline import Wakeline

SUBSCRIBERS = 200
SIGNALS = 200
TURNS = 50
TURN_EVENTS = 14
QUIET_SECONDS = 0.02

APPROVAL_WORKFLOW = {"name": "waiting", "nodes": {"gate": {"type": "approval", "message": "Go on?"}}}
LONG_LOOP = {"type": "loop", "count": 5000, "nodes": {"a": {"type": "set", "value": 1}}}


class FrameRecorder:
    """Timestamps frames on arrival, and parses them only after the measurement."""

    def __init__(self) -> None:
        self._frames: list[tuple[float, str]] = []

    async def listen(self, socket: ClientWebSocketResponse) -> None:
        async for message in socket:
            self._frames.append((time.time(), message.data))

    async def wait_until_quiet(self) -> None:
        previous_count = None
        while previous_count != len(self._frames):
            previous_count = len(self._frames)
            await asyncio.sleep(QUIET_SECONDS)

    async def collect_delays(self) -> list[float]:
        """Returns the latency in milliseconds of each stored event since the last call."""
        await asyncio.sleep(1)
        frames, self._frames = [(received_at, json.loads(text)) for received_at, text in self._frames], []
        return [
            1000 * (received_at - datetime.fromisoformat(frame["createdAt"]).timestamp())
            for received_at, frame in frames
            if frame["seq"]
        ]


@asynccontextmanager
async def subscribe(server: Wakeline, kind: str, ids: Sequence[str]) -> AsyncIterator[FrameRecorder]:
    recorder, tasks = FrameRecorder(), []
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(wakeline.connect(server.url, server.key))
        for id in ids:
            socket = await stack.enter_async_context(client.http.ws_connect("/ws/executions"))
            await socket.send_json({"type": "SUBSCRIBE", "scope": {"type": kind, f"{kind}Id": id}})
            tasks.append(asyncio.create_task(recorder.listen(socket)))
        await recorder.collect_delays()
        # A garbage collection in this process would inflate the measured latency.
        gc.freeze()
        yield recorder
    await asyncio.gather(*tasks)


async def run(report: Report) -> None:
    with temp_directory() as data_dir:
        async with start_warmed_server(wakeline.start, data_dir) as server:
            table = report.add_table("200 subscribers", "Frames", "Median ms", "p99 ms")
            delays = await measure_signals(server)
            table.add_row("Signals, all on one execution", *summarize(delays, SIGNALS * SUBSCRIBERS))
            sessions = [await server.create_session() for _ in range(SUBSCRIBERS)]
            delays = await measure_turns(server, sessions, sessions)
            table.add_row("Turns, one session each", *summarize(delays, TURN_EVENTS * SUBSCRIBERS))
            single_session = [await server.create_session()]
            delays = await measure_turns(server, single_session * SUBSCRIBERS, single_session * TURNS)
            table.add_row("Turns, all on one session", *summarize(delays, TURN_EVENTS * TURNS * SUBSCRIBERS))
            report.add_table("Events", "Snapshot, ms", "Every frame, ms").add_row(*await measure_long_trace(server))


def summarize(delays: list[float], expected: int) -> tuple[int, float, float]:
    if len(delays) != expected:
        raise RuntimeError(f"{len(delays)} frames were received; expected {expected}")
    return expected, statistics.median(delays), statistics.quantiles(delays, n=100)[-1]


async def measure_signals(server: Wakeline) -> list[float]:
    id = (await server.request("POST", "/executions", {"definition": APPROVAL_WORKFLOW}))["executionId"]
    async with subscribe(server, "execution", [id] * SUBSCRIBERS) as recorder:
        for signal in ("pause", "resume") * (SIGNALS // 2):
            await server.request("POST", f"/executions/{id}/{signal}")
            await recorder.wait_until_quiet()
        return await recorder.collect_delays()


async def measure_turns(server: Wakeline, subscribed_sessions: list[str], turn_sessions: list[str]) -> list[float]:
    async with subscribe(server, "session", subscribed_sessions) as recorder:
        for session in turn_sessions:
            await time_turn(server, session)
            await recorder.wait_until_quiet()
        return await recorder.collect_delays()


async def measure_long_trace(server: Wakeline) -> tuple[int, float, float]:
    definition = {"name": "long", "nodes": {"each": LONG_LOOP}}
    id = (await server.request("POST", "/executions", {"definition": definition}))["executionId"]
    await server.request("GET", f"/executions/{id}?wait=60")
    start = time.perf_counter()
    events = (await server.request("GET", f"/executions/{id}/trace-snapshot"))["cursor"]
    snapshot = time.perf_counter()
    async with server.http.ws_connect("/ws/executions") as socket:
        await socket.send_json({"type": "SUBSCRIBE", "scope": {"type": "execution", "executionId": id}})
        while (await socket.receive_json())["type"] != "EXECUTION_COMPLETE":
            pass
    return events, 1000 * (snapshot - start), 1000 * (time.perf_counter() - snapshot)
