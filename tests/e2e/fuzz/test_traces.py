"""Imported transcripts and spans: any accepted input can be stored, read and exported, with secrets masked."""

import json
import re
import uuid

import msgspec
import pytest
from google.rpc.status_pb2 import Status
from hypothesis import given
from hypothesis import strategies as st

from tests.e2e.fuzz.checks import assert_readable, check_accepted
from tests.e2e.fuzz.mutation import build_fuzz_settings, draw_mutation, draw_splice, edge_values
from tests.ingest.otlp.builders import build_json_request, build_protobuf_request, generate_trace_id, make_span
from tests.ingest.transcripts import transcripts as t
from tests.support.server import PROVIDER_KEY, make_unique_text
from wakeline.api_models.imports import ImportRequest
from wakeline.cli.file_importer import FileImporter
from wakeline.config import Config
from wakeline.core.errors import InvalidInputError, WakelineError
from wakeline.core.event_index import extract_search_text
from wakeline.core.events import StoredEvent
from wakeline.ingest.otlp.convert import convert_spans
from wakeline.ingest.otlp.decode import decode_json_spans
from wakeline.ingest.otlp.digest import compute_digest
from wakeline.ingest.transcripts.batches import encode_turn
from wakeline.projections.logs import build_log_line
from wakeline.projections.rows import build_rows
from wakeline.redaction.redactor import Redactor
from wakeline.server.guard import parse_strict_json

REDACTOR = Redactor([PROVIDER_KEY])
POLICY = Config().build_policy(Config().workspaces["default"])
TEXT = f"a key: {PROVIDER_KEY}"
# Replaced with a new id in each example, because a duplicate record is not stored again.
ID_PLACEHOLDER = "f" * 32
TRANSCRIPTS = {
    "codex": [
        t.make_session_meta(ID_PLACEHOLDER),
        {"type": "turn_context", "payload": {"turn_id": "one", "model": "gpt-5"}},
        *t.make_codex_turn("one", TEXT, [TEXT], TEXT),
        t.make_event("task_started", turn_id="two"),
        t.make_event("user_message", message=TEXT),
        t.make_response_item("custom_tool_call", name="apply_patch", call_id="patch", input=TEXT),
        t.make_completed_item(
            "two", "McpToolCall", server="files", tool="read", arguments={"a": 1}, result={"content": [TEXT]}
        ),
        t.make_event("turn_aborted", turn_id="two", reason="interrupted"),
    ],
    "claude": [
        row | {"sessionId": ID_PLACEHOLDER, "uuid": f"row-{index}", "parentUuid": f"row-{index - 1}"}
        for index, row in enumerate(
            [
                t.make_user_row(TEXT),
                t.make_tool_use_row("a", "Bash", "one", command=TEXT),
                t.make_tool_result_row("a", [{"type": "text", "text": TEXT}], toolUseResult={"agentId": "helper"}),
                t.make_assistant_row(TEXT, "two"),
                t.make_user_row([{"type": "text", "text": "Again"}]),
                t.make_assistant_row(TEXT, "three", isApiErrorMessage=True),
            ]
        )
    ],
}
TRANSCRIPTS = {
    name: [{"timestamp": t.format_timestamp(index), **row} for index, row in enumerate(rows)]
    for name, rows in TRANSCRIPTS.items()
}
_STEPS = [
    {"source": "user", "message": TEXT, "timestamp": t.format_timestamp(0)},
    {
        "source": "agent",
        "message": [{"type": "text", "text": TEXT}],
        "timestamp": t.format_timestamp(1),
        "metrics": {"prompt_tokens": 3, "completion_tokens": 2, "cached_tokens": 1},
        "tool_calls": [{"tool_call_id": "a", "function_name": "bash", "arguments": {"command": TEXT}}],
        "observation": {"results": [{"content": TEXT, "subagent_trajectory_ref": [{"trajectory_id": "inner"}]}]},
    },
    {"source": "agent", "message": TEXT, "model_name": "gpt-5", "timestamp": t.format_timestamp(2)},
]
TRANSCRIPTS["atif"] = [
    {
        "schema_version": "ATIF-v1.7",
        "session_id": ID_PLACEHOLDER,
        "steps": _STEPS,
        "subagent_trajectories": [{"trajectory_id": "inner", "steps": _STEPS[::2]}],
        "extra": {
            "wakeline": {
                "status": "failed",
                "error_code": "timeout",
                "error": TEXT,
                "finished_at": t.format_timestamp(3),
            }
        },
    }
]

MESSAGES = [
    {"role": "user", "content": TEXT},
    {"role": "assistant", "parts": [{"type": "text", "content": TEXT}, {"type": "tool_call", "name": "a"}]},
]
ATTRIBUTES = [
    {"gen_ai.operation.name": "invoke_agent", "gen_ai.input.messages": MESSAGES, "gen_ai.output.messages": MESSAGES},
    {"gen_ai.request.model": "gpt-5", "gen_ai.system": "openai", "gen_ai.usage.input_tokens": 7},
    {"gen_ai.tool.name": "bash", "gen_ai.tool.call.arguments": {"command": TEXT}, "gen_ai.tool.call.result": TEXT},
    {"openinference.span.kind": "LLM", "llm.output_messages.0.message.content": TEXT, "llm.token_count.prompt": 3},
]


