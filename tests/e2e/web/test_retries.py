"""The plan of a retry, and an execution's list of retries."""

from playwright.sync_api import expect

from tests.e2e.web.pages import get_button, wait_for_execution_page
from tests.support.server import wait_until
from tests.workflows.support import make_loop, make_set, make_shell, make_workflow, run_workflow, wait_for_execution


def test_retry_shows_plan_and_fixed_failures(ana, page):
    step = make_shell('[ "$N" = 0 ] || [ -e seen ] || { touch seen; exit 1; }', env={"N": "{{ item }}"})
    nodes = {
        "each": make_loop({"step": step}, count=2, on_error="continue"),
        "last": make_set("{{ nodes.each.failed }}"),
    }
    first = run_workflow(ana, make_workflow(nodes)).execution_id
    page.goto(f"/app/executions/{first}")
    get_button(page, "Retry").click()
    expect(page.get_by_role("list", name="Will run")).to_contain_text("each.1.step")
    expect(page.get_by_role("dialog")).to_contain_text("Will be reused 1")
    get_button(page, "Start").click()
    ana.execution(wait_for_execution_page(page, other_than=first), wait=30)

    page.goto(f"/app/executions/{first}")
    expect(page.get_by_role("region", name="Retries and reruns")).to_contain_text("Fixed each.1.step")


def test_unknown_outcome_needs_confirmation(server, ana, page):
    """While the retry runs, the page links to it instead of offering another."""
    first = ana.run(make_workflow({"pay": make_shell("touch paid; sleep 100")})).execution_id
    wait_until((server.get_directory(first) / "work" / "paid").exists)
    ana.cancel(first)
    page.goto(f"/app/executions/{first}")
    get_button(page, "Retry").click()
    expect(page.get_by_role("list", name="Needs confirmation")).to_contain_text("pay")
    get_button(page, "Confirm and repeat").click()
    retry = wait_for_execution_page(page, other_than=first)

    page.goto(f"/app/executions/{first}")
    expect(page.get_by_role("link", name="Open the running retry")).to_be_visible()
    ana.cancel(retry)
    expect(get_button(page, "Retry")).to_be_visible(timeout=15_000)


def test_retry_after_lost_response_is_idempotent(ana, page):
    first = run_workflow(ana, make_workflow({"one": make_set(1)})).execution_id

    def drop_response(route):
        route.fetch()
        route.abort()

    page.route("**/retry", drop_response, times=1)
    page.goto(f"/app/executions/{first}")
    get_button(page, "Run from start").click()
    get_button(page, "Start").click()
    expect(page.get_by_role("dialog")).to_contain_text("did not respond")
    [retry] = ana.execution(first).retries
    wait_for_execution(ana, retry)
    get_button(page, "Start").click()
    assert wait_for_execution_page(page, other_than=first) == retry.execution_id
    assert len(ana.execution(first).retries) == 1


def test_completed_iteration_rerun_needs_confirmation(ana, page):
    first = run_workflow(ana, make_workflow({"each": make_loop({"one": make_set(1)}, count=1)})).execution_id
    page.goto(f"/app/executions/{first}?tab=graph&node=each.0")
    expect(page.get_by_role("list", name="Trace rows")).to_contain_text("each.0.one")
    get_button(page, "Rerun iteration 0").click()
    get_button(page, "Repeat it").click()
    assert ana.execution(wait_for_execution_page(page, other_than=first)).rerun_iteration == "each.0"
