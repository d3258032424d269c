"""Records what a turn changed in a git workspace, however the turn ended."""

import asyncio
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from wakeline.core.events import FileChange, LogMessage, WorkspaceChanged
from wakeline.core.payload import Payload, TruncatedText
from wakeline.core.turn_progress import GIT_BASELINE_KEY
from wakeline.runtime.context import ExecutionContext
from wakeline.storage.directories import remove_tree
from wakeline.tools.base import ExecutionWorkspace, ToolError
from wakeline.tools.changes import Repository, track_changes

_GIT_TIMEOUT_SECONDS = 120
_MAX_LISTED_FILES = 1000


class WorkspaceChangeRecorder:
    """Takes the baseline just before the first side effect, so that a turn which only reads never starts git."""

    def __init__(
        self, context: ExecutionContext, workspace: ExecutionWorkspace, repository: Repository, scratch_directory: Path
    ) -> None:
        self._context = context
        self._workspace = workspace
        self._repository = repository
        self._scratch_directory = scratch_directory
        self._baseline_tree = context.load_checkpoint(GIT_BASELINE_KEY, str)
        self._new_baseline: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._turn_ended = asyncio.Event()
        self._git_task = asyncio.create_task(self._run_git()) if self._baseline_tree else None

    async def ensure_baseline(self) -> None:
        """Returns once the baseline is saved, or git has failed."""
        self._git_task = self._git_task or asyncio.create_task(self._run_git())
        if self._baseline_tree is None:
            futures: list[asyncio.Future[Any]] = [self._new_baseline, self._git_task]
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            if self._new_baseline.done():
                self._baseline_tree = self._new_baseline.result()
                self._context.save_checkpoint(GIT_BASELINE_KEY, self._baseline_tree)

    async def record_changes(self) -> tuple[FileChange, ...] | None:
        """Emits the patch and returns the changed files, or None if git failed or tracks nothing here."""
        if self._git_task is None:
            return ()
        self._turn_ended.set()
        changes = await self._git_task if self._baseline_tree or self._git_task.done() else ()
        await self.stop()
        await asyncio.to_thread(remove_tree, self._scratch_directory)
        return changes

    async def stop(self) -> None:
        if self._git_task:
            self._git_task.cancel()
            await asyncio.wait([self._git_task])

    async def _run_git(self) -> tuple[FileChange, ...] | None:
        patch_bytes = self._context.attempt.execution.policy.max_payload_bytes
        try:
            async with track_changes(
                self._workspace, self._repository, self._scratch_directory, self._baseline_tree
            ) as git:
                async with asyncio.timeout(_GIT_TIMEOUT_SECONDS):
                    tree = await git.read_baseline()
                if tree:
                    self._new_baseline.set_result(tree)
                    await self._turn_ended.wait()
                    async with asyncio.timeout(_GIT_TIMEOUT_SECONDS):
                        return self._emit_changes(*await git.collect_changes(patch_bytes))
        except (ToolError, OSError) as error:
            cause = Payload(str(error) or f"git did not finish within {_GIT_TIMEOUT_SECONDS} s.")
            self._context.emit(LogMessage("WARN", "This turn's changes cannot be recorded", cause))
        return None

    def _emit_changes(self, files: list[FileChange], patch: str | TruncatedText) -> tuple[FileChange, ...]:
        mask = self._context.attempt.recorder.redactor.mask_text
        if files:
            self._context.emit(WorkspaceChanged(len(files), Payload(patch)))
        return tuple(
            replace(file, path=mask(file.path), old_path=file.old_path and mask(file.old_path))
            for file in files[:_MAX_LISTED_FILES]
        )
