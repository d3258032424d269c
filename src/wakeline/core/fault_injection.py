"""Named points at which WAKELINE_CRASH_AT makes the process kill itself with SIGKILL, for crash tests."""

import os
import signal
from typing import Literal

FaultPoint = Literal["accepted", "before_archive", "during_archive", "after_archive"]

_REQUESTED_POINT = os.environ.get("WAKELINE_CRASH_AT")


def crash_if_requested(name: FaultPoint) -> None:
    if name == _REQUESTED_POINT:
        os.kill(os.getpid(), signal.SIGKILL)
