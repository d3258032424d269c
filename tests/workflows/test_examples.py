"""Runs the examples with the commands in their comments."""

import json
from pathlib import Path

from tests.support.model import say
from tests.support.server import format_profile, format_table

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def test_examples_run(serve, model, tmp_path):
    for name in json.loads((EXAMPLES / "review.json").read_text())["files"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("print('hello')\n")
    model.on("Triage this support ticket.", say('{"category": "bug", "urgent": true}'))
    server = serve()
    server.configure(
        format_profile("default", model)
        + format_table(
            "workspaces.default",
            path=tmp_path,
            members=["ana"],
            approval="never",
            http_allow=[f"127.0.0.1:{server.port}"],
        )
    )
    ana = server.restart().ana

    def run_example(name, inputs, *arguments, status=0):
        return json.loads(
            server.run_cli("run", EXAMPLES / name, "--inputs", inputs, "--json", *arguments, status=status).stdout
        )

    review = run_example("review.yaml", EXAMPLES / "review.json", "--wait")["outputs"]
    assert "print('hello')" in review["reviews"][0]["findings"]
    assert review["summary"].startswith("echo: Sum up")

    execution_id = run_example("triage.yaml", EXAMPLES / "triage.csv")["executionId"]
    ana.wait_for_approvals(execution_id)
    server.run_cli("approve", execution_id)
    labels = ana.execution(execution_id, wait=30).outputs["labels"]
    assert {label["category"] for label in labels} == {"bug"}
    assert json.loads((tmp_path / "labels.json").read_text()) == labels

    services = [{"name": "up", "url": f"{server.url}/healthz"}, {"name": "down", "url": f"{server.url}/absent"}]
    (file := tmp_path / "services.jsonl").write_text("".join(json.dumps(service) + "\n" for service in services))
    assert (
        run_example("uptime.yaml", file, "--wait", status=3)["outputs"]["report"]
        == "1 of 2 services are up. down is down."
    )


def test_demo_rerun_succeeds_after_restart(serve):
    server = serve(arguments=["--demo"])
    server.run_cli("run", "demo-triage", "--trace-id", "batch", "--wait", status=3)
    server.restart()
    assert "platform" in server.run_cli("rerun", "batch", "each", 4, "--wait").stdout
