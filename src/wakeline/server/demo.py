"""What `--demo` adds: a profile with a scripted model, a sample workspace and a sample workflow."""

import contextlib
import shutil
from pathlib import Path

from wakeline.config import Config, Price, Profile, Workspace

_SAMPLE_DIRECTORY = Path(__file__).with_name("sample")


def add_demo_config(config: Config, data_dir: Path) -> Config:
    """Returns `config` with the demo profile and workspace, and copies the sample files to `data_dir` once."""
    workspace_path = data_dir / "demo"
    with contextlib.suppress(FileExistsError):
        shutil.copytree(_SAMPLE_DIRECTORY, workspace_path, copy_function=shutil.copyfile)
    profiles = {
        "demo": Profile(model="demo:scripted", workspace="demo", price=Price(input=0, output=0))
    } | config.profiles
    workspaces = {"demo": Workspace(path=workspace_path, members=("*",), concurrent=True)} | config.workspaces
    return config.model_copy(update={"profiles": profiles, "workspaces": workspaces})


def load_demo_workflows() -> dict[str, str]:
    """Returns the definition of each demo workflow, by id."""
    return {"demo-triage": _SAMPLE_DIRECTORY.with_name("demo-triage.yaml").read_text(encoding="utf-8")}
