"""`chat` and `--wait` on a real terminal."""

import readline
import threading

import pytest

from tests.support.model import block_until, call, calls, say
from tests.support.server import WAKELINE, format_profile, make_unique_text
from tests.support.terminal import CTRL_C, CTRL_D, PROMPT, run_in_terminal

ECHO = call("shell", {"command": "echo hi"})


def run_cli_in_terminal(server, *arguments):
    return run_in_terminal([*WAKELINE, *arguments], server.get_cli_env())


def test_chat_prompts_and_ctrl_c_cancels_only_turn(server, model):
    model.on(approval_prompt := make_unique_text(), calls(ECHO, ECHO), say("Use List<String> here.\nOr not."))
    model.on(stalled_prompt := make_unique_text(), ECHO, block_until(threading.Event(), say("never")))
    with run_cli_in_terminal(server, "chat", "--profile", "always_ask") as chat:
        chat.expect(PROMPT)
        chat.type(f"{approval_prompt}\n")
        assert "command: echo hi" in chat.expect("Run it?")
        chat.type("a\n")
        output = chat.expect(PROMPT)
        assert "Use List<String> here." in output and "Run it?" not in output
        assert "\nOr not." in output.rpartition("here.")[2]

        chat.type(f"{stalled_prompt}\n")
        chat.expect("shell: echo hi")
        chat.type(CTRL_C)
        assert "is canceled" in chat.expect(PROMPT)
        chat.type("hello\n")
        assert "echo: hello" in chat.expect(PROMPT)
        chat.type(CTRL_D)
        assert chat.process.wait(30) == 1


def test_chat_streams_reply(server, model):
    model.on(prompt := make_unique_text(), say("early \x1b[2J words " * 999, chunk=6, pause=0.02))
    with run_cli_in_terminal(server, "chat", "--profile", "test") as chat:
        chat.expect(PROMPT)
        chat.type(f"{prompt}\n")
        chat.expect("early \\u001b[2J words")
        chat.type(CTRL_C)
        assert "is canceled" in chat.expect(PROMPT)


def test_only_explicit_answer_after_prompt_decides(server, model):
    gate = threading.Event()
    model.on(prompt := make_unique_text(), block_until(gate, ECHO), lambda model_request: say(model_request.results[0]))
    with run_cli_in_terminal(server, "send", prompt, "--profile", "always_ask", "--wait") as terminal:
        terminal.type("y\n")
        terminal.expect("y\r\n")
        gate.set()
        terminal.expect("Run it?")
        terminal.type("also, do not run that\n")
        terminal.expect("Run it?")
        terminal.type("no\n")
        terminal.expect("This call was rejected")
        assert terminal.process.wait(30) == 0


def test_ctrl_c_during_wait_does_not_cancel(server, ana, model):
    model.on(prompt := make_unique_text(), ECHO)
    trace_id = ana.start(prompt, "always_ask")
    with run_cli_in_terminal(server, "result", trace_id, "--wait") as terminal:
        terminal.expect("Run it?")
        terminal.type(CTRL_C)
        assert terminal.process.wait(30) == 130
    assert ana.execution(trace_id).waiting_for == "approval"
    assert "is canceled" in server.run_cli("cancel", trace_id).stdout


def test_prompt_closes_when_decided_elsewhere(server, ana, model):
    model.on(prompt := make_unique_text(), calls(ECHO, call("shell", {"command": "echo second"})), say("Both ran."))
    trace_id = ana.start(prompt, "always_ask")
    [request] = ana.wait_for_approvals(trace_id)
    with run_cli_in_terminal(server, "result", trace_id, "--wait") as terminal:
        assert request.request_id in terminal.expect("Run it?")
        ana.decide(trace_id, request.request_id, "approved")
        assert "no longer open" in terminal.expect("Run it?")
        terminal.type("y\n")
        terminal.expect("Both ran.")
        assert terminal.process.wait(30) == 0


@pytest.mark.skipif("libedit" in readline.__doc__, reason="libedit cannot tell a paste from typing")
def test_paste_is_one_message(server):
    with run_cli_in_terminal(server, "chat", "--profile", "test", "--json") as chat:
        assert "\x1b[?2004h" in chat.expect(PROMPT)
        chat.type("\x1b[200~Why this?\r\tline 2\x1b[201~\r")
        chat.expect(r'"content": "echo: Why this?\n\tline 2"')


@pytest.mark.standalone
def test_chat_survives_api_error_and_prints_trace_id(serve, model):
    server = serve(format_profile("test", model))
    model.on(prompt := make_unique_text(), block_until(threading.Event(), say("never")))
    with run_cli_in_terminal(server, "chat") as chat:
        chat.expect(PROMPT)
        chat.type(f"{prompt}\n")
        model.wait_for(lambda model_request: model_request.prompt == prompt)
        trace_id = server.ana.executions().items[0].trace_id
        server.run_cli("user", "rotate", "ana", *server.store_options)
        server.restart()
        output = chat.expect(PROMPT)
        assert f"wakeline result {trace_id} --wait" in output and "invalid_key" in output