def encode_value(value):
    match value:
        case dict():
            return {"kvlistValue": {"values": encode_attributes(value)}}
        case list():
            return {"arrayValue": {"values": list(map(encode_value, value))}}
    return {{str: "stringValue", int: "intValue", float: "doubleValue", bool: "boolValue"}.get(type(value), ""): value}


def encode_attributes(attributes):
    return [{"key": key, "value": encode_value(value)} for key, value in attributes.items()]


def make_spans(attributes):
    ending = {
        "status": {"code": 2, "message": TEXT},
        "events": [{"name": "exception", "attributes": encode_attributes({"a": TEXT})}],
    }
    return [
        make_span(ID_PLACEHOLDER, index + 1, index, TEXT, **ending if index == 2 else {})
        | {"attributes": encode_attributes(item)}
        for index, item in enumerate(attributes)
        if isinstance(item, dict)
    ]


values = edge_values | st.just(TEXT)
fragments = st.sampled_from(
    [b"", b"\n", b"\r", b"\0", b"\xff", b"\xef\xbb\xbf", b"\xed\xa0\x80", b'"', b"\\", b"}", b"9"]
)
exports = draw_mutation(build_json_request(make_spans(ATTRIBUTES)), values) | draw_mutation(ATTRIBUTES, values).map(
    make_spans
).map(build_json_request)


def encode_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def transcript_files(source):
    intact = draw_mutation(TRANSCRIPTS[source], values).map(encode_lines)
    return st.one_of(intact, intact.flatmap(lambda data: draw_splice(data, fragments)))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("transcripts") / "talk.jsonl"


@pytest.mark.parametrize("source", TRANSCRIPTS)
@build_fuzz_settings(100)
@given(data=st.data())
def test_parsed_turns_form_valid_request(file, source, data):
    """The server rejects a whole batch if one turn is invalid."""
    file.write_bytes(data.draw(transcript_files(source)))
    try:
        turns, _ = t.read_transcript(file)
    except InvalidInputError as error:
        assert error.code == "unknown_format"
    else:
        request = ImportRequest.model_validate(
            parse_strict_json(b'{"turns":[%s]}' % b",".join(map(encode_turn, turns)))
        )
        assert len(request.turns) == len(turns)


@pytest.mark.parametrize("source", TRANSCRIPTS)
@build_fuzz_settings(8)
@given(data=st.data())
def test_imported_turn_is_readable(target, file, source, data):
    file.write_bytes(data.draw(transcript_files(source)).replace(ID_PLACEHOLDER.encode(), make_unique_text().encode()))
    for receipt in FileImporter(target.ana, [file]).import_files([file])["items"]:
        assert_readable(target.ana, receipt.execution_id)


def test_infinite_number_skips_only_its_record(file):
    file.write_bytes(encode_lines(TRANSCRIPTS["codex"]).replace(b'"exit_code": 0', b'"exit_code": 1e999'))
    turns, skipped = t.read_transcript(file)
    assert (len(turns), sum(skipped.values())) == (2, 1)


def test_overlong_subagent_name_is_reported_missing(file):
    file.write_bytes(encode_lines(TRANSCRIPTS["claude"]).replace(b"helper", b"x" * 300))
    turns, skipped = t.read_transcript(file)
    assert (len(turns), skipped) == (2, {"a subagent whose own file is missing": 1})


@build_fuzz_settings(100)
@given(exports)
def test_accepted_span_becomes_one_row(document):
    try:
        spans = list(convert_spans(decode_json_spans(parse_strict_json(json.dumps(document).encode())))[0])
    except WakelineError as error:
        assert error.code in ("invalid_json", "json_too_deep", "invalid_otlp")
        return
    redacted = [REDACTOR.redact_event(entry, POLICY) for _, entry in spans]
    stored = [
        StoredEvent(item.event, at=item.at, seq=seq, execution_id="cmd_1") for seq, item in enumerate(redacted, 1)
    ]
    rows, _ = build_rows(stored)
    outputs = [item.model_dump_json() for item in (*rows, *map(build_log_line, stored))]
    outputs += [extract_search_text(item.event) for item in stored]
    assert len(rows) == len(spans)
    assert PROVIDER_KEY.encode() not in msgspec.json.encode([outputs, stored, stored and compute_digest(stored)])


def send_spans(user, body, media_type, trace_id):
    response = user.http.post("/v1/traces?final=true", content=body, headers={"Content-Type": media_type})
    if response.status_code >= 400 and media_type != "application/json":
        message = Status.FromString(response.content).message
        assert response.status_code < 500 and re.match("[a-z_]+: .", message) and PROVIDER_KEY not in message
    elif check_accepted(response) and user.http.get(f"/executions/{trace_id}").status_code != 404:
        assert_readable(user, trace_id)


@build_fuzz_settings(20)
@given(document=exports)
def test_json_spans_are_readable(target, document):
    send_spans(
        target.ana, json.dumps(document).replace(ID_PLACEHOLDER, id := generate_trace_id()), "application/json", id
    )


@build_fuzz_settings(10)
@given(body=draw_splice(build_protobuf_request(make_spans(ATTRIBUTES)), st.binary(min_size=1, max_size=2)))
def test_protobuf_spans_are_readable(target, body):
    id = uuid.uuid4()
    send_spans(target.ana, body.replace(bytes.fromhex(ID_PLACEHOLDER), id.bytes), "application/x-protobuf", id.hex)
