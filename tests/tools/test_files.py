import asyncio
import os

import pytest

from wakeline.core.errors import ExecutionBlocked
from wakeline.core.limits import MIB
from wakeline.core.payload import TruncatedText
from wakeline.tools.base import ToolError
from wakeline.tools.files.filesystem import WorkspaceFilesystem

CALLS = {
    "read_file": {},
    "write_file": {"content": "x"},
    "edit_file": {"old_text": "e", "new_text": "x"},
    "list_files": {},
    "search_files": {"pattern": "."},
}


def test_written_text_is_read_back_exactly(harness):
    text = "\ufeffone\r\n二\nthree"
    harness.get_output("write_file", path="new/directory/a.txt", content=text)
    assert harness.get_output("read_file", path=str(harness.root / "new/directory/a.txt")) == text
    assert harness.get_output("read_file", path="new/directory/a.txt", start_line=2, end_line="2") == "二\n"
    assert harness.get_output("read_file", path="new/directory/a.txt", start_line=3, end_line=None) == "three"
    assert "no such lines" in harness.get_error("read_file", path="new/directory/a.txt", start_line=10**30)
    assert [file.name for file in (harness.root / "new/directory").iterdir()] == ["a.txt"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "`path`"),
        ({"path": 3}, "Expected `str`"),
        ({"path": "a", "lines": 3}, "`lines`"),
        ({"path": "a\0"}, "NUL"),
        ({"path": "\ud800"}, "surrogate"),
        ({"path": "absent"}, "absent: No such file"),
        ({"path": "."}, "is a directory"),
    ],
)
def test_bad_arguments_name_cause(harness, arguments, cause):
    assert cause in harness.get_error("read_file", **arguments)


@pytest.mark.parametrize("tool", CALLS)
def test_paths_cannot_escape_workspace(harness, outside_directory, tool):
    (harness.root / "directory").symlink_to(outside_directory)
    (harness.root / "file").symlink_to(outside_directory / "note")
    (harness.root / "dangling").symlink_to(outside_directory / "new")
    for path in ("../outside/note", str(outside_directory / "note"), "directory/note", "file", "dangling"):
        assert "outside the workspace" in harness.get_error(tool, path=path, **CALLS[tool])
    assert {file.name: file.read_text() for file in outside_directory.iterdir()} == {"note": "outside text"}


@pytest.mark.parametrize("tool", CALLS)
def test_hidden_files_are_inaccessible(harness, tool):
    (harness.root / "soft").symlink_to(harness.data_dir)
    (harness.root / "hard").hardlink_to(harness.config_file)
    for path in ("wakeline.toml", "var/lib/data/key", "var/lib/data/new/file", "soft/key", "hard"):
        assert "not accessible" in harness.get_error(tool, path=path, **CALLS[tool])


def test_line_range_in_large_file(harness):
    (harness.root / "a").write_text("".join(f"{n}\n" for n in range(1, 300_001)))
    assert harness.get_output("read_file", path="a", start_line=250_000, end_line=250_001) == "250000\n250001\n"
    truncated = harness.get_output("read_file", path="a", start_line=2)
    assert (truncated.head[:2], truncated.tail[-7:]) == ("2\n", "300000\n")


def test_missing_config_cannot_be_created(harness):
    harness.config_file.unlink()
    assert "not accessible" in harness.get_error("write_file", path="wakeline.toml", content="x")


def test_symlink_created_after_resolution_is_not_followed(harness, outside_directory):
    filesystem = WorkspaceFilesystem(harness.workspace)
    parts = filesystem.resolve_path("late/note")
    (harness.root / "late").symlink_to(outside_directory)
    with pytest.raises(ToolError), filesystem.open_file(parts):
        pass
    with pytest.raises(ToolError):
        filesystem.replace_file(parts, b"x")


def test_private_root_is_created_on_first_use(harness):
    harness.use_private_root()
    harness.load_tools()
    assert not harness.root.exists()
    harness.get_output("write_file", path="a", content="mine")
    assert harness.get_output("read_file", path="a") == "mine"
    assert "outside the workspace" in harness.get_error("read_file", path="../../key")


def test_missing_workspace_blocks_execution(harness):
    harness.root.rename(harness.root.with_name("moved"))
    with pytest.raises(ExecutionBlocked) as raised:
        harness.load_tools()
    assert raised.value.code == "workspace_missing"


