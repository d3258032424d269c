"""A scripted model on a real HTTP port, which implements each provider's streaming protocol.

It rejects requests that the provider documents as invalid; see each protocol's `validate_request`.

with ScriptedModel() as model:
    model.on("summarise", call("read_file", {"path": "a.txt"}), lambda request: say(request.results[0]))
    profile = Profile(model="openai-chat:scripted", base_url=model.base_url("openai-chat"))
"""

from tests.support.model.script import (
    ModelRequest,
    Step,
    block_until,
    call,
    calls,
    commentary,
    end_early,
    fail,
    respond_in_order,
    say,
    sequence,
    think,
)
from tests.support.model.server import ScriptedModel

__all__ = [
    "ModelRequest",
    "ScriptedModel",
    "Step",
    "block_until",
    "call",
    "calls",
    "commentary",
    "end_early",
    "fail",
    "respond_in_order",
    "say",
    "sequence",
    "think",
]
