"""OTLP receivers, and the APIs through which each returns a whole trace."""

import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import ClientSession

from benchmarks.harness import ROOT, ensure_peer_python, find_free_port, run_server
from benchmarks.servers import wakeline

# Fetches a trace's spans with their inputs and outputs, and returns their names.
TraceReader = Callable[[ClientSession, str], Awaitable[list[str]]]

_PHOENIX_QUERY = """query ($id: String!, $after: String) { getTraceByOtelId(traceId: $id) {
    spans(first: 1000, after: $after) {
        pageInfo { hasNextPage endCursor }
        edges { node { name spanId parentId spanKind statusCode startTime endTime attributes } }
    }
} }"""


@dataclass(frozen=True)
class Receiver:
    """A running OTLP receiver. A sender must include `headers`."""

    url: str
    http: ClientSession
    readers: Sequence[TraceReader]
    headers: Mapping[str, str] = field(default_factory=dict)


@asynccontextmanager
async def start_wakeline(data_dir: Path) -> AsyncIterator[Receiver]:
    async with wakeline.start(data_dir) as server:
        yield Receiver(
            server.url, server.http, [partial(_read_wakeline_trace, events=events) for events in ("false", "true")]
        )


@asynccontextmanager
async def start_mlflow(data_dir: Path) -> AsyncIterator[Receiver]:
    # MLflow uses SQLite's slower rollback journal unless the file is already in WAL mode.
    with closing(sqlite3.connect(data_dir / "mlflow.db")) as database:
        database.execute("PRAGMA journal_mode = WAL")
    port, python = find_free_port(), ensure_peer_python("mlflow")
    command = [python, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", f"sqlite:///{data_dir}/mlflow.db"]
    command += ["--artifacts-destination", data_dir / "artifacts"]
    settings = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_MODEL_CATALOG_URI": "",
    }
    async with run_server(port, *command, **settings) as url, ClientSession(url, raise_for_status=True) as http:
        yield Receiver(url, http, [_read_mlflow_trace, _read_mlflow_artifact], {"x-mlflow-experiment-id": "0"})


@asynccontextmanager
async def start_phoenix(data_dir: Path) -> AsyncIterator[Receiver]:
    port = find_free_port()
    command = [ensure_peer_python("phoenix"), ROOT / "peers/phoenix_serve.py", "serve"]
    settings = {
        "PHOENIX_HOST": "127.0.0.1",
        "PHOENIX_PORT": str(port),
        "PHOENIX_WORKING_DIR": str(data_dir),
        "PHOENIX_TELEMETRY_ENABLED": "false",
        "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
        "PHOENIX_ALLOWED_SANDBOX_PROVIDERS": "NONE",
        "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
        "PHOENIX_ENABLE_MCP_SERVER": "false",
    }
    async with run_server(port, *command, **settings) as url, ClientSession(url, raise_for_status=True) as http:
        yield Receiver(url, http, [_read_phoenix_rest, _read_phoenix_graphql])


async def _get_json(http: ClientSession, path: str, **query: str | int) -> Any:
    async with http.get(path, params=query) as response:
        return msgspec.json.decode(await response.read())


async def _read_wakeline_trace(http: ClientSession, trace_id: str, *, events: str) -> list[str]:
    names, after_seq = [], 0
    while after_seq is not None:
        page = await _get_json(http, f"/executions/{trace_id}/trace", afterSeq=after_seq, limit=5000, events=events)
        names += [row["title"] for row in page["rows"] if row["key"]]
        after_seq = page["nextAfterSeq"]
    return names


async def _read_mlflow_trace(http: ClientSession, trace_id: str) -> list[str]:
    body = await _get_json(http, "/api/3.0/mlflow/traces/get", trace_id=f"tr-{trace_id}", allow_partial="true")
    return [span["name"] for span in body["trace"]["spans"]]


async def _read_mlflow_artifact(http: ClientSession, trace_id: str) -> list[str]:
    body = await _get_json(http, "/ajax-api/2.0/mlflow/get-trace-artifact", request_id=f"tr-{trace_id}")
    return [span["name"] for span in body["spans"]]


async def _read_phoenix_rest(http: ClientSession, trace_id: str) -> list[str]:
    names, cursor = [], ""
    while cursor is not None:
        page = await _get_json(http, "/v1/projects/default/spans", trace_id=trace_id, limit=1000, cursor=cursor)
        names += [span["name"] for span in page["data"]]
        cursor = page["next_cursor"]
    return names


async def _read_phoenix_graphql(http: ClientSession, trace_id: str) -> list[str]:
    names, variables = [], {"id": trace_id}
    while True:
        async with http.post("/graphql", json={"query": _PHOENIX_QUERY, "variables": variables}) as response:
            page = msgspec.json.decode(await response.read())["data"]["getTraceByOtelId"]["spans"]
        names += [edge["node"]["name"] for edge in page["edges"]]
        if not page["pageInfo"]["hasNextPage"]:
            return names
        variables["after"] = page["pageInfo"]["endCursor"]
