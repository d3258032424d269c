import pytest

from tests.support.mcp import SAMPLE_COMMAND, SAMPLE_READ_PATHS
from tests.tools.conftest import harness  # noqa: F401
from tests.workflows.support import get_failure
from wakeline.core.errors import ExecutionBlocked
from wakeline.core.limits import MAX_NODE_OUTPUT_BYTES
from wakeline.workflows.nodes.tool import find_tool

# ruff: noqa: F811


def test_tool_returns_complete_result(harness):
    harness.configure_mcp(sample={"command": SAMPLE_COMMAND})
    with pytest.raises(ExecutionBlocked, match="may not call"):
        harness.run(find_tool(harness.toolkit, harness.workspace, "sample", "repeat"))
    harness.configure_workspace(read_paths=SAMPLE_READ_PATHS, mcp=["sample"])
    assert "did you mean repeat" in get_failure(
        harness, find_tool(harness.toolkit, harness.workspace, "sample", "repaet")
    )
    tool = harness.run(find_tool(harness.toolkit, harness.workspace, "sample", "repeat"))
    assert tool.effect == "read"
    assert harness.run(tool.call({"text": "ab", "times": 200_000})) == {"result": "ab" * 200_000}
    assert get_failure(harness, tool.call({})).startswith("tool_failed")
    assert get_failure(harness, tool.call({"text": "a", "times": MAX_NODE_OUTPUT_BYTES + 1})).startswith(
        "output_too_large"
    )
