"""Locates a server's archives, and builds archives without a server."""

import contextlib

from hypothesis import strategies as st

from wakeline.core import events as e
from wakeline.core.archive import Archive, ArchivePolicy
from wakeline.core.payload import Payload


class BucketObject:
    """An S3 object with the file methods of `Path`."""

    def __init__(self, bucket, key):
        self._bucket = bucket
        self._key = key

    def read_bytes(self):
        return bytes(self._bucket.get(self._key).bytes())

    def write_bytes(self, data):
        self._bucket.put(self._key, bytes(data))

    def unlink(self):
        self._bucket.delete(self._key)

    def exists(self):
        with contextlib.suppress(FileNotFoundError):
            return bool(self._bucket.head(self._key))
        return False


def get_archive_path(server, ref):
    key = f"archives/{ref[:2]}/{ref[2:4]}/{ref}"
    return BucketObject(server.s3.create_client(server.prefix), key) if server.s3 else server.data_dir / key


def flip_byte(path, offset=-1):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def get_archive_status(user, ref):
    """Returns the HTTP status of a read of the archive, and the error code if there is one."""
    response = user.http.get(f"/executions/archives/{ref}")
    return response.status_code, response.json().get("error", {}).get("code")


def make_archive(steps, prompt="prompt", node=None):
    policy = ArchivePolicy(1, "standard", "balanced", 1)
    return Archive(
        1, "a" * 32, policy, "cmd_1", "t" * 128, node, "p", "m", "completed", None, 0, Payload(prompt), steps
    )


@st.composite
def turn_events(draw):
    """Draws the events of a turn, and whether its calls and results pair one to one."""
    events, is_paired = [], True
    result_counts = st.sampled_from([1, 1, 1, 1, 0, 2])
    responses = st.lists(st.lists(st.tuples(st.sampled_from("abcdef"), result_counts), max_size=3), max_size=4)
    for iteration, calls in enumerate(draw(responses), 1):
        events.append(e.ModelResponded(iteration, 1, e.Usage()))
        results = []
        for index, (call_id, count) in enumerate(calls):
            key = f"{iteration}.{index}"
            events.append(e.ToolCalled(key, iteration, call_id, "tool", Payload({"key": key})))
            results += [e.ToolFinished(key, "tool", "success", 1, Payload(f"result of {key}"))] * count
        events += draw(st.permutations(results))
        is_paired &= len({call_id for call_id, _ in calls}) == len(calls) and all(count == 1 for _, count in calls)
    if draw(st.integers(0, 7)) == 7:
        events.append(e.ToolFinished("never called", "tool", "success", 1, Payload("stray")))
        is_paired = False
    return [e.RawEvent(event, 0) for event in events], is_paired