def test_fifo_binary_and_huge_files(harness):
    os.mkfifo(harness.root / "pipe")
    (harness.root / "image").write_bytes(b"\x89PNG\0")
    with (harness.root / "huge").open("wb") as huge:
        huge.write(b"text\n" * 20_000)
        huge.truncate(10_000 * MIB)
    assert "not a regular file" in harness.get_error("read_file", path="pipe")
    assert "not a regular file" in harness.get_error("write_file", path="pipe", content="")
    assert "binary file of 5 bytes" in harness.get_error("read_file", path="image")
    truncated = harness.get_output("read_file", path="huge")
    assert isinstance(truncated, TruncatedText)
    assert (truncated.head[:5], truncated.size) == ("text\n", 10_000 * MIB)
    assert "16 MiB" in harness.get_error("edit_file", path="huge", old_text="a", new_text="b")
    assert "huge is over 16 MiB" in harness.get_output("search_files", pattern="text")


def test_edit_preserves_endings_mode_links_and_bytes(harness):
    (file := harness.root / "a.bat").write_bytes(b"caf\xe9\r\none\r\ntwo\r\nend")
    file.chmod(0o751)
    (harness.root / "link").symlink_to("a.bat")
    harness.get_output("edit_file", path="link", old_text="one\ntwo", new_text="1\n2")
    harness.get_output("edit_file", path="link", old_text="end", new_text="3\nend")
    assert file.read_bytes() == b"caf\xe9\r\n1\r\n2\r\n3\r\nend"
    assert file.stat().st_mode & 0o777 == 0o751
    assert (harness.root / "link").is_symlink()


def test_edit_needs_unique_match_unless_replace_all(harness):
    (file := harness.root / "a").write_text("x x")
    assert "is not in" in harness.get_error("edit_file", path="a", old_text="y", new_text="z")
    assert "more than once" in harness.get_error("edit_file", path="a", old_text="x", new_text="z")
    harness.get_output("edit_file", path="a", old_text="x", new_text="z", replace_all=True)
    assert file.read_text() == "z z"


def test_concurrent_edits_are_all_applied(harness):
    (file := harness.root / "a").write_text("".join(f"<{n}>" for n in range(20)))
    edit = harness.load_tools()["edit_file"]

    async def edit_all():
        await asyncio.gather(*(edit.run({"path": "a", "old_text": f"<{n}>", "new_text": "."}) for n in range(20)))

    harness.run(edit_all())
    assert file.read_text() == "." * 20


def test_walk_skips_hidden_linked_and_tooling_paths(harness, outside_directory):
    for path in ("a.py", "src/b.py", "src/c.txt", ".venv/e.py", "node_modules/d.py"):
        harness.get_output("write_file", path=path, content="first\r\n\r\nsome text\r\n")
    harness.get_output("shell", command="git init -q")
    (harness.root / "out").symlink_to(outside_directory)
    assert harness.get_output("list_files").split() == [
        "a.py",
        "out",
        "src/",
        "src/b.py",
        "src/c.txt",
        "var/",
        "var/lib/",
    ]
    assert harness.get_output("list_files", glob="**/*.py").split() == ["a.py", "src/b.py"]
    assert (
        harness.get_output("search_files", pattern="text$|hidden", glob="*.py")
        == "a.py:3:some text\nsrc/b.py:3:some text"
    )
    assert harness.get_output("search_files", pattern="^$", path="a.py") == "a.py:2:"
    assert harness.get_output("search_files", pattern="hidden|outside") == "No matches."
    assert "Bad pattern" in harness.get_error("search_files", pattern="(?=a)")


def test_search_is_bounded(harness):
    (harness.root / "long").write_text("a" * 100_000 + "!\n")
    (harness.root / "many").write_text("b\n" * 1_000)
    assert harness.get_output("search_files", pattern="(a+)+$") == "No matches."
    assert harness.get_output("search_files", pattern="!") == "long:1:[a line of 100001 bytes]"
    *matches, note = harness.get_output("search_files", pattern="b").splitlines()
    assert (len(matches), matches[-1]) == (200, "many:200:b")
    assert "first 200" in note


