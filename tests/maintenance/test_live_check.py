import contextlib
import json

from tests.support.model import ScriptedModel, call, fail, say
from tests.support.server import Server, format_profile, format_table
from wakeline.cli.live_check import FILE_NAME, PROMPT


def choose_response(request):
    if "REJECT-KEY" in request.text:
        return fail(401, "bad key")
    if "NO-TOOLS" in request.text:
        return say("I cannot read files.")
    if "WRITE" in request.text:
        return say("Done.") if request.results else call("shell", {"command": "touch touched"})
    return say(request.results[0]) if request.results else call("read_file", {"path": FILE_NAME})


def test_live_check_reports_each_profile(tmp_path):
    with ScriptedModel() as model:
        model.on(PROMPT, choose_response, choose_response)
        config = [
            format_profile("working", model, "anthropic"),
            format_profile("rejected", model, instructions="REJECT-KEY"),
            format_profile("toolless", model, instructions="NO-TOOLS"),
            format_profile("unsandboxed", model, instructions="WRITE", approval="never", workspace="open"),
            format_table("workspaces.open", path=tmp_path, sandbox="none"),
        ]
        with contextlib.closing(Server(tmp_path, "".join(config))) as server:
            output = server.run_cli("doctor", "--live", *server.store_options, "--json", status=1).stdout
            assert server.run_sql("SELECT count(*) FROM commands") == [(0,)]

    findings = {item["check"]: (item["ok"], item["detail"]) for item in json.loads(output)["items"]}
    for name, expected_ok, expected_text in (
        ("working", True, f"called read_file: {FILE_NAME} (success), 24 input tokens (8 cached), 10 output tokens"),
        ("rejected", False, "credential_rejected"),
        ("toolless", False, "the model called no tool"),
        ("unsandboxed", False, "called shell: touch touched (rejected)"),
    ):
        ok, detail = findings[f"profile {name}, live"]
        assert (ok, expected_text in detail) == (expected_ok, True), detail
    assert not (tmp_path / "touched").exists()
    assert "warning" not in findings["profile rejected, live"][1]
