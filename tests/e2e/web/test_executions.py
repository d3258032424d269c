"""The list of executions, and the tabs of one execution."""

import json
import re

from playwright.sync_api import expect

from tests.e2e.web.pages import expect_rows, expect_status, get_button, get_rows, open_tab
from tests.ingest.otlp.builders import generate_trace_id, make_chat_attributes, make_span, post_spans
from tests.support.model import call, calls, fail, say
from tests.support.server import make_unique_text


def test_list_filters_persist_in_url(server, model, open_page):
    user, failing_prompt, approval_prompt = (
        server.get_user(make_unique_text("user")),
        make_unique_text(),
        make_unique_text(),
    )
    model.on(failing_prompt, fail(400))
    model.on(approval_prompt, call("list_files"))
    (
        user.run_turn("fine"),
        user.run_turn(failing_prompt),
        user.wait_for_approvals(user.start(approval_prompt, "always_ask")),
    )
    page = open_page(server, user)
    page.goto("/app/executions")
    names = page.get_by_role("table").get_by_role("link")
    expect(names).to_have_text([approval_prompt, failing_prompt, "fine"])
    get_button(page, "History").click()
    expect(names).to_have_text([failing_prompt, "fine"])
    page.get_by_label("Status").select_option("failed")
    page.reload()
    expect(names).to_have_text([failing_prompt])
    get_button(page, "Active").click()
    page.get_by_role("link", name="Clear the filters").click()
    names.first.click()
    expect_status(page, "needs approval")
    get_button(page, "Cancel").click()
    expect_status(page, "canceled")


def test_tabs_mark_inexact_content(server, ana, model, page):
    prompt = make_unique_text()
    noisy = call(
        "shell", {"command": r"printf '%b\n' '\e[31mred\e[0m.' password=hunter2hunter2; seq 40000"}, id="twice"
    )
    model.on(prompt, calls(noisy, call("read_file", {"path": "absent"}, id="twice")), say("Done."))
    result = ana.run_turn(prompt)
    server.run_sql(f"UPDATE events SET late = 1 WHERE command_id = '{result.execution_id}' AND seq = 1")
    page.goto(f"/app/executions/{result.execution_id}")
    expect_rows(page, ana.trace(result.trace_id).rows)
    expect(get_rows(page).locator(".mark")).to_have_text(["late", "masked", "cut"])

    get_rows(page).first.focus()
    for key in ("j", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    page.reload()
    row = page.get_by_role("region", name="Row")
    expect(row).to_contain_text("red. password=[REDACTED]")
    get_button(page, "Go to the failure").click()
    expect(row.get_by_role("heading")).to_have_text("read_file: absent")

    open_tab(page, "Timeline")
    expect(page.get_by_role("region", name="Time breakdown")).to_contain_text(re.compile(r"Tools \d"))
    expect(get_rows(page).filter(has_text="choosing calls").first).to_be_visible()
    open_tab(page, "Logs")
    get_button(page, "Warnings").click()
    expect(page.get_by_role("list", name="Log lines").get_by_role("listitem")).to_have_text([re.compile("read_file")])

    open_tab(page, "Archive")
    payloads = page.locator("figcaption .grow")
    expect(page.get_by_text("balanced, version 2")).to_be_visible()
    expect(payloads).to_have_count(0)
    get_button(page, "Tool calls").click()
    expect(payloads).to_have_text([re.compile("Arguments")] * 2)
    expect(page.get_by_text("replay_blocked")).to_be_visible()
    get_button(page, "Detail").click()
    expect(payloads.filter(has_text="Result")).to_have_count(2)

    open_tab(page, "Details")
    for name in (result.trace_id, result.session_id, result.thread_id, result.agent_run.run_id, result.command_id):
        expect(page.get_by_text(name, exact=True).first).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="JSON").click()
    assert json.loads(download.value.path().read_text()) == json.loads(ana.export(result.trace_id))


