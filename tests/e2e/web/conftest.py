import contextlib

import pytest
from playwright.sync_api import expect

from tests.e2e.web.pages import ROOT
from tests.support.browser import DESKTOP, launch_chromium, sign_in

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def browser():
    """Package-scoped, because Playwright occupies the thread's event loop while it runs."""
    assert (ROOT / "src/wakeline/server/static/index.html").exists(), "build the web UI first: scripts/web-build --dev"
    with launch_chromium() as launched:
        yield launched


@pytest.fixture
def open_page(browser):
    """Opens a page in a new browser context. A script error or a CSP violation fails the test."""
    errors = []
    with contextlib.ExitStack() as contexts:

        def create_page(server, user=None, **options):
            context = contexts.enter_context(browser.new_context(base_url=server.url, **DESKTOP | options))
            if user:
                sign_in(context, server.url, user.key)
            page = context.new_page()
            page.on("pageerror", errors.append)
            page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
            return page

        yield create_page
    assert errors == []


@pytest.fixture
def page(open_page, server, ana):
    return open_page(server, ana)
