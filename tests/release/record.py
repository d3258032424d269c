"""Records the stores, API responses and public names of release 0.1.0.

It imports the release's own code and test support, so run it in a checkout of that release (see README.md).
"""

import contextlib
import io
import json
import lzma
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
import zipfile
from pathlib import Path

import zstandard
from wakeline.privacy.sealing import Sealer, load_key

from cluster.services import Postgres, prepared
from tests.imports import transcripts
from tests.otlp import spans
from tests.support.model import ScriptedModel, call, calls, hold, say
from tests.support.model.script import SIGNATURE
from tests.support.server import Server, profile, table, wait_until

# Expiry times are stored with each record. This is the longest duration that the config accepts.
LIFETIME = "36500d"
# For each protocol, a model whose reasoning the release sends back within a turn.
MODELS = {
    "anthropic": "scripted",
    "google": "gemini-3-pro",
    "openai-responses": "gpt-6.1-sol",
    "openai-chat": "scripted",
}
ENCRYPTED_COLUMNS = {
    "sessions": ("id", ["title"]),
    "workflows": ("key", ["description", "definition"]),
    "results": ("command_id", ["error"]),
    "approvals": ("id", ["arguments", "decision"]),
}

BATCH = """\
name: invoices
description: Pays and labels each invoice.
inputs:
  invoices: {type: array}
nodes:
  open: {type: shell, run: echo open >> effects.log}
  each:
    type: loop
    needs: [open]
    for_each: "{{ inputs.invoices }}"
    on_error: continue
    nodes:
      pay: {type: shell, run: 'echo "pay $ID" >> effects.log', env: {ID: "{{ item }}"}}
      label: {type: agent, needs: [pay], profile: openai-chat, prompt: "Label invoice {{ item }}"}
      check:
        type: shell
        needs: [label]
        run: '[ "$ID" = a ] || [ -e "fixed-$ID" ] || { echo "no receipt" >&2; exit 3; }; echo "send $ID" >> effects.log'
        env: {ID: "{{ item }}"}
    output: "{{ nodes.label.text }}"
  close: {type: shell, needs: [each], run: test -e fixed-b && echo close >> effects.log}
outputs:
  labels: "{{ nodes.each.outputs }}"
"""
AWAITING_APPROVAL = f"""\
name: publish
nodes:
  build: {{type: shell, run: echo build >> effects.log; printf v1}}
  gate: {{type: approval, message: "Publish {{{{ nodes.build.stdout }}}}?", timeout: {LIFETIME}}}
  publish: {{type: shell, needs: [gate], run: echo publish >> effects.log}}
outputs:
  version: "{{{{ nodes.build.stdout }}}}"
"""
INTERRUPTED_COMMAND = """\
name: transfer
nodes:
  transfer: {type: shell, run: echo transfer >> effects.log; sleep 600}
"""


def build_config(model):
    return "".join(
        [
            *(profile(name, model, name, approval="never").replace("scripted", MODELS[name]) for name in MODELS),
            profile("supervised", model, approval="always", approval_timeout=LIFETIME),
            table("workspaces.default", keep_completed=LIFETIME, keep_failed=LIFETIME),
            table("archive", ttl=LIFETIME),
            table("otlp", quiet="100ms"),
        ]
    )


def wait_for_end(user, execution_id):
    return wait_until(lambda: (execution := user.execution(execution_id, wait=30)).terminal_evidence and execution)


def record_session(user, model):
    session = user.create_session("supervised", title="Café notes 語")
    write = call("write_file", {"path": "notes.txt", "content": "Parcel 42 is in Lyon. naïve 語\n"})
    model.on(
        "Write the notes", calls(write, text="Writing."), call("shell", {"command": "wc -l notes.txt"}), say("Done.")
    )
    user.send(session, "Write the notes. PASSWORD=Tr0ub4dor-77x", trace_id="first-turn")
    for _ in range(2):
        (request,) = user.open_approvals("first-turn")
        user.decide("first-turn", request.request_id, "approved", scope="session")
    assert user.wait("first-turn").status == "completed"
    model.on("Where is the parcel", call("shell", {"command": "cat notes.txt"}), say("It is in **Lyon**."))
    user.send(session, "Where is the parcel?", trace_id="second-turn")
    assert user.wait("second-turn").status == "completed"
    user.pin("second-turn")


