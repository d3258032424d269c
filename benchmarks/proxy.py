"""A loopback TCP proxy that delays a database's responses and counts round trips.

It is a bare epoll loop in its own process, because it shares the cores with the measured server, and because the event
loops' timers have a resolution of 1 ms.
"""

import contextlib
import ctypes
import multiprocessing
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

# A blocked send stalls every connection, so the proxy exits after 5 seconds instead of distorting the figures.
# `settimeout` would add a system call to every send and receive.
_SEND_TIMEVAL = struct.pack("ll", 5, 0)


@dataclass(frozen=True)
class Proxy:
    """A running proxy. A round trip is a connection's first request bytes after a response, so a pipeline is one."""

    port: int
    pid: int
    round_trips: ctypes.c_longlong


@contextlib.contextmanager
def run_proxy(server_port: int, delay_seconds: float) -> Iterator[Proxy]:
    """Yields a proxy for `server_port` that adds `delay_seconds` to each round trip."""
    context = multiprocessing.get_context("spawn")
    round_trips = context.RawValue(ctypes.c_longlong)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = context.Process(target=_relay_traffic, args=(listener, server_port, delay_seconds, round_trips))
        process.start()
        port = listener.getsockname()[1]
    try:
        assert process.pid
        yield Proxy(port, process.pid, round_trips)
    finally:
        process.kill()
        process.join()


def _relay_traffic(listener: socket.socket, server_port: int, delay: float, round_trips: ctypes.c_longlong) -> None:
    poller = select.epoll()
    poller.register(listener, select.EPOLLIN)
    # By the source's file descriptor: the source, the destination, and whether the source is the client.
    routes: dict[int, tuple[socket.socket, socket.socket, bool]] = {}
    responses: deque[tuple[float, socket.socket, bytes]] = deque()
    waiting_clients: set[socket.socket] = set()
    while True:
        # Unlike epoll's, the timeout of select has a resolution of microseconds.
        if responses and (timeout := responses[0][0] - time.monotonic()) > 0:
            select.select([poller], [], [], timeout)
        for descriptor, _ in poller.poll(0 if responses else None):
            if descriptor == listener.fileno():
                client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", server_port))
                for source, destination in ((client, server), (server, client)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    source.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEVAL)
                    poller.register(source, select.EPOLLIN)
                    routes[source.fileno()] = source, destination, source is client
                continue
            source, destination, is_request = routes[descriptor]
            if not (data := _receive_data(source)):
                # Both sockets are closed by reference counting, once both routes are deleted.
                poller.unregister(descriptor)
                del routes[descriptor]
            if not is_request:
                responses.append((time.monotonic() + delay, destination, data))
                continue
            if data and source not in waiting_clients:
                waiting_clients.add(source)
                round_trips.value += 1
            _forward_data(destination, data)
        while responses and responses[0][0] <= time.monotonic():
            _, client, data = responses.popleft()
            waiting_clients.discard(client)
            _forward_data(client, data)


def _receive_data(source: socket.socket) -> bytes:
    try:
        return source.recv(65536)
    except ConnectionError:
        return b""


def _forward_data(destination: socket.socket, data: bytes) -> None:
    """Sends `data`, or the end of the stream if it is empty."""
    if data:
        with contextlib.suppress(ConnectionError):
            destination.sendall(data)
    else:
        with contextlib.suppress(OSError):
            destination.shutdown(socket.SHUT_WR)
