"""The server's configuration, `wakeline.toml`."""

from wakeline.config.loading import load_config
from wakeline.config.tables import (
    ArchiveConfig,
    Config,
    LimitsConfig,
    McpServerConfig,
    NotifyConfig,
    OtlpConfig,
    Price,
    Profile,
    TemporalConfig,
    Workspace,
)

__all__ = [
    "ArchiveConfig",
    "Config",
    "LimitsConfig",
    "McpServerConfig",
    "NotifyConfig",
    "OtlpConfig",
    "Price",
    "Profile",
    "TemporalConfig",
    "Workspace",
    "load_config",
]
