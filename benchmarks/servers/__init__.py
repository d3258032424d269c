"""The servers that run turns, behind one interface."""

from functools import partial

from benchmarks.servers import agno, wakeline
from benchmarks.servers.base import Server, ServerStarter

AGNO_RECORDED, AGNO_UNRECORDED = "Agno, tracing and checkpoints", "Agno, both off"
SERVERS: dict[str, ServerStarter[Server]] = {
    "Wakeline": wakeline.start,
    AGNO_RECORDED: partial(agno.start, recorded=True),
    AGNO_UNRECORDED: partial(agno.start, recorded=False),
}
