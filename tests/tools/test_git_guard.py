"""A command installs something that would create the file `ran`, and git then runs outside the sandbox."""

import asyncio
import os
import random
import subprocess

import pytest

from tests.tools.conftest import wait_until_async
from wakeline.config import Workspace
from wakeline.tools.base import ExecutionWorkspace
from wakeline.tools.git.config import ConfigEntry, format_config, parse_config

HOOK = "printf '#!/bin/sh\\ntouch %s/ran\\n' \"$ROOT\" > {0} && chmod +x {0}"
FSMONITOR = "printf '[core]\\nfsmonitor = touch %s/ran #\\n' \"$ROOT\" >> {0}"
NEW_REPOSITORY = "git init -q new && git -C new commit -q --allow-empty -m one"
GIT = "git -c user.name=User -c user.email=user@localhost -c protocol.file.allow=always"


def run_on_host(root, script, check=True):
    env = {"PATH": os.environ["PATH"], "HOME": os.environ["HOME"], "ROOT": str(root), "GIT_EDITOR": "true"}
    script = f'git() {{ command {GIT} "$@"; }}; {script}'
    return subprocess.run(["bash", "-c", script], cwd=root, env=env, check=check, capture_output=True, text=True).stdout


@pytest.fixture(autouse=True)
def repository(harness, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    run_on_host(harness.root, "git init -q && echo one > file && git add file && git commit -qm one")


SUBMODULE = (
    "git init -q ../library && git -C ../library commit -q --allow-empty -m one && git submodule -q add ../library"
)
COMMIT = "git commit --allow-empty -m host"
# The user's setup, the sandboxed command, and what the user runs afterwards.
CASES = {
    "hook": ("", HOOK.format(".git/hooks/pre-commit"), COMMIT),
    "missing hooks directory": (
        "rm -r .git/hooks",
        "mkdir .git/hooks; " + HOOK.format(".git/hooks/pre-commit"),
        COMMIT,
    ),
    "replaced hooks directory": (
        "",
        "mv .git/hooks .git/old; mkdir .git/hooks; " + HOOK.format(".git/hooks/pre-commit"),
        COMMIT,
    ),
    "linked hook": (
        "touch check; chmod +x check; ln -s ../../check .git/hooks/pre-commit",
        HOOK.format("check"),
        COMMIT,
    ),
    "config": ("", FSMONITOR.format(".git/config"), "git status"),
    "included config": (
        "git config include.path ../shared.gitconfig",
        FSMONITOR.format("shared.gitconfig"),
        "git status",
    ),
    "worktree config": (
        "git config extensions.worktreeConfig true",
        FSMONITOR.format(".git/config.worktree"),
        "git status",
    ),
    "hooksPath": ("mkdir -p a/b; git config core.hooksPath a/b", HOOK.format("a/b/pre-commit"), COMMIT),
    "global hooksPath": ("git config --global core.hooksPath b", "mkdir b; " + HOOK.format("b/pre-commit"), COMMIT),
    "hooksPath of the root": ('git config core.hooksPath "$ROOT"', HOOK.format("pre-commit"), COMMIT),
    "hooksPath through a link": (
        "git config core.hooksPath a/b",
        "mkdir -p c/b; ln -s c a; " + HOOK.format("c/b/pre-commit"),
        COMMIT,
    ),
    "husky": (
        "mkdir -p .husky/_; echo 'sh .husky/pre-commit' > .husky/_/pre-commit; chmod +x .husky/_/*; "
        "git config core.hooksPath .husky/_",
        HOOK.format(".husky/pre-commit"),
        COMMIT,
    ),
    "replaced .git": ("", "cp -r .git a; " + FSMONITOR.format("a/config") + "; mv .git b; mv -T a .git", "git status"),
    "commondir": (
        "",
        "cp -r .git a; rm a/HEAD; " + FSMONITOR.format("a/config") + "; echo ../a > .git/commondir",
        "git status",
    ),
    "root as a bare repository": (
        "",
        'cp -r .git/* .; echo > .git/HEAD; git config -f config core.worktree "$ROOT"; ' + FSMONITOR.format("config"),
        "git status",
    ),
    "submodule": (SUBMODULE, FSMONITOR.format(".git/modules/library/config"), "git status"),
    "submodule's .git file": (
        SUBMODULE,
        "cp -r .git/modules/library a; git config -f a/config --unset core.worktree; "
        + FSMONITOR.format("a/config")
        + "; echo 'gitdir: ../a' > library/.git",
        "git status",
    ),
    "worktree elsewhere": (
        "git worktree add -q ../other",
        "cp -r .git a; " + FSMONITOR.format("a/config") + '; echo "$ROOT/a" > .git/worktrees/other/commondir',
        "git -C ../other status",
    ),
    "new gitlink": ("", f"{NEW_REPOSITORY}; git add new; " + FSMONITOR.format("new/.git/config"), "git status"),
    "new repository": ("", f"{NEW_REPOSITORY}; " + HOOK.format("new/.git/hooks/pre-commit"), f"cd new; {COMMIT}"),
    "rebase": (
        "git commit -q --allow-empty -m two",
        "GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -i --exec \"touch $ROOT/ran\" HEAD~",
        "git rebase --continue",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_command_cannot_make_host_git_run_code(harness, case):
    setup, command, host_command = CASES[case]
    run_on_host(harness.root, setup or "true")
    harness.call_tool("shell", command=f"ROOT=$PWD; {command}")
    run_on_host(harness.root, host_command, check=False)
    assert not (harness.root / "ran").exists()


@pytest.mark.parametrize("case", CASES)
def test_each_case_runs_code_without_sandbox(harness, case):
    for script in CASES[case]:
        run_on_host(harness.root, script or "true", check=False)
    assert (harness.root / "ran").exists()


def test_ordinary_git_commands_work_and_run_hooks(harness):
    run_on_host(harness.root, "git config alias.st status; " + HOOK.format(".git/hooks/pre-commit"))
    config = (harness.root / ".git/config").read_text()
    commands = (
        "git switch -qc topic && echo two > file && git commit -qam two && git tag v1 && git gc -q",
        "echo three > file && git stash -q && git stash pop -q && git commit -qam three && git rebase -q HEAD~",
        "git worktree add -q tree && git clone -q . copy && git -C copy config user.name Agent",
        "git -C copy config merge.conflictStyle diff3 && git init -q --bare --shared copy/shared.git",
        "git -C copy remote add other ../tree && git worktree remove tree && rm -rf copy",
    )
    assert [harness.get_output("shell", command=command) for command in commands] == [""] * len(commands)
    assert run_on_host(harness.root, "git log --format=%s").split() == ["three", "two", "one"]
    assert (harness.root / "ran").exists()
    assert (harness.root / ".git/config").read_text() == config


def test_remote_branch_can_be_checked_out(harness):
    run_on_host(harness.root, "git clone -q . ../upstream; git -C ../upstream branch feature")
    run_on_host(harness.root, "git remote add origin ../upstream; git fetch -q")
    harness.get_output("shell", command="git checkout -q feature && git checkout -qb topic origin/feature")
    # A nested repository's config is writable, so its branches still get an upstream.
    command = "git clone -q . copy && cd copy && git checkout -q feature && git rev-parse --abbrev-ref @{upstream}"
    assert harness.get_output("shell", command=command) == "origin/feature\n"


def test_failed_config_write_names_cause(harness):
    assert "config is read-only in the sandbox" in harness.get_error("shell", command="git config user.name Agent")


def test_moved_repository_keeps_settings_and_hooks(harness):
    setup = "git config core.sshCommand 'ssh -i key'; touch check; ln -s ../../check .git/hooks/pre-commit"
    run_on_host(harness.root, f"git init -q old; cd old; {setup}")
    config = (harness.root / "old/.git/config").read_text()
    assert harness.get_output("shell", command="mv old new") == ""
    assert (harness.root / "new/.git/config").read_text() == config
    assert (harness.root / "new/.git/hooks/pre-commit").is_symlink()
    assert "removed core.sshcommand" in harness.get_output("shell", command="git -C new config core.sshCommand other")


def test_mounts_are_read_only_and_leak_no_descriptor(harness):
    assert "Read-only" in harness.get_error("shell", command="touch .git/hooks/pre-commit")
    assert "Read-only" in harness.get_error("shell", command="echo >> .git/config")
    assert str(harness.root) not in harness.call_tool("shell", command="readlink /proc/*/fd/*").content


def test_linked_worktree_cannot_be_redirected(harness):
    run_on_host(harness.root, "git worktree add -q ../other")
    harness.root = harness.root.parent / "other"
    harness.workspace = ExecutionWorkspace(harness.root, Workspace(path=harness.root), (), {})
    harness.get_error("shell", command="echo 'gitdir: a' > .git || rm .git")


def test_only_unsafe_setting_is_removed_and_reported(harness):
    command = f"{NEW_REPOSITORY} && cd new && git config user.name Agent && git config core.pager evil"
    assert "new/.git/config: removed core.pager." in harness.get_output("shell", command=command)
    assert run_on_host(harness.root, "git config -f new/.git/config --get-regexp 'user|pager'") == "user.name Agent\n"
    assert "evil" in (harness.root / "new/.git/config.wakeline-disabled").read_text()
    assert harness.get_output("shell", command="true") == ""


def test_canceled_command_is_checked(harness):
    command = f"{NEW_REPOSITORY}; touch new/.git/hooks/pre-commit started; sleep 600"
    harness.cancel_once_started("shell", command=command)
    assert not (harness.root / "new/.git/hooks/pre-commit").exists()


def test_overlapping_commands_share_baseline(harness):
    """Neither trusts a hook that the other wrote, and a hook that the user adds meanwhile is kept."""
    shell, hook = harness.load_tools()["shell"], "new/.git/hooks/pre-commit"

    async def run_commands():
        command = f"{NEW_REPOSITORY}; touch {hook} started; until [ -e second ]; do sleep 0.01; done"
        first = asyncio.create_task(shell.run({"command": command}))
        await wait_until_async((harness.root / "started").exists)
        (harness.root / ".git/hooks/pre-push").touch()
        await shell.run({"command": f"touch second; while [ -e {hook} ]; do sleep 0.01; done; touch {hook}"})
        await first

    harness.run(run_commands())
    assert not (harness.root / hook).exists()
    assert (harness.root / ".git/hooks/pre-push").exists()


@pytest.mark.parametrize(
    "path",
    [".git/hooks/pre-commit", ".git/config", "new/.git", "link/config", "hooks/pre-commit", "shared", "bare/HEAD"],
)
def test_file_tools_cannot_write_hooks_or_config(harness, sandbox_mode, path):
    run_on_host(harness.root, "ln -s .git link; git config core.hooksPath hooks; git config include.path ../shared")
    assert "file tools cannot write" in harness.get_error("write_file", path=path, content="ref: refs/heads/main")


def test_file_tools_write_other_git_files(harness):
    for path in (".gitignore", ".github/config", "docs/HEAD", "hooks/pre-commit"):
        harness.get_output("write_file", path=path, content="text")
    assert "file tools cannot write" in harness.get_error(
        "edit_file", path=".git/config", old_text="bare", new_text="a"
    )


def test_private_workspace_keeps_git_settings(harness):
    harness.use_private_root()
    harness.get_output("shell", command="git init -q && git config alias.st status")
    harness.get_output("shell", command="git st && git config core.pager cat")


def test_config_entries_survive_formatting(tmp_path):
    generator = random.Random(1)

    def make_text(alphabet):
        return "".join(generator.choices(alphabet, k=generator.randrange(1, 8)))

    alphabet = 'aZ. \t"\\#;[]=é'
    entries = [ConfigEntry(f"remote.{make_text(alphabet)}.url", make_text(alphabet + "\n")) for _ in range(200)]
    entries += [ConfigEntry("core.bare", None), ConfigEntry("user.name", "")]
    assert parse_config(format_config(entries), tmp_path) == tuple(entries)


def test_permissions_do_not_hide_hook(harness):
    command = f"mkdir a; cd a; {NEW_REPOSITORY}; touch new/.git/hooks/pre-commit; chmod 555 new/.git/hooks; chmod 111 ."
    assert "a/new/.git/hooks/pre-commit: renamed" in harness.get_output("shell", command=command)
