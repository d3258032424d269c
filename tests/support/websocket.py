"""Helpers for tests that use the WebSocket."""

import json

from websockets.sync.client import connect

TERMINAL_FRAME_TYPES = ("EXECUTION_COMPLETE", "EXECUTION_FAILED", "EXECUTION_CANCELLED")
CHUNK_FRAME_TYPE = "NODE_STREAM_CHUNK"


class Socket:
    """A raw client of `/ws/executions`."""

    def __init__(self, url, headers, query="", **options):
        address = f"ws{url.removeprefix('http')}/ws/executions{query}"
        self.connection = connect(address, additional_headers=headers, proxy=None, max_size=None, **options)

    def __enter__(self):
        self.connection = self.connection.__enter__()
        return self

    def __exit__(self, *_):
        self.connection.close()

    def subscribe(self, id, kind="execution", **fields):
        self.send({"type": "SUBSCRIBE", "scope": {"type": kind, f"{kind}Id": id}, **fields})

    def send(self, message):
        self.connection.send(json.dumps(message))

    def receive_frame(self):
        return json.loads(self.connection.recv(30))

    def receive_until(self, *types):
        """Returns the frames up to one of `types`, by default up to the end of an execution."""
        frames = [self.receive_frame()]
        while frames[-1]["type"] not in (types or TERMINAL_FRAME_TYPES):
            assert frames[-1]["type"] != "ERROR", frames[-1]
            frames.append(self.receive_frame())
        return frames

    def has_no_pending_frame(self):
        """Whether no frame is pending: the next one is the error of a new subscription that must fail."""
        self.subscribe("nothing")
        return self.receive_frame().get("scope") == {"type": "execution", "executionId": "nothing"}


def open_socket(user, **options):
    return Socket(user.url, {"Authorization": f"Bearer {user.key}"}, **options)


def get_seqs(frames):
    return [frame["seq"] for frame in frames if frame["type"] != CHUNK_FRAME_TYPE]


def get_stored_seqs(user, id):
    return [event.seq for event in user.trace(id).events]


def join_streamed_text(frames):
    return "".join(frame["content"] for frame in frames if frame["type"] == CHUNK_FRAME_TYPE)


def get_snapshot(user, id):
    return user.http.get(f"/executions/{id}/trace-snapshot").raise_for_status().json()
