"""5,000 spans over OTLP: traces of 20 spans, each with 1 KB of input and of output, in sequential requests of 500.

The rate is timed until the last trace is fully readable. Then a trace of 2,000 spans is read with its text: the median
of five reads, through each peer's fastest API. Wakeline is compared by its default response, which has both rows and
events; the last column is for rows alone. Bytes are the growth of the files in the data dir, for all 7,000 spans. All
three use SQLite in WAL mode. Wakeline has its defaults, so it redacts every span and indexes it for search. Phoenix
responds before it has stored a span, and never syncs the disk. Each peer must also read Wakeline's export.
"""

import asyncio
import json
import statistics
import time
from collections.abc import Callable

from aiohttp import ClientResponseError

from benchmarks.harness import find_free_port, measure_storage, run_server, temp_directory
from benchmarks.report import Report
from benchmarks.servers.receivers import Receiver, TraceReader, start_mlflow, start_phoenix, start_wakeline
from benchmarks.servers.wakeline import PROGRAM, run_cli
from benchmarks.workloads.span_traffic import Traffic, TrafficGenerator
from wakeline.export.otlp.spans import derive_trace_id

RECEIVERS = {"Wakeline": start_wakeline, "MLflow": start_mlflow, "Phoenix": start_phoenix}
TRACES, SPANS_PER_TRACE, LONG_TRACE = 250, 20, 2_000
READS = 5
TIMEOUT_SECONDS = 300


async def run(report: Report, *, quick: bool = False) -> None:
    generator = TrafficGenerator()
    warm_up = generator.generate_traffic(25, SPANS_PER_TRACE)
    short_traces = generator.generate_traffic(TRACES, SPANS_PER_TRACE)
    long_trace = generator.generate_traffic(1, LONG_TRACE)
    columns = ["Server", "Spans/s until readable", "Read 2,000 spans, ms", "Bytes per span", "Read without events, ms"]
    table = report.add_table(*columns)
    rates, reads = {}, {}
    for name, start in RECEIVERS.items():
        if quick and name == "Phoenix":
            continue
        with temp_directory() as data_dir:
            async with start(data_dir) as receiver:
                if name != "Wakeline" and not quick:
                    await check_export(receiver)
                await time_ingestion(receiver, warm_up)
                before, _ = measure_storage(data_dir)
                rates[name] = TRACES * SPANS_PER_TRACE / await time_ingestion(receiver, short_traces)
                await time_ingestion(receiver, long_trace)
                for trace_id in short_traces.trace_ids[::20]:
                    await time_read(receiver, receiver.readers[0], trace_id, SPANS_PER_TRACE)
                if name == "Wakeline":
                    await check_ended_and_indexed(receiver, long_trace.trace_ids[0])
                medians = [await measure_reads(receiver, read, long_trace.trace_ids[0]) for read in receiver.readers]
            after, _ = measure_storage(data_dir)
        reads[name] = 1000 * (medians[1] if name == "Wakeline" else min(medians))
        span_bytes = (after - before) / (TRACES * SPANS_PER_TRACE + LONG_TRACE)
        table.add_row(name, rates[name], reads[name], span_bytes, 1000 * medians[0] if name == "Wakeline" else "")
    report.add_comparison("Spans ingested, until readable", "/s", "higher", rates, goal=5)
    report.add_comparison("Reading a trace of 2,000 spans with events", "ms", "lower", reads, goal=5)


async def time_ingestion(receiver: Receiver, traffic: Traffic) -> float:
    """Returns the seconds from the first request until the last trace is readable."""
    headers = {"Content-Type": "application/x-protobuf", **receiver.headers}
    start = time.perf_counter()
    for body in traffic.bodies:
        async with receiver.http.post("/v1/traces", data=body, headers=headers) as response:
            await response.read()
    await wait_until_readable(receiver, traffic.trace_ids[-1], lambda names: len(names) == traffic.spans_per_trace)
    return time.perf_counter() - start


async def wait_until_readable(receiver: Receiver, trace_id: str, is_complete: Callable[[list[str]], bool]) -> list[str]:
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while True:
            start = time.perf_counter()
            try:
                if is_complete(names := await receiver.readers[0](receiver.http, trace_id)):
                    return names
            except ClientResponseError as error:
                if error.status != 404:
                    raise
            # Poll slowly, so that polling takes little of the server's time.
            await asyncio.sleep(min(max(0.1, 10 * (time.perf_counter() - start)), 1))


async def measure_reads(receiver: Receiver, read: TraceReader, trace_id: str) -> float:
    return statistics.median([await time_read(receiver, read, trace_id, LONG_TRACE) for _ in range(READS)])


async def time_read(receiver: Receiver, read: TraceReader, trace_id: str, spans: int) -> float:
    start = time.perf_counter()
    if (span_count := len(await read(receiver.http, trace_id))) != spans:
        raise RuntimeError(f"The trace {trace_id} has {span_count} spans, not {spans}")
    return time.perf_counter() - start


async def check_ended_and_indexed(wakeline: Receiver, last_trace_id: str) -> None:
    """Checks that Wakeline has finished writing, so that the measured bytes are final."""
    async with wakeline.http.get(f"/executions/{last_trace_id}?wait=60") as response:
        status = (await response.json())["status"]
    async with wakeline.http.get("/executions?q=Ticket&limit=1000") as response:
        hits = [hit["traceId"] for hit in (await response.json())["items"]]
    if status != "completed" or last_trace_id not in hits or len(hits) <= TRACES:
        raise RuntimeError(f"The last trace is {status}, and a search finds {len(hits)} traces")


async def check_export(peer: Receiver) -> None:
    """Runs a demo turn on a Wakeline that exports to the peer, and reads its spans there."""
    with temp_directory() as home:
        headers = "".join(f'{name} = "{value}"\n' for name, value in peer.headers.items())
        (home / "wakeline.toml").write_text(f'[otlp]\nendpoint = "{peer.url}"\n[otlp.headers]\n{headers}')
        store_options, port = ("--data-dir", home / "data", "--config", home / "wakeline.toml"), find_free_port()
        key = run_cli(home, "user", "add", "bench", "--admin", *store_options)
        async with run_server(port, PROGRAM, "serve", "--demo", *store_options, "--port", port) as url:
            send = ["send", "Which tickets are urgent?", "--profile", "demo", "--wait", "--json"]
            result = json.loads(run_cli(home, *send, WAKELINE_URL=url, WAKELINE_API_KEY=key))
            trace_id = derive_trace_id(result["executionId"]).hex()
            names = await wait_until_readable(peer, trace_id, lambda names: "invoke_agent demo" in names)
    operations = [name.partition(" ")[0] for name in names]
    if "chat" not in operations or operations.count("execute_tool") != result["traceSummary"]["toolCalls"]:
        raise RuntimeError(f"The peer read Wakeline's export as {names}")
