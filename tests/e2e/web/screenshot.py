"""Run by scripts/screenshot: a session with one answered turn, and one that waits for an approval."""

import contextlib
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.e2e.web.pages import get_button, get_rows, send_message
from tests.support.browser import launch_chromium, sign_in
from tests.support.server import Server

with (
    tempfile.TemporaryDirectory() as directory,
    contextlib.closing(Server(Path(directory), "", arguments=["--demo"])) as server,
    launch_chromium() as browser,
):
    user = server.start().get_user("demo")
    for message in ("What is in this directory?", "Which tickets came in overnight?"):
        user.run_turn(message, "demo")
    answered = user.run_turn("Which tickets are urgent?", "demo")

    page = browser.new_page(viewport={"width": 1500, "height": 1215}, device_scale_factor=1.5, reduced_motion="reduce")
    sign_in(page.context, server.url, user.key)
    page.goto(f"{server.url}/app/chat/{answered.session_id}")
    send_message(page, "run grep -c urgent tickets.csv")
    expect(get_button(page, "Approve")).to_be_visible()
    expect(get_rows(page).last).to_contain_text("Approval")
    page.get_by_role("textbox", name="Message").blur()
    page.screenshot(path=sys.argv[1])
