"""Runs any program that speaks the Agent Client Protocol."""

import contextlib
import re
import shutil
from collections.abc import AsyncIterator
from pathlib import Path

from wakeline.agents.external.acp.driver import AcpDriver
from wakeline.agents.external.acp.opencode import settings as opencode
from wakeline.agents.external.acp.opencode.driver import OpenCodeDriver
from wakeline.agents.external.driver import Driver, LaunchConfig
from wakeline.config import Profile
from wakeline.tools.sandbox.programs import resolve_program

_PLACEHOLDER = re.compile(r"\{(model_url|token|model)\}")


def find_setup_error(profile: Profile) -> str | None:
    assert profile.command
    program = profile.command[0]
    is_in_workspace = "/" in program and not Path(program).is_absolute()
    if not is_in_workspace and not shutil.which(program):
        return f"{program} was not found; install it, or give its full path in the profile's command."
    return opencode.find_setup_error(profile) if opencode.is_opencode_profile(profile) else None


@contextlib.asynccontextmanager
async def launch_driver(config: LaunchConfig) -> AsyncIterator[Driver]:
    assert config.profile.command
    argv, grants = resolve_program(config.profile.command, config.workspace)
    env, read_paths, driver_class = _build_environment(config), grants.read_paths, AcpDriver
    if opencode.is_opencode_profile(config.profile):
        opencode.reject_repository_plugins(config)
        opencode.reset_config_directory(config.home)
        env, read_paths = opencode.build_environment(config, env), (*read_paths, opencode.PACKAGE_DIRECTORY)
        driver_class = OpenCodeDriver
    async with (
        config.start_process(argv, env=env, read_paths=read_paths) as process,
        contextlib.aclosing(driver_class(config, process)) as driver,
    ):
        await driver.open()
        yield driver


def _build_environment(config: LaunchConfig) -> dict[str, str]:
    profile = config.profile
    values = {"model_url": config.model_url, "token": config.token, "model": profile.model}
    env = {name: _PLACEHOLDER.sub(lambda match: values[match[1]], value) for name, value in profile.env.items()}
    return {profile.key_variable: config.token, **env} if profile.key_variable else env
