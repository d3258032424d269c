"""The content of a credentials file reaches a model only with approval."""

import pytest

from tests.support.model import call, say
from tests.support.server import make_unique_text
from wakeline.tools.builtin.search import find_matching_credentials_files
from wakeline.tools.files.credentials import resolve_credentials_file
from wakeline.tools.files.filesystem import WorkspaceFilesystem

PRIVATE_KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\nDB_KEY\n"
CREDENTIALS_FILES = {
    **dict.fromkeys((".env", ".env.production", "api/prod.env", ".ENV", ".npmrc", ".aws/credentials"), "DB_URL=x\n"),
    "deploy": PRIVATE_KEY,
    "tls/server.pem": f"-----BEGIN CERTIFICATE-----\n{PRIVATE_KEY}",
    "project-1234.json": f'{{"private_key": "{PRIVATE_KEY}"}}',
}
ORDINARY_FILES = {
    **dict.fromkeys((".env.example", "env.py", ".environment.md", "credentials.py", "id_rsa.pub"), "DB_URL=x\n"),
    "ca.pem": "-----BEGIN CERTIFICATE-----\nDB_CA\n",
}


@pytest.fixture
def sample_files(harness):
    for path, content in (CREDENTIALS_FILES | ORDINARY_FILES).items():
        (harness.root / path).parent.mkdir(exist_ok=True)
        (harness.root / path).write_text(content)


def test_detection_by_name_content_and_symlink(harness, sample_files):
    (harness.root / "notes.txt").symlink_to(".env")
    (harness.root / ".env.local").symlink_to("env.py")
    (harness.root / "cloud").symlink_to(".aws")
    expected = {
        **{path: path for path in CREDENTIALS_FILES},
        **dict.fromkeys([*ORDINARY_FILES, "missing/.env", "../.env", ".", "\0"]),
        "notes.txt": ".env",
        ".env.local": "env.py",
        "cloud/credentials": ".aws/credentials",
        f"{harness.root}/api/../.env": ".env",
    }
    assert {
        path: resolve_credentials_file(WorkspaceFilesystem(harness.workspace), path) for path in expected
    } == expected


def test_search_skips_and_names_credentials_files(harness, sample_files):
    *matches, note = harness.get_output("search_files", pattern="DB_").splitlines()
    assert {match.partition(":")[0] for match in matches} == ORDINARY_FILES.keys()
    assert "not searched" in note and all(path in note for path in CREDENTIALS_FILES)
    (harness.root / "notes.txt").symlink_to(".env")
    for arguments in ({"path": ".env"}, {"path": "notes.txt"}, {"glob": ".env"}):
        result = harness.get_output("search_files", pattern="DB_", **arguments)
        assert "not searched: .env." in result and "DB_URL" not in result


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_external_search_prediction(harness, encoding):
    """Matches are predicted in each encoding, and for a search that starts in a parent directory."""
    (harness.root / ".env").write_text("DB_URL=x\n", encoding)
    matches = {
        path: find_matching_credentials_files(harness.workspace, path, "^DB_") for path in (".", "..", "/", "/usr")
    }
    assert matches == {".": [".env"], "..": [".env"], "/": [".env"], "/usr": []}


def test_read_needs_approval_per_file(ana, model):
    marker = make_unique_text("marker")
    setup = call("shell", {"command": f"echo allowed > .env; echo {marker[::-1]} | rev > .npmrc; ln -s .env a"})
    edit = call("edit_file", {"path": ".npmrc", "old_text": "m", "new_text": "n"})
    reads = (call("read_file", {"path": path}) for path in ("a", ".env", ".npmrc"))
    model.on(prompt := make_unique_text(), setup, *reads, edit, say("Done."))
    trace_id = ana.start(prompt)

    [request] = ana.wait_for_approvals(trace_id)
    assert request.arguments == {"path": "a"}
    assert (request.grant.kind, request.grant.arguments) == ("credentials", {"paths": [".env"]})
    ana.decide(trace_id, request.request_id, "approved", scope="session")
    for tool in ("read_file", "edit_file"):
        [request] = ana.wait_for_approvals(trace_id)
        assert (request.tool, request.grant.arguments) == (tool, {"paths": [".npmrc"]})
        ana.decide(trace_id, request.request_id, "rejected")

    assert ana.wait(trace_id).status == "completed"
    last_request = model.wait_for(lambda request: request.prompt == prompt and request.step == 5)
    assert last_request.results[1:3] == ["allowed\n"] * 2
    assert marker not in last_request.text


def test_approval_never_reads_without_asking(ana, model):
    steps = call("write_file", {"path": ".env", "content": "A=1"}), call("read_file", {"path": ".env"})
    model.on(prompt := make_unique_text(), *steps, lambda request: say(request.results[-1]))
    assert ana.run_turn(prompt, "never_ask").reply.content == "A=1"
