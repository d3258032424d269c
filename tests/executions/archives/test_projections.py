import json

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.archives import make_archive, turn_events
from wakeline.core.archive import Archive, ArchivedCall, ArchivedStep
from wakeline.core.events import ToolCalled, ToolFinished
from wakeline.core.payload import Payload
from wakeline.projections.archive import build_steps
from wakeline.projections.archive_modes import render_archive

MAX_CHARS = 24_000


def text_strategy(*lengths):
    """JSON encodes these characters with one, two or six characters."""
    return st.builds(lambda letter, length: letter * length, st.sampled_from('x"\x01語'), st.sampled_from(lengths))


payloads = (
    text_strategy(0, 10, 3_000, 23_000, 65_000).flatmap(lambda text: st.sampled_from([text, {"k": text}])).map(Payload)
)
archived_calls = st.builds(
    ArchivedCall,
    text_strategy(8, 500),
    text_strategy(8, 500),
    payloads,
    result=st.none() | payloads,
    further_results=st.lists(payloads, max_size=2),
)


def iterate_pages(archive, mode):
    next_step = 1
    while next_step:
        text = render_archive(archive, mode, next_step)
        assert len(text) <= MAX_CHARS
        yield (page := json.loads(text))
        assert page["next_step"] is None or (page["next_step"] > next_step and page["truncated"])
        next_step = page["next_step"]


@settings(derandomize=True, deadline=None, database=None)
@given(turn_events())
def test_every_call_and_result_is_archived(turn):
    raw_events, _ = turn
    stored = msgspec.json.encode(make_archive(build_steps(raw_events)))
    calls = [call for step in msgspec.json.decode(stored, type=Archive).steps for call in step.tool_calls]

    events = [raw_event.event for raw_event in raw_events]
    arguments = [event.arguments for event in events if isinstance(event, ToolCalled)]
    assert [call.arguments for call in calls][: len(arguments)] == arguments
    archived_results = [result.value for call in calls for result in (call.result, *call.further_results) if result]
    assert sorted(archived_results) == sorted(event.result.value for event in events if isinstance(event, ToolFinished))


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.lists(
        st.tuples(st.none() | text_strategy(5, 65_000).map(Payload), st.lists(archived_calls, max_size=4)), max_size=6
    ),
    text_strategy(5, 65_000),
    st.sampled_from(["tool_calls", "detail"]),
)
def test_pages_fit_limit_and_cover_all_steps(responses, prompt, mode):
    steps = [
        ArchivedStep(number, number, 0, text, tool_calls=calls) for number, (text, calls) in enumerate(responses, 1)
    ]
    rendered_steps = [step for page in iterate_pages(make_archive(steps, prompt), mode) for step in page["steps"]]
    assert [(step["sequence"], len(step["tool_calls"])) for step in rendered_steps] == [
        (step.sequence, len(step.tool_calls)) for step in steps
    ]


def test_limit_holds_with_longest_names():
    escaped_text = "\x01" * 500
    names = [f"{chr(14 + number % 16)}{chr(14 + number // 16 % 16)}{escaped_text}" for number in range(2_000)]
    calls = [
        ArchivedCall(escaped_text, name, Payload(escaped_text * 4), result=Payload(escaped_text * 4)) for name in names
    ]
    archive = make_archive(
        [ArchivedStep(1, 1, 0, Payload(escaped_text * 100), tool_calls=calls)],
        escaped_text * 100,
        node=escaped_text * 10,
    )

    assert len(render_archive(archive, "summary")) <= MAX_CHARS
    [page] = iterate_pages(archive, "detail")
    [step] = page["steps"]
    assert page["truncated"]
    assert 0 < len(step["tool_calls"]) == len(calls) - step["omitted_calls"]
