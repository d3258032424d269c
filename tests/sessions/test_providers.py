"""A turn from end to end on each provider's protocol, and with a real MCP server."""

import contextlib

import pytest

from tests.support.mcp import FILESYSTEM_COMMAND, FILESYSTEM_READ_PATHS
from tests.support.model import call, calls, end_early, fail, respond_in_order, say
from tests.support.server import Server, format_profile, format_table, make_unique_text

PROTOCOLS = ["openai-chat", "openai-responses", "anthropic", "google"]
WRITE = call("write_file", {"path": "a.txt", "content": "hello"})


@pytest.fixture(scope="module")
def ana(model, tmp_path_factory):
    config = [
        *(format_profile(protocol, model, protocol, max_retries=1) for protocol in PROTOCOLS),
        format_profile("keyless", model, api_key_env="NOT_SET"),
        format_profile("mcp", model, mcp=["files"]),
        format_table("mcp.files", command=FILESYSTEM_COMMAND),
        format_table("workspaces.default", read_paths=FILESYSTEM_READ_PATHS),
    ]
    with contextlib.closing(Server(tmp_path_factory.mktemp("providers"), "".join(config))) as server:
        yield server.start().ana


def start_turn(ana, model, profile, *steps):
    model.on(prompt := make_unique_text(), *steps)
    return ana.start(prompt, profile)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_provider_faults_map_to_error_codes(ana, model, protocol):
    read, answer = call("read_file", {"path": "a.txt"}), lambda request: say(f"It says {request.results[-1]}", chunk=3)
    recovering = start_turn(
        ana, model, protocol, respond_in_order(fail(429), WRITE), respond_in_order(end_early("It sa"), read), answer
    )
    faulty = [start_turn(ana, model, protocol, step) for step in (fail(429), fail(401), end_early("Half an ans"))]

    result = ana.wait(recovering)
    assert result.reply.content.startswith("It says") and "hello" in result.reply.content
    assert (result.provider_trace.provider, result.provider_trace.model) == (protocol.partition("-")[0], "scripted")
    # Only Anthropic reports its input before the stream is truncated.
    billed = 12 * (4 if protocol == "anthropic" else 3)
    assert (result.trace_summary.tool_calls, result.trace_summary.usage.input_tokens) == (2, billed)
    ends = [(item.status, item.error.code, item.reply) for item in map(ana.wait, faulty)]
    assert ends == [
        ("failed", "rate_limited", None),
        ("blocked", "credential_rejected", None),
        ("failed", "provider_unavailable", None),
    ]


# Google's protocol carries arguments as an object, so they cannot be broken there.
@pytest.mark.parametrize("protocol", PROTOCOLS[:3])
def test_invalid_arguments_are_returned_to_model(ana, model, protocol):
    steps = call("write_file", '{"path":"a'), call("write_file", "[1]"), WRITE, say("done")
    result = ana.wait(start_turn(ana, model, protocol, *steps))
    assert result.reply.content == "done"
    assert [row.status for row in ana.get_tool_rows(result.trace_id)] == ["failure", "failure", "success"]


def test_calls_without_id_get_unique_ids(ana, model):
    def check_pairing(request):
        *_, assistant, first, second = request.body["messages"]
        call_ids = [item["id"] for item in assistant["tool_calls"]]
        return say(" ".join(call_ids) if call_ids == [first["tool_call_id"], second["tool_call_id"]] else "unpaired")

    calls_without_id = calls(call("list_files", id=""), call("list_files", id=None))
    result = ana.wait(start_turn(ana, model, "openai-chat", calls_without_id, check_pairing))
    [step, _] = ana.archive(result.archive_ref, mode="tool_calls")["steps"]
    assert [item["call_id"] for item in step["tool_calls"]] == result.reply.content.split()
    assert not step["replay_blocked"]


def test_missing_credential_blocks_turn(ana):
    """The error names the environment variable."""
    result = ana.run_turn("hello", "keyless")
    assert (result.status, "NOT_SET" in result.error.message) == ("blocked", True)


def test_agent_calls_mcp_filesystem_server(ana, model):
    steps = call("create_directory", {"path": "made"}), call("list_directory", {"path": "."})
    trace_id = start_turn(ana, model, "mcp", *steps, lambda request: say(request.results[-1]))
    [request] = ana.wait_for_approvals(trace_id)
    assert request.tool == "create_directory"
    ana.decide(trace_id, request.request_id, "approved")
    assert "[DIR] made" in ana.wait(trace_id).reply.content
