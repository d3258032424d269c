"""Approval cards and session grants in the web UI."""

import threading

import pytest
from playwright.sync_api import expect

from tests.e2e.web.pages import get_button
from tests.support.model import block_until, call, say
from tests.support.server import make_unique_text

ECHO = call("shell", {"command": "echo ok"})


def test_grant_is_created_listed_and_revoked(ana, model, page):
    model.on(prompt := make_unique_text(), ECHO, ECHO, say("Done."))
    session = ana.create_session("always_ask")
    ana.start(prompt, session)
    page.goto(f"/app/chat/{session.session_id}")
    expect(page.locator(".approval")).to_contain_text("covers shell with exactly these arguments")
    get_button(page, "Approve for this session").click()
    expect(page.locator(".answer")).to_have_text("Done.")

    get_button(page, "Grants").click()
    dialog = page.get_by_role("dialog")
    expect(dialog.locator("pre")).to_have_text(["echo ok"])
    get_button(dialog, "Revoke").click()
    expect(dialog).to_contain_text("no grants")
    assert ana.list_grants(session.session_id).items == []


@pytest.mark.parametrize("label", ["Approve", "Reject"])
def test_decision_on_closed_request_shows_conflict(server, model, open_page, label):
    user = server.get_user(make_unique_text("user"))
    model.on(prompt := make_unique_text(), ECHO, block_until(threading.Event(), say("Never.")))
    trace_id = user.start(prompt, "always_ask")
    [request] = user.wait_for_approvals(trace_id)

    def approve_as_admin_first(route):
        server.admin.decide(trace_id, request.request_id, "approved")
        route.continue_()

    page = open_page(server, user)
    page.route("**/approve", approve_as_admin_first)
    page.goto("/app/inbox")
    get_button(page, label).click()
    expect(page.get_by_text("No pending approvals")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("already approved by admin")
    get_button(page, "Dismiss").click()
    expect(page.get_by_role("alert")).to_have_count(0)
    user.cancel(trace_id)
