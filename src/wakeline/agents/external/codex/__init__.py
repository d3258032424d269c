"""Codex, which runs as two processes in two sandboxes.

The app server calls the model and stores the thread. The exec server runs commands and edits. Codex's own sandbox
cannot isolate them: it does not always start inside Wakeline's, and Codex reruns an approved command without it.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from codex_cli_bin import bundled_codex_path, bundled_package_dir

from wakeline.agents.external.codex.connection import Connection, Message, RpcError
from wakeline.agents.external.codex.driver import CodexDriver, inject_developer_message
from wakeline.agents.external.codex.installation import PROVIDER, Installation, build_thread_settings
from wakeline.agents.external.driver import Driver, LaunchConfig
from wakeline.agents.external.failures import build_bypass_error
from wakeline.agents.external.instructions import InstructionsMarker
from wakeline.config import Profile
from wakeline.core.errors import ExecutionFailed


def find_setup_error(profile: Profile) -> str | None:
    try:
        bundled_codex_path()
    except FileNotFoundError as error:
        return f"{error}; install Wakeline's `codex` extra again."
    return None


@asynccontextmanager
async def launch_driver(config: LaunchConfig) -> AsyncIterator[Driver]:
    workspace, profile = config.workspace, config.profile
    codex = Installation(config.home)
    await asyncio.to_thread(codex.create_files)
    # Commands cannot rewrite Codex's settings, and Codex sees the workspace only through the exec server.
    exec_workspace = replace(workspace, hidden_paths=(*workspace.hidden_paths, codex.state_directory))
    # `pass_env` is for commands. In the app server, a variable could change where model requests go.
    app_workspace_config = workspace.config.model_copy(update={"pass_env": ()})
    app_workspace = replace(workspace, root=codex.state_directory, config=app_workspace_config)
    exec_config, app_config = replace(config, workspace=exec_workspace), replace(config, workspace=app_workspace)
    exec_argv, exec_env = codex.build_exec_server_command(), profile.env | codex.build_exec_server_env()
    app_argv = codex.build_app_server_command(profile, config.model_url)
    read_paths = [bundled_package_dir()]
    async with (
        exec_config.start_process(exec_argv, env=exec_env, read_paths=read_paths, network=False) as exec_server,
        app_config.start_process(app_argv, env=codex.build_app_server_env(config.token), read_paths=read_paths) as app,
        Connection(app, exec_server) as connection,
    ):
        client = {"name": "wakeline", "version": version("wakeline")}
        await connection.send_request("initialize", clientInfo=client, capabilities={"experimentalApi": True})
        await connection.send_message(method="initialized")
        settings = build_thread_settings(profile, workspace.root.resolve())
        reply = await _open_thread(connection, config.native_thread_id, settings)
        if reply["modelProvider"] != PROVIDER:
            raise build_bypass_error(f"Codex's system-wide config selects the model provider {reply['modelProvider']}")
        thread, marker = reply["thread"], InstructionsMarker(codex.state_directory, profile.instructions)
        # Codex sends `developerInstructions` only at the start of a thread, and after a compaction.
        if config.native_thread_id and (update := marker.format_update()):
            await inject_developer_message(connection, thread["id"], update)
        if not marker.is_current():
            marker.save()
        yield CodexDriver(connection, config, thread["id"], Path(thread["path"]), reply["model"])


async def _open_thread(connection: Connection, thread_id: str | None, settings: Message) -> Message:
    if thread_id is None:
        return await connection.send_request("thread/start", **settings)
    try:
        return await connection.send_request("thread/resume", threadId=thread_id, excludeTurns=True, **settings)
    except RpcError as error:
        reason = error.reason.replace(thread_id, "…")
        message = f"Codex could not resume this session's thread ({reason}). Start a new session."
        raise ExecutionFailed("thread_resume_failed", message) from None
