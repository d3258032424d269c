import pytest

from tests.support.model import call, say
from tests.support.server import make_unique_text


@pytest.fixture
def make_prompt(model):
    """Returns a function that makes a prompt whose turn writes `content` to a file, reads it, and answers."""

    def script_turn(content="some notes", answer="Done."):
        prompt = make_unique_text()
        write = call("write_file", {"path": "notes.txt", "content": content})
        model.on(prompt, write, call("read_file", {"path": "notes.txt"}), say(answer))
        return prompt

    return script_turn
