"""The MCP server, through the official client."""

import asyncio
import contextlib
import json
import uuid
from types import SimpleNamespace

import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client

from tests.support.model import call, say
from tests.support.server import PROVIDER_KEY, WAKELINE, make_unique_text
from tests.workflows.support import make_agent, make_loop, make_set, make_workflow, run_workflow

MAX_RESULT_CHARS = 24_000
TOOLS = ["get_execution_trace", "list_executions", "search_executions"]
NOT_FOUND = {"found": False, "content": None, "unavailable_reason": "not_available"}


@contextlib.asynccontextmanager
async def connect_http(server, key, **options):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {key}"}, timeout=60) as http,
        mcp.Client(streamable_http_client(f"{server.url}/mcp", http_client=http), **options) as client,
    ):
        yield client


def connect_stdio(server, user):
    program, *arguments = WAKELINE
    return mcp.Client(
        mcp.StdioServerParameters(command=program, args=[*arguments, "mcp"], env=server.get_cli_env(user))
    )


def parse_result(result):
    [content] = result.content
    assert not result.is_error and len(content.text) <= MAX_RESULT_CHARS, content.text[:500]
    return json.loads(content.text)


def call_tool(server, key, tool, **arguments):
    async def call_once():
        async with connect_http(server, key) as client:
            return await client.call_tool(tool, arguments)

    return asyncio.run(call_once())


def get_tool_output(server, key, tool, **arguments):
    return parse_result(call_tool(server, key, tool, **arguments))


def get_trace(server, key, **arguments):
    return get_tool_output(server, key, "get_execution_trace", **arguments)


def read_all_rows(server, key, execution_id):
    pages = [get_trace(server, key, execution_id=execution_id, mode="detail")["content"]]
    while step := pages[-1]["next_step"]:
        pages.append(get_trace(server, key, execution_id=execution_id, mode="detail", from_step=step)["content"])
    return list({row["row_id"]: row for page in pages for row in page["rows"]}.values()), len(pages)


@pytest.mark.parametrize("transport", ["http", "http with a handshake", "stdio"])
def test_client_lists_searches_and_reads_turn(server, model, transport):
    """`get_execution_trace` returns the same as the built-in tool."""
    user, word, follow_up = server.get_user(make_unique_text("mcp")), uuid.uuid4().hex, make_unique_text()
    model.on(word, call("write_file", {"path": word, "content": f"{PROVIDER_KEY} {'x ' * 30_000}"}), say("saved"))
    # Not in a private workspace, since other tests look for the key in the data dir.
    session = user.create_session("never_ask", workspace="project")
    turn = user.run_turn(word, session)
    model.on(follow_up, call("get_execution_trace", {"archive_ref": turn.archive_ref, "mode": "detail"}), say("read"))
    later = user.run_turn(follow_up, session)
    [built_in] = model.wait_for(lambda request: request.prompt == follow_up and request.results).results
    assert PROVIDER_KEY not in built_in and "[REDACTED]" in built_in

    async def check_tools(connection):
        async with connection as client:
            tools = (await client.list_tools()).tools
            assert [(tool.name, tool.annotations.read_only_hint) for tool in tools] == [(name, True) for name in TOOLS]
            listed = parse_result(await client.call_tool("list_executions", {"limit": 1}))
            assert ([item["trace_id"] for item in listed["items"]], listed["next_offset"]) == ([later.trace_id], 1)
            hit = parse_result(await client.call_tool("search_executions", {"query": word}))["items"][-1]
            assert hit["trace_id"] == turn.trace_id and word in hit["snippet"]
            for address in (
                {"archive_ref": turn.archive_ref},
                *({field: hit[field]} for field in ("trace_key", "execution_id")),
            ):
                result = await client.call_tool("get_execution_trace", {**address, "mode": "detail"})
                assert parse_result(result) == json.loads(built_in)
            assert (await client.call_tool("get_execution_trace", {})).is_error
            with pytest.raises(mcp.MCPError, match="no such tool"):
                await client.call_tool("delete_execution", {})

    mode = "auto" if transport == "http" else "legacy"
    asyncio.run(
        check_tools(connect_stdio(server, user) if transport == "stdio" else connect_http(server, user.key, mode=mode))
    )