def record_import(server):
    rows = transcripts.claude_turn("call", "Run the linter", ["2 warnings"], "The linter found 2 warnings.")
    transcripts.write(server.folder / "talk.jsonl", rows)
    server.cli("import", "talk.jsonl")


def record_otlp_trace(user):
    def encode_message(role, text):
        return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])

    trace_id = "0af7651916cd43dd8448eb211c80319c"
    messages = {
        "gen_ai.input.messages": encode_message("user", "What is the forecast?"),
        "gen_ai.output.messages": encode_message("assistant", "Rain in Lyon."),
    }
    usage = {"gen_ai.request.model": "scripted", "gen_ai.usage.input_tokens": 130, "gen_ai.usage.output_tokens": 12}
    tool = {"gen_ai.tool.name": "forecast", "gen_ai.tool.call.arguments": "{}", "gen_ai.tool.call.result": "rain"}
    spans.post(
        user,
        spans.span(trace_id, 2, 1, "execute_tool forecast", {"gen_ai.operation.name": "execute_tool", **tool}),
        spans.span(trace_id, 3, 1, "chat scripted", {"gen_ai.operation.name": "chat", **messages, **usage}),
        spans.span(trace_id, 1, None, "invoke_agent weather", {"gen_ai.operation.name": "invoke_agent", **messages}),
    )
    assert wait_for_end(user, trace_id).status == "completed"


def record_failed_batch(server, model):
    """Invoice a succeeds, b fails, and c fails and is then rerun successfully."""
    user = server.ana
    for invoice in "abc":
        append = call("shell", {"command": f"echo label {invoice} >> effects.log"})
        model.on(f"Label invoice {invoice}", append, say(f"label-{invoice}"))
    user.put_workflow(BATCH.replace("Pays and labels", "Pays"), workflow_id="invoices")
    user.put_workflow(BATCH, workflow_id="invoices")
    batch = user.run(workflow_id="invoices", inputs={"invoices": list("abc")}, trace_id="failed-batch")
    assert wait_for_end(user, batch.execution_id).status == "failed"
    (server.folder_of(batch.execution_id) / "work/fixed-c").touch()
    assert wait_for_end(user, user.rerun("failed-batch", "each", 2).execution_id).status == "completed"


def start_unfinished_work(server, user, model):
    user.run(AWAITING_APPROVAL, trace_id="workflow-awaiting-approval")
    user.open_approvals("workflow-awaiting-approval")

    transfer = user.run(INTERRUPTED_COMMAND, trace_id="interrupted-command")
    wait_until((server.folder_of(transfer.execution_id) / "work/effects.log").exists)

    charge = call("shell", {"command": "echo charge >> effects.log; echo receipt-7"})
    model.on("Charge after approval", charge)
    user.send(user.create_session("supervised"), "Charge after approval", trace_id="turn-awaiting-approval")
    user.open_approvals("turn-awaiting-approval")

    for protocol in MODELS:
        prompt = f"Charge the card over {protocol}"
        model.on(prompt, calls(charge, text="Charging.", thought="Charge once."), hold(threading.Event(), say("")))
        user.send(user.create_session(protocol), prompt, trace_id=f"interrupted-{protocol}")
        request = model.wait_for(lambda request, prompt=prompt: request.prompt == prompt and request.step == 1)
        assert ("Charge once." if protocol == "openai-chat" else SIGNATURE) in request.text


def list_paths(user):
    """Returns the GET requests that read the records of `user`, all of which have finished."""
    paths = ["/executions", "/executions?q=Lyon", "/executions?q=linter", "/executions?q=receipt", "/workflows"]
    paths += ["/v1/agent/sessions", "/workflows/invoices", "/workflows/invoices?version=1"]
    paths += ["/usage?by=profile&since=2000-01-01", "/executions/failed-batch/containers/each/iterations"]
    for session in user.sessions().items:
        paths += [f"/v1/agent/sessions/{session.session_id}{suffix}" for suffix in ("", "/messages")]
    for execution in user.executions().items:
        trace_id = execution.trace_id
        paths += [f"/executions/{trace_id}{suffix}" for suffix in ("", "/trace", "/logs", "/export", "/diff")]
        paths += [f"/v1/agent/chat/{view}/{trace_id}" for view in ("result", "inspect")]
        if execution.kind == "workflow":
            paths.append(f"/executions/{trace_id}/submission")
    return paths


