"""Replays the requests that real frameworks and code agents sent for one turn. scripts/record-otlp records them."""

import base64
import json
import re

import pytest
from google.protobuf.json_format import ParseDict

from tests.ingest.otlp.senders.recipes import ANSWER, PROMPT, REQUEST_TYPES, load_recipes
from tests.support.server import make_unique_text

RECIPES = load_recipes()
LOCATE_PARCEL = ("locate_parcel", {"parcel_id": 42}, "Lyon")
# The name, the arguments, and a pattern for the result of each call.
TOOL_CALLS = {
    "claude-code": [("Bash", {"command": "cat parcels.csv"}, "42,Lyon")],
    "codex": [("exec_command", {"cmd": "cat parcels.csv"}, ".*\n42,Lyon\n")],
    "google-adk": [("locate_parcel", {"parcel_id": 42}, '{\n  "result": "Lyon"\n}')],
    "smolagents": [LOCATE_PARCEL, ("final_answer", {"answer": ANSWER}, ANSWER)],
}
WITHOUT_CACHE_COUNTS = {"openai-agents", "openai-sdk-with-opentelemetry", "smolagents"}
# This instrumentation also exports the agent's creation, as a trace of its own.
OTHER_EXECUTIONS = {"langgraph-with-openllmetry": ["create_agent agent"]}


def load_recording(name):
    header, *exports = map(json.loads, RECIPES[name].recording_path.read_text().splitlines())
    return header, exports


def encode_protobuf(export):
    def convert_id(match):
        return f'{match[1]}{base64.b64encode(bytes.fromhex(match[2])).decode()}"'

    text = re.sub(r'("(?:traceId|spanId|parentSpanId)": ")(\w+)"', convert_id, json.dumps(export["body"]))
    return ParseDict(json.loads(text), REQUEST_TYPES[export["path"]]()).SerializeToString()


@pytest.mark.parametrize("name", RECIPES)
def test_recording_matches_documented_recipe(name):
    header, _ = load_recording(name)
    assert header["recipe"] == RECIPES[name].digest, f"Run scripts/record-otlp {name}"


@pytest.mark.parametrize("encoding", ["x-protobuf", "json"])
@pytest.mark.parametrize("name", RECIPES)
def test_sender_yields_prompt_answer_tools_and_tokens(server, name, encoding):
    user, (_, exports) = server.get_user(make_unique_text("sender")), load_recording(name)
    # Spans and log records may arrive in either order, and any request may be sent twice.
    for export in exports if encoding == "x-protobuf" else exports[::-1] * 2:
        body = encode_protobuf(export) if encoding == "x-protobuf" else json.dumps(export["body"])
        authorization = export["authorization"].replace("KEY", user.key)
        headers = {"Content-Type": f"application/{encoding}", "Authorization": authorization}
        response = user.http.post(export["path"], content=body, headers=headers)
        assert (response.status_code, response.content) in ((200, b""), (200, b"{}"))
    for export in exports:
        if export["path"] == "/v1/traces":
            user.import_spans(json.dumps(export["body"]).encode())

    executions = {execution.preview: execution for execution in user.executions().items}
    assert sorted(executions) == [PROMPT, *OTHER_EXECUTIONS.get(name, [])]
    assert len(user.executions().items) == len(executions)
    trace_id = executions[PROMPT].trace_id
    result = user.result(trace_id)
    assert (result.status, result.reply.content) == ("completed", ANSWER)
    assert result.provider_trace.model in ("scripted", "gpt-4o-mini")
    usage, expected_cache_tokens = result.trace_summary.usage, 0 if name in WITHOUT_CACHE_COUNTS else 8
    assert (usage.input_tokens, usage.output_tokens, usage.cache_read_tokens) == (24, 10, expected_cache_tokens)

    rows = sorted(user.trace(trace_id).rows, key=lambda row: row.started_at)
    tool_rows = [row for row in rows if row.kind == "tool"]
    for row, (tool, arguments, pattern) in zip(tool_rows, TOOL_CALLS.get(name, [LOCATE_PARCEL]), strict=True):
        assert (row.title.partition(":")[0], json.loads(row.input), row.status) == (tool, arguments, "success")
        assert re.fullmatch(pattern, row.body, re.DOTALL)
    assert any(row.body == ANSWER for row in rows)
    assert len(rows) < 20
