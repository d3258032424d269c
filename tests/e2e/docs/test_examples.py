"""Runs the fenced blocks of the docs as a reader would. tests/e2e/web runs the nginx block."""

import asyncio
import contextlib
import json
import re
import shutil
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client
from websockets.sync.client import connect

from cluster.nodes import merge_config_tables
from cluster.process import reserve_port
from tests.e2e.docs.pages import PAGES, list_blocks
from tests.ingest.transcripts import transcripts
from tests.support.server import Server, format_profile, format_table, make_unique_text
from tests.support.terminal import CTRL_D, PROMPT, run_in_terminal
from wakeline.config import load_config
from wakeline.core.urls import DEFAULT_URL

BIN_DIRECTORY = Path(sys.executable).parent
SYSTEM_PROGRAMS = ("bwrap", "cat", "curl", "git", "grep", "mkdir", "sed", "sleep")
DEMO_ANSWER = "These tickets are urgent"
TUTORIAL = "docs/tutorial.md"
IMPORT_PAGE = "docs/guides/import.md"
STREAMING_PAGE = "docs/reference/streaming.md"
MCP_PAGE = "docs/reference/mcp-server.md"
# test_extensions.py runs the other Python blocks.
CLIENT_EXAMPLES = [
    block for block in list_blocks("python") if block.is_runnable and "extending.md" not in block.section
]
SCENARIOS = {}


def collect_scripts():
    """Maps each section to its runnable shell blocks, joined. The whole tutorial is one script."""
    scripts = {}
    for block in list_blocks("sh"):
        if block.is_runnable:
            section = TUTORIAL if block.section.startswith(TUTORIAL) else block.section
            scripts[section] = scripts.get(section, "") + block.text
    return scripts


SCRIPTS = collect_scripts()


@pytest.fixture(scope="module")
def demo(model, tmp_path_factory):
    config = format_profile("gpt", model) + format_table("workspaces.default", approval="never")
    with contextlib.closing(Server(tmp_path_factory.mktemp("demo"), config, arguments=["--demo"])) as server:
        yield server.start()


@dataclass
class ScriptRunner:
    """Runs the script of one section in a terminal, with its own home directory."""

    script: str
    home: Path
    env: dict

    def run(self, *, setup="", teardown="", dialog=(), **placeholders):
        """Asserts that the script succeeds, and returns the terminal's output.

        `dialog` has pairs of expected output and the input to type then. A line that ends in `# exits N` must exit
        with N.
        """
        script = self.script
        for name, value in placeholders.items():
            script = re.sub(rf"\b{name}\b", value, script)
        script = re.sub(r" (/(?:srv|mnt|var)/)", r" ~\1", script)
        script = re.sub(r"(?m)^(.*?) +# exits (\d).*", r"if \1; then false; else [ $? = \2 ]; fi", script)
        preamble = f"set -eo pipefail; trap 'echo script exit code $?.' EXIT; PATH={self._link_programs()}"
        command = ["bash", "-c", f"{preamble}\n{setup}\n{script}{teardown}"]
        output = ""
        with run_in_terminal(command, self.env, self.home) as terminal:
            for expected, typed in dialog:
                output += terminal.expect(expected)
                terminal.type(typed)
            output += terminal.expect("script exit code ")
            assert terminal.expect(".") == "0", output
        return output

    def clear_server_env(self):
        self.env = {"PATH": self.env["PATH"], "HOME": str(self.home)}

    def _link_programs(self):
        """Returns the only directory on the PATH, so that a block that installs something fails unless it is marked."""
        (directory := self.home / "bin").mkdir()
        for program in (BIN_DIRECTORY / "wakeline", *map(shutil.which, SYSTEM_PROGRAMS)):
            (directory / Path(program).name).symlink_to(program)
        (directory / "python3").symlink_to(Path(sys.executable).resolve())
        return directory


def define_cli_wrapper(init_options=""):
    """Returns a shell function that moves the script's own server to a free port, and waits for it before each call."""
    port = reserve_port()
    return f"""wakeline() {{ case $1 in
        init) command wakeline "$@" {init_options};;
        serve) exec wakeline "$@" --port {port};;
        *) export WAKELINE_URL=http://127.0.0.1:{port}
           until curl -sf $WAKELINE_URL/healthz > /dev/null; do sleep 0.1; done; command wakeline "$@";;
    esac; }}"""


def register_scenario(section):
    """Registers the function that prepares, runs and checks a section's script. Other scripts only have to succeed."""
    return lambda function: SCENARIOS.setdefault(section, function)


