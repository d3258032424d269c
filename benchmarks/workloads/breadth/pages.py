"""A case for every page of the web UI."""

import re
import statistics
from collections.abc import Sequence

from benchmarks.harness import ROOT
from benchmarks.workloads.breadth.fixtures import Fixtures
from tests.support.browser import DESKTOP, launch_chromium, sign_in

VISITS = 3
# Each route of the web UI, with the URLs that are visited for it.
PAGES = {
    "/": ["/"],
    "/chat/:id?": ["/chat/{session_id}"],
    "/executions": ["/executions", "/executions?q={common}"],
    "/executions/:id": [
        *(f"/executions/{{id}}?tab={tab}" for tab in ("trace", "timeline", "logs", "archive", "details")),
        "/executions/{flow}?tab=graph",
    ],
    "/workflows/:id": ["/workflows/nightly"],
    **{path: [path] for path in ("/workflows", "/inbox", "/usage", "/audit")},
}
# Resolves to the time of the last DOM change, once no spinner is in view and nothing has changed for 150 ms.
_TIMING_SCRIPT = """
window.loaded = new Promise((resolve, reject) => {
  setTimeout(() => reject(new Error(`${location.href} never settled: ${document.body.innerText}`)), 15000);
  let last, timer;
  const inView = (node) => node.getBoundingClientRect().top > 100 && node.getBoundingClientRect().top < innerHeight;
  const loading = () => [...document.querySelectorAll(".loading")].some(inView);
  const settle = () => document.querySelector("main") && !loading() && resolve(last);
  new MutationObserver(() => {
    last = performance.now();
    clearTimeout(timer);
    timer = setTimeout(settle, 150);
  }).observe(document, { childList: true, subtree: true });
});
"""


def time_pages(stores: Sequence[Fixtures]) -> dict[str, list[float]]:
    """Returns, for element URL, the median load time in element store."""
    with launch_chromium() as browser:
        tabs = []
        for fixtures in stores:
            sign_in(context := browser.new_context(**DESKTOP), fixtures.url, fixtures.keys["ana"])
            tabs.append(context.new_page())
            tabs[-1].add_init_script(_TIMING_SCRIPT)

        def time_visit(index: int, url: str) -> float:
            tab, fixtures = tabs[index], stores[index]
            tab.goto(f"{fixtures.url}/app{url.format_map(fixtures.names)}")
            elapsed = float(tab.evaluate("loaded"))
            if error := re.search("Not found|Failed to load|failed to render|Page not found", tab.inner_text("main")):
                raise RuntimeError(f"{url} shows the error {error[0]!r}")
            return elapsed

        return {
            url: [statistics.median(time_visit(index, url) for _ in range(VISITS)) for index in range(len(stores))]
            for urls in PAGES.values()
            for url in urls
        }


def find_uncovered() -> set[str]:
    source = (ROOT.parent / "web/src/shell/App.tsx").read_text()
    return set(re.findall(r'<Route path="([^"]+)"', source)) - set(PAGES)
