"""A store with a hundred real executions and many copies of them."""

import asyncio
import json
import secrets
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from benchmarks import model
from benchmarks.filler import PLACEHOLDER, fill_store
from benchmarks.harness import find_free_port, run_server
from benchmarks.servers import wakeline
from wakeline.core.time import DAY, now_ms

# Ana owns a quarter of the records. The newcomer owns none of the copies.
OWNERS = ["ana"] * 6 + [f"user{number}" for number in range(18)]
USERS = ["ana", "newcomer"]
DAYS = 28
# The turn count of each original session.
_SESSION_LENGTHS = [1] * 12 + [2] * 6 + [4] * 5 + [8, 15]


@dataclass(frozen=True)
class Store:
    """`restore_url` is the URL of an empty database for `wakeline restore`."""

    directory: Path
    executions: int
    url: str | None = None
    restore_url: str | None = None

    @property
    def data_dir(self) -> Path:
        return self.directory / "data"

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[wakeline.Wakeline]:
        (workspace := self.directory / "workspace").mkdir(parents=True, exist_ok=True)
        (workspace / model.FILE).write_text(f"The connection pool was exhausted. {PLACEHOLDER}\n")
        async with run_server(port := find_free_port(), sys.executable, "-m", model.__name__, port) as url:
            profiles = "".join(
                f'[profiles.{name}]\nmodel = "openai-chat:bench"\nbase_url = "{url}/v1"\n{setting}\n'
                for name, setting in (("limited", "max_iterations = 2"), ("always_ask", 'approval = "always"'))
            )
            extra_config = f"members = {json.dumps(USERS)}\n{profiles}{format_store_config(self.url)}"
            async with wakeline.start(
                self.data_dir, f"{url}/v1", directory=workspace, extra_config=extra_config
            ) as server:
                yield server

    def fill(self) -> None:
        uvloop.run(self._create_originals())
        fill_store(self.data_dir, self.url, self.executions, OWNERS, now_ms() - DAYS * DAY, now_ms() - DAY)

    async def _create_originals(self) -> None:
        async with self.serve() as server:
            post = partial(server.request, "POST")

            async def submit_and_wait(path: str, body: object) -> None:
                await server.request("GET", f"/executions/{(await post(path, body))['traceId']}?wait=60")

            async def run_session(profile: str, turns: int) -> None:
                session = (await post("/v1/agent/sessions", {"providerProfile": profile}))["session"]["sessionId"]
                for _ in range(turns):
                    await submit_and_wait("/v1/agent/chat", {"sessionId": session, "message": PLACEHOLDER})

            sessions = [run_session("bench", turns) for turns in _SESSION_LENGTHS]
            await asyncio.gather(*sessions, run_session("limited", 3))
            await server.request("PUT", "/workflows", {"definition": build_batch("triage")})
            for count in range(1, 16):
                items = [PLACEHOLDER] * count if count > 1 else [{}]
                await submit_and_wait("/executions", {"workflowId": "triage", "inputs": {"items": items}})
                await post("/v1/traces?final=true", build_trace(2 * count + 17, PLACEHOLDER))


def format_store_config(url: str | None) -> str:
    return f"[store]\nurl = {json.dumps(url)}\n" if url else ""


def build_batch(name: str) -> dict[str, Any]:
    """Returns a workflow definition that fails on an item that is not a string."""
    loop = {"type": "loop", "for_each": "{{ inputs.items }}", "concurrency": 8}
    note = {"type": "set", "value": "{{ item + '.' }}"}
    return {"name": name, "inputs": {"items": {"type": "array"}}, "nodes": {"each": loop | {"nodes": {"note": note}}}}


def build_log_export(text: str) -> dict[str, Any]:
    """Returns an OTLP JSON request with one log record, which holds a user's message."""
    record = {"traceId": secrets.token_hex(16), "spanId": secrets.token_hex(8), "timeUnixNano": str(time.time_ns())}
    record |= {"eventName": "gen_ai.user.message"}
    body = {"kvlistValue": {"values": [{"key": "content", "value": {"stringValue": text}}]}}
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": [record | {"body": body}]}]}]}


def build_trace(length: int, text: str) -> dict[str, Any]:
    """Returns an OTLP JSON request with an agent span and alternating model and tool spans."""
    trace_id, start = secrets.token_hex(16), time.time_ns()
    spans = []
    for number in range(length):
        kind = ("LLM", "TOOL")[number % 2] if number else "AGENT"
        attributes = {"openinference.span.kind": kind, "input.value": text, "output.value": "It is done."}
        span = {"traceId": trace_id, "spanId": f"{number + 1:016x}", "name": kind.lower()}
        span |= {"startTimeUnixNano": str(start + number), "endTimeUnixNano": str(start + length)}
        key_values = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
        spans.append({**span, "parentSpanId": f"{1:016x}" if number else "", "attributes": key_values})
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}
