"""Formatting of times and costs."""

from zoneinfo import ZoneInfo

from playwright.sync_api import expect

from tests.support.server import format_profile

NEW_YORK = "America/New_York"


def test_local_times_and_small_costs(serve, model, open_page):
    """Times use the browser's time zone, and a small cost is not rounded to zero."""
    server = serve(format_profile("test", model) + "price = {input = 1, output = 1}\n", env={"TZ": "Asia/Shanghai"})
    result = server.ana.run_turn("hello")
    page = open_page(server, server.ana, timezone_id=NEW_YORK, locale="en-GB")

    page.goto(f"/app/executions/{result.trace_id}?tab=details")
    for instant in (result.terminal_evidence.finished_at, result.retention.trace_expires_at):
        local = instant.astimezone(ZoneInfo(NEW_YORK))
        expect(page.locator("time", has_text=f"{local:%Y, %H:%M:%S}").first).to_be_visible()
    page.goto(f"/app/chat/{result.session_id}")
    expect(page.get_by_text("$0.000017")).to_be_visible()
    assert "$0.000017" in server.run_cli("inspect", result.trace_id).stdout
