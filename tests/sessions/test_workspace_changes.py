import asyncio
import os
import subprocess

import pytest

from tests.support.model import call, say
from tests.support.secrets import PLANTED_SECRETS
from tests.support.server import (
    WAKELINE,
    find_processes_named,
    format_profile,
    format_table,
    make_unique_text,
    wait_until,
)
from wakeline.config import Workspace
from wakeline.tools.base import ExecutionWorkspace
from wakeline.tools.changes import find_repository, track_changes


def run_git(directory, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
    env = {"PATH": os.environ["PATH"], "HOME": str(directory)}
    return subprocess.check_output(["git", *identity, *arguments], cwd=directory, env=env)


def format_config(model, path):
    workspace = format_table("workspaces.default", path=path, members=["*"])
    return format_profile("test", model, approval="never") + workspace


@pytest.mark.parametrize("sandbox", ["auto", "none"])
def test_diff_has_only_turn_edits(serve, model, tmp_path, sandbox):
    """Recording it neither changes the repository nor runs its filters or hooks."""
    for name in ("edited", "dirty", "removed", "stashed"):
        (tmp_path / name).write_text("one\n")
    (tmp_path / ".gitignore").write_text("*.log\n")
    run_git(tmp_path, "init", "-q"), run_git(tmp_path, "add", "."), run_git(tmp_path, "commit", "-qm", "first")
    (tmp_path / "stashed").write_text("put away\n")
    run_git(tmp_path, "stash", "-q")
    (tmp_path / "dirty").write_text("one\nthe user's own\n")
    (tmp_path / "untracked").write_text("the user's own\n")
    (tmp_path / ".gitattributes").write_text("* filter=planted\n")
    run_git(tmp_path, "config", "filter.planted.clean", "touch ran; cat")
    run_git(tmp_path, "config", "core.fsmonitor", "touch ran")

    def read_git_files():
        return {path: path.read_bytes() for path in (tmp_path / ".git").rglob("*") if path.is_file()}

    before, planted = read_git_files(), PLANTED_SECRETS[0]
    server = serve(
        format_profile("test", model, approval="never"),
        format_table("workspaces.default", path=tmp_path, members=["ana"], sandbox=sandbox),
    )
    ana, prompt, crashing, name = server.ana, make_unique_text(), make_unique_text(), make_unique_text("sleeper")
    model.on(
        prompt,
        call("write_file", {"path": "new 文\tfile", "content": f"{planted.text}\n"}),
        call(
            "shell", {"command": "echo two > edited; echo more >> dirty; rm removed; printf '\\0' > bin; touch a.log"}
        ),
        say("done"),
    )
    result = ana.run_turn(prompt)

    assert [(change.path, change.status, change.added, change.removed) for change in result.changes] == [
        ("bin", "added", None, None),
        ("dirty", "modified", 1, 0),
        ("edited", "modified", 1, 1),
        ("new 文\tfile", "added", planted.text.count("\n") + 1, 0),
        ("removed", "deleted", 0, 1),
    ]
    patch = server.run_cli("diff", result.trace_id).stdout
    assert ("+two" in patch, "+the user's own" in patch, planted.secret in patch) == (True, False, False)
    assert (read_git_files() == before, (tmp_path / "ran").exists()) == (True, False)
    assert ana.run_turn("only talk").changes == []

    model.on(crashing, call("shell", {"command": f"echo x > survived; exec -a {name} sleep 60"}), say("done"))
    id = ana.start(crashing)
    wait_until(lambda: find_processes_named(name))
    server.restart()
    assert [change.path for change in ana.wait(id).changes] == ["survived"]
    assert not list(server.data_dir.glob("folders/*/git-*"))


def test_printed_patch_applies_or_warns(serve, model, tmp_path):
    run_git(tmp_path, "init", "-q")
    (file := tmp_path / "windows").write_bytes(b"one\r\n")
    server = serve(format_config(model, tmp_path))

    def print_diff(command):
        model.on(prompt := make_unique_text(), call("shell", {"command": command}), say("done"))
        diff_command = [*WAKELINE, "diff", server.ana.run_turn(prompt).trace_id]
        return subprocess.run(diff_command, env=server.get_cli_env(), capture_output=True, check=True)

    valid = print_diff(r"printf 'two\r\n' >> windows")
    (tmp_path / "patch").write_bytes(valid.stdout)
    run_git(tmp_path, "apply", "--reverse", "patch")
    assert (file.read_bytes(), b"will not apply" in valid.stderr) == (b"one\r\n", False)
    for name, byte in {"escape": "033", "latin": "351", "binary": "0"}.items():
        invalid = print_diff(rf"printf 'a\{byte}' > {name}")
        assert (b"will not apply" in invalid.stderr, b"\033" in invalid.stdout) == (True, False), name


def test_large_diff_is_truncated_and_marked(serve, model, tmp_path):
    run_git(tmp_path, "init", "-q")
    server = serve(format_config(model, tmp_path))
    prompt, command = make_unique_text(), "seq 500000 > a; for n in $(seq 1100); do echo $n > b$n; done"
    model.on(prompt, call("shell", {"command": command}), say("done"))
    id = server.ana.run_turn(prompt).trace_id

    diff = server.ana.diff(id)
    assert (len(diff.changes), diff.unlisted, diff.changes[0].added, diff.marks) == (1000, 101, 500_000, ["cut"])
    assert len(diff.patch) <= 65536
    assert "and 101 more files" in server.run_cli("diff", id).stderr


def run_shell(directory, script):
    identity = {f"GIT_{role}_{field}": "test" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")}
    env = {"PATH": os.environ["PATH"], "HOME": str(directory), **identity}
    subprocess.run(["bash", "-ec", script], cwd=directory, env=env, check=True, capture_output=True)


COMMITTED = "git init -q; mkdir in; seq 50 > a; seq 9 > in/b; echo '*.log' > .gitignore; git add .; git commit -qm a"
SUBMODULE = f"mkdir sub; (cd sub; {COMMITTED}); git add sub; git -C sub config core.fsmonitor 'touch ../ran'"
# The setup script, the workspace's path in the repository, the turn's script, and the expected changes.
REPOSITORIES = {
    "no commit": ("git init -q; echo 1 > a", ".", "echo 2 > b", {"added b"}),
    "rename": (COMMITTED, ".", "mv a in/z; echo 51 >> in/z; rm in/b", {"renamed a in/z", "deleted in/b"}),
    "odd names": (
        COMMITTED,
        ".",
        r"""echo 1 | tee -- -x ':(y)' '"q' $'n\nl' $'\xff' ' s' '*' 'b\c'""",
        {f"added {name}" for name in ("-x", ":(y)", '"q', "n\nl", "\ufffd", " s", "*", "b\\c")},
    ),
    "kinds swapped": (
        COMMITTED,
        ".",
        "rm -r a in; mkdir a; echo x > a/b; ln -s a in; mkfifo pipe",
        {"deleted a", "added a/b", "deleted in/b", "added in"},
    ),
    "the agent commits": (COMMITTED, ".", "echo x >> a; git commit -qam b; git gc -q", {"modified a"}),
    "subdirectory": (COMMITTED, "in", "echo x | tee b c x.log ../a", {"modified b", "added c"}),
    "untracked subdirectory": (f"{COMMITTED}; mkdir other", "other", "echo x > a", None),
    "worktree": (
        f"{COMMITTED}; echo 1 > kept.log; git add -f kept.log; git commit -qm b; git worktree add -q w",
        "w",
        "echo x | tee a kept.log x.log",
        {"modified a", "modified kept.log"},
    ),
    "split index": (f"{COMMITTED}; git update-index --split-index", ".", "echo x > a", {"modified a"}),
    "sha-256": (
        COMMITTED.replace("-q;", "-q --object-format=sha256;") + "; git gc -q",
        ".",
        "echo x > a",
        {"modified a"},
    ),
    "unwatched": (
        f"{COMMITTED}; git update-index --assume-unchanged a; git update-index --skip-worktree in/b",
        ".",
        "echo x | tee a in/b",
        {"modified a", "modified in/b"},
    ),
    "called binary": (f"{COMMITTED}; echo '* -diff' > .gitattributes", ".", "echo x > a", {"modified a"}),
    "nested repositories": (f"{COMMITTED}; {SUBMODULE}", ".", "git init -q new; echo x | tee a sub/a", {"modified a"}),
}


def collect_changes(root, tmp_path_factory, turn):
    workspace = ExecutionWorkspace(root, Workspace(path=root), (), {})

    async def watch():
        async with track_changes(workspace, find_repository(root), tmp_path_factory.mktemp("scratch"), None) as watcher:
            tree = await watcher.read_baseline()
            run_shell(root, turn)
            return tree, await watcher.collect_changes(0) if tree else ([], "")

    return asyncio.run(watch())


@pytest.mark.parametrize(("setup", "directory", "turn", "expected"), REPOSITORIES.values(), ids=REPOSITORIES)
def test_changes_are_found_in_any_repository(tmp_path, tmp_path_factory, setup, directory, turn, expected):
    run_shell(tmp_path, setup)
    tree, (files, patch) = collect_changes(tmp_path / directory, tmp_path_factory, turn)
    assert (tree and {" ".join(filter(None, (item.status, item.old_path, item.path))) for item in files}) == expected
    assert patch.count("diff --git") == len(files)
    assert ("Binary" in patch, (tmp_path / "ran").exists()) == (False, False)


@pytest.mark.parametrize(
    "conversion",
    ["git config core.autocrlf true", "git config filter.sum.clean sha1sum; echo '[ab] filter=sum' > .gitattributes"],
)
@pytest.mark.parametrize("directory", [".", "in"])
def test_git_conversions_are_not_changes(tmp_path, tmp_path_factory, conversion, directory):
    written = f"mkdir -p in; cd {directory}; seq -f $'%g\\r' 50 | tee a b; touch -d yesterday a b; cd -"
    run_shell(tmp_path, f"git init -q; {conversion}; {written}; git add .; git commit -qm a")

    _, (files, _) = collect_changes(tmp_path / directory, tmp_path_factory, r"touch a; printf '51\r\n' >> b")
    assert [(item.path, item.added, item.removed) for item in files] == [("b", 1, 0)]


def test_planted_git_link_opens_no_repository(tmp_path):
    run_shell(tmp_path, f"mkdir mine other; cd other; {COMMITTED}; git worktree add -q ../w; cp ../w/.git ../mine")
    assert all(part.is_relative_to(tmp_path / "mine") for part in find_repository(tmp_path / "mine").read_paths)