def test_lost_trace_is_labeled_and_result_remains(server, ana, page):
    expired, missing = ana.run_turn("long ago"), ana.run_turn("lost")
    server.run_sql(f"UPDATE execution_retention SET trace_expires_at = 1 WHERE execution_id = '{expired.execution_id}'")
    server.run_sql(f"UPDATE archives SET expires_at = 1 WHERE ref = '{expired.archive_ref}'")
    server.run_sql(f"DELETE FROM events WHERE command_id = '{missing.execution_id}'")

    for result, label in ((missing, "Trace missing"), (expired, "Trace expired")):
        for path in (f"chat/{result.session_id}", f"executions/{result.execution_id}"):
            page.goto(f"/app/{path}")
            expect(page.get_by_text(label)).to_be_visible()
            expect(page.locator(".answer")).to_have_text(result.reply.content)
            expect(get_rows(page)).to_have_count(0)
    open_tab(page, "Archive")
    expect(page.get_by_text("Archive expired")).to_be_visible()
    open_tab(page, "Details")
    expect(page.locator(".card", has_text="Terminal evidence")).to_contain_text("completed")


def test_delete_requires_unpin_and_confirmation(ana, page):
    result = ana.run_turn("short-lived")
    page.goto(f"/app/executions/{result.execution_id}")
    get_button(page, "Pin").click()
    expect(get_button(page, "Unpin")).to_be_visible()
    get_button(page, "Delete execution").click()
    get_button(page, "Delete").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("pinned")
    page.keyboard.press("Escape")
    get_button(page, "Unpin").click()
    expect(get_button(page, "Pin")).to_be_visible()
    get_button(page, "Delete execution").click()
    get_button(page, "Delete").click()
    expect(page).to_have_url("/app/executions")
    assert ana.http.get(f"/executions/{result.execution_id}").status_code == 404


def test_search_finds_otlp_trace(server, ana, page):
    """The trace's span tree has the same order as the CLI's."""
    trace_id, word = generate_trace_id(), make_unique_text("needle")
    post_spans(
        ana,
        make_span(trace_id, 3, 2, "leaf", {"output.value": f"found {word} here"}),
        make_span(trace_id, 4, 1, "second"),
    )
    post_spans(ana, make_span(trace_id, 2, 1, "first"), make_span(trace_id, 1, None, "root"), final=True)
    page.goto("/app/executions")
    page.get_by_label("Search").fill(word)
    page.keyboard.press("Enter")
    expect(page.get_by_role("table")).to_contain_text(f"found {word} here")
    expect(page.get_by_label("Search")).to_be_focused()
    page.get_by_role("table").get_by_role("link").click()

    expected_titles = ["root", "first", "leaf", "second"]
    expect(get_rows(page).locator(".row-title")).to_have_text(expected_titles)
    assert re.findall(r"node +(\w+)", server.run_cli("trace", trace_id, "--render", "web").stdout) == expected_titles
    expect(get_button(page, "Retry")).to_have_count(0)


def test_empty_spans_collapse_until_shown_or_linked(server, ana, open_page):
    trace_id = generate_trace_id()
    http_spans = [make_span(trace_id, number, number - 1, f"POST /{number}") for number in (2, 3)]
    post_spans(
        ana,
        make_span(trace_id, 1, name="POST /ask"),
        *http_spans,
        make_span(trace_id, 4, 3, "chat", make_chat_attributes("So.")),
        final=True,
    )
    page = open_page(server, ana)
    page.goto(f"/app/executions/{trace_id}")
    expect(get_rows(page)).to_have_count(2)
    get_button(page, "Show 2 spans with no content").click()
    expect(get_rows(page)).to_have_count(4)
    get_button(page, "Hide 2 spans with no content").click()
    expect(get_rows(page)).to_have_count(2)

    page.goto(f"/app/executions/{trace_id}?row=span-{2:016x}")
    expect(get_rows(page)).to_have_count(4)
    get_button(page, "Hide 2 spans with no content").click()
    expect(get_rows(page)).to_have_count(2)
