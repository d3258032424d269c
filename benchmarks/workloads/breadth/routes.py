"""A case for every HTTP route and MCP tool."""

import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from benchmarks.workloads.breadth.fixtures import APPROVAL_WORKFLOW, PROMPT, Fixtures, generate_name
from benchmarks.workloads.breadth.stores import build_batch, build_log_export, build_trace

Names = dict[str, str]
# Creates a record for a case to consume, before timing starts.
FixtureFactory = Callable[[Fixtures], Awaitable[Names]]

_MCP = "POST /mcp"
_READERS = ("ana", "newcomer", "admin")


@dataclass(frozen=True)
class Request:
    """`route` is an OpenAPI path, with an optional query. `id_key` selects the fixture value for its `{id}`."""

    route: str
    body: Callable[[Names], Any] = lambda _: None
    setup: FixtureFactory | None = None
    id_key: str = "id"
    user: str = "ana"
    tool: str | None = None

    def __str__(self) -> str:
        return f"{self.tool or self.route} as {self.user}"

    async def measure(self, fixtures: Fixtures) -> float:
        names = fixtures.names | {"key": fixtures.keys[self.user]} | (await self.setup(fixtures) if self.setup else {})
        method, path = self.route.format_map(names | {"id": names[self.id_key]}).split()
        body, headers = self.body(names), fixtures.build_headers(self.user)
        start = time.perf_counter()
        async with fixtures.http.request(method, path, json=body, headers=headers) as response:
            await response.read()
            elapsed = time.perf_counter() - start
            result = await response.json() if self.tool or response.status == 202 else {}
        if self.tool and result["result"].get("isError"):
            raise RuntimeError(f"{self} failed: {result}")
        if "traceId" in result:
            await fixtures.wait_for_end(result)
        return 1000 * elapsed


def _for_each_user(*routes: str) -> Iterator[Request]:
    return (Request(route, user=user) for route in routes for user in _READERS)


def _build_searches(word: str, *filters: str) -> list[Request]:
    return list(_for_each_user(*(f"GET /executions?q={{{word}}}{query}" for query in filters)))


def _build_gets(*paths: str, id_key: str = "id") -> list[Request]:
    return [Request(f"GET {path}", id_key=id_key) for path in paths]


def _build_tool_call(name: str, user: str = "ana", **arguments: str) -> Request:
    def body(names: Names) -> Any:
        formatted = {key: value.format_map(names) for key, value in arguments.items()}
        return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": formatted}}

    return Request(_MCP, body, user=user, tool=name)


def _build_turn(names: Names) -> Any:
    return {"sessionId": names["session_id"], "message": PROMPT}


def _build_decision(names: Names) -> Any:
    return {"requestId": names["request_id"], "decision": "approved"}


def _build_transcript(_: Names) -> Any:
    times = dict.fromkeys(("startedAt", "finishedAt"), datetime.now(UTC).isoformat())
    end = {"status": "completed", "text": "The pool."}
    return {"turns": [{"source": "atif", "id": generate_name(), "prompt": PROMPT, "end": end, **times}]}


_FILTERS = ["status=failed", "status=canceled", "kind=otlp", "kind=import", "workflowId=triage", "until={midway}"]
_FILTERS += ["sessionId={session_id}", "status=completed&kind=import"]
_SEARCH_FILTERS = ("&status=failed", "&status=canceled", "&kind=otlp", "&until={midway}")
_RUN = "/api/v1/runs/{run_id}"
_EXECUTION = "/executions/{id}"
_LOOP = f"{_EXECUTION}/containers/{{cid}}/iterations"

