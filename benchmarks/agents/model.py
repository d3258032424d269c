"""Runs the tests' scripted model, which supports every provider protocol. It echoes the prompt's ticket."""

import re
import signal
import sys

from tests.support.model import ScriptedModel, say

with ScriptedModel(lambda request: say(re.findall(r"Ticket \w+", request.text)[-1]), port=int(sys.argv[1])):
    signal.pause()
