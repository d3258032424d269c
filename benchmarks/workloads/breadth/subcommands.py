"""A case for every CLI subcommand."""

import asyncio
import json
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import typer.main

from benchmarks.harness import build_clean_environment
from benchmarks.servers import wakeline
from benchmarks.workloads.breadth.fixtures import PROMPT, Fixtures, generate_name
from benchmarks.workloads.breadth.routes import FixtureFactory
from benchmarks.workloads.breadth.stores import build_batch, build_trace, format_store_config
from wakeline.cli.main import app

# These start a process or a store, which other workloads time.
_UNTIMED = {"serve", "init", "worker"}


@dataclass(frozen=True)
class Subcommand:
    """One invocation. With `needs_store`, it receives `--data-dir` and `--config`."""

    name: str
    arguments: str = ""
    setup: FixtureFactory | None = None
    needs_store: bool = False
    stdin: str = ""

    def __str__(self) -> str:
        return f"wakeline {self.name}"

    async def measure(self, fixtures: Fixtures) -> float:
        names = fixtures.names | (await self.setup(fixtures) if self.setup else {})
        store_options = fixtures.store_options if self.needs_store else []
        command = [str(wakeline.PROGRAM), *f"{self.name} {self.arguments}".format_map(names).split(), *store_options]
        home = fixtures.store.directory
        env = build_clean_environment(home) | {"WAKELINE_URL": fixtures.url, "WAKELINE_API_KEY": fixtures.keys["ana"]}
        start = time.perf_counter()
        process = await asyncio.to_thread(
            subprocess.run, command, input=self.stdin.encode(), env=env, cwd=home, capture_output=True
        )
        if process.returncode:
            raise RuntimeError(f"{self} failed: {process.stdout[-1000:].decode()}{process.stderr.decode()}")
        return 1000 * (time.perf_counter() - start)


async def _write_files(fixtures: Fixtures) -> dict[str, str]:
    (fixtures.store.directory / "flow.json").write_text(json.dumps(build_batch(generate_name())))
    (fixtures.store.directory / "spans.json").write_text(json.dumps(build_trace(20, PROMPT)))
    return {}


async def _write_empty_config(fixtures: Fixtures) -> dict[str, str]:
    (fixtures.store.directory / "empty.toml").write_text(format_store_config(fixtures.store.restore_url))
    return {}


SUBCOMMANDS = {
    "Subcommands that read": [
        *(Subcommand(name) for name in ("list", "session list", "workflow list", "approvals", "usage", "audit")),
        *(Subcommand(name, "{id}") for name in ("result", "inspect", "logs", "trace", "export")),
        Subcommand("diff", "{id} --json"),
        Subcommand("search", "{common}"),
        Subcommand("archive", "{ref}"),
        Subcommand("iterations", "{flow} each"),
        Subcommand("output", "{flow} each"),
        Subcommand("session grants", "{session_id}"),
        Subcommand("workflow show", "nightly"),
        Subcommand("validate", "flow.json", _write_files),
        Subcommand("mcp"),
    ],
    "Subcommands that write": [
        Subcommand("send", "Why? --profile bench --wait"),
        Subcommand("chat", "--profile bench", stdin="Why?\n"),
        Subcommand("run", 'flow.json --input items=["one"] --wait', _write_files),
        Subcommand("import", "spans.json", _write_files),
        Subcommand("rerun", "{short_flow} each 0 --wait"),
        Subcommand("retry", "{short_flow} --wait"),
        *(Subcommand(name, "{id}", Fixtures.create_approval) for name in ("approve", "reject", "pause", "cancel")),
        Subcommand("resume", "{id}", Fixtures.create_paused_workflow),
        *(Subcommand(name, "{id}") for name in ("pin", "unpin")),
        Subcommand("delete", "{id}", Fixtures.create_turn),
        Subcommand("session create", "--profile bench"),
        Subcommand("session delete", "{session_id}", Fixtures.create_turn),
        Subcommand("session revoke", "{session_id} {grant_id}", Fixtures.create_grant),
        Subcommand("workflow put", "flow.json", _write_files),
        Subcommand("workflow delete", "{workflow_id}", Fixtures.save_workflow),
    ],
    "Subcommands on the store": [
        *(Subcommand(f"user {name}", "user0", needs_store=True) for name in ("add", "link", "rotate", "remove")),
        Subcommand("user list", needs_store=True),
        Subcommand("doctor", needs_store=True),
    ],
}
# These process a whole store, or all of a user's records.
WHOLE_STORE = [
    Subcommand("verify", needs_store=True),
    Subcommand("backup", "backup.zip", needs_store=True),
    Subcommand("restore", "backup.zip --data-dir restored --config empty.toml", _write_empty_config),
    Subcommand("user erase", "user0 --yes", needs_store=True),
]


def find_uncovered() -> set[str]:
    def list_names(group: Any, prefix: str = "") -> Iterator[str]:
        for name, command in group.commands.items():
            yield from list_names(command, f"{name} ") if hasattr(command, "commands") else [prefix + name]

    covered = {subcommand.name for subcommands in (*SUBCOMMANDS.values(), WHOLE_STORE) for subcommand in subcommands}
    return set(list_names(typer.main.get_command(app))) - covered - _UNTIMED
