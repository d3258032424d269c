"""Editing, running and rerunning workflows."""

import re

from playwright.sync_api import expect

from tests.e2e.web.pages import (
    double_click,
    expect_rows,
    expect_status,
    get_button,
    get_rows,
    open_tab,
    wait_for_execution_page,
)
from tests.support.model import fail, respond_in_order, say
from tests.support.server import make_unique_text


def make_batch(body, **settings):
    return {"name": "batch", "nodes": {"each": {"type": "loop", "nodes": body, **settings}}}


def type_definition(page, definition):
    editor = page.get_by_role("textbox", name="Definition")
    editor.press("Control+a")
    editor.press("Backspace")
    page.keyboard.insert_text(definition)


def test_validate_save_and_run_workflow(ana, page):
    """Two runs of one workflow each show only their own inputs and rows."""
    name = make_unique_text("flow")
    definition = f"""name: {name}
inputs: {{who: {{type: string}}}}
nodes:
  gate: {{type: approval, message: "Greet {{{{ inputs.who }}}}?"}}
  greet: {{type: set, needs: [gate], value: "Hello, {{{{ inputs.who }}}}"}}
"""
    page.goto("/app/workflows")
    page.get_by_role("link", name="New workflow").click()
    graph = page.get_by_role("region", name="Graph")
    type_definition(page, definition.replace("[gate]", "[gaet]"))
    expect(page.get_by_role("list", name="Problems")).to_contain_text(re.compile("Line 5.*gaet"))
    expect(get_button(page, "Save")).to_be_disabled()
    type_definition(page, definition)
    expect(graph.locator("strong")).to_have_text(["gate", "greet"])
    page.reload()
    get_button(page, "Save").click()
    expect(page.get_by_text("version 1")).to_be_visible()
    assert ana.workflow(name).definition == definition

    runs = []
    for guest in ("first-guest", "second-guest"):
        page.goto(f"/app/workflows/{name}")
        get_button(page, "Run…").click()
        page.get_by_label("who").fill(guest)
        get_button(page, "Run").click()
        runs.append(wait_for_execution_page(page))
        expect(graph.get_by_role("button")).to_contain_text(["running", "pending"])
        get_button(page, "Approve").click()
        expect(graph.get_by_role("button")).to_contain_text(["completed", "completed"])

    page.goto(f"/app/executions/{runs[0]}")
    expect_rows(page, ana.trace(runs[0]).rows)
    expect(page.locator("figure", has_text="Inputs")).to_contain_text("first-guest")
    assert "second-guest" not in page.content()


def test_rerun_failed_iteration_from_grid(ana, model, page):
    flaky = make_unique_text()
    model.on(flaky, respond_in_order(fail(400, "not today"), say("fixed")))
    judge = {"judge": {"type": "agent", "profile": "test", "prompt": "{{ item }}"}}
    batch = make_batch(
        judge, for_each=["a", flaky, "c"], concurrency=3, on_error="continue", output="{{ nodes.judge.text }}"
    )
    parent = ana.wait(ana.run(definition=batch).execution_id).execution_id

    page.goto(f"/app/executions/{parent}")
    # The iterations ran concurrently, but the rows are grouped by iteration.
    grouped = sorted(ana.trace(parent).rows, key=lambda row: (row.kind == "terminal", row.node_id or ""))
    expect_rows(page, grouped)
    page.get_by_role("link", name="open the grid").click()
    get_button(page, "Iteration 1, failed").click()
    page.reload()
    expect(page.get_by_role("region", name="Node")).to_contain_text("not today")
    get_button(page, "Iteration 1, failed").click()
    get_button(page, "Rerun iteration 1").click()

    rerun = wait_for_execution_page(page, other_than=parent)
    expect(page.locator("figure", has_text="Outputs")).to_contain_text("fixed")
    assert (ana.execution(rerun).rerun_of, ana.execution(parent).failed_iterations) == (parent, 1)
    open_tab(page, "Archive")
    expect(page.get_by_label("Node")).to_have_text("each.1.judge")


def test_large_trace_renders_incrementally(ana, page):
    """The first rows of 20,000 events render before the later pages load, and the end is reachable."""
    batch = make_batch({"note": {"type": "set", "value": "{{ index }}"}}, count=5000, concurrency=50)
    execution = ana.wait(ana.run(definition=batch).execution_id).execution_id
    assert ana.inspect(execution).event_count > 20_000

    blocked_routes = []
    page.route(re.compile(r"/trace\?afterSeq=[1-9]"), lambda route: blocked_routes.append(route), times=1)
    with page.expect_request(re.compile(r"/trace\?afterSeq=[1-9]")):
        page.goto(f"/app/executions/{execution}")
    expect_status(page, "completed")
    expect(get_rows(page).first).to_contain_text("Request")
    expect(page.get_by_text("loading more")).to_be_visible()
    blocked_routes[0].continue_()

    expect(page.get_by_text("10,003 rows, ")).to_be_visible()
    get_rows(page).first.press("End")
    expect(get_rows(page).last).to_have_text("Completed")
    expect(get_rows(page).last).to_be_in_viewport()
    assert get_rows(page).count() < 100

    link = get_rows(page).nth(-2).get_attribute("href")
    page.goto(link)
    expect(page.locator(f".row[aria-current=true][href='{link}']")).to_be_in_viewport()


