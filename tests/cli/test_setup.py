"""The first commands on a fresh machine, and server starts that are rejected."""

import contextlib
import json
import os
import re
import stat
import subprocess

import pytest

from tests.support.model import call, say
from tests.support.server import WAKELINE, User, make_unique_text
from wakeline.crypto.keys import KEY_FILE_NAME


class HomeDirectory:
    """Runs the CLI with an empty directory as its home and working directory."""

    def __init__(self, directory):
        self.directory = directory
        self._options = {"env": {"PATH": os.environ["PATH"], "HOME": str(directory)}, "cwd": directory, "text": True}

    def run_cli(self, *arguments, status=0):
        process = subprocess.run([*WAKELINE, *arguments], capture_output=True, check=False, timeout=60, **self._options)
        assert process.returncode == status, process.stderr
        return process

    @contextlib.contextmanager
    def run_server(self, *arguments):
        argv = [*WAKELINE, "serve", "--port", "0", *arguments]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, **self._options) as process:
            try:
                yield re.search(r"http://[\d.:]+", process.stdout.readline())[0], process.stdout
            finally:
                process.kill()


@pytest.fixture
def home(tmp_path):
    return HomeDirectory(tmp_path)


def test_demo_then_init_with_own_model(home, model):
    with home.run_server("--demo") as (url, output):
        key = next(match[0] for line in output if (match := re.search(r"wlk_[\w-]+", line)))
        with User(url, "admin", key) as admin:
            assert (demo := admin.run_turn("hello", "demo")).status == "completed"
        assert "Another server" in home.run_cli("serve", "--port", "0", status=1).stderr

    (home.directory / "notes.txt").write_text("mine")
    assert "--model" in home.run_cli("init", status=1).stderr
    init_output = json.loads(
        home.run_cli("init", "--model", "ollama:qwen3", "--base-url", model.base_url(), "--json").stdout
    )
    assert "exists already" in home.run_cli("init", "--model", "ollama:qwen3", status=1).stderr
    model.on(
        prompt := make_unique_text(), call("read_file", {"path": "notes.txt"}), lambda request: say(request.results[0])
    )
    with home.run_server() as (url, _), User(url, "admin", init_output["apiKey"]) as admin:
        assert "mine" in admin.run_turn(prompt, init_output["profile"]).reply.content
        assert admin.result(demo.trace_id).reply == demo.reply


def test_store_created_by_user_add_needs_its_key(home):
    key = home.run_cli("user", "add", "ana", "--data-dir", "data").stdout
    assert re.fullmatch(r"wlk_[\w-]+\n", key)
    assert stat.S_IMODE((home.directory / "data").stat().st_mode) == 0o700
    with home.run_server("--demo", "--data-dir", "data") as (url, _), User(url, "ana", key.strip()) as ana:
        assert ana.run_turn("hello", "demo").status == "completed"

    key_file, serve_arguments = home.directory / "data" / KEY_FILE_NAME, ("serve", "--port", "0", "--data-dir", "data")
    key_file.write_text("ab" * 32)
    assert "secret_key_wrong" in home.run_cli(*serve_arguments, status=1).stderr
    key_file.unlink()
    assert "secret_key_missing" in home.run_cli(*serve_arguments, status=1).stderr
    assert not key_file.exists()