def test_non_utf8_file_is_reported_and_preserved(harness):
    (file := harness.root / "a").write_bytes(before := "city=Köln\nhi\n".encode("latin-1"))
    note, text = harness.get_output("read_file", path="a").split("\n", 1)
    assert ("not UTF-8" in note, text) == (True, "city=K\ufffdln\nhi\n")
    assert "not UTF-8" in harness.get_error("write_file", path="a", content=text)
    assert "not UTF-8" in harness.get_error("edit_file", path="a", old_text="K\ufffdln", new_text="Bonn")
    assert "not UTF-8" in harness.get_error("edit_file", path="a", old_text="hi", new_text="grüß")
    assert file.read_bytes() == before
    assert harness.get_output("search_files", pattern="city=.*ln").startswith("a:1:city=K\ufffdln\n[a is not UTF-8")
    assert "a is not UTF-8" in harness.get_output("search_files", pattern="Köln")
    assert harness.get_output("search_files", pattern="Bonn") == "No matches."
    harness.get_output("write_file", path="new", content=text)


@pytest.mark.parametrize("content", ["hi".encode("utf-16-le"), "二三".encode("utf-16")])
def test_utf16_is_reported(harness, content):
    (harness.root / "a").write_bytes(content)
    assert "UTF-16" in harness.get_error("read_file", path="a")
    assert "UTF-16" in harness.get_error("edit_file", path="a", old_text="h", new_text="ho")
    assert "UTF-16" in harness.get_output("search_files", pattern="hi", path="a")


def test_truncated_character_is_not_encoding_error(harness):
    (file := harness.root / "a").write_text("二" * MIB)
    assert harness.get_output("read_file", path="a").head.startswith("二")
    file.write_bytes(file.read_bytes() + b"\xe9\n")
    assert "not UTF-8" in harness.get_output("read_file", path="a").head


def test_glob_syntax(harness):
    for path in ("src/a.ts", "src/test/deep/b.tsx", "app/[id]/c.js"):
        harness.get_output("write_file", path=path, content="\ufeffusing x")
    for glob, expected in {
        "*.{ts,tsx}": ["src/a.ts", "src/test/deep/b.tsx"],
        "{app/**/*.js,*.{py,ts}}": ["app/[id]/c.js", "src/a.ts"],
        "./src/*.ts": ["src/a.ts"],
        f"{harness.root}/src/*.ts": ["src/a.ts"],
        "src/**/test/**/b.tsx": ["src/test/deep/b.tsx"],
        "app/[id]/*.js": ["app/[id]/c.js"],
    }.items():
        assert harness.get_output("list_files", glob=glob).split() == expected
    assert harness.get_output("search_files", pattern="^using ", glob="*.{ts,py}") == "src/a.ts:1:using x"
    assert "glob matches no file" in harness.get_output("search_files", pattern="using", glob="!*.js")
    assert "outside the workspace" in harness.get_error("list_files", glob="/elsewhere/*.ts")
    assert "alternatives" in harness.get_error("list_files", glob="{a,b}" * 50)


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\n", "\r\n", "\n", b"a\nb\n"),
        (b"a\r\nb\n", "\n", "\r\n", b"a\r\nb\r\n"),
        (b"a\r\nb\r\nc\n", "\nb", "", b"a\r\nc\n"),
        (b"a\r\nb\r\na\nb\n", "a\nb", "x\ny", b"x\r\ny\r\nx\ny\n"),
        (b"a\r\nb\r\nc\r\n", "a\r\nb", "x\ny", b"x\r\ny\r\nc\r\n"),
        (b"a\nb\r\n", "b", "x\ny", b"a\nx\r\ny\r\n"),
    ],
)
def test_edit_across_line_endings(harness, before, old, new, after):
    (file := harness.root / "a").write_bytes(before)
    harness.get_output("edit_file", path="a", old_text=old, new_text=new, replace_all=True)
    assert file.read_bytes() == after


def test_ineffective_write_or_edit_fails(harness):
    harness.get_output("write_file", path="a", content="x")
    assert "changes nothing" in harness.get_error("edit_file", path="a", old_text="x", new_text="x")
    for path in ("new/", "new/."):
        assert "names a directory" in harness.get_error("write_file", path=path, content="")
    assert not (harness.root / "new").exists()
