"""What the web UI submits, and as whom."""

from playwright.sync_api import expect

from tests.e2e.web.pages import expect_status, get_button, send_message, wait_for_execution_page
from tests.executions.archives.test_retention import expire_execution
from tests.support.browser import sign_in
from tests.support.server import make_unique_text


def open_run_dialog(page, user, definition):
    page.goto(f"/app/workflows/{user.put_workflow(definition, workflow_id=make_unique_text('flow')).workflow_id}")
    get_button(page, "Run…").click()


def upload_table(page, text):
    with page.expect_file_chooser() as chooser:
        get_button(page, "From CSV or TSV…").click()
    chooser.value.set_files({"name": "rows.csv", "mimeType": "text/csv", "buffer": text.encode()})


def test_untouched_inputs_keep_their_defaults(ana, page):
    inputs = {
        "force": {"type": "boolean", "default": None},
        "target": {"type": "string", "enum": ["production", "staging"], "default": None},
        "note": {"type": "string", "default": None},
        "limit": {"type": "integer", "default": 5},
    }
    nodes = {"it": {"type": "set", "value": "{{ inputs }}"}}
    open_run_dialog(page, ana, {"inputs": inputs, "nodes": nodes})
    get_button(page, "Run").click()
    output = ana.execution(wait_for_execution_page(page), wait=30).nodes["it"].output
    assert output == {"value": {"force": None, "target": None, "note": None, "limit": 5}}


def test_uploaded_table_shows_summary_and_failures(server, open_page):
    user = server.get_user(make_unique_text("user"))
    page = open_page(server, user)
    divide = {"type": "set", "value": "{{ 1 / (item.amount | int) }}"}
    loop = {"type": "loop", "for_each": "{{ inputs.rows }}", "on_error": "continue", "nodes": {"divide": divide}}
    open_run_dialog(page, user, {"inputs": {"rows": {"type": "array"}}, "nodes": {"each": loop}})
    upload_table(page, "id,amount\na,0\nb,20\nTotal,20")
    expect(page.get_by_role("dialog")).to_contain_text("line 4")
    get_button(page, "Skip totals").click()
    expect(page.get_by_role("dialog").get_by_role("definition")).to_have_text(["2", "id, amount", "b, 20"])
    get_button(page, "Run").click()
    expect_status(page, "partly failed")

    user.run_turn("another execution")
    page.goto("/app/executions")
    expect(page.locator("tbody .status")).to_have_text(["completed", "partly failed"])
    page.get_by_label("Status").select_option("With failed iterations")
    expect(page.locator("tbody .status")).to_have_text(["partly failed"])


def test_rejected_table_blocks_run_until_edited(ana, page):
    nodes = {"it": {"type": "set", "value": "{{ inputs.rows }}"}}
    open_run_dialog(page, ana, {"inputs": {"rows": {"type": "array", "default": ["default"]}}, "nodes": nodes})
    upload_table(page, "id,amount\na")
    expect(page.get_by_role("alert")).to_contain_text("line 2")
    expect(page.locator("#input-rows:invalid")).to_be_empty()
    page.get_by_label("rows").fill('["typed"]')
    get_button(page, "Run").click()
    assert ana.execution(wait_for_execution_page(page), wait=30).nodes["it"].output == {"value": ["typed"]}


def test_draft_keeps_its_profile_and_workspace(ana, page):
    page.goto("/app/chat")
    page.get_by_label("Profile").select_option("always_ask")
    page.get_by_label("Workspace").select_option("project")
    page.get_by_role("textbox", name="Message").fill(make_unique_text())
    page.reload()
    with (
        page.expect_request("**/v1/agent/chat"),
        page.expect_request(lambda request: request.method == "POST") as created,
    ):
        get_button(page, "Send").click()
    assert created.value.post_data_json == {"providerProfile": "always_ask", "workspace": "project"}


def test_page_never_sends_as_another_user(server, page):
    other = server.get_user(make_unique_text("user"))
    page.goto("/app/chat")
    expect(page.locator(".account")).to_have_text("ana")
    page.route("**/approvals", lambda route: None)
    page.route("**/v1/agent/sessions?*", lambda route: None)
    sign_in(page.context, server.url, other.key)
    send_message(page, "written by the first user")
    expect(page.locator(".account")).to_have_text(other.name)
    assert other.sessions().items == []


def test_unpin_warns_of_expiry(server, ana, page):
    result = ana.run_turn(make_unique_text())
    ana.pin(result.trace_id)
    expire_execution(server, result, trace=True)
    page.goto(f"/app/executions/{result.execution_id}")
    get_button(page, "Unpin").click()
    expect(page.get_by_text("Pin it to keep it")).to_be_visible()