def test_workflow_is_read_in_bounded_pages(server, ana):
    """Its agent nodes are read by `trace_key`."""
    nodes = {
        "each": make_loop({"a": make_set("{{ 'w ' * 400 }}")}, count=40),
        "huge": make_set('"\x01' * 20_000),
        "ask": make_agent("hi"),
    }
    execution = run_workflow(ana, make_workflow(nodes))
    rows, pages = read_all_rows(server, ana.key, execution.execution_id)
    assert pages > 2
    assert [(row["row_id"], row.get("status")) for row in rows] == [
        (row.row_id, row.status) for row in ana.trace(execution.execution_id).rows
    ]
    assert "cut" in next(row for row in rows if row.get("node_id") == "huge")["marks"]
    assert not any(
        "body" in row for row in get_trace(server, ana.key, execution_id=execution.trace_id)["content"]["rows"]
    )
    assert get_trace(server, ana.key, trace_key=f"{execution.execution_id}:ask")["content"]["node_id"] == "ask"


def test_external_trace_is_read_as_rows(server, ana):
    trace_id = uuid.uuid4().hex
    spans = [{"traceId": trace_id, "spanId": f"{number:016x}", "name": f"step {number}"} for number in range(1, 301)]
    ana.http.post("/v1/traces", json={"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).raise_for_status()
    rows, _ = read_all_rows(server, ana.key, trace_id)
    assert {row["title"] for row in rows} >= {span["name"] for span in spans}


def test_long_list_is_paged_within_limit(server):
    user = server.get_user(make_unique_text("mcp"))
    execution_ids = [user.run(make_workflow({"a": make_set(1)}) | {"name": "n" * 100}).execution_id for _ in range(70)]
    first = get_tool_output(server, user.key, "list_executions", limit=100)
    second = get_tool_output(server, user.key, "list_executions", limit=100, offset=first["next_offset"])
    assert [item["execution_id"] for item in first["items"] + second["items"]] == execution_ids[::-1]


def test_results_are_scoped_to_caller(server, model):
    owner, stranger, prompt = (
        server.get_user(make_unique_text("mcp")),
        server.get_user(make_unique_text("mcp")),
        make_unique_text(),
    )
    other = owner.run_turn(word := uuid.uuid4().hex)
    model.on(prompt, call("shell", {"command": "echo $WAKELINE_API_KEY"}), call("list_files"), say("done"))
    session = owner.create_session("always_ask")
    first, waiting_trace_id = owner.run_turn("hello", session), owner.start(prompt, session)
    owner.decide(waiting_trace_id, owner.wait_for_approvals(waiting_trace_id)[0].request_id, "approved")
    runner_key = model.wait_for(lambda request: request.prompt == prompt and request.results).results[0].strip()

    addresses = {"archive_ref": other.archive_ref, "trace_key": f"{other.session_id}:1", "execution_id": other.trace_id}
    for name, address in addresses.items():
        assert (
            get_trace(server, stranger.key, **{name: address})
            == get_trace(server, runner_key, **{name: address})
            == NOT_FOUND
        )
        assert get_trace(server, server.admin.key, **{name: address})["found"]
    for key, expected_ids in ((stranger.key, []), (runner_key, [waiting_trace_id, first.trace_id])):
        assert [item["trace_id"] for item in get_tool_output(server, key, "list_executions")["items"]] == expected_ids
        assert get_tool_output(server, key, "search_executions", query=word)["items"] == []
    assert get_trace(server, runner_key, trace_key=f"{session.session_id}:1")["found"]
    owner.cancel(waiting_trace_id)


def test_invalid_arguments_and_keys_are_reported(server, ana):
    for arguments in ({"limit": 0}, {"status": "odd"}, {"session_id": "a\0"}, {"since": "today"}, {"owner": "admin"}):
        result = call_tool(server, ana.key, "list_executions", **arguments)
        assert result.is_error and next(iter(arguments)) in result.content[0].text
    for name in ("archive_ref", "trace_key", "execution_id"):
        assert get_trace(server, ana.key, **{name: "../\0:1"}) == NOT_FOUND

    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    with httpx2.Client(base_url=server.url) as browser:
        browser.post("/auth/session", json={"token": ana.key}, headers={"Origin": server.url})
        assert browser.get("/v1/me").status_code == 200
        assert browser.post("/mcp", json=ping, headers={"Origin": server.url}).status_code == 401
    assert ana.http.post("/mcp", json=ping | {"params": {"a": "x" * 100_000}}).status_code == 413
    assert "unknown or revoked" in server.run_cli("mcp", user=SimpleNamespace(key="wl_unknown"), status=1).stderr
