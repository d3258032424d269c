import gzip
import re
import zlib
from urllib.parse import quote

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.tools.conftest import harness  # noqa: F401
from tests.workflows.support import get_failure
from wakeline.config import Workspace
from wakeline.core.limits import MAX_NODE_OUTPUT_BYTES
from wakeline.workflows.nodes.http_client import is_connection_allowed, send_request

# ruff: noqa: F811


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1", "224.0.0.1"),
        *("::", "::1", "::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "fe80::1", "fd00::1"),
    ],
)
def test_private_address_requires_allowlist_entry(address):
    assert not is_connection_allowed("crm", address, 80, ["other", "crm:81"])
    assert is_connection_allowed("crm", address, 80, ["CRM"])


def test_public_and_allowed_addresses():
    assert all(
        is_connection_allowed("a", address, 80, []) for address in ("8.8.8.8", "2606:4700::1", "64:ff9b::808:808")
    )
    assert all(is_connection_allowed("a", address, 80, ["10.0.0.5:80", "[::1]"]) for address in ("10.0.0.5", "::1"))


class HttpServer:
    def __init__(self, harness):
        self.requests, self.canned_response = [], {}
        self.listener = RawTestServer(self.handle_request, host="127.0.0.1")
        harness.run(self.listener.start_server())
        self.host = f"127.0.0.1:{self.listener.port}"

    async def handle_request(self, request):
        self.requests.append((request.method, request.headers.get("X-Key"), await request.text()))
        match request.path:
            case "/go":
                return web.Response(status=int(request.query["status"]), headers={"Location": request.query["to"]})
            case "/bomb":
                return web.Response(
                    body=gzip.compress(bytes(MAX_NODE_OUTPUT_BYTES + 1)), headers={"Content-Encoding": "gzip"}
                )
            case "/canned":
                return web.Response(**self.canned_response)
            case "/missing":
                return web.Response(status=404, text="no such order")
            case "/hang-up":
                request.transport.close()
        return web.json_response({"path": request.raw_path, "type": request.content_type})

    def send_request(self, path, *other_servers, **fields):
        inputs = {"url": f"http://{self.host}{path}", "method": "GET", "headers": {}, "json": None} | fields
        return send_request(inputs, Workspace(http_allow=[server.host for server in (self, *other_servers)]))


@pytest.fixture
def servers(harness):
    yield (pair := (HttpServer(harness), HttpServer(harness)))
    for server in pair:
        harness.run(server.listener.close())


def test_request_ignores_proxy_variables(harness, servers, monkeypatch):
    server, proxy = servers
    monkeypatch.setenv("HTTP_PROXY", f"http://{proxy.host}")
    output = harness.run(server.send_request("/a%2Fb?q=%26", method="POST", json={"a": 1}, headers={"X-Key": "k"}))
    assert (output["status"], output["json"]) == (200, {"path": "/a%2Fb?q=%26", "type": "application/json"})
    assert output["headers"]["content-length"] == str(len(output["body"]))
    assert (server.requests, proxy.requests) == ([("POST", "k", '{"a":1}')], [])


def test_url_escapes_are_preserved(harness, servers):
    server, _ = servers
    signed = "/a%7Eb%3a?sig=a%2Fb%3A%7E+c&x=/:"
    for path, sent in (
        (signed, signed),
        (f"/go?status=302&to={quote(signed, safe='')}", signed),
        ("/é b?q=5% é#part", "/%C3%A9%20b?q=5%25%20%C3%A9"),
    ):
        assert harness.run(server.send_request(path))["json"]["path"] == sent


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [("gzip", gzip.compress), ("deflate", zlib.compress), ("deflate", lambda data: zlib.compress(data, wbits=-15))],
)
def test_compressed_body_is_complete_or_fails(harness, servers, encoding, compress):
    server, _ = servers
    rows = "".join(f"{n}\n" for n in range(1000))
    server.canned_response = {"body": compress(rows.encode()), "headers": {"Content-Encoding": encoding}}
    assert harness.run(server.send_request("/canned"))["body"] == rows
    assert harness.run(server.send_request("/canned", method="HEAD"))["body"] == ""
    server.canned_response["body"] = server.canned_response["body"][:-4]
    assert re.match("http_failed.*truncated", get_failure(harness, server.send_request("/canned")))


@pytest.mark.parametrize("body", [b'{"rows": [1,', b'{"mean": NaN}', b'"\xe9"', b"[" * 100 + b"]" * 100], ids=len)
def test_declared_json_must_be_valid(harness, servers, body):
    server, _ = servers
    for media_type in ("application/json", "application/vnd.api+json"):
        server.canned_response = {"body": body, "content_type": media_type}
        assert re.match("http_failed.*claims to be JSON", get_failure(harness, server.send_request("/canned")))
    for response in ({"body": body, "content_type": "text/plain"}, {"content_type": "application/json"}):
        server.canned_response = response
        assert harness.run(server.send_request("/canned"))["json"] is None


def test_redirects_are_checked_and_drop_headers(harness, servers):
    """Headers are dropped only when the origin changes."""
    server, other = servers
    redirect_path = f"/go?status=303&to=http://{other.host}/"
    assert get_failure(harness, server.send_request(redirect_path)).startswith("http_forbidden")
    assert get_failure(harness, server.send_request("", url=f"http://localhost:{other.listener.port}/")).startswith(
        "http_forbidden"
    )
    assert other.requests == []
    sent = {"method": "POST", "json": 1, "headers": {"X-Key": "k"}}
    harness.run(server.send_request(redirect_path, other, **sent))
    harness.run(server.send_request("/go?status=307&to=/", **sent))
    assert (other.requests, server.requests[-1]) == ([("GET", None, "")], ("POST", "k", "1"))


def test_request_failure_reports_cause(harness, servers):
    server, _ = servers
    assert get_failure(harness, server.send_request("", url="ftp://127.0.0.1/")).startswith("http_forbidden")
    injected = get_failure(harness, server.send_request("/", headers={"X-Key": "hidden\r\nX-Other: 1"}))
    assert "control character" in injected
    assert "hidden" not in injected
    assert get_failure(harness, server.send_request("/hang-up", method="DELETE")).startswith("http_failed")
    assert server.requests == [("DELETE", None, "")]
    assert "status 404. no such order" in get_failure(harness, server.send_request("/missing"))
    assert get_failure(harness, server.send_request("/bomb")).startswith("output_too_large")
    assert "more than 10" in get_failure(harness, server.send_request("/go?status=302&to=%23again"))
