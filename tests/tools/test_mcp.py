import re
import shutil

import pytest

from cluster.process import reserve_port
from tests.support.mcp import (
    FILESYSTEM_COMMAND,
    NODE_MODULES,
    SAMPLE_COMMAND,
    SAMPLE_KEY,
    SAMPLE_READ_PATHS,
    run_http_server,
)
from tests.tools.conftest import wait_until_async
from wakeline.core.errors import ExecutionBlocked
from wakeline.tools.mcp import connection
from wakeline.tools.toolkit import choose_tool_name


@pytest.fixture
def sample_server(harness):
    harness.configure_workspace(read_paths=SAMPLE_READ_PATHS)
    harness.configure_mcp(sample={"command": SAMPLE_COMMAND, "pass_env": ["PASSED"]})


def get_start_error(harness):
    with pytest.raises(ExecutionBlocked) as raised:
        harness.load_tools()
    assert raised.value.code == "mcp_unavailable"
    return raised.value.message


def test_filesystem_server_works_in_sandbox(harness):
    harness.configure_mcp(files={"command": FILESYSTEM_COMMAND})
    tools = harness.load_tools()
    processes = harness.list_processes()
    effects = [tools[name].effect for name in ("write_file", "files_write_file", "read_text_file")]
    assert effects == ["write", "external", "read"]
    harness.get_output("files_write_file", path="a.txt", content="by MCP")
    assert (
        harness.get_output("read_file", path="a.txt") == harness.get_output("read_text_file", path="a.txt") == "by MCP"
    )
    assert "ENOENT" in harness.get_error("read_text_file", path="var/lib/data/key")
    assert "surrogate" in harness.get_error("read_text_file", path="\ud800")
    assert harness.list_processes() == processes != []

    harness.run(harness.toolkit.release_workspace(harness.root))
    assert harness.list_processes() == []
    assert harness.run(tools["read_text_file"].run({"path": "a.txt"})).content == "by MCP"


def test_replaced_config_stays_hidden(harness):
    harness.configure_mcp(files={"command": FILESYSTEM_COMMAND})
    read = harness.load_tools()["read_text_file"]
    (temp_file := harness.root / "draft").write_text("hidden too")
    temp_file.replace(harness.config_file)
    assert "hidden" not in harness.run(read.run({"path": "wakeline.toml"})).content


def test_npx_finds_workspace_package_or_reports_absence(harness):
    harness.configure_mcp(files={"command": ["npx", "@modelcontextprotocol/server-filesystem", "."]})
    assert "install it first" in get_start_error(harness)
    shutil.copytree(NODE_MODULES, harness.root / "node_modules", symlinks=True)
    assert str(harness.root) in harness.get_output("list_allowed_directories")


def test_npx_finds_global_package(harness, outside_directory, monkeypatch):
    shutil.copytree(NODE_MODULES, outside_directory / "lib" / "node_modules", symlinks=True)
    monkeypatch.setenv("PATH", str(outside_directory / "bin"), prepend=":")
    harness.configure_mcp(files={"command": ["npx", "-y", "@modelcontextprotocol/server-filesystem", "."]})
    assert str(harness.root) in harness.get_output("list_allowed_directories")


def test_start_failure_quotes_stderr_and_gives_fix(harness, outside_directory):
    harness.configure_mcp(broken={"command": ["sh", str(outside_directory / "note")]})
    message = get_start_error(harness)
    assert "exited with code" in message
    assert "No such file" in message
    assert "read_paths" in message


def test_unresponsive_server_is_stopped(harness, monkeypatch):
    monkeypatch.setattr(connection, "START_TIMEOUT_SECONDS", 0.3)
    harness.configure_mcp(mute={"command": ["sleep", "600"]})
    assert "did not respond" in get_start_error(harness)
    assert harness.list_processes() == []


def test_idle_server_is_stopped(harness, monkeypatch):
    monkeypatch.setattr(connection, "IDLE_TIMEOUT_SECONDS", 0.05)
    harness.configure_mcp(files={"command": FILESYSTEM_COMMAND})
    assert "read_text_file" in harness.load_tools()
    harness.run(wait_until_async(lambda: not harness.list_processes()))


def test_results_are_bounded_and_environment_is_minimal(harness, sample_server, monkeypatch):
    monkeypatch.setenv("PASSED", "yes")
    monkeypatch.setenv("PROVIDER_KEY", "dummy")
    assert [harness.get_output("env_get", name=name) for name in ("PASSED", "PROVIDER_KEY")] == ["yes", "unset"]
    assert harness.get_output("picture") == "[image/png content, not shown]"
    assert harness.get_output("repeat", text="ab", times=1_000_000).size == 2_000_000
    assert "text" in harness.get_error("repeat")
    assert "16 MiB" in harness.get_error("repeat", text="ab", times=9_000_000)


def test_call_with_possible_effect_is_not_retried(harness, sample_server):
    assert "outcome of the call is unknown" in harness.get_error("append_and_die")
    assert harness.get_output("repeat", text="back") == "back"
    assert (harness.root / "lines").read_text() == "line\n"


def test_cancel_stops_server(harness, sample_server):
    processes = harness.cancel_once_started("hang")
    assert processes
    assert not any(process.is_running() for process in processes)


def test_http_authentication_and_reconnection(harness, monkeypatch):
    monkeypatch.delenv("SAMPLE_KEY", raising=False)
    with run_http_server(harness.root, port := reserve_port()) as url:
        harness.configure_mcp(remote={"url": url, "api_key_env": "SAMPLE_KEY"})
        assert "SAMPLE_KEY is not set" in get_start_error(harness)
        monkeypatch.setenv("SAMPLE_KEY", "wrong")
        assert "HTTP 401" in get_start_error(harness)
        monkeypatch.setenv("SAMPLE_KEY", SAMPLE_KEY)
        assert harness.get_output("repeat", text="a", times=2) == "aa"
        assert "outcome of the call is unknown" in harness.get_error("append_and_die")
    assert "[mcp.remote]" in get_start_error(harness)
    with run_http_server(harness.root, port):
        assert harness.get_output("repeat", text="back") == "back"
    assert (harness.root / "lines").read_text() == "line\n"


def test_tool_names_are_valid_and_unique():
    used_names = {"shell"}
    for tool in ("shell", "shell", "shell", "a.b", "a/b", "9", "工具", "", "x" * 100, "x" * 101):
        name = choose_tool_name("my server", tool, used_names)
        assert re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name)
        assert name not in used_names
        used_names.add(name)
    assert {"my_server_shell", "a_b", "my_server_a_b"} <= used_names
