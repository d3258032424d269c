"""Unusual data, secrets and very large outputs."""

import json
import re
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from tests.support.model import call, calls, fail, say
from tests.support.secrets import PLANTED_SECRETS
from tests.support.server import PROVIDER_KEY, format_profile, format_table, make_unique_text, wait_until


def parse_strict_json(response):
    assert response.status_code == 200, response.text
    return json.loads(response.content.decode(), parse_constant=pytest.fail)


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_unusual_data_is_stored_with_utc_times(serve, model, request, database):
    store_url = request.getfixturevalue("postgres").create_database() if database == "postgres" else None
    ana = serve(format_profile("test", model), store_url=store_url, env={"TZ": "Asia/Shanghai"}).ana
    prompt, before = make_unique_text() + " \0 \U0001f600", datetime.now(UTC) - timedelta(milliseconds=1)
    unusual_calls = calls(
        call("shell", {"command": r"""printf 'a\0b \xff {"x": NaN}'; touch $'bad\xff'"""}),
        call("read_file", '{"path": NaN}'),
        call("read_file", '{"path": 1e999}'),
        call("read_file", r'{"path": "\ud800"}'),
        call("read_file", {"path": "a\0b", "n": 10**40}),
        call("no\0tool", id="no\0id"),
    )
    model.on(prompt, unusual_calls, call("list_files"), say("NUL \0 and NaN"))
    session = ana.create_session("test", title="a\0title")
    result = ana.run_turn(prompt, session)

    assert result.reply.content == "NUL \0 and NaN", result.error
    assert next(ana.messages(session.session_id)).content == prompt
    rows = parse_strict_json(ana.http.get(f"/executions/{result.trace_id}/trace"))["rows"]
    assert [row["status"] for row in rows if row["kind"] == "tool"] == ["success", *["failure"] * 5, "success"]
    for path in ("", f"/{result.trace_id}/logs", f"/archives/{result.archive_ref}?mode=detail"):
        assert parse_strict_json(ana.http.get(f"/executions{path}"))
    for path in ("/executions/a%00b", "/v1/agent/sessions/a%00b", "/api/v1/runs/a%00b", "/executions?sessionId=%00"):
        assert ana.http.get(path).status_code in (404, 422)

    finished = result.terminal_evidence.finished_at
    assert before <= finished <= datetime.now(UTC)
    assert result.retention.trace_expires_at == finished + timedelta(days=30)
    in_new_york = before.astimezone(ZoneInfo("America/New_York")).isoformat()
    for timestamp in (in_new_york, before.replace(tzinfo=None).isoformat()):
        pages = [parse_strict_json(ana.http.get("/executions", params={end: timestamp})) for end in ("since", "until")]
        assert [len(page["items"]) for page in pages] == [1, 0]


def find_write_request(user, trace_id):
    return next((request for request in user.wait_for_approvals(trace_id) if request.tool == "write_file"), None)


def test_stored_bytes_contain_no_secret(serve, model, tmp_path):
    server = serve(format_profile("test", model), format_table("workspaces.default", path=tmp_path, members=["ana"]))
    ana, turns = server.ana, {}
    planted = [(item.text, item.secret) for item in PLANTED_SECRETS] + [
        (PROVIDER_KEY, PROVIDER_KEY),
        (ana.key, ana.key),
    ]
    for number, (text, _) in enumerate(planted):
        (tmp_path / str(number)).write_text(text)
        read, write = call("read_file", {"path": str(number)}), call("write_file", {"path": "copy", "content": text})
        last_step = fail(400, text) if number % 2 else say(text, chunk=3)
        model.on(prompt := make_unique_text(), calls(read, write, text=text), last_step)
        turns[ana.start(f"{prompt}\n{text}", title=text[:1000])] = text

    for trace_id, text in turns.items():
        request = ana.wait_for_approvals(trace_id)[0]
        if request.tool == "read_file":
            # A file that holds a private key is read only with approval.
            ana.decide(trace_id, request.request_id, "approved")
            request = wait_until(partial(find_write_request, ana, trace_id))
        assert request.arguments["content"] == text
        ana.decide(trace_id, request.request_id, "rejected", reason=text)
    served = []
    for trace_id, text in turns.items():
        result = ana.wait(trace_id)
        assert result.error or result.reply.content == text
        served += [ana.trace(trace_id).model_dump_json(), ana.export(trace_id), str(result.error)]
    served += [ana.sessions(limit=1000).model_dump_json(), ana.executions(limit=1000).model_dump_json()]

    everything = server.read_stored_bytes() + "".join(served).encode()
    assert [text for text, secret in planted if secret.encode() in everything] == []


def test_similar_field_names_are_not_masked(ana, model):
    model.on(
        prompt := make_unique_text(), call("count", {"input_tokens": 12, "access_token": "hunter2hunter2"}), say("done")
    )
    [row] = ana.get_tool_rows(ana.run_turn(prompt).trace_id)
    assert json.loads(row.input) == {"input_tokens": 12, "access_token": "[REDACTED]"}


def test_strict_policy_stores_no_payload(server, ana, model):
    word = make_unique_text("private")
    model.on(word, call("shell", {"command": f"echo {word}"}), lambda request: say(request.results[0]))
    assert ana.run_turn(word, "strict").reply.content == f"{word}\n"
    assert word.encode() not in server.read_stored_bytes()


@pytest.mark.standalone
def test_gigabyte_output_uses_bounded_memory(serve, model):
    server = serve(format_profile("test", model))
    model.on(
        prompt := make_unique_text(), call("shell", {"command": "yes | head -c 1000000000; echo tail"}), say("done")
    )
    events = server.ana.events(server.ana.run_turn(prompt))
    [output] = [event.payload["result"] for event in events if event.type == "tool.finished"]
    assert (output["size"], output["cut"], output["value"][-5:]) == (1_000_000_005, True, "tail\n")
    peak_kb = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]
    assert int(peak_kb) * 1024 < 300_000_000


def test_demo_workspace_hides_enclosing_data_dir(ana):
    trace_id = ana.start("run ls . ..", "demo")
    ana.decide(trace_id, ana.wait_for_approvals(trace_id)[0].request_id, "approved")
    listing = ana.wait(trace_id).reply.content
    assert "tickets.csv" in listing and "wakeline.db" not in listing
