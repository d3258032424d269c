"""Launches the Chromium on PATH with Playwright."""

import contextlib
import os
import shutil
import tempfile

from playwright.sync_api import sync_playwright

DESKTOP = {"viewport": {"width": 1360, "height": 820}}
PHONE = {"viewport": {"width": 390, "height": 780}, "is_mobile": True, "has_touch": True}


@contextlib.contextmanager
def launch_chromium():
    program = shutil.which("chromium")
    assert program, "chromium is not on PATH; install it: apt-get install chromium"
    with tempfile.TemporaryDirectory() as home, sync_playwright() as playwright:
        env = {"PATH": os.environ["PATH"], "HOME": home}
        browser = playwright.chromium.launch(executable_path=program, env=env, args=["--disable-gpu", "--disable-quic"])
        with contextlib.closing(browser):
            yield browser


def sign_in(context, url, key):
    """Sets the session cookie in `context` through the API."""
    response = context.request.post(f"{url}/auth/session", data={"token": key}, headers={"Origin": url})
    assert response.ok, response.text()
