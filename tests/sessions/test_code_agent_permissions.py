"""Session grants, credentials files and the tools allow-list, with the real code agents."""

import contextlib

import pytest

from tests.agents.external.test_claude import make_subagent_call
from tests.agents.external.test_opencode import OPENCODE
from tests.support.model import call, say
from tests.support.server import Server, format_table, make_unique_text
from tests.workflows.support import make_agent, make_workflow, run_workflow

# By profile: the name of the shell tool, and its argument.
SHELL_TOOLS = {"claude": ("Bash", "command"), "codex": ("exec_command", "cmd"), "opencode": ("bash", "command")}


@pytest.fixture(scope="module")
def host(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    (project := directory / "project").mkdir()
    common = {"model": "scripted", "base_url": model.base_url(), "api_key_env": "SCRIPTED_KEY", "workspace": "project"}
    claude = common | {"agent": "claude", "base_url": model.base_url("anthropic")}
    config = [
        format_table("workspaces.project", path=project, concurrent=True, members=["*"]),
        format_table("profiles.claude", **claude),
        format_table("profiles.reader", **claude, tools=["Read", "G*"]),
        format_table("profiles.codex", **common, agent="codex"),
        format_table("profiles.opencode", **common, agent="acp", command=[OPENCODE, "acp"]),
    ]
    with contextlib.closing(Server(directory, "".join(config))) as server:
        yield server.start()


@pytest.mark.parametrize("profile", SHELL_TOOLS)
def test_grant_covers_only_approved_command(host, model, profile):
    tool, argument = SHELL_TOOLS[profile]
    (notes := host.directory / "project" / "notes.txt").write_text("kept")
    steps = (
        call(
            tool,
            {argument: command} | ({} if profile == "codex" else {"description": make_unique_text()}),
            id=make_unique_text("call"),
        )
        for command in ("touch a", "touch a", "rm notes.txt")
    )
    model.on(prompt := make_unique_text(), *steps, say("Done."))
    trace_id = host.ana.start(prompt, profile)
    for command, decision in (("touch a", "approved"), ("rm notes.txt", "rejected")):
        [request] = host.ana.wait_for_approvals(trace_id)
        assert command in request.grant.arguments["command"]
        host.ana.decide(trace_id, request.request_id, decision, scope="session")

    [grant] = host.ana.list_grants(host.ana.wait(trace_id).session_id).items
    assert notes.exists()
    assert [event.type for event in host.ana.trace(trace_id).events].count("grant.used") == 1
    assert any(
        row.title.startswith(f"Covered by ana's grant {grant.grant_id}") for row in host.ana.trace(trace_id).rows
    )


@pytest.mark.parametrize(
    ("profile", "read", "path_argument", "search"),
    [("claude", "Read", "file_path", "Grep"), ("opencode", "read", "filePath", "grep")],
)
def test_credentials_read_and_search_need_approval(host, model, profile, read, path_argument, search):
    project, marker = host.directory / "project", make_unique_text("marker")
    (project / ".env").write_text(f"DB_URL={marker}\n")
    (link := project / f"{profile}.txt").symlink_to(".env")
    steps = [
        call(search, {"pattern": "absent"}, id=make_unique_text("call")),
        call(search, {"pattern": "DB_"}, id=make_unique_text("call")),
        call(search, {"pattern": "URL", "path": str(project.parent)}, id=make_unique_text("call")),
        call(read, {path_argument: str(link)}, id=make_unique_text("call")),
    ]
    model.on(prompt := make_unique_text(), *steps, say("Done."))
    trace_id = host.ana.start(prompt, profile)
    for expected in ("DB_", "URL", str(link)):
        [request] = host.ana.wait_for_approvals(trace_id)
        assert expected in request.arguments.values()
        assert request.grant.arguments == {"paths": [".env"]}
        host.ana.decide(trace_id, request.request_id, "rejected")
    assert host.ana.wait(trace_id).status == "completed"
    assert not any(marker in request.text for request in model.requests)


def test_claude_requests_follow_working_directory(host, model):
    (directory := host.directory / "project" / "api").mkdir()
    (directory / "prod.env").write_text("API_HOST=x\n")
    steps = [
        *(
            call("Bash", {"command": command}, id=make_unique_text("call"))
            for command in ("touch a", "cd api", "touch a")
        ),
        call("Grep", {"pattern": "API_", "path": "prod.env"}, id=make_unique_text("call")),
        call("Read", {"file_path": "prod.env"}, id=make_unique_text("call")),
    ]
    model.on(prompt := make_unique_text(), *steps, say("Done."))
    trace_id = host.ana.start(prompt, "claude")
    for expected in (
        {"command": "touch a"},
        {"command": "cd api"},
        {"command": "touch a", "cwd": str(directory)},
        *[{"paths": ["api/prod.env"]}] * 2,
    ):
        [request] = host.ana.wait_for_approvals(trace_id)
        assert request.grant.arguments == expected
        host.ana.decide(trace_id, request.request_id, "approved", scope="session")
    assert host.ana.wait(trace_id).status == "completed"


def test_claude_subagent_is_offered_only_allowed_tools(host, model):
    model.on(prompt := make_unique_text(), make_subagent_call(task := make_unique_text(), "outer"), say("Done."))
    execution = run_workflow(
        host.ana, make_workflow({"ask": make_agent(prompt, "claude", tools=["Agent", "Read"])}), workspace="project"
    )
    assert execution.status == "completed"
    request = model.wait_for(lambda request: task in request.text and prompt not in request.text)
    assert set(request.tools) - {"Agent", "DeferredToolPlaceholder"} == {"Read"}


@pytest.mark.parametrize(
    ("tools", "expected"), [(None, {"Read", "Glob", "Grep"}), (["Read", "Bash"], {"Read"}), ([], set())]
)
def test_claude_is_offered_only_allowed_tools(host, model, tools, expected):
    prompt = make_unique_text()
    execution = run_workflow(
        host.ana, make_workflow({"ask": make_agent(prompt, "reader", tools=tools)}), workspace="project"
    )
    assert execution.status == "completed"
    # Claude Code adds this inert entry to any non-empty list.
    assert set(model.wait_for(lambda request: prompt in request.text).tools) - {"DeferredToolPlaceholder"} == expected


def test_codex_request_shows_unmasked_command(host, model):
    """Codex masks the text in its own request."""
    command = "export PASSWORD=Falcon6677;touch masked"
    model.on(
        prompt := make_unique_text(), call("exec_command", {"cmd": command}, id=make_unique_text("call")), say("Done.")
    )
    trace_id = host.ana.start(prompt, "codex")
    [request] = host.ana.wait_for_approvals(trace_id)
    assert command in request.arguments["command"]
    assert command in request.grant.arguments["command"]
    host.ana.cancel(trace_id)
