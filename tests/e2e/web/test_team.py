"""The inbox, usage, audit and diff pages, and the web UI behind nginx with TLS."""

import os
import re
import shutil
import socket
import subprocess
import threading

from playwright.sync_api import expect

from cluster.process import reserve_port
from tests.e2e.docs.pages import list_blocks
from tests.e2e.web.pages import get_button, send_message
from tests.sessions.test_workspace_changes import run_git
from tests.support.model import block_until, call, calls, say
from tests.support.server import format_profile, format_table, make_unique_text, wait_until


def test_inbox_approval_shows_in_diff_usage_audit(serve, model, open_page, tmp_path):
    run_git(tmp_path, "init", "-q")
    server = serve(
        format_profile("test", model) + "price = {input = 0, output = 200000}\n",
        format_table("workspaces.default", path=tmp_path, members=["ana"]),
    )
    prompt = make_unique_text()
    model.on(prompt, call("write_file", {"path": "page.html", "content": "<b>bold</b>\n"}), say("done"))
    trace_id = server.ana.start(prompt)
    page = open_page(server, server.ana)
    page.goto("/app/inbox")
    get_button(page, "Approve").click()
    expect(page.get_by_text("No pending approvals")).to_be_visible()

    result = server.ana.wait(trace_id)
    page.goto(f"/app/chat/{result.session_id}")
    page.get_by_role("link", name="1 file changed").click()
    expect(page.locator("[data-kind=added][data-after='1']")).to_have_text(["+<b>bold</b>"])
    page.get_by_role("link", name="Usage").click()
    expect(page.get_by_role("region", name="Cost")).to_contain_text("$2.00")
    get_button(page, "Profile").click()
    expect(page.get_by_role("table")).to_contain_text("test")
    page.get_by_role("link", name="Audit").click()
    page.get_by_label("Action").select_option("approval.approved")
    expect(page.locator("tbody tr")).to_contain_text(["approval.approved"])
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_label("Actor").fill("admin")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="Clear the filters").click()
    page.get_by_role("link", name=result.execution_id).click()
    expect(page).to_have_url(re.compile(f"/executions/{result.execution_id}"))


def test_web_ui_works_behind_documented_nginx(serve, model, open_page, tmp_path):
    """Sign-in, chat and the WebSocket stream work through TLS."""
    port, prompt, release = reserve_port(), make_unique_text(), threading.Event()
    public_url = f"https://127.0.0.1:{port}"
    server = serve(format_profile("test", model), format_table("server", public_url=public_url))
    certificate = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    subprocess.run([*certificate.split(), "-out", "cert.pem", "-keyout", "key.pem"], cwd=tmp_path, check=True)
    [site] = [block.text for block in list_blocks("nginx")]
    for documented, actual in {
        "443": f"127.0.0.1:{port}",
        ":8420": f":{server.port}",
        "/etc/ssl/wakeline": tmp_path,
    }.items():
        site = site.replace(documented, str(actual), 2 if "/" in documented else 1)
    temp_paths = "".join(
        f"{kind}_temp_path {tmp_path};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    main = "daemon off; master_process off; pid nginx.pid; events {}"
    (tmp_path / "nginx.conf").write_text(f"{main} http {{ access_log off; {temp_paths} {site} }}")
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"], env={}) as nginx:
        try:
            wait_until(is_listening)
            model.on(
                prompt,
                block_until(release, calls(call("list_files"), text="Looking.")),
                block_until(threading.Event(), say("x")),
            )
            page = open_page(server, ignore_https_errors=True)
            page.goto(server.run_cli("user", "link", "ana", *server.store_options).stdout.strip())
            with page.expect_websocket() as opened:
                send_message(page, prompt)
            assert opened.value.url == f"wss://127.0.0.1:{port}/ws/executions"
            release.set()
            expect(page.get_by_role("list", name="Trace rows")).to_contain_text("list_files")
            assert [(cookie["secure"], cookie["httpOnly"]) for cookie in page.context.cookies()] == [(True, True)]
        finally:
            nginx.terminate()
