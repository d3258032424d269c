"""Accessibility and layout of every page, in both themes and on a phone."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.e2e.web.pages import ROOT
from tests.sessions.test_workspace_changes import run_git
from tests.support.browser import PHONE
from tests.support.model import call, calls, say
from tests.support.server import make_unique_text

AXE = ROOT / "web/node_modules/axe-core/axe.min.js"
FIND_SERIOUS_VIOLATIONS = """async () => (await axe.run({resultTypes: ["violations"]})).violations
    .filter(({impact}) => ["serious", "critical"].includes(impact))
    .flatMap(({id, nodes}) => nodes.map((node) => `${id}: ${node.html} ${node.failureSummary}`))"""
PAGE_OVERFLOWS = "[document.body, document.querySelector('main')].some((box) => box.scrollWidth > innerWidth)"
FOOTER_OVERFLOWS = "[...document.querySelectorAll('footer > *')].some((box) => box.scrollWidth > box.clientWidth + 1)"
ANSWER = "# Found\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n- [x] `code` and [a link](https://example.com)\n\n> quoted"


@pytest.fixture(scope="module")
def user(server):
    return server.get_user(make_unique_text("user"))


@pytest.fixture(scope="module")
def page_selectors(server, user, model):
    """Maps each page's path to a selector that matches once the page has loaded."""
    answered_prompt, approval_prompt = make_unique_text(), make_unique_text()
    model.on(
        answered_prompt, calls(call("shell", {"command": "echo password=hunter2hunter2"}), call("nope")), say(ANSWER)
    )
    model.on(approval_prompt, call("shell", {"command": "ls"}))
    turn, paused = user.run_turn(answered_prompt), user.start(approval_prompt, "always_ask")
    user.wait_for_approvals(paused)
    workflow_id = user.wait(user.run(workflow_id="demo-triage").execution_id).execution_id
    # The shared workspace is a repository for this one turn.
    edit_prompt, project = make_unique_text(), server.directory / "project"
    (edited := project / f"{edit_prompt}-with-a-name-that-is-wider-than-a-phone.txt").write_text("same\nold\n")
    model.on(edit_prompt, call("write_file", {"path": edited.name, "content": f"same\n{'new' * 99}\n"}), say("done"))
    run_git(project, "init", "-q")
    edit_id = user.run_turn(edit_prompt, "never_ask", workspace="project").execution_id
    shutil.rmtree(project / ".git")
    edited.unlink()
    turn_path = f"executions/{turn.execution_id}"
    yield {
        "chat": ".sessions time",
        f"chat/{turn.session_id}": ".response:has(.row):has(.answer table)",
        f"chat/{user.execution(paused).session_id}": ".response:has(.row):has(.approval)",
        f"chat/{user.execution(edit_id).session_id}": ".response:has(.row) footer:has-text('changed')",
        "executions": "table",
        f"{turn_path}?row=tool-5": ".bottom-sheet pre",
        f"{turn_path}?tab=timeline": "a .track",
        f"{turn_path}?tab=logs": ".logs li",
        f"{turn_path}?tab=archive&mode=detail": ".card pre",
        f"{turn_path}?tab=details": ".card",
        f"executions/{workflow_id}?tab=graph": ".failures",
        f"executions/{edit_id}?tab=changes": "[data-kind=added]",
        "inbox": ".approval",
        "usage": ".bars",
        "usage?by=profile": ".ranked-bars",
        "audit": ".audit",
        "workflows": "table",
        "workflows/demo-triage": ".node",
    }
    user.cancel(paused)


@pytest.mark.parametrize(
    "device", [{"color_scheme": "dark"}, {"color_scheme": "light", **PHONE}], ids=["dark", "phone"]
)
def test_pages_are_accessible_and_fit_viewport(server, user, page_selectors, open_page, device):
    page = open_page(server, user, **device)

    def check_page():
        assert page.evaluate(FIND_SERIOUS_VIOLATIONS) == [], page.url
        assert not page.evaluate(PAGE_OVERFLOWS), page.url
        assert not page.evaluate(FOOTER_OVERFLOWS), page.url

    page.goto("/sign-in")
    page.evaluate(AXE.read_text())
    expect(page.get_by_label("API key")).to_be_visible()
    check_page()
    page.goto("/app/workflows")
    page.evaluate(AXE.read_text())
    for path, selector in page_selectors.items():
        page.evaluate("path => history.pushState(null, '', path)", f"/app/{path}")
        expect(page.locator(selector).first).to_be_visible()
        check_page()
    page.get_by_role("button", name="Run…").click()
    check_page()