def test_enum_input_is_sent_verbatim(page):
    page.goto("/app/workflows/~new")
    type_definition(
        page, 'name: gaps\ninputs: {gap: {type: string, enum: [", ", "-"]}}\nnodes: {it: {type: set, value: 1}}'
    )
    expect(page.get_by_role("region", name="Graph").locator("strong")).to_have_text(["it"])
    get_button(page, "Run…").click()
    page.get_by_label("gap", exact=True).select_option(index=1)
    with page.expect_request("**/executions") as request:
        get_button(page, "Run").click()
    assert request.value.post_data_json["inputs"] == {"gap": ", "}


def test_double_click_decides_one_request(ana, page):
    run = ana.run({"nodes": {name: {"type": "approval", "message": "Go?"} for name in "ab"}}).execution_id
    ana.wait_for_approvals(run, 2)
    page.goto(f"/app/executions/{run}")
    approve = get_button(page, "Approve")
    double_click(page, approve.first, between_clicks=lambda: expect(approve).to_have_count(1))
    get_button(page, "Reject").click()
    assert ana.wait(run).error.code == "approval_rejected"


def test_nested_failures_can_be_found_and_rerun(ana, page):
    failing = make_batch({"it": {"type": "set", "value": "{{ item.absent }}"}}, count=1, on_error="continue")
    subflow_id = ana.put_workflow(failing, workflow_id=make_unique_text("flow")).workflow_id
    parent = ana.wait(
        ana.run(make_batch({"call": {"type": "subflow", "workflow": subflow_id}}, count=2)).trace_id
    ).execution_id
    page.goto(f"/app/executions/{parent}")
    expect_rows(page, ana.trace(parent).rows)
    page.get_by_role("link", name="open the grid").click()
    expect(get_button(page, "Iteration 0, failed")).to_be_visible()

    page.get_by_role("region", name="Graph").get_by_role("button", name="each 2 failed inside").click()
    get_button(page, "each.1.call.each 1 failed").click()
    get_button(page, "Rerun iteration 0").click()
    assert ana.execution(wait_for_execution_page(page, other_than=parent)).rerun_iteration == "each.1.call.each.0"


def test_concurrent_save_blocks_run_and_overwrite(ana, page):
    name, text = make_unique_text("flow"), "nodes: {it: {type: set, value: %d}}"
    ana.put_workflow(text % 1, workflow_id=name)
    page.goto(f"/app/workflows/{name}")
    get_button(page, "Run…").click()
    ana.put_workflow(text % 2, workflow_id=name)
    get_button(page, "Run").click()
    expect(page.get_by_role("dialog")).to_contain_text("Version 2 was saved elsewhere")
    get_button(page, "Go back").click()

    type_definition(page, "")
    page.keyboard.type(text % 3)
    get_button(page, "Save").click()
    expect(page.get_by_text("Version 2 was saved elsewhere")).to_be_visible()
    page.reload()
    with page.expect_response(lambda response: response.request.method == "PUT") as saved:
        get_button(page, "Save").click()
    assert (saved.value.status, ana.workflow(name).definition) == (409, text % 2)
    get_button(page, "Replace version 2").click()
    expect(page.get_by_text("version 3")).to_be_visible()
    assert ana.workflow(name).definition == text % 3


def test_admin_cannot_repeat_other_users_run(server, ana, open_page):
    """The page offers no retry, no rerun and no link to the admin's workflow of the same name."""
    name = ana.put_workflow(
        make_batch({"it": {"type": "set", "value": 1}}, count=1), workflow_id=make_unique_text("flow")
    ).workflow_id
    run = ana.wait(ana.run(workflow_id=name).trace_id).execution_id
    for user, expected_count in ((ana, 1), (server.admin, 0)):
        page = open_page(server, user)
        page.goto(f"/app/executions/{run}?tab=graph&node=each.0")
        expect(page.locator(".account")).to_have_text(user.name)
        expect(page.get_by_role("heading", name="Iteration 0")).to_be_visible()
        for locator in (
            get_button(page, "Retry"),
            get_button(page, "Rerun iteration 0"),
            page.get_by_role("link", name=name),
        ):
            expect(locator).to_have_count(expected_count)
