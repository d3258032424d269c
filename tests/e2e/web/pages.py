"""Helpers that read and drive the web UI's pages."""

import re
from pathlib import Path

from playwright.sync_api import expect

ROOT = Path(__file__).parents[3]


def get_button(parent, name):
    return parent.get_by_role("button", name=name, exact=True)


def double_click(page, target, between_clicks):
    """Calls `between_clicks` after the first click. The second hits whichever element is under the pointer then."""
    target.hover()
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        if count == 1:
            between_clicks()


def open_tab(page, name):
    page.get_by_role("navigation", name="Views").get_by_role("link", name=name).click()


def send_message(page, message):
    page.get_by_role("textbox", name="Message").fill(message)
    page.keyboard.press("Enter")


def get_rows(parent):
    return parent.get_by_role("list", name="Trace rows").get_by_role("link")


def expect_rows(parent, expected):
    """Asserts that the page lists exactly the `expected` rows, in order."""
    expect(get_rows(parent).locator(".row-title")).to_have_text([row.title for row in expected])
    links = get_rows(parent).evaluate_all("links => links.map(link => link.search)")
    assert links == [f"?row={row.row_id}" for row in expected]


def wait_for_execution_page(page, other_than=""):
    page.wait_for_url(lambda url: "/executions/cmd_" in url and not (other_than and other_than in url))
    return re.search(r"cmd_\w+", page.url)[0]


def expect_status(page, status):
    expect(page.locator(".page-header .status")).to_have_text(status)
