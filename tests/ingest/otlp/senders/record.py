"""Installs each sender, runs it against the scripted model, and writes its OTLP requests to recordings/."""

import argparse
import base64
import gzip
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distributions, version
from importlib.resources import files
from pathlib import Path

from codex_cli_bin import bundled_codex_path
from google.protobuf.json_format import MessageToDict

from tests.ingest.otlp.senders.model import respond
from tests.ingest.otlp.senders.recipes import REQUEST_TYPES, load_recipes
from tests.support.model import ScriptedModel

ID_FIELDS = ("traceId", "spanId", "parentSpanId")
# Tool schemas, vendors' prompts, source locations, and facts about the recording machine.
OMITTED_ATTRIBUTES = re.compile(
    r"gen_ai\.tool\.(definitions|json_schema)|llm\.(tools|request\.functions)\.|ai\.prompt\.tools|tool\.parameters"
    r"|haystack\.(agent\.(tools|state_schema)|component\.\w+_spec)"
    r"|model_request_parameters|(code|thread|host|os|process)\.|(busy|idle)_ns$|target$|user\.(id|email)"
)
AGENT_PACKAGES = {"claude-code": "claude-agent-sdk", "codex": "openai-codex-cli-bin"}


class ExportHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self._read_body()
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        if self.path in REQUEST_TYPES:
            document = MessageToDict(REQUEST_TYPES[self.path].FromString(body), use_integers_for_enums=True)
            self.server.exports.append(
                {
                    "path": self.path,
                    "authorization": self.headers["Authorization"],
                    "body": normalize_document(document),
                }
            )
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def _read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"]))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        return body

    def log_message(self, *_):
        pass


def normalize_document(value):
    """Converts protobuf's JSON to OTLP's, which has hex ids, and drop OMITTED_ATTRIBUTES."""
    if isinstance(value, list):
        return [normalize_document(item) for item in value if not OMITTED_ATTRIBUTES.match(item.get("key", ""))]
    if isinstance(value, dict):
        return {
            key: base64.b64decode(item).hex() if key in ID_FIELDS else normalize_document(item)
            for key, item in value.items()
        }
    return value


def drop_repeated_spans(body):
    """Of the hundreds of spans that Codex sends, keep those with GenAI attributes, and one of each other name."""
    names = set()
    for source in body.get("resourceSpans", ()):
        for scope in source["scopeSpans"]:
            if scope["scope"]["name"].startswith("codex"):
                spans, scope["spans"] = scope["spans"], []
                for span in spans:
                    if span["name"] not in names or "gen_ai" in str(span):
                        scope["spans"].append(span)
                    names.add(span["name"])


def install_sender(recipe, directory):
    """Installs the recipe's packages into `directory`, unless they are already there."""
    marker = directory / "installed"
    if marker.exists() and marker.read_text() == recipe.packages:
        return
    shutil.rmtree(directory, ignore_errors=True)
    packages = shlex.split(recipe.packages)
    if recipe.program.suffix == ".py":
        subprocess.run(["uv", "venv", "-q", "--python", sys.executable, directory], check=True)
        subprocess.run(["uv", "pip", "install", "-q", "--python", directory / "bin/python", *packages], check=True)
    elif recipe.program.suffix == ".mjs":
        (directory / "bin").mkdir(parents=True)
        subprocess.run(["npm", "install", "--silent", "--no-audit", "--prefix", directory, *packages], check=True)
        (directory / "bin/node").symlink_to(shutil.which("node"))
    else:
        (directory / "bin").mkdir(parents=True)
        (directory / "bin/codex").symlink_to(bundled_codex_path())
        (directory / "bin/claude").symlink_to(files("claude_agent_sdk") / "_bundled/claude")
    marker.write_text(recipe.packages)


def get_versions(recipe, directory):
    if package := AGENT_PACKAGES.get(recipe.name):
        return {package: version(package)}
    names = [re.match(r"@?[\w/-]+", requirement)[0] for requirement in shlex.split(recipe.packages)]
    if recipe.program.suffix == ".mjs":
        manifests = (json.loads((directory / "node_modules" / name / "package.json").read_text()) for name in names)
        return {manifest["name"]: manifest["version"] for manifest in manifests}
    search_path = [str(path) for path in directory.glob("lib/*/site-packages")]
    return {name: next(iter(distributions(name=name, path=search_path))).version for name in names}


def run_sender(recipe, directory, home, model, collector_url, api_key="KEY"):
    """Runs the recipe and then its program, with a clean environment."""
    program = directory / f"main{recipe.program.suffix}"
    program.write_text(recipe.code_setup + recipe.program.read_text())
    interpreter = {".py": "python", ".mjs": "node", ".sh": "bash"}[program.suffix]
    (home / ".codex").mkdir()
    environment = {
        "PATH": f"{directory}/bin:{os.defpath}",
        "HOME": str(home),
        "WAKELINE_URL": collector_url,
        "WAKELINE_API_KEY": api_key,
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY"), "dummy"),
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), model.base_url("openai-chat")),
        "ANTHROPIC_BASE_URL": model.base_url("anthropic"),
        "GOOGLE_GEMINI_BASE_URL": model.base_url("google"),
        **dict.fromkeys(("DO_NOT_TRACK", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"),
        **dict.fromkeys(("AGNO_TELEMETRY", "HAYSTACK_TELEMETRY_ENABLED"), "false"),
    }
    script = f"{recipe.shell_setup}{interpreter} {shlex.quote(str(program))}"
    subprocess.run(
        ["bash", "-ec", script], env=environment, cwd=home, stdin=subprocess.DEVNULL, timeout=300, check=True
    )


def record_sender(recipe, directory):
    with (
        ScriptedModel(respond) as model,
        ThreadingHTTPServer(("127.0.0.1", 0), ExportHandler) as collector,
        tempfile.TemporaryDirectory() as home,
    ):
        collector.exports = []
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        try:
            run_sender(recipe, directory, Path(home), model, f"http://127.0.0.1:{collector.server_port}")
        finally:
            collector.shutdown()
    for export in collector.exports:
        drop_repeated_spans(export["body"])
    header = {"recipe": recipe.digest, "versions": get_versions(recipe, directory)}
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in (header, *collector.exports))
    for local, neutral in {home: "/home/user", directory: "/opt/sender", f'"{socket.gethostname()}"': '"host"'}.items():
        text = text.replace(str(local), neutral)
    recipe.recording_path.write_text(text)
    print(f"Recorded {recipe.name}: {len(collector.exports)} requests, {len(text):,} bytes")


def main():
    recipes = load_recipes()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(recipes)}")
    parser.add_argument("--environments", type=Path, help="a directory in which installed senders are kept and reused")
    parser.add_argument("--install-only", action="store_true", help="so that a second run needs no network")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in arguments.names or recipes:
            directory = (arguments.environments or Path(temporary_directory)).resolve() / name
            install_sender(recipes[name], directory)
            if not arguments.install_only:
                record_sender(recipes[name], directory)


if __name__ == "__main__":
    main()
