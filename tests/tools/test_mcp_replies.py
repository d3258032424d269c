"""MCP replies that are malformed, too large or missing."""

import logging

import pytest

from tests.support.mcp import SAMPLE_COMMAND, SAMPLE_READ_PATHS
from tests.tools.raw_mcp import RAW_COMMAND, RAW_READ_PATHS, run_raw_http_server
from wakeline.core.errors import ExecutionFailed
from wakeline.core.limits import MIB
from wakeline.redaction.logs import MaskingFormatter
from wakeline.redaction.redactor import Redactor
from wakeline.tools.mcp import connection
from wakeline.workflows.nodes.tool import find_tool

SECRET = "q7Lw2ZpK9dXv4RtB8mNc3HsY6fJa1GeU5oTi"
OVER_HTTP = pytest.mark.parametrize("raw_server", ["json", "events"], indirect=True)


@pytest.fixture(params=["stdio", "json", "events"])
def raw_server(request, harness):
    harness.configure_workspace(read_paths=RAW_READ_PATHS, mcp=["raw"])
    with run_raw_http_server() as url:
        harness.configure_mcp(
            raw={"command": RAW_COMMAND} if request.param == "stdio" else {"url": f"{url}/{request.param}"}
        )
        yield


def make_reply(value):
    return f'{{"jsonrpc":"2.0","id":ID,"result":{value}}}'


def make_text_reply(text):
    return make_reply(f'{{"content":[{{"type":"text","text":"{text}"}}]}}')


def make_nested_reply(depth):
    return make_reply('{"content":[],"structuredContent":' + '{"a":' * depth + "1" + "}" * (depth + 1))


def get_node_failure(harness, name, arguments, **options):
    tool = harness.run(find_tool(harness.toolkit, harness.workspace, harness.mcp_servers[0], name))
    with pytest.raises(ExecutionFailed) as raised:
        harness.run(tool.call(arguments, **options))
    return raised.value


def test_only_lone_surrogates_are_replaced(harness, raw_server):
    text = r"\ude00 \ud83d\ude00 \\ud83d \\\uD83D \ud83d\ud83d\ude00 \ud83d"
    assert harness.get_output("say", reply=make_text_reply(text)) == "\ufffd 😀 \\ud83d \\\ufffd \ufffd😀 \ufffd"
    assert harness.get_output("say", reply=make_text_reply(r"\\ud83d\ude00")) == "\\ud83d\ufffd"


def test_bad_reply_fails_immediately_and_is_unquoted(harness, raw_server, caplog):
    caplog.set_level(logging.WARNING)
    caplog.handler.setFormatter(MaskingFormatter(Redactor([])))
    for reply, cause in [
        (make_text_reply(f"caf\xe9 {SECRET}"), "not UTF-8"),
        (make_reply("null"), "Input should be an object"),
        (make_reply(f'"{SECRET}"'), "Input should be an object"),
        (make_reply(f'{{"content":[{{"type":"json","json":"{SECRET}"}}]}}'), "content.0"),
        (make_nested_reply(250), "recursion limit"),
        (make_nested_reply(50_000), "JSON"),
        (make_text_reply(SECRET)[:-3], "JSON"),
    ]:
        text = harness.get_error("say", reply=reply)
        assert cause in text
        assert "outcome of the call is unknown" in text
        assert SECRET[-10:] not in text + caplog.text
    assert harness.get_output("say", reply=make_text_reply("valid")) == "valid"


@pytest.mark.parametrize("raw_server", ["stdio"], indirect=True)
def test_banners_and_logs_are_skipped(harness, raw_server):
    noise = ["Ready \xe9", "{ jsonrpc: 2 }", '{"id":ID,"got":{"jsonrpc":"2.0"}}', '{"jsonrpc":"2.0","method":"\xe9"}']
    assert harness.get_output("say", reply="\n".join([*noise, make_text_reply("valid")])) == "valid"


@OVER_HTTP
def test_http_reply_has_same_size_limit(harness, raw_server):
    assert "over the limit of 16 MiB" in harness.get_error("say", reply=make_text_reply("PAD"), pad=17 * MIB)
    assert harness.get_output("say", reply=make_text_reply("PAD"), pad=15 * MIB).size == 15 * MIB


@OVER_HTTP
def test_only_jsonrpc_error_has_known_outcome(harness, raw_server):
    error = '{"jsonrpc":"2.0","id":ID,"error":{"code":-32603,"message":"no"}}'
    assert get_node_failure(harness, "say", {"reply": error, "status": 500}).code == "tool_failed"
    for arguments in ({"reply": "Gateway Timeout", "status": 504}, {"reply": make_reply("null")}):
        assert get_node_failure(harness, "say", arguments).code == "outcome_unknown"


def test_server_crash_or_timeout_has_unknown_outcome(harness, monkeypatch):
    harness.configure_workspace(read_paths=SAMPLE_READ_PATHS, mcp=["sample"])
    harness.configure_mcp(sample={"command": SAMPLE_COMMAND})
    assert SECRET[-10:] not in harness.get_error("repeat", other=SECRET * 2)
    crash_error = get_node_failure(harness, "append_and_die", {})
    assert (crash_error.code, "exited with code 9" in crash_error.message) == ("outcome_unknown", True)
    assert get_node_failure(harness, "append_and_die", {}, idempotent=True).code == "tool_failed"
    monkeypatch.setattr(connection, "CALL_TIMEOUT_SECONDS", 0.05)
    assert get_node_failure(harness, "hang", {}).code == "outcome_unknown"
