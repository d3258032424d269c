"""Resolves a program that the config names, and the paths that the sandbox must mount for it to run."""

import json
import os
import shutil
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path

from wakeline.tools.base import ExecutionWorkspace
from wakeline.tools.sandbox.bubblewrap import Sandbox, SandboxGrants


def resolve_program(command: Sequence[str], workspace: ExecutionWorkspace) -> tuple[Sequence[str], SandboxGrants]:
    """Returns the command line for `command`, and grants that expose its program and packages in the sandbox."""
    is_sandboxed = workspace.config.is_sandboxed
    if command[0] == "npx" and is_sandboxed:
        command = _resolve_global_package(command[1:], workspace.root.resolve()) or command
    path = Path(shutil.which(command[0]) or ".")
    # An agent may have written a path that is already visible, such as a symlink to a file that it may not read.
    if not (is_sandboxed and path.is_absolute()) or Sandbox(workspace, SandboxGrants()).is_visible(path):
        return command, SandboxGrants()
    program = path if _find_virtual_environment(path) else path.resolve()
    node_modules = next((parent for parent in reversed(program.parents) if parent.name == "node_modules"), None)
    read_path = _find_virtual_environment(program) or node_modules or program
    return [str(program), *command[1:]], SandboxGrants(read_paths=(read_path,))


def _resolve_global_package(npx_arguments: Sequence[str], root: Path) -> list[str] | None:
    """Returns the command that runs a global package directly. npx would query the registry, which needs a network."""
    package, *arguments = list(dropwhile(("-y", "--yes").__contains__, npx_arguments)) or [""]
    if (root / "node_modules" / package).exists():
        return None
    for bin_directory in map(Path, os.get_exec_path()):
        directory = bin_directory.parent / "lib" / "node_modules" / package
        if not bin_directory.is_relative_to(root) and (directory / "package.json").is_file():
            bin_field = json.loads((directory / "package.json").read_bytes()).get("bin", {})
            scripts = {bin_field} if isinstance(bin_field, str) else set(bin_field.values())
            return [str(directory / scripts.pop()), *arguments] if len(scripts) == 1 else None
    return None


def _find_virtual_environment(program: Path) -> Path | None:
    environment_root = program.parent.parent
    return environment_root if (environment_root / "pyvenv.cfg").is_file() else None
