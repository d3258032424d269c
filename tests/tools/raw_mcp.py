"""An MCP server that can violate the protocol: its tool `say` replies with the raw bytes of its `reply` argument.

Run as a program, it uses stdio. `reply` is Latin-1, so that it can contain any byte. In it, ID is replaced by the
request's id, and PAD by `pad` filler bytes.
"""

import gzip
import json
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

RAW_COMMAND = [sys.executable, "-P", __file__]
RAW_READ_PATHS = [__file__, sys.base_prefix]

_RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "raw", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "say", "inputSchema": {"type": "object"}}]},
}


def _build_response(request):
    """Returns the HTTP status and the message."""
    if "id" not in request:
        return 202, b""
    if request["method"] == "tools/call":
        arguments = request["params"]["arguments"]
        reply = arguments["reply"].replace("ID", str(request["id"])).replace("PAD", "x" * arguments.get("pad", 0))
        return arguments.get("status", 200), reply.encode("latin-1")
    result = _RESULTS.get(request["method"])
    body = {"result": result} if result else {"error": {"code": -32601, "message": "No such method"}}
    return 200, json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        status, body = _build_response(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        is_event_stream = self.path == "/events" and status == 200
        self.send_response(status)
        self.send_header("content-type", "text/event-stream" if is_event_stream else "application/json")
        self.send_header("content-encoding", "gzip")
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(
                gzip.compress(b"event: message\r\ndata: %b\r\n\r\n" % body if is_event_stream else body, 1)
            )

    def log_message(self, *_):
        pass


@contextmanager
def run_raw_http_server():
    """Yields the server's URL. It replies with an event stream under /events, and elsewhere with JSON."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


if __name__ == "__main__":
    for line in sys.stdin:
        sys.stdout.buffer.write(_build_response(json.loads(line))[1] + b"\n")
        sys.stdout.flush()
