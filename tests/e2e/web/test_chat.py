"""Sending and watching turns on the Chat page."""

import re
import socket
import threading

import pytest
from playwright.sync_api import expect

from tests.e2e.web.pages import expect_rows, get_button, get_rows, send_message
from tests.support.model import block_until, call, calls, fail, respond_in_order, say
from tests.support.server import PROVIDER_KEY, format_profile, make_unique_text


def open_session(page, user, profile):
    session = user.create_session(profile)
    page.goto(f"/app/chat/{session.session_id}")
    return session


def get_last_trace(user, session_id):
    return user.trace(user.session(session_id).last_trace_id)


def test_approval_turn_rows_match_cli(server, ana, model, page):
    prompt = make_unique_text()
    command = call("shell", {"command": "echo $((6 * 7)) #\u202e", "id": 2**60 + 1})
    model.on(prompt, command, call("shell", {"command": "echo $((6 * 7))"}), say("It is **42**."))
    page.goto("/")
    page.get_by_label("Profile").select_option("always_ask")
    send_message(page, prompt)

    approval = page.get_by_role("group", name="Approval for shell")
    expect(approval.locator("pre")).to_have_text([re.compile(r"#.U\+202E.$"), str(2**60 + 1)])
    approval.get_by_label("Reason").fill("It hides something")
    get_button(approval, "Reject").click()
    expect(approval.locator("pre")).to_have_text(["echo $((6 * 7))"])
    get_button(approval, "Approve").click()
    expect(page.locator(".answer strong")).to_have_text("42")

    trace = get_last_trace(ana, page.url.rpartition("/")[2])
    expect_rows(page, trace.rows)
    assert [(row.status, row.body) for row in trace.rows if row.kind == "approval"] == [
        ("rejected", "It hides something"),
        ("approved", ""),
    ]
    cli_output = server.run_cli("trace", trace.trace_id, "--render", "web").stdout
    entries = re.findall(r"^ {0,3}(\d+) ([a-z]+) ", cli_output, re.MULTILINE)
    assert [f"{kind}-{seq}" for seq, kind in entries] == [row.row_id for row in trace.rows]

    get_rows(page).filter(has_text=re.compile("^shell")).last.click()
    expect(page.locator(".row-detail pre")).to_contain_text(["6 * 7", "42"])
    expect(page.locator(".row-detail")).to_contain_text(re.compile(r"Duration\s*[\d.]+ m?s"))


def test_rows_survive_reload_and_restart(serve, model, open_page):
    """A reload and a server restart during a turn leave no gap or duplicate."""
    server, prompt, release = (
        serve(format_profile("test", model, approval="always")),
        make_unique_text(),
        threading.Event(),
    )
    model.on(prompt, calls(call("list_files"), text="Looking."), block_until(release, call("list_files")), say("Done."))
    page = open_page(server, server.ana)
    session = open_session(page, server.ana, "test")
    send_message(page, prompt)
    expect(get_button(page, "Approve")).to_be_visible()

    page.reload()
    expect_rows(page, get_last_trace(server.ana, session.session_id).rows)
    get_button(page, "Approve").click()
    model.wait_for(lambda request: request.prompt == prompt and request.results)

    server.kill()
    expect(page.get_by_text("The server cannot be reached")).to_be_visible()
    release.set()
    server.start()
    expect(get_rows(page).filter(has_text="as attempt 2")).to_be_visible()
    get_button(page, "Approve").click()
    expect(page.locator(".answer")).to_have_text("Done.")
    expect(page.get_by_text("The server cannot be reached")).to_be_hidden()
    trace = get_last_trace(server.ana, session.session_id)
    expect_rows(page, trace.rows)
    expect(page.locator(".inline-trace summary")).to_contain_text(f"{trace.noise_event_count} routine events")


def test_streamed_text_is_masked_and_discarded(ana, model, page):
    """The provider key is masked in frames, and a canceled turn's streamed text never becomes its answer."""
    prompt, frames = make_unique_text(), []
    model.on(prompt, say(f"The **key** is {PROVIDER_KEY} and " + "so on, " * 2000, chunk=3, pause=0.01))
    page.on("websocket", lambda socket: socket.on("framereceived", lambda frame: frames.append(frame)))
    open_session(page, ana, "test")
    send_message(page, prompt)
    for _ in ("live", "after a reload"):
        expect(page.locator(".streaming")).to_contain_text(re.compile(r"^The key is \[REDACTED\] and so on, so on"))
        page.reload()
    assert PROVIDER_KEY[:9] not in "".join(re.findall(r'"content":"([^"]*)"', "".join(frames)))

    get_button(page, "Cancel").click()
    expect(page.locator("footer .status")).to_have_text("canceled")
    expect(page.locator(".streaming, .answer")).to_have_count(0)


