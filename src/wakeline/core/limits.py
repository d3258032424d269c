"""The documented limits, page sizes and timeouts."""

from typing import Any

from wakeline.core.time import DAY

MIB = 1024 * 1024

MAX_BODY_BYTES = 16 * MIB
MAX_GUNZIPPED_BYTES = 64 * MIB
MAX_MESSAGE_BYTES = MIB
MAX_JSON_DEPTH = 64
MAX_WAIT_SECONDS = 60
TRACE_PAGE_SIZE = 1_000
MAX_TRACE_PAGE_SIZE = 5_000
MAX_RESULT_TRACE_EVENTS = 40
MAX_PROJECTION_CHARS = 24_000
MAX_NODE_OUTPUT_BYTES = 16 * MIB
# A stored value above this size is read and written off the event loop.
LARGE_VALUE_BYTES = MIB
MAX_SUBFLOW_DEPTH = 16
UNPIN_GRACE_PERIOD = DAY
MAX_SEQ = 2**62
MAX_PAGE_BYTES = 16 * MIB
MAX_SNAPSHOT_ROWS = 200
MAX_SNAPSHOT_BYTES = 256_000
MAX_SUBSCRIPTIONS_PER_SOCKET = 256
MAX_SOCKET_MESSAGE_BYTES = 64 * 1024
STALL_TIMEOUT_SECONDS = 10


def exceeds_json_depth(value: Any, depth: int = MAX_JSON_DEPTH) -> bool:
    level = [value]
    for _ in range(depth):
        level = [
            child
            for item in level
            if isinstance(item, dict | list)
            for child in (item.values() if isinstance(item, dict) else item)
            if isinstance(child, dict | list)
        ]
        if not level:
            return False
    return True
