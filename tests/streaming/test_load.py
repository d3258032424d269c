"""Slow clients and large traces."""

import json
import socket
import threading

import psutil
import pytest

from tests.support.model import block_until, call, calls, say
from tests.support.server import make_unique_text, wait_until
from tests.support.websocket import get_seqs, get_stored_seqs, open_socket


@pytest.mark.standalone
def test_stalled_client_is_dropped_slow_client_is_not(server, ana, model):
    def open_slow_socket():
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        connection.connect(("127.0.0.1", server.port))
        return open_socket(ana, sock=connection, max_queue=1, ping_interval=None, close_timeout=0)

    def is_connected(port):
        return any(
            item.raddr and item.raddr.port == port for item in psutil.Process(server.process.pid).net_connections()
        )

    # About 11 MB of frames, which is more than the kernel's buffers and the feed hold together.
    gate = threading.Event()
    reads = calls(*[call("list_files", {"path": ".", "padding": "\x01" * 10_000})] * 80)
    model.on(prompt := make_unique_text(), block_until(gate, reads), say("Done."))
    trace_id = ana.start(prompt)
    with open_slow_socket() as stalled, open_slow_socket() as lagging, open_socket(ana) as reading:
        frames = {client: [] for client in (stalled, lagging, reading)}
        for client in frames:
            client.subscribe(trace_id)
            frames[client].append(client.receive_frame())
        port = stalled.connection.local_address[1]
        gate.set()
        for client in (reading, lagging):
            assert get_seqs(frames[client] + client.receive_until()) == get_stored_seqs(ana, trace_id)
        wait_until(lambda: not is_connected(port), 60)


@pytest.mark.parametrize(("count", "padding"), [(300, ""), (30, "\x01漢" * 8000)], ids=["many", "large"])
def test_snapshot_holds_latest_rows_within_limits(ana, model, count, padding):
    model.on(prompt := make_unique_text(), calls(*[call("list_files", {"path": padding or "."})] * count), say("Done."))
    trace = ana.trace(ana.run_turn(prompt).trace_id)
    body = ana.http.get(f"/executions/{trace.trace_id}/trace-snapshot").content
    snapshot = json.loads(body)
    rows = snapshot["rows"]
    assert len(body) <= 256_000 and (10 < len(rows) < count if padding else len(rows) == 200)
    assert [(row["rowId"], row["status"]) for row in rows] == [(row.row_id, row.status) for row in trace.rows][
        -len(rows) :
    ]
    assert (snapshot["cursor"], snapshot["status"], snapshot["truncated"]) == (trace.events[-1].seq, "completed", True)
    assert ("cut" in rows[0]["marks"]) == bool(padding)
