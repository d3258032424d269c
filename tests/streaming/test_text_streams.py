"""Streamed text is ordered among the events, redacted across chunks, and never stored."""

import itertools
import threading

import pytest

from tests.support.model import block_until, call, calls, end_early, respond_in_order, say
from tests.support.server import PROVIDER_KEY, make_unique_text, wait_until
from tests.support.websocket import CHUNK_FRAME_TYPE, get_seqs, get_stored_seqs, join_streamed_text, open_socket

TOKEN = "ghp_" + "Zq7Xw3Kd9Lm2" * 3
WORDS = "".join(f"word{number} " for number in range(2000))


def collect_frames(user, model, first_response, *later_responses, profile="test"):
    """Returns the frames of a turn whose model responds only after the subscription is open."""
    gate = threading.Event()
    model.on(prompt := make_unique_text(), block_until(gate, first_response), *later_responses)
    trace_id = user.start(prompt, profile)
    model.wait_for(lambda request: request.prompt == prompt)
    with open_socket(user) as socket:
        socket.subscribe(trace_id)
        frames = [socket.receive_frame() for _ in range(3)]
        gate.set()
        return frames + socket.receive_until()


@pytest.mark.parametrize("secret", [PROVIDER_KEY, TOKEN], ids=["configured", "by pattern"])
def test_key_split_across_chunks_is_masked(server, ana, model, secret):
    frames = collect_frames(ana, model, say(f"The key is {secret} and it ends in {secret}", chunk=3, pause=0.005))
    chunks = [frame for frame in frames if frame["type"] == CHUNK_FRAME_TYPE]
    assert join_streamed_text(frames) == "The key is [REDACTED] and it ends in [REDACTED]"
    lengths = [len(chunk["content"]) for chunk in chunks]
    assert [chunk["offset"] for chunk in chunks] == [0, *itertools.accumulate(lengths[:-1])]
    assert (
        secret not in f"{frames}{ana.export(frames[0]['traceId'])}"
        and secret.encode() not in server.read_stored_bytes()
    )


def test_partial_key_is_withheld_on_disconnect(ana, model):
    frames = collect_frames(ana, model, respond_in_order(end_early(f"The key is {PROVIDER_KEY[:-2]}"), say("Again.")))
    assert PROVIDER_KEY[:8] not in join_streamed_text(frames)
    assert next(frame for frame in frames if frame.get("content", "").startswith("Again"))["offset"] == 0
    assert join_streamed_text(frames).endswith("Again.")


def test_fast_model_text_stays_between_its_events(ana, model):
    steps = [calls(call("read_file", {"path": f"{number}.txt"}), text=f"Step {number}.") for number in range(10)]
    frames = collect_frames(ana, model, *steps, say("Done."))
    text = ""
    for previous, frame in itertools.pairwise(frames):
        if frame["type"] == CHUNK_FRAME_TYPE:
            assert previous.get("eventType") in ("agent.ready", "tool.finished", None) and frame["offset"] == len(text)
            text += frame["content"]
        elif frame["eventType"] == "model.responded":
            assert text == frame["rows"][0]["body"]
            text = ""
    assert join_streamed_text(frames).count("Step") == 10


def test_strict_redaction_sends_no_text(ana, model):
    frames = collect_frames(ana, model, say("confidential words", chunk=3, pause=0.005), profile="strict")
    assert join_streamed_text(frames) == "" and "confidential" not in str(frames)
    assert get_seqs(frames) == get_stored_seqs(ana, frames[0]["traceId"])


def test_late_subscriber_gets_earlier_text_first(ana, model):
    model.on(prompt := make_unique_text(), say(WORDS, chunk=5, pause=0.02))
    trace_id = ana.start(prompt)
    wait_until(lambda: ana.snapshot(trace_id).partial_text)
    with open_socket(ana) as first, open_socket(ana) as second:
        for socket in (first, second):
            snapshot = wait_until(lambda: (current := ana.snapshot(trace_id)).cursor == 3 and current)
            socket.subscribe(trace_id, afterSeq=snapshot.cursor)
            chunks = [socket.receive_frame() for _ in range(3)]
            assert chunks[0]["offset"] == 0
            assert WORDS.startswith(join_streamed_text(chunks)) and join_streamed_text(chunks).startswith(
                snapshot.partial_text
            )
        ana.cancel(trace_id)
        assert second.receive_until()[-1]["type"] == "EXECUTION_CANCELLED"
    assert ana.snapshot(trace_id).partial_text == ""


def test_subscriber_does_not_affect_record(ana, model):
    def read_record(trace_id):
        result = ana.wait(trace_id)
        steps = ana.archive(result.archive_ref, mode="detail")["steps"]
        rows = [(row.row_id, row.title, row.body) for row in ana.trace(trace_id).rows]
        return (
            result.reply,
            rows,
            [(step["action"], [tool_call["result"] for tool_call in step["tool_calls"]]) for step in steps],
        )

    model.on(prompt := make_unique_text(), call("list_files"), say(WORDS[:200], chunk=5, pause=0.005))
    unwatched, abandoned = ana.start(prompt), ana.start(prompt)
    with open_socket(ana) as socket:
        socket.subscribe(abandoned)
        socket.receive_until(CHUNK_FRAME_TYPE, "EXECUTION_COMPLETE")
    assert read_record(abandoned) == read_record(unwatched)
    assert ana.result(abandoned).reply.content == WORDS[:200]
