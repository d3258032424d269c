"""The settings, directories and environment variables with which an execution runs."""

import logging
import secrets
from functools import cached_property
from pathlib import Path

from wakeline.auth.authentication import create_execution_key
from wakeline.config import Config, Profile, Workspace
from wakeline.core.errors import ExecutionBlocked
from wakeline.core.records import Execution
from wakeline.runtime.attempt import Attempt
from wakeline.storage import attempts, sessions, users
from wakeline.storage.directories import remove_tree
from wakeline.storage.store import Store
from wakeline.tools.base import ExecutionWorkspace

log = logging.getLogger(__name__)


class ExecutionEnvironment:
    """Resolves an execution's profile and workspace in the current config, which may have changed since it was queued.

    No tool may access `hidden_paths`. Tools reach the API at `server_url`. Methods raise `ExecutionBlocked`.
    """

    def __init__(self, config: Config, store: Store, hidden_paths: tuple[Path, ...], server_url: str) -> None:
        self.config = config
        self._store = store
        self._hidden_paths = hidden_paths
        self._server_url = server_url

    def get_profile(self, name: str) -> Profile:
        if profile := self.config.profiles.get(name):
            return profile
        raise ExecutionBlocked("unknown_profile", f"The config no longer has [profiles.{name}]; restore it.")

    async def require_profile_member(self, execution: Execution, name: str) -> None:
        await self._require_member(execution, "profile", name, self.get_profile(name))

    async def require_workspace_member(self, execution: Execution) -> None:
        await self._require_member(execution, "workspace", execution.workspace, self._get_workspace_config(execution))

    def build_workspace(self, execution: Execution) -> ExecutionWorkspace:
        config = self._get_workspace_config(execution)
        root = config.path or self._store.get_private_workspace(execution.directory_name)
        execution_key = create_execution_key(self._store.db.encryptor, execution)
        variables = {"WAKELINE_URL": self._server_url, "WAKELINE_API_KEY": execution_key}
        return ExecutionWorkspace(root, config, self._hidden_paths, variables)

    def get_private_directory(self, execution: Execution) -> Path:
        return self._store.get_directory(execution.directory_name)

    def remove_node_homes(self, execution: Execution) -> None:
        """Removes the homes, with unredacted transcripts, that a crash left of the execution's agent nodes.

        Other homes in the same directory may be in use by a retry.
        """
        for home in self.get_private_directory(execution).glob(f"home-{execution.id}-*"):
            try:
                remove_tree(home)
            except OSError as error:
                log.warning("Cannot remove %s: %s", home, error)

    def _get_workspace_config(self, execution: Execution) -> Workspace:
        if workspace := self.config.workspaces.get(execution.workspace):
            return workspace
        raise ExecutionBlocked(
            "unknown_workspace", f"The config no longer has [workspaces.{execution.workspace}]; restore it."
        )

    async def _require_member(self, execution: Execution, kind: str, name: str, entry: Profile | Workspace) -> None:
        if not entry.allows_user(execution.owner, admin=False):
            owner = await self._store.db.read(users.find_user, execution.owner)
            if not (owner and owner.admin):
                message = f"{execution.owner} is no longer a member of the {kind} {name}."
                raise ExecutionBlocked(f"{kind}_forbidden", message)


class AgentThread:
    """Implements `NativeThread`. A session's thread is persistent, and a workflow node's lasts for one turn."""

    def __init__(self, environment: ExecutionEnvironment, attempt: Attempt) -> None:
        self.is_persistent = attempt.execution.session_id is not None
        self._environment = environment
        self._attempt = attempt
        self._native_id: str | None = None

    @cached_property
    def home(self) -> Path:
        execution = self._attempt.execution
        name = "home" if self.is_persistent else f"home-{execution.id}-{secrets.token_hex(8)}"
        return self._environment.get_private_directory(execution) / name

    async def load_native_id(self) -> str | None:
        session_id = self._attempt.execution.session_id
        session = await self._attempt.db.read(sessions.find_session, session_id) if session_id else None
        self._native_id = session.native_thread_id if session else None
        return self._native_id

    async def save_native_id(self, native_id: str) -> None:
        if self.is_persistent and native_id != self._native_id:
            self._native_id = native_id
            await self._attempt.recorder.commit_with(attempts.set_native_thread_id, native_id)