@register_scenario("README.md#quick-start")
def check_quick_start(runner, user, get_fixture):
    (runner.home / ".venv").symlink_to(BIN_DIRECTORY.parent)
    message = re.search(r"# type: (.*), and approve it", runner.script)[1]
    output = runner.run(dialog=[(PROMPT, f"{message}\n"), ("Run it?", "y\n"), (PROMPT, CTRL_D)])
    assert DEMO_ANSWER in output and "9 tickets.csv" in output
    assert DEMO_ANSWER in user.result("first").reply.content


@register_scenario("README.md#use-your-own-model-and-repository")
def check_own_model(runner, user, get_fixture):
    (runner.home / "my-repo").mkdir()
    runner.clear_server_env()
    setup = define_cli_wrapper(f"--base-url {get_fixture('model').base_url('anthropic')}")
    assert "echo: hello" in runner.run(setup=setup, dialog=[(PROMPT, "hello\n"), (PROMPT, CTRL_D)])


@register_scenario(TUTORIAL)
def check_tutorial(runner, user, get_fixture):
    runner.clear_server_env()
    output = runner.run(setup=define_cli_wrapper(), dialog=[("Run it?", "y\n")])
    [patch] = list_blocks("text", page_name=TUTORIAL)
    assert [line for line in patch.text.splitlines() if line not in output] == []
    assert "order-2.txt has no total" in output
    assert re.findall(r'"sum": (\d+)', output)[-2:] == ["65", "100"]


@register_scenario("docs/reference/http-api.md#http-api")
def check_curl(runner, user, get_fixture):
    assert DEMO_ANSWER in runner.run()


@register_scenario("docs/guides/archives.md#read-an-archive")
def check_archive(runner, user, get_fixture):
    assert "echo: hello" in runner.run(REF=user.run_turn("hello", "gpt").archive_ref)


@register_scenario("docs/guides/fix-failures.md#fix-a-failed-batch")
def check_batch(runner, user, get_fixture):
    assert "overload" in runner.run()
    assert user.execution("batch-1").outputs["failed"] == [4, 7]
    retry_outputs = user.execution(user.executions().items[0].execution_id).outputs
    assert (len(retry_outputs["routed"]), retry_outputs["failed"]) == (12, [])


@register_scenario(f"{IMPORT_PAGE}#import-transcripts")
def check_import(runner, user, get_fixture):
    codex_records = [
        transcripts.make_session_meta(str(uuid.uuid4())),
        *transcripts.make_codex_turn("one", "To Codex", [], "Yes."),
    ]
    claude_records = transcripts.make_claude_turn("one", "To Claude", [], "Yes.")
    transcripts.write_records(runner.home / ".codex/sessions/rollout.jsonl", codex_records)
    transcripts.write_records(runner.home / ".claude/projects/a.jsonl", claude_records)
    (runner.home / "trajectory.json").write_text(user.export(user.run_turn("hello", "gpt").trace_id, format="atif"))
    runner.run()
    assert [execution.kind for execution in user.executions().items].count("import") == 3


@register_scenario("docs/guides/operations.md#move-to-postgresql-and-s3")
def check_move(runner, user, get_fixture):
    user.run_turn("hello", "gpt")
    (runner.home / "var/lib").mkdir(parents=True)
    (runner.home / "var/lib/wakeline").symlink_to(get_fixture("demo").data_dir)
    (runner.home / "old.toml").touch()
    tables = {
        "store": {"url": get_fixture("postgres").create_database()},
        "archive": get_fixture("s3").get_archive_settings(make_unique_text()),
    }
    (runner.home / "new.toml").write_text(merge_config_tables("", tables))
    runner.env |= get_fixture("s3").credentials_env
    runner.run()
    assert not (runner.home / "mnt/wakeline/wakeline.db").exists()


@register_scenario("docs/guides/send-traces.md#every-sender")
def check_otlp_exporter(runner, user, get_fixture):
    (runner.home / "agent.py").write_text(
        "from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter\n"
        "from opentelemetry.sdk.trace import TracerProvider, export\n"
        "provider = TracerProvider()\n"
        "provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter()))\n"
        "provider.get_tracer('agent').start_span('work').end()\n"
    )
    runner.run(teardown=f'[ "$OTEL_EXPORTER_OTLP_ENDPOINT" = {user.url} ]; {sys.executable} agent.py')
    assert [execution.kind for execution in user.executions().items] == ["otlp"]


@register_scenario("docs/guides/search.md#search-executions")
def check_search(runner, user, get_fixture):
    assert user.run_turn("Pay INV-4411", "gpt").trace_id in runner.run()