def test_retried_turn_has_separate_rows(ana, model, page):
    prompt = make_unique_text()
    model.on(prompt, respond_in_order(fail(400, "no such model"), say("Second time lucky.")))
    session = open_session(page, ana, "test")
    send_message(page, prompt)
    first, second = (page.get_by_role("article", name=f"Turn {turn}") for turn in (1, 2))
    expect(first.get_by_role("alert")).to_contain_text("no such model")
    failed = get_last_trace(ana, session.session_id)
    get_button(first, "Retry").click()
    expect(second.locator(".answer")).to_have_text("Second time lucky.")
    expect(first.locator(".answer")).to_have_count(0)
    expect_rows(first, failed.rows)
    expect_rows(second, get_last_trace(ana, session.session_id).rows)


def test_compacted_turn_shows_full_trace(ana, model, page):
    prompt = make_unique_text()
    model.on(prompt, calls(*(call("read_file", {"path": f"{n}.txt"}) for n in range(22))), say("Read."))
    result = ana.run_turn(prompt)
    assert result.runner_trace.events_compacted
    all_rows = ana.trace(result.trace_id).rows
    page.goto(f"/app/chat/{result.session_id}")
    expect(page.locator(".inline-trace summary")).to_contain_text(f"{len(all_rows)} rows")
    page.set_viewport_size({"width": 1360, "height": 1200})
    page.get_by_role("link", name="Inspect").click()
    expect_rows(page, all_rows)


def test_answer_cannot_run_scripts_or_load_images(ana, model, page):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        external_url, prompt, requested = f"http://127.0.0.1:{listener.getsockname()[1]}", make_unique_text(), []
        answer = (
            f"[a script link](javascript:window.ran=1) ![a chart]({external_url}/a.png) [out]({external_url}/page)\n\n"
            f'<img src="{external_url}/b.png" onerror="window.ran=1"><script>window.ran=1</script>\n\nThe end.'
        )
        model.on(prompt, say(answer))
        page.on("request", lambda request: requested.append(request.url))
        open_session(page, ana, "test")
        send_message(page, prompt)
        answer_element = page.locator(".answer")
        expect(answer_element.get_by_role("link")).to_have_text(["[image: a chart]", "out"])
        expect(answer_element).to_contain_text("<script>window.ran=1</script>")
        answer_element.get_by_text("a script link").click()

        assert answer_element.locator("img, script").count() == 0
        assert page.evaluate("window.ran") is None
        assert not [url for url in requested if url.startswith(external_url)]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_session_list_deduplicates_shifted_pages(server, open_page):
    user = server.get_user(make_unique_text("busy"))
    for _ in range(51):
        user.create_session("test")
    page = open_page(server, user)
    page.goto("/app/chat")
    entries = page.get_by_role("navigation", name="Sessions").get_by_role("link", name="Untitled session")
    expect(entries).to_have_count(50)
    user.create_session("test")
    get_button(page, "Show more").click()
    expect(get_button(page, "Show more")).to_have_count(0)
    assert entries.count() == 51


def test_draft_persists_until_send_or_sign_out(ana, page):
    textbox = page.get_by_role("textbox", name="Message")
    page.goto("/app/chat")
    textbox.fill("the first")
    page.reload()
    expect(textbox).to_have_value("the first")
    textbox.press("Enter")
    expect(page.locator(".prompt")).to_have_text("the first")

    textbox.fill("half a thought")
    page.get_by_role("link", name="New", exact=True).click()
    expect(textbox).to_have_value("")
    page.go_back()
    expect(textbox).to_have_value("half a thought")
    get_button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_blocks_keep_line_breaks_and_direction(ana, model, page):
    model.on(prompt := f"שלום! {make_unique_text()}", say("One,\ntwo,  \nthree.\n\n- مرحبا!"))
    page.goto(f"/app/chat/{ana.run_turn(prompt).session_id}")
    for selector, direction in ((".prompt", "rtl"), ("h1", "rtl"), (".answer p", "ltr"), (".answer li", "rtl")):
        expect(page.locator(selector)).to_have_css("direction", direction)
    assert page.locator(".answer p").inner_text() == "One,\ntwo,\nthree."
