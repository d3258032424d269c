"""Checks that every name in the docs exists, and that every public name is documented."""

import functools
import os
import re
import subprocess

import pytest
import typer

from tests.e2e.docs.pages import PAGES, ROOT, list_blocks
from wakeline.cli.main import app
from wakeline.config.values import ConfigTable

CLI = typer.main.get_command(app)
for_each_page = pytest.mark.parametrize("page", PAGES.values(), ids=str)


def list_subcommands(group=CLI, prefix="wakeline"):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from list_subcommands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def find_unknown_cli_names(arguments):
    """Returns the subcommands and options in `arguments`, the text after `wakeline`, that the CLI does not have."""
    command, words = CLI, arguments.split()
    while words and hasattr(command, "commands") and re.fullmatch(r"[a-z]+", words[0]):
        if (name := words.pop(0)) not in command.commands:
            return [name]
        command = command.commands[name]
    options = {"--help", *(name for option in command.params for name in (*option.opts, *option.secondary_opts))}
    unquoted = re.sub(r'"[^"]*"', "", arguments)
    return [name for name in re.findall(r"(?<![\w-])--?[a-z][\w-]*", unquoted) if name not in options]


def list_code_lines(page):
    scripts = [block.text for block in page.blocks if block.language in ("sh", "ini")]
    return [*page.code_spans, *(line.partition(" #")[0] for script in scripts for line in script.splitlines())]


@functools.cache
def read_source():
    return "\n".join(path.read_text() for path in [*ROOT.glob("src/**/*.py"), *ROOT.glob("tests/e2e/soak/*.py")])


def normalize_route(route):
    return re.sub(r"\{\w+\}", "{}", route).partition("?")[0]


@for_each_page
def test_links_resolve(page):
    for link in [link for link in page.links if not re.match("https?://", link)]:
        path, _, anchor = link.partition("#")
        target = (page.path.parent / path).resolve() if path else page.path
        assert target.exists(), link
        assert not anchor or anchor in PAGES[str(target.relative_to(ROOT.resolve()))].anchors, link


def test_readme_lists_every_page():
    table = PAGES["README.md"].text.partition("\n## Documentation\n")[2]
    assert [name for name in PAGES if f"]({name})" not in table] == ["README.md"]


@for_each_page
def test_subcommands_and_options_exist(page):
    pattern = r"(?:^|\(|bin/|worker )wakeline (.+)"
    commands = [command for line in list_code_lines(page) for command in re.findall(pattern, line)]
    assert {command: names for command in commands if (names := find_unknown_cli_names(command))} == {}


def test_every_subcommand_and_option_is_documented():
    for name, command in list_subcommands():
        section = PAGES["docs/reference/cli.md"].text.partition(f"\n### {name}\n")[2].partition("\n### ")[0]
        options = [option.opts for option in command.params if option.param_type_name == "option"]
        assert section, name
        assert [names for names in options if names[0] not in section] == [], name


def test_every_config_key_is_documented():
    code_spans = PAGES["docs/reference/configuration.md"].code_spans
    words = {word for span in code_spans for word in re.findall(r"\w+", span)}
    assert {key for table in ConfigTable.__subclasses__() for key in table.model_fields} - words == set()


def test_documented_routes_match_served_routes(server):
    paths = server.ana.http.get("/openapi.json").json()["paths"]
    served = {normalize_route(f"{method.upper()} {path}") for path, methods in paths.items() for method in methods}
    code_spans = {normalize_route(span) for page in PAGES.values() for span in page.code_spans}
    assert {span for span in code_spans if re.fullmatch(r"(GET|PUT|POST|DELETE) /\S+", span)} == served


@for_each_page
def test_identifiers_exist_in_source(page):
    """Error codes, config keys, functions and environment variables."""
    # Metric names and `*_not_found` codes are assembled from parts.
    pattern = r"(?!wakeline_)[a-z]+(_[a-z]+)+|WAKELINE_\w+"
    names = [span for span in page.code_spans if re.fullmatch(pattern, span)]
    assert [name for name in names if name.removesuffix("_not_found") not in read_source()] == []


@pytest.mark.parametrize("page", [page for name, page in PAGES.items() if "contributing/" in name], ids=str)
def test_classes_exist_in_source(page):
    names = [span.partition(".")[0] for span in page.code_spans if re.fullmatch(r"([A-Z][a-z]+)+(\.\w+)?", span)]
    assert [name for name in names if not re.search(rf"(?m)^(class {name}\b|{name} = )", read_source())] == []


def test_documented_metrics_match_served_metrics(server):
    served = re.findall(r"^# TYPE (wakeline_\w+)", server.admin.http.get("/metrics").text, re.MULTILINE)
    assert set(served) == {span for span in PAGES["docs/guides/team.md"].code_spans if span.startswith("wakeline_")}


@for_each_page
def test_files_and_scripts_exist(page):
    pattern = r"(?<![\w/.])((?:scripts|tests|examples|benchmarks|\.ci)/[\w./-]*\w|\w+/[\w/]+\.py)\b"
    for path in re.findall(pattern, page.text):
        assert (ROOT / path).exists() or (ROOT / "src/wakeline" / path).exists(), path
    for script in [line.split()[0] for line in list_code_lines(page) if re.match(r"scripts/[\w-]+( |$)", line)]:
        assert os.access(ROOT / script, os.X_OK), script
    for module in re.findall(r"python -m ([\w.]+)", page.text):
        assert (path := ROOT / module.replace(".", "/")).is_dir() or path.with_suffix(".py").exists(), module
    for workload in " ".join(re.findall(r"python -m benchmarks((?: [a-z_]+)+)", page.text)).split():
        assert (ROOT / f"benchmarks/workloads/{workload}.py").exists(), workload


@pytest.mark.parametrize("block", [block for block in list_blocks("sh") if not block.is_runnable], ids=str)
def test_skipped_script_parses(block):
    assert subprocess.run(["bash", "-n"], input=block.text, text=True, check=False).returncode == 0
