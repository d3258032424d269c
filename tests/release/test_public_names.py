"""No public name of release 0.1.0 disappears."""

import json
import lzma
from pathlib import Path

import pytest

from tests.release.public_names import describe_interfaces, list_names

RELEASED = json.loads(lzma.decompress((Path(__file__).parent / "0.1.0/interfaces.json.xz").read_bytes()))

# Names that were removed on purpose, by interface. Each needs an upgrade step in CHANGELOG.md.
REMOVED_NAMES = {}


@pytest.fixture(scope="module")
def interfaces(server):
    return describe_interfaces(server.admin.http)


@pytest.mark.parametrize("interface", RELEASED)
def test_released_names_still_exist(interfaces, interface):
    missing = list_names(interface, RELEASED[interface]) - list_names(interface, interfaces[interface])
    assert sorted(missing) == sorted(REMOVED_NAMES.get(interface, ()))


@pytest.mark.parametrize(
    ("interface", "name"),
    [
        ("openapi", "GET /executions ?status=paused"),
        ("openapi", "POST /executions/{id}/retry request.confirmUnknown"),
        ("openapi", "GET /executions/{id}/trace 200.rows[].kind=tool"),
        ("openapi", "WebSocket ClientMessage.afterSeq"),
        ("workflow", "workflow.nodes.*.on_error=continue"),
        ("config", "config.profiles.*.context_chars"),
        ("mcp", "search_executions.query"),
        ("cli", "wakeline user erase --dry-run"),
        ("client", "Client.send(message at index 1)"),
        ("metrics", "wakeline_input_tokens_total counter"),
    ],
)
def test_snapshot_includes_nested_names(interface, name):
    assert name in list_names(interface, RELEASED[interface])
