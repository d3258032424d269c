"""`wakeline doctor`: checks the store, the sandbox and everything that the config refers to."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from msgspec import Struct

from wakeline.agents.external.agent import load_program
from wakeline.config import Config, McpServerConfig, Profile, TemporalConfig, Workspace
from wakeline.core.errors import ExecutionBlocked, UnavailableError, WakelineError
from wakeline.crypto.keys import KEY_FILE_NAME
from wakeline.storage.store import STORE_NOT_FOUND_CODE, open_bucket, open_store
from wakeline.tools.sandbox.bubblewrap import probe_sandbox


class Finding(Struct, frozen=True):
    """The result of the check named `check`. If it is not `ok`, `detail` gives the cause and the fix."""

    check: str
    ok: bool
    detail: str


async def run_checks(config: Config, data_dir: Path) -> list[Finding]:
    return [
        await _check_store(config, data_dir),
        *([await _check_bucket(config.archive.url, config)] if config.archive.url else []),
        *([await _check_temporal(config.temporal)] if config.is_clustered else []),
        _check_sandbox(config),
        *(_check_workspace(name, workspace) for name, workspace in config.workspaces.items()),
        *(_check_profile(f"profile {name}", entry) for name, entry in config.profiles.items()),
        *(_check_mcp_server(f"mcp {name}", entry) for name, entry in config.mcp.items()),
        *(_check_credential(check, variable, "it is needed") for check, variable in _list_other_variables(config)),
    ]


async def _check_store(config: Config, data_dir: Path) -> Finding:
    try:
        async with open_store(data_dir, config, create=False) as store:
            fingerprint = store.db.encryptor.fingerprint
    except WakelineError as error:
        if error.code == STORE_NOT_FOUND_CODE:
            return Finding("store and key", True, f"both will be created at the first start, for {data_dir}")
        return Finding("store and key", False, error.message)
    if (key := data_dir / KEY_FILE_NAME).exists() and key.stat().st_mode & 0o077:
        return Finding("store and key", False, f"others can read {key}; run chmod 600 on it")
    return Finding("store and key", True, f"{data_dir} opens with the key {fingerprint}")


async def _check_bucket(url: str, config: Config) -> Finding:
    try:
        with closing(open_bucket(url, config)) as bucket:
            await bucket.check_access()
    except WakelineError as error:
        return Finding("archives", False, error.message)
    except OSError as error:
        return Finding("archives", False, f"{error}; check the bucket, the endpoint and the AWS_* variables")
    return Finding("archives", True, f"{url} can be listed, written to and deleted from")


async def _check_temporal(settings: TemporalConfig) -> Finding:
    try:
        from wakeline.runtime.dispatch.temporal.dispatcher import TemporalDispatcher
    except ModuleNotFoundError:
        return Finding("temporal", False, "install Wakeline with its `temporal` extra")
    try:
        await TemporalDispatcher(settings).check_connection()
    except UnavailableError as error:
        return Finding("temporal", False, error.message)
    return Finding("temporal", True, f"{settings.address} answers, and has the namespace {settings.namespace}")


def _check_sandbox(config: Config) -> Finding:
    if not any(workspace.is_sandboxed for workspace in config.workspaces.values()):
        return Finding("sandbox", True, "no workspace uses it, so commands run with the server's permissions")
    problem = probe_sandbox()
    return Finding("sandbox", problem is None, problem or "bubblewrap starts")


def _check_workspace(name: str, workspace: Workspace) -> Finding:
    for path in filter(None, [workspace.path, *workspace.read_paths]):
        if not path.exists():
            return Finding(f"workspace {name}", False, f"{path} does not exist; create it, or correct the config")
    if workspace.path and not workspace.path.is_dir():
        return Finding(f"workspace {name}", False, f"{workspace.path} is not a directory; correct the config")
    return Finding(f"workspace {name}", True, str(workspace.path or "a private directory for each session"))


def _check_profile(check: str, profile: Profile) -> Finding:
    if profile.agent == "builtin":
        return _check_credential(check, profile.key_variable, profile.model)
    try:
        load_program(profile)
    except ExecutionBlocked as error:
        return Finding(check, False, error.message)
    description = f"{profile.agent} is installed, for the model {profile.model_name}"
    return _check_credential(check, profile.key_variable, description)


def _check_mcp_server(check: str, server: McpServerConfig) -> Finding:
    # A relative path is resolved in each workspace in which the server starts.
    program = server.command[0] if server.command else ""
    if program and (program.startswith("/") or "/" not in program) and not shutil.which(program):
        return Finding(check, False, f"{program} is not installed, or is not on the PATH")
    return _check_credential(check, server.api_key_env, "HTTP" if server.url else "stdio")


def _list_other_variables(config: Config) -> Iterator[tuple[str, str]]:
    if config.notify.url_env and not config.notify.url:
        yield "notify", config.notify.url_env
    for header, variable in config.otlp.headers_env.items():
        yield f"otlp header {header}", variable
    for name, workspace in config.workspaces.items():
        for variable in workspace.secrets:
            yield f"secret {variable} of {name}", variable


def _check_credential(check: str, variable: str | None, description: str) -> Finding:
    if variable is None:
        return Finding(check, True, f"{description}, with no key")
    if os.environ.get(variable, "").strip():
        return Finding(check, True, f"{description}, and {variable} is set")
    return Finding(check, False, f"{variable} is not set; export it where the server starts")
