import asyncio
import dataclasses

import psutil
import pytest
import uvloop

from wakeline.config import Config, Workspace
from wakeline.tools.base import ExecutionWorkspace
from wakeline.tools.toolkit import Toolkit


class ToolHarness:
    """A workspace that contains the server's data dir and config, and a toolkit that runs on uvloop like the server."""

    def __init__(self, root, run):
        self.root = root
        self.run = run
        self.data_dir = root / "var" / "lib" / "data"
        self.config_file = root / "wakeline.toml"
        self.data_dir.mkdir(parents=True)
        (self.data_dir / "key").write_text("hidden key")
        self.config_file.write_text("hidden config")
        self.workspace = ExecutionWorkspace(root, Workspace(path=root), (self.config_file, self.data_dir), {})
        self.configure_mcp()

    def configure_workspace(self, **settings):
        config = Workspace(**{"path": self.root, **settings})
        self.workspace = dataclasses.replace(self.workspace, config=config)

    def use_private_root(self, **settings):
        self.root = self.data_dir / "sessions" / "one"
        self.workspace = dataclasses.replace(self.workspace, root=self.root, config=Workspace(**settings))

    def configure_mcp(self, **servers):
        self.mcp_servers = list(servers)
        self.toolkit = Toolkit(Config(mcp=servers))

    def load_tools(self):
        builtin_tools = {tool.spec.name: tool for tool in self.toolkit.create_builtin_tools(self.workspace)}
        mcp_tools = self.run(self.toolkit.load_mcp_tools(self.workspace, self.mcp_servers, builtin_tools))
        return builtin_tools | {tool.spec.name: tool for tool in mcp_tools}

    def call_tool(self, tool, /, **arguments):
        return self.run(self.load_tools()[tool].run(arguments))

    def get_output(self, tool, /, **arguments):
        result = self.call_tool(tool, **arguments)
        assert not result.failed, result.content
        return result.content

    def get_error(self, tool, /, **arguments):
        result = self.call_tool(tool, **arguments)
        assert result.failed, result.content
        return result.content

    def cancel_once_started(self, tool, /, **arguments):
        """Cancels a call once it has created the file `started`. Returns the processes that were running then."""

        async def cancel(call):
            task = asyncio.create_task(call)
            await wait_until_async((self.root / "started").exists)
            processes = self.list_processes()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            return processes

        return self.run(cancel(self.load_tools()[tool].run(arguments)))

    def list_processes(self):
        """Returns every process whose working directory is the workspace, whatever its parent is."""
        return [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(self.root)]


async def wait_until_async(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture
def harness(tmp_path):
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        harness = ToolHarness(tmp_path / "project", runner.run)
        yield harness
        runner.run(harness.toolkit.close())


@pytest.fixture(params=["auto", "none"])
def sandbox_mode(request, harness):
    harness.configure_workspace(sandbox=request.param)
    return request.param


@pytest.fixture
def outside_directory(tmp_path):
    (directory := tmp_path / "outside").mkdir()
    (directory / "note").write_text("outside text")
    return directory
