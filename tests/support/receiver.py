"""A loopback HTTP server that counts side effects, and fails in the ways that a test selects."""

import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Receiver:
    """A request's path, without its first slash, names its effect.

    `choose_fault(effect)` returns None for a 200 response, an HTTP status to reject the request with, "disconnect" to
    apply the effect and close the connection, or "hang" to apply it and send nothing until `release` is called.
    """

    def __init__(self):
        self.effects = Counter()
        self.choose_fault = lambda effect: None
        self.is_hanging = threading.Event()
        self._released = threading.Event()
        self._lock = threading.Lock()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def handle_request(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if status := receiver._receive(effect := unquote(self.path[1:])):
                    with suppress(OSError):
                        self.send_response(status)
                        self.send_header("Location", "/moved?token=1")
                        self.send_header("Content-Length", str(len(effect.encode())))
                        self.end_headers()
                        self.wfile.write(effect.encode())

            do_POST = do_PUT = handle_request

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def set_faults(self, **faults):
        """Makes the requests for each effect fail with the faults in its list, in order, and then succeed."""
        self.choose_fault = lambda effect: faults[effect].pop(0) if faults.get(effect) else None

    def make_node(self, effect, **fields):
        """Returns an http node that causes `effect`, which may hold expressions."""
        return {"type": "http", "url": f"http://{self.host}/{effect}", "method": "POST", **fields}

    def release(self):
        self.is_hanging.clear()
        released, self._released = self._released, threading.Event()
        released.set()

    def reset(self):
        self.release()
        self.effects.clear()
        self.set_faults()

    def close(self):
        self.release()
        self._server.shutdown()
        self._server.server_close()

    def _receive(self, effect):
        with self._lock:
            fault, released = self.choose_fault(effect), self._released
            if isinstance(fault, int):
                return fault
            self.effects[effect] += 1
        if fault == "hang":
            self.is_hanging.set()
            released.wait()
        return None if fault else 200
