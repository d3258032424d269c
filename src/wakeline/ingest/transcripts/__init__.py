"""Imports the transcript files of Codex, Claude Code and ATIF producers.

The CLI detects each file's format (`formats`), reads its turns and packs them into requests (`batches`). The server
stores them (`service`).
"""
