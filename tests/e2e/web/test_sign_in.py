"""Sign-in, and the static files that need no authentication."""

import re

import httpx2
from playwright.sync_api import expect

from tests.e2e.web.pages import expect_status, get_button
from tests.support.server import make_unique_text


def test_one_time_link_sets_http_only_cookie(server, open_page):
    user = server.get_user(make_unique_text("user"))
    token = re.search(r"/sign-in#(\S+)", server.run_cli("user", "link", user.name, *server.store_options).stdout)[1]
    page = open_page(server)
    page.goto(f"/sign-in#{token}")
    expect(page.get_by_role("navigation", name="Sections")).to_contain_text(user.name)
    assert [cookie["httpOnly"] for cookie in page.context.cookies()] == [True]
    assert token not in page.url + page.evaluate("document.cookie + JSON.stringify([localStorage, sessionStorage])")

    page.get_by_role("link", name="Executions").click()
    expect(page.get_by_text("No executions yet")).to_be_visible()
    get_button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()
    page.goto(f"/sign-in#{token}")
    expect(page.get_by_role("alert")).to_contain_text("unknown, used or expired")


def test_api_key_opens_requested_page(server, ana, open_page):
    """Another user's execution looks the same as one that does not exist."""
    own_result, other_result = ana.run_turn("mine"), server.get_user("ben").run_turn("not mine")
    page = open_page(server)
    page.goto(f"/app/executions/{own_result.trace_id}?tab=details")
    page.get_by_label("API key").fill(ana.key)
    page.keyboard.press("Enter")
    expect_status(page, "completed")
    expect(page).to_have_url(f"/app/executions/{own_result.execution_id}?tab=details")

    page_texts = []
    for name in (other_result.execution_id, "cmd_none"):
        page.goto(f"/app/executions/{name}")
        expect(page.get_by_role("heading", name="Not found")).to_be_visible()
        page_texts.append(page.get_by_role("main").inner_text())
    assert page_texts[0] == page_texts[1]


def test_content_security_policy_and_cache_headers(server):
    with httpx2.Client(base_url=server.url, follow_redirects=True) as http:
        page = http.get("/")
        assert (page.url.path, page.headers["cache-control"]) == ("/app/", "no-cache")
        sources = {word for rule in page.headers["content-security-policy"].split(";") for word in rule.split()[1:]}
        assert sources == {"'self'", "'none'"}
        script = http.get(re.search(r'src="(/app/assets/[^"]+\.js)"', page.text)[1])
        assert "immutable" in script.headers["cache-control"]
        missing_asset = http.get("/app/assets/gone.js")
        assert (missing_asset.status_code, missing_asset.headers["cache-control"]) == (404, "no-store")
