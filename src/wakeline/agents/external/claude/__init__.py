"""Claude Code, through its SDK and the binary that the SDK's wheel bundles."""

from wakeline.agents.external.claude.command import find_setup_error
from wakeline.agents.external.claude.driver import launch_driver

__all__ = ["find_setup_error", "launch_driver"]
