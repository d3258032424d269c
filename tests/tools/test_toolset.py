"""Which tools a model is offered, and what it receives from MCP servers."""

import contextlib
import json

import pytest

from tests.support.model import call, say
from tests.support.server import format_profile, format_table, make_unique_text
from tests.tools.catalog_mcp import INSTRUCTIONS, create_server_config
from tests.tools.test_mcp_schemas import CASES, STRING, make_object
from tests.workflows.support import make_agent, make_workflow, run_workflow
from wakeline.config import Profile

ANY = {"type": "object"}
ORDERS = {
    "find": CASES["top-level oneOf"][0],
    "query": make_object(**{"$filter": STRING}),
    "shell": ANY,
    "cyclic": ANY | {"$ref": "#"},
}


@pytest.fixture(scope="module")
def toolset_server(model, create_server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("toolset")
    orders, read_paths = create_server_config(directory / "orders.json", ORDERS)
    many, more_paths = create_server_config(directory / "many.json", {f"t{index}": ANY for index in range(130)})
    read_only = {"annotations": {"readOnlyHint": True}}
    files, files_paths = create_server_config(directory / "files.json", {"fetch": ANY}, **read_only)
    config = [
        format_table("mcp.files", **files),
        format_table("mcp.orders", **orders),
        format_table("mcp.many", **many),
        format_table("mcp.broken", command=["false"]),
        format_table("workspaces.default", read_paths=read_paths + more_paths + files_paths),
        format_profile("test", model, mcp=["orders"], approval="never"),
        format_profile("asking", model, mcp=["orders"]),
        format_profile("reading", model, mcp=["files"]),
        format_profile("many", model, mcp=["many"]),
        format_profile("some", model, mcp=["many", "orders"], tools=["*_files", "t12?", "orders.sh*", "raed_file"]),
        format_profile("none", model, mcp=["broken"], tools=[]),
        format_table("profiles.codex", agent="codex", base_url=model.base_url("openai"), api_key_env="SCRIPTED_KEY"),
    ]
    with contextlib.closing(create_server(tmp_path_factory.mktemp("server"), "".join(config))) as server:
        yield server.start()


def run_turn(toolset_server, model, profile_name, *steps):
    """Returns the last model request of a turn, and the bodies of its warning rows."""
    model.on(prompt := make_unique_text(), *steps, say("Done."))
    result = toolset_server.ana.run_turn(prompt, profile_name)
    assert result.status == "completed", result.error
    request = model.wait_for(lambda request: request.prompt == prompt and request.step == len(steps))
    return request, [row.body for row in toolset_server.ana.trace(result.trace_id).rows if row.kind == "blocker"]


def test_schemas_are_adapted_and_unsupported_tool_reported(toolset_server, model):
    request, [warning] = run_turn(toolset_server, model, "test", call("query", {"_filter": "open"}))
    assert request.tools[-3:] == ["find", "query", "orders_shell"]
    assert "oneOf" not in request.text
    assert warning.startswith("orders.cyclic: ")
    assert json.loads(request.results[0]) == {"$filter": "open"}
    assert INSTRUCTIONS in request.text


def test_tools_beyond_provider_limit_are_reported(toolset_server, model):
    request, [warning] = run_turn(toolset_server, model, "many")
    assert len(request.tools) == 128
    assert warning.split() == [f"many.t{index}" for index in range(121, 130)]


def test_allow_list_selects_builtin_and_mcp_tools(toolset_server, model):
    request, warnings = run_turn(toolset_server, model, "some", call("shell", {"command": "echo ran"}))
    assert request.tools == ["list_files", "search_files", *(f"t{index}" for index in range(120, 130)), "orders_shell"]
    assert "no such tool" in request.results[0]
    assert warnings == ["raed_file"]


def test_empty_allow_list_starts_no_mcp_server(toolset_server, model):
    """It offers no tool either."""
    request, warnings = run_turn(toolset_server, model, "none")
    assert ("tools" in request.body, warnings) == (False, [])


@pytest.mark.parametrize(("tools", "expected"), [(["list_*", "shell"], ["list_files"]), ([], [])])
def test_node_only_narrows_profile_tools(toolset_server, model, tools, expected):
    prompt = make_unique_text()
    execution = run_workflow(
        toolset_server.ana, make_workflow({"ask": make_agent(prompt) | {"profile": "some", "tools": tools}})
    )
    assert execution.status == "completed"
    assert model.wait_for(lambda request: request.prompt == prompt).tools == expected


def test_unenforceable_allow_list_is_rejected(toolset_server):
    with pytest.raises(ValueError, match="tools cannot be enforced"):
        Profile(agent="codex", tools=())
    execution = run_workflow(
        toolset_server.ana, make_workflow({"ask": make_agent(make_unique_text()) | {"profile": "codex", "tools": []}})
    )
    assert execution.nodes["ask"].error.code == "tools_unsupported"


def test_mcp_grant_covers_only_same_arguments(toolset_server, model):
    steps = (call("query", arguments) for arguments in ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": True, "b": 2}))
    model.on(prompt := make_unique_text(), *steps)
    trace_id = toolset_server.ana.start(prompt, "asking")
    toolset_server.ana.decide(
        trace_id, toolset_server.ana.wait_for_approvals(trace_id)[0].request_id, "approved", scope="session"
    )
    assert toolset_server.ana.wait_for_approvals(trace_id)[0].arguments["a"] is True
    toolset_server.ana.cancel(trace_id)


def test_read_only_tool_asks_only_for_credentials(toolset_server, model):
    setup = call("shell", {"command": "touch .env notes.txt"})
    requests = [{"path": ".env"}, {"paths": ["notes.txt", ".env"]}, {"filename": ".env"}, {"absolute_path": "./.env"}]
    steps = (call("fetch", arguments) for arguments in ({"path": "notes.txt", "query": ".env"}, *requests))
    model.on(prompt := make_unique_text(), setup, *steps, say("Done."))
    trace_id = toolset_server.ana.start(prompt, "reading")
    for expected in requests:
        [request] = toolset_server.ana.wait_for_approvals(trace_id)
        assert (request.arguments, request.grant.arguments) == (expected, {"paths": [".env"]})
        toolset_server.ana.decide(trace_id, request.request_id, "rejected")
    assert toolset_server.ana.wait(trace_id).status == "completed"


@pytest.mark.parametrize(
    ("texts", "structured", "expected"),
    [
        (["Found 2 orders."], {"orders": [1, 2]}, 'Found 2 orders.\n{"orders":[1,2]}'),
        (['{"orders": [1, 2]}'], {"orders": [1, 2]}, '{"orders": [1, 2]}'),
        (["plain"], {"result": "plain"}, "plain"),
        (["1", "2"], {"result": [1, 2]}, "1\n2"),
        ([], {"orders": []}, '{"orders":[]}'),
    ],
)
def test_structured_content_reaches_model_once(harness, tmp_path, texts, structured, expected):
    server, read_paths = create_server_config(tmp_path / "tools.json", {"find": ANY})
    harness.configure_workspace(read_paths=read_paths)
    harness.configure_mcp(orders=server)
    content = [{"type": "text", "text": text} for text in texts]
    assert harness.get_output("find", result={"content": content, "structuredContent": structured}) == expected
