"""Finds and disables git hooks and settings that would run code outside the sandbox."""
