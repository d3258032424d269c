import asyncio
import contextlib
import json

from tests.support.server import Server, format_profile, format_table
from wakeline.config import Config
from wakeline.maintenance.doctor import run_checks


def test_doctor_reports_problems_without_secrets(model, tmp_path):
    def run_doctor(status=1):
        """Returns the detail of each failed check."""
        process = server.run_cli("doctor", *server.store_options, "--json", status=status)
        assert server.env["SCRIPTED_KEY"] not in process.stdout
        return {item["check"]: item["detail"] for item in json.loads(process.stdout)["items"] if not item["ok"]}

    with contextlib.closing(Server(tmp_path, format_profile("test", model))) as server:
        assert run_doctor(status=0) == {}

        server.configure(
            format_profile("keyless", model, api_key_env="UNSET") + format_table("workspaces.lost", path="nowhere")
        )
        (server.data_dir / "secret.key").write_text("ab" * 32)
        server.env["PATH"] = str(tmp_path)
        failures = run_doctor()
        assert failures.keys() == {"store and key", "sandbox", "workspace lost", "profile keyless"}
        assert "was encrypted with the key" in failures["store and key"]
        assert "UNSET is not set" in failures["profile keyless"]

        tables = format_table("notify", url_env="UNSET") + format_table("mcp.gone", command=["no-such-program"])
        server.configure(tables + format_table("workspaces.file", path=server.config_file, secrets=["UNSET"]))
        assert run_doctor().keys() >= {"notify", "mcp gone", "workspace file", "secret UNSET of file"}

        server.configure(format_table("archive", tll="1d"))
        assert "line 2" in run_doctor()["config"]


def test_doctor_creates_no_store(tmp_path):
    assert asyncio.run(run_checks(Config(), tmp_path))[0].ok
    assert list(tmp_path.iterdir()) == []