@register_scenario("docs/guides/team.md#erase-a-user")
def check_erasure(runner, user, get_fixture):
    runner.run(dialog=[("[y/N]", "y\n")], NAME=user.name)
    assert user.http.get("/v1/me").status_code == 401


@pytest.mark.parametrize("section", SCRIPTS | SCENARIOS)
def test_shell_example_succeeds(section, demo, tmp_path, request):
    assert section in SCRIPTS, f"{section} has a scenario but no runnable shell block"
    user = demo.get_user(make_unique_text("reader"))
    env = demo.get_cli_env(user) | {"HOME": str(tmp_path), "WAKELINE_DATA_DIR": str(demo.data_dir)}
    runner = ScriptRunner(SCRIPTS[section], tmp_path, env)
    if section in SCENARIOS:
        SCENARIOS[section](runner, user, request.getfixturevalue)
    else:
        runner.run()


@pytest.mark.parametrize("block", CLIENT_EXAMPLES, ids=str)
def test_python_example_prints_demo_answer(block, demo):
    process = subprocess.run(
        [sys.executable, "-c", block.text], env=demo.get_cli_env(), capture_output=True, text=True, check=False
    )
    assert process.returncode == 0 and DEMO_ANSWER in process.stdout, process.stdout + process.stderr


@pytest.mark.parametrize("block", list_blocks("toml"), ids=str)
def test_config_example_loads(block, tmp_path):
    (config_file := tmp_path / "wakeline.toml").write_text(block.text)
    assert load_config(config_file).model_fields_set


def test_workflow_example_runs(demo):
    [block] = list_blocks("yaml")
    execution_id = demo.ana.run(block.text, inputs={"files": ["/dev/null"]}).execution_id
    [request] = demo.ana.wait_for_approvals(execution_id)
    demo.ana.decide(execution_id, request.request_id, "approved")
    [label] = demo.ana.execution(execution_id, wait=30).outputs["labels"]
    assert label.startswith("echo: Classify:")


def test_import_example_is_accepted(demo):
    [block] = list_blocks("json", page_name=IMPORT_PAGE)
    [receipt] = demo.ana.import_turns(block.text.encode())
    assert demo.ana.result(receipt.trace_id).reply.content == "Yes."


def test_websocket_examples_are_accepted(demo):
    [block] = list_blocks("json", page_name=STREAMING_PAGE)
    session = demo.ana.create_session("gpt")
    turn = demo.ana.run_turn("hello", session)
    text = block.text.replace("cmd_…", turn.execution_id).replace("ses_…", session.session_id)
    url = f"{demo.url.replace('http', 'ws', 1)}/ws/executions"
    with connect(url, additional_headers={"Authorization": f"Bearer {demo.ana.key}"}) as socket:
        messages = text.replace("run_…", turn.agent_run.run_id).splitlines()
        # Messages are handled in order, so the first error must be for this last, invalid one.
        for message in [*messages, messages[0].replace(turn.execution_id, "absent")]:
            socket.send(message)
        while (frame := json.loads(socket.recv(30)))["type"] != "ERROR":
            assert frame["executionId"] == turn.execution_id
    assert frame["error"]["code"] == "execution_not_found"


@pytest.mark.parametrize("block", list_blocks("json", page_name=MCP_PAGE), ids=str)
def test_mcp_example_connects(block, demo):
    text = block.text.replace(DEFAULT_URL, demo.url).replace("YOUR_KEY", demo.ana.key)
    settings = json.loads(text)["mcpServers"]["wakeline"]

    async def list_tool_names():
        async with httpx2.AsyncClient(headers=settings.get("headers")) as http:
            if "url" in settings:
                transport = streamable_http_client(settings["url"], http_client=http)
            else:
                transport = mcp.StdioServerParameters(
                    **settings | {"command": str(BIN_DIRECTORY / settings["command"])}
                )
            async with mcp.Client(transport) as client:
                return [tool.name for tool in (await client.list_tools()).tools]

    assert set(asyncio.run(list_tool_names())) <= set(PAGES[MCP_PAGE].code_spans)


def test_every_runnable_block_is_tested():
    tested_languages = {"sh", "python", "toml", "yaml", "nginx", "text"}
    other_blocks = {
        (page.name, block.language)
        for page in PAGES.values()
        for block in page.blocks
        if block.is_runnable and block.language not in tested_languages
    }
    assert other_blocks == {(page_name, "json") for page_name in (IMPORT_PAGE, STREAMING_PAGE, MCP_PAGE)}
