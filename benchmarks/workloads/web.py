"""A trace of 20,000 events in Chromium, with no GPU. Each figure is the median of five visits.

Times are from the start of the navigation, in a tab that is already open. A first visit has an empty cache. The scroll
moves 100 pixels per frame for 300 frames, and then crosses the whole trace in 300 more, so that every frame renders
only new rows.
"""

import asyncio
import statistics

from playwright.sync_api import Page

from benchmarks.harness import temp_directory
from benchmarks.report import Report
from benchmarks.servers import wakeline
from tests.support.browser import DESKTOP, launch_chromium, sign_in

VISITS = 5
# An iteration and its node each start and end, so 5,000 make 20,000 events.
LOOP = {"type": "loop", "count": 5000, "concurrency": 50, "nodes": {"note": {"type": "set", "value": "{{ index }}"}}}

TIMING_SCRIPT = """
const painted = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
const timeUntil = async (isVisible) => {
  while (!isVisible()) await new Promise(requestAnimationFrame);
  await painted();
  return performance.now();
};
window.times = Promise.all([
  timeUntil(() => document.querySelector("a.row")),
  timeUntil(() => /rows, /.test(document.querySelector(".pane-footer")?.textContent)),
]);
"""
SCROLL_SCRIPT = """async (crossesTrace) => {
  const list = document.querySelector(".rows"), gaps = [];
  const step = crossesTrace ? list.scrollHeight / 300 : 100;
  for (let last = await new Promise(requestAnimationFrame); gaps.length < 300; ) {
    list.scrollTop += step;
    const now = await new Promise(requestAnimationFrame);
    gaps.push(now - last);
    last = now;
  }
  return gaps;
}"""


async def run(report: Report) -> None:
    with temp_directory() as data_dir:
        async with wakeline.start(data_dir) as server:
            await server.run_workflow({"name": "long", "nodes": {"each": LOOP}})
            execution = (await server.request("GET", "/executions"))["items"][0]["executionId"]
            visits = await asyncio.to_thread(measure_visits, server, f"{server.url}/app/executions/{execution}")
    table = report.add_table("Figure", "ms")
    for name in visits[0]:
        table.add_row(name, statistics.median(figures[name] for figures in visits))


def measure_visits(server: wakeline.Wakeline, url: str) -> list[dict[str, float]]:
    visits = []
    with launch_chromium() as browser:
        for _ in range(VISITS):
            with browser.new_context(**DESKTOP) as context:
                sign_in(context, server.url, server.key)
                page = context.new_page()
                page.goto(f"{server.url}/healthz")
                page.add_init_script(TIMING_SCRIPT)
                visits.append(measure_visit(page, url))
    return visits


def measure_visit(page: Page, url: str) -> dict[str, float]:
    figures = {}
    for visit_kind in ("first visit", "later visit"):
        page.goto(url)
        figures[f"First rows, {visit_kind}"], figures[f"All rows, {visit_kind}"] = page.evaluate("times")
    for scroll_kind, crosses_trace in (("scrolling", False), ("crossing", True)):
        gaps = page.evaluate(SCROLL_SCRIPT, crosses_trace)
        figures[f"Frame while {scroll_kind}, median"] = statistics.median(gaps)
        figures[f"Frame while {scroll_kind}, p99"] = statistics.quantiles(gaps, n=100)[-1]
    if (last := page.locator("a.row").last.inner_text().strip()) != "Completed":
        raise RuntimeError(f"The scroll ended at {last!r}, not at the trace's end")
    return figures
