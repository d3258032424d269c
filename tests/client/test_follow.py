"""`Client.follow` across server restarts and lost connections."""

import threading

import httpx2
import pytest
from websockets.sync import client as websockets

from tests.support.model import call, respond_in_order, say
from tests.support.server import format_profile, format_table, make_unique_text
from tests.support.websocket import CHUNK_FRAME_TYPE, open_socket

WORDS = "".join(f"word{number} " for number in range(2000))


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_follow_survives_restart_during_turn(serve, model, database, request):
    store_url = request.getfixturevalue("postgres").create_database() if database == "postgres" else None
    server = serve(
        format_profile("test", model),
        format_table("server", public_url="https://wakeline.example"),
        store_url=store_url,
    )
    model.on(
        prompt := make_unique_text(),
        call("list_files"),
        respond_in_order(say("lost " * 999, chunk=5, pause=0.02), say("Anew.")),
    )
    trace_id, frames, restart = server.ana.start(prompt), [], threading.Thread(target=server.restart)
    for frame in server.ana.follow(trace_id):
        frames.append(frame)
        if frame.type == CHUNK_FRAME_TYPE and restart.ident is None:
            restart.start()
    restart.join()

    trace = server.ana.trace(trace_id)
    stored = [frame for frame in frames if frame.seq]
    assert [frame.seq for frame in stored] == [event.seq for event in trace.events]
    assert list({row.row_id: row for frame in stored for row in frame.rows}.values()) == trace.rows
    assert (trace.agent_run.attempt, server.ana.result(trace_id).reply.content) == (2, "Anew.")

    # This server has a public_url, so it also checks sign-in behind a proxy.
    url, body = f"{server.url}/auth/session", {"token": server.ana.key}
    assert httpx2.post(url, json=body, headers={"Origin": "http://wakeline.example"}).status_code == 403
    cookie = httpx2.post(url, json=body, headers={"Origin": "https://wakeline.example"}).headers["set-cookie"]
    assert cookie.startswith("__Host-") and "; Secure" in cookie

    with open_socket(server.ana) as subscriber:
        subscriber.subscribe(server.ana.result(trace_id).session_id, "session")
        subscriber.receive_until()
        assert server.stop() == 0
    assert "ERROR" not in server.log


def test_follow_repeats_no_text_after_reconnect(ana, model, monkeypatch):
    connections, connect = [], websockets.connect
    monkeypatch.setattr(websockets, "connect", lambda *a, **k: connections.append(connect(*a, **k)) or connections[-1])
    model.on(prompt := make_unique_text(), say(WORDS, chunk=5, pause=0.02))
    trace_id, text = ana.start(prompt), ""
    for frame in ana.follow(trace_id):
        if frame.type == CHUNK_FRAME_TYPE:
            assert frame.offset == len(text)
            text += frame.content
            if len(connections) < 3:
                connections[-1].close()
            else:
                ana.cancel(trace_id)
    assert len(connections) == 3 and WORDS.startswith(text)
