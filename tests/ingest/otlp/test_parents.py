"""A missing or remote parent never hides an answer."""

import contextlib
import itertools

import pytest

from tests.ingest.otlp.builders import generate_trace_id, make_chat_attributes, make_span, post_spans
from tests.support.server import format_table, wait_until

AGENT = {"gen_ai.operation.name": "invoke_agent"}
LOCAL, REMOTE = 0x101, 0x301
SERVER_KIND = 2


@pytest.fixture(scope="module")
def server(create_server, tmp_path_factory):
    with contextlib.closing(
        create_server(tmp_path_factory.mktemp("server"), format_table("otlp", quiet="50ms"))
    ) as instance:
        yield instance.start()


def wait_until_deferred(server, trace_id):
    execution_id = server.ana.execution(trace_id).execution_id
    wait_until(
        lambda: server.run_sql(f"SELECT 1 FROM spans WHERE command_id = '{execution_id}' AND span_id = 'deferred'")
    )


def expire_timeouts(server):
    server.run_sql("UPDATE execution_queue SET closes_at = 1 WHERE closes_at IS NOT NULL")
    post_spans(server.ana)


def test_span_with_remote_parent_is_root(server):
    ana = server.ana
    for remote_fields in ({"flags": REMOTE}, {"kind": SERVER_KIND}):
        trace_id = generate_trace_id()
        post_spans(
            ana,
            make_span(trace_id, 2, 1, attributes=make_chat_attributes("So.")),
            make_span(trace_id, 1, 99, attributes=AGENT, **remote_fields),
        )
        assert ana.wait(trace_id).reply.content == "So."
        assert (ana.execution(trace_id).preview, ana.execution(trace_id).duration_ms) == ("Why?", 1250)

    post_spans(
        ana, make_span(trace_id := generate_trace_id(), 1, 99, flags=REMOTE, status={"code": 2, "message": "it broke"})
    )
    assert ana.wait(trace_id).error.message == "it broke"


def test_callee_span_does_not_end_trace(server):
    ana, trace_id = server.ana, generate_trace_id()
    post_spans(
        ana,
        make_span(trace_id, 2, 1, attributes=make_chat_attributes("Let me look."), flags=LOCAL),
        make_span(trace_id, 4, 3, flags=REMOTE),
    )
    wait_until_deferred(server, trace_id)
    assert ana.execution(trace_id).status == "running"
    post_spans(
        ana,
        make_span(trace_id, 3, 1),
        make_span(trace_id, 5, 1, attributes=make_chat_attributes("So.")),
        make_span(trace_id, 1, 99, flags=REMOTE),
    )
    assert ana.wait(trace_id).reply.content == "So."


def test_missing_local_parent_times_out_with_answer(server):
    ana, rootless_id, remote_id = server.ana, generate_trace_id(), generate_trace_id()
    post_spans(ana, make_span(rootless_id, 2, 1, attributes=make_chat_attributes("So.")))
    post_spans(
        ana,
        make_span(remote_id, 3, 2, attributes=make_chat_attributes("So.")),
        make_span(remote_id, 1, 99, flags=REMOTE),
    )
    wait_until_deferred(server, remote_id)
    expire_timeouts(server)
    assert [ana.wait(trace_id).reply.content for trace_id in (rootless_id, remote_id)] == ["So.", "So."]


def test_answer_survives_missing_ancestors(server):
    for present in itertools.product([True, False], repeat=3):
        trace_id = generate_trace_id()
        ancestors = [make_span(trace_id, number, number - 1, attributes=AGENT) for number in (2, 3, 4)]
        requests = [
            make_span(trace_id, 5, 1, attributes=make_chat_attributes("Let me look.")),
            make_span(trace_id, 6, 4, attributes=make_chat_attributes("So.")),
        ]
        empty_agent = make_span(trace_id, 7, 1, attributes=AGENT)
        post_spans(
            server.ana,
            make_span(trace_id, 1),
            *itertools.compress(ancestors, present),
            *requests,
            empty_agent,
            final=True,
        )
        assert server.ana.result(trace_id).reply.content == "So."
