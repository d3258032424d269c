"""Wakeline installed outside the checkout, with only its declared dependencies."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.model import call, say
from tests.support.server import Server, format_profile, make_unique_text

ROOT = Path(__file__).parents[3]
UV = Path(sys.executable).with_name("uv")


def run_command(*command, cwd=None):
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr


def build_wheel(directory):
    run_command(UV, "build", "--out-dir", directory / "dist", ROOT)
    return next((directory / "dist").glob("*.whl"))


def get_git_url(directory):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", [build_wheel, get_git_url])
def test_installed_package_runs_turn(source, tmp_path, model):
    python = tmp_path / "venv/bin/python"
    run_command(UV, "venv", "--python", sys.executable, tmp_path / "venv", cwd=tmp_path)
    options = "--python", python, "--constraint", ROOT / "constraints.txt"
    run_command(UV, "pip", "install", *options, source(tmp_path), cwd=tmp_path)
    prompt = make_unique_text()
    model.on(prompt, call("shell", {"command": "echo $((6 * 7))"}), lambda request: say(request.results[0].strip()))

    server = Server(
        tmp_path, format_profile("test", model), arguments=["--demo"], program=[python.with_name("wakeline")]
    )
    with contextlib.closing(server):
        server.start()
        assert server.run_cli("send", prompt, "--profile", "test", "--wait").stdout == "42\n"
        assert "INV-4411" in server.run_cli("send", "hello", "--profile", "demo", "--wait").stdout
        assert "/app/assets/" in server.ana.http.get("/app/").text