READS = {
    "Lists of executions": [
        *_for_each_user("GET /executions", "GET /executions/active", "GET /executions/history"),
        Request("GET /executions?offset=1000"),
    ],
    "Filtered lists": list(_for_each_user(*(f"GET /executions?{query}" for query in _FILTERS))),
    "Search, a rare word": _build_searches("rare", "", "&status=completed"),
    "Search, an occasional word": _build_searches("occasional", "", "&status=completed"),
    "Search, a common word": _build_searches("common", ""),
    "Search, a common word and a filter": _build_searches("common", *_SEARCH_FILTERS),
    "Sessions and messages": [
        *_for_each_user("GET /v1/agent/sessions"),
        *_build_gets(*(f"/v1/agent/sessions/{{session_id}}{part}" for part in ("", "/messages", "/grants"))),
    ],
    "A turn's result, trace and archive": _build_gets(
        *(f"/v1/agent/chat/{view}/{{trace_id}}" for view in ("result", "trace", "inspect")),
        *(f"{_EXECUTION}{view}" for view in ("", "/diff", "/export")),
        "/executions/archives/{ref}?mode=detail",
    ),
    "First pages of a workflow's 2,000 events": _build_gets(
        *(f"{_EXECUTION}/{view}" for view in ("trace", "trace-snapshot", "logs", "submission")), _LOOP, id_key="flow"
    ),
    "A workflow's output and retry plan": _build_gets(
        f"{_EXECUTION}/outputs/{{path}}", f"{_EXECUTION}/retry-plan", id_key="short_flow"
    ),
    "Runs and commands": _build_gets(
        *(f"{_RUN}{part}" for part in ("", "/commands", "/events")),
        *(f"{_RUN}/commands/{{command_id}}{part}" for part in ("", "/result")),
    ),
    "Usage, inbox, audit, metrics": [
        *_for_each_user("GET /usage", "GET /approvals", "GET /audit", "GET /audit?action=user.erased"),
        *(Request(f"GET {path}", user="admin") for path in ("/usage?by=user", "/audit?actor=newcomer", "/metrics")),
    ],
    "Other reads": _build_gets("/healthz", "/v1/me", "/workflows", "/workflows/{workflow_id}", "/v1/workflow-schema"),
    "MCP tools": [
        *(_build_tool_call("list_executions", user) for user in ("ana", "admin")),
        *(_build_tool_call("search_executions", query=word) for word in ("{rare}", "{common}")),
        *(_build_tool_call("get_execution_trace", execution_id=id, mode="detail") for id in ("{id}", "{flow}")),
    ],
}
WRITES = {
    "Submitting": [
        Request("POST /v1/agent/sessions", lambda _: {"providerProfile": "bench"}),
        Request("POST /v1/agent/chat", _build_turn, Fixtures.create_session),
        Request("POST /executions", lambda _: {"workflowId": "nightly", "inputs": {"items": ["one"]}}),
        Request(f"POST {_EXECUTION}/retry", id_key="short_flow"),
        Request(f"POST {_LOOP}/{{index}}/rerun", id_key="short_flow"),
        Request("POST /v1/traces", lambda _: build_trace(20, PROMPT)),
        Request("POST /v1/logs", lambda _: build_log_export(PROMPT)),
        Request("POST /v1/imports", _build_transcript),
    ],
    "Approving, pausing, canceling, pinning": [
        Request(f"POST {_EXECUTION}/approve", _build_decision, Fixtures.create_approval),
        Request(f"POST {_EXECUTION}/pause", setup=Fixtures.create_approval),
        Request(f"POST {_EXECUTION}/resume", setup=Fixtures.create_paused_workflow),
        Request(f"POST {_EXECUTION}/cancel", setup=Fixtures.create_approval),
        Request("POST /v1/agent/chat/cancel", lambda names: {"traceId": names["trace_id"]}),
        Request(f"POST {_RUN}/cancel", setup=Fixtures.create_turn),
        Request("DELETE /v1/agent/sessions/{session_id}/grants/{grant_id}", setup=Fixtures.create_grant),
        Request(f"POST {_EXECUTION}/pin"),
        Request(f"DELETE {_EXECUTION}/pin"),
    ],
    "Definitions, signing in and out": [
        Request("PUT /workflows", lambda _: {"definition": build_batch(generate_name())}),
        Request("PUT /workflows/{workflow_id}", lambda _: {"definition": APPROVAL_WORKFLOW}, Fixtures.save_workflow),
        Request("DELETE /workflows/{workflow_id}", setup=Fixtures.save_workflow),
        Request("POST /v1/workflow-check", lambda _: {"definition": APPROVAL_WORKFLOW}),
        Request("POST /v1/workflow-table", lambda _: {"fileName": "rows.csv", "text": "id,amount\n1,20\n2,35\n"}),
        Request("POST /auth/session", lambda names: {"token": names["key"]}),
        Request("DELETE /auth/session"),
    ],
    "Deleting, until the data is erased": [
        Request(f"DELETE {_EXECUTION}", setup=Fixtures.create_turn),
        Request("DELETE /v1/agent/sessions/{session_id}", setup=Fixtures.create_turn),
    ],
}


async def find_uncovered(fixtures: Fixtures) -> set[str]:
    """Returns the server's routes and MCP tools that have no case."""
    paths = (await fixtures.request("GET", "/openapi.json"))["paths"]
    tools = await fixtures.request("POST", "/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
    available = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    available |= {tool["name"] for tool in tools["result"]["tools"]}
    return available - {
        case.tool or case.route.partition("?")[0] for cases in (READS | WRITES).values() for case in cases
    }
