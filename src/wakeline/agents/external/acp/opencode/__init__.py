"""The extensions to the ACP driver that OpenCode needs."""
