import json

import pytest

from tests.support.model import anthropic, google, openai_chat, openai_responses, say
from tests.support.model.script import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS
from wakeline.agents.external.usage import ResponseBodyParser
from wakeline.core.events import Usage


@pytest.mark.parametrize("protocol", [anthropic, google, openai_chat, openai_responses])
def test_usage_is_parsed_at_any_chunk_size(protocol):
    events = [{"usage": {"input_tokens": "many"}}, *protocol.generate_events(say('"usage": {"output_tokens": 99}'))]
    stream = ('data: {"usage\r\n' + "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events)).encode()
    for chunk_size in (1, 7, len(stream)):
        parser = ResponseBodyParser()
        for start in range(0, len(stream), chunk_size):
            parser.feed(stream[start : start + chunk_size])
        assert parser.usage == Usage(INPUT_TOKENS, OUTPUT_TOKENS, CACHED_TOKENS)