def record_responses(server):
    archive_refs = [ref for (ref,) in server.sql("SELECT ref FROM archives ORDER BY ref")]
    archives = [f"/executions/archives/{ref}?mode={mode}" for ref in archive_refs for mode in ("summary", "detail")]
    return {path: server.ana.http.get(path).raise_for_status().json() for path in [*list_paths(server.ana), *archives]}


def decrypt_values(server):
    sealer = Sealer(load_key(server.data_dir, create=False))
    for name in ("contents", "checkpoints"):
        for command_id, key, data in server.sql(f"SELECT command_id, name, data FROM {name}"):
            yield sealer.open(data, f"{name}:{command_id}:{key}")
    for name, (primary_key, columns) in ENCRYPTED_COLUMNS.items():
        for column in columns:
            for key, data in server.sql(f"SELECT {primary_key}, {column} FROM {name} WHERE {column} IS NOT NULL"):
                yield sealer.open(data, f"{name}.{column}:{key}")


def expand_file(data):
    """Yields `data`, and whatever it contains in compressed form."""
    yield data
    if data.startswith(zstandard.FRAME_HEADER):
        yield zstandard.decompress(data)
    elif data.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(data)) as bundle:
            for name in bundle.namelist():
                yield from expand_file(bundle.read(name))


def check_no_local_paths(server, directory):
    files = [part for path in directory.rglob("*") if path.is_file() for part in expand_file(path.read_bytes())]
    events = [part for (body,) in server.sql("SELECT body FROM events") for part in expand_file(body)]
    content = b"\0".join([*files, *events, *decrypt_values(server)])
    for local in (tempfile.gettempdir(), Path.cwd(), Path(__file__).parent, sys.base_prefix, Path.home()):
        assert f"{local}/".encode() not in content, f"The recorded data contains the local path {local}."


def dump_postgres(url):
    """Returns plain SQL, without the psql commands and session settings that depend on the server's version."""
    dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", "--no-privileges", url], text=True)
    lines = dump.splitlines(keepends=True)
    return "".join(line for line in lines if not line.startswith(("\\", "--", "SET ", "SELECT pg_catalog.set_config")))


def write_tar(directory, target):
    def clear_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(target, "w:xz") as tar:
        for path in sorted(directory.iterdir()):
            tar.add(path, path.name, filter=clear_owner)


def record_store(output_directory, name, store_url=None):
    with tempfile.TemporaryDirectory() as temporary, ScriptedModel() as model:
        (staging := Path(temporary) / "staging").mkdir()
        config = build_config(model)
        with contextlib.closing(Server(Path(temporary), config, store_url=store_url)) as server:
            server.start()
            record_session(server.ana, model)
            record_import(server)
            record_otlp_trace(server.ana)
            record_failed_batch(server, model)
            responses = record_responses(server)
            # Unfinished work has its own owner, so that resuming it changes none of `responses`.
            start_unfinished_work(server, ben := server.user("ben"), model)
            if store_url is None:
                server.cli("backup", staging / "backup.zip", *server.place)
                write_public_names(server, output_directory)
            keys = {user.name: user.key for user in (server.admin, server.ana, ben)}

        # The server was killed, so this copy includes SQLite's write-ahead log.
        shutil.copytree(server.data_dir, staging / "data")
        if store_url:
            (staging / "database.sql").write_text(dump_postgres(store_url))
        (staging / "wakeline.toml").write_text(config.replace(model.base_url("anthropic"), "$MODEL_ORIGIN"))
        (staging / "keys.json").write_text(json.dumps(keys, indent=1))
        (staging / "responses.json").write_text(json.dumps(responses, indent=1, ensure_ascii=False))
        check_no_local_paths(server, staging)
        write_tar(staging, output_directory / f"{name}.tar.xz")


def write_public_names(server, output_directory):
    # A sibling of this script, since `tests` is the release's package here.
    from public_names import describe_interfaces

    interfaces = json.dumps(describe_interfaces(server.admin.http), indent=1)
    (output_directory / "interfaces.json.xz").write_bytes(lzma.compress(interfaces.encode()))


def main():
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(exist_ok=True)
    os.environ.pop("WAKELINE_SECRET_KEY", None)
    record_store(output_directory, "sqlite")
    with prepared(Postgres) as postgres:
        record_store(output_directory, "postgres", postgres.start().new_database())


if __name__ == "__main__":
    main()
